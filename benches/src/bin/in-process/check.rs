//! One permit at a time.

use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gate_core::Permit;
use gate_core::protocol::{Instant, MAX_DEPTH, MAX_TOKENS};
use haltgate_benches::Report;
use haltgate_benches::Target::AtMostTimes;

use crate::case::{Case, alongside, time};
use crate::support::{Plane, child, grant, loan, metered};

/// "No slower", less what two readings of one call differ by.
const NOISE: f64 = 1.02;

pub fn run(report: &mut Report) {
    let deepest = MAX_DEPTH as u64;
    let line = (2..=deepest).map(|id| child(id, id - 1));
    let mut plane = Plane::serving(line.chain([grant(1), metered(0)]));
    let [permit, twin, deep, spender] = [1, 1, deepest, 0].map(|id| plane.admit(id));
    plane.push_slice(loan(0, MAX_TOKENS));

    report.add(check("check", &permit).beside(clock()).target(AtMostTimes(1.1)));
    report.add(check("check", &permit).cold_beside(clock()));
    report.add(check(&format!("check, {deepest} levels"), &deep).beside(clock()));
    let spend = Case::of("spend", || assert!(black_box(&spender).spend(1).is_allowed()));
    report.add(spend.beside(check("check", &permit)));

    // The other thread spins either way, so that only the sharing differs.
    // Relaxed: the flag is the whole message.
    let joins_in = AtomicBool::new(false);
    let other = || assert!(!joins_in.load(Relaxed) || twin.check().is_allowed());
    let with_company = |name, company| {
        let (joins_in, permit) = (&joins_in, &permit);
        Case::timed(name, move |calls| {
            joins_in.store(company, Relaxed);
            time(calls, || assert!(black_box(permit).check().is_allowed()))
        })
    };
    let two = with_company("check, two threads on one grant", true);
    let row = alongside(other, || two.beside(with_company("one checks, and one spins", false)));
    report.add(row.target(AtMostTimes(NOISE)));
}

fn check<'a>(name: &str, permit: &'a Permit) -> Case<'a> {
    Case::of(name, move || assert!(black_box(permit).check().is_allowed()))
}

fn clock() -> Case<'static> {
    Case::of("one clock read", Instant::now)
}
