//! The JSON API under `/v1`.

mod audit;
mod backup;
mod caller;
mod fleet;
mod grants;
mod health;
mod http;
mod import;
mod listing;
mod tokens;
pub mod types;

use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{get, post};
use tokio::sync::Mutex;

pub(crate) use self::caller::bearer;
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
}

pub(crate) fn router(driver: Handle, folder: &Folder, store: Location) -> Router {
    let backups = Arc::new(Mutex::new((store, folder.backup())));
    Router::new()
        .route("/healthz", get(health::alive))
        .route("/readyz", get(health::ready))
        .route("/v1/whoami", get(tokens::whoami))
        .route("/v1/grants", get(listing::list).post(grants::create))
        // A name may hold slashes, so the action is split off the end by hand.
        .route("/v1/grants/{*path}", get(grants::show).post(grants::act))
        .route("/v1/selections/{action}", post(grants::select))
        .route("/v1/imports", post(import::import))
        .route("/v1/fleet", get(fleet::show))
        .route("/v1/fleet/{action}", post(fleet::switch))
        .route("/v1/gates", get(fleet::gates))
        .route("/v1/receipts/{id}", get(audit::receipt))
        .route("/v1/audit", get(audit::list))
        .route("/v1/audit/verify", get(audit::verify))
        .route("/v1/tokens", get(tokens::list).post(tokens::create))
        .route("/v1/tokens/{name}/revoke", post(tokens::revoke))
        .route("/v1/backup", get(backup::download))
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
        })
}
