//! Grants, alone and in lists.

use std::time::Duration;

use model::api::{Cause, CheckIn, CreatedGrant, Grant, ImportRow, Imported, Labels};

use super::layout::{count, fields, number, or_dash, paragraphs, table, time};
use super::{incomplete, secret, text};

pub(crate) fn grant(grant: &Grant) -> String {
    let models = if grant.models.is_empty() { "all".to_owned() } else { grant.models.join(", ") };
    let unless_zero = |tokens: u64| (tokens > 0).then(|| number(tokens));
    let this_period = (grant.period_used.zip(grant.resets_at))
        .map(|(used, at)| format!("{} used; resets at {}", number(used), time(at)));
    let check_in = (grant.check_in.as_ref().zip(grant.checked_in_at))
        .map(|(interval, at)| format!("every {interval}; counted from {}", time(at)));
    fields([
        ("Name", Some(grant.name.clone())),
        ("State", Some(state(grant))),
        ("Why", grant.state_detail.clone()),
        ("Cause", grant.state_cause.as_ref().and_then(Cause::describe)),
        ("Owner", Some(grant.owner.clone())),
        ("Purpose", grant.purpose.clone()),
        ("Models", Some(models)),
        ("Labels", labels(&grant.labels)),
        (
            "Budget",
            Some(
                budget(grant.budget, grant.per.as_deref())
                    .unwrap_or_else(|| "none of its own".to_owned()),
            ),
        ),
        ("This period", this_period),
        ("Rate", rate(grant.rate.as_deref(), grant.burst)),
        ("Check-in", check_in),
        ("Spent", Some(number(grant.spent))),
        ("Lent", unless_zero(grant.lent)),
        ("Unaccounted", unless_zero(grant.unaccounted)),
        ("Remaining", grant.remaining.map(number)),
        ("Created", Some(time(grant.created_at))),
        ("Delegated by", grant.parent.clone().filter(|_| grant.delegated)),
        ("Expires", grant.expires_at.map(time)),
        ("Review", grant.review_at.map(time)),
        ("Version", Some(grant.version.to_string())),
        ("Id", Some(grant.id.clone())),
    ])
}

pub(crate) fn created(created: &CreatedGrant) -> String {
    paragraphs([
        Some(grant(&created.grant)),
        incomplete(created.complete, created.receipt),
        created.key.as_deref().map(|key| secret("key", key)),
    ])
}

pub(crate) fn grants(grants: &[Grant]) -> String {
    if grants.is_empty() {
        return "No grants.".to_owned();
    }
    let rows = grants.iter().map(|grant| {
        [
            grant.name.clone(),
            state(grant),
            grant.owner.clone(),
            number(grant.spent),
            or_dash(budget(grant.budget, grant.per.as_deref())),
            or_dash(grant.expires_at.map(time)),
            or_dash(labels(&grant.labels)),
        ]
    });
    table(["NAME", "STATE", "OWNER", "SPENT", "BUDGET", "EXPIRES", "LABELS"], rows)
}

pub(crate) fn import_rows(rows: &[ImportRow]) -> String {
    let header = [
        "ROW", "NAME", "PARENT", "OWNER", "MODELS", "LABELS", "BUDGET", "RATE", "CHECK-IN",
        "EXPIRES", "REVIEW", "KEY", "PURPOSE",
    ];
    let cells = rows.iter().map(|ImportRow { row, grant, .. }| {
        [
            row.to_string(),
            grant.name.clone(),
            or_dash(grant.parent.clone()),
            or_dash(grant.owner.clone()),
            or_dash((!grant.models.is_empty()).then(|| grant.models.join(", "))),
            or_dash(labels(&grant.labels)),
            or_dash(budget(grant.budget, grant.per.as_deref())),
            or_dash(rate(grant.rate.as_deref(), grant.burst)),
            or_dash(grant.check_in.clone()),
            or_dash(grant.expires.clone()),
            or_dash(grant.review.clone()),
            if grant.key_sha256.is_some() { "adopted" } else { "new" }.to_owned()
                + if grant.paused { ", paused" } else { "" },
            or_dash(grant.purpose.clone()),
        ]
    });
    let summary = format!("Dry run: read {}, and sent nothing.", count(rows.len() as u64, "row"));
    paragraphs([Some(table(header, cells)), Some(summary)])
}

pub(crate) fn imported(imported: &Imported) -> String {
    let rows = imported.grants.iter().map(|grant| {
        [grant.name.clone(), grant.key.clone().unwrap_or_else(|| "(adopted)".to_owned())]
    });
    let grants = count(imported.grants.len() as u64, "grant");
    let mut summary = format!("Imported {grants} (receipt {}).", imported.receipt);
    if imported.grants.iter().any(|grant| grant.key.is_some()) {
        summary.push_str(" The new keys are shown only this once.");
    }
    paragraphs([
        Some(table(["NAME", "KEY"], rows)),
        Some(summary),
        incomplete(imported.complete, imported.receipt),
    ])
}

pub(crate) fn check_in(CheckIn { name, interval_ms, was_unattended }: &CheckIn) -> String {
    let Some(interval) = interval_ms.map(Duration::from_millis).map(humantime::format_duration)
    else {
        return text(&format!("{name} has no check-in to make."));
    };
    let more = if *was_unattended { ", and is no longer unattended" } else { "" };
    text(&format!("{name} has checked in{more}. The next is due within {interval}."))
}

fn budget(tokens: Option<u64>, per: Option<&str>) -> Option<String> {
    Some(number(tokens?) + &per.map(|per| format!(" per {per}")).unwrap_or_default())
}

fn rate(rate: Option<&str>, burst: Option<u64>) -> Option<String> {
    Some(rate?.to_owned() + &burst.map(|it| format!(", burst {}", number(it))).unwrap_or_default())
}

fn state(grant: &Grant) -> String {
    let state = grant.state.as_str();
    match grant.state_from.as_deref() {
        None => state.to_owned(),
        Some("*") => format!("{state} (fleet)"),
        Some(ancestor) => format!("{state} (from {ancestor})"),
    }
}

fn labels(labels: &Labels) -> Option<String> {
    let pairs: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    (!pairs.is_empty()).then(|| pairs.join(", "))
}
