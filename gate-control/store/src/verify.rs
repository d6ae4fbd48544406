//! Checks the hash chain, and that the only texts missing from it are those that were erased.

use std::collections::HashSet;

use ledger::{EvictedKey, GrantId, Ledger, Stage};

use crate::{Head, Reader, Result, StoreError};

/// Checks the page after `verified` and moves that past it. `ledger` is the state at the log's end.
pub fn verify_page(reader: &dyn Reader, verified: &mut Head, ledger: &Ledger) -> Result<()> {
    let page = reader.read(verified.0)?;
    if page.first().is_none_or(|first| first.revision != verified.0 + 1) {
        // The log may have been pruned since the last page.
        let start = reader.start()?;
        if start.0 > verified.0 {
            *verified = start;
            return Ok(());
        }
        return Err(StoreError::Damaged(format!("revision {} is missing", verified.0 + 1)));
    }
    for sealed in page {
        // A body that cannot be read fails its hash, which says more.
        let asked = sealed.grants_without_text().unwrap_or_default();
        let gone = asked.into_iter().filter(|id| ledger.tree().get(*id).is_none());
        let evicted = reader.evicted(&Vec::from_iter(gone.map(EvictedKey::Id)))?.into_iter();
        let intact = evicted.map(|it| it.grant).filter(|it| it.stage != Stage::Erased);
        let intact = HashSet::<GrantId>::from_iter(intact.map(|it| it.id));
        // One that is nowhere was discarded with its import, or forgotten with its part of the log.
        let is_erased = |id| match ledger.tree().get(id) {
            Some(grant) => grant.stage == Stage::Erased,
            None => !intact.contains(&id),
        };
        sealed.verify(*verified, is_erased)?;
        *verified = (sealed.revision, sealed.hash);
    }
    Ok(())
}
