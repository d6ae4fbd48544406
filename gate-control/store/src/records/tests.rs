//! `pinned.txt` has one record on each line, after the name of its kind. Add a line for a new
//! record. A line that has to change means a new format, and a migration.

use model::api::{ApprovalState, Expectation, Outcome, Role, VoidCause};
use serde_json::{Value, json};
use state::ledger::{
    Actor, ApprovalStep, ApprovalText, Details, Disposition, Ending, Event, Header, Note, Row,
    Stage, Standing,
};
use state::plane::ReceiptRecord;

use super::{Stored, decode, encode};

const PINNED: &str = include_str!("pinned.txt");

fn written_again<T: Stored>(json: &str) -> String {
    encode(&decode::<T>(json).unwrap()).unwrap()
}

/// serde lists an enum's variants when it refuses an unknown one, such as `?`.
fn variants<T: Stored>(unknown: &Value) -> Vec<String> {
    let refusal = decode::<T>(unknown.to_string()).err().unwrap().to_string();
    let (_, expected) = refusal.split_once("expected").unwrap();
    expected.split('`').skip(1).step_by(2).map(str::to_owned).collect()
}

#[test]
fn every_pinned_record_is_read_and_written_back_byte_for_byte() {
    for line in PINNED.lines() {
        let (kind, json) = line.split_once(' ').unwrap();
        let written = match kind {
            "header" => written_again::<Header>(json),
            "event" => written_again::<Event>(json),
            "row" => written_again::<Row>(json),
            "details" => written_again::<Details>(json),
            "note" => written_again::<Note>(json),
            "approval_text" => written_again::<ApprovalText>(json),
            "receipt" => written_again::<ReceiptRecord>(json),
            _ => panic!("{kind} is no kind of record"),
        };
        assert_eq!(written, json);
    }
}

#[test]
fn every_variant_of_every_record_is_pinned() {
    let unknown = json!("?");
    for (before, variants) in [
        (r#"event {"kind":"#, variants::<Event>(&json!({ "kind": "?" }))),
        (r#""step":"#, variants::<ApprovalStep>(&json!({ "step": "?" }))),
        ("row ", variants::<Row>(&unknown)),
        (r#""actor":"#, variants::<Actor>(&unknown)),
        (r#""role":"#, variants::<Role>(&unknown)),
        (r#""stage":"#, variants::<Stage>(&unknown)),
        (r#""ending":"#, variants::<Ending>(&unknown)),
        (r#""standing":"#, variants::<Standing>(&unknown)),
        (r#""state":"#, variants::<ApprovalState>(&unknown)),
        (r#""void_because":"#, variants::<VoidCause>(&unknown)),
        (r#""answer":"#, variants::<Disposition>(&unknown)),
        (r#""expect":"#, variants::<Expectation>(&unknown)),
        (r#""outcome":"#, variants::<Outcome>(&unknown)),
    ] {
        assert!(variants.len() > 1, "{before} has only {variants:?}");
        for variant in variants {
            let has = |brace| PINNED.contains(&format!(r#"{before}{brace}"{variant}""#));
            assert!(has("") || has("{"), "no line has {before}{variant}");
        }
    }
}
