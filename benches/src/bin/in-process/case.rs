//! Times two calls in short rounds that alternate, so that a change of load falls on both.

use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use haltgate_benches::Figure::Nanos;
use haltgate_benches::Row;

const ROUNDS: usize = 2001;
const COLD_ROUNDS: usize = 201;
/// Far shorter than a time slice, so that most rounds are not interrupted.
const ROUND: Duration = Duration::from_micros(100);
/// More than the caches that one core can use.
const EVICTION_BYTES: usize = 64 << 20;

/// Says how long that many calls take.
type Timer<'a> = Box<dyn FnMut(u32) -> Duration + 'a>;

pub struct Case<'a> {
    name: String,
    time: Timer<'a>,
}

impl<'a> Case<'a> {
    pub fn of<T>(name: impl Into<String>, mut call: impl FnMut() -> T + 'a) -> Self {
        Self::timed(name, move |calls| time(calls, &mut call))
    }

    /// For a call that needs untimed work around it.
    pub fn timed(name: impl Into<String>, time: impl FnMut(u32) -> Duration + 'a) -> Self {
        Self { name: name.into(), time: Box::new(time) }
    }

    /// Medians, with the median of the rounds' own ratios.
    pub fn beside(mut self, mut floor: Case<'_>) -> Row {
        let calls = [self.calls_in_a_round(), floor.calls_in_a_round()];
        let rounds = (0..ROUNDS).map(|_| [self.nanos(calls[0]), floor.nanos(calls[1])]).collect();
        row(self.name, floor.name, rounds)
    }

    /// One call at a time, each after the caches have been filled with something else. Both figures
    /// include the stopwatch.
    pub fn cold_beside(mut self, mut floor: Case<'_>) -> Row {
        let mut ballast = vec![0_u8; EVICTION_BYTES];
        let mut cold = |case: &mut Case<'_>| {
            black_box(&mut ballast).iter_mut().step_by(64).for_each(|byte| *byte ^= 1);
            case.nanos(1)
        };
        let rounds = (0..COLD_ROUNDS).map(|_| [cold(&mut self), cold(&mut floor)]).collect();
        row(self.name + ", cold caches", floor.name, rounds)
    }

    fn calls_in_a_round(&mut self) -> u32 {
        let mut calls = 16;
        while (0..5).any(|_| (self.time)(calls) < ROUND) {
            calls *= 2;
        }
        calls
    }

    fn nanos(&mut self, calls: u32) -> f64 {
        (self.time)(calls).as_secs_f64() * 1e9 / f64::from(calls)
    }
}

pub fn time<T>(calls: u32, mut call: impl FnMut() -> T) -> Duration {
    let start = Instant::now();
    for _ in 0..calls {
        black_box(call());
    }
    start.elapsed()
}

/// Runs `measure` while a second thread repeats `other`.
pub fn alongside<T>(mut other: impl FnMut() + Send, measure: impl FnOnce() -> T) -> T {
    struct Finish<'a>(&'a AtomicBool);

    impl Drop for Finish<'_> {
        fn drop(&mut self) {
            // Relaxed, here and below: the flag is the whole message.
            self.0.store(true, Relaxed);
        }
    }

    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                other();
            }
        });
        let _finish = Finish(&is_done);
        measure()
    })
}

fn row(what: String, floor: String, rounds: Vec<[f64; 2]>) -> Row {
    let median = |figure: fn([f64; 2]) -> f64| {
        let mut all = Vec::from_iter(rounds.iter().copied().map(figure));
        all.sort_by(f64::total_cmp);
        all[all.len() / 2]
    };
    (Row::new(what, Nanos(median(|round| round[0]))).beside(floor, Nanos(median(|round| round[1]))))
        .with_ratio(median(|[ours, theirs]| ours / theirs))
}
