//! `haltgate bench fleet` as a library: what a busy fleet costs its control plane, and whether
//! the fleet stays up.

mod calls;
mod lanes;
mod report;
mod resources;

use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use client::Client;
use model::api::{AuditQuery, NewGrant};
use model::time::millis;
use tempfile::TempDir;

use self::calls::Callers;
pub use self::lanes::{Load, Rate, Until};
pub use self::report::{Achieved, Calls, Report};
use self::resources::Reading;
pub use self::resources::Resources;
use super::gates::StreamLoad;
use super::{Access, Gates, Layout, OwnPlane};
use crate::chaos::Cluster;
use crate::{sqlite, tree};

pub const ETCD_MEMBERS: usize = 3;
/// Within the limits on a tree and on an import.
const LEAVES_PER_TREE: usize = 200_000;
/// No run comes near it, so a token waits only for a loan.
const BUDGET: u64 = 1_000_000_000_000;
const SECONDS_PER_DAY: i64 = 24 * 60 * 60;

#[derive(Clone, Debug)]
pub struct Options {
    /// The `haltgate` to run, as the control plane and as the gates.
    pub program: PathBuf,
    /// The `etcd` to run, if the store is to be there.
    pub etcd: Option<PathBuf>,
    pub lease: Option<Duration>,
    pub layout: Layout,
    /// On each gate.
    pub streams: usize,
    pub stream: StreamLoad,
    /// Whether each stream's grant has a budget.
    pub budgets: bool,
    pub idle_grants: usize,
}

/// A control plane of our own, with gates whose streams are running. Dropping it ends them all.
#[derive(Debug)]
pub struct Fleet {
    // The gates go first, while the control plane can still hear them close.
    pub gates: Gates,
    pub plane: OwnPlane,
    etcd: Option<(Cluster, TempDir)>,
    pub access: Access,
    pub client: Client,
    pub lease: Duration,
    callers: Callers,
}

/// The totals at the start of a measurement.
#[derive(Debug)]
pub struct Baseline {
    at: Instant,
    lapses: u64,
    audit_entries: u64,
    store_bytes: u64,
    control_plane: Reading,
    gates: Reading,
    etcd: Reading,
}

impl Fleet {
    pub fn start(options: &Options) -> io::Result<Self> {
        let Options { program, layout, streams, .. } = options;
        let etcd = options.etcd.as_deref().map(start_etcd).transpose()?;
        let members = etcd.iter().map(|(it, _)| format!("--etcd={}", it.urls().join(",")));
        let lease = options.lease.map(|lease| format!("--lease={}ms", millis(lease)));
        let plane = OwnPlane::start(program, members.chain(lease).collect())?;
        let access = plane.access()?;
        let client = access.client()?;
        let lease = Duration::from_millis(client.fleet().map_err(io::Error::other)?.lease_ms);

        let callers = Callers::prepare(&client, plane.address(), &access.operator.token)?;
        let keys =
            import(&client, "busy", layout.gates * streams, options.budgets.then_some(BUDGET))?;
        import(&client, "idle", options.idle_grants, None)?;
        let gates = Gates::start(program, &access.gate, *layout)?;
        gates.start_streams(*layout, &keys, options.stream)?;
        Ok(Self { gates, plane, etcd, access, client, lease, callers })
    }

    /// Makes the calls of `load`, and reports on that time. `progress` hears every so often how
    /// long it has run and how many sub-agents are done, and can end it there.
    pub fn run(
        &mut self,
        load: &Load,
        until: Until,
        progress: impl FnMut(Duration, u64) -> ControlFlow<()>,
    ) -> io::Result<Report> {
        let baseline = self.begin()?;
        let calls = lanes::run(&self.callers, load, until, progress)?;
        Ok(Report { calls, ..self.end(&baseline)? })
    }

    /// Starts a measurement. Only one can be under way.
    pub fn begin(&mut self) -> io::Result<Baseline> {
        let baseline = self.totals()?;
        self.gates.take_served()?;
        Ok(baseline)
    }

    /// What has happened since [`begin`](Self::begin).
    pub fn end(&mut self, before: &Baseline) -> io::Result<Report> {
        let served = self.gates.take_served()?;
        let now = self.totals()?;
        let time = now.at - before.at;
        let store_growth_bytes = now.store_bytes.cast_signed() - before.store_bytes.cast_signed();
        let duration_ms = millis(time).max(1);
        Ok(Report {
            duration_ms,
            lease_ms: millis(self.lease),
            lapses: now.lapses - before.lapses,
            earlier_lapses: before.lapses,
            served,
            calls: Calls::default(),
            control_plane: now.control_plane.since(before.control_plane, time),
            gate_processes: now.gates.since(before.gates, time),
            etcd: self.etcd.is_some().then(|| now.etcd.since(before.etcd, time)),
            audit_entries: now.audit_entries.saturating_sub(before.audit_entries),
            store_bytes: now.store_bytes,
            store_growth_bytes,
            store_growth_bytes_per_day: store_growth_bytes.saturating_mul(SECONDS_PER_DAY * 1000)
                / duration_ms.cast_signed(),
        })
    }

    fn totals(&mut self) -> io::Result<Baseline> {
        let after = self.client.fleet().map_err(io::Error::other)?.revision;
        let page = self.client.audit(&AuditQuery { after, ..AuditQuery::default() });
        let store_bytes = match &mut self.etcd {
            Some((cluster, _)) => cluster.bytes_in_use()?,
            None => sqlite::stored_bytes(&self.plane.data())?,
        };
        Ok(Baseline {
            audit_entries: page.map_err(io::Error::other)?.head,
            store_bytes,
            lapses: self.gates.health()?.lapses,
            at: Instant::now(),
            control_plane: Reading::of(self.plane.process_id())?,
            gates: Reading::of(self.gates.process_ids())?,
            etcd: Reading::of(self.etcd.iter().flat_map(|(it, _)| it.process_ids()))?,
        })
    }
}

fn start_etcd(program: &Path) -> io::Result<(Cluster, TempDir)> {
    let folder = tempfile::Builder::new().prefix("haltgate-bench-etcd-").tempdir()?;
    Ok((Cluster::start(program, folder.path(), ETCD_MEMBERS)?, folder))
}

/// In as many trees as it takes. Returns their keys.
fn import(
    client: &Client,
    name: &str,
    count: usize,
    budget: Option<u64>,
) -> io::Result<Vec<String>> {
    let (mut keys, leaf) = (Vec::new(), NewGrant { budget, ..NewGrant::default() });
    for (number, first) in (0..count).step_by(LEAVES_PER_TREE).enumerate() {
        let leaves = LEAVES_PER_TREE.min(count - first);
        keys.extend(tree::import(client, &format!("{name}-{number}"), leaves, &leaf)?);
    }
    Ok(keys)
}
