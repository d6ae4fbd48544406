//! A grant's models, when a record changes them.

use gate_core::Reason::OutOfScope;
use gate_core::Verdict::Deny;
use gate_core::protocol::wire;

use crate::support::{Plane, grant, key};

#[test]
fn narrowed_scope_binds_open_permits_and_new_ones() {
    let mut plane = Plane::serving([grant(1)]);
    let permit = plane.admit(1);
    plane.push([wire::Grant { models: vec!["other".to_owned()], ..grant(1) }]);

    assert_eq!(permit.check(), Deny(OutOfScope));
    assert_eq!(plane.refusal(1), Some(OutOfScope));
    assert!(plane.gate.admit(key(1), "other").is_ok());
}
