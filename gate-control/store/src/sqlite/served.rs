//! The SQLite store as the driver sees it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use jiff::Timestamp;
use ledger::{Commit, Ledger, Snapshot};
use plane::{ReceiptRecord, Room};
use rusqlite::Connection;

use super::fair_mutex::FairMutex;
use super::log::Connected;
use super::upkeep::{Next, Shared, Upkeep};
use super::{Files, Progress, Readers, Sqlite, load};
use crate::unsaved::UnsavedReceipts;
use crate::{Appended, Position, Reader, Result, Retention, SnapshotNeed, Storage};

/// One that is dropped leaves its files as they are, and loses what it had yet to write aside.
#[derive(Debug)]
pub struct ServedSqlite {
    pub(super) shared: Arc<Shared>,
    /// Locked before the connection.
    pub(super) upkeep: Arc<FairMutex<Upkeep>>,
    /// Absent if the store has no files.
    readers: Option<Arc<Readers>>,
    runner: Runner,
    retention: Retention,
    /// The size of the entries that no snapshot has, and since when there have been any.
    tail: Option<(u64, Instant)>,
}

/// Who does the upkeep.
#[derive(Debug)]
enum Runner {
    /// It ends when the sender is dropped.
    Thread(SyncSender<()>, JoinHandle<()>),
    /// The driver, as soon as it has handed over any.
    Driver,
    Nobody,
}

impl ServedSqlite {
    /// It watches its files, keeps room for stops, and writes aside on a thread of its own.
    pub fn open(path: &Path, retention: Retention) -> Result<Self> {
        let mut store = Self::open_idle(path, retention)?;
        let (wake, woken) = mpsc::sync_channel(1);
        let (shared, upkeep) = (Arc::clone(&store.shared), Arc::clone(&store.upkeep));
        let thread = thread::Builder::new().name("haltgate-upkeep".to_owned());
        store.runner = Runner::Thread(wake, thread.spawn(move || run(&shared, &upkeep, &woken))?);
        Ok(store)
    }

    /// For a store in memory. Each snapshot and receipt is written before its call returns, every
    /// reader uses the one connection, and everything is kept.
    pub fn without_thread(store: Sqlite) -> Self {
        let mut store = Self::new(store, UnsavedReceipts::default(), Retention::default());
        store.runner = Runner::Driver;
        store
    }

    /// For any thread. It never uses the driver's connection, unless the store has no files.
    pub fn shared_reader(&self) -> Arc<dyn Reader + Send + Sync> {
        match &self.readers {
            Some(readers) => Arc::clone(readers) as _,
            None => Arc::clone(&self.shared) as _,
        }
    }

    /// Nobody does its upkeep yet.
    pub(super) fn open_idle(path: &Path, retention: Retention) -> Result<Self> {
        let unsaved = UnsavedReceipts::default();
        let readers = Arc::new(Readers::new(path.to_owned(), unsaved.clone()));
        let store = Sqlite::serve(path, &readers)?;
        *readers.pause() = store.files.as_ref().map(Files::seen);
        Ok(Self::new(store, unsaved, retention))
    }

    fn new(store: Sqlite, unsaved: UnsavedReceipts, retention: Retention) -> Self {
        Self {
            readers: store.files.as_ref().map(|files| Arc::clone(&files.readers)),
            shared: Arc::new(Shared::new(store, unsaved)),
            upkeep: Arc::new(FairMutex::new(Upkeep::new(retention))),
            runner: Runner::Nobody,
            retention,
            tail: None,
        }
    }

    fn wake(&self) {
        match &self.runner {
            Runner::Thread(wake, _) => _ = wake.try_send(()),
            Runner::Driver => self.upkeep.lock().finish(&self.shared),
            Runner::Nobody => {}
        }
    }

    fn stop_thread(&mut self) {
        if let Runner::Thread(wake, thread) = std::mem::replace(&mut self.runner, Runner::Nobody) {
            drop(wake);
            _ = thread.join();
        }
    }

    fn grow_tail(&mut self, bytes: u64) {
        if bytes > 0 {
            self.tail.get_or_insert((0, Instant::now())).0 += bytes;
        }
    }
}

impl Storage for ServedSqlite {
    fn load(&mut self) -> Result<(Ledger, Position)> {
        let loaded = {
            let mut upkeep = self.upkeep.lock();
            upkeep.reset(&self.shared);
            let mut store = self.shared.store.lock();
            store.is_accepted = false;
            let loaded = store.view(load::load)?;
            (store.position, store.progress) = (loaded.position, Some(Progress::read(&store.db)?));
            loaded
        };
        self.tail = None;
        self.grow_tail(loaded.tail_bytes);
        Ok((loaded.ledger, loaded.position))
    }

    fn append(&mut self, position: Position, commit: &Commit) -> Result<Appended> {
        let mut store = self.shared.store.lock();
        let is_first = !store.is_accepted;
        let (position, bytes) = store.append_measured(position, commit)?;
        drop(store);
        self.grow_tail(bytes);
        if is_first {
            self.wake();
        }
        Ok(Appended::At(position))
    }

    fn reader(&self) -> &dyn Reader {
        &*self.shared
    }

    fn snapshot_need(&self) -> SnapshotNeed {
        let holds_back =
            |(bytes, since): (u64, Instant)| self.retention.needs_snapshot(bytes, since.elapsed());
        if self.shared.inbox().is_busy {
            SnapshotNeed::Busy
        } else if self.tail.is_some_and(holds_back) {
            SnapshotNeed::Now
        } else {
            SnapshotNeed::WhenDue
        }
    }

    fn snapshot(&mut self, snapshot: Snapshot) {
        let mut inbox = self.shared.inbox();
        inbox.snapshots.push_back(snapshot);
        (inbox.is_busy, self.tail) = (true, None);
        drop(inbox);
        self.wake();
    }

    fn save_receipts(&mut self, receipts: BTreeMap<u64, ReceiptRecord>) {
        if !receipts.is_empty() {
            self.shared.unsaved.add(receipts);
            self.wake();
        }
    }

    fn room(&mut self) -> Room {
        self.shared.store.lock().room()
    }

    fn reopen(&mut self) -> Result<()> {
        self.shared.store.lock().reopen()
    }

    /// Leaves the whole store in its one file.
    fn close(mut self) -> Result<()> {
        self.stop_thread();
        let mut store = self.shared.store.lock();
        store.check_files()?;
        store.is_accepted = true;
        drop(store);
        self.upkeep.lock().finish(&self.shared);
        let mut store = self.shared.store.lock();
        store.prepare_to_close()?;
        let db = std::mem::replace(&mut store.db, Connection::open_in_memory()?);
        db.close().map_err(|(_, error)| error.into())
    }
}

impl Drop for ServedSqlite {
    fn drop(&mut self) {
        self.stop_thread();
        if let Some(readers) = &self.readers {
            drop(readers.close());
        }
    }
}

fn run(shared: &Shared, upkeep: &FairMutex<Upkeep>, woken: &Receiver<()>) {
    loop {
        let next = upkeep.lock().round(shared, Timestamp::now());
        let (until, may_wake) = match next {
            Next::Continue => (Instant::now(), true),
            Next::Sleep(time) => (Instant::now() + time, false),
            Next::Idle(time) => (Instant::now() + time, true),
        };
        loop {
            match woken.recv_timeout(until.saturating_duration_since(Instant::now())) {
                Err(RecvTimeoutError::Disconnected) => return,
                Ok(()) if !may_wake => {}
                _ => break,
            }
        }
    }
}
