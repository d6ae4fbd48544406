//! The names of the store's keys.

use etcd_client::{DeleteOptions, GetOptions, KeyValue, TxnOp};
use ledger::{Digest, GrantId};
use store::{Result, StoreError};

/// A series of numbered keys, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Series {
    /// The entries of each append, under their last revision.
    Log,
    Receipts,
    /// The index of the entries that each snapshot took in, under their last revision.
    Index,
    /// Each batch of accounts, under its number.
    Batches,
}

#[derive(Clone, Debug)]
pub(super) struct Keys {
    prefix: String,
}

impl Keys {
    pub(super) fn new(prefix: &str) -> Self {
        Self { prefix: format!("{}/", prefix.trim_end_matches('/')) }
    }

    /// Tells this store from any other that was ever under the prefix.
    pub(super) fn origin(&self) -> String {
        self.named("origin")
    }

    /// What replicas watch: the head and the notice.
    pub(super) fn watched(&self) -> String {
        self.named("news/")
    }

    pub(super) fn head(&self) -> String {
        self.named("news/head")
    }

    pub(super) fn notice(&self) -> String {
        self.named("news/notice")
    }

    /// Present while a replica that keeps losing asks the others to wait.
    pub(super) fn turn(&self) -> String {
        self.named("turn")
    }

    /// Where the log stood before its oldest entry. Absent until the first pruning.
    pub(super) fn start(&self) -> String {
        self.named("start")
    }

    pub(super) fn manifest(&self) -> String {
        self.named("manifest")
    }

    pub(super) fn snapshot(&self) -> String {
        self.named("snapshot")
    }

    pub(super) fn usage(&self) -> String {
        self.named("usage")
    }

    /// The prefix of all that is kept of evicted grants. Each of those keys ends with a grant's id.
    pub(super) fn evicted(&self) -> String {
        self.named("evicted/")
    }

    pub(super) fn evicted_row(&self, id: GrantId) -> String {
        format!("{}id/{:016x}", self.evicted(), id.0)
    }

    /// A prefix, for the id to follow.
    pub(super) fn evicted_by_name(&self, digest: Digest) -> String {
        format!("{}name/{digest}/", self.evicted())
    }

    /// A prefix, for the id to follow.
    pub(super) fn evicted_by_key(&self, digest: Digest) -> String {
        format!("{}key/{digest}/", self.evicted())
    }

    /// One grant's key, and the prefix of those of all below it.
    pub(super) fn evicted_by_path(&self, path: &[GrantId]) -> String {
        let ids = Vec::from_iter(path.iter().map(|id| format!("{:016x}", id.0)));
        format!("{}path/{}", self.evicted(), ids.join("/"))
    }

    /// Present while a compactor or a restore is at work.
    pub(super) fn lock(&self) -> String {
        self.named("claim")
    }

    pub(super) fn at(&self, series: Series, number: u64) -> String {
        let series = match series {
            Series::Log => "log",
            Series::Receipts => "receipts",
            Series::Index => "index",
            Series::Batches => "batches",
        };
        format!("{}{series}/{number:016x}", self.prefix)
    }

    /// The range of the numbers after `after`, up to and with `through`.
    pub(super) fn between(&self, series: Series, after: u64, through: u64) -> (String, String) {
        let past = |number: u64| self.at(series, number.saturating_add(1));
        (past(after), past(through))
    }

    /// The prefix of the parts of that key's values.
    pub(super) fn parts(&self, key: &str) -> String {
        format!("{}parts/{}/", self.prefix, key.strip_prefix(&self.prefix).unwrap_or(key))
    }

    /// Deletes that segment of a series, with its parts.
    pub(super) fn delete(&self, series: Series, after: u64, through: u64) -> [TxnOp; 2] {
        let (from, to) = self.between(series, after, through);
        [delete_range(self.parts(&from), self.parts(&to)), delete_range(from, to)]
    }

    fn named(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

/// The number or the id that a key's name ends with.
pub(super) fn number_of(found: &KeyValue) -> Result<u64> {
    let last = found.key_str().ok().and_then(|name| name.rsplit('/').next());
    let foreign = || StoreError::Damaged("another program has put keys among its own".to_owned());
    last.and_then(|it| u64::from_str_radix(it, 16).ok()).ok_or_else(foreign)
}

pub(super) fn get(key: String) -> TxnOp {
    TxnOp::get(key, None)
}

/// Reads a key as it was at one of etcd's revisions. 0 is the present.
pub(super) fn get_at(key: String, etcd_revision: i64) -> TxnOp {
    TxnOp::get(key, Some(GetOptions::new().with_revision(etcd_revision)))
}

pub(super) fn put(key: String, value: impl Into<Vec<u8>>) -> TxnOp {
    TxnOp::put(key, value, None)
}

pub(super) fn delete(key: String) -> TxnOp {
    TxnOp::delete(key, None)
}

pub(super) fn delete_prefix(prefix: String) -> TxnOp {
    TxnOp::delete(prefix, Some(DeleteOptions::new().with_prefix()))
}

pub(super) fn delete_range(from: String, to: String) -> TxnOp {
    TxnOp::delete(from, Some(DeleteOptions::new().with_range(to)))
}
