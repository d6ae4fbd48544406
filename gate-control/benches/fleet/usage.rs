//! A report on a month in which every grant spent in every hour, while other grants' streams run.

use std::io;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use lab::bench::fleet::{Fleet, Options};
use model::api::{GrantQuery, UsageQuery};
use rusqlite::Connection;

use crate::table::Table;
use crate::{BYSTANDERS, Settings, settle, start_warm};

const TARGET: Duration = Duration::from_secs(1);

pub fn month(settings: &Settings, table: &mut Table) -> io::Result<()> {
    let idle_grants = settings.scaled(10_000);
    let mut fleet = start_warm(&Options { idle_grants, ..settings.fleet(BYSTANDERS) })?;
    let tokens = write_month(&fleet).map_err(io::Error::other)?;
    settle(&fleet);
    let baseline = fleet.begin()?;
    for by in ["grant", "owner", "model", "label:team"] {
        let query =
            UsageQuery { since: "31d".into(), by: Some(by.into()), ..UsageQuery::default() };
        let began = Instant::now();
        let report = fleet.client.usage(&query).map_err(io::Error::other)?;
        table.under(&format!("a month of {idle_grants} grants, by {by}"), began.elapsed(), TARGET);
        if report.rows.iter().map(|row| row.tokens).sum::<u64>() < tokens {
            return Err(io::Error::other("the report left tokens out"));
        }
    }
    settle(&fleet);
    table.no_lapse("the reports", &fleet.end(&baseline)?)
}

/// Straight into the store, as the hours and days that a month leaves there. Returns the tokens.
fn write_month(fleet: &Fleet) -> Result<u64, Box<dyn std::error::Error + Send + Sync>> {
    let grants = fleet.client.all_grants(&GrantQuery::default())?;
    let idle = grants.iter().filter(|grant| grant.name.starts_with("idle"));
    let ids =
        idle.map(|grant| u64::from_str_radix(&grant.id, 16)).collect::<Result<Vec<_>, _>>()?;
    let mut store = Connection::open(fleet.plane.data().join("haltgate.db"))?;
    store.execute("INSERT INTO models (name) VALUES ('last-month')", [])?;
    let (model, now) = (store.last_insert_rowid(), Timestamp::now().as_second() / 3600);
    let first_hour = (now / 24 - 7) * 24;
    let days = (1..=23).map(|ago| (24, first_hour - 24 * ago));
    let mut tokens = 0;
    for (hours, start) in days.chain((first_hour..now).map(|hour| (1, hour))) {
        let rows = store.transaction()?;
        for id in &ids {
            let mut insert =
                rows.prepare_cached("INSERT INTO usage VALUES (?, ?, ?, ?, 700, 300)")?;
            tokens += 1000 * insert.execute((hours, start, id.cast_signed(), model))? as u64;
        }
        rows.commit()?;
    }
    Ok(tokens)
}
