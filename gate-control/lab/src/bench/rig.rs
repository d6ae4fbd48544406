//! Gates, and the connections that stop their grants: one round at a time.

use std::path::Path;
use std::time::Duration;
use std::{fmt, io, thread};

use model::api::{Action, Outcome};

use super::caller::Caller;
use super::{Access, Gates, LANES, Layout, Sample, Schedule, Target};

/// Two heartbeats at the default lease.
const UNTIL_REPORTED: Duration = Duration::from_millis(200);

pub struct Rig {
    pub gates: Gates,
    lanes: [Lane; LANES],
}

struct Lane {
    caller: Caller,
    fenced: u64,
}

impl Rig {
    /// `program` is a `haltgate`. Returns once every gate has a lease.
    pub fn start(program: &Path, access: &Access, layout: Layout) -> io::Result<Self> {
        let gates = Gates::start(program, &access.gate, layout)?;
        let lane = || Caller::new(access).map(|caller| Lane { caller, fenced: 0 });
        Ok(Self { gates, lanes: [lane()?, lane()?, lane()?, lane()?] })
    }

    /// Admits a request for each target on every gate, and revokes one target in each `period`.
    pub fn revoke(&mut self, targets: &[Target], period: Duration) -> io::Result<Vec<Sample>> {
        self.stop(Action::Revoke, targets, period)
    }

    /// [`revoke`](Self::revoke), with any action that makes checks refuse.
    pub fn stop(
        &mut self,
        action: Action,
        targets: &[Target],
        period: Duration,
    ) -> io::Result<Vec<Sample>> {
        self.gates.watch(keys(targets))?;
        self.send(action, targets, period)
    }

    /// [`revoke`](Self::revoke), where each target runs on one gate of each process, and no other.
    pub fn revoke_running(
        &mut self,
        targets: &[Target],
        period: Duration,
    ) -> io::Result<Vec<Sample>> {
        self.gates.watch_running(keys(targets))?;
        thread::sleep(UNTIL_REPORTED);
        self.send(Action::Revoke, targets, period)
    }

    fn send(
        &mut self,
        action: Action,
        targets: &[Target],
        period: Duration,
    ) -> io::Result<Vec<Sample>> {
        self.lanes.iter_mut().try_for_each(|lane| lane.caller.warm_up())?;
        let schedule = Schedule { calls: targets.len(), period };
        let timings = schedule.run(&mut self.lanes, |lane, slot| {
            let (timing, receipt) = lane.caller.stop(&targets[slot.number].name, action, slot)?;
            if !receipt.complete {
                return Err(io::Error::other(format!("receipt {} is incomplete", receipt.id)));
            }
            lane.fenced += u64::from(receipt.gates.iter().any(|it| it.outcome == Outcome::Fenced));
            Ok(timing)
        })?;
        Sample::pair(&timings, &self.gates.refusals()?)
    }

    /// How many receipts so far had to wait a gate's lease out.
    pub fn fenced(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.fenced).sum()
    }
}

fn keys(targets: &[Target]) -> Vec<String> {
    targets.iter().map(|target| target.key.clone()).collect()
}

impl fmt::Debug for Rig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rig").field("gates", &self.gates).finish_non_exhaustive()
    }
}
