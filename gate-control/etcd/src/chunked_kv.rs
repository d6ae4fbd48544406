//! The store's part of etcd, holding values of any size although a request has 1.5 MiB at most.
//!
//! A small value is in its key. A larger one is in parts under a random name, which nothing refers
//! to until the key is written. So whoever dies half way has changed no value.

use std::iter;

use etcd_client::{Compare, GetOptions, KeyValue, Txn, TxnOp};
use model::secret;
use prost::Message;
use store::{EtcdOptions, Result, StoreError};

use super::keys::{self, Keys, Series, delete_prefix, delete_range, get_at, put};
use super::members::{Answer, Members, Priority};

/// With `PAGE_KEYS`, this bounds the answer to a read of a series.
const INLINE_BYTES: usize = 16 << 10;
const PAGE_KEYS: i64 = 64;
/// etcd walks the whole of a range to count it, whatever the limit on the answer.
const PAGE_NUMBERS: u64 = 1024;
/// Small enough that a stop queued behind one in etcd's own log is hardly delayed.
pub(super) const PART_BYTES: usize = 256 << 10;
/// A transaction has 128 operations at most.
pub(super) const TXN_OPS: usize = 100;
/// Roughly what a key costs etcd beyond its value.
pub(super) const KEY_BYTES: u64 = 128;

#[derive(Debug)]
pub(super) struct ChunkedKv {
    pub(super) members: Members,
    pub(super) keys: Keys,
}

#[derive(Message)]
struct Value {
    #[prost(bytes, tag = 1)]
    inline: Vec<u8>,
    #[prost(uint32, tag = 2)]
    parts: u32,
    #[prost(string, tag = 3)]
    name: String,
}

impl ChunkedKv {
    pub(super) fn new(options: &EtcdOptions, priority: Priority) -> Result<Self> {
        Ok(Self { members: Members::new(options, priority)?, keys: Keys::new(&options.prefix) })
    }

    /// One linearizable read.
    pub(super) fn get(&self, reads: impl Into<Vec<TxnOp>>) -> Result<Answer> {
        self.members.txn(Txn::new().and_then(reads))
    }

    /// Says whether the guard held.
    pub(super) fn write_if(&self, guard: &[Compare], writes: Vec<TxnOp>) -> Result<bool> {
        Ok(self.members.txn(Txn::new().when(guard).and_then(writes))?.succeeded)
    }

    /// Sends all of a value but its last part through `write`, and returns the operations that
    /// replace the key's value with it. `None` if `write` returned false.
    pub(super) fn stage(
        &self,
        key: String,
        bytes: &[u8],
        write: impl FnMut(TxnOp) -> Result<bool>,
    ) -> Result<Option<Vec<TxnOp>>> {
        self.stage_in_parts_of(PART_BYTES, key, bytes, write)
    }

    pub(super) fn stage_in_parts_of(
        &self,
        part_bytes: usize,
        key: String,
        bytes: &[u8],
        mut write: impl FnMut(TxnOp) -> Result<bool>,
    ) -> Result<Option<Vec<TxnOp>>> {
        let all = self.keys.parts(&key);
        if bytes.len() <= INLINE_BYTES {
            let value = Value { inline: bytes.to_vec(), ..Value::default() };
            return Ok(Some(vec![delete_prefix(all), put(key, value.encode_to_vec())]));
        }
        let mut value = Value { name: hex::encode(secret::random::<8>()?), ..Value::default() };
        let mut last = None;
        for chunk in bytes.chunks(part_bytes) {
            let part = put(value.part(&all, value.parts), chunk);
            value.parts += 1;
            if let Some(earlier) = last.replace(part)
                && !write(earlier)?
            {
                return Ok(None);
            }
        }
        // What is left of the old value, and of attempts that came to nothing. `~` sorts last.
        let before = delete_range(all.clone(), value.part(&all, 0));
        let after = delete_range(value.part(&all, value.parts), format!("{all}~"));
        Ok(Some([before, after, put(key, value.encode_to_vec())].into_iter().chain(last).collect()))
    }

    /// The whole value of a key that was found at that etcd revision.
    pub(super) fn fetch(&self, found: &KeyValue, etcd_revision: i64) -> Result<Vec<u8>> {
        let value = Value::decode(found.value())?;
        let key = String::from_utf8_lossy(found.key());
        let (all, mut bytes) = (self.keys.parts(&key), value.inline.clone());
        for numbers in Vec::from_iter(0..value.parts).chunks(4) {
            let reads =
                numbers.iter().map(|number| get_at(value.part(&all, *number), etcd_revision));
            let mut answer = self.get(Vec::from_iter(reads))?;
            for _ in numbers {
                let lost = || StoreError::Damaged(format!("a part of {key} is missing"));
                bytes.extend(answer.key().ok_or_else(lost)?.value());
            }
        }
        Ok(bytes)
    }

