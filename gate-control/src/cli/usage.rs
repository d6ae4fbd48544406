//! `haltgate usage`.

use clap::Args;
use model::api::UsageQuery;

use super::args::Global;
use super::outcome::{Failure, Report, Status};
use super::render;

#[derive(Args)]
pub(super) struct Usage {
    /// A date, a timestamp, or a duration ago (24h, 30d)
    #[arg(long, value_name = "WHEN")]
    since: String,
    /// The same [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// grant, owner, model, team or label:KEY [default: grant]
    #[arg(long, value_name = "WHAT")]
    by: Option<String>,
    /// Only this grant and all below it
    #[arg(long, value_name = "GRANT")]
    under: Option<String>,
    /// A row for each hour or day
    #[arg(long, value_name = "hour|day")]
    every: Option<String>,
    /// Print CSV, for a spreadsheet
    #[arg(long)]
    csv: bool,
}

pub(super) fn run(
    global: &Global,
    Usage { since, until, by, under, every, csv }: Usage,
) -> Result<Report, Failure> {
    if csv && global.json {
        return Err(Failure::new(Status::Usage, "give either --csv or --json, not both"));
    }
    let report = global.client()?.usage(&UsageQuery {
        since,
        until,
        by,
        under,
        every,
        ..UsageQuery::default()
    })?;
    if !csv {
        return global.report(&report, render::usage);
    }
    let text =
        render::usage_csv(&report).map_err(|error| Failure::new(Status::Unwritten, error))?;
    Ok(Report { text, status: Status::Complete })
}
