//! The store on etcd, which any number of replicas share as equals.
//!
//! Safety rests on two things: the conditional append, and linearizable reads of the head. Watches,
//! turns and the compactor's lock only make it quick.

#![cfg(feature = "etcd")]

mod append;
mod chunked_kv;
mod compactor;
mod evicted;
mod format;
mod index;
mod keys;
mod lock;
mod members;
mod migration;
mod outbox;
mod point_in_time;
mod quota;
mod reader;
mod recent;
#[cfg(test)]
mod tests;
mod transfer;
mod usage;
mod watcher;

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use etcd_client::{Compare, CompareOp};
use ledger::{Commit, Digest, Entry, Ledger, Snapshot};
use model::secret;
use plane::ReceiptRecord;
use store::unsaved::UnsavedReceipts;
use store::{
    Appended, EtcdOptions, Listener, Position, Reader, Result, Sealed, SnapshotNeed, Storage,
    StoreError, StoreIdentity,
};

use self::append::{Appender, Encoded, Newer, Outcome};
use self::chunked_kv::{ChunkedKv, KEY_BYTES};
use self::compactor::{Backlog, Compactor};
use self::keys::{Series, get, put};
use self::members::Priority;
use self::outbox::Outbox;
use self::point_in_time::PointInTime;
use self::reader::EtcdReader;
use self::recent::{Recent, SharedRecent};
pub use self::transfer::{Destination, back_up};
pub use self::usage::read_usage;
use self::watcher::Watcher;

/// How long closing waits for the last receipts and notices.
const DRAIN: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Etcd {
    kv: Arc<ChunkedKv>,
    appender: Appender,
    /// Whether the last load found the current format.
    is_migrated: bool,
    /// The last that the driver was told of.
    position: Position,
    recent: SharedRecent,
    /// The driver's, and one for other threads whose requests do not queue with the driver's.
    reader: EtcdReader,
    shared_reader: Arc<EtcdReader>,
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
    pub fn open(options: &EtcdOptions) -> Result<Self> {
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
        let (recent, unsaved) = (SharedRecent::default(), UnsavedReceipts::default());
        let reader = |kv| EtcdReader::new(Arc::clone(kv), recent.clone(), unsaved.clone());
        Ok(Self {
            reader: reader(&kv),
            shared_reader: Arc::new(reader(&bulk)),
            outbox: Outbox::open(&kv, sender, unsaved, Arc::clone(&backlog))?,
            _closer: Closer { kvs: [Arc::clone(&kv), bulk], _compactor: running },
            appender: Appender::default(),
            is_migrated: false,
            position: Position::default(),
            recent,
            kv,
            backlog,
            watcher,
        })
    }

    /// For any thread that may block. It shows the log as far as this store has followed it.
    pub fn shared_reader(&self) -> Arc<dyn Reader + Send + Sync> {
        self.shared_reader.clone()
    }

    /// Which store is under the prefix, if any.
    pub fn identity(&self) -> Result<Option<StoreIdentity>> {
        let found = self.kv.get([get(self.kv.keys.origin())])?.key();
        Ok(found.map(|found| serde_json::from_slice(found.value())).transpose()?)
    }

    /// Begins the log unless there is one, and returns the identity of whichever is there.
    pub fn found(&self, identity: StoreIdentity, first: &Entry) -> Result<StoreIdentity> {
        let (keys, sealed) = (&self.kv.keys, Sealed::new(first, Digest::default())?);
        let is_empty =
            [keys.head(), keys.lock()].map(|key| Compare::version(key, CompareOp::Equal, 0));
        let (key, head) = (keys.at(Series::Log, sealed.revision), (sealed.revision, sealed.hash));
        let stage = |part| self.kv.write_if(&is_empty, vec![part]);
        if let Some(mut writes) = self.kv.stage(key, &format::encode_entries(&[sealed]), stage)? {
            writes.push(put(keys.origin(), serde_json::to_vec(&identity)?));
            writes.push(put(keys.head(), format::encode_position(Position { head, batches: 0 })?));
            self.kv.write_if(&is_empty, writes)?;
        }
        let cause =
            "a restore into this prefix is under way, or was cut short and must be repeated";
        self.identity()?.ok_or_else(|| StoreError::Etcd(cause.to_owned()))
    }

    /// Checks what other replicas have appended, and takes it in.
    fn follow(&mut self, from: Position, newer: Newer) -> Result<Appended> {
        let (Newer { entries: sealed, batches, batch_bytes, end }, mut head) = (newer, from.head);
        let open = |sealed: &Sealed| {
            // Text may be gone for an erasure that is further on.
            sealed.verify(head, |_| true)?;
            head = (sealed.revision, sealed.hash);
            sealed.open()
        };
        let entries = sealed.iter().map(open).collect::<Result<Vec<_>>>()?;
        self.remember(sealed, &entries, batch_bytes, end);
        Ok(Appended::Overtaken { batches, entries, position: end })
    }

    fn remember(
        &mut self,
        sealed: Vec<Sealed>,
        entries: &[Entry],
        batch_bytes: u64,
        end: Position,
    ) {
        let mut recent = self.recent.lock();
        recent.trim(self.backlog.scrubbed());
        for (sealed, entry) in sealed.into_iter().zip(entries) {
            if sealed.revision == recent.head.0 + 1 {
                self.backlog.grow(sealed.size() as u64 + KEY_BYTES);
                recent.push(sealed, entry);
            }
        }
        self.backlog.grow(batch_bytes);
        self.backlog.note(&recent.erasures);
        self.position = end;
    }
}

