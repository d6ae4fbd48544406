//! The whole store as it was at one of etcd's revisions, whatever has been written since.

use std::collections::HashMap;

use state::ledger::{Details, Entry, Ledger};

use super::chunked_kv::{ChunkedKv, KEY_BYTES};
use super::format::{self, Manifest};
use super::keys::{Series, get, get_at};
use crate::erasure::{Erasures, GrantText};
use crate::{Head, Result, Sealed, StoreError, seal};

#[derive(Debug)]
pub(super) struct PointInTime<'a> {
    kv: &'a ChunkedKv,
    pub(super) etcd_revision: i64,
    pub(super) start: Head,
    pub(super) head: Head,
    pub(super) manifest: Manifest,
    /// The etcd revision at which the manifest was written, or 0.
    pub(super) manifest_etcd_revision: i64,
}

/// The state at the head.
#[derive(Debug, Default)]
pub(super) struct Replayed {
    pub(super) ledger: Ledger,
    /// Every grant's texts, oldest first, less those that are erased or no longer needed.
    pub(super) texts: Vec<GrantText>,
    /// Those since the snapshot, whose texts may still be in the log.
    pub(super) erasures: Erasures,
    pub(super) tail_bytes: u64,
}

impl<'a> PointInTime<'a> {
    pub(super) fn take(kv: &'a ChunkedKv) -> Result<Self> {
        let keys = &kv.keys;
        let mut answer = kv.get([keys.head(), keys.start(), keys.manifest()].map(get))?;
        let head = format::decode_head(answer.key().as_ref())?;
        let start = format::decode_head(answer.key().as_ref())?;
        let (manifest, manifest_etcd_revision) = match answer.key() {
            Some(found) => (serde_json::from_slice(found.value())?, found.mod_revision()),
            None => Default::default(),
        };
        Ok(Self {
            kv,
            etcd_revision: answer.etcd_revision,
            start,
            head,
            manifest,
            manifest_etcd_revision,
        })
    }

    /// Replays the log's tail over the snapshot, showing each entry to `visit`.
    pub(super) fn replay(&self, mut visit: impl FnMut(Sealed, &Entry)) -> Result<Replayed> {
        if self.head == Head::default() {
            return Err(missing("the log"));
        }
        let (mut state, mut at) = (self.snapshot()?, self.manifest.head);
        self.kv.walk(Series::Log, at.0, self.etcd_revision, |_, bytes| {
            state.tail_bytes += bytes.len() as u64 + KEY_BYTES;
            for sealed in format::decode_batch(&bytes)? {
                // An erasure may lie ahead in the tail, so lost text is looked for afterwards.
                sealed.verify(at, |_| true)?;
                at = (sealed.revision, sealed.hash);
                let entry = sealed.open()?;
                state.ledger.apply(&entry);
                state.erasures.note(&entry);
                state.texts.extend(sealed.grant_texts(&entry));
                visit(sealed, &entry);
            }
            Ok(at.0 < self.head.0)
        })?;
        if at != self.head {
            return Err(missing("the log's end"));
        }
        state.texts.retain(|text| {
            !state.erasures.cover(text.grant, text.revision) && text.is_needed_by(&state.ledger)
        });
        match state.ledger.first_incomplete() {
            Some(grant) => Err(missing(&format!("part of the grant with id {grant}"))),
            None => Ok(state),
        }
    }

    fn snapshot(&self) -> Result<Replayed> {
        if self.manifest_etcd_revision == 0 {
            return Ok(Replayed::default());
        }
        let found = self.kv.get([get_at(self.kv.keys.snapshot(), self.etcd_revision)])?.key();
        let bytes =
            self.kv.fetch(&found.ok_or_else(|| missing("the snapshot"))?, self.etcd_revision)?;
        let (mut rows, texts) = format::decode_snapshot(&bytes)?;
        let mut details = HashMap::<_, Details>::new();
        let mut of_approvals = HashMap::new();
        for text in &texts {
            match text.approval {
                Some(id) => _ = of_approvals.insert((id, text.revision), &text.salted),
                None => details.entry(text.grant).or_default().merge(seal::unsalt(&text.salted)?),
            }
        }
        seal::restore_approvals(
            &mut rows,
            |id, revision| Ok(of_approvals.remove(&(id, revision))),
        )?;
        Ok(Replayed { ledger: Ledger::from_rows(rows, details), texts, ..Replayed::default() })
    }
}

fn missing(what: &str) -> StoreError {
    StoreError::Damaged(format!("{what} is missing"))
}
