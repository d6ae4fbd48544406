//! LiteLLM's keys and teams as grants. It keeps a key's SHA-256, as a grant does, so keys go on working.
//!
//! A team becomes a root, and its keys its children. Nothing is made wider than it was without a word:
//! each setting that has no equivalent is listed.

mod export;

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use model::api::{ImportRow, Labels, NewGrant, Problem};
use model::ids::Digest;
use model::limits::{DOCUMENT_BYTES, NAME_BYTES};
use model::text_file::decode;
use model::{text, time};
use serde::Serialize;

use self::export::Record;
use super::columns::digest;
use super::{Rows, in_row, quote, times};

/// The fields that become part of a grant.
const KEPT: [&str; 13] = [
    "token",
    "token_id",
    "key_alias",
    "user_id",
    "user_email",
    "team_id",
    "team_alias",
    "models",
    "expires",
    "blocked",
    "tpm_limit",
    "tpd_limit",
    "key",
];
/// Those that only record what has happened. Any other is listed, a newer LiteLLM's too.
const BOOKKEEPING: [&str; 17] = [
    "key_name",
    "soft_budget_cooldown",
    "budget_reset_at",
    "created_at",
    "created_by",
    "updated_at",
    "updated_by",
    "settings_updated_at",
    "last_active",
    "rotation_count",
    "last_rotation_at",
    "key_rotation_at",
    "last_refreshed_at",
    "api_key",
    "keys",
    "keys_count",
    "members_count",
];
const EVERY_MODEL: [&str; 3] = ["*", "all-proxy-models", "all-team-models"];
/// The team of its own console's sessions.
const SESSIONS: &str = "litellm-dashboard";

#[derive(Debug, Default)]
pub struct Converted {
    pub rows: Vec<ImportRow>,
    pub not_carried_over: Vec<Omission>,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Omission {
    pub name: String,
    pub what: String,
}

struct Converter {
    now: Timestamp,
    rows: Rows,
    omissions: Vec<Omission>,
    /// By LiteLLM's id.
    teams: BTreeMap<String, NewGrant>,
    names: HashSet<String>,
}

/// `keys` and `teams` are the contents of two files.
pub fn convert(keys: &[u8], teams: Option<&[u8]>, now: Timestamp) -> Result<Converted, Problem> {
    let read = |bytes: &[u8], id| {
        DOCUMENT_BYTES.check("the file", bytes.len())?;
        let mut records = export::records(&decode(bytes)?, id)?;
        // So that the same record gets a name each time, whatever the order of the export.
        records.sort_by_cached_key(|it| (it.text("created_at"), it.text(id)));
        Ok::<_, Problem>(records)
    };
    let (rows, omissions, names) = Default::default();
    let mut converter = Converter { now, rows, omissions, teams: BTreeMap::new(), names };
    let about_teams =
        |problem: Problem| problem.code.because(format!("in the file of teams, {problem}"));
    for team in
        teams.map(|it| read(it, "team_id")).transpose().map_err(about_teams)?.unwrap_or_default()
    {
        converter.add_team(&team).map_err(about_teams)?;
    }
    for key in read(keys, "token")? {
        converter.add_key(&key)?;
    }
    Ok(Converted { rows: converter.rows.finish()?, not_carried_over: converter.omissions })
}

impl Converter {
    fn add_team(&mut self, team: &Record) -> Result<(), Problem> {
        let grant = self.new_team(team);
        let grant = self.with_limits(grant, team, None).map_err(|fault| in_row(team.row, fault))?;
        self.keep_team(team, grant)
    }

    fn add_key(&mut self, key: &Record) -> Result<(), Problem> {
        let (team_id, token) = (key.text("team_id"), key.text("token").unwrap_or_default());
        let key_sha256 = match token.starts_with("sk-") {
            true => Digest::of(&token).to_string(),
            false => digest(&token).map_err(|_| in_row(key.row, "its token is no SHA-256"))?,
        };
        let (alias, fallback) = (key.text("key_alias"), format!("key-{}", &key_sha256[..8]));
        let expires = key.text("expires").map(|it| expiry(&it)).transpose();
        let expires = expires.map_err(|fault| in_row(key.row, fault))?.flatten();
        let left_out = match expires {
            _ if team_id.as_deref() == Some(SESSIONS) => {
                Some("it is a session of LiteLLM's console".to_owned())
            }
            Some(at) if at <= self.now => Some(format!("it expired at {at:.0}")),
            _ => None,
        };
        if let Some(why) = left_out {
            self.omit(&alias.unwrap_or(fallback), format!("the whole key: {why}"));
            return Ok(());
        }
        if team_id.as_ref().is_some_and(|id| !self.teams.contains_key(id)) {
            let team = self.new_team(key);
            self.omit(
                &team.name,
                "the team's own models, limits and block: give its record with --teams",
            );
            self.keep_team(key, team)?;
        }
        let team = team_id.and_then(|id| self.teams.get(&id).cloned());
        let user = key.text("user_email").or_else(|| key.text("user_id"));
        let grant = NewGrant {
            name: self.free_name(team.as_ref(), alias.as_deref(), &fallback),
            owner: user.or_else(|| team.is_none().then(|| "litellm".to_owned())),
            purpose: alias,
            expires: expires.map(|at| at.to_string()),
            key_sha256: Some(key_sha256),
            ..NewGrant::default()
        };
        let grant =
            self.with_limits(grant, key, team.as_ref()).map_err(|fault| in_row(key.row, fault))?;
        self.rows.push(ImportRow { row: key.row, grant, remove: Vec::new() })
    }