impl Storage for Etcd {
    fn load(&mut self) -> Result<(Ledger, Position)> {
        let (point, mut recent) = (PointInTime::take(&self.kv)?, Recent::default());
        self.watcher.rewind(point.position);
        let mut state = point.replay(|sealed, entry| {
            recent.trim(0);
            recent.push(sealed, entry);
        })?;
        recent.head = point.position.head;
        self.backlog.reset(state.entry_bytes + state.batch_bytes);
        self.backlog.note(&recent.erasures);
        self.backlog.note_snapshot(&point.manifest);
        *self.recent.lock() = recent;
        (self.position, self.is_migrated) = (point.position, !point.is_outdated);
        // A compactor stores these from a replay of its own.
        state.ledger.take_derived();
        Ok((state.ledger, point.position))
    }

    fn append(&mut self, position: Position, commit: &Commit) -> Result<Appended> {
        // Only now, so that a store which was loaded and then refused is left as it was.
        if !self.is_migrated {
            migration::migrate(&self.kv)?;
            self.is_migrated = true;
        }
        let encoded = Encoded::new(position, commit)?;
        let outcome = if commit.is_empty() {
            self.appender.check(&self.kv, position)?
        } else {
            self.appender.append(&self.kv, commit, &encoded)?
        };
        let (end, batch_bytes) = (encoded.end, encoded.batch_bytes());
        match outcome {
            Outcome::Lost(newer) => return self.follow(position, newer),
            Outcome::Won if commit.is_empty() => {}
            Outcome::Won => self.remember(encoded.entries, &commit.entries, batch_bytes, end),
        }
        for entry in commit.entries.iter().filter(|entry| entry.header.write.is_some()) {
            self.recent.lock().expect_receipt(entry.header.revision);
        }
        evicted::rewrite(&self.kv, &commit.rewritten, end.head.0)?;
        Ok(Appended::At(end))
    }

    fn reader(&self) -> &dyn Reader {
        &self.reader
    }

    fn snapshot_need(&self) -> SnapshotNeed {
        SnapshotNeed::Never
    }

    /// The compactor makes its own, since these rows are only what one replica saw change.
    fn snapshot(&mut self, _snapshot: Snapshot) {}

    fn save_receipts(&mut self, receipts: BTreeMap<u64, ReceiptRecord>) {
        receipts.iter().for_each(|(at, record)| self.recent.lock().note_receipt(*at, record));
        self.outbox.save(receipts);
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn post(&mut self, notice: Vec<u8>) {
        self.outbox.post(notice);
    }

    fn listen(&mut self, listener: Listener) {
        self.watcher.attach(listener, self.position);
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
