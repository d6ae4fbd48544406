//! `/v1/metrics`: usage by team, for Prometheus. It names grants, so unlike `/metrics` it takes a token.
//!
//! A team is a grant that has no parent or, under a given grant, each of its children.

use axum::http::header;
use axum::response::IntoResponse;
use driver::View;
use ledger::{Grant, Permission, Principal};
use metrics::{counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;
use model::api::TeamsQuery;
use model::problem::Result;

use super::caller::Caller;
use super::http::{Answer, Query};
use super::scrape::MEDIA_TYPE;

/// The first this many by name have series.
const TEAMS: usize = 1000;

struct Team {
    name: String,
    spent: u64,
    /// Its own budget: what is used of it, and its total.
    budget: Option<(u64, u64)>,
}

pub(super) async fn metrics(
    caller: Caller,
    Query(query): Query<TeamsQuery>,
) -> Answer<impl IntoResponse> {
    let read = move |view: &View<'_>, principal| teams(view, &principal, query.under.as_deref());
    let teams = caller.read_view(Permission::ReadActivity, read).await?;
    // A recorder to itself, so that a team's series end with its grant.
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || record(teams));
    Ok(([(header::CONTENT_TYPE, MEDIA_TYPE)], recorder.handle().render()))
}

fn teams(
    &View { ledger, now, .. }: &View<'_>,
    principal: &Principal,
    under: Option<&str>,
) -> Result<Vec<Team>> {
    let named = under.map(|name| ledger.find(principal, name).map(|it| it.id)).transpose()?;
    let prefix = named.or(principal.top()).map(|top| ledger.name_of(top) + "/").unwrap_or_default();
    let team = |it: &Grant| Team {
        name: it.name(),
        spent: it.usage.spent,
        budget: ledger.balance(it, now).map(|balance| (balance.used, balance.total)),
    };
    Ok(ledger
        .tree()
        .level(&prefix, "")
        .filter(|it| it.is_current())
        .take(TEAMS + 1)
        .map(team)
        .collect())
}

fn record(teams: Vec<Team>) {
    describe_counter!("haltgate_team_tokens_total", "Tokens spent by a team and all below it.");
    describe_gauge!("haltgate_team_budget_tokens", "A team's own budget, for its current period.");
    describe_gauge!("haltgate_team_budget_used_tokens", "What is used of that budget.");
    describe_gauge!("haltgate_teams_left_out", "1 if there are more teams than have series.");
    gauge!("haltgate_teams_left_out").set(u8::from(teams.len() > TEAMS));
    for Team { name, spent, budget } in teams.into_iter().take(TEAMS) {
        let labels = [("team", name)];
        counter!("haltgate_team_tokens_total", &labels).absolute(spent);
        if let Some((used, total)) = budget {
            gauge!("haltgate_team_budget_used_tokens", &labels).set(used as f64);
            gauge!("haltgate_team_budget_tokens", &labels).set(total as f64);
        }
    }
}
