//! Notices and receipts on their way to etcd. The driver never waits for either.
//!
//! Each kind has a thread with one request in flight, and what gathers meanwhile goes as one.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::keeper::Backlog;
use super::keys::{Series, put};
use super::news::Notices;
use super::space::{Bundle, KEY_BYTES, PART_BYTES, Space};
use crate::plane::Record;
use crate::store::Result;

const QUEUED_NOTICES: usize = 4096;
/// Beyond this the oldest are dropped, and their writes read as incomplete.
const UNSAVED_RECEIPTS: usize = 65_536;
const RETRY_PERIOD: Duration = Duration::from_millis(500);

type Unsaved = Mutex<BTreeMap<u64, Arc<Record>>>;

/// Its threads end when it is dropped.
#[derive(Debug)]
pub(super) struct Outbox {
    notices: SyncSender<Vec<u8>>,
    unsaved: Arc<Unsaved>,
    bell: SyncSender<()>,
    threads: [thread::JoinHandle<()>; 2],
}

impl Outbox {
    pub(super) fn open(space: &Arc<Space>, sender: u64, backlog: Arc<Backlog>) -> io::Result<Self> {
        let (notices, queued) = mpsc::sync_channel(QUEUED_NOTICES);
        let ((bell, rung), unsaved) = (mpsc::sync_channel(1), Arc::<Unsaved>::default());
        let named = |name: &str| thread::Builder::new().name(name.to_owned());
        let poster = named("haltgate-notices").spawn({
            let space = Arc::clone(space);
            move || post(&space, sender, &queued)
        })?;
        let saver = named("haltgate-receipts").spawn({
            let (space, unsaved) = (Arc::clone(space), Arc::clone(&unsaved));
            move || rung.iter().for_each(|()| save_all(&space, &unsaved, &backlog))
        })?;
        Ok(Self { notices, unsaved, bell, threads: [poster, saver] })
    }

    pub(super) fn post(&self, notice: Vec<u8>) {
        if notice.len() > PART_BYTES || self.notices.try_send(notice).is_err() {
            tracing::debug!("dropped a notice to the other replicas");
        }
    }

    pub(super) fn save(&self, receipts: &BTreeMap<u64, Record>) {
        let mut unsaved = lock(&self.unsaved);
        unsaved.extend(receipts.iter().map(|(at, record)| (*at, Arc::new(record.clone()))));
        while unsaved.len() > UNSAVED_RECEIPTS {
            unsaved.pop_first();
        }
        _ = self.bell.try_send(());
    }

    pub(super) fn unsaved(&self, revision: u64) -> Option<Record> {
        lock(&self.unsaved).get(&revision).map(|record| Record::clone(record))
    }

    /// Says whether all that was queued has gone within that time.
    pub(super) fn drain(self, patience: Duration) -> bool {
        let Self { threads, notices, bell, .. } = self;
        drop((notices, bell));
        let (done, finished) = mpsc::channel();
        let join = move || done.send(threads.map(|thread| thread.join().is_ok()));
        thread::Builder::new().spawn(join).is_ok() && finished.recv_timeout(patience).is_ok()
    }
}

fn post(space: &Space, sender: u64, queued: &Receiver<Vec<u8>>) {
    for (sequence, first) in (1..).zip(queued) {
        let (mut bytes, mut all) = (first.len(), vec![first]);
        while bytes < PART_BYTES
            && let Ok(next) = queued.try_recv()
        {
            bytes += next.len();
            all.push(next);
        }
        let value = prost::Message::encode_to_vec(&Notices { sender, sequence, all });
        if let Err(error) = space.write_if(&[], vec![put(space.keys.notice(), value)]) {
            tracing::debug!(%error, "lost notices to the other replicas");
        }
    }
}

fn save_all(space: &Space, unsaved: &Unsaved, backlog: &Backlog) {
    let receipts = lock(unsaved).clone();
    while let Err(error) = save(space, &receipts, backlog) {
        if space.members.is_closed() {
            return;
        }
        tracing::debug!(%error, "receipts are waiting for etcd");
        thread::sleep(RETRY_PERIOD);
    }
    lock(unsaved).retain(|at, now| receipts.get(at).is_none_or(|saved| !Arc::ptr_eq(saved, now)));
}

fn save(space: &Space, receipts: &BTreeMap<u64, Arc<Record>>, backlog: &Backlog) -> Result<()> {
    let (mut bundle, mut bytes) = (Bundle::default(), 0);
    for (number, (revision, record)) in (1..).zip(receipts) {
        let (key, json) =
            (space.keys.at(Series::Receipts, *revision), serde_json::to_vec(&**record)?);
        let writes = space.stage(key, &json, |part| space.write_if(&[], vec![part]))?;
        bytes += json.len() as u64 + KEY_BYTES;
        if bundle.add(writes.unwrap_or_default(), json.len()) || number == receipts.len() {
            space.write_if(&[], bundle.take())?;
        }
    }
    backlog.grow(bytes);
    Ok(())
}

fn lock(unsaved: &Unsaved) -> MutexGuard<'_, BTreeMap<u64, Arc<Record>>> {
    unsaved.lock().unwrap_or_else(PoisonError::into_inner)
}
