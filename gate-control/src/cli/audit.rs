//! `haltgate audit`. Entries are printed page by page, so memory does not grow with the log.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use client::Client;
use jiff::Timestamp;
use model::api::{AuditEntry, AuditQuery, Role};
use model::time;

use super::args::Global;
use super::new_file::NewFile;
use super::outcome::{self, Failure, Report, Status};
use super::render;

/// Short enough that a proxy in between does not take the request for dead.
const FOLLOW_WAIT_MS: u64 = 20_000;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(super) struct Audit {
    #[command(subcommand)]
    pub command: Option<AuditCommand>,
    /// Only events about this grant or one below it, and those above that held or freed it
    #[arg(long, value_name = "NAME")]
    pub grant: Option<String>,
    /// token:NAME, grant:NAME, system, or a bare name
    #[arg(long, value_name = "WHO")]
    pub actor: Option<String>,
    /// A kind of event or its start, such as revoked, approve or gate
    #[arg(long)]
    pub kind: Option<String>,
    /// A duration ago (2h), a date or a timestamp
    #[arg(long, value_name = "WHEN")]
    pub since: Option<String>,
    #[arg(long, value_name = "WHEN")]
    pub until: Option<String>,
    /// Only later revisions
    #[arg(long, value_name = "REVISION", default_value_t = 0)]
    pub after: u64,
    /// Only the latest so many entries
    #[arg(long, value_name = "N", conflicts_with = "follow")]
    pub last: Option<usize>,
    /// Include entries that only record loans and usage
    #[arg(long)]
    pub usage: bool,
    /// Keep printing entries as they are committed
    #[arg(long, short, conflicts_with = "until")]
    pub follow: bool,
}

#[derive(Subcommand)]
pub(super) enum AuditCommand {
    /// Write every entry as JSON Lines, to a new file or to standard output. Only an admin's
    /// export has the bodies that are hashed
    Export { file: Option<PathBuf> },
    /// Check the hash chain, and exit with status 1 if it is broken
    Verify,
}

pub(super) fn run(global: &Global, audit: Audit) -> Result<Report, Failure> {
    let client = global.client()?;
    let Audit { command, grant, actor, kind, since, until, after, last, usage, follow } = audit;
    match command {
        Some(AuditCommand::Export { file }) => {
            if client.whoami()?.role != Role::Admin.as_str() {
                outcome::complain(
                    "only an admin's export has the bodies from which the chain can be checked",
                );
            }
            match file {
                Some(file) => export(global, &client, &file),
                None => show(&client, everything(), true),
            }
        }
        Some(AuditCommand::Verify) => verify(global, &client),
        None => {
            let (since, until) = (pin("--since", since)?, pin("--until", until)?);
            let wait_ms = if follow { FOLLOW_WAIT_MS } else { 0 };
            let query = AuditQuery {
                after,
                before: None,
                grant,
                actor,
                kind,
                since,
                until,
                usage,
                wait_ms,
            };
            match last {
                Some(count) => {
                    print(&latest(&client, query, count)?, global.json).map(|_| Report::SILENT)
                }
                None => show(&client, query, global.json),
            }
        }
    }
}

fn everything() -> AuditQuery {
    AuditQuery { usage: true, ..AuditQuery::default() }
}

/// Fixes "2h ago" once, or the window would slide from page to page.
fn pin(option: &str, time: Option<String>) -> Result<Option<String>, Failure> {
    let time = time.map(|time| time::before(Timestamp::now(), option, &time)).transpose();
    Ok(time.map_err(|problem| Failure::new(Status::Usage, problem))?.map(|time| time.to_string()))
}

fn show(client: &Client, query: AuditQuery, as_json: bool) -> Result<Report, Failure> {
    pages(client, query, |entries| print(entries, as_json))?;
    Ok(Report::SILENT)
}

/// Returns whether anyone is still reading.
fn print(entries: &[AuditEntry], as_json: bool) -> Result<bool, Failure> {
    match (entries, as_json) {
        ([], _) => Ok(true),
        (_, true) => outcome::print(&json_lines(entries)?),
        (_, false) => {
            outcome::print(&Vec::from_iter(entries.iter().map(render::audit_entry)).join("\n"))
        }
    }
}

/// The oldest first.
fn latest(client: &Client, query: AuditQuery, count: usize) -> Result<Vec<AuditEntry>, Failure> {
    let (mut entries, mut before) = (Vec::new(), u64::MAX);
    while entries.len() < count && before > 0 {
        let page = client.audit(&AuditQuery { before: Some(before), ..query.clone() })?;
        entries.extend(page.entries);
        before = page.next;
    }
    entries.truncate(count);
    entries.reverse();
    Ok(entries)
}

fn export(global: &Global, client: &Client, path: &Path) -> Result<Report, Failure> {
    let (mut file, mut count) = (NewFile::create(path)?, 0);
    pages(client, everything(), |entries| {
        count += entries.len() as u64;
        file.append(&json_lines(entries)?).map(|()| true)
    })?;
    file.keep()?;
    let summary = serde_json::json!({ "file": path.to_string_lossy(), "entries": count });
    global.report(&summary, |_| {
        render::text(&format!("Wrote {} to {}.", render::count(count, "line"), path.display()))
    })
}

fn verify(global: &Global, client: &Client) -> Result<Report, Failure> {
    let verification = client.verify_audit()?;
    let status = if verification.valid { Status::Complete } else { Status::Refused };
    Ok(Report { status, ..global.report(&verification, render::verification)? })
}

/// Hands each page that has entries to `sink`, until it returns false. A query that does not wait
/// ends at the head that it first saw, since a busy log never stops growing.
fn pages(
    client: &Client,
    mut query: AuditQuery,
    mut sink: impl FnMut(&[AuditEntry]) -> Result<bool, Failure>,
) -> Result<(), Failure> {
    let mut end = None;
    loop {
        let page = client.audit(&query)?;
        if page.pruned > 0 {
            let (first, last) = (query.after + 1, query.after + page.pruned);
            outcome::complain(&format!(
                "revisions {first} to {last} are past their retention, and gone"
            ));
        }
        let wanted = page.entries.is_empty() || sink(&page.entries)?;
        if !wanted || (query.wait_ms == 0 && page.next >= *end.get_or_insert(page.head)) {
            return Ok(());
        }
        query.after = page.next;
    }
}

fn json_lines(entries: &[AuditEntry]) -> Result<String, Failure> {
    Ok(entries.iter().map(render::json).collect::<Result<Vec<_>, _>>()?.join("\n"))
}
