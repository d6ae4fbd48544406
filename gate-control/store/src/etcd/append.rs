//! The conditional append: one transaction that compares the head, adds the entries and moves it.
//!
//! The head never returns to a value that it had, so of all the copies of that transaction that
//! reach etcd, at most one succeeds. Whoever finds the head moved reads the log, and knows by the
//! hash whether it was a copy of its own that moved it. The parts of a large append that lost stay
//! until that segment of the log is pruned.

use std::thread;
use std::time::{Duration, Instant};

use etcd_client::{Compare, CompareOp, KeyValue, Txn, TxnOp};

use super::chunked_kv::{ChunkedKv, PART_BYTES};
use super::format;
use super::keys::{Series, delete, get, put};
use super::members::Answer;
use crate::{Head, Result, Sealed, StoreError};

/// How long the others are asked to wait at first. It doubles with each further loss.
const FIRST_TURN: Duration = Duration::from_millis(100);
const LONGEST_TURN: Duration = Duration::from_secs(2);
const TURN_POLL: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) enum Outcome {
    /// Whatever was to be appended is, and the log ended with it at some time during the call.
    Won,
    /// What follows the given head instead.
    Lost(Vec<Sealed>),
}

/// Keeps a replica whose appends take long to make from losing to quicker ones for ever: after
/// two losses it asks the others to wait. Only progress depends on turns, never safety.
#[derive(Debug, Default)]
pub(super) struct Appender {
    losses: u32,
    has_turn: bool,
}

impl Appender {
    /// One linearizable read, unless there is more than a page to catch up on.
    pub(super) fn check(&mut self, kv: &ChunkedKv, head: Head) -> Result<Outcome> {
        let newer = follow(kv, head, kv.get(read_head(kv, head))?)?;
        if !newer.is_empty() {
            return Ok(Outcome::Lost(newer));
        }
        self.give_up_turn(kv)?;
        Ok(Outcome::Won)
    }

    /// Appends `batch`, which is encoded, and takes the log from `head` to `end`.
    pub(super) fn append(
        &mut self,
        kv: &ChunkedKv,
        head: Head,
        end: Head,
        batch: &[u8],
    ) -> Result<Outcome> {
        let (keys, key) = (&kv.keys, kv.keys.at(Series::Log, end.0));
        let at_head = [Compare::value(keys.head(), CompareOp::Equal, format::encode_head(head)?)];
        let is_large = batch.len() > PART_BYTES;
        let turn = FIRST_TURN.saturating_mul(1 << (self.losses + 2 * u32::from(is_large)).min(8));
        let take_turn = put(keys.turn(), serde_json::to_vec(&turn.min(LONGEST_TURN))?);
        let wants_turn = is_large || self.losses > 0;

        self.has_turn |= is_large;
        let stage = |part| kv.write_if(&at_head, vec![part, take_turn.clone()]);
        let answer = match kv.stage(key, batch, stage)? {
            Some(mut writes) => {
                writes.extend([put(keys.head(), format::encode_head(end)?), delete(keys.turn())]);
                self.commit(kv, head, &at_head, writes)?
            }
            None => Some(kv.get(read_head(kv, head))?),
        };
        let Some(answer) = answer else {
            *self = Self::default();
            return Ok(Outcome::Won);
        };

        let newer = follow(kv, head, answer)?;
        if newer.iter().any(|sealed| (sealed.revision, sealed.hash) == end) {
            *self = Self::default();
            return Ok(Outcome::Won);
        }
        self.losses += 1;
        if wants_turn {
            self.has_turn = true;
            kv.write_if(&[], vec![take_turn])?;
        }
        Ok(Outcome::Lost(newer))
    }

    /// `None` if it succeeded, and otherwise the answer to [`read_head`], in which the head has moved.
    fn commit(
        &self,
        kv: &ChunkedKv,
        head: Head,
        at_head: &[Compare],
        writes: Vec<TxnOp>,
    ) -> Result<Option<Answer>> {
        let (began, mut yields) = (Instant::now(), !self.has_turn);
        let read_head = || [vec![get(kv.keys.turn())], read_head(kv, head)].concat();
        loop {
            let is_free = Compare::version(kv.keys.turn(), CompareOp::Equal, 0);
            let guard = Vec::from_iter(at_head.iter().cloned().chain(yields.then_some(is_free)));
            let txn = Txn::new().when(guard).and_then(writes.clone()).or_else(read_head());
            let mut answer = kv.members.txn(txn)?;
            if answer.succeeded {
                return Ok(None);
            }
            loop {
                let turn = answer.key().map(|found| turn_length(&found));
                if !yields || format::decode_head(answer.peek())? != head {
                    return Ok(Some(answer));
                }
                let Some(turn) = turn else { break };
                yields = began.elapsed() < turn;
                if !yields {
                    break;
                }
                thread::sleep(TURN_POLL);
                answer = kv.get(read_head())?;
            }
        }
    }

    fn give_up_turn(&mut self, kv: &ChunkedKv) -> Result<()> {
        if std::mem::take(self).has_turn {
            kv.write_if(&[], vec![delete(kv.keys.turn())])?;
        }
        Ok(())
    }
}

fn turn_length(found: &KeyValue) -> Duration {
    serde_json::from_slice(found.value()).unwrap_or(FIRST_TURN).min(LONGEST_TURN)
}

/// Reads the head, and the first of what follows that one.
fn read_head(kv: &ChunkedKv, head: Head) -> Vec<TxnOp> {
    vec![get(kv.keys.head()), kv.get_near(Series::Log, head.0, 0)]
}

/// Every entry from `head` to the head in the answer to [`read_head`]. The caller checks their chain.
fn follow(kv: &ChunkedKv, head: Head, mut answer: Answer) -> Result<Vec<Sealed>> {
    let (end, mut newer) = (format::decode_head(answer.key().as_ref())?, Vec::new());
    if end == head {
        return Ok(newer);
    }
    for found in answer.range() {
        newer.extend(format::decode_batch(&kv.fetch(&found, answer.etcd_revision)?)?);
    }
    let reached = newer.last().map_or(head.0, |last| last.revision);
    if reached < end.0 {
        kv.walk(Series::Log, reached, answer.etcd_revision, |revision, bytes| {
            newer.extend(format::decode_batch(&bytes)?);
            Ok(revision < end.0)
        })?;
    }
    let is_whole = (head.0 + 1..=end.0).eq(newer.iter().map(|sealed| sealed.revision));
    if end.0 > head.0 && !is_whole {
        return Err(StoreError::Etcd("the log was pruned past this replica".to_owned()));
    }
    if newer.last().is_none_or(|last| last.hash != end.1) {
        return Err(StoreError::Damaged("another program has changed the log".to_owned()));
    }
    Ok(newer)
}
