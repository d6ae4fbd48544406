//! The store on etcd, which any number of replicas share as equals.
//!
//! Safety rests on two things: the conditional append, and linearizable reads of the head. Watches,
//! turns and the keeper's claim only make it quick.

mod append;
mod claim;
mod format;
mod image;
mod keeper;
mod keys;
mod members;
mod news;
mod outbox;
mod quota;
mod recent;
mod retention;
mod space;
#[cfg(test)]
mod tests;
mod transfer;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use etcd_client::{Compare, CompareOp};

use self::append::{Appender, Outcome};
use self::image::Image;
use self::keeper::{Backlog, Keeper};
use self::keys::{Series, get, put};
use self::members::Haste;
use self::news::Ears;
use self::outbox::Outbox;
use self::recent::Recent;
use self::space::{KEY_BYTES, Space};
pub(crate) use self::transfer::{Destination, back_up};
use super::storage::Listener;
use super::{
    Appended, EtcdOptions, Head, Lineage, PAGE_BYTES, PAGE_ENTRIES, Result, Sealed, Storage,
    StoreError,
};
use crate::ledger::{Digest, Entry, Ledger, Row, RowKey};
use crate::plane::Record;
use crate::secret;

/// How long closing waits for the last receipts and notices.
const DRAIN: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Etcd {
    space: Arc<Space>,
    appender: Appender,
    recent: RefCell<Recent>,
    backlog: Arc<Backlog>,
    ears: Arc<Ears>,
    outbox: Outbox,
    _closer: Closer,
}

/// Ends the store's threads, and whatever they are asking of etcd.
#[derive(Debug)]
struct Closer {
    spaces: [Arc<Space>; 2],
    _keeper: mpsc::Sender<()>,
}

impl Etcd {
    /// Waits for no answer from etcd.
    pub(crate) fn open(options: &EtcdOptions) -> Result<Self> {
        let space = Arc::new(Space::new(options, Haste::Urgent)?);
        let (bulk, backlog) = (Arc::new(Space::new(options, Haste::Bulk)?), Arc::default());
        let sender = u64::from_be_bytes(secret::random()?);
        let ears = Arc::new(Ears::new(space.keys.clone(), sender));
        // This also logs in to each member before it is needed in a hurry.
        space.members.spawn_for_each(|member| Arc::clone(&ears).follow(member));
        let keeper = Keeper::new(Arc::clone(&bulk), Arc::clone(&backlog), options);
        let (alive, lives) = mpsc::channel();
        thread::Builder::new().name("haltgate-keeper".into()).spawn(move || keeper.run(&lives))?;
        Ok(Self {
            outbox: Outbox::open(&space, sender, Arc::clone(&backlog))?,
            _closer: Closer { spaces: [Arc::clone(&space), bulk], _keeper: alive },
            appender: Appender::default(),
            recent: RefCell::default(),
            space,
            backlog,
            ears,
        })
    }

    /// Which store is under the prefix, if any.
    pub(crate) fn lineage(&self) -> Result<Option<Lineage>> {
        let found = self.space.get([get(self.space.keys.origin())])?.key();
        Ok(found.map(|found| serde_json::from_slice(found.value())).transpose()?)
    }

    /// Begins the log unless there is one, and returns the lineage of whichever is there.
    pub(crate) fn found(&self, lineage: Lineage, first: &Entry) -> Result<Lineage> {
        let (keys, sealed) = (&self.space.keys, Sealed::new(first, Digest::default())?);
        let is_empty =
            [keys.head(), keys.claim()].map(|key| Compare::version(key, CompareOp::Equal, 0));
        let (key, head) = (keys.at(Series::Log, sealed.revision), (sealed.revision, sealed.hash));
        let stage = |part| self.space.write_if(&is_empty, vec![part]);
        if let Some(mut writes) = self.space.stage(key, &format::encode_batch(&[sealed]), stage)? {
            writes.push(put(keys.origin(), serde_json::to_vec(&lineage)?));
            writes.push(put(keys.head(), format::encode_head(head)?));
            self.space.write_if(&is_empty, writes)?;
        }
        let cause =
            "a restore into this prefix is under way, or was cut short and must be repeated";
        self.lineage()?.ok_or_else(|| StoreError::Etcd(cause.to_owned()))
    }

    /// Checks another replica's entries, and takes them in.
    fn follow(&mut self, mut head: Head, newer: Vec<Sealed>) -> Result<Appended> {
        let open = |sealed: &Sealed| {
            // Text may be gone for an erasure that is further on.
            sealed.verify(head, |_| true)?;
            head = (sealed.revision, sealed.hash);
            sealed.open()
        };
        let entries = newer.iter().map(open).collect::<Result<Vec<_>>>()?;
        self.remember(newer, &entries);
        Ok(Appended::Overtaken { entries, head })
    }

    fn remember(&mut self, batch: Vec<Sealed>, entries: &[Entry]) {
        let recent = self.recent.get_mut();
        recent.trim();
        for (sealed, entry) in batch.into_iter().zip(entries) {
            if sealed.revision == recent.head.0 + 1 {
                self.backlog.grow(sealed.size() as u64 + KEY_BYTES);
                recent.push(sealed, entry);
            }
        }
        self.backlog.note(&recent.erasures);
    }

