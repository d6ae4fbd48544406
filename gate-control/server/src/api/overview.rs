//! What needs attention: who spends fastest, the grants that are at a limit, and gates in trouble.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use driver::{Handle, View};
use jiff::Timestamp;
use ledger::{Grant, GrantId, Ledger, Permission, Principal, Reached};
use model::api::{Concern, GrantConcern, Overview, Spender};
use model::problem::Result;
use plane::GateHealth;
use tokio::sync::Mutex;

use super::caller::Caller;
use super::http::Answer;
use crate::present;

const LISTED: usize = 10;
/// A survey looks at every grant, this many between two of the driver's steps.
const GRANTS_PER_READ: usize = 2500;
/// However many people watch, surveys take at most this fraction of the time.
const SHARE: u32 = 20;
const LONGEST_KEPT: Duration = Duration::from_secs(10);

/// With the time until which it will do.
pub(super) type LastSurvey = Arc<Mutex<Option<(Survey, Instant)>>>;
/// The most severe first, each with the ids from its root down to its grant.
type Survey = Arc<[(Concern, Vec<GrantId>)]>;

pub(super) async fn show(State(last): State<LastSurvey>, caller: Caller) -> Answer<Json<Overview>> {
    let look =
        |ledger: &Ledger, principal: Principal| Ok(principal.top().map(|top| ledger.path_to(top)));
    let to_top = caller.read(Permission::ReadActivity, look).await?.unwrap_or_default();
    let survey = recent_survey(&last, &caller.driver).await?;
    // What holds an ancestor holds the caller's whole tree.
    let visible = survey.iter().filter(|(concern, path)| {
        path.starts_with(&to_top) || (to_top.starts_with(path) && *concern != Concern::NearBudget)
    });
    let mut concerned = Vec::from_iter(visible.filter_map(|(_, path)| path.last().copied()));
    let unlisted = concerned.split_off(concerned.len().min(LISTED)).len();
    let show =
        move |view: &View<'_>, principal| Ok(overview(view, &principal, &concerned, unlisted));
    let mut overview = caller.read_view(Permission::ReadActivity, show).await?;
    let grants = overview.spenders.iter_mut().map(|it| &mut it.grant);
    let grants = grants.chain(overview.concerns.iter_mut().map(|it| &mut it.grant));
    caller.look_up(Vec::from_iter(grants.filter_map(|it| it.state_cause.as_mut()))).await;
    Ok(Json(overview))
}

fn overview(
    view: &View<'_>,
    principal: &Principal,
    concerned: &[GrantId],
    unlisted: usize,
) -> Overview {
    let (ledger, now) = (view.ledger, view.now);
    let mut rates =
        Vec::from_iter(view.fleet.spending().filter(|(id, _)| ledger.reaches(principal, *id)));
    let tokens_per_second = rates.iter().fold(0.0, |sum, (_, rate)| sum + rate);
    let fastest_first = |one: &(GrantId, f64), other: &(GrantId, f64)| {
        other.1.total_cmp(&one.1).then(one.0.cmp(&other.0))
    };
    if rates.len() > LISTED {
        rates.select_nth_unstable_by(LISTED, fastest_first);
        rates.truncate(LISTED);
    }
    rates.sort_by(fastest_first);
    let spender = |(id, tokens_per_second)| {
        Some(Spender {
            tokens_per_second,
            grant: present::grant(ledger, ledger.tree().get(id)?, now),
        })
    };
    // The survey may be a few seconds old.
    let concerns = Vec::from_iter(concerned.iter().filter_map(|id| {
        let grant = ledger.tree().get(*id)?;
        let top = principal.top().filter(|_| !ledger.reaches(principal, *id));
        let shown = ledger.tree().get(top.unwrap_or(*id))?;
        Some(GrantConcern {
            concern: concern(ledger, grant, now)?,
            grant: present::grant(ledger, shown, now),
        })
    }));
    let troubled = view.fleet.gates().into_iter().filter(|it| it.health != GateHealth::Live);
    Overview {
        tokens_per_second,
        spenders: rates.into_iter().filter_map(spender).collect(),
        concern_count: (concerns.len() + unlisted) as u64,
        concerns,
        gates_in_trouble: present::gates(ledger, principal, troubled.take(LISTED).collect(), now),
    }
}

async fn recent_survey(last: &LastSurvey, driver: &Handle) -> Result<Survey> {
    let mut last = last.lock().await;
    let began = Instant::now();
    if let Some((survey, _)) = last.as_ref().filter(|(_, until)| began < *until) {
        return Ok(Arc::clone(survey));
    }
    let (mut found, mut next) = (Vec::new(), Some(GrantId::MIN));
    while let Some(first) = next {
        let part = driver.read(move |&View { ledger, now, .. }| {
            let mut grants = ledger.tree().by_id(first);
            let note = |it: &Grant| Some((concern(ledger, it, now)?, ledger.path_to(it.id)));
            let found = Vec::from_iter(grants.by_ref().take(GRANTS_PER_READ).filter_map(note));
            Ok((found, grants.next().map(|it| it.id)))
        });
        let part = part.await?;
        found.extend(part.0);
        next = part.1;
    }
    // One that is nearer its root holds more grants.
    found.sort_by_key(|(concern, path)| (*concern, path.len()));
    let until = began + (began.elapsed() * SHARE).min(LONGEST_KEPT);
    Ok(Arc::clone(&last.insert((found.into(), until)).0))
}

/// The grant's own, unless it can no longer run anyway.
fn concern(ledger: &Ledger, grant: &Grant, now: Timestamp) -> Option<Concern> {
    let is_near = |it: ledger::Balance| it.has_used(grant.limits.warning_percent());
    let concern = match ledger.reached(grant, now) {
        Some(Reached::Budget { .. }) => Concern::Exhausted,
        _ if grant.unattended => Concern::Unattended,
        _ if grant.review_due => Concern::ReviewDue,
        _ if grant.quarantined => Concern::Quarantined,
        Some(Reached::Rate) => Concern::Throttled,
        None => {
            ledger.balance(grant, now).filter(|it| is_near(*it)).map(|_| Concern::NearBudget)?
        }
    };
    (grant.is_current() && !ledger.state(grant.id).0.is_denied()).then_some(concern)
}
