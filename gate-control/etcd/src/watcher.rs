//! Watches for the other replicas' appends and notices.
//!
//! Every member is watched at once, and whichever tells first is believed. So a member that is
//! frozen, lagging or cut off costs nothing, and need not be detected. A watch that ends begins
//! again from the present: events may be lost, and nothing that is safe depends on it.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use etcd_client::{Error, KeyValue, WatchFilterType, WatchOptions};
use prost::Message;
use store::storage::{Listener, PeerEvent, Position};

use super::format;
use super::keys::Keys;
use super::members::Member;

const REWATCH_PERIOD: Duration = Duration::from_millis(250);
/// A watch that has lagged is sent up to a thousand revisions at once.
const ANSWER_BYTES: usize = 64 << 20;
/// A sender that has been silent for this long has no notice left on its way.
const SENDER_TIMEOUT: Duration = Duration::from_secs(3600);

/// What one replica posts at once.
#[derive(Message)]
pub(super) struct Notices {
    #[prost(fixed64, tag = 1)]
    pub(super) sender: u64,
    #[prost(uint64, tag = 2)]
    pub(super) sequence: u64,
    #[prost(bytes, repeated, tag = 3)]
    pub(super) all: Vec<Vec<u8>>,
}

#[derive(Debug)]
pub(super) struct Watcher {
    keys: Keys,
    /// This replica, as a sender.
    own: u64,
    state: Mutex<WatchState>,
}

#[derive(Default)]
struct WatchState {
    listener: Option<Listener>,
    /// The revision and the number of batches. Neither goes back, so they are ordered as a pair.
    reached: (u64, u64),
    /// The last from each sender, and when it came.
    sequences: HashMap<u64, (u64, Instant)>,
}

impl Watcher {
    pub(super) fn new(keys: Keys, own: u64) -> Self {
        Self { keys, own, state: Mutex::default() }
    }

    /// Tells at once what was heard before there was a listener.
    pub(super) fn attach(&self, listener: Listener, known: Position) {
        let mut state = self.lock();
        let (revision, batches) = state.reached;
        if (revision, batches) > (known.head.0, known.batches) {
            listener(PeerEvent::Grew { revision, batches });
        }
        state.listener = Some(listener);
    }

    /// After a load, which may have found a shorter log.
    pub(super) fn rewind(&self, position: Position) {
        self.lock().reached = (position.head.0, position.batches);
    }

    pub(super) async fn follow(self: Arc<Self>, member: Arc<Member>) {
        loop {
            let ended = self.watch(&member).await;
            tracing::trace!(member = member.url, error = ?ended.err(), "a watch ended");
            tokio::time::sleep(REWATCH_PERIOD).await;
        }
    }

    async fn watch(&self, member: &Member) -> Result<(), Error> {
        let mut client = member.client().await?;
        // The read renews an expired login, which a watch would not, and leaves no gap before it.
        let read = client.get(self.keys.head(), None).await?;
        read.kvs().iter().for_each(|found| self.handle_key(found));
        let options = (WatchOptions::new().with_prefix())
            .with_start_revision(read.header().map_or(0, |header| header.revision() + 1))
            .with_filters([WatchFilterType::NoDelete]);
        let mut watches = client.watch_client().max_decoding_message_size(ANSWER_BYTES);
        let mut stream = watches.watch(self.keys.watched(), Some(options)).await?;
        while let Some(response) = stream.message().await?
            && !response.canceled()
        {
            response
                .events()
                .iter()
                .filter_map(|event| event.kv())
                .for_each(|kv| self.handle_key(kv));
        }
        Ok(())
    }

    fn handle_key(&self, found: &KeyValue) {
        let WatchState { listener, reached, sequences } = &mut *self.lock();
        let tell = |event| _ = listener.as_ref().map(|listener| listener(event));
        if found.key() == self.keys.head().as_bytes() {
            if let Ok(Position { head: (revision, _), batches }) =
                format::decode_position(Some(found))
                && (revision, batches) > *reached
            {
                *reached = (revision, batches);
                tell(PeerEvent::Grew { revision, batches });
            }
        } else if let Ok(Notices { sender, sequence, all }) = Notices::decode(found.value())
            && sender != self.own
            && sequences.get(&sender).is_none_or(|(last, _)| sequence > *last)
        {
            if sequences.insert(sender, (sequence, Instant::now())).is_none() {
                sequences.retain(|_, (_, at)| at.elapsed() < SENDER_TIMEOUT);
            }
            all.into_iter().map(PeerEvent::Notice).for_each(tell);
        }
    }

    fn lock(&self) -> MutexGuard<'_, WatchState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for WatchState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WatchState").field("reached", &self.reached).finish_non_exhaustive()
    }
}
