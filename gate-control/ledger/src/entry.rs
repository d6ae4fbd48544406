//! What the log holds: entries of events.
//!
//! Events hold no text about a grant. That travels beside them, in [`Text`] and [`Note`], so that
//! it can be erased without breaking the hash chain.

use jiff::Timestamp;
use model::api::Labels;

use super::{ApprovalText, Digest, Event, GrantId, TaskPlan};

/// One atomic step of the log.
#[derive(Clone, Debug)]
pub struct Entry {
    pub header: Header,
    pub changes: Vec<Change>,
    pub note: Option<Note>,
}

#[derive(Clone, Debug)]
pub struct Header {
    pub revision: u64,
    pub at: Timestamp,
    pub actor: Actor,
    /// Present on a write that has a receipt.
    pub write: Option<Write>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Actor {
    System,
    Token(String),
    Grant(GrantId),
}

#[derive(Clone, Debug)]
pub struct Write {
    pub action: String,
    /// With the caller's own secret, this gives the new key again when the write is repeated.
    pub nonce: Digest,
    pub idempotency: Option<Idempotency>,
    /// The top of a tree that holds all that it was aimed at, if one is known.
    pub within: Option<GrantId>,
}

/// Both are keyed with the caller's secret, so neither can be guessed back into text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Idempotency {
    pub key: Digest,
    pub request: Digest,
}

#[derive(Clone, Debug)]
pub struct Change {
    pub event: Event,
    pub text: Option<Text>,
}

/// Its event says which kind it is.
#[derive(Clone, Debug)]
pub enum Text {
    Grant(Details),
    Approval(Box<ApprovalText>),
}

impl Change {
    pub fn details(&self) -> Option<&Details> {
        if let Some(Text::Grant(details)) = &self.text { Some(details) } else { None }
    }

    pub fn approval_text(&self) -> Option<&ApprovalText> {
        if let Some(Text::Approval(text)) = &self.text { Some(text) } else { None }
    }
}

impl From<Event> for Change {
    fn from(event: Event) -> Self {
        Self { event, text: None }
    }
}

/// A grant's text. `Created` and `Edited` set all of it; `Transferred` sets the owner.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Details {
    /// The whole path.
    pub name: String,
    pub owner: String,
    pub purpose: Option<String>,
    /// Its own list. What it may use is [`Ledger::scope_of`](super::Ledger::scope_of).
    pub models: Vec<String>,
    pub labels: Labels,
}

impl Details {
    /// Takes in later details of the same grant.
    pub fn merge(&mut self, later: Self) {
        if later.name.is_empty() {
            self.owner = later.owner;
        } else {
            *self = later;
        }
    }
}

/// Why a write was made. It is erased with any grant that the write named.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Note {
    pub reason: Option<String>,
    /// How its grants were selected.
    pub selector: Option<String>,
}

impl Entry {
    /// The revision of the write that this entry is a chunk of.
    pub fn continues(&self) -> Option<u64> {
        match self.changes.first()?.event {
            Event::TaskAdvanced { task, .. } => Some(task),
            _ => None,
        }
    }

    /// Those that a receipt accounts for. A step of an approval affects no grant.
    pub fn events(&self) -> Vec<&Event> {
        self.changes.iter().map(|it| &it.event).filter(|it| it.approval().is_none()).collect()
    }

    /// The task that it begins.
    pub fn plan(&self) -> Option<&TaskPlan> {
        match &self.changes.last()?.event {
            Event::TaskBegun { plan } => Some(plan),
            _ => None,
        }
    }
}
