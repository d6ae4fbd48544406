//! The cost of the token path, each call beside the least that it could cost.
//!
//! criterion times one case after another, so a change of load falls on one side of a ratio. The
//! ratios at the end come from short rounds that alternate between a call and its floor.

#[path = "../tests/support/mod.rs"]
mod support;

use std::hint::black_box;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant as Stopwatch};

use criterion::Criterion;
use gate_core::protocol::{Instant, KeyDigest, MAX_DEPTH, MAX_TOKENS, Restrictions, wire};
use gate_core::{Permit, Reason, Verdict};
use support::{MODEL, Plane, child, grant, key, loan, metered, with};

const BATCH: usize = 256;
const GRANTS: u64 = 10_000;
/// Admissions between two collections of arrivals.
const ADMISSIONS: usize = 256;
const ROUNDS: usize = 2001;
/// Far shorter than a time slice, so that most rounds are not interrupted.
const ROUND: Duration = Duration::from_micros(100);

fn main() {
    let mut comparisons = [
        Comparison::new(check("check", 1), clock(), Target::Times(1.2)),
        Comparison::new(check("check, 16 levels", MAX_DEPTH as u64), clock(), Target::None),
        Comparison::new(batch("batch of 256", grant), bare_loop(), Target::Times(3.0)),
        Comparison::new(batch("batch, 2 levels", |id| child(id, 0)), bare_loop(), Target::None),
        Comparison::new(batch_after_a_stop(), bare_loop(), Target::None),
        Comparison::new(spend(), check("check", 1), Target::ExtraNs(10.0)),
        Comparison::new(admission(), digest_and_clock(), Target::None),
    ];
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(500))
        .nresamples(10_000)
        .configure_from_args();
    for Comparison { call, floor, .. } in &mut comparisons {
        let mut group = criterion.benchmark_group(call.name);
        group.bench_function("call", |bencher| bencher.iter_custom(&mut call.time));
        group.bench_function("floor", |bencher| bencher.iter_custom(&mut floor.time));
    }
    criterion.final_summary();

    // `cargo test --benches` runs each case once, unoptimised, where a ratio means nothing.
    if std::env::args().any(|argument| argument == "--bench") {
        println!("Medians of {ROUNDS} alternating rounds:");
        comparisons.iter_mut().for_each(Comparison::print);
    }
}

fn clock() -> Case {
    Case::of("clock read", Instant::now)
}

fn check(name: &'static str, levels: u64) -> Case {
    let line = (2..=levels).map(|id| child(id, id - 1));
    let plane = Plane::serving(line.chain([grant(1)]));
    let permit = plane.admit(levels);
    Case::allowing(name, plane, move || black_box(&permit).check().is_allowed())
}

fn spend() -> Case {
    let mut plane = Plane::serving([metered(1)]);
    let permit = plane.admit(1);
    plane.push_slice(loan(1, MAX_TOKENS));
    Case::allowing("spend", plane, move || black_box(&permit).spend(1).is_allowed())
}

fn bare_loop() -> Case {
    let words: Vec<_> = (0..BATCH).map(|_| AtomicU64::new(0)).collect();
    Case::of("clock read + 256 loads", move || {
        let now = Instant::now();
        // Acquire, like the loads of a check.
        (now, black_box(&words).iter().fold(0, |all, word| all | word.load(Acquire)))
    })
}

fn batch(name: &'static str, record: fn(u64) -> wire::Grant) -> Case {
    let plane = Plane::serving((1..=BATCH as u64).map(record).chain([grant(0)]));
    let permits: Vec<Permit> = (1..=BATCH as u64).map(|id| plane.admit(id)).collect();
    let (gate, mut verdicts) = (plane.gate.clone(), [Verdict::Deny(Reason::Internal); BATCH]);
    Case::allowing(name, plane, move || {
        gate.check_batch(black_box(&permits), black_box(&mut verdicts))
    })
}

