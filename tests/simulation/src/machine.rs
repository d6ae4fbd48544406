//! The driver's host and store. Each call is a place where it can crash, stall or be refused.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use corosensei::Yielder;
use driver::{Driver, Host, Input, Job, Progress, Settings, Traffic};
use ledger::fixtures::assert_same;
use ledger::{
    Commit, Digest, Entry, EvictedGrant, EvictedKey, GrantId, Ledger, Snapshot, TrailKey,
};
use plane::{Now, Plane, ReceiptRecord, Room, SessionId};
use store::{
    Appended, Found, Head, PeerEvent, Position, Reader, Sealed, SnapshotNeed, Storage, StoreError,
};

use super::injection::{Injection, Site};
use super::process::Server;
use super::trace::Seen;
use super::world::{Micros, World};

const STEP_TIME: Micros = 10;
const SYNC_TIME: Micros = 200;

/// Where one server runs.
#[derive(Clone, Copy)]
pub(super) struct Machine<'a> {
    pub(super) world: &'a RefCell<World>,
    pub(super) yielder: &'a Yielder<(), ()>,
    pub(super) number: usize,
}

/// What a killed driver unwinds with, and how long it stays down.
struct Crash(Micros);

impl Machine<'_> {
    /// Starts the process again whenever it ends.
    pub(super) fn run(self) {
        loop {
            let started = self.world().start_process(self.number);
            let serve = |settings| match catch_unwind(AssertUnwindSafe(|| self.serve(settings))) {
                Ok(downtime) => downtime,
                Err(cause) => cause.downcast::<Crash>().unwrap_or_else(|it| resume_unwind(it)).0,
            };
            self.sleep(started.map_or_else(|wait| wait, serve));
        }
    }

    fn serve(mut self, settings: Settings) -> Micros {
        let known = self.server().known.clone();
        let mut driver = match Driver::new(self, known, settings, move || self.now()) {
            Ok(driver) => driver,
            Err(error) => {
                let world = &mut *self.world();
                let is_rollback = matches!(error, StoreError::WentBack(_));
                assert!(!is_rollback || world.is_rolled_back(), "a sound store was refused");
                world.trace.count_if(is_rollback, Seen::RollbackRefusedAtStart);
                return world.end_process(self.number);
            }
        };
        self.server().renewals = driver.renewals();
        if self.is_shared() {
            let link = Arc::clone(&self.server().passed_holds);
            driver.renewals().early_holds().link_to_peers(link);
        }
        while driver.turn(&mut self).is_continue() {}
        let now = {
            let world = self.world();
            world.clocks(self.number, world.now)
        };
        if let Some(view) = driver.view(now)
            && !self.world().is_rolled_back()
        {
            // What the next start would load must be what this one knew.
            let world = &mut *self.world();
            world.save(self.number);
            assert_same(
                view.ledger,
                &world.disk.load_until(view.head.0, view.ledger.meta().batches),
            );
            world.servers[self.number].orderly_stops += 1;
        }
        self.world().end_process(self.number)
    }

    fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    fn server(&self) -> RefMut<'_, Server> {
        RefMut::map(self.world(), |world| &mut world.servers[self.number])
    }

    fn sleep(&self, time: Micros) {
        self.wait(time, false);
    }

    fn wait(&self, time: Micros, wakes_for_input: bool) {
        let wakes_at = self.world().now + time;
        let mut server = self.server();
        (server.wakes_at, server.wakes_for_input) = (wakes_at, wakes_for_input);
        drop(server);
        self.yielder.suspend(());
    }

    fn pass(&self, site: Site) -> Result<(), StoreError> {
        self.inject(site, self.take_injection(site))
    }

    fn take_injection(&self, site: Site) -> Option<Injection> {
        let injections = &mut self.server().injections;
        let index = injections.iter().position(|planned| planned.site == site)?;
        if injections[index].skips > 0 {
            injections[index].skips -= 1;
            return None;
        }
        Some(injections.remove(index).injection)
    }

    fn inject(&self, site: Site, injection: Option<Injection>) -> Result<(), StoreError> {
        let Some(injection) = injection else { return Ok(()) };
        let mut guard = self.world();
        let world = &mut *guard;
        trace!(world, "server-{}: {injection:?} at {site:?}", self.number);
        match injection {
            Injection::Crash => {
                world.trace.count(Seen::CrashAt(site));
                resume_unwind(Box::new(Crash(world.end_process(self.number))))
            }
            Injection::Stall(time) => {
                world.trace.count(Seen::StallAt(site));
                drop(guard);
                self.sleep(time);
                Ok(())
            }
            Injection::Error => {
                world.trace.count(Seen::ErrorAt(site));
                Err(io::Error::other("the store failed").into())
            }
        }
    }

    /// One way between a replica and the store. If it is cut off, it waits a lease and gives up.
    fn travel(&self) -> Result<(), StoreError> {
        if !self.is_shared() {
            return Ok(());
        }
        let mut world = self.world();
        let outage = world.servers[self.number].cut_off_until.saturating_sub(world.now);
        let (timeout, way) = (world.deployment.lease(), world.rng.u64(20..400));
        drop(world);
        self.sleep(outage.min(timeout) + way);
        if outage > timeout { Err(io::Error::other("no quorum").into()) } else { Ok(()) }
    }

    fn check_room(&self) -> Result<(), StoreError> {
        let world = &mut *self.world();
        if world.now < world.deployment.full_until {
            trace!(world, "store: the disk is full");
            world.trace.count(Seen::DiskWasFull);
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        Ok(())
    }

    /// Finds nothing beyond what the store has shown this server.
    fn look_up<T>(
        &self,
        revision: u64,
        find: impl FnOnce(&(Entry, Sealed)) -> T,
    ) -> Result<Option<T>, StoreError> {
        self.pass(Site::Lookup)?;
        let is_shown = revision <= self.server().head;
        Ok(self.world().disk.get(revision).filter(|_| is_shown).map(find))
    }

    /// The instant at which an append takes effect, or finds that it cannot.
    fn compare_and_append(&self, at: Position, commit: &Commit) -> Result<Appended, StoreError> {
        let world = &mut *self.world();
        let end = world.disk.position();
        if world.disk.get(at.head.0).is_none_or(|(_, sealed)| sealed.hash != at.head.1)
            || at.batches > end.batches
        {
            assert!(world.is_rolled_back(), "the driver has lost track of the head");
            world.trace.count(Seen::RollbackNoticed);
            return Err(StoreError::Damaged("another program has changed the log".to_owned()));
        }
        let appended = if at == end {
            if !commit.is_empty() {
                world.check_append(self.number, &commit.entries);
                world.append(Some(self.number), commit);
            }
            Appended::At(world.disk.position())
        } else {
            assert!(world.is_shared(), "the driver has lost track of the head");
            world.trace.count_if(!commit.is_empty(), Seen::AppendOvertaken);
            let newer =
                (at.head.0 + 1..=end.head.0).map(|at| world.disk.get(at).unwrap().0.clone());
            let batches = world.disk.batches_after(at.batches).cloned().collect();
            Appended::Overtaken { batches, entries: newer.collect(), position: end }
        };
        world.show_position(self.number);
        Ok(appended)
    }
}

