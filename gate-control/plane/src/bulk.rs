//! Work over many grants: deadlines, tasks, imports and evictions.
//!
//! It goes a chunk at a time, at the pace of the slowest gate that is alive, since a lease waits behind
//! every change before it.

use std::time::Duration;

use gate_protocol::Instant;
use ledger::{Entry, Event, EvictedGrant, GrantId, Task};

use super::{Now, Plane, Room};

/// How long to wait when few of the ended grants could be evicted.
const EVICTION_PAUSE: Duration = Duration::from_secs(1);
/// A replica leaves this work to another that has done some within this fraction of a lease.
const YIELDS_PER_LEASE: u32 = 5;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pace {
    /// The revision of the last chunk.
    chunk_at: u64,
    /// Whether more deadlines had passed than the last entry could hold.
    has_more_due: bool,
    evicts_at: Instant,
    yields_until: Instant,
}

impl Plane {
    /// The path under which this step's chunk of an erasure needs the store's evicted grants.
    pub fn wants_evicted_under(&self, now: Instant) -> Option<&[GrantId]> {
        self.ready_task(now).filter(|_| self.has_caught_up(now))?.evicted_under()
    }

    pub(super) fn has_bulk_work(&self, now: Instant) -> bool {
        (self.ready_task(now).is_some() || self.import_is_ready(now) || self.may_evict(now))
            && self.has_caught_up(now)
    }

    /// Whether deadlines that have passed can be logged in this step.
    pub(super) fn may_record_due(&self, now: Instant) -> bool {
        self.room != Room::Stops && (!self.pace.has_more_due || self.has_caught_up(now))
    }

    /// `evicted` is what [`Self::wants_evicted_under`] asked for.
    pub(super) fn advance_bulk_work(&mut self, evicted: &[EvictedGrant], now: Now) {
        let has_caught_up = self.has_bulk_work(now.clock);
        let before = self.ledger.revision();
        if has_caught_up {
            self.advance_task(evicted, now);
            self.advance_import(now);
            self.evict(now);
        }
        let mut has_done_a_chunk = self.ledger.revision() > before;
        if self.may_record_due(now.clock) {
            self.record(now, self.ledger.due(now.wall));
            let next = self.ledger.tree().timers().next();
            self.pace.has_more_due = next.is_some_and(|(due, _)| due <= now.wall);
            self.pace.has_more_due |= self.record_missed_check_ins(now);
            has_done_a_chunk |= self.pace.has_more_due;
        }
        if has_done_a_chunk {
            (self.pace.chunk_at, self.awaited) = (self.ledger.revision(), self.ledger.revision());
        }
    }

    /// Call for each entry of another replica.
    pub(super) fn follow_bulk_work(&mut self, entry: &Entry, now: Instant) {
        let is_chunk = entry.changes.len() >= self.ledger.bounds.chunk
            || entry.changes.iter().any(|change| {
                matches!(
                    change.event,
                    Event::TaskBegun { .. }
                        | Event::TaskAdvanced { .. }
                        | Event::ImportPublished { .. }
                        | Event::Evicted { .. }
                )
            });
        if is_chunk {
            self.pace.chunk_at = entry.header.revision;
            self.pace.yields_until = now + self.lease / YIELDS_PER_LEASE;
            self.await_for_peers(entry.header.revision);
        }
    }

    /// Other work waits for room, and for the store to save what has been done.
    pub(super) fn has_room_for_bulk(&self) -> bool {
        self.room == Room::Plenty && !self.is_store_behind
    }

    /// Whether the last chunk is confirmed by every gate that has shown life within a lease.
    fn has_caught_up(&self, now: Instant) -> bool {
        self.pace.chunk_at == 0
            || self.roster.iter().all(|(gate, tracked)| {
                let session = self.session_ids.get(gate).and_then(|id| self.sessions.get(id));
                let alive_at =
                    session.map_or(tracked.since, |it| it.progress_at.max(tracked.since));
                tracked.confirmed >= Some(self.pace.chunk_at)
                    || now.since(alive_at) >= self.lease
                    || !self.ledger.is_enrolled(*gate)
            })
    }

    fn ready_task(&self, now: Instant) -> Option<&Task> {
        let task = self.ledger.next_task().filter(|_| now >= self.pace.yields_until)?;
        (task.plan.action.is_stop() || self.has_room_for_bulk()).then_some(task)
    }

    fn advance_task(&mut self, evicted: &[EvictedGrant], now: Now) {
        let Some(task) = self.ready_task(now.clock) else { return };
        let (actor, (changes, rewritten)) =
            (task.actor.clone(), self.ledger.next_chunk(task, evicted));
        self.post_usage_of(changes.iter().filter_map(|change| change.event.grant()), now);
        let entry = self.ledger.record_chunk(now.wall, actor, changes);
        self.log(entry);
        self.journal.rewritten.extend(rewritten);
    }

    fn may_evict(&self, now: Instant) -> bool {
        now >= self.pace.evicts_at.max(self.pace.yields_until)
            && self.has_room_for_bulk()
            && self.ledger.has_surplus()
    }

    fn evict(&mut self, now: Now) {
        if !self.may_evict(now.clock) {
            return;
        }
        // By then each gate has reported what these spent, or has no lease.
        let chosen = self.ledger.evictable(self.settled.revision, now.wall);
        if chosen.len() < self.ledger.bounds.chunk {
            self.pace.evicts_at = now.clock + EVICTION_PAUSE;
        }
        if !chosen.is_empty() {
            self.post_usage_of(chosen.iter().copied(), now);
            let (entry, evicted) = self.ledger.evict(now.wall, chosen);
            self.log(entry);
            self.journal.evicted.extend(evicted);
        }
    }
}
