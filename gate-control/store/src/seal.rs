//! An entry as it is stored: a hashed body, and beside it the texts that the body commits to.
//!
//! The body holds each text's digest, not the text. Every text is salted, so once it is erased its
//! digest says nothing, and the chain still verifies.

use std::collections::{BTreeMap, BTreeSet};

use ledger::{ApprovalId, Change, Digest, Entry, Event, GrantId, Header, Row, Text};
use model::secret;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::StoreError;
use crate::records::{AsRecord, Stored};

/// The slot of an entry's note. The text of its first change is in the next, and so on.
pub const NOTE_SLOT: usize = 0;

#[derive(Clone, Debug)]
pub struct Sealed {
    pub revision: u64,
    pub body: String,
    pub hash: Digest,
    /// By slot. An erased text is absent.
    pub texts: BTreeMap<usize, Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
struct Body {
    #[serde(with = "Stored")]
    header: Header,
    #[serde(with = "Stored")]
    events: Vec<Event>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    texts: BTreeMap<usize, Digest>,
}

#[derive(Serialize, Deserialize)]
struct Salted<T> {
    #[serde(with = "hex")]
    salt: [u8; 16],
    text: T,
}

impl Sealed {
    pub fn new(entry: &Entry, previous: Digest) -> Result<Self, StoreError> {
        let mut texts = BTreeMap::new();
        if let Some(note) = &entry.note {
            texts.insert(NOTE_SLOT, salt(note)?);
        }
        for (slot, change) in (NOTE_SLOT + 1..).zip(&entry.changes) {
            match &change.text {
                Some(Text::Grant(details)) => texts.insert(slot, salt(details)?),
                Some(Text::Approval(text)) => texts.insert(slot, salt(text)?),
                None => None,
            };
        }
        let body = serde_json::to_string(&Body {
            header: entry.header.clone(),
            events: entry.changes.iter().map(|change| change.event.clone()).collect(),
            texts: texts.iter().map(|(slot, text)| (*slot, Digest::of(text))).collect(),
        })?;
        Ok(Self { revision: entry.header.revision, hash: chain(previous, &body), body, texts })
    }

    /// The entry, less what has been erased.
    pub fn open(&self) -> Result<Entry, StoreError> {
        let Body { header, events, .. } = serde_json::from_str(&self.body)?;
        let change = |(slot, event): (usize, Event)| {
            let text = match event.approval() {
                Some(_) => self.text(slot)?.map(Text::Approval),
                None => self.text(slot)?.map(Text::Grant),
            };
            Ok(Change { event, text })
        };
        let changes =
            (NOTE_SLOT + 1..).zip(events).map(change).collect::<Result<_, StoreError>>()?;
        Ok(Entry { header, changes, note: self.text(NOTE_SLOT)? })
    }

    /// Checks that this follows that revision and hash, and that each text is the one committed to,
    /// or belongs to a grant that `is_erased`.
    pub fn verify(
        &self,
        (revision, hash): (u64, Digest),
        is_erased: impl Fn(GrantId) -> bool,
    ) -> Result<(), StoreError> {
        let broken =
            |what: &str| Err(StoreError::Damaged(format!("revision {} {what}", revision + 1)));
        if self.revision != revision + 1 {
            return broken("is missing");
        }
        if chain(hash, &self.body) != self.hash {
            return broken("does not match its hash");
        }
        let Body { events, texts, .. } = serde_json::from_str(&self.body)?;
        if self.texts.iter().any(|(slot, text)| texts.get(slot) != Some(&Digest::of(text))) {
            return broken("has text that was altered");
        }
        let may_be_absent = |slot: usize| owners(&events, slot).into_iter().any(&is_erased);
        if texts.keys().any(|slot| !self.texts.contains_key(slot) && !may_be_absent(*slot)) {
            return broken("has lost text that was never erased");
        }
        Ok(())
    }

    /// The grants that [`Self::verify`] may ask about, in order and each once.
    pub fn grants_without_text(&self) -> Result<Vec<GrantId>, StoreError> {
        let Body { events, texts, .. } = serde_json::from_str(&self.body)?;
        let absent = texts.keys().filter(|slot| !self.texts.contains_key(slot));
        let grants = BTreeSet::from_iter(absent.flat_map(|slot| owners(&events, *slot)));
        Ok(Vec::from_iter(grants))
    }

    pub fn size(&self) -> usize {
        self.body.len() + self.texts.values().map(Vec::len).sum::<usize>()
    }

    fn text<T: Stored>(&self, slot: usize) -> Result<Option<T>, StoreError> {
        self.texts.get(&slot).map(|bytes| unsalt(bytes)).transpose()
    }
}

/// Gives a snapshot's approvals their texts back. `find` has one by its approval and revision.
pub fn restore_approvals<T: AsRef<[u8]>>(
    rows: &mut [Row],
    mut find: impl FnMut(ApprovalId, u64) -> Result<Option<T>, StoreError>,
) -> Result<(), StoreError> {
    for row in rows {
        let Row::Approval(approval) = row else { continue };
        for revision in Vec::from_iter(approval.text_revisions()) {
            if let Some(salted) = find(approval.id, revision)? {
                approval.take_in(unsalt(salted.as_ref())?);
            }
        }
    }
    Ok(())
}

pub fn unsalt<T: Stored>(bytes: &[u8]) -> Result<T, StoreError> {
    Ok(serde_json::from_slice::<Salted<AsRecord<T>>>(bytes)?.text.0)
}

/// The grants whose erasure takes the text in that slot.
fn owners(events: &[Event], slot: usize) -> Vec<GrantId> {
    match slot.checked_sub(NOTE_SLOT + 1) {
        None => events.iter().flat_map(Event::subjects).collect(),
        Some(index) => Vec::from_iter(events.get(index).and_then(Event::grant)),
    }
}

pub fn salt(text: &impl Stored) -> Result<Vec<u8>, StoreError> {
    Ok(serde_json::to_vec(&Salted { salt: secret::random()?, text: AsRecord(text) })?)
}

fn chain(previous: Digest, body: &str) -> Digest {
    Digest(Sha256::new().chain_update(previous.0).chain_update(body).finalize().into())
}
