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
mod metrics;
mod openapi;
mod policy;
mod rejections;
mod routes;
mod runs;
mod tokens;
pub mod types;
mod workers;

use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::sync::Mutex;

pub(crate) use self::caller::bearer;
pub(crate) use self::metrics::{Delivery, Metrics};
use self::types::Code;
use crate::driver::Handle;
use crate::store::{Folder, Location};

#[derive(Clone, Debug)]
struct Api {
    driver: Handle,
    /// One import runs at a time.
    importing: Arc<Mutex<()>>,
    /// The store, and where a backup is built. An erasure locks it too, since a backup under way
    /// would keep the erased text on disk.
    backups: Arc<Mutex<(Location, PathBuf)>>,
    last_check: health::LastCheck,
    policies: policy::Policies,
    workers: workers::Workers,
    metrics: Metrics,
}

pub(crate) fn router(driver: Handle, folder: &Folder, store: Location, metrics: Metrics) -> Router {
    let backups = Arc::new(Mutex::new((store, folder.backup())));
    openapi::router(routes::all())
        .route("/healthz", get(health::alive))
        .route("/readyz", get(health::ready))
        .route("/metrics", get(metrics::show))
        .merge(crate::console::router())
        .fallback(async || http::no_such_route())
        .method_not_allowed_fallback(async || {
            (
                StatusCode::METHOD_NOT_ALLOWED,
                Code::Invalid.because("this route does not take that method"),
            )
        })
        .with_state(Api {
            driver,
            importing: Arc::default(),
            backups,
            last_check: Default::default(),
            policies: Default::default(),
            workers: Default::default(),
            metrics,
        })
}