impl Host for Machine<'_> {
    fn now(&self) -> Now {
        let world = self.world.borrow();
        let now = world.clocks(self.number, world.now);
        drop(world);
        self.pass(Site::Clock).unwrap();
        now
    }

    fn next(&mut self, timeout: Duration) -> Option<Input> {
        let timeout = Micros::try_from(timeout.as_nanos().div_ceil(1000)).unwrap();
        self.wait(timeout.max(STEP_TIME), timeout > 0);
        self.pass(Site::Idle).unwrap();
        if timeout == 0 {
            return None;
        }
        (self.try_traffic().map(|(id, traffic)| Input::Traffic(id, traffic)))
            .or_else(|| self.try_peer_event().map(Input::PeerEvent))
            .or_else(|| self.try_job().map(Input::Job))
    }

    fn linger(&mut self, time: Duration) -> Option<Input> {
        self.sleep(time.as_micros().try_into().unwrap());
        self.try_job().map(Input::Job)
    }

    fn queued_traffic(&self) -> usize {
        self.server().traffic.len()
    }

    fn try_traffic(&mut self) -> Option<(SessionId, Traffic)> {
        self.server().traffic.pop_front()
    }

    fn try_job(&mut self) -> Option<Job> {
        self.server().jobs.pop_front()
    }

    fn try_peer_event(&mut self) -> Option<PeerEvent> {
        self.server().peer_events.pop_front()
    }

    fn publish_head(&mut self, Progress { revision, .. }: Progress) {
        assert_eq!(revision, self.server().head, "the published head is not the log's");
        let batches = self.server().batches;
        self.server().published = (revision, batches);
        let world = &mut *self.world();
        world.oracle.handed_over(world.now);
        world.oracle.server_saw(world.now, self.number, batches);
        world.audit_leases();
    }

    fn publish_secrets(&mut self, plane: &Plane) {
        self.server().directory.follow(plane);
    }
}

