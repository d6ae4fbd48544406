//! `quickstart serve`: the model behind an OpenAI-style API, gated by `gate_core::server`.

mod problem;
mod reply;
mod request;
mod routes;
mod steps;
mod welcome;

use std::env;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::serve::ListenerExt;
use gate_core::{Config, Gate};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::timeout;

pub use self::welcome::is_run_as_haltgate;
use crate::control_plane::ControlPlane;
use crate::model::Model;

/// Any of these means that the operator has a control plane in mind.
const SETTINGS: [&str; 3] = ["HALTGATE_URL", "HALTGATE_TOKEN", "HALTGATE_TOKEN_FILE"];

/// How long the last error events get to reach their clients.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// Serves until SIGINT or SIGTERM. Clients and grants know the model as `name`.
pub fn run(listen: SocketAddr, name: &str, load: impl FnOnce() -> Result<Model>) -> Result<()> {
    // A busy port or a wrong setting should show before a download, not after it.
    let listener = TcpListener::bind(listen)
        .with_context(|| format!("cannot listen on {listen}; choose another with --listen"))?;
    let url = format!("http://{}", listener.local_addr()?);
    let is_set = |name: &&str| env::var_os(name).is_some_and(|value| !value.is_empty());
    let external_gate = SETTINGS.iter().any(is_set).then(connect).transpose()?;
    // Steps run on other threads, and the model is needed until the process ends.
    let model = Box::leak(Box::new(load()?));

    let own_plane;
    let (gate, welcome) = if let Some(gate) = external_gate {
        (gate, welcome::to_operators_plane(&url, name)?)
    } else {
        own_plane = ControlPlane::start()?;
        let welcome = welcome::to_own_plane(&own_plane, &url, name)?;
        (own_plane.connect_gate(Config::DEFAULT_OUTAGE_GRACE)?, welcome)
    };
    let router = routes::router(&gate, model, name);
    tokio::runtime::Runtime::new()?.block_on(serve(listener, router, &gate, &welcome))
}

fn connect() -> Result<Gate> {
    Config::from_env().and_then(Gate::connect).with_context(|| {
        let settings = SETTINGS.join(" ");
        format!("cannot use your control plane (`unset {settings}` to have one started for you)")
    })
}

async fn serve(listener: TcpListener, router: Router, gate: &Gate, welcome: &str) -> Result<()> {
    listener.set_nonblocking(true)?;
    // A token that was allowed should not linger in a buffer.
    let listener =
        tokio::net::TcpListener::from_std(listener)?.tap_io(|io| _ = io.set_nodelay(true));
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let (stop, stopped) = oneshot::channel::<()>();
    let server = axum::serve(listener, router).with_graceful_shutdown(async { _ = stopped.await });
    let server = tokio::spawn(server.into_future());
    writeln!(io::stdout(), "{welcome}").context("cannot write the output")?;

    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    // Ends every stream with an error, and hands unspent tokens back.
    gate.close();
    drop(stop);
    _ = timeout(SHUTDOWN_TIMEOUT, server).await;
    Ok(())
}
