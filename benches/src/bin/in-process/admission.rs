//! From a key to a permit and its drop, in a gate with a million grants.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dashmap::DashMap;
use gate_core::protocol::{Instant, KeyDigest};
use haltgate_benches::Report;

use crate::case::{Case, alongside, time};
use crate::support::{MODEL, Plane, grant, key};

const GRANTS: u64 = 1_000_000;
const HOT_KEYS: u64 = 64;
/// Admissions between two collections of arrivals.
const BURST: u32 = 256;

/// The other thread's admissions. Every access is Relaxed, since it only sets a pace.
static UNCOLLECTED: AtomicU32 = AtomicU32::new(0);

pub fn run(report: &mut Report) {
    let mut plane = Plane::serving((0..GRANTS).map(grant));
    let map = DashMap::from_iter((0..GRANTS).map(|id| (KeyDigest::of(key(id)), id)));
    let hot = Vec::from_iter((0..HOT_KEYS).map(|number| key(number * (GRANTS / HOT_KEYS))));
    let all = Vec::from_iter((0..GRANTS).map(key));
    let name = |keys: &str| format!("admission among {GRANTS} grants, {keys}");
    let hot_keys = name(&format!("{HOT_KEYS} hot keys"));

    #[cfg(feature = "cedar")]
    {
        let row = admission(&hot_keys, &mut plane, &hot).beside(crate::cedar::case());
        report.add(row.target(haltgate_benches::Target::TimesFaster(6.0)));
        report.add(admission(&hot_keys, &mut plane, &hot).cold_beside(crate::cedar::case()));
    }
    #[cfg(not(feature = "cedar"))]
    report.skip("admission beside Cedar", "build with --features cedar");
    report.add(admission(&hot_keys, &mut plane, &hot).beside(lookup(&map, &hot)));
    report.add(admission(&name("each key in turn"), &mut plane, &all).beside(lookup(&map, &all)));

    // Unchecked, the other thread would outrun the collections, which share this one.
    let (gate, mut keys) = (plane.gate.clone(), hot.iter().cycle());
    let other = || {
        if UNCOLLECTED.load(Relaxed) < 4 * BURST {
            UNCOLLECTED.fetch_add(1, Relaxed);
            assert!(keys.next().is_some_and(|key| gate.admit(key, MODEL).is_ok()));
        }
    };
    let two = admission(&format!("{hot_keys}, two threads"), &mut plane, &hot);
    report.add(alongside(other, || two.beside(lookup(&map, &hot))));
}

/// The rest of an admission runs on the link's thread, so it is left out.
fn admission<'a>(name: &str, plane: &'a mut Plane, keys: &'a [String]) -> Case<'a> {
    let (mut keys, mut uncollected) = (keys.iter().cycle(), 0);
    Case::timed(name, move |calls| {
        let mut elapsed = Duration::ZERO;
        for done in (0..calls).step_by(BURST as usize) {
            let burst = BURST.min(calls - done);
            let admit = |key| plane.gate.admit(key, MODEL).is_ok();
            elapsed += time(burst, || assert!(keys.next().is_some_and(admit)));
            uncollected += burst;
            if uncollected >= BURST {
                uncollected = 0;
                // A closed permit is kept until its usage has been reported.
                plane.beat();
                UNCOLLECTED.store(0, Relaxed);
            }
        }
        elapsed
    })
}

fn lookup<'a>(map: &'a DashMap<KeyDigest, u64>, keys: &'a [String]) -> Case<'a> {
    let mut keys = keys.iter().cycle();
    Case::of("SHA-256, a DashMap lookup and a clock read", move || {
        (keys.next().and_then(|key| map.get(&KeyDigest::of(key))).map(|id| *id), Instant::now())
    })
}
