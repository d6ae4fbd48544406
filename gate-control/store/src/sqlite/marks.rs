//! Single values that the store keeps about itself.

use std::marker::PhantomData;

use rusqlite::{Connection, OptionalExtension};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::prune::Measured;
use crate::Result;

/// The index lacks the entries up to this revision, which came with a migration or a copy.
pub(super) const INDEXED_AFTER: Mark<u64> = Mark("indexed_after", PhantomData);
/// Nothing is left of the pruned entries up to this revision, but texts that are still needed.
pub(super) const CLEARED: Mark<u64> = Mark("cleared", PhantomData);
/// Every text up to this id is zeros.
pub(super) const ZEROED: Mark<u64> = Mark("zeroed", PhantomData);
pub(super) const MEASURED: Mark<Measured> = Mark("measured", PhantomData);

#[derive(Debug)]
pub(super) struct Mark<T>(&'static str, PhantomData<T>);

impl<T: Default + Serialize + DeserializeOwned> Mark<T> {
    pub(super) fn get(&self, db: &Connection) -> Result<T> {
        let mut query = db.prepare_cached("SELECT value FROM marks WHERE name = ?1")?;
        let json: Option<String> = query.query_row([self.0], |row| row.get(0)).optional()?;
        Ok(json.map(|json| serde_json::from_str(&json)).transpose()?.unwrap_or_default())
    }

    pub(super) fn set(&self, db: &Connection, value: &T) -> Result<()> {
        let json = serde_json::to_string(value)?;
        db.prepare_cached("REPLACE INTO marks VALUES (?1, ?2)")?.execute((self.0, json))?;
        Ok(())
    }
}
