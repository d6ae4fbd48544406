//! What the keys hold. This is the store's format: add to it, and never reinterpret.

use std::collections::BTreeMap;

use etcd_client::KeyValue;
use ledger::{ApprovalId, Digest, GrantId, Row};
use prost::Message;
use serde::{Deserialize, Serialize};
use store::erasure::GrantText;
use store::retention::Segment;
use store::{FORMAT, Head, Position, Result, Sealed, StoreError, records};

/// Appends compare it byte for byte, so a replica notices a newer format at its next heartbeat.
#[derive(Serialize, Deserialize)]
struct StoredPosition {
    format: i64,
    revision: u64,
    hash: Digest,
    #[serde(default)]
    batches: u64,
}

pub(super) fn encode_position(position: Position) -> Result<Vec<u8>> {
    let Position { head: (revision, hash), batches } = position;
    Ok(serde_json::to_vec(&StoredPosition { format: FORMAT, revision, hash, batches })?)
}

/// An absent key is where an empty store stands.
pub(super) fn decode_position(found: Option<&KeyValue>) -> Result<Position> {
    let Some(found) = found else { return Ok(Position::default()) };
    match serde_json::from_slice(found.value())? {
        StoredPosition { format, .. } if format > FORMAT => Err(StoreError::Newer(format)),
        StoredPosition { revision, hash, batches, .. } => {
            Ok(Position { head: (revision, hash), batches })
        }
    }
}

/// Whether that position was written in an earlier format.
pub(super) fn is_outdated(found: Option<&KeyValue>) -> bool {
    let stored = found.and_then(|it| serde_json::from_slice::<StoredPosition>(it.value()).ok());
    stored.is_some_and(|it| it.format < FORMAT)
}

pub(super) fn encode_start(head: Head) -> Result<Vec<u8>> {
    encode_position(Position { head, batches: 0 })
}

pub(super) fn decode_start(found: Option<&KeyValue>) -> Result<Head> {
    Ok(decode_position(found)?.head)
}

/// Describes the snapshot and the log behind it. It is written with the snapshot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Manifest {
    /// Where the snapshot stands. The log up to here holds no text that was erased up to here.
    pub(super) head: Head,
    /// The last batch that the snapshot and the usage have.
    #[serde(default)]
    pub(super) batches: u64,
    /// The same for the snapshot before. Those up to here are deleted.
    #[serde(default)]
    pub(super) earlier_batches: u64,
    pub(super) snapshot_bytes: u64,
    #[serde(default)]
    pub(super) usage_bytes: u64,
    /// The log from its start to the snapshot, oldest first.
    #[serde(rename = "stretches")]
    pub(super) segments: Vec<Segment>,
}

impl Manifest {
    pub(super) fn position(&self) -> Position {
        Position { head: self.head, batches: self.batches }
    }

    /// About what the next snapshot will write.
    pub(super) fn cost_bytes(&self) -> u64 {
        self.snapshot_bytes + self.usage_bytes
    }
}

#[derive(Message)]
struct Entries {
    #[prost(message, repeated, tag = 1)]
    entries: Vec<StoredEntry>,
}

#[derive(Message)]
struct StoredEntry {
    #[prost(uint64, tag = 1)]
    revision: u64,
    #[prost(string, tag = 2)]
    body: String,
    #[prost(bytes, tag = 3)]
    hash: Vec<u8>,
    #[prost(btree_map = "uint64, bytes", tag = 4)]
    texts: BTreeMap<u64, Vec<u8>>,
}

pub(super) fn encode_entries(entries: &[Sealed]) -> Vec<u8> {
    let stored = |sealed: &Sealed| StoredEntry {
        revision: sealed.revision,
        body: sealed.body.clone(),
        hash: sealed.hash.0.to_vec(),
        texts: sealed.texts.iter().map(|(slot, text)| (*slot as u64, text.clone())).collect(),
    };
    Entries { entries: entries.iter().map(stored).collect() }.encode_to_vec()
}

pub(super) fn decode_entries(bytes: &[u8]) -> Result<Vec<Sealed>> {
    let sealed = |StoredEntry { revision, body, hash, texts }| {
        let texts = texts.into_iter().map(|(slot, text)| Some((slot.try_into().ok()?, text)));
        let (hash, texts) = (Digest(hash.try_into().ok()?), texts.collect::<Option<_>>()?);
        Some(Sealed { revision, body, hash, texts })
    };
    let entries = Entries::decode(bytes)?.entries.into_iter().map(sealed).collect::<Option<_>>();
    entries.ok_or_else(|| StoreError::Damaged("an entry cannot be read".to_owned()))
}

#[derive(Message)]
struct Snapshot {
    /// In JSON, as on SQLite.
    #[prost(bytes, repeated, tag = 1)]
    rows: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = 2)]
    texts: Vec<StoredText>,
}

#[derive(Message)]
struct StoredText {
    #[prost(fixed64, tag = 1)]
    grant: u64,
    #[prost(uint64, tag = 2)]
    revision: u64,
    #[prost(uint64, tag = 3)]
    slot: u64,
    #[prost(bytes, tag = 4)]
    salted: Vec<u8>,
    #[prost(fixed64, optional, tag = 5)]
    approval: Option<u64>,
}

/// The texts come along, since they outlive the entries that brought them.
pub(super) fn encode_snapshot(
    rows: impl Iterator<Item = Row>,
    texts: Vec<GrantText>,
) -> Result<Vec<u8>> {
    let rows = rows.map(|row| records::encode(&row).map(Vec::from)).collect::<Result<_>>()?;
    let stored = |GrantText { grant, approval, revision, slot, salted }| StoredText {
        grant: grant.0,
        approval: approval.map(|id| id.0),
        revision,
        slot,
        salted,
    };
    Ok(Snapshot { rows, texts: texts.into_iter().map(stored).collect() }.encode_to_vec())
}

pub(super) fn decode_snapshot(bytes: &[u8]) -> Result<(Vec<Row>, Vec<GrantText>)> {
    let Snapshot { rows, texts } = Snapshot::decode(bytes)?;
    let rows = rows.into_iter().map(records::decode);
    let text = |StoredText { grant, approval, revision, slot, salted }| GrantText {
        grant: GrantId(grant),
        approval: approval.map(ApprovalId),
        revision,
        slot,
        salted,
    };
    Ok((rows.collect::<Result<_, _>>()?, texts.into_iter().map(text).collect()))
}
