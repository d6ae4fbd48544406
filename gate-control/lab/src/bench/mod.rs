//! `haltgate bench stop` as a library: how long a revoke takes to reach gates in other processes.
//!
//! All times are read from the lease clock, which the processes of one machine share. The parts
//! are public so that other systems can be timed by the same schedule and the same arithmetic.

mod caller;
mod connection;
pub mod fleet;
pub mod gates;
mod grants;
mod latencies;
mod plane;
mod plot;
mod rig;
mod schedule;
mod traffic;
mod watch;

use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use client::import::trace::Request;

pub use self::gates::{Gates, Health, Layout};
pub use self::grants::{Grants, Target};
pub use self::latencies::{Distribution, Latencies, Percentiles, Sample, Span};
pub use self::plane::{Access, OwnPlane};
pub use self::plot::plot;
pub use self::rig::Rig;
pub use self::schedule::{LANES, Schedule, Slot, Timing};
pub use self::traffic::Replayed;

/// The most requests that a gate has open for one round: about one batch of an engine's.
pub const ROUND: usize = 200;
/// How long any one step may take.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Options {
    /// The `haltgate` to run as the gates.
    pub program: PathBuf,
    pub layout: Layout,
    pub stops: usize,
    /// Stops a second.
    pub rate: u32,
    /// Requests for the gates to serve meanwhile.
    pub trace: Option<Vec<Request>>,
}

/// What a run measured.
#[derive(Debug)]
pub struct Findings {
    pub latencies: Latencies,
    /// Receipts that had to wait a gate's lease out.
    pub fenced: u64,
    pub health: Health,
}

/// Revokes children of `grants` in rounds of a second at most. `progress` hears how many stops
/// are done after each, and can end the run there.
pub fn run(
    options: &Options,
    access: &Access,
    grants: &mut Grants,
    mut progress: impl FnMut(usize) -> ControlFlow<()>,
) -> io::Result<Findings> {
    let mut rig = Rig::start(&options.program, access, options.layout)?;
    if let Some(trace) = &options.trace {
        // A public trace can span months, and the gates need only what falls within this run.
        let planned = Duration::from_secs(options.stops as u64) / options.rate;
        let played = trace.partition_point(|request| request.arrival <= 4 * planned + TIMEOUT);
        rig.gates.replay(&trace[..played], &grants.create_metered()?.key)?;
    }
    let period = Duration::from_secs(1) / options.rate;
    let round = ROUND.min(options.rate as usize);
    let (mut latencies, mut done) = (Latencies::default(), 0);
    while progress(done).is_continue() && done < options.stops {
        let targets = grants.create(round.min(options.stops - done))?;
        latencies.extend(rig.revoke(&targets, period)?);
        done += targets.len();
    }
    Ok(Findings { latencies, fenced: rig.fenced(), health: rig.gates.health()? })
}
