//! A write's receipt: its entry, and what gates made of it.

use driver::{Committed, Trail};
use model::api::Receipt;
use model::problem::{Result, refuse};
use state::ledger::{Digest, Entry, Event, GrantId, Ledger};
use state::plane::ReceiptRecord;

use super::actor;
use super::approvals::stopped_actions;

/// What a caller learns of a write that is committed.
#[derive(Debug)]
pub struct Done {
    pub receipt: Receipt,
    /// From the write's first attempt.
    pub nonce: Digest,
    /// The grant of its first event.
    pub grant: Option<GrantId>,
}

pub fn done(Committed { ledger, entry, record, nonce }: Committed<'_>) -> Done {
    let grant = entry.changes.first().and_then(|change| change.event.grant());
    Done { receipt: receipt(ledger, entry, record), nonce, grant }
}

/// A receipt as it now stands. If the control plane stopped while the write was waiting, no
/// gate's outcome is known, and the receipt stays incomplete.
pub fn stored_receipt(ledger: &Ledger, trail: Trail<'_>, id: u64) -> Result<Receipt> {
    let Some(entry) = trail.entry(id)?.filter(|entry| entry.header.write.is_some()) else {
        refuse!(
            NotFound,
            "there is no receipt {id}; a receipt's id is its write's revision in `haltgate audit`"
        );
    };
    let record = trail.receipt(id)?;
    let record = record.unwrap_or_else(|| ReceiptRecord::draft(ledger, id, &entry.events()));
    Ok(receipt(ledger, &entry, record))
}

fn receipt(ledger: &Ledger, entry: &Entry, record: ReceiptRecord) -> Receipt {
    Receipt {
        id: record.revision,
        action: entry.header.write.as_ref().map(|write| write.action.clone()).unwrap_or_default(),
        at: entry.header.at,
        actor: actor(ledger, &entry.header.actor),
        reason: entry.note.as_ref().and_then(|note| note.reason.clone()),
        complete: record.complete,
        grants: ledger.names_of(&record.grants),
        grants_affected: record.grants_affected,
        version: record.version,
        tokens_spent: record.tokens_spent,
        gates: record.gates,
        actions: entry.is_stop().then(|| stopped_actions(ledger, entry)),
        notice: entry.changes.first().and_then(|first| notice(&first.event)).map(str::to_owned),
        key: None,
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
