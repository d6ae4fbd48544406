//! The report of who spent what. It is read from the store on a thread of its own.

use std::collections::{BTreeSet, HashMap};

use axum::Json;
use axum::extract::State;
use driver::View;
use jiff::Timestamp;
use ledger::{EvictedGrant, EvictedKey, Grant, GrantId, Ledger, Permission, Principal, Tokens};
use life_cycle::Location;
use model::api::{Code, UsageQuery, UsageReport, UsageTotal};
use model::limits::{FIELD_BYTES, USAGE_GRANTS};
use model::problem::{Result, refuse};
use model::time;
use store::{Reader, UsageRead};

use super::backup::Backups;
use super::caller::Caller;
use super::http::{Answer, Query};
use crate::trail::KEYS_PER_READ;

#[derive(PartialEq, Eq)]
enum By {
    Grant,
    Owner,
    Model,
    Label(String),
}

/// The part of the fleet that a report is about.
#[derive(Clone, Copy)]
struct Tree {
    top: Option<GrantId>,
    /// The highest grant whose labels the caller may see.
    ceiling: Option<GrantId>,
}

/// The grants that spent, and those above them. One whose record has gone is known only by its id.
struct Spenders {
    ledger: Ledger,
    evicted: HashMap<GrantId, EvictedGrant>,
}

pub(super) async fn report(
    State(store): State<Backups>,
    caller: Caller,
    Query(query): Query<UsageQuery>,
) -> Answer<Json<UsageReport>> {
    let under = query.under.clone();
    let look = move |view: &View<'_>, principal: Principal| {
        let named =
            under.map(|name| view.ledger.find(&principal, &name).map(|it| it.id)).transpose()?;
        Ok((view.now, Tree { top: named.or(principal.top()), ceiling: principal.top() }))
    };
    let (now, tree) = caller.read_view(Permission::ReadActivity, look).await?;
    let by = By::parse(query.by.as_deref())?;
    let since = time::before(now, "since", &query.since)?;
    let until = query.until.as_ref().map_or(Ok(now), |until| time::before(now, "until", until))?;
    if since >= until {
        return Err(Code::Invalid
            .because("since must be earlier than until, which by default is now")
            .into());
    }
    // One at a time, since each loads a ledger.
    let store = store.lock_owned().await;
    caller.driver.post_usage().await?;
    let (reader, hours) = (caller.trail.reader(), UsageRead::hours_covering(since, until, now));
    let report = tokio::task::spawn_blocking(move || by.report(&store.0, &*reader, hours, tree));
    Ok(Json(report.await.map_err(|_| driver::unavailable())??))
}

impl By {
    fn parse(text: Option<&str>) -> Result<Self> {
        let text = text.unwrap_or("grant").trim();
        FIELD_BYTES.check("by", text.len())?;
        let (kind, key) = text.split_once([':', '=']).unwrap_or((text, ""));
        Ok(match (kind.trim().to_ascii_lowercase().as_str(), key.trim()) {
            ("grant", "") => Self::Grant,
            ("owner", "") => Self::Owner,
            ("model", "") => Self::Model,
            ("label", key) if !key.is_empty() => Self::Label(key.to_owned()),
            _ => refuse!(Invalid, "by needs grant, owner, model or label:KEY, such as label:team"),
        })
    }

