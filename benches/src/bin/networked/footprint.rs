//! What a gate costs its host: CPU while nothing happens, and time and memory for a first sync.
//! The readings are Linux's, of the gate's whole process.

use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use haltgate_benches::Figure::{Bytes, Percent};
use haltgate_benches::Target::{AtMost, AtMostTimes};
use haltgate_benches::{Report, Row};
use lab::bench::{Gates, OwnPlane};

use crate::bulk::import_tree;
use crate::{ALONE, Haltgate, Options};

/// The median of this many gates, one after another, is reported.
const SYNCS: usize = 3;

pub fn idle(options: &Options, report: &mut Report) -> io::Result<()> {
    let haltgate = Haltgate::start(ALONE)?;
    let gates = &haltgate.rig.gates;
    let used = share_of_a_core(gates.process_ids(), Duration::from_secs(options.size(10, 2)))?;
    if gates.health()?.live == 0 {
        return Err(io::Error::other("the idle gate had no lease"));
    }
    report.add(Row::new("idle gate, share of a core", Percent(used)).target(AtMost(Percent(0.5))));
    Ok(())
}

pub fn first_sync(options: &Options, report: &mut Report) -> io::Result<()> {
    let few = options.size(100_000, 3000);
    let many = 10 * few;
    let plane = OwnPlane::start(&env::current_exe()?, Vec::new())?;
    let client = plane.access()?.client()?;

    let empty = FirstSync::of(&plane)?;
    import_tree(&client, 0, few)?;
    let small = FirstSync::of(&plane)?;
    (1..10).try_for_each(|number| import_tree(&client, number, few).map(drop))?;
    let large = FirstSync::of(&plane)?;

    let (what, fewer) = (format!("first sync of {many} grants"), format!("{few} grants"));
    let time = Row::new(&what, large.time);
    report.add(time.clone().target(AtMost(Duration::from_secs(5).into())));
    report.add(time.beside(&fewer, small.time).target(AtMostTimes(12.0)));
    let [small_bytes, bytes] = [&small, &large].map(|it| it.resident - empty.resident);
    let memory =
        Row::new(format!("resident memory that {many} grants add to a gate"), Bytes(bytes));
    report.add(memory.beside(&fewer, Bytes(small_bytes)).target(AtMostTimes(12.0)));
    let each = |bytes| Bytes(bytes / f64::from(many));
    report.add(Row::new("the same, for each grant", each(bytes)).target(AtMost(Bytes(200.0))));
    report.add(Row::new("the same, at its peak during the sync", each(large.peak - empty.peak)));
    Ok(())
}

/// In percent, of these processes together, over the next `period`.
pub fn share_of_a_core(ids: impl IntoIterator<Item = u32>, period: Duration) -> io::Result<f64> {
    let ids = Vec::from_iter(ids);
    let used = || ids.iter().map(|&id| cpu_time(id)).sum::<io::Result<Duration>>();
    let (before, start) = (used()?, Instant::now());
    thread::sleep(period);
    Ok(100.0 * used()?.saturating_sub(before).div_duration_f64(start.elapsed()))
}

struct FirstSync {
    time: Duration,
    resident: f64,
    peak: f64,
}

impl FirstSync {
    fn of(plane: &OwnPlane) -> io::Result<Self> {
        let sync = |_| {
            let gates = Gates::start(&env::current_exe()?, &plane.access()?.gate, ALONE)?;
            let total =
                |field| gates.process_ids().map(|id| bytes(id, field)).sum::<io::Result<_>>();
            Ok(Self {
                time: gates.slowest_sync(),
                resident: total("VmRSS:")?,
                peak: total("VmHWM:")?,
            })
        };
        let mut syncs = (0..SYNCS).map(sync).collect::<io::Result<Vec<_>>>()?;
        syncs.sort_by_key(|sync| sync.time);
        Ok(syncs.swap_remove(SYNCS / 2))
    }
}

fn bytes(id: u32, field: &str) -> io::Result<f64> {
    let status = fs::read_to_string(format!("/proc/{id}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    Ok(1024.0 * first_number::<f64>(line.unwrap_or_default())?)
}

/// From the scheduler's own count, since clock ticks are too coarse for an idle process.
fn cpu_time(id: u32) -> io::Result<Duration> {
    let of_thread = |thread: io::Result<fs::DirEntry>| {
        first_number(&fs::read_to_string(thread?.path().join("schedstat"))?)
            .map(Duration::from_nanos)
    };
    fs::read_dir(format!("/proc/{id}/task"))?.map(of_thread).sum()
}

fn first_number<T: std::str::FromStr>(text: &str) -> io::Result<T> {
    let number = text.split_whitespace().next().and_then(|word| word.parse().ok());
    number.ok_or_else(|| io::Error::other("/proc lacks a figure that Linux gives"))
}
