//! The record of a batch of accounts. Batches are most of what a busy fleet writes, so this one is
//! protobuf, and names each model and each run of one gate's readings once.

use std::collections::HashMap;
use std::fmt::Display;

use jiff::Timestamp;
use ledger::{Account, AccountBatch, GateId, GrantId, ModelUsage, Tokens};
use prost::Message;

use crate::{Result, StoreError};

#[derive(Message)]
struct Batch {
    #[prost(uint64, tag = 1)]
    number: u64,
    #[prost(uint64, tag = 2)]
    after: u64,
    #[prost(int64, tag = 3)]
    second: i64,
    #[prost(int32, tag = 4)]
    nanosecond: i32,
    #[prost(string, repeated, tag = 5)]
    models: Vec<String>,
    #[prost(message, repeated, tag = 6)]
    gates: Vec<GateReadings>,
    #[prost(message, repeated, tag = 7)]
    meters: Vec<Meter>,
}

#[derive(Message)]
struct Meter {
    #[prost(fixed64, tag = 1)]
    grant: u64,
    /// As in a snapshot.
    #[prost(string, tag = 2)]
    record: String,
}

#[derive(Message)]
struct GateReadings {
    #[prost(fixed64, tag = 1)]
    gate: u64,
    #[prost(message, repeated, tag = 2)]
    readings: Vec<Reading>,
}

#[derive(Message)]
struct Reading {
    /// From the grant of the batch's previous reading, or from 0. It wraps.
    #[prost(sint64, tag = 1)]
    grant_step: i64,
    #[prost(uint64, tag = 2)]
    lent: u64,
    #[prost(uint64, tag = 3)]
    returned: u64,
    #[prost(uint64, tag = 4)]
    spent: u64,
    #[prost(uint64, tag = 5)]
    unmetered: u64,
    /// Three numbers for each: its place in the batch's models, its prompt and its output.
    #[prost(uint64, repeated, tag = 6)]
    models: Vec<u64>,
}

pub fn encode_batch(batch: &AccountBatch) -> Result<Vec<u8>> {
    let (mut names, mut places, mut previous) = (Vec::new(), HashMap::new(), 0);
    let mut gates = Vec::<GateReadings>::new();
    for ledger::Reading { gate, grant, account, models } in &batch.readings {
        let models = models.iter().flat_map(|ModelUsage { model, tokens }| {
            let place = *places.entry(model).or_insert_with(|| {
                names.push(model.clone());
                names.len() as u64 - 1
            });
            [place, tokens.prompt, tokens.output]
        });
        let Account { lent, returned, spent, unmetered } = *account;
        let grant_step = grant.0.wrapping_sub(previous).cast_signed();
        let reading =
            Reading { grant_step, lent, returned, spent, unmetered, models: models.collect() };
        match gates.last_mut() {
            Some(last) if last.gate == gate.0 => last.readings.push(reading),
            _ => gates.push(GateReadings { gate: gate.0, readings: vec![reading] }),
        }
        previous = grant.0;
    }
    let AccountBatch { number, after, at, .. } = *batch;
    let (second, nanosecond) = (at.as_second(), at.subsec_nanosecond());
    let meter =
        |(grant, meter): &(GrantId, _)| Ok(Meter { grant: grant.0, record: super::encode(meter)? });
    let meters = batch.meters.iter().map(meter).collect::<Result<_>>()?;
    Ok(Batch { number, after, second, nanosecond, models: names, gates, meters }.encode_to_vec())
}

pub fn decode_batch(bytes: &[u8]) -> Result<AccountBatch> {
    let Batch { number, after, second, nanosecond, models: names, gates, meters } =
        Batch::decode(bytes).map_err(unreadable)?;
    let usage = |numbers: &[u64]| {
        let [place, prompt, output] = numbers.try_into().ok()?;
        let model = names.get(usize::try_from(place).ok()?)?.clone();
        Some(ModelUsage { model, tokens: Tokens { prompt, output } })
    };
    let (mut all, mut grant) = (Vec::new(), GrantId(0));
    for GateReadings { gate, readings } in gates {
        for Reading { grant_step, lent, returned, spent, unmetered, models } in readings {
            grant.0 = grant.0.wrapping_add_signed(grant_step);
            let models = models.chunks(3).map(usage).collect::<Option<_>>();
            let models = models.ok_or_else(|| unreadable("a model is incomplete"))?;
            let account = Account { lent, returned, spent, unmetered };
            all.push(ledger::Reading { gate: GateId(gate), grant, account, models });
        }
    }
    let at = Timestamp::new(second, nanosecond).map_err(unreadable)?;
    let meter = |Meter { grant, record }| Ok((GrantId(grant), super::decode(record)?));
    let meters = meters.into_iter().map(meter).collect::<Result<_>>()?;
    Ok(AccountBatch { number, after, at, readings: all, meters })
}

fn unreadable(cause: impl Display) -> StoreError {
    StoreError::Damaged(format!("a batch of accounts cannot be read: {cause}"))
}