    fn report(
        self,
        store: &Location,
        reader: &dyn Reader,
        hours: std::ops::Range<i64>,
        tree: Tree,
    ) -> Result<UsageReport> {
        // Each is kept apart only if the report needs it.
        let (needs_grant, needs_model) =
            (self != Self::Model || tree.top.is_some(), self == Self::Model);
        let mut totals = HashMap::<(Option<GrantId>, String), Tokens>::new();
        let UsageRead { ledger, hours } =
            store.read_usage(hours, &mut |grant, model, tokens| {
                if totals.len() <= USAGE_GRANTS.count() {
                    let model = if needs_model { model } else { "" };
                    *totals.entry((needs_grant.then_some(grant), model.to_owned())).or_default() +=
                        tokens;
                }
            })?;
        USAGE_GRANTS.check("the number of grants that spent in that span", totals.len())?;
        let spenders = Spenders::find(ledger, reader, totals.keys().filter_map(|it| it.0))?;
        let mut by_key = HashMap::<String, Tokens>::new();
        for ((grant, model), tokens) in totals {
            let is_within =
                |top| grant.is_some_and(|id| spenders.upwards(id).any(|it| it.id == top));
            if tree.top.is_none_or(is_within) {
                let key = grant
                    .filter(|_| !needs_model)
                    .map_or(model, |id| self.key_of(&spenders, id, tree));
                *by_key.entry(key).or_default() += tokens;
            }
        }
        let mut rows =
            Vec::from_iter(by_key.into_iter().map(|(key, Tokens { prompt, output })| {
                let tokens = prompt.saturating_add(output);
                UsageTotal { key, tokens, prompt_tokens: prompt, output_tokens: output }
            }));
        rows.sort_by(|one, other| (other.tokens, &one.key).cmp(&(one.tokens, &other.key)));
        let time = |hour: i64| {
            let nearest = if hour < 0 { Timestamp::MIN } else { Timestamp::MAX };
            Timestamp::from_second(hour * 3600).unwrap_or(nearest)
        };
        let by = match self {
            Self::Grant => "grant".to_owned(),
            Self::Owner => "owner".to_owned(),
            Self::Model => "model".to_owned(),
            Self::Label(key) => format!("label:{key}"),
        };
        Ok(UsageReport { since: time(hours.start), until: time(hours.end), by, rows })
    }

    fn key_of(&self, spenders: &Spenders, id: GrantId, tree: Tree) -> String {
        let grant = spenders.get(id);
        match self {
            Self::Grant | Self::Model => grant.map_or_else(|| format!("id:{id}"), Grant::name),
            Self::Owner => grant.map(|it| it.details.owner.clone()).unwrap_or_default(),
            Self::Label(key) => {
                // An agent labels the children that it delegates, and must not bill another team.
                let above =
                    |it: &&Grant| spenders.get(it.parent.filter(|_| Some(it.id) != tree.ceiling)?);
                let labelled = std::iter::successors(grant, above)
                    .filter_map(|it| Some((it.delegated, it.details.labels.get(key)?)));
                let nearest = labelled.min_by_key(|(is_delegated, _)| *is_delegated);
                nearest.map(|(_, value)| value.clone()).unwrap_or_default()
            }
        }
    }
}

impl Spenders {
    fn find(
        ledger: Ledger,
        reader: &dyn Reader,
        ids: impl Iterator<Item = GrantId>,
    ) -> Result<Self> {
        let mut all = Self { ledger, evicted: HashMap::new() };
        all.look_up(reader, ids)?;
        let above = BTreeSet::from_iter(all.evicted.values().flat_map(|it| &it.path).copied());
        all.look_up(reader, above.into_iter())?;
        Ok(all)
    }

    fn look_up(&mut self, reader: &dyn Reader, ids: impl Iterator<Item = GrantId>) -> Result<()> {
        let keys = Vec::from_iter(ids.filter(|id| self.get(*id).is_none()).map(EvictedKey::Id));
        for keys in keys.chunks(KEYS_PER_READ) {
            self.evicted.extend(reader.evicted(keys)?.into_iter().map(|it| (it.grant.id, it)));
        }
        Ok(())
    }

    fn upwards(&self, id: GrantId) -> impl Iterator<Item = &Grant> {
        std::iter::successors(self.get(id), |it| self.get(it.parent?))
    }

    fn get(&self, id: GrantId) -> Option<&Grant> {
        self.ledger.tree().get(id).or_else(|| Some(&self.evicted.get(&id)?.grant))
    }
}
