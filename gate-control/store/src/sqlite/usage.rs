//! The table of usage, and its roll-up.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use jiff::Timestamp;
use ledger::{GrantId, Tokens};
use rusqlite::{Connection, OpenFlags, OptionalExtension, Params};

use super::log::Connected;
use super::{STEP_ROWS, Sqlite, Writer, clamp, connect, load, snapshot};
use crate::{Result, UsageRead, UsageRow, UsageVisitor};

const SELECT: &str = "SELECT hours, start_hour, grant_id, name, prompt, output
                      FROM usage CROSS JOIN models ON models.id = model_id";

impl Sqlite {
    /// All that its snapshots have counted, by start, length, grant and model. A load gives the rest.
    pub fn usage(&self) -> Result<Vec<UsageRow>> {
        let (mut rows, mut sums) = (Vec::new(), BTreeMap::<_, Tokens>::new());
        self.view(|db| {
            rows = select(db, "", [])?;
            snapshot::visit_staged(db, |piece| rows.extend(piece.usage()))
        })?;
        for UsageRow { start_hour, hours, grant, model, tokens } in rows {
            *sums.entry((start_hour, hours, grant, model)).or_default() += tokens;
        }
        let row = |((start_hour, hours, grant, model), tokens)| UsageRow {
            start_hour,
            hours,
            grant,
            model,
            tokens,
        };
        Ok(sums.into_iter().map(row).collect())
    }

    /// Visits the usage of those hours in the store at `path`, as it was at one instant. Writes go on.
    pub fn read_usage(
        path: &Path,
        hours: Range<i64>,
        visit: UsageVisitor<'_>,
    ) -> Result<UsageRead> {
        let db = connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        let _one_instant = db.unchecked_transaction()?;
        let ledger = load::load(&db)?.ledger;
        let mut models = db.prepare("SELECT id, name FROM models")?;
        let models = models.query_map([], |row| row.try_into())?;
        let models = models.collect::<rusqlite::Result<BTreeMap<i64, String>>>()?;
        let mut query = db.prepare(
            "SELECT start_hour, grant_id, model_id, prompt, output FROM usage
             WHERE hours IN (1, 24) AND start_hour >= ?1 AND start_hour < ?2",
        )?;
        for row in query.query_map((hours.start, hours.end), |row| row.try_into())? {
            let (hour, grant, model, prompt, output): (_, i64, i64, _, _) = row?;
            let model = models.get(&model).map_or("", String::as_str);
            visit(&ledger, hour, GrantId(grant.cast_unsigned()), model, Tokens { prompt, output });
        }
        snapshot::visit_staged(&db, |piece| {
            let wanted = piece.usage().filter(|row| hours.contains(&row.start_hour));
            wanted
                .for_each(|row| visit(&ledger, row.start_hour, row.grant, &row.model, row.tokens));
        })?;
        Ok(UsageRead::finish(ledger, hours, visit))
    }

    /// Moves some old hours into their days. Returns whether there were any.
    pub(super) fn roll_up(&mut self, now: Timestamp) -> Result<bool> {
        let bounds = (UsageRow::first_hour_kept(now), STEP_ROWS);
        let old = select(&self.db, "WHERE hours = 1 AND start_hour < ?1 LIMIT ?2", bounds)?;
        if old.is_empty() {
            return Ok(false);
        }
        self.write(Writer::Aside, |db| {
            let mut delete = db.prepare_cached(
                "DELETE FROM usage WHERE hours = 1 AND start_hour = ?1 AND grant_id = ?2
                 AND model_id = (SELECT id FROM models WHERE name = ?3)",
            )?;
            for row in old {
                delete.execute((row.start_hour, row.grant.0.cast_signed(), &row.model))?;
                add(db, &row.into_day())?;
            }
            Ok(true)
        })
    }
}

/// Adds to what is there. Counts stop at the largest that SQLite has.
pub(super) fn add(db: &Connection, row: &UsageRow) -> Result<()> {
    let mut find = db.prepare_cached("SELECT id FROM models WHERE name = ?1")?;
    let model: i64 = match find.query_row([&row.model], |row| row.get(0)).optional()? {
        Some(id) => id,
        None => db.prepare_cached("INSERT INTO models VALUES (NULL, ?1)")?.insert([&row.model])?,
    };
    let mut add = db.prepare_cached(
        "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT DO UPDATE SET
         prompt = prompt + min(?5, 0x7fffffffffffffff - prompt),
         output = output + min(?6, 0x7fffffffffffffff - output)",
    )?;
    let (grant, Tokens { prompt, output }) = (row.grant.0.cast_signed(), row.tokens);
    add.execute((row.hours, row.start_hour, grant, model, clamp(prompt), clamp(output)))?;
    Ok(())
}

fn select(db: &Connection, filter: &str, params: impl Params) -> Result<Vec<UsageRow>> {
    let mut query = db.prepare_cached(&format!("{SELECT} {filter}"))?;
    let rows = query.query_map(params, |row| {
        Ok(UsageRow {
            hours: row.get(0)?,
            start_hour: row.get(1)?,
            grant: GrantId(row.get::<_, i64>(2)?.cast_unsigned()),
            model: row.get(3)?,
            tokens: Tokens { prompt: row.get(4)?, output: row.get(5)? },
        })
    })?;
    Ok(rows.collect::<rusqlite::Result<_>>()?)
}
