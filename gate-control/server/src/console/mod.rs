//! The web console: static files, built into the binary, that use the public API.
//!
//! They hold no secret, so they are served to anyone. The page shows text that agents wrote, so its
//! policy runs only these files and leaves no way to turn a string into markup.

use axum::Router;
use axum::http::{HeaderName, header};
use axum::routing::{MethodRouter, get};

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    // After an upgrade, a browser must not mix old files with new.
    (header::CACHE_CONTROL, "no-cache"),
];

macro_rules! embed {
    ($($path:literal),* $(,)?) => {
        &[$((concat!("/console/", $path), include_str!(concat!("assets/", $path)))),*]
    };
}

/// Each media type, with the routes and contents of its files.
const ASSETS: [(&str, &[(&str, &str)]); 4] = [
    ("text/html; charset=utf-8", &[("/", include_str!("assets/index.html"))]),
    ("image/svg+xml", embed!["icon.svg"]),
    (
        "text/css; charset=utf-8",
        embed![
            "style/base.css",
            "style/charts.css",
            "style/layout.css",
            "style/parts.css",
            "style/tables.css"
        ],
    ),
    (
        "text/javascript; charset=utf-8",
        embed![
            "main.js",
            "shell.js",
            "sign-in.js",
            "core/anchor.js",
            "core/api.js",
            "core/dom.js",
            "core/format.js",
            "core/input-guard.js",
            "core/listing.js",
            "core/live.js",
            "core/rates.js",
            "core/roles.js",
            "core/route.js",
            "core/steady-listing.js",
            "core/trail.js",
            "parts/action.js",
            "parts/approval-card.js",
            "parts/banners.js",
            "parts/basics.js",
            "parts/cause.js",
            "parts/change-dialog.js",
            "parts/dialog.js",
            "parts/entries.js",
            "parts/gate-parts.js",
            "parts/grant-parts.js",
            "parts/grant-tree.js",
            "parts/latency-chart.js",
            "parts/queue-keys.js",
            "parts/receipt.js",
            "parts/stop-dialog.js",
            "parts/usage-panel.js",
            "views/approvals.js",
            "views/audit.js",
            "views/gates.js",
            "views/grant.js",
            "views/grants.js",
            "views/overview.js",
            "views/stops.js",
            "views/usage.js",
        ],
    ),
];

pub(crate) fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut router = Router::new();
    for (media_type, files) in ASSETS {
        for (route, content) in files {
            router = router.route(route, serve(media_type, content));
        }
    }
    router
}

fn serve<S: Clone + Send + Sync + 'static>(
    media_type: &'static str,
    content: &'static str,
) -> MethodRouter<S> {
    get(move || async move { (HEADERS, [(header::CONTENT_TYPE, media_type)], content) })
}
