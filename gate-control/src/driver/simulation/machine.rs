//! The driver's host and store. Each call is a place where it can crash, stall or be refused.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

use super::trace::Seen;
use super::world::{Micros, World};
use crate::driver::{Host, Input, Job, Traffic};
use crate::ledger::{Digest, Entry, Ledger, Row, RowKey};
use crate::plane::{Now, Record, SessionId};
use crate::store::{Appended, Head, Sealed, Storage, StoreError};

const STEP_TIME: Micros = 10;
const SYNC_TIME: Micros = 200;

#[derive(Clone)]
pub(super) struct Machine(pub(super) Rc<RefCell<World>>);

/// What a killed driver unwinds with.
pub(super) struct Crash;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Site {
    Idle,
    /// Between reading the clock and using the reading.
    Clock,
    Load,
    Lookup,
    ReadHead,
    BeforeAppend,
    AfterAppend,
    BeforeReceipts,
    AfterReceipts,
    BeforeSnapshot,
    AfterSnapshot,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Mishap {
    Crash,
    Stall(Micros),
    Error,
}

/// A mishap that lies in wait at a site, and lets `spared` calls pass first.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trap {
    pub(super) site: Site,
    pub(super) spared: u32,
    pub(super) mishap: Mishap,
}

impl Site {
    pub(super) const ALL: [Self; 11] = [
        Self::Idle,
        Self::Clock,
        Self::Load,
        Self::Lookup,
        Self::ReadHead,
        Self::BeforeAppend,
        Self::AfterAppend,
        Self::BeforeReceipts,
        Self::AfterReceipts,
        Self::BeforeSnapshot,
        Self::AfterSnapshot,
    ];

    pub(super) fn is_in_store(self) -> bool {
        !matches!(self, Self::Idle | Self::Clock)
    }
}

impl World {
    fn pass(&mut self, site: Site) -> Result<(), StoreError> {
        let traps = &mut self.server.traps;
        let Some(index) = traps.iter().position(|trap| trap.site == site) else { return Ok(()) };
        if traps[index].spared > 0 {
            traps[index].spared -= 1;
            return Ok(());
        }
        let mishap = traps.remove(index).mishap;
        trace!(self, "server: {mishap:?} at {site:?}");
        match mishap {
            Mishap::Crash => {
                self.trace.count(Seen::CrashAt(site));
                self.end_process();
                resume_unwind(Box::new(Crash))
            }
            Mishap::Stall(time) => {
                self.trace.count(Seen::StallAt(site));
                self.run_for(time);
                Ok(())
            }
            Mishap::Error => {
                self.trace.count(Seen::ErrorAt(site));
                Err(io::Error::other("the disk failed").into())
            }
        }
    }

    fn write(&mut self, sites: [Site; 2], write: impl FnOnce(&mut Self)) -> Result<(), StoreError> {
        self.run_for(SYNC_TIME);
        self.pass(sites[0])?;
        if self.now < self.server.full_until {
            trace!(self, "server: the disk is full");
            self.trace.count(Seen::DiskWasFull);
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        write(self);
        self.pass(sites[1])
    }
}

impl Machine {
    fn look_up<T>(&self, find: impl FnOnce(&World) -> T) -> Result<T, StoreError> {
        let mut world = self.0.borrow_mut();
        world.pass(Site::Lookup).map(|()| find(&world))
    }
}

impl Host for Machine {
    fn now(&self) -> Now {
        let mut world = self.0.borrow_mut();
        let now = world.server.clocks(world.now);
        world.pass(Site::Clock).unwrap();
        now
    }

    fn next(&mut self, patience: Duration) -> Option<Input> {
        let mut world = self.0.borrow_mut();
        let patience = Micros::try_from(patience.as_nanos().div_ceil(1000)).unwrap();
        let end = (world.now + patience).min(world.server.horizon).max(world.now + STEP_TIME);
        world.run_until(end, |world| patience > 0 && world.server.has_input());
        world.pass(Site::Idle).unwrap();
        drop(world);
        if patience == 0 {
            return None;
        }
        let traffic = self.try_traffic().map(|(id, traffic)| Input::Traffic(id, traffic));
        traffic.or_else(|| self.try_job().map(Input::Job))
    }

    fn queued_traffic(&self) -> usize {
        self.0.borrow().server.traffic.len()
    }

    fn try_traffic(&mut self) -> Option<(SessionId, Traffic)> {
        self.0.borrow_mut().server.traffic.pop_front()
    }

    fn try_job(&mut self) -> Option<Job> {
        self.0.borrow_mut().server.jobs.pop_front()
    }

    fn publish_head(&mut self, revision: u64) {
        assert_eq!(revision, self.0.borrow().disk.head().0, "the published head is not the log's");
    }

    fn publish_secrets(&mut self, ledger: &Ledger) {
        self.0.borrow().server.directory.follow(ledger);
    }
}

impl Storage for Machine {
    fn load(&self) -> Result<(Ledger, Head, u64), StoreError> {
        let world = &mut *self.0.borrow_mut();
        world.pass(Site::Load)?;
        world.trace.count_if(world.disk.snapshot_at() > 1, Seen::StartFromSnapshot);
        Ok((world.disk.load(), world.disk.head(), world.disk.snapshot_at()))
    }

    fn append(&mut self, head: Head, entries: &[Entry]) -> Result<Appended, StoreError> {
        let mut world = self.0.borrow_mut();
        assert_eq!(head, world.disk.head(), "the driver has lost track of the head");
        match entries {
            [] => world.pass(Site::ReadHead),
            _ => world.write([Site::BeforeAppend, Site::AfterAppend], |world| {
                let writes = entries.iter().filter(|entry| entry.header.write.is_some());
                world.trace.count_if(writes.count() > 1, Seen::WritesSharedACommit);
                entries.iter().for_each(|entry| world.commit(entry));
            }),
        }?;
        Ok(Appended::At(world.disk.head()))
    }

    fn entry(&self, revision: u64) -> Result<Option<Entry>, StoreError> {
        self.look_up(|world| world.disk.get(revision).map(|(entry, _)| entry.clone()))
    }

    fn hash_at(&self, revision: u64) -> Result<Option<Digest>, StoreError> {
        self.look_up(|world| world.disk.get(revision).map(|(_, sealed)| sealed.hash))
    }

    fn read(&self, after: u64) -> Result<Vec<Sealed>, StoreError> {
        self.look_up(|world| {
            (after + 1..).map_while(|next| Some(world.disk.get(next)?.1.clone())).collect()
        })
    }

    fn snapshot(&mut self, rows: Vec<(RowKey, Option<Row>)>) -> Result<(), StoreError> {
        self.0.borrow_mut().write([Site::BeforeSnapshot, Site::AfterSnapshot], |world| {
            world.disk.snapshot(rows);
            trace!(world, "server: snapshot at {}", world.disk.snapshot_at());
        })
    }

    fn receipt(&self, revision: u64) -> Result<Option<Record>, StoreError> {
        self.look_up(|world| world.disk.receipts.get(&revision).cloned())
    }

    fn save_receipts(&mut self, receipts: &BTreeMap<u64, Record>) -> Result<(), StoreError> {
        self.0.borrow_mut().write([Site::BeforeReceipts, Site::AfterReceipts], |world| {
            world.disk.receipts.extend(receipts.clone());
        })
    }

    /// Nothing is erased here.
    fn scrub(&mut self) -> Result<(), StoreError> {
        Ok(())
    }
}

impl fmt::Debug for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Machine").finish_non_exhaustive()
    }
}
