//! The conditional append: one transaction that compares the head, adds the entries and the batch,
//! and moves it.
//!
//! The head never returns to a value that it had, so of all the copies of that transaction that
//! reach etcd, at most one succeeds. Whoever finds the head moved reads the log, and knows by the
//! hash whether it was a copy of its own that moved it. The parts of a large append that lost stay
//! until that segment of the log is pruned.

use std::thread;
use std::time::{Duration, Instant};

use etcd_client::{Compare, CompareOp, KeyValue, Txn, TxnOp};
use ledger::{AccountBatch, Commit};
use store::{Position, Result, Sealed, StoreError, records};

use super::chunked_kv::{ChunkedKv, KEY_BYTES, PART_BYTES};
use super::keys::{self, Series, delete, get, put};
use super::members::Answer;
use super::{evicted, format};

/// How long the others are asked to wait at first. It doubles with each further loss.
const FIRST_TURN: Duration = Duration::from_millis(100);
const LONGEST_TURN: Duration = Duration::from_secs(2);
const TURN_POLL: Duration = Duration::from_millis(1);
/// So that a batch takes one request. With the last part of the entries, it is within etcd's limit.
const BATCH_PART_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) enum Outcome {
    /// Whatever was to be appended is, and the log ended with it at some time during the call.
    Won,
    Lost(Newer),
}

/// What follows a position. The caller checks the chain of its entries.
#[derive(Debug, Default)]
pub(super) struct Newer {
    pub(super) entries: Vec<Sealed>,
    pub(super) batches: Vec<AccountBatch>,
    /// What those batches take.
    pub(super) batch_bytes: u64,
    pub(super) end: Position,
}

/// A commit as etcd is to hold it.
#[derive(Debug)]
pub(super) struct Encoded {
    from: Position,
    pub(super) entries: Vec<Sealed>,
    batch: Option<Vec<u8>>,
    pub(super) end: Position,
}

impl Encoded {
    pub(super) fn new(from: Position, commit: &Commit) -> Result<Self> {
        let mut end = from;
        if let Some(batch) = &commit.batch {
            end.batches += 1;
            if (batch.number, batch.after) != (end.batches, from.head.0) {
                return Err(StoreError::Etcd(format!("batch {} is out of order", batch.number)));
            }
        }
        let seal =
            |entry| Sealed::new(entry, end.head.1).inspect(|it| end.head = (it.revision, it.hash));
        let entries = commit.entries.iter().map(seal).collect::<Result<_>>()?;
        Ok(Self {
            from,
            entries,
            batch: commit.batch.as_ref().map(records::encode_batch).transpose()?,
            end,
        })
    }

    pub(super) fn batch_bytes(&self) -> u64 {
        self.batch.as_ref().map_or(0, |batch| batch.len() as u64 + KEY_BYTES)
    }

    /// A batch alone has no hash to be known by, so it always counts as another replica's.
    fn is_first_of(&self, newer: &Newer) -> bool {
        let before = newer.batches.iter().take_while(|batch| batch.after < self.end.head.0);
        newer.entries.iter().any(|sealed| (sealed.revision, sealed.hash) == self.end.head)
            && before.map(|it| records::encode_batch(it).ok()).eq(self.batch.clone().map(Some))
    }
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
    pub(super) fn check(&mut self, kv: &ChunkedKv, position: Position) -> Result<Outcome> {
        let newer = follow(kv, position, kv.get(read_head(kv, position))?)?;
        if newer.end != position {
            return Ok(Outcome::Lost(newer));
        }
        self.give_up_turn(kv)?;
        Ok(Outcome::Won)
    }

