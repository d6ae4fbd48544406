//! Which entries a query asks for, and the keys under which the index has them.

use std::ops::RangeInclusive;

use driver::View;
use jiff::{SignedDuration, Timestamp};
use ledger::{Entry, Event, GrantId, Permission, Principal, TrailKey};
use model::api::{AuditQuery, Role};
use model::problem::{Result, refuse};
use model::time;

use crate::api::caller::Caller;
use crate::trail::Names;

/// How far entries' times may be out of order, since replicas' wall clocks differ and are stepped.
const CLOCK_MARGIN: SignedDuration = SignedDuration::from_secs(10);

pub(super) struct Filter<'a> {
    pub(super) head: u64,
    pub(super) sees_digests: bool,
    /// That of a confined token.
    pub(super) top: Option<GrantId>,
    times: RangeInclusive<Timestamp>,
    subject: Option<Subject>,
    actor: Option<&'a str>,
    /// Empty for any.
    kinds: Vec<&'static str>,
    shows_routine: bool,
}

/// The grant whose history is wanted.
struct Subject {
    id: GrantId,
    /// What it inherits events from: its ancestors, and `None` for the fleet.
    above: Vec<Option<GrantId>>,
    created_at: Timestamp,
}

impl<'a> Filter<'a> {
    pub(super) async fn new(caller: &Caller, query: &'a AuditQuery) -> Result<Self> {
        let named = query.grant.clone();
        let look = move |view: &View<'_>, principal| {
            let find =
                |name: String| view.ledger.find(&principal, &name).map(|it| (it.id, it.created_at));
            let grant = named.map(find);
            Ok((view.head.0, view.now, principal, grant))
        };
        let (head, now, principal, grant) =
            caller.read_view(Permission::ReadActivity, look).await?;
        let grant = match grant.zip(query.grant.as_ref()) {
            Some((Err(absent), name)) => {
                Some(caller.find_evicted(name, absent).await.map(|it| (it.id, it.created_at))?)
            }
            found => found.and_then(|(grant, _)| grant.ok()),
        };
        let subject = match grant {
            Some((id, created_at)) => {
                let names = caller.trail.names(&caller.driver, [id].into()).await?;
                let above = names.ancestors_of(id).map(Some).chain([None]).collect();
                Some(Subject { id, above, created_at })
            }
            None => principal.top().map(|id| Subject { id, above: Vec::new(), created_at: now }),
        };
        let time = |field, text: &Option<String>| {
            text.as_ref().map(|text| time::before(now, field, text)).transpose()
        };
        let (since, until) = (time("since", &query.since)?, time("until", &query.until)?);
        Ok(Self {
            head,
            sees_digests: matches!(principal, Principal::Token { role: Role::Admin, .. }),
            top: principal.top(),
            times: since.unwrap_or(Timestamp::MIN)..=until.unwrap_or(Timestamp::MAX),
            subject,
            actor: query.actor.as_deref(),
            kinds: query.kind.as_deref().map(kinds).transpose()?.unwrap_or_default(),
            shows_routine: query.usage || query.kind.is_some(),
        })
    }

    /// Every entry that passes has one of these, if there are any.
    pub(super) fn keys(&self) -> Vec<TrailKey> {
        match &self.subject {
            Some(Subject { id, above, .. }) => above
                .iter()
                .copied()
                .map(TrailKey::inherited)
                .chain([TrailKey::grant(*id)])
                .collect(),
            None => self.kinds.iter().copied().map(TrailKey::kind).collect(),
        }
    }

    pub(super) fn creates_subject(&self, entry: &Entry) -> bool {
        let subject = self.subject.as_ref().map(|it| it.id);
        entry
            .changes
            .iter()
            .any(|it| matches!(it.event, Event::Created { grant, .. } if Some(grant) == subject))
    }

    /// Whether no earlier entry can be within the span either.
    pub(super) fn is_long_before(&self, entry: &Entry) -> bool {
        self.times.start().duration_since(entry.header.at) > CLOCK_MARGIN
    }

    /// After an entry of this time, none can be within the span.
    pub(super) fn latest_time(&self) -> Timestamp {
        self.times.end().checked_add(CLOCK_MARGIN).unwrap_or(Timestamp::MAX)
    }

    /// Drops the entry's events about other grants, and says whether what is left is wanted.
    pub(super) fn narrow(&self, names: &Names, entry: &mut Entry, actor: &str) -> bool {
        if let Some(Subject { id, above, created_at }) = &self.subject {
            let (existed, is_planned) = (
                created_at.duration_since(entry.header.at) <= CLOCK_MARGIN,
                entry.plan().is_some_and(|it| it.top.contains(id)),
            );
            entry.changes.retain(|change| {
                let (event, grant) = (&change.event, change.event.grant());
                grant.map_or(is_planned, |grant| names.is_within(grant, *id))
                    || (existed && event.is_inherited() && above.contains(&grant))
            });
            if entry.changes.is_empty() {
                return false;
            }
        }
        let events = || entry.changes.iter().map(|change| &change.event);
        let is_actor = |wanted| {
            actor == wanted || actor.split_once(':').is_some_and(|(_, name)| name == wanted)
        };
        let is_routine =
            |event: &Event| matches!(event, Event::Accounted { .. } | Event::Evicted { .. });
        self.times.contains(&entry.header.at)
            && self.actor.is_none_or(is_actor)
            && (self.kinds.is_empty()
                || events().flat_map(Event::kinds).any(|it| self.kinds.contains(&it)))
            && (self.shows_routine || !events().all(is_routine))
    }
}

/// The kind of that name or, if there is none, all that begin with it. So a verb finds its event.
fn kinds(typed: &str) -> Result<Vec<&'static str>> {
    let wanted = typed.trim().to_ascii_lowercase().replace([' ', '-'], "_");
    if let Some(kind) = Event::all_kinds().find(|kind| *kind == wanted) {
        return Ok(vec![kind]);
    }
    let found = Vec::from_iter(Event::all_kinds().filter(|kind| kind.starts_with(&wanted)));
    if found.is_empty() {
        let mut all = Vec::from_iter(Event::all_kinds());
        all.sort_unstable();
        refuse!(Invalid, "there is no such kind of event; the kinds are {}", all.join(", "));
    }
    Ok(found)
}
