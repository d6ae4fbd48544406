//! Turns an update's protobuf into types that cannot hold what the gate does not understand.

use gate_protocol::wire::{self, Recall};
use gate_protocol::{KeyDigest, MAX_PAUSED_MODELS};

use crate::error::LinkError;
use crate::token_path::Restrictions;

pub(super) struct UpdatePart {
    pub(super) from: u64,
    pub(super) sequence: u64,
    pub(super) records: Vec<GrantRecord>,
    /// Present on an update's last part.
    pub(super) end: Option<UpdateEnd>,
}

pub(super) struct UpdateEnd {
    pub(super) position: wire::Position,
    pub(super) fleet_paused: bool,
    pub(super) fleet_stopped_at: u64,
    pub(super) slices: Vec<Slice>,
    pub(super) settled: Vec<u64>,
    pub(super) paused_models: Vec<wire::PausedModel>,
}

/// A grant's latest state.
#[derive(Debug)]
pub(super) struct GrantRecord {
    pub(super) id: u64,
    pub(super) parent: Option<u64>,
    /// `None` if the gate is to forget it.
    pub(super) key: Option<KeyDigest>,
    pub(super) generation: u32,
    pub(super) restrictions: Restrictions,
    pub(super) models: Vec<String>,
    pub(super) metered: bool,
    pub(super) narrowed_at: u64,
    pub(super) stopped_at: u64,
    pub(super) deadline_ns: Option<u64>,
    pub(super) checks_in: bool,
}

pub(super) struct Slice {
    pub(super) grant: u64,
    pub(super) lent: u64,
    pub(super) recall: Recall,
    pub(super) available: Option<u64>,
    pub(super) resets_at: u64,
    pub(super) throttled: bool,
}

impl TryFrom<wire::Update> for UpdatePart {
    type Error = LinkError;

    fn try_from(update: wire::Update) -> Result<Self, LinkError> {
        let wire::Update {
            from,
            sequence,
            grants,
            to,
            fleet_paused,
            fleet_stopped_at,
            slices,
            settled,
            paused_models,
        } = update;
        if paused_models.len() > MAX_PAUSED_MODELS {
            return Err(LinkError::Protocol("too many paused models"));
        }
        let records = grants.into_iter().map(GrantRecord::try_from).collect::<Result<_, _>>()?;
        let slices = slices.into_iter().map(Slice::try_from).collect::<Result<_, _>>()?;
        let end = to.map(|position| UpdateEnd {
            position,
            fleet_paused,
            fleet_stopped_at,
            slices,
            settled,
            paused_models,
        });
        Ok(Self { from, sequence, records, end })
    }
}

impl TryFrom<wire::Grant> for GrantRecord {
    type Error = LinkError;

    fn try_from(grant: wire::Grant) -> Result<Self, LinkError> {
        let key = match grant.key_digest.as_slice() {
            [] => None,
            bytes => Some(bytes.try_into().map_err(|_| LinkError::Protocol("a malformed digest"))?),
        };
        let mut restrictions = Restrictions::from_bits(grant.restrictions)
            .ok_or(LinkError::Protocol("an unknown restriction"))?;
        if grant.unattended {
            restrictions = restrictions.without(Restrictions::PAUSED) | Restrictions::UNATTENDED;
        }
        // Archiving ends permits, so it must come before any loosening in the same update.
        if key.is_none() && !restrictions.intersects(Restrictions::PERMANENT) {
            restrictions = restrictions | Restrictions::REVOKED;
        }
        Ok(Self {
            id: grant.id,
            parent: grant.parent,
            key: key.map(KeyDigest),
            generation: grant.generation,
            restrictions,
            models: grant.models,
            metered: grant.metered,
            stopped_at: grant.stopped_at,
            narrowed_at: grant.narrowed_at,
            deadline_ns: grant.deadline_ns,
            checks_in: grant.checks_in && key.is_some(),
        })
    }
}

impl TryFrom<wire::Slice> for Slice {
    type Error = LinkError;

    fn try_from(slice: wire::Slice) -> Result<Self, LinkError> {
        let wire::Slice { grant, lent, recall, available, resets_at, throttled } = slice;
        let recall = recall.try_into().map_err(|_| LinkError::Protocol("an unknown recall"))?;
        Ok(Self { grant, lent, recall, available, resets_at, throttled })
    }
}
