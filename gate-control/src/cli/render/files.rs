//! What `apply` does to each grant, and what an import left behind.

use client::import::litellm::Omission;
use model::api::{Applied, ChangedField, Difference, Step};

use super::layout::{paragraphs, table};
use super::{receipt, text};

pub(crate) fn applied(applied: &Applied, is_dry_run: bool) -> String {
    let lines = Vec::from_iter(applied.differences.iter().flat_map(lines).map(|line| text(&line)));
    let count = |step| applied.differences.iter().filter(|it| it.step == step).count();
    let summary = match [Step::Create, Step::Change, Step::Revoke].map(count) {
        [0, 0, 0] if applied.receipt.is_some() => "This was applied before.".to_owned(),
        [0, 0, 0] => "Nothing to change.".to_owned(),
        [new, changed, revoked] if is_dry_run => {
            format!("Dry run: {new} to create, {changed} to change, {revoked} to revoke.")
        }
        [new, changed, revoked] => format!("{new} created, {changed} changed, {revoked} revoked."),
    };
    paragraphs([
        (!lines.is_empty()).then(|| lines.join("\n")),
        applied.receipt.as_ref().map(receipt),
        Some(summary),
    ])
}

/// `answer` is escaped already.
pub(crate) fn with_remarks(
    answer: String,
    omissions: &[Omission],
    keys_file: Option<&str>,
) -> String {
    let rows = omissions.iter().map(|it| [it.name.clone(), it.what.clone()]);
    paragraphs([
        Some(answer),
        (!omissions.is_empty()).then(|| table(["NAME", "NOT CARRIED OVER"], rows)),
        keys_file.map(|path| text(&format!("The new keys are in {path}, and nowhere else."))),
    ])
}

fn lines(Difference { name, step, fields, notes }: &Difference) -> impl Iterator<Item = String> {
    let mark = match step {
        Step::Create => '+',
        Step::Change => '~',
        Step::Revoke => '-',
        Step::Leave => '!',
    };
    let fields = fields.iter().map(move |ChangedField { field, from, to }| {
        let [from, to] = [from, to].map(|it| it.as_deref().unwrap_or("none"));
        match step {
            Step::Create => format!("    {field}: {to}"),
            _ => format!("    {field}: {from} -> {to}"),
        }
    });
    [format!("{mark} {name}")]
        .into_iter()
        .chain(fields)
        .chain(notes.iter().map(|it| format!("    ({it})")))
}
