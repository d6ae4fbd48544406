//! The right to replace the snapshot and rewrite the log, which one process has at a time.
//!
//! Anyone may take a lock over. Its last holder's writes then all fail, so a holder that is frozen
//! or dead does no harm, and no clock has to be right.

use etcd_client::{Compare, CompareOp, TxnOp};
use model::secret;
use store::{Head, Result, StoreError};

use super::chunked_kv::ChunkedKv;
use super::format::{self, Manifest};
use super::keys::{delete, get, put};

#[derive(Debug)]
pub(super) struct MaintenanceLock<'a> {
    kv: &'a ChunkedKv,
    name: String,
    guard: Vec<Compare>,
}

impl<'a> MaintenanceLock<'a> {
    /// Takes the lock if it was last written at `etcd_revision` (0 if it is free). It holds only for as
    /// long as `condition` does, which finishing must falsify: a late copy of this request could
    /// otherwise revive it.
    pub(super) fn take(
        kv: &'a ChunkedKv,
        etcd_revision: i64,
        condition: Compare,
    ) -> Result<Option<Self>> {
        let (key, name) = (kv.keys.lock(), hex::encode(secret::random::<8>()?));
        let is_unchanged = Compare::mod_revision(key.clone(), CompareOp::Equal, etcd_revision);
        kv.write_if(&[is_unchanged, condition.clone()], vec![put(key.clone(), &*name)])?;
        // The request may have failed only because a copy of it had succeeded.
        let holder = kv.get([get(key.clone())])?.key();
        let is_ours = holder.is_some_and(|holder| holder.value() == name.as_bytes());
        let guard = vec![Compare::value(key, CompareOp::Equal, &*name), condition];
        Ok(is_ours.then_some(Self { kv, name, guard }))
    }

    /// Goes on under a new name, so that no late copy of an earlier request can take effect.
    pub(super) fn rename(mut self) -> Result<Self> {
        let (key, name) = (self.kv.keys.lock(), hex::encode(secret::random::<8>()?));
        self.kv.write_if(&self.guard, vec![put(key.clone(), &*name)])?;
        self.guard[0] = Compare::value(key, CompareOp::Equal, &*name);
        Ok(Self { name, ..self })
    }

    /// Also shows the others that the holder is alive.
    pub(super) fn write(&self, mut writes: Vec<TxnOp>) -> Result<()> {
        writes.push(put(self.kv.keys.lock(), &*self.name));
        let is_held = self.kv.write_if(&self.guard, writes)?;
        is_held.then_some(()).ok_or_else(|| StoreError::Etcd("another process took over".into()))
    }

    /// The operations that replace a key's value, once all but the last part has been written.
    pub(super) fn stage(&self, key: String, bytes: &[u8]) -> Result<Vec<TxnOp>> {
        let write = |part| self.write(vec![part]).map(|()| true);
        Ok(self.kv.stage(key, bytes, write)?.unwrap_or_default())
    }

    /// Writes those with the manifest and the log's start, and frees the lock, all at once. The
    /// caller finds out from what it next reads whether that happened.
    pub(super) fn finish(
        self,
        mut writes: Vec<TxnOp>,
        manifest: &Manifest,
        start: Head,
    ) -> Result<()> {
        let keys = &self.kv.keys;
        writes.push(put(keys.manifest(), serde_json::to_vec(manifest)?));
        writes.extend([put(keys.start(), format::encode_start(start)?), delete(keys.lock())]);
        self.kv.write_if(&self.guard, writes).map(drop)
    }
}
