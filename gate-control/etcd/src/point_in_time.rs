//! The whole store as it was at one of etcd's revisions, whatever has been written since.

use std::collections::HashMap;

use ledger::{AccountBatch, Details, Entry, Ledger};
use store::erasure::{Erasures, GrantText};
use store::{Head, Position, Result, Sealed, StoreError, records, seal};

use super::chunked_kv::{ChunkedKv, KEY_BYTES};
use super::format::{self, Manifest};
use super::keys::{Series, get};

#[derive(Debug)]
pub(super) struct PointInTime<'a> {
    kv: &'a ChunkedKv,
    pub(super) etcd_revision: i64,
    pub(super) start: Head,
    pub(super) position: Position,
    /// Whether the store has yet to be migrated.
    pub(super) is_outdated: bool,
    pub(super) manifest: Manifest,
    /// The etcd revision at which the manifest was written, or 0.
    pub(super) manifest_etcd_revision: i64,
}

/// The state after the last entry and the last batch.
#[derive(Debug, Default)]
pub(super) struct Replayed {
    pub(super) ledger: Ledger,
    /// Every grant's texts, oldest first, less those that are erased or no longer needed.
    pub(super) texts: Vec<GrantText>,
    /// Those since the snapshot, whose texts may still be in the log.
    pub(super) erasures: Erasures,
    /// What the entries since the snapshot take, and what the batches do.
    pub(super) entry_bytes: u64,
    pub(super) batch_bytes: u64,
}

impl<'a> PointInTime<'a> {
    pub(super) fn take(kv: &'a ChunkedKv) -> Result<Self> {
        let keys = &kv.keys;
        let mut answer = kv.get([keys.head(), keys.start(), keys.manifest()].map(get))?;
        let is_outdated = format::is_outdated(answer.peek());
        let position = format::decode_position(answer.key().as_ref())?;
        let start = format::decode_start(answer.key().as_ref())?;
        let (manifest, manifest_etcd_revision) = match answer.key() {
            Some(found) => (serde_json::from_slice(found.value())?, found.mod_revision()),
            None => Default::default(),
        };
        Ok(Self {
            kv,
            etcd_revision: answer.etcd_revision,
            start,
            position,
            is_outdated,
            manifest,
            manifest_etcd_revision,
        })
    }

    /// Replays the later entries and batches over the snapshot, showing each entry to `visit`.
    pub(super) fn replay(&self, mut visit: impl FnMut(Sealed, &Entry)) -> Result<Replayed> {
        if self.position.head == Head::default() {
            return Err(missing("the log"));
        }
        let (mut state, mut at) = (self.snapshot()?, self.manifest.head);
        let mut batches = self.batches().peekable();
        let mut apply_batches = |state: &mut Replayed, revision| -> Result<()> {
            let is_due = |next: &Result<(AccountBatch, u64)>| {
                next.as_ref().map_or(true, |(batch, _)| batch.after == revision)
            };
            while let Some((batch, bytes)) = batches.next_if(is_due).transpose()? {
                state.ledger.apply_batch(&batch);
                state.batch_bytes += bytes;
            }
            Ok(())
        };
        apply_batches(&mut state, at.0)?;
        if at.0 < self.position.head.0 {
            self.kv.walk(Series::Log, at.0, self.etcd_revision, |_, bytes| {
                state.entry_bytes += bytes.len() as u64 + KEY_BYTES;
                for sealed in format::decode_entries(&bytes)? {
                    // An erasure may lie ahead in the tail, so lost text is looked for afterwards.
                    sealed.verify(at, |_| true)?;
                    at = (sealed.revision, sealed.hash);
                    let entry = sealed.open()?;
                    state.ledger.apply(&entry);
                    state.erasures.note(&entry);
                    state.texts.extend(sealed.grant_texts(&entry));
                    visit(sealed, &entry);
                    apply_batches(&mut state, at.0)?;
                }
                Ok(at.0 < self.position.head.0)
            })?;
        }
        if at != self.position.head {
            return Err(missing("the log's end"));
        }
        if state.ledger.meta().batches != self.position.batches {
            return Err(missing("a batch of accounts"));
        }
        state.texts.retain(|text| {
            !state.erasures.cover(text.grant, text.revision) && text.is_needed_by(&state.ledger)
        });
        match state.ledger.first_incomplete() {
            Some(grant) => Err(missing(&format!("part of the grant with id {grant}"))),
            None => Ok(state),
        }
    }

    /// Those since the snapshot, each with what it takes.
    fn batches(&self) -> impl Iterator<Item = Result<(AccountBatch, u64)>> {
        let (after, last) = (self.manifest.batches, self.position.batches);
        let values = self.kv.values(Series::Batches, after, self.etcd_revision);
        (after + 1..=last).zip(values).map(|(number, value)| {
            let (_, bytes) = value?;
            let batch = Some(records::decode_batch(&bytes)?).filter(|it| it.number == number);
            let batch = batch.ok_or_else(|| missing("a batch of accounts"))?;
            Ok((batch, bytes.len() as u64 + KEY_BYTES))
        })
    }

    fn snapshot(&self) -> Result<Replayed> {
        if self.manifest_etcd_revision == 0 {
            return Ok(Replayed::default());
        }
        let bytes = self.kv.value(self.kv.keys.snapshot(), self.etcd_revision)?;
        let bytes = bytes.ok_or_else(|| missing("the snapshot"))?;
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
