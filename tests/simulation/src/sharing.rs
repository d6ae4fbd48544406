//! What a store that replicas share adds: events that are late or lost, and appends that land late.

use state::ledger::Commit;
use store::{PeerEvent, Position};

use super::trace::Seen;
use super::world::{Event, World};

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
        let Position { head: (revision, _), batches } = self.disk.position();
        self.tell_others(by, || PeerEvent::Grew { revision, batches });
    }

    pub(super) fn tell_others(&mut self, sender: Option<usize>, event: impl Fn() -> PeerEvent) {
        for number in (0..self.servers.len()).filter(|number| Some(*number) != sender) {
            let is_late = self.fault_plan.is_some() && self.one_in(20);
            let window = if is_late { self.deployment.lease() } else { 300 };
            self.plan_within(window, Event::FromPeer(number, event()));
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
}
