//! What a gate says that each stop did to its requests.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use gate_core::Permit;
use gate_core::protocol::Restrictions;
use gate_core::protocol::wire::{self, up};

use crate::support::{LEASE_MS, Plane, child, digest, grant, with};

/// Revision, cut and open, for each impact that the gate has sent.
fn impacts(plane: &mut Plane) -> Vec<[u64; 3]> {
    let impacts = plane.sent().into_iter().flat_map(|kind| match kind {
        up::Kind::Report(report) => report.impacts,
        _ => Vec::new(),
    });
    impacts.map(|impact| [impact.revision, impact.cut, impact.open]).collect()
}

#[test]
fn stop_counts_the_requests_below_it_and_follows_them_until_they_end() {
    let mut plane = Plane::serving([grant(1), child(2, 1), grant(3)]);
    let [finished, own, _below, _elsewhere] = [1, 1, 2, 3].map(|id| plane.admit(id));
    drop(finished);
    plane.push([with(Restrictions::REVOKED, grant(1))]);
    assert_eq!(impacts(&mut plane), [[2, 2, 2]]);
    drop(own);
    plane.advance(Duration::from_millis(LEASE_MS / 5));
    assert_eq!(impacts(&mut plane), [[2, 2, 1]]);
}

#[test]
fn impact_is_sent_before_the_confirmation() {
    let mut plane = Plane::serving([grant(1)]);
    let _permit = plane.admit(1);
    plane.push([with(Restrictions::REVOKED, grant(1))]);
    let sent = plane.sent();
    assert!(
        matches!(&sent[..], [.., up::Kind::Report(r), up::Kind::Confirm(_)] if r.impacts.len() == 1),
        "{sent:?}"
    );
}

#[test]
fn impact_of_an_early_part_is_sent_before_the_update_is_confirmed() {
    let mut plane = Plane::serving([grant(1)]);
    let _permit = plane.admit(1);
    let part = plane.part([wire::Grant { stopped_at: 2, ..with(Restrictions::REVOKED, grant(1)) }]);
    plane.deliver(part).unwrap();
    plane.push([]);
    assert_eq!(impacts(&mut plane), [[2, 1, 1]]);
}

#[test]
fn request_is_cut_for_good_only_once() {
    let mut plane = Plane::serving([grant(1), child(2, 1)]);
    let _permit = plane.admit(2);
    plane.push([with(Restrictions::PAUSED, child(2, 1))]);
    plane.push([with(Restrictions::REVOKED, child(2, 1))]);
    plane.push([with(Restrictions::REVOKED, grant(1))]);
    assert_eq!(impacts(&mut plane), [[2, 1, 1], [3, 1, 1]]);
}

#[test]
fn rotation_cuts_only_the_grants_own_requests() {
    let mut plane = Plane::serving([grant(1), child(2, 1)]);
    let _permits = [1, 2].map(|id| plane.admit(id));
    plane.push([wire::Grant { key_digest: digest("hg_new"), generation: 1, ..grant(1) }]);
    assert_eq!(impacts(&mut plane), [[2, 1, 1]]);
}

#[test]
fn fleet_pause_cuts_every_request_and_says_so_again_after_a_reconnect() {
    let mut plane = Plane::serving([grant(1), grant(2)]);
    let _permits = [1, 2].map(|id| plane.admit(id));
    plane.pause_fleet(true);
    assert_eq!(impacts(&mut plane), [[2, 2, 2]]);
    plane.connect();
    plane.push([]);
    assert_eq!(impacts(&mut plane), [[2, 2, 2]]);
}

#[test]
fn request_that_ends_the_instant_it_is_stopped_still_counts() {
    struct PromptEngine(Mutex<Option<Permit>>);

    impl Wake for PromptEngine {
        fn wake(self: Arc<Self>) {
            let permit = self.0.lock().expect("no panic").take();
            assert!(permit.expect("one wake-up").check().is_final());
        }
    }

    let mut plane = Plane::serving([grant(1), grant(2)]);
    let waker = Waker::from(Arc::new(PromptEngine(Mutex::new(Some(plane.admit(1))))));
    let bystander = plane.admit(2);
    let mut waiting = pin!(bystander.stopped());
    assert!(waiting.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    plane.push([with(Restrictions::REVOKED, grant(1))]);
    assert_eq!(impacts(&mut plane), [[2, 1, 0]]);
}
