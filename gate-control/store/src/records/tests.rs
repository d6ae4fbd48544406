//! `pinned.txt` has one record on each line, after the name of its kind. A batch is in hexadecimal.
//! Add a line for a new record. A line that has to change means a new format, and a migration.

use ledger::{
    Actor, ApprovalStep, ApprovalText, Details, Disposition, Ending, Event, EvictedGrant, GrantId,
    Header, Note, Row, ScopeChange, Stage, Standing, TaskAction,
};
use model::api::{ApprovalState, Expectation, Outcome, Role, VoidCause};
use model::spending::Period;
use plane::ReceiptRecord;
use serde_json::{Value, json};

use super::{Stored, decode, decode_batch, encode, encode_batch};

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
            "evicted" => written_again::<EvictedGrant>(json),
            "batch" => hex::encode(
                encode_batch(&decode_batch(&hex::decode(json).unwrap()).unwrap()).unwrap(),
            ),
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
        (r#""plan":{"action":"#, variants::<TaskAction>(&unknown)),
        (r#""scope":"#, variants::<ScopeChange>(&unknown)),
        (r#""period":"#, variants::<Period>(&unknown)),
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

#[test]
fn the_kind_that_the_trail_is_indexed_by_is_the_tag_of_the_record() {
    for json in PINNED.lines().filter_map(|line| line.strip_prefix("event ")) {
        let record: Value = serde_json::from_str(json).unwrap();
        assert_eq!(decode::<Event>(json).unwrap().kind(), record["kind"]);
    }
}

#[test]
fn ids_keep_their_order_through_runs_of_any_length() {
    let ids = (0..70_000).chain([5, 4, 4, u64::MAX - 1, u64::MAX, 0]);
    let event = Event::Evicted { grants: ids.map(GrantId).collect() };
    let json = encode(&event).unwrap();
    assert!(json.len() < 250, "{json}");
    assert_eq!(decode::<Event>(json).unwrap(), event);
}

#[test]
fn the_pinned_batch_means_what_it_did() {
    let pinned = PINNED.lines().find_map(|line| line.strip_prefix("batch ")).unwrap();
    let batch = decode_batch(&hex::decode(pinned).unwrap()).unwrap();
    let readings = json!([
        ["00000000000000c1", "00000000000000a1", [9, 2, 3, 1], [["m", 1, 2], ["", 0, 1]]],
        ["00000000000000c1", "00000000000000a0", [0, 0, 0, 4], [["m", 0, 4]]],
        ["00000000000000c2", "ffffffffffffffff", [5, 0, 0, 0], []],
    ]);
    assert_eq!((batch.number, batch.after), (2, 9));
    assert_eq!(batch.at.to_string(), "2027-01-15T08:00:00.000000005Z");
    assert_eq!(encode(&batch.readings).unwrap(), readings.to_string());
}
