//! Why a gate cannot connect, and why a key is refused.

use lab::verify::{self, Finding};
use model::api::Explanation;

use super::layout::{fields, or_dash, table};
use crate::cli::doctor::Check;

pub(in crate::cli) fn checks(checks: &[Check]) -> String {
    let row = |it: &Check| {
        let result = if it.ok { "ok" } else { "FAILED" };
        [or_dash(it.url.clone()), it.check.to_owned(), result.to_owned(), it.detail.clone()]
    };
    table(["URL", "CHECK", "RESULT", "DETAIL"], checks.iter().map(row))
}

pub(crate) fn explanation(it: &Explanation) -> String {
    let stale = &it.gates_without_lease;
    fields([
        (
            "Verdict",
            Some(it.reason.as_ref().map_or("allowed".to_owned(), |it| format!("refused: {it}"))),
        ),
        (
            "Grant",
            it.grant.as_ref().map(|grant| format!("{}, owned by {}", grant.name, grant.owner)),
        ),
        ("Why", Some(it.cause.clone())),
        (
            "Stale",
            (!stale.is_empty()).then(|| {
                format!("These gates have no lease, and refuse every key: {}", stale.join(", "))
            }),
        ),
    ])
}

pub(crate) fn findings(checks: &[verify::Check]) -> String {
    let row = |it: &verify::Check| {
        let (outcome, detail) = match &it.finding {
            Finding::Passed(detail) => ("passed", detail),
            Finding::Violated(detail) => ("VIOLATED", detail),
            Finding::Unproven(detail) => ("UNPROVEN", detail),
        };
        [it.check.to_owned(), outcome.to_owned(), detail.clone()]
    };
    table(["CHECK", "OUTCOME", "SEEN"], checks.iter().map(row))
}
