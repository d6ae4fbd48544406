//! Copies a store out of etcd and into it. A backup is a SQLite store, whichever engine it is from.

use std::path::Path;

use etcd_client::{Compare, CompareOp};

use super::claim::Claim;
use super::format::{self, Manifest, Stretch};
use super::image::Image;
use super::keys::{Series, get, put};
use super::members::Haste;
use super::retention::Retention;
use super::space::{Bundle, KEY_BYTES, Space};
use crate::store::{EtcdOptions, Head, Lineage, Result, Sealed, Storage, Store, StoreError};

/// Copies the store, as it was at one instant, into an empty file. Writes go on.
pub(crate) fn back_up(options: &EtcdOptions, to: &Path) -> Result<()> {
    let space = Space::new(options, Haste::Bulk)?;
    let image = Image::take(&space)?;
    let state = image.replay(|_, _| {})?;
    let mut store = Store::create(to)?;
    let copy = store.begin_copy(image.start, &state.texts)?;
    space.walk(Series::Log, image.start.0, image.moment, |_, bytes| {
        for mut sealed in format::decode_batch(&bytes)? {
            sealed.erase(&state.erasures)?;
            copy.add_entry(&sealed)?;
        }
        Ok(true)
    })?;
    space.walk(Series::Receipts, image.start.0, image.moment, |revision, json| {
        copy.add_receipt(revision, &json).map(|()| true)
    })?;
    copy.finish(&state.ledger)?;
    store.close()
}

/// A prefix that held no store when it was looked at.
#[derive(Debug)]
pub(crate) struct Destination {
    space: Space,
    retention: Retention,
}

impl Destination {
    pub(crate) fn find(options: &EtcdOptions) -> Result<Self> {
        let space = Space::new(options, Haste::Bulk)?;
        if space.get([get(space.keys.head())])?.key().is_some() {
            return Err(occupied());
        }
        Ok(Self { space, retention: Retention::new(options) })
    }

    /// Copies `store` here, with as much of its log as the retention allows, and returns where that
    /// starts. The head is written last, so a store that exists is whole.
    pub(crate) fn fill(&self, store: &Store) -> Result<Head> {
        let (ledger, head, _) = store.load()?;
        let (start, stretches) = self.measure(store)?;
        let keys = &self.space.keys;
        let used_at = self.space.get([get(keys.claim())])?.key().map_or(0, |it| it.mod_revision());
        let is_empty = Compare::version(keys.head(), CompareOp::Equal, 0);
        let claim = Claim::take(&self.space, used_at, is_empty)?.ok_or_else(occupied)?;
        // What an earlier attempt left.
        claim.write(
            [Series::Log, Series::Receipts].map(|it| keys.delete(it, 0, u64::MAX)).concat(),
        )?;
        // A late copy of that request must not delete what follows.
        let claim = claim.rename()?;

        let mut bundle = Bundle::default();
        for_each_page(store, start.0, |values, _| {
            for (series, revision, bytes) in values {
                if bundle.add(claim.stage(keys.at(series, revision), &bytes)?, bytes.len()) {
                    claim.write(bundle.take())?;
                }
            }
            Ok(())
        })?;
        claim.write(bundle.take())?;

        let snapshot = format::encode_snapshot(ledger.rows(), store.grant_texts(&ledger)?)?;
        let mut writes = claim.stage(keys.snapshot(), &snapshot)?;
        writes.push(put(keys.origin(), serde_json::to_vec(&Lineage::of(&ledger))?));
        writes.push(put(keys.head(), format::encode_head(head)?));
        let manifest = Manifest { head, snapshot_bytes: snapshot.len() as u64, stretches };
        claim.finish(writes, &manifest, start)?;
        let is_ours = Image::take(&self.space)?.manifest.head == head;
        is_ours.then_some(start).ok_or_else(occupied)
    }

    fn measure(&self, store: &Store) -> Result<(Head, Vec<Stretch>)> {
        let (start, mut stretches) = (store.start()?, Vec::new());
        for_each_page(store, start.0, |values, [first, last]| {
            let stretch = Stretch {
                end: (last.revision, last.hash),
                bytes: values.iter().map(|(.., bytes)| bytes.len() as u64 + KEY_BYTES).sum(),
                first_at: first.open()?.header.at,
                last_at: last.open()?.header.at,
            };
            self.retention.extend(&mut stretches, stretch);
            Ok(())
        })?;
        let pruned = self.retention.prune(&mut stretches, jiff::Timestamp::now());
        Ok((pruned.unwrap_or(start), stretches))
    }
}

/// Shows each page as what etcd will hold for it, with its first and last entries.
fn for_each_page(
    store: &Store,
    mut after: u64,
    mut visit: impl FnMut(Vec<(Series, u64, Vec<u8>)>, [&Sealed; 2]) -> Result<()>,
) -> Result<()> {
    while let page = store.read(after)?
        && let Some((first, last)) = page.first().zip(page.last())
    {
        let mut values = vec![(Series::Log, last.revision, format::encode_batch(&page))];
        for revision in first.revision..=last.revision {
            if let Some(record) = Storage::receipt(store, revision)? {
                values.push((Series::Receipts, revision, serde_json::to_vec(&record)?));
            }
        }
        visit(values, [first, last])?;
        after = last.revision;
    }
    Ok(())
}

fn occupied() -> StoreError {
    StoreError::Etcd("the prefix already holds a store; pass another --etcd-prefix".to_owned())
}