/// The first batch after any grant has changed walks every tree again.
fn batch_after_a_stop() -> Case {
    let mut plane = Plane::serving((0..=BATCH as u64).map(grant));
    let permits: Vec<Permit> = (1..=BATCH as u64).map(|id| plane.admit(id)).collect();
    let mut verdicts = [Verdict::Deny(Reason::Internal); BATCH];
    let mut states = [Restrictions::PAUSED, Restrictions::NONE].into_iter().cycle();
    let mut once = move || {
        plane.recover();
        plane.push(states.next().map(|state| with(state, grant(0))));
        time(1, || assert!(plane.gate.check_batch(&permits, black_box(&mut verdicts))))
    };
    Case { name: "batch after stop", time: Box::new(move |calls| (0..calls).map(|_| once()).sum()) }
}

fn digest_and_clock() -> Case {
    let key = key(1);
    Case::of("SHA-256 + clock read", move || (KeyDigest::of(black_box(&key)), Instant::now()))
}

/// Admits and drops. The replica's share runs on the link's thread, so it is left out.
fn admission() -> Case {
    let mut plane = Plane::serving((1..=GRANTS).map(grant));
    let keys: Vec<_> = (1..=GRANTS).map(key).collect();
    let mut next = (0..keys.len()).cycle();
    let time = move |calls| {
        let (mut elapsed, mut left) = (Duration::ZERO, usize::try_from(calls).expect("a count"));
        while left > 0 {
            plane.recover();
            let (start, count) = (Stopwatch::now(), left.min(ADMISSIONS));
            for index in next.by_ref().take(count) {
                assert!(plane.gate.admit(&keys[index], MODEL).is_ok());
            }
            elapsed += start.elapsed();
            left -= count;
        }
        elapsed
    };
    Case { name: "admission", time: Box::new(time) }
}

struct Case {
    name: &'static str,
    /// How long that many calls take.
    time: Box<dyn FnMut(u64) -> Duration>,
}

impl Case {
    fn of<T>(name: &'static str, mut call: impl FnMut() -> T + 'static) -> Self {
        Self { name, time: Box::new(move |calls| time(calls, || _ = black_box(call()))) }
    }

    /// Keeps the lease alive, and makes sure that what is timed is the path of an `Allow`.
    fn allowing(
        name: &'static str,
        mut plane: Plane,
        mut call: impl FnMut() -> bool + 'static,
    ) -> Self {
        let time = move |calls| {
            if plane.gate.status().lease_remaining < Duration::from_secs(30) {
                plane.recover();
            }
            time(calls, || assert!(call()))
        };
        Self { name, time: Box::new(time) }
    }

    fn nanos_per_call(&mut self, calls: u32) -> f64 {
        (self.time)(calls.into()).as_secs_f64() * 1e9 / f64::from(calls)
    }
}

fn time(calls: u64, mut call: impl FnMut()) -> Duration {
    let start = Stopwatch::now();
    for _ in 0..calls {
        call();
    }
    start.elapsed()
}

enum Target {
    None,
    Times(f64),
    ExtraNs(f64),
}

struct Comparison {
    call: Case,
    floor: Case,
    target: Target,
}

impl Comparison {
    fn new(call: Case, floor: Case, target: Target) -> Self {
        Self { call, floor, target }
    }

    fn print(&mut self) {
        let Self { call, floor, target } = self;
        let mut calls = 64;
        while (0..5).any(|_| (call.time)(calls.into()) < ROUND) {
            calls *= 2;
        }
        let rounds: Vec<_> = (0..ROUNDS)
            .map(|_| (call.nanos_per_call(calls), floor.nanos_per_call(calls)))
            .collect();
        let median = |figure: fn(f64, f64) -> f64| {
            let mut all: Vec<_> = rounds.iter().map(|&(call, floor)| figure(call, floor)).collect();
            all.sort_by(f64::total_cmp);
            all[ROUNDS / 2]
        };
        let (times, extra) =
            (median(|call, floor| call / floor), median(|call, floor| call - floor));
        let outcome = |met| if met { "met" } else { "MISSED" };
        let judgement = match *target {
            Target::None => String::new(),
            Target::Times(most) => format!("  at most {most}x: {}", outcome(times <= most)),
            Target::ExtraNs(most) => format!("  at most +{most} ns: {}", outcome(extra <= most)),
        };
        println!(
            "{:<17}{:>6.1} ns  {:<23}{:>5.1} ns  {times:.2}x {extra:>+6.1} ns{judgement}",
            call.name,
            median(|call, _| call),
            floor.name,
            median(|_, floor| floor),
        );
    }
}
