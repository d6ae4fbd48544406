//! The faults, each as a short script. Doc comments on the names are `--help`'s text.

use std::fs::{self, File};
use std::time::Duration;
use std::{fmt, io};

use clap::ValueEnum;
use gate_core::protocol::Instant;
use model::api::{Action, ActionRequest, Code};
use serde::Serialize;

use super::proxy::Direction;
use super::rig::{BYSTANDER_NAME, Rig};
use super::{TIMEOUT, replicated, stalls, wait_for};
use crate::sqlite;

/// The least that `haltgate serve` takes.
const SHORTEST_LEASE: Duration = Duration::from_millis(50);
/// How long a control plane may go on serving after its store has been replaced.
const TIME_TO_NOTICE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Scenario {
    /// The control plane is killed, and stays down
    Kill,
    /// The control plane is frozen, with a revoke waiting
    Freeze,
    /// The control plane is killed during a revoke, and started again with a shorter lease
    Restart,
    /// The link swallows everything, and closes nothing
    BlackHole,
    /// The link loses one direction, and then the other
    OneWayPartition,
    /// Answers take half a lease, and are still arriving after the link is cut
    DelayedHeartbeats,
    /// The link fails and returns during each of four revokes, then stays down
    FlappingLink,
    /// The gates are frozen through a revoke, and wake with no link
    FrozenGate,
    /// 48 gates lose their connections together, again and again
    ReconnectStorm,
    /// The gates are cut off, and clones with their identities confirm a revoke
    ClonedGate,
    /// A backup from before a revoke is moved over the store of the running control plane
    RolledBackStore,
    /// No append can finish for four leases, and a revoke is sent meanwhile
    SlowDisk,
    /// Each write over a large tree of grants, with a revoke sent meanwhile
    LargeWrite,
    /// On etcd: each replica in turn is killed during a revoke
    KillReplica,
    /// On etcd: each replica in turn is frozen during a revoke
    FreezeReplica,
    /// On etcd: a follower is killed during a revoke, and then the leader
    KillMember,
    /// On etcd: every replica and every member is restarted in turn
    RollingRestart,
    /// On etcd: a replica loses etcd, first with a way out for its gates, and then with none
    CutOffReplica,
    /// On etcd: two of the three members are killed
    LostQuorum,
}

impl Scenario {
    pub fn needs_etcd(self) -> bool {
        matches!(
            self,
            Self::KillReplica
                | Self::FreezeReplica
                | Self::KillMember
                | Self::RollingRestart
                | Self::CutOffReplica
                | Self::LostQuorum
        )
    }

    pub(super) fn gates_in_each_engine(self) -> u32 {
        if self == Self::ReconnectStorm { 16 } else { 1 }
    }

