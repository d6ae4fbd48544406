//! A whole step of an engine, with a grant of its own for each request.

use std::hint::black_box;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::thread;
use std::time::Duration;

use gate_core::protocol::{Instant, Restrictions};
use gate_core::{Gate, Permit, Reason, Verdict};
use haltgate_benches::Report;
use haltgate_benches::Target::AtMostTimes;

use crate::case::{Case, alongside, time};
use crate::support::{Plane, child, grant, with};

const BATCH: usize = 256;
const CHANGE_PERIOD: Duration = Duration::from_millis(1);

pub fn run(report: &mut Report) {
    for (depth, most) in [(1, 2.0), (4, 4.0)] {
        let name = |more: &str| format!("batch of {BATCH}, depth {depth}{more}");
        let (mut plane, mut step) = Step::at_depth(depth);
        report.add(step.case(name("")).beside(bare_loop()).target(AtMostTimes(most)));
        report.add(step.case(name("")).cold_beside(bare_loop()));

        let mut twin = Step::on(&plane);
        let two = step.case(name(", two threads"));
        report.add(alongside(|| twin.check(), || two.beside(bare_loop())));

        let mut states = [Restrictions::PAUSED, Restrictions::NONE].into_iter().cycle();
        let mut change = || plane.push(states.next().map(|state| with(state, grant(0))));
        let first_after = |calls| (0..calls).map(|_| (change(), time(1, || step.check())).1).sum();
        report
            .add(Case::timed(name(", the first after a change"), first_after).beside(bare_loop()));

        // Rounds last several periods, so that each has its share of the changes.
        let (_calm_plane, mut calm) = Step::at_depth(depth);
        let (busy, calm) =
            (step.long_case(name(", 1,000 changes a second")), calm.long_case("none"));
        let mut due = std::time::Instant::now();
        let keep_changing = || {
            due += CHANGE_PERIOD;
            thread::sleep(due.saturating_duration_since(std::time::Instant::now()));
            change();
        };
        report.add(alongside(keep_changing, || busy.beside(calm)).target(AtMostTimes(1.2)));
    }
}

struct Step {
    gate: Gate,
    permits: Vec<Permit>,
    verdicts: [Verdict; BATCH],
}

impl Step {
    /// No two requests share an ancestor.
    fn at_depth(depth: u64) -> (Plane, Self) {
        let (size, last) = (BATCH as u64, depth * BATCH as u64);
        let record =
            |id| if id == 0 || id + size > last { grant(id) } else { child(id, id + size) };
        let plane = Plane::serving((0..=last).map(record));
        let step = Self::on(&plane);
        (plane, step)
    }

    fn on(plane: &Plane) -> Self {
        let permits = (1..=BATCH as u64).map(|id| plane.admit(id)).collect();
        Self { gate: plane.gate.clone(), permits, verdicts: [Reason::Internal.into(); BATCH] }
    }

    fn check(&mut self) {
        assert!(self.gate.check_batch(black_box(&self.permits), black_box(&mut self.verdicts)));
    }

    fn case(&mut self, name: String) -> Case<'_> {
        Case::of(name, || self.check())
    }

    fn long_case(&mut self, name: impl Into<String>) -> Case<'_> {
        const LONGER: u32 = 16;
        Case::timed(name, |calls| time(calls * LONGER, || self.check()) / LONGER)
    }
}

fn bare_loop() -> Case<'static> {
    let words = Vec::from_iter((0..BATCH).map(|_| AtomicU64::new(0)));
    Case::of(format!("one clock read and {BATCH} loads"), move || {
        // Acquire, like the loads of a check.
        (Instant::now(), black_box(&words).iter().fold(0, |all, word| all | word.load(Acquire)))
    })
}
