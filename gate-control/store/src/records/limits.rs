//! The records of a grant's limits, and of its meter.

use std::time::Duration;

use jiff::Timestamp;
use model::spending;
use serde::{Deserialize, Serialize};

use super::{Stored, is_zero, records_of};

records_of!(ledger: Limits, TopUp, Meter);
records_of!(spending: Rate, Period);

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Limits")]
struct Limits {
    #[serde(default, with = "Stored", skip_serializing_if = "Option::is_none")]
    rate: Option<spending::Rate>,
    #[serde(default, with = "Stored", skip_serializing_if = "Option::is_none")]
    period: Option<spending::Period>,
    #[serde(default, with = "Stored", skip_serializing_if = "Option::is_none")]
    top_up: Option<ledger::TopUp>,
    #[serde(
        default,
        rename = "check_in_ms",
        with = "Stored",
        skip_serializing_if = "Option::is_none"
    )]
    check_in: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    warn_at: Option<u8>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "spending::Rate")]
struct Rate {
    tokens: u64,
    seconds: u32,
    burst: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "spending::Period", rename_all = "snake_case")]
enum Period {
    Day,
    Week,
    Month,
    Seconds(u32),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::TopUp")]
struct TopUp {
    tokens: u64,
    until: Timestamp,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ledger::Meter")]
struct Meter {
    #[serde(default, skip_serializing_if = "is_zero")]
    opened_at: Timestamp,
    #[serde(default, skip_serializing_if = "is_zero")]
    charged_before: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    debt: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    debt_after: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    checked_in_at: Timestamp,
    #[serde(default, skip_serializing_if = "is_zero")]
    refused: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    throttled_until: Timestamp,
    #[serde(default, skip_serializing_if = "is_zero")]
    throttled_at: Timestamp,
    #[serde(default, skip_serializing_if = "is_zero")]
    exhausted_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    warned_of: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    exhausted_of: Option<u64>,
}

/// In milliseconds.
impl Stored for Duration {
    fn serialize<S: serde::Serializer>(value: &Self, to: S) -> Result<S::Ok, S::Error> {
        model::time::millis(*value).serialize(to)
    }

    fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(from).map(Self::from_millis)
    }
}
