//! Applies an update: each part's restrictions as it arrives, and all else after the last part.
//!
//! A revision is confirmed only once all of it has been applied.

use gate_protocol::Instant;
use gate_protocol::wire::{self, up};

use super::decode::{GrantRecord, UpdateEnd, UpdatePart};
use super::grants::{Base, PendingGrant};
use super::stream::Stream;
use super::{GateState, grants};
use crate::error::LinkError;
use crate::shared::Shared;

impl GateState {
    pub(super) fn apply_update(
        &mut self,
        stream: &mut Stream,
        welcome: &wire::Welcome,
        part: UpdatePart,
        now: Instant,
    ) -> Result<(), LinkError> {
        // In a restored history this gate's revisions mean nothing, so it starts again from none.
        let own = self.position.as_ref().filter(|own| own.history == welcome.history);
        let revision = own.map_or(0, |own| own.revision);
        let (base, from) = match own {
            None => (Base::NewHistory, 0),
            Some(_) if welcome.starts_over && !stream.synced => (Base::Scratch, 0),
            Some(_) => (Base::Revision, revision),
        };
        if part.sequence != stream.updates || part.from != from {
            return Err(LinkError::Protocol("a gap in the updates"));
        }
        stream.updates += 1;

        let look_up = |record: GrantRecord| {
            let metered = record.metered && !self.has_observer_token;
            PendingGrant::look_up(&self.shared, GrantRecord { metered, ..record })
        };
        let records = Vec::from_iter(part.records.into_iter().map(look_up));
        let mut stops = grants::restrict(&self.shared, &mut self.deadlines, &records);
        if let Some(end) = &part.end {
            let Shared { atomics, paused_models, .. } = &*self.shared;
            if end.fleet_paused && !atomics.fleet_paused() {
                atomics.set_fleet_paused(true);
                stops.fleet = Some(end.fleet_stopped_at);
            }
            for paused in end.paused_models.iter().filter(|it| !paused_models.has(&it.model)) {
                if !paused_models.pause(atomics, &paused.model) {
                    return Err(LinkError::Protocol("too many paused models"));
                }
                stops.models.push(paused.clone());
            }
        }
        if !stops.is_empty() {
            self.shared.wake_waiters();
            self.permits.count_cuts(&stops, now);
        }
        if !stops.narrowed.is_empty() {
            self.permits.test_scopes(&stops.narrowed, now);
            self.shared.wake_waiters();
        }
        stream.records.extend(records);

        let mut confirmed = revision;
        if let Some(end) = part.end {
            let to = &end.position;
            if (to.origin, to.history) != (welcome.origin, welcome.history)
                || to.revision < revision
            {
                return Err(LinkError::Protocol("an update that leads backwards"));
            }
            confirmed = to.revision;
            if !stream.synced {
                self.permits.request_all_usage(now);
            }
            self.finish_update(std::mem::take(&mut stream.records), end, base, now)?;
            // Ahead of the confirmation, since the control plane takes silence to mean no cuts.
            self.report();
            stream.synced = true;
        }
        self.outbox.push_back(up::Kind::Confirm(wire::Confirm { revision: confirmed }));
        Ok(())
    }

    /// Applies all of an update that is not a restriction.
    fn finish_update(
        &mut self,
        records: Vec<PendingGrant>,
        end: UpdateEnd,
        base: Base,
        now: Instant,
    ) -> Result<(), LinkError> {
        let from_scratch = base != Base::Revision;
        // A grant that is only forgotten has woken its waiters already, if it had any.
        let changed = from_scratch
            || records.iter().any(|grant| grant.record.key.is_some())
            || self.shared.atomics.fleet_paused() != end.fleet_paused;
        // Budgets restrict too, so they tighten before anything loosens.
        self.permits.set_metering(&records, now);
        self.permits.apply_slices(&end.slices, now)?;
        self.check_ins.follow(&records, base);
        let edits = grants::apply(&self.shared, &mut self.deadlines, records, base)?;
        self.shared.atomics.set_fleet_paused(end.fleet_paused);
        let still_paused = end.paused_models.iter().map(|it| it.model.as_str());
        let model_resumed = self.shared.paused_models.retain(&self.shared.atomics, still_paused);
        edits.publish(&self.shared, &end.position);
        self.position = Some(end.position);
        if from_scratch {
            self.permits.remove_unknown_accounts();
        }
        let hold_ended = self.holds.settle(&self.shared, &end.settled);
        self.shared.atomics.set_observing(self.has_observer_token);
        self.permits.maintain(now);
        if changed || hold_ended || model_resumed {
            self.shared.wake_waiters();
        }
        Ok(())
    }
}
