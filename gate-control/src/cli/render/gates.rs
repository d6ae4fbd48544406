//! The fleet's switches, its gates, and what the observers among them would have refused.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use model::api::{Fleet, Gate, GateCounts, Observation, Pause};

use super::layout::{count, number, or_dash, paragraphs, table, time};
use super::text;

pub(crate) fn gates(gates: &[Gate], fleet: Option<&Fleet>) -> String {
    let rows = gates.iter().map(|gate| {
        [
            gate.gate.clone(),
            gate.state.clone() + if gate.observes { ", OBSERVING" } else { "" },
            if gate.connected { "yes" } else { "no" }.to_owned(),
            or_dash(gate.revision.map(|revision| revision.to_string())),
            or_dash(gate.lease_age_ms.map(|ms| format!("{} ms ago", number(ms)))),
            number(gate.lent),
            or_dash(gate.token.clone()),
            gate.id.clone(),
        ]
    });
    let header = ["GATE", "STATE", "CONNECTED", "REVISION", "LAST LEASE", "LENT", "TOKEN", "ID"];
    let list = if gates.is_empty() { "No gates.".to_owned() } else { table(header, rows) };
    paragraphs([fleet.map(switches), Some(list), troubles(gates), observations(gates)])
}

/// The fleet in one line, and then each pause and each warning.
pub(super) fn switches(fleet: &Fleet) -> String {
    let Fleet {
        paused,
        version,
        lease_ms,
        revision,
        gates: GateCounts { live, enforcing, in_trouble, observing },
        ..
    } = *fleet;
    let switch = if paused { "PAUSED" } else { "running" };
    let mut lines = vec![
        format!("Fleet {switch} (version {version}); lease {lease_ms} ms; revision {revision}"),
        format!("Gates: {live} live, {in_trouble} in trouble, {observing} only observing"),
    ];
    if enforcing == 0 && in_trouble > 0 {
        lines.push("NO ENFORCING GATE IS LIVE, so their engines refuse everything.".to_owned());
    }
    lines.extend(fleet.pauses.iter().map(|Pause { model, cause, .. }| {
        let cause = cause.describe().map(|it| format!(" ({it})")).unwrap_or_default();
        match model {
            Some(model) => {
                format!("Model {model} is PAUSED until `haltgate resume --model {model}`{cause}")
            }
            None => format!("The fleet is PAUSED until `haltgate resume --all`{cause}"),
        }
    }));
    Vec::from_iter(lines.iter().map(|line| text(line))).join("\n")
}

pub(super) fn troubles(gates: &[Gate]) -> Option<String> {
    let troubled = gates.iter().filter(|gate| gate.state != "live");
    let rows = Vec::from_iter(troubled.map(|it| {
        [
            it.gate.clone(),
            it.state.clone(),
            or_dash(it.state_since.map(time)),
            or_dash(it.state_detail.clone()),
        ]
    }));
    (!rows.is_empty()).then(|| table(["GATE IN TROUBLE", "STATE", "SINCE", "DETAIL"], rows))
}

/// Added up over the observers, if there are any.
fn observations(gates: &[Gate]) -> Option<String> {
    let observers =
        Some(gates.iter().filter(|it| it.observes).count() as u64).filter(|it| *it > 0)?;
    let mut totals = BTreeMap::<_, u64>::new();
    for Observation { reason, grant, model, requests } in
        gates.iter().flat_map(|it| &it.would_refuse)
    {
        let total = totals.entry((reason, grant, model)).or_default();
        *total = total.saturating_add(*requests);
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|(_, requests)| Reverse(*requests));
    let rows = totals.into_iter().map(|((reason, grant, model), requests)| {
        [reason.clone(), or_dash(grant.clone()), or_dash(model.clone()), number(requests)]
    });
    let found = match rows.len() {
        0 => "No request would have been refused so far.".to_owned(),
        _ => table(["WOULD REFUSE AS", "GRANT", "MODEL", "REQUESTS"], rows),
    };
    Some(format!("Nothing is enforced on {}.\n\n{found}", count(observers, "observing gate")))
}
