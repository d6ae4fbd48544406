//! Reads of the store, from what the replica remembers and otherwise from etcd.

use std::sync::Arc;

use etcd_client::KeyValue;
use ledger::{Digest, Entry, EvictedGrant, EvictedKey, GrantId, TrailKey};
use plane::ReceiptRecord;
use prost::Message;
use store::erasure::Erasures;
use store::unsaved::UnsavedReceipts;
use store::{Found, Head, PAGE_BYTES, PAGE_ENTRIES, Reader, Result, Sealed, StoreError, records};

use super::chunked_kv::ChunkedKv;
use super::index::Index;
use super::keys::{self, Series, get};
use super::recent::{Recent, SharedRecent};
use super::{evicted, format};

/// A search that finds nothing stops once it has read this much of the index.
const INDEX_BYTES: usize = 1 << 20;
/// How many revisions' index one search backwards reads.
const INDEX_SPAN: u64 = 16_384;
/// How many scattered entries one request reads.
const ENTRIES_PER_REQUEST: usize = 32;

#[derive(Debug)]
pub(super) struct EtcdReader {
    kv: Arc<ChunkedKv>,
    recent: SharedRecent,
    unsaved: UnsavedReceipts,
}

/// A page as it is filled, with the head and the erasures that the replica knew when it began.
struct Page {
    head: u64,
    erasures: Arc<Erasures>,
    most: u64,
    entries: Vec<Sealed>,
    bytes: usize,
}

impl Page {
    fn new(recent: &Recent, most: u64) -> Self {
        let erasures = Arc::clone(&recent.erasures);
        Self { head: recent.head.0, erasures, most, entries: Vec::new(), bytes: 0 }
    }

    /// Says whether there is room for more.
    fn add(&mut self, mut sealed: Sealed) -> Result<bool> {
        sealed.erase(&self.erasures)?;
        self.bytes += sealed.size();
        let is_last = sealed.revision >= self.head;
        self.entries.push(sealed);
        Ok(!is_last && (self.entries.len() as u64) < self.most && self.bytes < PAGE_BYTES)
    }

    fn add_all(&mut self, all: impl Iterator<Item = Sealed>) -> Result<bool> {
        all.map(|sealed| self.add(sealed))
            .find(|more| !matches!(more, Ok(true)))
            .unwrap_or(Ok(true))
    }
}

impl EtcdReader {
    pub(super) fn new(kv: Arc<ChunkedKv>, recent: SharedRecent, unsaved: UnsavedReceipts) -> Self {
        Self { kv, recent, unsaved }
    }

    /// Up to that many entries after a revision, or after the log's start if that is later.
    fn page(&self, after: u64, most: u64) -> Result<Vec<Sealed>> {
        let (mut page, remembered) = {
            let recent = self.recent.lock();
            let entries = recent.after(after).map(|all| (0..most).zip(all).map(|it| it.1.clone()));
            (Page::new(&recent, most), entries.map(Vec::from_iter))
        };
        if let Some(remembered) = remembered {
            page.add_all(remembered.into_iter().map(Arc::unwrap_or_clone))?;
        } else if after < page.head {
            let mut answer = self.kv.get([get(self.kv.keys.start())])?;
            let after = after.max(self.note_start(answer.key())?.0);
            let wanted = after + 1..=page.head;
            self.kv.walk(Series::Log, after, answer.etcd_revision, |last, bytes| {
                let entries = format::decode_entries(&bytes)?.into_iter();
                let has_room = page.add_all(entries.filter(|it| wanted.contains(&it.revision)))?;
                Ok(has_room && last < page.head)
            })?;
        }
        Ok(page.entries)
    }

    fn note_start(&self, found: Option<KeyValue>) -> Result<Head> {
        format::decode_start(found.as_ref()).inspect(|start| self.recent.lock().prune(start.0))
    }

    fn sealed(&self, revision: u64) -> Result<Option<Sealed>> {
        let next = self.page(revision.saturating_sub(1), 1)?.pop();
        Ok(next.filter(|sealed| sealed.revision == revision))
    }

    /// Fills the page with the entries at those revisions, which are all that match as far as `through`.
    fn gather(
        &self,
        mut page: Page,
        revisions: &[u64],
        through: u64,
        etcd_revision: i64,
    ) -> Result<Found> {
        let mut append = Vec::<Sealed>::new();
        for revisions in revisions.chunks(ENTRIES_PER_REQUEST) {
            let read = |revision: &u64| self.kv.get_next(Series::Log, revision - 1, etcd_revision);
            let mut answer = self.kv.get(Vec::from_iter(revisions.iter().map(read)))?;
            for &revision in revisions {
                let missing = || StoreError::Damaged(format!("revision {revision} is missing"));
                let near = answer.key();
                if !append.iter().any(|sealed| sealed.revision == revision) {
                    let mut far = self.kv.values(Series::Log, revision - 1, etcd_revision);
                    append = format::decode_entries(&match near {
                        Some(found) => self.kv.fetch(&found, etcd_revision)?,
                        None => far.next().ok_or_else(missing)??.1,
                    })?;
                }
                let place = append.binary_search_by_key(&revision, |sealed| sealed.revision);
                if !page.add(append[place.map_err(|_| missing())?].clone())? {
                    return Ok(Found { entries: page.entries, through: revision });
                }
            }
        }
        Ok(Found { entries: page.entries, through })
    }
}