    /// The whole value that a key had at that etcd revision.
    pub(super) fn value(&self, key: String, etcd_revision: i64) -> Result<Option<Vec<u8>>> {
        let found = self.get([get_at(key, etcd_revision)])?.key();
        found.map(|found| self.fetch(&found, etcd_revision)).transpose()
    }

    /// Reads the first keys after that number, unless they are far from it.
    pub(super) fn get_near(&self, series: Series, after: u64, etcd_revision: i64) -> TxnOp {
        self.get_within(series, after, PAGE_NUMBERS, PAGE_KEYS, etcd_revision)
    }

    /// The same, for one key.
    pub(super) fn get_next(&self, series: Series, after: u64, etcd_revision: i64) -> TxnOp {
        self.get_within(series, after, PAGE_NUMBERS, 1, etcd_revision)
    }

    /// Reads the first keys after that number, at a cost that follows the length of the series.
    pub(super) fn get_far(&self, series: Series, after: u64, etcd_revision: i64) -> TxnOp {
        self.get_within(series, after, u64::MAX, PAGE_KEYS, etcd_revision)
    }

    /// Each value after that number, with its own. Nothing is read before it is needed.
    pub(super) fn values(
        &self,
        series: Series,
        mut after: u64,
        etcd_revision: i64,
    ) -> impl Iterator<Item = Result<(u64, Vec<u8>)>> {
        let mut page = Vec::new().into_iter();
        let mut next = move || {
            if page.len() == 0 {
                page = self.page(series, after, etcd_revision)?.into_iter();
            }
            let Some(found) = page.next() else { return Ok(None) };
            after = keys::number_of(&found)?;
            Ok(Some((after, self.fetch(&found, etcd_revision)?)))
        };
        iter::from_fn(move || next().transpose())
    }

    /// Visits each value after that number, until `visit` returns false.
    pub(super) fn walk(
        &self,
        series: Series,
        after: u64,
        etcd_revision: i64,
        mut visit: impl FnMut(u64, Vec<u8>) -> Result<bool>,
    ) -> Result<()> {
        for value in self.values(series, after, etcd_revision) {
            let (number, bytes) = value?;
            if !visit(number, bytes)? {
                break;
            }
        }
        Ok(())
    }

    /// Empty at the end.
    fn page(&self, series: Series, after: u64, etcd_revision: i64) -> Result<Vec<KeyValue>> {
        match self.get([self.get_near(series, after, etcd_revision)])?.range() {
            near if near.is_empty() => {
                Ok(self.get([self.get_far(series, after, etcd_revision)])?.range())
            }
            near => Ok(near),
        }
    }

    fn get_within(
        &self,
        series: Series,
        after: u64,
        span: u64,
        most: i64,
        etcd_revision: i64,
    ) -> TxnOp {
        let (from, to) = self.keys.between(series, after, after.saturating_add(span));
        let options = GetOptions::new().with_range(to).with_limit(most);
        TxnOp::get(from, Some(options.with_revision(etcd_revision)))
    }
}

impl Value {
    fn part(&self, all: &str, number: u32) -> String {
        format!("{all}{}/{number:08x}", self.name)
    }
}

/// Gathers small writes into transactions that are within etcd's limits.
#[derive(Debug, Default)]
pub(super) struct TxnBatch {
    writes: Vec<TxnOp>,
    bytes: usize,
}

impl TxnBatch {
    /// Adds what [`ChunkedKv::stage`] gave for a value of that size. Says whether it is time to send.
    pub(super) fn add(&mut self, writes: Vec<TxnOp>, bytes: usize) -> bool {
        self.writes.extend(writes);
        self.bytes += bytes;
        self.writes.len() >= TXN_OPS || self.bytes >= PART_BYTES
    }

    pub(super) fn take(&mut self) -> Vec<TxnOp> {
        std::mem::take(self).writes
    }

    /// The transactions for those writes, each of which comes with its size.
    pub(super) fn split(writes: impl IntoIterator<Item = (TxnOp, usize)>) -> Vec<Vec<TxnOp>> {
        let (mut batch, mut all) = (Self::default(), Vec::new());
        for (write, bytes) in writes {
            if batch.add(vec![write], bytes) {
                all.push(batch.take());
            }
        }
        all.extend(Some(batch.take()).filter(|rest| !rest.is_empty()));
        all
    }
}
