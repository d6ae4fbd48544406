//! Runs many seeds, and says how to replay one that fails.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::{env, thread};

use super::Simulation;
use super::faults::LEASES;
use super::trace::{Seen, Trace};

const SEEDS: u64 = 2500;
const SERVERS: [usize; 5] = [1, 1, 1, 2, 3];
/// How long the faults go on, in leases.
const FAULTY_LEASES: Range<u64> = 4..16;
/// How much of a failed run's trace is shown unasked.
const TAIL: usize = 40;
const ENOUGH_FAILURES: usize = 5;

#[derive(Default)]
struct Summary {
    /// In how many seeds, and how many times.
    reached: BTreeMap<Seen, (u64, u64)>,
    failed: BTreeSet<u64>,
}

/// `HALTGATE_SEEDS=N` runs more, and `HALTGATE_SEED=N` prints the trace of that one.
#[test]
fn every_promise_holds_under_random_faults() {
    if let Some(seed) = variable("HALTGATE_SEED") {
        let (has_passed, trace) = run(seed, Trace::with_text());
        println!("{}", trace.lines.unwrap().join("\n"));
        return assert!(has_passed, "seed {seed} failed, for the reason printed above its trace");
    }
    let seeds = variable("HALTGATE_SEEDS").unwrap_or(SEEDS);
    let Summary { reached, failed } = run_all(seeds);
    if let Some(&seed) = failed.first() {
        let lines = run(seed, Trace::with_text()).1.lines.unwrap();
        panic!(
            "seeds {failed:?} failed. The trace of {seed} ends:\n{}\n\nFor all of it, run\n  \
             HALTGATE_SEED={seed} cargo test -p simulation random_faults -- --nocapture",
            lines[lines.len().saturating_sub(TAIL)..].join("\n")
        );
    }

    println!("{seeds} seeds passed.\n{:>8} {:>10}", "seeds", "times");
    reached.iter().for_each(|(seen, (seeds, times))| println!("{seeds:8} {times:10}  {seen:?}"));
    let missed = Vec::from_iter(Seen::all().filter(|seen| !reached.contains_key(seen)));
    assert!(missed.is_empty(), "no seed reached {missed:?}");
}

#[test]
fn a_seed_gives_the_same_trace_twice() {
    let traces = |seeds: Range<u64>| Vec::from_iter(seeds.map(|it| run(it, Trace::with_text()).1));
    // On another thread, where hash maps are keyed differently.
    let (first, second) = (traces(0..20), thread::spawn(move || traces(0..20)).join().unwrap());
    for (first, second) in first.iter().zip(&second) {
        let lines = first.lines.iter().flatten().zip(second.lines.iter().flatten());
        lines.for_each(|(first, second)| assert_eq!(first, second));
        assert!(first == second);
    }
    assert!(first[0].lines != first[1].lines);
}

/// Returns whether it passed.
fn run(seed: u64, trace: Trace) -> (bool, Trace) {
    let lease = LEASES[usize::try_from(seed % LEASES.len() as u64).unwrap()];
    let servers = SERVERS[usize::try_from(seed % SERVERS.len() as u64).unwrap()];
    let mut sim = Simulation::new(seed, lease, servers, trace);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        sim.world().start_faults();
        let leases = sim.world().rng.u64(FAULTY_LEASES);
        sim.run_for(leases * lease);
        sim.heal();
    }));
    (outcome.is_ok(), std::mem::take(&mut sim.world().trace))
}

/// Runs them on every core, until a few have failed.
fn run_all(seeds: u64) -> Summary {
    let (queue, summary) = (Mutex::new(0..seeds), Mutex::<Summary>::default());
    let next = || queue.lock().unwrap().next();
    let work = || {
        while let Some(seed) = next() {
            let (has_passed, trace) = run(seed, Trace::default());
            let Summary { reached, failed } = &mut *summary.lock().unwrap();
            for (seen, times) in trace.counts {
                let sum = reached.entry(seen).or_default();
                *sum = (sum.0 + 1, sum.1 + times);
            }
            if !has_passed {
                eprintln!("That was seed {seed}.");
                failed.insert(seed);
            }
            if failed.len() >= ENOUGH_FAILURES {
                return;
            }
        }
    };
    let cores = thread::available_parallelism().unwrap().get();
    thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(work)));
    summary.into_inner().unwrap()
}

fn variable(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}