impl Storage for Machine<'_> {
    fn load(&mut self) -> Result<(Ledger, Position), StoreError> {
        self.travel()?;
        self.pass(Site::Load)?;
        let world = &mut *self.world();
        world.lose_unsaved(self.number);
        world.oracle.server_started(self.number);
        world.trace.count_if(world.disk.snapshot_at().revision > 1, Seen::StartFromSnapshot);
        world.show_position(self.number);
        Ok((world.disk.load(), world.disk.position()))
    }

    fn append(&mut self, at: Position, commit: &Commit) -> Result<Appended, StoreError> {
        self.travel()?;
        let last_site = if commit.is_empty() {
            Site::ReadHead
        } else {
            self.sleep(SYNC_TIME);
            let injection = self.take_injection(Site::BeforeAppend);
            if self.is_shared() && matches!(injection, Some(Injection::Crash | Injection::Error)) {
                self.world().send_late_append(at, commit);
            }
            self.inject(Site::BeforeAppend, injection)?;
            self.check_room()?;
            Site::AfterAppend
        };
        let appended = self.compare_and_append(at, commit)?;
        self.pass(last_site)?;
        self.travel().map(|()| appended)
    }

    fn reader(&self) -> &dyn Reader {
        self
    }

    /// As on etcd, a replica's own rows make no snapshot.
    fn snapshot_need(&self) -> SnapshotNeed {
        if self.is_shared() {
            SnapshotNeed::Never
        } else if self.server().unsaved.snapshot.is_some() {
            SnapshotNeed::Busy
        } else {
            SnapshotNeed::WhenDue
        }
    }

    fn snapshot(&mut self, snapshot: Snapshot) {
        assert!(self.server().room == Room::Plenty, "a snapshot took the room of stops");
        self.pass(Site::Snapshot).unwrap();
        assert!(
            self.server().unsaved.snapshot.replace(snapshot).is_none(),
            "a snapshot was dropped"
        );
        self.world().plan_saving(self.number);
    }

    fn save_receipts(&mut self, receipts: BTreeMap<u64, ReceiptRecord>) {
        self.pass(Site::Receipts).unwrap();
        self.server().unsaved.receipts.extend(receipts);
        self.world().plan_saving(self.number);
    }

    fn room(&mut self) -> Room {
        let world = &mut *self.world();
        // A shortage gets worse towards its end.
        let room = match world.deployment.short_of_room_until.saturating_sub(world.now) {
            left if left == 0 || world.is_shared() => Room::Plenty,
            left if left > world.deployment.lease() => Room::StopsAndDeadlines,
            _ => Room::Stops,
        };
        world.servers[self.number].room = room;
        room
    }

    fn is_shared(&self) -> bool {
        self.world().is_shared()
    }

    fn post(&mut self, notice: Vec<u8>) {
        let mut world = self.world();
        if world.now >= world.servers[self.number].cut_off_until {
            world.tell_others(Some(self.number), || PeerEvent::Notice(notice.clone()));
        }
    }
}

/// Nothing is erased or pruned here, and nothing searches the trail.
impl Reader for Machine<'_> {
    fn start(&self) -> Result<Head, StoreError> {
        Ok(Head::default())
    }

    fn read(&self, after: u64) -> Result<Vec<Sealed>, StoreError> {
        self.look_up(after + 1, |(_, sealed)| sealed.clone()).map(Vec::from_iter)
    }

    fn find(&self, _keys: &[TrailKey], after: u64) -> Result<Found, StoreError> {
        self.read(after).map(|entries| Found { through: after + entries.len() as u64, entries })
    }

    fn find_before(&self, _keys: &[TrailKey], before: u64) -> Result<Found, StoreError> {
        let entries = self.read(before.saturating_sub(2))?;
        Ok(Found { through: before.saturating_sub(1), entries })
    }

    fn entry(&self, revision: u64) -> Result<Option<Entry>, StoreError> {
        self.look_up(revision, |(entry, _)| entry.clone())
    }

    fn hash_at(&self, revision: u64) -> Result<Option<Digest>, StoreError> {
        self.look_up(revision, |(_, sealed)| sealed.hash)
    }

    fn receipt(&self, revision: u64) -> Result<Option<ReceiptRecord>, StoreError> {
        self.pass(Site::Lookup)?;
        let unsaved = self.server().unsaved.receipts.get(&revision).cloned();
        Ok(unsaved.or_else(|| self.world().disk.receipts.get(&revision).cloned()))
    }

    fn evicted(&self, keys: &[EvictedKey]) -> Result<Vec<EvictedGrant>, StoreError> {
        self.pass(Site::Lookup)?;
        Ok(keys.iter().filter_map(|key| self.world().disk.evicted(*key).cloned()).collect())
    }

    fn evicted_under(
        &self,
        _path: &[GrantId],
        _most: usize,
    ) -> Result<Vec<EvictedGrant>, StoreError> {
        unreachable!("only an erasure asks")
    }
}

impl fmt::Debug for Machine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Machine").field("number", &self.number).finish_non_exhaustive()
    }
}
