//! Notices and receipts on their way to etcd. The driver never waits for either.
//!
//! Each kind has a thread with one request in flight, and what gathers meanwhile goes as one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;
use std::{io, thread};

use plane::ReceiptRecord;
use store::unsaved::{Receipts, UnsavedReceipts};
use store::{Result, records};

use super::chunked_kv::{ChunkedKv, KEY_BYTES, PART_BYTES, TxnBatch};
use super::compactor::Backlog;
use super::keys::{Series, put};
use super::watcher::Notices;

const QUEUED_NOTICES: usize = 4096;
/// The driver waits while that many are listed.
const RECEIPTS_AT_ONCE: usize = 1024;
const RETRY_PERIOD: Duration = Duration::from_millis(500);

/// Its threads end when it is dropped.
#[derive(Debug)]
pub(super) struct Outbox {
    notices: SyncSender<Vec<u8>>,
    unsaved: UnsavedReceipts,
    wake: SyncSender<()>,
    threads: [thread::JoinHandle<()>; 2],
}

impl Outbox {
    pub(super) fn open(
        kv: &Arc<ChunkedKv>,
        sender: u64,
        unsaved: UnsavedReceipts,
        backlog: Arc<Backlog>,
    ) -> io::Result<Self> {
        let (notices, queued) = mpsc::sync_channel(QUEUED_NOTICES);
        let (wake, woken) = mpsc::sync_channel(1);
        let named = |name: &str| thread::Builder::new().name(name.to_owned());
        let poster = named("haltgate-notices").spawn({
            let kv = Arc::clone(kv);
            move || post(&kv, sender, &queued)
        })?;
        let saver = named("haltgate-receipts").spawn({
            let (kv, unsaved) = (Arc::clone(kv), unsaved.clone());
            move || woken.iter().for_each(|()| save_all(&kv, &unsaved, &backlog))
        })?;
        Ok(Self { notices, unsaved, wake, threads: [poster, saver] })
    }

    pub(super) fn post(&self, notice: Vec<u8>) {
        if notice.len() > PART_BYTES || self.notices.try_send(notice).is_err() {
            tracing::debug!("dropped a notice to the other replicas");
        }
    }

    pub(super) fn save(&self, receipts: BTreeMap<u64, ReceiptRecord>) {
        self.unsaved.add(receipts);
        _ = self.wake.try_send(());
    }

    /// Says whether all that was queued has gone within that time.
    pub(super) fn drain(self, timeout: Duration) -> bool {
        let Self { threads, notices, wake, .. } = self;
        drop((notices, wake));
        let (done, finished) = mpsc::channel();
        let join = move || done.send(threads.map(|thread| thread.join().is_ok()));
        thread::Builder::new().spawn(join).is_ok() && finished.recv_timeout(timeout).is_ok()
    }
}

fn post(kv: &ChunkedKv, sender: u64, queued: &Receiver<Vec<u8>>) {
    for (sequence, first) in (1..).zip(queued) {
        let (mut bytes, mut all) = (first.len(), vec![first]);
        while bytes < PART_BYTES
            && let Ok(next) = queued.try_recv()
        {
            bytes += next.len();
            all.push(next);
        }
        let value = prost::Message::encode_to_vec(&Notices { sender, sequence, all });
        if let Err(error) = kv.write_if(&[], vec![put(kv.keys.notice(), value)]) {
            tracing::debug!(%error, "lost notices to the other replicas");
        }
    }
}

fn save_all(kv: &ChunkedKv, unsaved: &UnsavedReceipts, backlog: &Backlog) {
    while let receipts = unsaved.oldest(RECEIPTS_AT_ONCE)
        && !receipts.is_empty()
        && !kv.members.is_closed()
    {
        match save(kv, &receipts, backlog) {
            Ok(()) => unsaved.mark_saved(&receipts),
            Err(error) => {
                tracing::debug!(%error, "receipts are waiting for etcd");
                thread::sleep(RETRY_PERIOD);
            }
        }
    }
}

fn save(kv: &ChunkedKv, receipts: &Receipts, backlog: &Backlog) -> Result<()> {
    let (mut batch, mut bytes) = (TxnBatch::default(), 0);
    for (number, (revision, record)) in (1..).zip(receipts) {
        let (key, json) = (kv.keys.at(Series::Receipts, *revision), records::encode(&**record)?);
        let writes = kv.stage(key, json.as_bytes(), |part| kv.write_if(&[], vec![part]))?;
        bytes += json.len() as u64 + KEY_BYTES;
        if batch.add(writes.unwrap_or_default(), json.len()) || number == receipts.len() {
            kv.write_if(&[], batch.take())?;
        }
    }
    backlog.grow(bytes);
    Ok(())
}