    pub(super) fn play(self, rig: &mut Rig) -> io::Result<()> {
        rig.warm_up();
        match self {
            Self::Kill => kill(rig),
            Self::Freeze => freeze(rig),
            Self::Restart => restart(rig),
            Self::BlackHole => black_hole(rig),
            Self::OneWayPartition => one_way_partition(rig),
            Self::DelayedHeartbeats => delayed_heartbeats(rig),
            Self::FlappingLink => flapping_link(rig),
            Self::FrozenGate => frozen_gate(rig),
            Self::ReconnectStorm => reconnect_storm(rig),
            Self::ClonedGate => cloned_gate(rig),
            Self::RolledBackStore => rolled_back_store(rig),
            Self::SlowDisk => rig.unbroken(stalls::slow_disk),
            Self::LargeWrite => rig.unbroken(stalls::large_write),
            Self::KillReplica => rig.unbroken(replicated::kill_replica),
            Self::FreezeReplica => rig.unbroken(replicated::freeze_replica),
            Self::KillMember => rig.unbroken(replicated::kill_member),
            Self::RollingRestart => rig.unbroken(replicated::rolling_restart),
            Self::CutOffReplica => replicated::cut_off_replica(rig),
            Self::LostQuorum => replicated::lost_quorum(rig),
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

fn kill(rig: &mut Rig) -> io::Result<()> {
    rig.replica(0).kill()?;
    rig.hold_to_lease(Instant::now());
    rig.recover(|rig| rig.replica(0).launch())?;
    rig.stop()
}

fn freeze(rig: &mut Rig) -> io::Result<()> {
    rig.replica(0).process()?.freeze()?;
    rig.stop_during(|rig| {
        rig.hold_to_lease(Instant::now());
        rig.recover(|rig| rig.replica(0).process()?.thaw())
    })
}

/// The new control plane has never heard from the gates, and must still wait out their leases.
/// Its own lease is shorter, or else waiting for that would hide a failure to.
fn restart(rig: &mut Rig) -> io::Result<()> {
    rig.link().swallow();
    rig.outage(|rig| {
        rig.stop_during(|rig| {
            rig.pause(0.05);
            rig.replica(0).kill()?;
            rig.replica(0).launch_with_lease(SHORTEST_LEASE)
        })
    })?;
    // A busy machine could not recover on the short lease. No gate has heard of it yet.
    rig.replica(0).kill()?;
    rig.replica(0).launch()?;
    rig.heal()
}

fn black_hole(rig: &mut Rig) -> io::Result<()> {
    rig.link().swallow();
    rig.outage(Rig::stop)?;
    rig.heal()
}

fn one_way_partition(rig: &mut Rig) -> io::Result<()> {
    for direction in [Direction::Up, Direction::Down] {
        rig.link().lose(direction);
        rig.outage(Rig::stop)?;
        rig.heal()?;
    }
    Ok(())
}

/// A gate that counted its lease from an answer's arrival would run half a lease too long.
fn delayed_heartbeats(rig: &mut Rig) -> io::Result<()> {
    rig.link().delay(Direction::Down, rig.lease / 2);
    rig.pause(1.5);
    black_hole(rig)
}

fn flapping_link(rig: &mut Rig) -> io::Result<()> {
    for (leases, resets) in [(0.1, true), (0.4, false), (0.7, true), (0.95, false)] {
        rig.link().swallow();
        rig.stop_during(|rig| {
            rig.pause(leases);
            rig.link().heal();
            if resets {
                rig.link().sever();
            }
            Ok(())
        })?;
        rig.heal()?;
    }
    black_hole(rig)
}

/// Nothing but its own clock can tell a gate that it has slept through a stop.
fn frozen_gate(rig: &mut Rig) -> io::Result<()> {
    rig.engines.iter_mut().try_for_each(|engine| engine.process.freeze())?;
    rig.link().swallow();
    rig.outage(|rig| {
        rig.stop()?;
        rig.engines.iter_mut().try_for_each(|engine| engine.process.thaw())
    })?;
    rig.heal()
}

fn reconnect_storm(rig: &mut Rig) -> io::Result<()> {
    for _ in 0..3 {
        rig.link().sever();
        rig.stop()?;
    }
    rig.heal()?;
    rig.link().retarget(None);
    rig.link().sever();
    rig.outage(Rig::stop)?;
    rig.recover(|rig| {
        rig.replica(0).open();
        Ok(())
    })
}

/// The clones confirm at once, while the gates that they stand in for still have their leases.
fn cloned_gate(rig: &mut Rig) -> io::Result<()> {
    rig.link().swallow();
    rig.outage(|rig| {
        let _clones = rig.start_clones()?;
        rig.stop()
    })?;
    rig.heal()
}

/// Gates would refuse the backup by themselves, but a new one could not tell. So the control plane
/// must notice, fall silent, and serve again only after a restore.
fn rolled_back_store(rig: &mut Rig) -> io::Result<()> {
    let (folder, data) = (rig.replica(0).folder.clone(), rig.replica(0).data());
    let (backup, copy) = (folder.join("backup"), folder.join("copy"));
    io::copy(&mut rig.client.backup().map_err(io::Error::other)?, &mut File::create(&backup)?)?;
    fs::copy(&backup, &copy)?;
    rig.stop()?;

    fs::rename(copy, data.join(sqlite::FILE))?;
    await_unavailable(rig)?;
    rig.hold_to_lease(Instant::now());
    rig.replica(0).kill()?;
    if rig.replica(0).launch().is_ok() {
        return Err(io::Error::other("its control plane started on a store that had gone back"));
    }
    rig.recover(|rig| {
        rig.replica(0).restore(&backup)?;
        rig.replica(0).launch()?;
        let tree = ActionRequest { tree: true, ..ActionRequest::default() };
        rig.client.act(BYSTANDER_NAME, Action::Release, &tree).map(drop).map_err(io::Error::other)
    })
}

/// Returns once the API refuses a read as unavailable, which it must within [`TIME_TO_NOTICE`].
fn await_unavailable(rig: &Rig) -> io::Result<()> {
    let limit = Instant::now() + TIME_TO_NOTICE;
    let has_noticed = wait_for(TIMEOUT, || {
        let is_late = Instant::now() > limit;
        match rig.client.fleet() {
            Err(error) if error.code() == Some(Code::Unavailable) => Some(true),
            _ => is_late.then_some(false),
        }
    });
    let failure =
        || io::Error::other("its control plane did not notice that its store was replaced");
    (has_noticed == Some(true)).then_some(()).ok_or_else(failure)
}
