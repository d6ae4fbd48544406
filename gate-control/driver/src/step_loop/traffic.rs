//! Takes in what gates and other replicas have said, and lets heartbeats be answered meanwhile.

use std::time::Duration;

use gate_protocol::Instant;
use gate_protocol::wire::{self, up};
use plane::{Now, ResumeCheck, SessionId, TICK};
use store::{Head, Reader, Storage};

use super::commit::Freshness;
use super::{Result, StepLoop};
use crate::step::Step;
use crate::{Host, Traffic};

/// An idle replica reads the head this often, since events about the others' appends may be lost.
const HEAD_PERIOD: Duration = Duration::from_secs(1);

impl StepLoop {
    pub(super) fn listen(
        &mut self,
        store: &mut dyn Storage,
        host: &dyn Host,
        step: &mut Step,
    ) -> Result<Freshness> {
        let freshness = self.freshness(store, host, step)?;
        let check = |(_, traffic): &(_, Traffic)| match traffic {
            Traffic::Hello { hello, .. } => check_resume(store.reader(), self.position.head, hello),
            _ => Ok(ResumeCheck::Absent),
        };
        let checks = step.traffic.iter().map(check).collect::<Result<Vec<_>>>()?;
        let mut is_paused = false;
        for ((id, traffic), resume_check) in step.traffic.drain(..).zip(checks) {
            // The plane must then know every lease that the gate's earlier stream will ever have had.
            if traffic.moves_a_lease() {
                self.pause_renewals();
            } else if is_paused {
                self.resume_renewals();
            }
            is_paused = traffic.moves_a_lease();
            self.take_traffic(host.now(), id, traffic, resume_check);
        }
        if is_paused {
            self.resume_renewals();
        }
        if self.plane.is_shared() {
            self.hear_peers(step, host.now().clock);
        }
        Ok(freshness)
    }

    /// Until they are resumed, the plane knows of every lease, and only it sends to gates' streams.
    pub(super) fn pause_renewals(&mut self) {
        let granted = self.renewals.pause();
        for (stream, nonce, at) in granted.leases {
            self.plane.note_heartbeat(stream.session, at);
            self.plane.note_lease(stream, nonce, at);
        }
        self.plane.settle(&granted.operations);
    }

    /// Call only when the ledger is as committed, and gates have been sent that. A replica cannot tell
    /// what others have committed, so it answers only after a read of its own.
    pub(super) fn resume_renewals(&self) {
        if !self.plane.is_shared() {
            let linked = self.plane.renewable().filter_map(|stream| {
                Some((stream, self.downlinks.get(&stream.session)?.downgrade()))
            });
            self.renewals.open(self.plane.lease_terms(), self.head_read_at, linked);
        }
    }

    pub(super) fn disconnect(&mut self, id: SessionId) {
        self.downlinks.remove(&id);
        self.renewals.early_holds().forget(id);
        self.plane.handle_disconnected(id);
    }

    fn hear_peers(&mut self, step: &mut Step, now: Instant) {
        let (early_holds, lease) = (self.renewals.early_holds(), self.plane.lease());
        for notice in step.notices.drain(..) {
            if let Some((link, contact)) = early_holds.peer_link().zip(notice.contact.as_deref()) {
                link.meet(contact, lease);
            }
            early_holds.end_for_peers(self.plane.handle_notice(notice, now));
        }
        // Their replica has died, or its word was lost. A stall of the store is no sign of either.
        if now.since(self.stalled_until) >= lease {
            self.plane.abandon(&early_holds.open_for_peers_since(now - lease));
        }
    }

    fn freshness(
        &mut self,
        store: &mut dyn Storage,
        host: &dyn Host,
        step: &Step,
    ) -> Result<Freshness> {
        let is_shared = self.plane.is_shared();
        // A gate that comes from another replica may know more of the log than this one does.
        let is_behind =
            step.grown_to > self.position.head.0 || step.batches > self.position.batches;
        if is_shared && (step.has_hello() || is_behind) {
            self.catch_up(store, || host.now())?;
            return Ok(Freshness::HasReadHead);
        }
        // A lone control plane reads it to notice a store that has failed or been replaced.
        let period = if is_shared { HEAD_PERIOD } else { TICK };
        let is_due = host.now().clock >= self.head_read_at + period || step.has_hello();
        Ok(match is_due || (is_shared && step.has_callers()) {
            true => Freshness::MustReadHead,
            false => Freshness::Enough,
        })
    }

    fn take_traffic(
        &mut self,
        now: Now,
        id: SessionId,
        traffic: Traffic,
        resume_check: ResumeCheck,
    ) {
        match traffic {
            // Dropping its downlink sends the gate on to the next replica.
            Traffic::Hello { .. } if self.is_stopping() && self.plane.is_shared() => {}
            Traffic::Hello { credential, hello, downlink } => {
                self.downlinks.insert(id, downlink);
                self.plane.handle_hello(id, &credential, &hello, resume_check, now.clock);
                if self.plane.has_session(id) {
                    let orphans = self.renewals.early_holds().orphans(&hello.holds);
                    match self.plane.is_shared() {
                        true => self.plane.abandon(&orphans),
                        false => self.plane.settle(&orphans),
                    }
                }
            }
            Traffic::Message(message) => {
                if let Some(up::Kind::Report(report)) = &message.kind {
                    self.renewals.early_holds().note_report(&self.plane, id, report, now.clock);
                }
                self.plane.handle_message(id, message, now);
            }
            Traffic::Disconnected => self.disconnect(id),
        }
    }
}

fn check_resume(store: &dyn Reader, head: Head, hello: &wire::Hello) -> Result<ResumeCheck> {
    let revision = hello.position.as_ref().map(|position| position.revision);
    let Some(revision) = revision.filter(|it| *it <= head.0) else {
        return Ok(ResumeCheck::Absent);
    };
    Ok(match store.hash_at(revision)? {
        Some(hash) => ResumeCheck::Hash(hash),
        None if revision < store.start()?.0 => ResumeCheck::Pruned,
        None => ResumeCheck::Absent,
    })
}
