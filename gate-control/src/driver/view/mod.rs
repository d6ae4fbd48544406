//! The committed state, as the API shows it.

mod approvals;

pub(crate) use self::approvals::{ShownApproval, StoredAction};
use crate::api::types::{self, Code, Problem, Receipt};
use crate::ledger::{Actor, Entry, Event, Grant, Ledger};
use crate::plane::{Now, Plane, Record};
use crate::problem::{Result, refuse};
use crate::store::{Head, Storage, StoreError};

#[derive(Debug)]
pub(crate) struct View<'a> {
    pub(crate) plane: &'a Plane,
    pub(crate) store: &'a dyn Storage,
    pub(crate) head: Head,
    pub(crate) now: Now,
    pub(crate) is_stopping: bool,
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        Code::Unavailable.because(format!("cannot read the store: {error}"))
    }
}

impl View<'_> {
    pub(crate) fn ledger(&self) -> &Ledger {
        self.plane.ledger()
    }

    pub(crate) fn actor(&self, actor: &Actor) -> String {
        match actor {
            Actor::System => "system".to_owned(),
            Actor::Token(name) => format!("token:{name}"),
            Actor::Grant(id) => format!("grant:{}", self.ledger().name_of(*id)),
        }
    }

    pub(crate) fn grant(&self, grant: &Grant) -> types::Grant {
        let ledger = self.ledger();
        let (state, from) = ledger.state(grant.id);
        types::Grant {
            name: grant.name(),
            id: grant.id.to_string(),
            parent: grant.parent.map(|parent| ledger.name_of(parent)),
            state,
            state_from: match from {
                Some(from) => (from.id != grant.id).then(|| from.name()),
                None => Some("*".to_owned()),
            },
            version: grant.version,
            owner: grant.details.owner.clone(),
            purpose: grant.details.purpose.clone(),
            models: grant.details.models.clone(),
            labels: grant.details.labels.clone(),
            budget: grant.budget,
            spent: grant.usage.spent,
            lent: grant.usage.lent,
            unaccounted: grant.usage.unaccounted,
            remaining: ledger.tree().lineage(grant.id).filter_map(Grant::available).min(),
            created_at: grant.created_at,
            expires_at: grant.expires_at,
            review_at: grant.review.map(|review| review.at),
            key_generation: grant.generation,
            delegated: grant.delegated,
            children: ledger.tree().live_children(grant.id),
            has_children: ledger.tree().children(grant.id).any(Grant::is_current),
        }
    }

    /// A receipt as it now stands. If the control plane stopped while the write was waiting, no
    /// gate's outcome is known, and the receipt stays incomplete.
    pub(crate) fn stored_receipt(&self, id: u64) -> Result<Receipt> {
        let Some(entry) = self.store.entry(id)?.filter(|entry| entry.header.write.is_some()) else {
            refuse!(
                NotFound,
                "there is no receipt {id}; a receipt's id is its write's revision in `haltgate audit`"
            );
        };
        let record = self.store.receipt(id)?.or_else(|| self.plane.unfinished(id));
        let record = record.unwrap_or_else(|| Record::draft(self.ledger(), id, &entry.events()));
        Ok(self.receipt(&entry, record))
    }

    pub(super) fn receipt(&self, entry: &Entry, record: Record) -> Receipt {
        Receipt {
            id: record.revision,
            action: entry
                .header
                .write
                .as_ref()
                .map(|write| write.action.clone())
                .unwrap_or_default(),
            at: entry.header.at,
            actor: self.actor(&entry.header.actor),
            reason: entry.note.as_ref().and_then(|note| note.reason.clone()),
            complete: record.complete,
            grants: self.ledger().names_of(&record.grants),
            grants_affected: record.grants_affected,
            version: record.version,
            tokens_spent: record.tokens_spent,
            gates: record.gates,
            actions: entry.is_stop().then(|| self.stopped_actions(entry)),
            notice: entry.changes.first().and_then(|first| notice(&first.event)).map(str::to_owned),
            key: None,
        }
    }
}

/// What a write does not do, though its name may suggest it.
fn notice(event: &Event) -> Option<&'static str> {
    match event {
        Event::Paused { .. }
        | Event::Revoked { .. }
        | Event::Completed { .. }
        | Event::Rotated { .. }
        | Event::FleetPaused => Some(
            "Output that was already delivered is not recalled, and output allowed just before \
             this stop may still be on its way.",
        ),
        Event::Erased { .. } => Some(
            "The text remains in earlier backups and exports, and in any replaced-*.db that a \
             restore left in the data folder. The reason for this erasure is kept.",
        ),
        _ => None,
    }
}
