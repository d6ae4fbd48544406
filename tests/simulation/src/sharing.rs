//! What a store that replicas share adds: events and holds that are late or lost, and appends that land late.

use std::sync::Mutex;
use std::time::Duration;

use driver::PeerLink;
use gate_core::protocol::wire;
use ledger::Commit;
use store::{PeerEvent, Position};

use super::trace::Seen;
use super::world::{Event, World};

/// Keeps the holds that a replica passes on, for the world to carry.
#[derive(Debug, Default)]
pub(super) struct PassedHolds(Mutex<Vec<wire::Hold>>);

impl PeerLink for PassedHolds {
    fn contact(&self) -> String {
        String::new()
    }

    fn meet(&self, _contact: &str, _time: Duration) {}

    fn pass_on(&self, hold: wire::Hold) {
        self.0.lock().unwrap().push(hold);
    }
}

impl World {
    pub(super) fn is_shared(&self) -> bool {
        self.servers.len() > 1
    }

    pub(super) fn append(&mut self, by: Option<usize>, commit: &Commit) {
        let Commit { batch, entries, rewritten, .. } = commit;
        if let Some(batch) = batch {
            trace!(self, "store: posts {:?}", batch.readings);
        }
        self.disk.begin_commit(commit);
        self.trace.count_if(!rewritten.is_empty(), Seen::EvictedGrantWritten);
        let writes = entries.iter().filter(|entry| entry.header.write.is_some());
        self.trace.count_if(writes.count() > 1, Seen::WritesSharedACommit);
        entries.iter().for_each(|entry| self.commit(entry));
        if let Some(batch) = batch {
            self.oracle.stored_meters(self.now, self.deployment.wall(self.now), batch);
        }
        let Position { head: (revision, _), batches } = self.disk.position();
        self.tell_others(by, || PeerEvent::Grew { revision, batches });
    }

    pub(super) fn tell_others(&mut self, sender: Option<usize>, event: impl Fn() -> PeerEvent) {
        self.plan_for_others(sender, |number| Event::FromPeer(number, event()));
    }

    pub(super) fn carry_holds(&mut self, sender: usize) {
        let holds = std::mem::take(&mut *self.servers[sender].passed_holds.0.lock().unwrap());
        for hold in holds {
            self.plan_for_others(Some(sender), |number| Event::HoldFromPeer(number, hold));
        }
    }

    /// It does not go through the store, so it reaches a replica that is cut off from that.
    pub(super) fn arrive_peer_hold(&mut self, number: usize, hold: wire::Hold) {
        if self.fault_plan.is_none() || !self.one_in(10) {
            trace!(self, "server-{number}: hears of {hold:?}");
            self.trace.count(Seen::HoldFromAnotherReplica);
            let now = self.clocks(number, self.now).clock;
            self.servers[number].renewals.early_holds().push_for_peer(hold, now);
            self.collect_downlinks();
        }
    }

    pub(super) fn arrive_peer_event(&mut self, number: usize, event: PeerEvent) {
        let server = &mut self.servers[number];
        if server.is_running && self.now >= server.drops_peer_events_until.max(server.cut_off_until)
        {
            server.peer_events.push_back(event);
        }
    }

    pub(super) fn send_late_append(&mut self, at: Position, commit: &Commit) {
        let window = self.pick(&[1, 10, 200]) * self.deployment.lease() / 100;
        self.plan_within(
            window,
            Event::LateAppend(at, Box::new(commit.clone()), self.deployment.swaps),
        );
    }

    pub(super) fn land_late_append(&mut self, at: Position, commit: &Commit, swaps: u32) {
        if (at, swaps) == (self.disk.position(), self.deployment.swaps) {
            self.trace.count(Seen::AppendLandedLate);
            self.append(None, commit);
        }
    }

    fn plan_for_others(&mut self, sender: Option<usize>, event: impl Fn(usize) -> Event) {
        for number in (0..self.servers.len()).filter(|number| Some(*number) != sender) {
            let is_late = self.fault_plan.is_some() && self.one_in(20);
            let window = if is_late { self.deployment.lease() } else { 300 };
            self.plan_within(window, event(number));
        }
    }
}