    fn new_team(&mut self, record: &Record) -> NewGrant {
        let (id, alias) = (record.text("team_id").unwrap_or_default(), record.text("team_alias"));
        let fallback = format!("team-{}", &Digest::of(&id).to_string()[..8]);
        let name = self.free_name(None, Some(alias.as_ref().unwrap_or(&id)), &fallback);
        let labels = Labels::from([("team".to_owned(), name.clone())]);
        NewGrant { name, owner: alias.or(Some(id)), labels, ..NewGrant::default() }
    }

    fn keep_team(&mut self, record: &Record, grant: NewGrant) -> Result<(), Problem> {
        self.teams.insert(record.text("team_id").unwrap_or_default(), grant.clone());
        self.rows.push(ImportRow { row: record.row, grant, remove: Vec::new() })
    }

    /// A whole path, from as much of the alias as a name can hold.
    fn free_name(
        &mut self,
        team: Option<&NewGrant>,
        alias: Option<&str>,
        fallback: &str,
    ) -> String {
        let words = alias
            .unwrap_or_default()
            .split(|c: char| !c.is_ascii_alphanumeric() && !"._-@+".contains(c));
        let words = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
        let mut stem = words.trim_start_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned();
        stem.truncate(NAME_BYTES.count() - fallback.len() - 1);
        let path = |segment: &str| {
            team.map_or_else(|| segment.to_owned(), |team| format!("{}/{segment}", team.name))
        };
        let name = match path(&stem) {
            _ if stem.is_empty() => path(fallback),
            taken if self.names.contains(&taken) => format!("{taken}-{fallback}"),
            free => free,
        };
        self.names.insert(name.clone());
        name
    }

    /// A key's own limit above its team's never bound it, so the team's stands for it.
    fn with_limits(
        &mut self,
        mut grant: NewGrant,
        record: &Record,
        team: Option<&NewGrant>,
    ) -> Result<NewGrant, String> {
        let (name, above) = (grant.name.clone(), team.cloned().unwrap_or_default());
        grant.paused = record.flag("blocked")?;
        match record.tokens("tpm_limit")? {
            Some(0) => {
                grant.paused = true;
                self.omit(&name, "tpm_limit = 0, so it is paused");
            }
            Some(rate) if above.rate.as_deref().and_then(per_minute).is_none_or(|it| rate < it) => {
                grant.rate = Some(format!("{rate}/min"));
            }
            _ => {}
        }
        grant.budget =
            record.tokens("tpd_limit")?.filter(|own| above.budget.is_none_or(|it| *own < it));
        grant.per = grant.budget.map(|_| "day".to_owned());
        let models = record.models()?;
        if !models.iter().any(|it| EVERY_MODEL.contains(&it.as_str())) {
            let is_covered = |it: &String| above.models.is_empty() || above.models.contains(it);
            let (kept, lost): (Vec<_>, Vec<_>) =
                models.into_iter().partition(|it| text::model(it).is_ok() && is_covered(it));
            for model in &lost {
                self.omit(
                    &name,
                    format!("the model {}, which is a pattern or is not its team's", quote(model)),
                );
            }
            if kept.is_empty() && !lost.is_empty() {
                grant.paused = true;
                self.omit(&name, "every model, so it is paused: give it its models, and resume it");
            }
            grant.models = kept;
        }
        self.omit_the_rest(&name, record);
        Ok(grant)
    }

    /// Only a number or a short word is shown, since a setting can hold a provider's secret.
    fn omit_the_rest(&mut self, name: &str, record: &Record) {
        for field in record.fields().filter(|it| !KEPT.contains(it) && !BOOKKEEPING.contains(it)) {
            let value = record.text(field).unwrap_or_default();
            let is_default =
                ["false", "f", "default"].iter().any(|it| value.eq_ignore_ascii_case(it));
            if is_default || field.ends_with("spend") {
                continue;
            }
            let is_plain =
                value.len() <= 12 && value.chars().all(|c| c.is_ascii_alphanumeric() || c == '.');
            self.omit(name, if is_plain { format!("{field} = {value}") } else { field.to_owned() });
        }
    }

    fn omit(&mut self, name: &str, what: impl Into<String>) {
        self.omissions.push(Omission { name: name.to_owned(), what: what.into() });
    }
}

fn expiry(cell: &str) -> Result<Option<Timestamp>, String> {
    let text = times::time(cell).map_err(|fault| format!("expires {} {fault}", quote(cell)))?;
    text.map(|it| time::after(Timestamp::UNIX_EPOCH, "expires", &it))
        .transpose()
        .map_err(|it| it.message)
}

fn per_minute(rate: &str) -> Option<u64> {
    rate.strip_suffix("/min")?.parse().ok()
}