    /// `encoded` is `commit`, whose evicted grants are written first.
    pub(super) fn append(
        &mut self,
        kv: &ChunkedKv,
        commit: &Commit,
        encoded: &Encoded,
    ) -> Result<Outcome> {
        let (keys, &Encoded { from, end, .. }) = (&kv.keys, encoded);
        let at_head =
            [Compare::value(keys.head(), CompareOp::Equal, format::encode_position(from)?)];
        let entries = (end.head != from.head).then(|| format::encode_entries(&encoded.entries));
        let values = [
            (keys.at(Series::Log, end.head.0), entries.as_ref(), PART_BYTES),
            (keys.at(Series::Batches, end.batches), encoded.batch.as_ref(), BATCH_PART_BYTES),
        ];
        let is_large = !commit.evicted.is_empty()
            || values.iter().any(|(_, bytes, part)| bytes.is_some_and(|it| it.len() > *part));
        let turn = FIRST_TURN.saturating_mul(1 << (self.losses + 2 * u32::from(is_large)).min(8));
        let take_turn = take_turn(kv, turn)?;
        let wants_turn = is_large || self.losses > 0;

        self.has_turn |= is_large;
        let write_ahead = |mut writes: Vec<TxnOp>| {
            writes.push(take_turn.clone());
            kv.write_if(&at_head, writes)
        };
        let stage = || -> Result<Option<Vec<TxnOp>>> {
            if !evicted::add(kv, &commit.evicted, from.head.0, write_ahead)? {
                return Ok(None);
            }
            let mut writes =
                vec![put(keys.head(), format::encode_position(end)?), delete(keys.turn())];
            for (key, bytes, part_bytes) in values {
                let Some(bytes) = bytes else { continue };
                match kv.stage_in_parts_of(part_bytes, key, bytes, |it| write_ahead(vec![it]))? {
                    Some(last) => writes.extend(last),
                    None => return Ok(None),
                }
            }
            Ok(Some(writes))
        };
        let answer = match stage()? {
            Some(writes) => self.commit(kv, from, &at_head, writes)?,
            None => Some(kv.get(read_head(kv, from))?),
        };
        let Some(answer) = answer else {
            *self = Self::default();
            return Ok(Outcome::Won);
        };

        let newer = follow(kv, from, answer)?;
        if encoded.is_first_of(&newer) {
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
        from: Position,
        at_head: &[Compare],
        writes: Vec<TxnOp>,
    ) -> Result<Option<Answer>> {
        let (began, mut yields) = (Instant::now(), !self.has_turn);
        let read_head = || [vec![get(kv.keys.turn())], read_head(kv, from)].concat();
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
                if !yields || format::decode_position(answer.peek())? != from {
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

/// Asks the others to wait for that long, or until the next append.
pub(super) fn take_turn(kv: &ChunkedKv, length: Duration) -> Result<TxnOp> {
    Ok(put(kv.keys.turn(), serde_json::to_vec(&length.min(LONGEST_TURN))?))
}

fn turn_length(found: &KeyValue) -> Duration {
    serde_json::from_slice(found.value()).unwrap_or(FIRST_TURN).min(LONGEST_TURN)
}

/// Reads the head, and the first of what follows that position.
fn read_head(kv: &ChunkedKv, from: Position) -> Vec<TxnOp> {
    let entries = kv.get_near(Series::Log, from.head.0, 0);
    vec![get(kv.keys.head()), entries, kv.get_near(Series::Batches, from.batches, 0)]
}

/// All from that position to the one in the answer to [`read_head`].
fn follow(kv: &ChunkedKv, from: Position, mut answer: Answer) -> Result<Newer> {
    let changed = || StoreError::Damaged("another program has changed the log".to_owned());
    let head = answer.key();
    let end = format::decode_position(head.as_ref())?;
    if format::is_outdated(head.as_ref()) || end.head.0 < from.head.0 || end.batches < from.batches
    {
        return Err(changed());
    }
    let mut newer = Newer { end, ..Newer::default() };
    for bytes in rest(kv, Series::Log, from.head.0, end.head.0, &mut answer)? {
        newer.entries.extend(format::decode_entries(&bytes)?);
    }
    for bytes in rest(kv, Series::Batches, from.batches, end.batches, &mut answer)? {
        newer.batches.push(records::decode_batch(&bytes)?);
        newer.batch_bytes += bytes.len() as u64 + KEY_BYTES;
    }
    if !(from.head.0 + 1..=end.head.0).eq(newer.entries.iter().map(|sealed| sealed.revision))
        || !(from.batches + 1..=end.batches).eq(newer.batches.iter().map(|batch| batch.number))
    {
        return Err(StoreError::Etcd("the log was pruned past this replica".to_owned()));
    }
    if newer.entries.last().map_or(from.head.1, |last| last.hash) != end.head.1 {
        return Err(changed());
    }
    Ok(newer)
}

/// The values of a series up to `last`, the first of which the answer's next read has found.
fn rest(
    kv: &ChunkedKv,
    series: Series,
    mut after: u64,
    last: u64,
    answer: &mut Answer,
) -> Result<Vec<Vec<u8>>> {
    let mut values = Vec::new();
    for found in answer.range() {
        if after < last {
            after = keys::number_of(&found)?;
            values.push(kv.fetch(&found, answer.etcd_revision)?);
        }
    }
    if after < last {
        kv.walk(series, after, answer.etcd_revision, |number, bytes| {
            values.push(bytes);
            Ok(number < last)
        })?;
    }
    Ok(values)
}
