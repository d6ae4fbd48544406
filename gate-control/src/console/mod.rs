//! The web console: static files that use the public API.

use axum::Router;

pub(crate) fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new()
}
