//! The JSON API under `/v1`.

mod acting;
mod approvals;
mod audit;
mod backup;
mod binding;
mod caller;
mod explain;
mod fleet;
mod grants;
mod health;
mod http;
mod import;
mod listing;
mod openapi;
mod overview;
mod policy;
mod receipts;
mod rejections;
mod routes;
mod runs;
mod scrape;
mod teams;
mod tokens;
mod usage;

use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::extract::FromRef;
use axum::routing::get;
use driver::Handle;
use life_cycle::Location;
use tokio::sync::Mutex;

use self::backup::Backups;
pub(crate) use self::caller::bearer;
use self::health::LastCheck;
use self::http::Refusal;
use self::import::ImportLock;
use self::overview::LastSurvey;
use self::policy::Policies;
use self::scrape::LastScrape;
use self::usage::RecentReports;
use crate::metrics::Metrics;
use crate::trail::Trail;
use crate::workers::Workers;

/// Declares what handlers share. Each takes only the parts that it needs, as `State<Part>`.
macro_rules! shared {
    ($($name:ident: $part:ty,)+) => {
        #[derive(Clone, Debug)]
        struct Api {
            $($name: $part,)+
        }

        $(impl FromRef<Api> for $part {
            fn from_ref(api: &Api) -> Self {
                api.$name.clone()
            }
        })+
    };
}

shared! {
    driver: Handle,
    trail: Trail,
    metrics: Metrics,
    backups: Backups,
    import_lock: ImportLock,
    last_check: LastCheck,
    last_scrape: LastScrape,
    last_survey: LastSurvey,
    recent_reports: RecentReports,
    policies: Policies,
    workers: Workers,
}

/// Every route but the gates'. A backup of `store` is built at `scratch`.
pub fn router(
    driver: Handle,
    trail: Trail,
    metrics: Metrics,
    store: Location,
    scratch: PathBuf,
) -> Router {
    openapi::router(routes::all())
        .route("/healthz", get(health::alive))
        .route("/readyz", get(health::ready))
        .route("/metrics", get(scrape::scrape))
        .merge(crate::console::router())
        .fallback(async || Refusal::from(http::no_such_route()))
        .method_not_allowed_fallback(async || http::wrong_method())
        .with_state(Api {
            driver,
            trail,
            metrics,
            backups: Arc::new(Mutex::new((store, scratch))),
            import_lock: ImportLock::default(),
            last_check: LastCheck::default(),
            last_scrape: LastScrape::default(),
            last_survey: LastSurvey::default(),
            recent_reports: RecentReports::default(),
            policies: Policies::default(),
            workers: Workers::default(),
        })
}
