//! The names of the store's keys.

use etcd_client::{DeleteOptions, GetOptions, KeyValue, TxnOp};

/// A series of keys, one for a revision, in that order.
#[derive(Clone, Copy, Debug)]
pub(super) enum Series {
    /// Each append, under its last revision.
    Log,
    Receipts,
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

    /// Present while a compactor or a restore is at work.
    pub(super) fn lock(&self) -> String {
        self.named("claim")
    }

    pub(super) fn at(&self, series: Series, revision: u64) -> String {
        let series = match series {
            Series::Log => "log",
            Series::Receipts => "receipts",
        };
        format!("{}{series}/{revision:016x}", self.prefix)
    }

    /// The range of the revisions after `after`, up to and with `through`.
    pub(super) fn between(&self, series: Series, after: u64, through: u64) -> (String, String) {
        let past = |revision: u64| self.at(series, revision.saturating_add(1));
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

/// The revision in the name of a key of a series.
pub(super) fn revision_of(found: &KeyValue) -> Option<u64> {
    u64::from_str_radix(found.key_str().ok()?.rsplit('/').next()?, 16).ok()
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
