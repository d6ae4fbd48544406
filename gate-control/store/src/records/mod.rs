//! How the ledger's values are written to disk: the store's format, on SQLite and on etcd alike.
//!
//! Each record is a serde "remote" definition of one value, so the compiler checks that it has
//! every field, and no attribute of the API's types can reach the disk. Add to a record, and never
//! reinterpret one. `pinned.txt` has the exact text of each.
//!
//! The audit trail shows events as they are stored, since an auditor checks them against the hashes.

mod approvals;
mod batch;
mod id_runs;
mod limits;
mod log;
mod receipts;
mod rows;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use ledger::{Details, Digest, EvictedGrant};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use self::batch::{decode_batch, encode_batch};
use crate::error::Result;

/// A value that has a record. A field of one takes `#[serde(with = "Stored")]`.
pub trait Stored: Sized {
    fn serialize<S: Serializer>(value: &Self, serializer: S) -> Result<S::Ok, S::Error>;

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error>;
}

/// Has serde read or write a value as its record.
#[derive(Debug)]
pub struct AsRecord<T>(pub T);

pub fn encode(value: &impl Stored) -> Result<String> {
    Ok(serde_json::to_string(&AsRecord(value))?)
}

pub fn decode<T: Stored>(json: impl AsRef<[u8]>) -> Result<T> {
    Ok(serde_json::from_slice::<AsRecord<T>>(json.as_ref())?.0)
}

/// The record holds no text, so `details` are the store's own copy: the default, once erased.
pub fn decode_evicted(
    json: impl AsRef<[u8]>,
    details: impl FnOnce(&EvictedGrant) -> Result<Details>,
) -> Result<EvictedGrant> {
    let mut evicted: EvictedGrant = decode(json)?;
    evicted.grant.details = details(&evicted)?;
    evicted.name_digest = Digest::of(&evicted.grant.details.name);
    Ok(evicted)
}

fn is_zero<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl<T: Stored> Serialize for AsRecord<&T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Stored::serialize(self.0, serializer)
    }
}

impl<'de, T: Stored> Deserialize<'de> for AsRecord<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Stored::deserialize(deserializer).map(Self)
    }
}

impl<T: Stored> Stored for Box<T> {
    fn serialize<S: Serializer>(value: &Self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(value, serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Self::new)
    }
}

impl<T: Stored> Stored for Arc<T> {
    fn serialize<S: Serializer>(value: &Self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(value, serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Self::new)
    }
}

impl<T: Stored> Stored for Option<T> {
    fn serialize<S: Serializer>(value: &Self, serializer: S) -> Result<S::Ok, S::Error> {
        value.as_ref().map(AsRecord).serialize(serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let record: Option<AsRecord<T>> = Deserialize::deserialize(deserializer)?;
        Ok(record.map(|record| record.0))
    }
}

impl<T: Stored> Stored for Vec<T> {
    fn serialize<S: Serializer>(values: &Self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(values.iter().map(AsRecord))
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let records: Vec<AsRecord<T>> = Deserialize::deserialize(deserializer)?;
        Ok(records.into_iter().map(|record| record.0).collect())
    }
}

/// Makes each definition the record of the type that has its name in `$module`.
macro_rules! records_of {
    ($module:ident: $($name:ident),+) => {$(
        impl Stored for $module::$name {
            fn serialize<S: serde::Serializer>(value: &Self, to: S) -> Result<S::Ok, S::Error> {
                $name::serialize(value, to)
            }

            fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                $name::deserialize(from)
            }
        }
    )+};
}
use records_of;
