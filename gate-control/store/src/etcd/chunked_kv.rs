//! The store's part of etcd, holding values of any size although a request has 1.5 MiB at most.
//!
//! A small value is in its key. A larger one is in parts under a random name, which nothing refers
//! to until the key is written. So whoever dies half way has changed no value.

use etcd_client::{Compare, GetOptions, KeyValue, Txn, TxnOp};
use model::secret;
use prost::Message;

use super::keys::{self, Keys, Series, delete_prefix, delete_range, get_at, put};
use super::members::{Answer, Members, Priority};
use crate::{EtcdOptions, Result, StoreError};

/// With `PAGE_KEYS`, this bounds the answer to a read of a series.
const INLINE_BYTES: usize = 16 << 10;
const PAGE_KEYS: i64 = 64;
/// etcd walks the whole of a range to count it, whatever the limit on the answer.
const PAGE_REVISIONS: u64 = 1024;
/// Small enough that a stop queued behind one in etcd's own log is hardly delayed.
pub(super) const PART_BYTES: usize = 256 << 10;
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
        mut write: impl FnMut(TxnOp) -> Result<bool>,
    ) -> Result<Option<Vec<TxnOp>>> {
        let all = self.keys.parts(&key);
        if bytes.len() <= INLINE_BYTES {
            let value = Value { inline: bytes.to_vec(), ..Value::default() };
            return Ok(Some(vec![delete_prefix(all), put(key, value.encode_to_vec())]));
        }
        let mut value = Value { name: hex::encode(secret::random::<8>()?), ..Value::default() };
        let mut last = None;
        for chunk in bytes.chunks(PART_BYTES) {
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

    /// Reads the first keys after that revision, unless they are far from it.
    pub(super) fn get_near(&self, series: Series, after: u64, etcd_revision: i64) -> TxnOp {
        self.get_between(series, after, after.saturating_add(PAGE_REVISIONS), etcd_revision)
    }

    /// The first keys after that revision, each with its own. Empty at the end.
    pub(super) fn page(
        &self,
        series: Series,
        after: u64,
        etcd_revision: i64,
    ) -> Result<Vec<(u64, KeyValue)>> {
        let mut found = self.get([self.get_near(series, after, etcd_revision)])?.range();
        if found.is_empty() {
            found = self.get([self.get_between(series, after, u64::MAX, etcd_revision)])?.range();
        }
        let numbered = found.into_iter().map(|found| Some((keys::revision_of(&found)?, found)));
        let foreign_key =
            || StoreError::Damaged("another program has put keys among its own".into());
        numbered.collect::<Option<_>>().ok_or_else(foreign_key)
    }

    /// Visits each value after that revision, until `visit` returns false.
    pub(super) fn walk(
        &self,
        series: Series,
        mut after: u64,
        etcd_revision: i64,
        mut visit: impl FnMut(u64, Vec<u8>) -> Result<bool>,
    ) -> Result<()> {
        while let page = self.page(series, after, etcd_revision)?
            && !page.is_empty()
        {
            for (revision, found) in page {
                if !visit(revision, self.fetch(&found, etcd_revision)?)? {
                    return Ok(());
                }
                after = revision;
            }
        }
        Ok(())
    }

    fn get_between(&self, series: Series, after: u64, through: u64, etcd_revision: i64) -> TxnOp {
        let (from, to) = self.keys.between(series, after, through);
        let options =
            GetOptions::new().with_range(to).with_limit(PAGE_KEYS).with_revision(etcd_revision);
        TxnOp::get(from, Some(options))
    }
}

impl Value {
    fn part(&self, all: &str, number: u32) -> String {
        format!("{all}{}/{number:08x}", self.name)
    }
}

impl From<prost::DecodeError> for StoreError {
    fn from(error: prost::DecodeError) -> Self {
        Self::Damaged(format!("a key cannot be read: {error}"))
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
        // A transaction has 128 operations at most.
        self.writes.len() >= 100 || self.bytes >= PART_BYTES
    }

    pub(super) fn take(&mut self) -> Vec<TxnOp> {
        std::mem::take(self).writes
    }
}
