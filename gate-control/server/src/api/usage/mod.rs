//! `/v1/usage`. A report loads a ledger from the store, so one runs at a time, on a thread of its own.

mod report;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use driver::View;
use ledger::{Permission, Principal};
use model::api::{UsageQuery, UsageReport};
use tokio::sync::Mutex;

use self::report::{Terms, Tree};
use super::backup::Backups;
use super::caller::Caller;
use super::http::{Answer, Query};

const KEPT_REPORTS: usize = 32;
const LONGEST_KEPT: Duration = Duration::from_secs(60);

/// Short reports that callers will share, so that many consoles cost no more than one.
#[derive(Clone, Debug, Default)]
pub(super) struct RecentReports(Arc<Mutex<VecDeque<KeptReport>>>);

#[derive(Debug)]
struct KeptReport {
    question: (UsageQuery, Tree),
    made_at: Instant,
    report: UsageReport,
}

pub(super) async fn report(
    State(store): State<Backups>,
    State(recent): State<RecentReports>,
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
    let (terms, question) = (Terms::new(&query, tree, now)?, (query, tree));
    if let Some(report) = recent.find(&question).await {
        return Ok(Json(report));
    }
    let store = store.lock_owned().await;
    // The report that it has waited for may be the same.
    if let Some(report) = recent.find(&question).await {
        return Ok(Json(report));
    }
    caller.driver.post_usage().await?;
    let (reader, made_at) = (caller.trail.reader(), Instant::now());
    let work = tokio::task::spawn_blocking(move || (terms.report(&store.0, &*reader), store));
    let (report, _store) = work.await.map_err(|_| driver::unavailable())?;
    let report = report?;
    if question.0.top.is_some() && question.0.max_age_ms.is_some() {
        recent.keep(KeptReport { question, made_at, report: report.clone() }).await;
    }
    Ok(Json(report))
}

impl RecentReports {
    async fn find(&self, question: &(UsageQuery, Tree)) -> Option<UsageReport> {
        let max_age = Duration::from_millis(question.0.max_age_ms?);
        let mut kept = self.0.lock().await;
        kept.retain(|it| it.made_at.elapsed() <= LONGEST_KEPT);
        let found =
            kept.iter().find(|it| it.question == *question && it.made_at.elapsed() <= max_age);
        found.map(|it| it.report.clone())
    }

    async fn keep(&self, report: KeptReport) {
        let mut kept = self.0.lock().await;
        kept.push_front(report);
        kept.truncate(KEPT_REPORTS);
    }
}
