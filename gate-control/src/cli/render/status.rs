//! What needs attention.

use model::api::{ApprovalStats, Cause, Fleet, GrantConcern, Overview, Spender};

use super::gates::{switches, troubles};
use super::layout::{count, number, or_dash, paragraphs, table};

pub(crate) fn status(overview: &Overview, fleet: &Fleet, approvals: &ApprovalStats) -> String {
    let Overview { tokens_per_second, spenders, concerns, concern_count, gates_in_trouble } =
        overview;
    let ApprovalStats { waiting, mine, .. } = *approvals;
    let spender = |Spender { tokens_per_second, grant }: &Spender| {
        [
            grant.name.clone(),
            format!("{tokens_per_second:.1}"),
            grant.owner.clone(),
            grant.state.as_str().to_owned(),
        ]
    };
    let concern = |GrantConcern { concern, grant }: &GrantConcern| {
        let left = grant.remaining.map(|left| format!("{} left", count(left, "token")));
        let cause = grant.state_cause.as_ref().and_then(Cause::describe);
        [
            grant.name.clone(),
            concern.as_str().to_owned(),
            or_dash(cause),
            or_dash(grant.state_detail.clone().or(left)),
        ]
    };
    let unlisted = concern_count.saturating_sub(concerns.len() as u64);
    paragraphs([
        Some(switches(fleet)),
        troubles(gates_in_trouble),
        Some(match spenders.is_empty() {
            true => "Nothing has been spent in the last ten seconds.".to_owned(),
            false => format!("Spending {tokens_per_second:.1} tokens a second.\n{}", table(["FASTEST", "TOKENS/S", "OWNER", "STATE"], spenders.iter().map(spender))),
        }),
        (!concerns.is_empty()).then(|| table(["NEEDS ATTENTION", "BECAUSE", "WHEN", "DETAIL"], concerns.iter().map(concern))),
        (unlisted > 0).then(|| format!("And {} more. `haltgate grant list --state` lists them.", number(unlisted))),
        (waiting > 0).then(|| format!("Waiting for a decision: {}, {} for you. `haltgate approval list --mine` lists yours.", count(waiting, "request"), number(mine))),
    ])
}