impl Reader for EtcdReader {
    fn start(&self) -> Result<Head> {
        self.note_start(self.kv.get([get(self.kv.keys.start())])?.key())
    }

    fn read(&self, after: u64) -> Result<Vec<Sealed>> {
        self.page(after, PAGE_ENTRIES)
    }

    fn find(&self, keys: &[TrailKey], after: u64) -> Result<Found> {
        let page = Page::new(&self.recent.lock(), PAGE_ENTRIES);
        if after >= page.head {
            return Ok(Found { entries: Vec::new(), through: after });
        }
        let reads = [get(self.kv.keys.start()), self.kv.get_far(Series::Index, after, 0)];
        let (mut answer, mut read_bytes) = (self.kv.get(reads)?, 0);
        let start = self.note_start(answer.key())?.0;
        let mut through = after.max(start.min(page.head));
        for found in answer.range() {
            let last = keys::number_of(&found)?.min(page.head);
            if last <= through {
                continue;
            }
            let bytes = self.kv.fetch(&found, answer.etcd_revision)?;
            let index = Index::decode(&bytes[..])?;
            if index.after > through {
                break;
            }
            let wanted =
                index.revisions(keys).into_iter().filter(|it| (through + 1..=last).contains(it));
            let wanted = Vec::from_iter(wanted);
            if !wanted.is_empty() {
                return self.gather(page, &wanted, last, answer.etcd_revision);
            }
            (through, read_bytes) = (last, read_bytes + bytes.len());
            if read_bytes >= INDEX_BYTES {
                break;
            }
        }
        let entries = if through == after { self.read(after)? } else { Vec::new() };
        Ok(Found { through: entries.last().map_or(through, |last| last.revision), entries })
    }

    fn find_before(&self, keys: &[TrailKey], before: u64) -> Result<Found> {
        let page = Page::new(&self.recent.lock(), PAGE_ENTRIES);
        let mut answer = self.kv.get([get(self.kv.keys.start())])?;
        let (start, last) =
            (self.note_start(answer.key())?.0, before.saturating_sub(1).min(page.head));
        if last <= start {
            return Ok(Found { entries: Vec::new(), through: before });
        }
        let (floor, mut pieces) = (last.saturating_sub(INDEX_SPAN).max(start), Vec::new());
        if !keys.is_empty() {
            self.kv.walk(Series::Index, floor, answer.etcd_revision, |through, bytes| {
                pieces.push((through, Index::decode(&bytes[..])?));
                Ok(through < last)
            })?;
        }
        // The index has answered for the revisions after this one.
        let (mut unknown, mut wanted) = (last, Vec::new());
        for (through, index) in pieces.iter().rev() {
            if *through < unknown {
                break;
            }
            let found = index.revisions(keys).into_iter().rev();
            wanted.extend(found.filter(|it| (floor + 1..=unknown).contains(it)));
            unknown = index.after.clamp(floor, unknown);
        }
        if unknown == last {
            unknown = last.saturating_sub(PAGE_ENTRIES).max(start);
            wanted.extend((unknown + 1..=last).rev());
        }
        self.gather(page, &wanted, unknown + 1, answer.etcd_revision)
    }

    fn entry(&self, revision: u64) -> Result<Option<Entry>> {
        self.sealed(revision)?.map(|sealed| sealed.open()).transpose()
    }

    fn hash_at(&self, revision: u64) -> Result<Option<Digest>> {
        let head = self.recent.lock().head;
        if revision == 0 || revision >= head.0 {
            return Ok((revision == head.0).then_some(head.1));
        }
        match self.sealed(revision)? {
            Some(sealed) => Ok(Some(sealed.hash)),
            None => self.start().map(|start| (revision == start.0).then_some(start.1)),
        }
    }

    fn receipt(&self, revision: u64) -> Result<Option<ReceiptRecord>> {
        let own = self.recent.lock().receipt(revision).cloned();
        if let Some(known) = own.or_else(|| self.unsaved.get(revision).map(Some)) {
            return Ok(known);
        }
        let mut answer = self.kv.get([get(self.kv.keys.at(Series::Receipts, revision))])?;
        let Some(found) = answer.key() else { return Ok(None) };
        records::decode(self.kv.fetch(&found, answer.etcd_revision)?)
    }

    fn evicted(&self, keys: &[EvictedKey]) -> Result<Vec<EvictedGrant>> {
        evicted::find(&self.kv, keys)
    }

    fn evicted_under(&self, path: &[GrantId], most: usize) -> Result<Vec<EvictedGrant>> {
        evicted::under(&self.kv, path, most)
    }
}
