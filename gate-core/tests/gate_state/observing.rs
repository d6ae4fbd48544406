//! What a host can watch besides verdicts: the wake-up descriptor, the grace and the counters.

use std::collections::BTreeSet;
use std::time::Duration;

use gate_core::protocol::{Instant, Restrictions};
use gate_core::{Config, Reason, Wakeups};
use metrics_exporter_prometheus::PrometheusBuilder;
use rustix::net::{RecvFlags, recv};

use crate::support::{LEASE_MS, Plane, grant, with};

fn is_readable(wakeups: &Wakeups) -> bool {
    recv(wakeups, &mut [0], RecvFlags::PEEK).is_ok()
}

#[test]
fn each_change_wakes_every_descriptor_until_it_is_cleared() {
    let mut plane = Plane::serving([grant(1)]);
    let loops = [(); 2].map(|()| plane.gate.wakeups().expect("a descriptor"));
    let changes: [fn(&mut Plane); 5] = [
        |plane| plane.push([with(Restrictions::PAUSED, grant(1))]),
        |plane| plane.push([grant(1)]),
        |plane| {
            plane.lapse();
            // By now the stream is silent too, which is an error.
            _ = plane.state.handle_timeout(Instant::now());
        },
        Plane::recover,
        |plane| plane.gate.close(),
    ];
    for change in changes {
        assert!(!loops.iter().any(is_readable));
        change(&mut plane);
        for wakeups in &loops {
            assert!(is_readable(wakeups));
            wakeups.clear();
        }
    }
}

#[test]
fn heartbeats_and_empty_updates_wake_nobody() {
    let mut plane = Plane::serving([grant(1)]);
    let wakeups = plane.gate.wakeups().expect("a descriptor");
    plane.now = plane.now + Duration::from_millis(LEASE_MS / 5);
    plane.renew();
    plane.push([]);
    plane.tick();
    assert!(!is_readable(&wakeups));
}

#[test]
fn renewal_after_a_lapse_that_no_timer_saw_wakes_waiters() {
    let mut plane = Plane::serving([grant(1)]);
    plane.now = plane.now + Duration::from_millis(LEASE_MS / 2);
    let nonce = plane.heartbeat();
    let wakeups = plane.gate.wakeups().expect("a descriptor");
    plane.now = plane.now + Duration::from_millis(LEASE_MS / 2);
    plane.answer(nonce).unwrap();
    assert!(is_readable(&wakeups));
}

#[test]
fn the_grace_counts_from_the_end_of_the_lease() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    assert_eq!(permit.grace_remaining(), None);
    plane.lapse();
    let left = permit.grace_remaining().expect("an outage");
    assert!(left <= Config::DEFAULT_OUTAGE_GRACE - Duration::from_secs(1));
    plane.recover();
    assert_eq!(plane.gate.status().grace_remaining, None);
}

#[test]
fn metrics_count_refusals_apart_from_cut_streams() {
    let mut plane = Plane::serving([grant(1), grant(2)]);
    let _open = [plane.admit(1), plane.admit(1), plane.admit(2)];
    plane.push([with(Restrictions::REVOKED, grant(1))]);
    assert_eq!(plane.refusal(9), Some(Reason::UnknownKey));

    let text = plane.gate.metrics().to_string();
    for line in [
        "haltgate_gate_streams_cut_total 2",
        "haltgate_gate_refusals_total{reason=\"unknown_key\"} 1",
        "haltgate_gate_refusals_total{reason=\"revoked\"} 0",
        "haltgate_gate_revision 2",
    ] {
        assert!(text.lines().any(|found| found == line), "no {line} in {text}");
    }
}

#[test]
fn lag_is_how_long_the_last_answer_took() {
    let mut plane = Plane::serving([grant(1)]);
    for lag in [40, 3].map(Duration::from_millis) {
        plane.now = plane.now + Duration::from_millis(LEASE_MS / 5);
        let nonce = plane.heartbeat();
        plane.now = plane.now + lag;
        plane.answer(nonce).unwrap();
        assert_eq!(plane.gate.metrics().lag, lag);
    }
    assert!(plane.gate.metrics().to_string().contains("\nhaltgate_gate_lag_seconds 0.003\n"));
}

#[test]
fn a_recorder_gets_what_the_text_says_however_often_it_is_told() {
    let mut plane = Plane::serving([grant(1)]);
    let _open = plane.admit(1);
    plane.push([with(Restrictions::REVOKED, grant(1))]);
    assert_eq!(plane.refusal(1), Some(Reason::Revoked));

    let (recorder, reading) = (PrometheusBuilder::new().build_recorder(), plane.gate.metrics());
    metrics::with_local_recorder(&recorder, || (0..2).for_each(|_| reading.record()));
    let lines = |text: String| -> BTreeSet<String> {
        text.lines().filter(|line| !line.is_empty()).map(str::to_owned).collect()
    };
    assert_eq!(lines(recorder.handle().render()), lines(reading.to_string()));
}

#[test]
fn a_lapse_is_counted_once_whether_or_not_a_timer_saw_it() {
    for timer_ran in [false, true] {
        let mut plane = Plane::serving([grant(1)]);
        plane.lapse();
        assert_eq!(plane.gate.metrics().lapses, 0);
        if timer_ran {
            plane.recover();
        } else {
            plane.now = plane.now + Duration::from_millis(300);
            let nonce = plane.heartbeat();
            plane.now = Instant::now();
            plane.answer(nonce).expect("a lease");
        }
        assert_eq!(plane.gate.metrics().lapses, 1);
    }
}
