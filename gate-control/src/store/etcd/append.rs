//! The conditional append: one transaction that compares the head, adds the entries and moves it.
//!
//! The head never returns to a value that it had, so of all the copies of that transaction that
//! reach etcd, at most one succeeds. Whoever finds the head moved reads the log, and knows by the
//! hash whether it was a copy of its own that moved it. The parts of a large append that lost stay
//! until that stretch of the log is pruned.

use std::thread;
use std::time::{Duration, Instant};

use etcd_client::{Compare, CompareOp, KeyValue, Txn, TxnOp};

use super::format;
use super::keys::{Series, delete, get, put};
use super::members::Answer;
use super::space::{PART_BYTES, Space};
use crate::store::{Head, Result, Sealed, StoreError};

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
    pub(super) fn check(&mut self, space: &Space, head: Head) -> Result<Outcome> {
        let newer = follow(space, head, space.get(look(space, head))?)?;
        if !newer.is_empty() {
            return Ok(Outcome::Lost(newer));
        }
        self.give_up_turn(space)?;
        Ok(Outcome::Won)
    }

    /// Appends `batch`, which is encoded, and takes the log from `head` to `end`.
    pub(super) fn append(
        &mut self,
        space: &Space,
        head: Head,
        end: Head,
        batch: &[u8],
    ) -> Result<Outcome> {
        let (keys, key) = (&space.keys, space.keys.at(Series::Log, end.0));
        let at_head = [Compare::value(keys.head(), CompareOp::Equal, format::encode_head(head)?)];
        let is_large = batch.len() > PART_BYTES;
        let turn = FIRST_TURN.saturating_mul(1 << (self.losses + 2 * u32::from(is_large)).min(8));
        let take_turn = put(keys.turn(), serde_json::to_vec(&turn.min(LONGEST_TURN))?);
        let wants_turn = is_large || self.losses > 0;

        self.has_turn |= is_large;
        let stage = |part| space.write_if(&at_head, vec![part, take_turn.clone()]);
        let answer = match space.stage(key, batch, stage)? {
            Some(mut writes) => {
                writes.extend([put(keys.head(), format::encode_head(end)?), delete(keys.turn())]);
                self.commit(space, head, &at_head, writes)?
            }
            None => Some(space.get(look(space, head))?),
        };
        let Some(answer) = answer else {
            *self = Self::default();
            return Ok(Outcome::Won);
        };

        let newer = follow(space, head, answer)?;
        if newer.iter().any(|sealed| (sealed.revision, sealed.hash) == end) {
            *self = Self::default();
            return Ok(Outcome::Won);
        }
        self.losses += 1;
        if wants_turn {
            self.has_turn = true;
            space.write_if(&[], vec![take_turn])?;
        }
        Ok(Outcome::Lost(newer))
    }

    /// `None` if it succeeded, and otherwise the answer to [`look`], in which the head has moved.
    fn commit(
        &self,
        space: &Space,
        head: Head,
        at_head: &[Compare],
        writes: Vec<TxnOp>,
    ) -> Result<Option<Answer>> {
        let (began, mut yields) = (Instant::now(), !self.has_turn);
        let look = || [vec![get(space.keys.turn())], look(space, head)].concat();
        loop {
            let is_free = Compare::version(space.keys.turn(), CompareOp::Equal, 0);
            let guard = Vec::from_iter(at_head.iter().cloned().chain(yields.then_some(is_free)));
            let txn = Txn::new().when(guard).and_then(writes.clone()).or_else(look());
            let mut answer = space.members.txn(txn)?;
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
                answer = space.get(look())?;
            }
        }
    }

    fn give_up_turn(&mut self, space: &Space) -> Result<()> {
        if std::mem::take(self).has_turn {
            space.write_if(&[], vec![delete(space.keys.turn())])?;
        }
        Ok(())
    }
}

fn turn_length(found: &KeyValue) -> Duration {
    serde_json::from_slice(found.value()).unwrap_or(FIRST_TURN).min(LONGEST_TURN)
}

/// Reads the head, and the first of what follows that one.
fn look(space: &Space, head: Head) -> Vec<TxnOp> {
    vec![get(space.keys.head()), space.get_near(Series::Log, head.0, 0)]
}

/// Every entry from `head` to the head in the answer to [`look`]. The caller checks their chain.
fn follow(space: &Space, head: Head, mut answer: Answer) -> Result<Vec<Sealed>> {
    let (end, mut newer) = (format::decode_head(answer.key().as_ref())?, Vec::new());
    if end == head {
        return Ok(newer);
    }
    for found in answer.range() {
        newer.extend(format::decode_batch(&space.fetch(&found, answer.moment)?)?);
    }
    let reached = newer.last().map_or(head.0, |last| last.revision);
    if reached < end.0 {
        space.walk(Series::Log, reached, answer.moment, |revision, bytes| {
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