    /// Up to that many entries after a revision, or after the log's start if that is later.
    fn page(&self, after: u64, entries: u64) -> Result<Vec<Sealed>> {
        let recent = self.recent.borrow();
        let (mut page, mut bytes) = (Vec::new(), 0);
        let mut add = |mut sealed: Sealed| -> Result<bool> {
            sealed.erase(&recent.erasures)?;
            bytes += sealed.size();
            let is_last = sealed.revision >= recent.head.0;
            page.push(sealed);
            Ok(!is_last && (page.len() as u64) < entries && bytes < PAGE_BYTES)
        };
        let mut add_all = |all: &mut dyn Iterator<Item = Sealed>| {
            all.map(&mut add).find(|more| !matches!(more, Ok(true))).unwrap_or(Ok(true))
        };
        if let Some(remembered) = recent.after(after) {
            add_all(&mut remembered.cloned())?;
        } else if after < recent.head.0 {
            let mut answer = self.space.get([get(self.space.keys.start())])?;
            let after = after.max(format::decode_head(answer.key().as_ref())?.0);
            self.space.walk(Series::Log, after, answer.moment, |_, bytes| {
                let wanted =
                    |sealed: &Sealed| (after + 1..=recent.head.0).contains(&sealed.revision);
                add_all(&mut format::decode_batch(&bytes)?.into_iter().filter(wanted))
            })?;
        }
        Ok(page)
    }

    fn sealed(&self, revision: u64) -> Result<Option<Sealed>> {
        let next = self.page(revision.saturating_sub(1), 1)?.pop();
        Ok(next.filter(|sealed| sealed.revision == revision))
    }
}

impl Storage for Etcd {
    fn load(&self) -> Result<(Ledger, Head, u64)> {
        let (image, mut recent) = (Image::take(&self.space)?, Recent::default());
        self.ears.rewind(image.head.0);
        let state = image.replay(|sealed, entry| {
            recent.trim();
            recent.push(sealed, entry);
        })?;
        recent.head = image.head;
        self.recent.replace(recent);
        self.backlog.reset(state.tail_bytes);
        self.backlog.note(&self.recent.borrow().erasures);
        Ok((state.ledger, image.head, image.manifest.head.0))
    }

    fn append(&mut self, head: Head, entries: &[Entry]) -> Result<Appended> {
        let mut end = head;
        let seal = |entry| Sealed::new(entry, end.1).inspect(|it| end = (it.revision, it.hash));
        let batch = entries.iter().map(seal).collect::<Result<Vec<_>>>()?;
        let outcome = if batch.is_empty() {
            self.appender.check(&self.space, head)?
        } else {
            self.appender.append(&self.space, head, end, &format::encode_batch(&batch))?
        };
        match outcome {
            Outcome::Lost(newer) => return self.follow(head, newer),
            Outcome::Won if batch.is_empty() => {}
            Outcome::Won => self.remember(batch, entries),
        }
        for entry in entries.iter().filter(|entry| entry.header.write.is_some()) {
            self.recent.get_mut().expect_receipt(entry.header.revision);
        }
        Ok(Appended::At(end))
    }

    fn start(&self) -> Result<Head> {
        format::decode_head(self.space.get([get(self.space.keys.start())])?.key().as_ref())
    }

    fn entry(&self, revision: u64) -> Result<Option<Entry>> {
        self.sealed(revision)?.map(|sealed| sealed.open()).transpose()
    }

    fn hash_at(&self, revision: u64) -> Result<Option<Digest>> {
        let head = self.recent.borrow().head;
        if revision == 0 || revision >= head.0 {
            return Ok((revision == head.0).then_some(head.1));
        }
        match self.sealed(revision)? {
            Some(sealed) => Ok(Some(sealed.hash)),
            None => self.start().map(|start| (revision == start.0).then_some(start.1)),
        }
    }

    fn read(&self, after: u64) -> Result<Vec<Sealed>> {
        self.page(after, PAGE_ENTRIES)
    }

    /// The keeper makes its own, since these rows are only what one replica saw change.
    fn snapshot(&mut self, _rows: Vec<(RowKey, Option<Row>)>) -> Result<()> {
        Ok(())
    }

    fn receipt(&self, revision: u64) -> Result<Option<Record>> {
        if let Some(own) = self.recent.borrow().receipt(revision) {
            return Ok(own.clone());
        }
        if let Some(unsaved) = self.outbox.unsaved(revision) {
            return Ok(Some(unsaved));
        }
        let mut answer = self.space.get([get(self.space.keys.at(Series::Receipts, revision))])?;
        let Some(found) = answer.key() else { return Ok(None) };
        Ok(serde_json::from_slice(&self.space.fetch(&found, answer.moment)?)?)
    }

    /// Returns before they are durable.
    fn save_receipts(&mut self, receipts: &BTreeMap<u64, Record>) -> Result<()> {
        receipts.iter().for_each(|(at, record)| self.recent.get_mut().note_receipt(*at, record));
        self.outbox.save(receipts);
        Ok(())
    }

    /// That is the keeper's work.
    fn scrub(&mut self) -> Result<()> {
        Ok(())
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn post(&mut self, notice: Vec<u8>) {
        self.outbox.post(notice);
    }

    fn listen(&mut self, listener: Listener) {
        self.ears.attach(listener, self.recent.get_mut().head.0);
    }

    fn close(self) -> Result<()> {
        let unsaved = || StoreError::Etcd("the last receipts may not have been saved".to_owned());
        self.outbox.drain(DRAIN).then_some(()).ok_or_else(unsaved)
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        self.spaces.iter().for_each(|space| space.members.close());
    }
}
