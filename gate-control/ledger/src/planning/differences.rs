//! How a grant changes, field by field, in the words of a file.

use model::api::ChangedField;

use crate::Grant;

type Show = fn(&Grant) -> Option<String>;

const FIELDS: [(&str, Show); 13] = [
    ("owner", |it| Some(it.details.owner.clone())),
    ("purpose", |it| it.details.purpose.clone()),
    ("models", |it| list(it.details.models.iter().cloned())),
    ("labels", |it| list(it.details.labels.iter().map(|(key, value)| format!("{key}={value}")))),
    ("budget", |it| Some(it.budget?.to_string())),
    ("per", |it| Some(it.limits.period?.to_string())),
    ("warn_at", |it| Some(format!("{}%", it.limits.warn_at?))),
    ("rate", |it| Some(it.limits.rate?.to_string())),
    ("burst", |it| {
        Some(it.limits.rate.filter(|it| it.burst != it.usual_burst())?.burst.to_string())
    }),
    ("check_in", |it| Some(format!("{:?}", it.limits.check_in?))),
    ("expires", |it| Some(format!("{:.0}", it.expires_at?))),
    ("review", |it| Some(format!("{:.0}", it.review?.at))),
    ("paused", |it| it.paused.then(|| "true".to_owned())),
];

pub(super) fn between([before, after]: [Option<&Grant>; 2]) -> Vec<ChangedField> {
    let changed = FIELDS.into_iter().filter_map(|(field, show)| {
        let (from, to) = (before.and_then(show), after.and_then(show));
        (from != to).then(|| ChangedField { field: field.to_owned(), from, to })
    });
    changed.collect()
}

fn list(items: impl Iterator<Item = String>) -> Option<String> {
    Some(Vec::from_iter(items).join(", ")).filter(|it| !it.is_empty())
}
