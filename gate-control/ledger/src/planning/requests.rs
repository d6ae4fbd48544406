//! The actions that would make one grant as its row says. What a row leaves out stays as it is.

use jiff::Timestamp;
use model::api::{Action, ActionRequest, ApplyOptions, ImportRow, Labels, NewGrant, Removable};
use model::problem::Result;
use model::spending::{self, Period, Rate};
use model::{text, time};

use crate::Grant;

#[derive(Default)]
pub(super) struct Wanted {
    pub(super) actions: Vec<(Action, ActionRequest)>,
    /// See [`Difference::notes`](model::api::Difference::notes).
    pub(super) notes: Vec<String>,
}

pub(super) fn wanted(
    grant: &Grant,
    row: &ImportRow,
    options: ApplyOptions,
    now: Timestamp,
) -> Result<Wanted> {
    let (mut wanted, new, plain) = (Wanted::default(), &row.grant, ActionRequest::default);
    let edit = edit(grant, row, options.prune)?;
    if edit != plain() {
        wanted.actions.push((Action::Edit, edit));
    }
    if let Some(owner) = new.owner.clone().filter(|it| it.trim() != grant.details.owner) {
        wanted.actions.push((Action::Transfer, ActionRequest { owner: Some(owner), ..plain() }));
    }
    let mut unless_held = |state: Option<&str>, action, request| match state {
        Some(state) if !options.revive => {
            wanted.notes.push(format!("it stays {state}, without --revive"))
        }
        _ => wanted.actions.push((action, request)),
    };
    if let Some(expires) = expiry(grant, row, now)? {
        let request = ActionRequest { expires: Some(expires), ..plain() };
        unless_held(grant.expired.then_some("expired"), Action::Extend, request);
    }
    if let Some(review) = review(grant, row, now)? {
        let request = ActionRequest { review: Some(review), ..plain() };
        unless_held(grant.review_due.then_some("due for review"), Action::Renew, request);
    }
    match (grant.paused, new.paused) {
        (true, false) => unless_held(Some("paused"), Action::Resume, plain()),
        (false, true) => unless_held(None, Action::Pause, plain()),
        _ => {}
    }
    // The row's may be one that leaked, and was rotated away.
    if new
        .key_sha256
        .as_ref()
        .is_some_and(|it| !it.trim().eq_ignore_ascii_case(&grant.digest.to_string()))
    {
        wanted.notes.push("it has another key, which it keeps".to_owned());
    }
    Ok(wanted)
}

/// Only the fields that differ.
fn edit(grant: &Grant, row: &ImportRow, prunes: bool) -> Result<ActionRequest> {
    let (new, details, limits) = (&row.grant, &grant.details, grant.limits);
    let removes = |field| row.remove.contains(&field);
    let mut models = text::models(&new.models)?;
    models.sort();
    models.dedup();
    let has_models = !models.is_empty() || removes(Removable::Models);
    let purpose = text::prose("the purpose", new.purpose.as_deref())?;
    let pace = |rate: Rate| (rate.tokens, rate.seconds);
    let rate = |text: &str| Rate::parse(text).map(pace);
    let rate = limit(&new.rate, removes(Removable::Rate), limits.rate.map(pace), rate)?;
    Ok(ActionRequest {
        models: Some(models).filter(|it| has_models && *it != details.models),
        labels: labels(grant, new, prunes)?,
        purpose: purpose.filter(|it| Some(it) != details.purpose.as_ref()),
        budget: new.budget.filter(|it| Some(*it) != grant.budget),
        unlimited: removes(Removable::Budget) && grant.budget.is_some(),
        per: limit(&new.per, removes(Removable::Per), limits.period, Period::parse)?,
        warn_at: new.warn_at.filter(|it| Some(*it) != limits.warn_at),
        // Another rate would bring its own burst.
        burst: new
            .burst
            .filter(|it| rate.is_some() || Some(*it) != limits.rate.map(|rate| rate.burst)),
        rate,
        check_in: limit(
            &new.check_in,
            removes(Removable::CheckIn),
            limits.check_in,
            spending::check_in,
        )?,
        ..ActionRequest::default()
    })
}

fn labels(grant: &Grant, new: &NewGrant, prunes: bool) -> Result<Labels> {
    let (before, mut labels) = (&grant.details.labels, text::labels(&new.labels)?);
    for key in before.keys().filter(|_| prunes) {
        labels.entry(key.clone()).or_default();
    }
    labels.retain(|key, value| before.get(key) != Some(value));
    Ok(labels)
}

/// The text that changes a limit, if it is to change.
fn limit<T: PartialEq>(
    text: &Option<String>,
    removes: bool,
    before: Option<T>,
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Option<String>> {
    let Some(text) = text.as_deref().or(removes.then_some("none")) else { return Ok(None) };
    let after = (!spending::is_off(text)).then(|| parse(text)).transpose()?;
    Ok((after != before).then(|| text.to_owned()))
}

/// A duration is counted once, or each run of the file would put the expiry off.
fn expiry(grant: &Grant, row: &ImportRow, now: Timestamp) -> Result<Option<String>> {
    let Some(text) = deadline(&row.grant.expires, row, Removable::Expires) else { return Ok(None) };
    let differs = match When::of("expires", text, now)? {
        When::Never => grant.expires_at.is_some(),
        When::At(time) => grant.expires_at != Some(time),
        When::After(_) => grant.expires_at.is_none() || grant.expired,
    };
    Ok(differs.then(|| text.to_owned()))
}

/// A date that has passed was that of an earlier review.
fn review(grant: &Grant, row: &ImportRow, now: Timestamp) -> Result<Option<String>> {
    let Some(text) = deadline(&row.grant.review, row, Removable::Review) else { return Ok(None) };
    let differs = match When::of("review", text, now)? {
        When::Never => grant.review.is_some(),
        When::At(time) => time > now && grant.review.is_none_or(|it| it.at != time),
        When::After(every) => grant.review_due || grant.review.is_none_or(|it| it.every != every),
    };
    Ok(differs.then(|| text.to_owned()))
}

fn deadline<'a>(text: &'a Option<String>, row: &ImportRow, field: Removable) -> Option<&'a str> {
    text.as_deref().or(row.remove.contains(&field).then_some("never"))
}

enum When {
    Never,
    At(Timestamp),
    After(jiff::SignedDuration),
}

impl When {
    fn of(field: &str, text: &str, now: Timestamp) -> Result<Self> {
        if spending::is_off(text) {
            return Ok(Self::Never);
        }
        let [later, earlier] = [time::after(now, field, text)?, time::before(now, field, text)?];
        Ok(if later == earlier { Self::At(later) } else { Self::After(later.duration_since(now)) })
    }
}
