//! The store on etcd, which any number of replicas share as equals.
//!
//! Safety rests on two things: the conditional append, and linearizable reads of the head. Watches,
//! turns and the compactor's lock only make it quick.

mod append;
mod chunked_kv;
mod compactor;
mod format;
mod keys;
mod lock;
mod members;
mod outbox;
mod point_in_time;
mod quota;
mod recent;
mod retention;
#[cfg(test)]
mod tests;
mod transfer;
mod watcher;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use etcd_client::{Compare, CompareOp};
use model::secret;
use state::ledger::{Digest, Entry, Ledger, Row, RowKey};
use state::plane::ReceiptRecord;

use self::append::{Appender, Outcome};
use self::chunked_kv::{ChunkedKv, KEY_BYTES};
use self::compactor::{Backlog, Compactor};
use self::keys::{Series, get, put};
use self::members::Priority;
use self::outbox::Outbox;
use self::point_in_time::PointInTime;
use self::recent::Recent;
pub(crate) use self::transfer::{Destination, back_up};
use self::watcher::Watcher;
use super::storage::Listener;
use super::{
    Appended, EtcdOptions, Head, PAGE_BYTES, PAGE_ENTRIES, Result, Sealed, Storage, StoreError,
    StoreIdentity,
};
use crate::records;

/// How long closing waits for the last receipts and notices.
const DRAIN: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Etcd {
    kv: Arc<ChunkedKv>,
    appender: Appender,
    recent: RefCell<Recent>,
    backlog: Arc<Backlog>,
    watcher: Arc<Watcher>,
    outbox: Outbox,
    _closer: Closer,
}

/// Ends the store's threads, and whatever they are asking of etcd.
#[derive(Debug)]
struct Closer {
    kvs: [Arc<ChunkedKv>; 2],
    _compactor: mpsc::Sender<()>,
}

impl Etcd {
    /// Waits for no answer from etcd.
    pub(crate) fn open(options: &EtcdOptions) -> Result<Self> {
        let kv = Arc::new(ChunkedKv::new(options, Priority::Urgent)?);
        let (bulk, backlog) = (Arc::new(ChunkedKv::new(options, Priority::Bulk)?), Arc::default());
        let sender = u64::from_be_bytes(secret::random()?);
        let watcher = Arc::new(Watcher::new(kv.keys.clone(), sender));
        // This also logs in to each member before it is needed in a hurry.
        kv.members.spawn_for_each(|member| Arc::clone(&watcher).follow(member));
        let compactor = Compactor::new(Arc::clone(&bulk), Arc::clone(&backlog), options);
        let (running, stopped) = mpsc::channel();
        thread::Builder::new()
            .name("haltgate-compactor".into())
            .spawn(move || compactor.run(&stopped))?;
        Ok(Self {
            outbox: Outbox::open(&kv, sender, Arc::clone(&backlog))?,
            _closer: Closer { kvs: [Arc::clone(&kv), bulk], _compactor: running },
            appender: Appender::default(),
            recent: RefCell::default(),
            kv,
            backlog,
            watcher,
        })
    }

    /// Which store is under the prefix, if any.
    pub(crate) fn identity(&self) -> Result<Option<StoreIdentity>> {
        let found = self.kv.get([get(self.kv.keys.origin())])?.key();
        Ok(found.map(|found| serde_json::from_slice(found.value())).transpose()?)
    }

    /// Begins the log unless there is one, and returns the identity of whichever is there.
    pub(crate) fn found(&self, identity: StoreIdentity, first: &Entry) -> Result<StoreIdentity> {
        let (keys, sealed) = (&self.kv.keys, Sealed::new(first, Digest::default())?);
        let is_empty =
            [keys.head(), keys.lock()].map(|key| Compare::version(key, CompareOp::Equal, 0));
        let (key, head) = (keys.at(Series::Log, sealed.revision), (sealed.revision, sealed.hash));
        let stage = |part| self.kv.write_if(&is_empty, vec![part]);
        if let Some(mut writes) = self.kv.stage(key, &format::encode_batch(&[sealed]), stage)? {
            writes.push(put(keys.origin(), serde_json::to_vec(&identity)?));
            writes.push(put(keys.head(), format::encode_head(head)?));
            self.kv.write_if(&is_empty, writes)?;
        }
        let cause =
            "a restore into this prefix is under way, or was cut short and must be repeated";
        self.identity()?.ok_or_else(|| StoreError::Etcd(cause.to_owned()))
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
            let mut answer = self.kv.get([get(self.kv.keys.start())])?;
            let after = after.max(format::decode_head(answer.key().as_ref())?.0);
            self.kv.walk(Series::Log, after, answer.etcd_revision, |_, bytes| {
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
        let (point, mut recent) = (PointInTime::take(&self.kv)?, Recent::default());
        self.watcher.rewind(point.head.0);
        let state = point.replay(|sealed, entry| {
            recent.trim();
            recent.push(sealed, entry);
        })?;
        recent.head = point.head;
        self.recent.replace(recent);
        self.backlog.reset(state.tail_bytes);
        self.backlog.note(&self.recent.borrow().erasures);
        Ok((state.ledger, point.head, point.manifest.head.0))
    }

    fn append(&mut self, head: Head, entries: &[Entry]) -> Result<Appended> {
        let mut end = head;
        let seal = |entry| Sealed::new(entry, end.1).inspect(|it| end = (it.revision, it.hash));
        let batch = entries.iter().map(seal).collect::<Result<Vec<_>>>()?;
        let outcome = if batch.is_empty() {
            self.appender.check(&self.kv, head)?
        } else {
            self.appender.append(&self.kv, head, end, &format::encode_batch(&batch))?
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
        format::decode_head(self.kv.get([get(self.kv.keys.start())])?.key().as_ref())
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

    /// The compactor makes its own, since these rows are only what one replica saw change.
    fn snapshot(&mut self, _rows: Vec<(RowKey, Option<Row>)>) -> Result<()> {
        Ok(())
    }

    fn receipt(&self, revision: u64) -> Result<Option<ReceiptRecord>> {
        if let Some(own) = self.recent.borrow().receipt(revision) {
            return Ok(own.clone());
        }
        if let Some(unsaved) = self.outbox.unsaved(revision) {
            return Ok(Some(unsaved));
        }
        let mut answer = self.kv.get([get(self.kv.keys.at(Series::Receipts, revision))])?;
        let Some(found) = answer.key() else { return Ok(None) };
        records::decode(self.kv.fetch(&found, answer.etcd_revision)?)
    }

    /// Returns before they are durable.
    fn save_receipts(&mut self, receipts: &BTreeMap<u64, ReceiptRecord>) -> Result<()> {
        receipts.iter().for_each(|(at, record)| self.recent.get_mut().note_receipt(*at, record));
        self.outbox.save(receipts);
        Ok(())
    }

    /// That is the compactor's work.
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
        self.watcher.attach(listener, self.recent.get_mut().head.0);
    }

    fn close(self) -> Result<()> {
        let unsaved = || StoreError::Etcd("the last receipts may not have been saved".to_owned());
        self.outbox.drain(DRAIN).then_some(()).ok_or_else(unsaved)
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        self.kvs.iter().for_each(|kv| kv.members.close());
    }
}
