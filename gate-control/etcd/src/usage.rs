//! Usage up to the snapshot, as one value that is replaced with it, so each batch is added once.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use jiff::Timestamp;
use ledger::{GrantId, Tokens, UsageKey};
use prost::Message;
use store::{EtcdOptions, Result, Retention, StoreError, UsageRead, UsageRow, UsageVisitor};

use super::chunked_kv::ChunkedKv;
use super::members::Priority;
use super::point_in_time::PointInTime;

/// Usage may take this fraction of the trail's size limit, on top of it.
const SHARE: u64 = 8;

/// By the period's first hour and its length, then by grant and model.
#[derive(Debug, Default)]
pub(super) struct UsageTotals {
    rows: BTreeMap<(i64, u8, GrantId, String), Tokens>,
    whole_from: Option<i64>,
}

#[derive(Message)]
struct StoredUsage {
    #[prost(string, repeated, tag = 1)]
    models: Vec<String>,
    #[prost(message, repeated, tag = 2)]
    rows: Vec<StoredRow>,
    /// The hour before which rows have been left out, if any have.
    #[prost(sint64, optional, tag = 3)]
    whole_from: Option<i64>,
}

#[derive(Message)]
struct StoredRow {
    #[prost(sint64, tag = 1)]
    start_hour: i64,
    #[prost(uint32, tag = 2)]
    hours: u32,
    #[prost(fixed64, tag = 3)]
    grant: u64,
    /// Its place in the models.
    #[prost(uint64, tag = 4)]
    model: u64,
    #[prost(uint64, tag = 5)]
    prompt: u64,
    #[prost(uint64, tag = 6)]
    output: u64,
}

impl UsageTotals {
    pub(super) fn read(kv: &ChunkedKv, etcd_revision: i64) -> Result<Self> {
        Self::decode(&kv.value(kv.keys.usage(), etcd_revision)?.unwrap_or_default())
    }

    pub(super) fn add(&mut self, row: UsageRow) {
        let UsageRow { start_hour, hours, grant, model, tokens } = row;
        *self.rows.entry((start_hour, hours, grant, model)).or_default() += tokens;
    }

    pub(super) fn add_hours(&mut self, usage: BTreeMap<UsageKey, Tokens>) {
        usage.into_iter().map(UsageRow::hourly).for_each(|row| self.add(row));
    }

    /// Oldest first.
    pub(super) fn into_rows(self) -> impl DoubleEndedIterator<Item = UsageRow> {
        self.rows.into_iter().map(|((start_hour, hours, grant, model), tokens)| UsageRow {
            start_hour,
            hours,
            grant,
            model,
            tokens,
        })
    }

    /// Rolls up the hours that are due, and leaves out the oldest rows if there is no room for them.
    pub(super) fn encode(self, now: Timestamp, retention: Retention) -> Vec<u8> {
        let (first_kept, mut rolled) = (UsageRow::first_hour_kept(now), Self::default());
        let mut stored = StoredUsage { whole_from: self.whole_from, ..StoredUsage::default() };
        for row in self.into_rows() {
            rolled.add(if row.start_hour < first_kept { row.into_day() } else { row });
        }
        let room = retention.max_bytes.map_or(u64::MAX, |max| max / SHARE);
        let (mut places, mut bytes) = (HashMap::new(), 0);
        for UsageRow { start_hour, hours, grant, model, tokens } in rolled.into_rows().rev() {
            let known = places.get(&model).copied();
            let row = StoredRow {
                start_hour,
                hours: hours.into(),
                grant: grant.0,
                model: known.unwrap_or(places.len() as u64),
                prompt: tokens.prompt,
                output: tokens.output,
            };
            // With the tag and the length of each.
            bytes += (row.encoded_len() + 2 + known.map_or(model.len() + 3, |_| 0)) as u64;
            if bytes > room {
                stored.whole_from = stored.whole_from.max(Some(start_hour + i64::from(hours)));
                break;
            }
            if known.is_none() {
                places.insert(model.clone(), row.model);
                stored.models.push(model);
            }
            stored.rows.push(row);
        }
        stored.encode_to_vec()
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let StoredUsage { models, rows, whole_from } = StoredUsage::decode(bytes)?;
        let total = |StoredRow { start_hour, hours, grant, model, prompt, output }| {
            let model = models.get(usize::try_from(model).ok()?)?.clone();
            let key = (start_hour, u8::try_from(hours).ok()?, GrantId(grant), model);
            Some((key, Tokens { prompt, output }))
        };
        let totals = rows.into_iter().map(total).collect::<Option<_>>();
        totals.map(|rows| Self { rows, whole_from }).ok_or_else(unreadable)
    }
}

/// Visits the usage of those hours, as it was at one instant. Writes go on.
pub fn read_usage(
    options: &EtcdOptions,
    hours: Range<i64>,
    visit: UsageVisitor<'_>,
) -> Result<UsageRead> {
    let kv = ChunkedKv::new(options, Priority::Bulk)?;
    let point = PointInTime::take(&kv)?;
    let bytes = kv.value(kv.keys.usage(), point.etcd_revision)?.unwrap_or_default();
    let StoredUsage { models, rows, whole_from } = StoredUsage::decode(&*bytes)?;
    let hours = hours.start.max(whole_from.unwrap_or(i64::MIN)).min(hours.end)..hours.end;
    let ledger = point.replay(|_, _| {})?.ledger;
    for row in rows.into_iter().filter(|row| hours.contains(&row.start_hour)) {
        let model = usize::try_from(row.model).ok().and_then(|place| models.get(place));
        let tokens = Tokens { prompt: row.prompt, output: row.output };
        visit(&ledger, row.start_hour, GrantId(row.grant), model.ok_or_else(unreadable)?, tokens);
    }
    Ok(UsageRead::finish(ledger, hours, visit))
}

fn unreadable() -> StoreError {
    StoreError::Damaged("the usage cannot be read".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_hours_become_days_and_the_oldest_go_when_there_is_no_room() {
        let now = Timestamp::constant(30 * 24 * 3600, 0);
        let stored = |max_bytes| {
            let mut totals = UsageTotals::default();
            let key = |hour| UsageKey { hour, grant: GrantId(1), model: "m".into() };
            let tokens = Tokens { prompt: 1, output: 2 };
            totals.add_hours((0..30 * 24).map(|hour| (key(hour), tokens)).collect());
            let bytes = totals.encode(now, Retention { max_bytes, max_age: None });
            (bytes.len(), Vec::from_iter(UsageTotals::decode(&bytes).unwrap().into_rows()))
        };

        let ((_, all), (bytes, newest)) = (stored(None), stored(Some(8000)));

        assert_eq!(all.len(), 23 + 7 * 24);
        assert_eq!((all[22].hours, all[22].tokens.output, all[23].hours), (24, 48, 1));
        assert_eq!(all.iter().map(|row| row.tokens.prompt).sum::<u64>(), 30 * 24);
        assert!((950..=1000).contains(&bytes) && all.ends_with(&newest), "{bytes}");
    }
}
