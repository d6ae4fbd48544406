//! Adds up who spent what.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use jiff::Timestamp;
use ledger::{EvictedGrant, EvictedKey, Grant, GrantId, Ledger, Tokens};
use life_cycle::Location;
use model::api::{UsageQuery, UsageReport, UsageTotal};
use model::limits::{FIELD_BYTES, USAGE_GRANTS};
use model::problem::{Result, refuse};
use model::time;
use store::{Reader, UsageRead};

use crate::trail::KEYS_PER_READ;

const MOST_TOP_KEYS: usize = 100;

pub(super) struct Terms {
    by: By,
    hours: Range<i64>,
    /// The length of a row's period, if rows have one.
    every_hours: Option<i64>,
    top_keys: Option<usize>,
    tree: Tree,
}

/// By the first hour of the row's period, and its key.
type Rows = HashMap<(Option<i64>, String), Tokens>;

#[derive(PartialEq, Eq)]
enum By {
    Grant,
    Owner,
    Model,
    Team,
    Label(String),
}

/// The part of the fleet that a report is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tree {
    pub(super) top: Option<GrantId>,
    /// The highest grant whose labels the caller may see.
    pub(super) ceiling: Option<GrantId>,
}

/// The grants that spent, and those above them. One whose record has gone is known only by its id.
struct Spenders {
    ledger: Ledger,
    evicted: HashMap<GrantId, EvictedGrant>,
}

impl Terms {
    pub(super) fn new(query: &UsageQuery, tree: Tree, now: Timestamp) -> Result<Self> {
        let by = By::parse(query.by.as_deref())?;
        let since = time::before(now, "since", &query.since)?;
        let until =
            query.until.as_ref().map_or(Ok(now), |until| time::before(now, "until", until))?;
        if since >= until {
            refuse!(Invalid, "since must be earlier than until, which by default is now");
        }
        let every_hours =
            match query.every.as_ref().map(|it| it.trim().to_ascii_lowercase()).as_deref() {
                None => None,
                Some("hour" | "hourly" | "1h") => Some(1),
                Some("day" | "daily" | "1d") => Some(24),
                Some(_) => refuse!(Invalid, "every needs hour or day"),
            };
        if query.top.is_some_and(|top| !(1..=MOST_TOP_KEYS).contains(&top)) {
            refuse!(Invalid, "top must be from 1 to {MOST_TOP_KEYS}");
        }
        Ok(Self {
            by,
            hours: UsageRead::hours_covering(since, until, now),
            every_hours,
            top_keys: query.top,
            tree,
        })
    }

    pub(super) fn report(&self, store: &Location, reader: &dyn Reader) -> Result<UsageReport> {
        let (mut rows, hours) = self.add_up(store, reader)?;
        if let Some(most) = self.top_keys {
            rows = keep_largest(rows, most);
        }
        let time = |hour: i64| {
            let nearest = if hour < 0 { Timestamp::MIN } else { Timestamp::MAX };
            Timestamp::from_second(hour * 3600).unwrap_or(nearest)
        };
        let mut rows =
            Vec::from_iter(rows.into_iter().map(|((hour, key), Tokens { prompt, output })| {
                let (start, tokens) = (hour.map(time), prompt.saturating_add(output));
                UsageTotal { key, start, tokens, prompt_tokens: prompt, output_tokens: output }
            }));
        rows.sort_by(|one, other| {
            (one.start, other.tokens, &one.key).cmp(&(other.start, one.tokens, &other.key))
        });
        Ok(UsageReport {
            since: time(hours.start),
            until: time(hours.end),
            by: self.by.name(),
            rows,
        })
    }

    /// A grant with the same key, or none if it is outside the tree. So a chart's totals follow its
    /// teams, and not every grant in every hour. One that has left memory is looked up later.
    fn stand_in(&self, ledger: &Ledger, id: GrantId) -> Option<GrantId> {
        let (tree, top) = (ledger.tree(), self.tree.top);
        if tree.get(id).is_some() && top.is_some_and(|top| !tree.is_within(id, top)) {
            return None;
        }
        let team = tree.ancestors(id).take_while(|it| Some(it.id) != top).last();
        Some(team.filter(|_| matches!(self.by, By::Team | By::Model)).map_or(id, |it| it.id))
    }

    /// With the hours that the store still has.
    fn add_up(&self, store: &Location, reader: &dyn Reader) -> Result<(Rows, Range<i64>)> {
        let Self { by, tree, .. } = self;
        // Each is kept apart only if the report needs it.
        let (needs_grant, needs_model) = (*by != By::Model || tree.top.is_some(), *by == By::Model);
        let mut totals = HashMap::<(Option<i64>, Option<GrantId>, String), Tokens>::new();
        let mut stand_ins = HashMap::new();
        let UsageRead { ledger, hours } =
            store.read_usage(self.hours.clone(), &mut |ledger, hour, grant, model, tokens| {
                let grant = match self.every_hours {
                    Some(_) => {
                        *stand_ins.entry(grant).or_insert_with(|| self.stand_in(ledger, grant))
                    }
                    None => Some(grant),
                };
                if let Some(grant) = grant
                    && totals.len() <= USAGE_GRANTS.count()
                {
                    let period = self.every_hours.map(|length| hour - hour.rem_euclid(length));
                    let model = if needs_model { model } else { "" };
                    *totals
                        .entry((period, needs_grant.then_some(grant), model.to_owned()))
                        .or_default() += tokens;
                }
            })?;
        USAGE_GRANTS
            .check("the number of grants that spent, over that span's rows", totals.len())?;
        let grants = BTreeSet::from_iter(totals.keys().filter_map(|it| it.1));
        let spenders = Spenders::find(ledger, reader, grants.iter().copied())?;
        let is_within =
            |id: &GrantId| tree.top.is_none_or(|top| spenders.upwards(*id).any(|it| it.id == top));
        let keys =
            grants.into_iter().filter(is_within).map(|id| (id, by.key_of(&spenders, id, *tree)));
        let (keys, mut rows) = (HashMap::<_, _>::from_iter(keys), Rows::new());
        for ((period, grant, model), tokens) in totals {
            let key = match grant.map(|id| keys.get(&id)) {
                Some(None) => continue,
                Some(Some(key)) if !needs_model => key.clone(),
                _ => model,
            };
            *rows.entry((period, key)).or_default() += tokens;
        }
        Ok((rows, hours))
    }
}

/// Adds the rows of all other keys to those of the empty key.
fn keep_largest(rows: Rows, most: usize) -> Rows {
    let mut totals = HashMap::<&str, Tokens>::new();
    for ((_, key), tokens) in rows.iter().filter(|((_, key), _)| !key.is_empty()) {
        *totals.entry(key).or_default() += *tokens;
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|(key, it)| (Reverse(it.prompt.saturating_add(it.output)), *key));
    let (largest, mut kept) =
        (HashSet::<_>::from_iter(totals.iter().take(most).map(|it| it.0)), Rows::new());
    for ((period, key), tokens) in &rows {
        let key = largest.get(key.as_str()).copied().unwrap_or_default();
        *kept.entry((*period, key.to_owned())).or_default() += *tokens;
    }
    kept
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
            ("team", "") => Self::Team,
            ("label", key) if !key.is_empty() => Self::Label(key.to_owned()),
            _ => refuse!(
                Invalid,
                "by needs grant, owner, model, team or label:KEY, such as label:team"
            ),
        })
    }

    fn name(&self) -> String {
        match self {
            Self::Grant => "grant".to_owned(),
            Self::Owner => "owner".to_owned(),
            Self::Model => "model".to_owned(),
            Self::Team => "team".to_owned(),
            Self::Label(key) => format!("label:{key}"),
        }
    }

    fn key_of(&self, spenders: &Spenders, id: GrantId, tree: Tree) -> String {
        let grant = spenders.get(id);
        match self {
            Self::Grant | Self::Model => grant.map_or_else(|| format!("id:{id}"), Grant::name),
            Self::Team => {
                let below_top = spenders.upwards(id).take_while(|it| Some(it.id) != tree.top);
                below_top.last().or(grant).map(Grant::name).unwrap_or_default()
            }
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
