//! `haltgate serve` as a library: one port for gates and the API, on threads of its own.
//!
//! It alone knows HTTP, gRPC and how an answer looks. It decides nothing that the ledger decides.

mod api;
mod codec;
mod connections;
mod console;
mod error;
mod grpc;
mod listen;
mod metrics;
mod peer_link;
#[doc(hidden)]
pub mod present;
mod socket;
mod tls;
mod trail;
mod webhooks;
mod workers;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use driver::{Driver, Handle, Settings, read_clocks};
use gate_protocol::MAX_LEASE;
use life_cycle::{Location, OpenStore};
pub use life_cycle::{OpenError, Restored, restore, restore_to_etcd};
pub use plane::with_drift;
pub use store::{EtcdLogin, EtcdOptions, Retention};
use store::{Folder, KnownHead, Storage};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

#[doc(hidden)]
pub use self::api::router;
pub use self::error::StartError;
use self::listen::Port;
#[doc(hidden)]
pub use self::metrics::Metrics;
use self::peer_link::Datagrams;
use self::tls::Certificates;
pub use self::tls::TlsFiles;
#[doc(hidden)]
pub use self::trail::Trail;
use self::webhooks::{Endpoint, WebhookSender};

pub const DEFAULT_LEASE: Duration = Duration::from_millis(500);
/// Outlasts an election at etcd's default timing. docs/fleet/replicas.md has the arithmetic.
pub const REPLICA_LEASE: Duration = Duration::from_secs(5);
const MIN_LEASE: Duration = Duration::from_millis(50);

/// How to serve.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Created if need be, and locked while serving.
    pub data: PathBuf,
    pub listen: SocketAddr,
    /// The longest that a gate goes on allowing without the control plane. Whole milliseconds.
    pub lease: Duration,
    pub tls: Option<TlsFiles>,
    /// Permits listening beyond loopback without TLS, where anyone on the path can forge a lease.
    pub insecure_allow_plaintext: bool,
    /// Keeps the store on etcd, with any other replicas, and not in the folder.
    pub etcd: Option<EtcdOptions>,
    /// How much of the audit trail SQLite keeps. On etcd, [`EtcdOptions`] says that.
    pub retention: Retention,
    /// A URL that is told of pending approvals, stops and limits.
    pub webhook: Option<String>,
}

impl Options {
    /// Loopback, port 7411, and a lease of 500 ms.
    pub fn new(data: impl Into<PathBuf>) -> Self {
        Self {
            data: data.into(),
            listen: (Ipv4Addr::LOCALHOST, 7411).into(),
            lease: DEFAULT_LEASE,
            tls: None,
            insecure_allow_plaintext: false,
            etcd: None,
            retention: Retention::default(),
            webhook: None,
        }
    }

    /// The same for a replica on etcd, with a lease of five seconds.
    pub fn on_etcd(data: impl Into<PathBuf>, etcd: EtcdOptions) -> Self {
        Self { lease: REPLICA_LEASE, etcd: Some(etcd), ..Self::new(data) }
    }
}

/// A running control plane. Dropping it stops it.
#[derive(Debug)]
pub struct Server {
    url: String,
    runtime: tokio::runtime::Handle,
    stop: CancellationToken,
    reload: Arc<Notify>,
    thread: Option<thread::JoinHandle<thread::Result<()>>>,
}

impl Server {
    /// Returns once the port is open and the store is loaded.
    pub fn start(options: Options) -> Result<Self, StartError> {
        let Options {
            data,
            listen,
            lease,
            tls,
            insecure_allow_plaintext,
            etcd,
            retention,
            webhook,
        } = options;
        check_lease(lease)?;
        etcd.as_ref().map_or(Ok(()), Location::check)?;
        if tls.is_none() && !insecure_allow_plaintext && !listen.ip().is_loopback() {
            return Err(StartError::Plaintext(listen));
        }
        let tls = tls.map(Certificates::load).transpose()?;
        let folder = life_cycle::lock(&data)?;
        let metrics = Metrics::default();
        let sender = webhook.map(|url| {
            let endpoint = Endpoint::new(&url, insecure_allow_plaintext, &folder)
                .map_err(StartError::Webhook)?;
            WebhookSender::new(endpoint, &folder, metrics.clone()).map_err(|error| {
                StartError::Webhook(format!(
                    "cannot read webhook.cursor ({error}); delete it to go on from now"
                ))
            })
        });
        let sender = sender.transpose()?;
        let (runtime, api_runtime) = (runtime("haltgate-gates")?, runtime("haltgate-api")?);
        let listener = {
            let _context = api_runtime.enter();
            listen::bind(listen).map_err(|source| StartError::listen(listen, source))?
        };
        let address = listener.local_addr()?;
        let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });

        let etcd_urls = etcd.as_ref().map(|etcd| etcd.urls.clone());
        let location = Location::new(&folder, etcd, retention)?;
        let start = DriverStart {
            lease,
            folder: &folder,
            location: &location,
            runtime: runtime.handle(),
            metrics: &metrics,
        };
        let opened = location.open(&folder)?;
        let trail = Trail::new(opened.0.shared_reader());
        let (handle, driver) = match opened {
            (OpenStore::Sqlite(store), known) => start.spawn(store, known)?,
            #[cfg(feature = "etcd")]
            (OpenStore::Etcd(store), known) => start.spawn(store, known)?,
        };
        if let Some(urls) = etcd_urls {
            let _context = api_runtime.enter();
            if let Err(error) = Datagrams::start(address, &urls, handle.early_holds()) {
                tracing::warn!(%error, "cannot use the UDP port; other replicas' stops come later");
            }
        }
        let reload = tls.as_ref().map(|it| Arc::clone(&it.reload)).unwrap_or_default();
        if let Some(tls) = &tls {
            api_runtime.spawn(tls.clone().follow_files());
        }
        let port = Port { listener, tls, api_runtime: api_runtime.handle().clone() };
        if let Some(sender) = sender {
            api_runtime.spawn(sender.run(handle.clone(), trail.clone()));
        }
        let router = router(handle.clone(), trail, metrics, location, folder.backup())
            .merge(grpc::router(handle.clone()));

        let (stop, runtime_handle) = (CancellationToken::new(), runtime.handle().clone());
        let stopping = stop.clone();
        let thread =
            thread::Builder::new().name("haltgate-server".to_owned()).spawn(move || {
                // The port stays open until the driver ends, so that gates can confirm the last writes.
                let ended = async {
                    tokio::select! {
                        () = stopping.cancelled() => handle.stop().await,
                        () = handle.ended() => {}
                    }
                };
                runtime.block_on(port.serve(router, handle.clone(), ended));
                let outcome = driver.join();
                api_runtime.shutdown_background();
                runtime.shutdown_background();
                // Only now can no lease be granted, which the next holder of the lock relies on.
                drop(folder);
                outcome
            })?;
        Ok(Self { url, runtime: runtime_handle, stop, reload, thread: Some(thread) })
    }

    /// What `HALTGATE_URL` should be.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Lets waiting writes finish, for five seconds at most, then stops. Gates go stale.
    pub fn stop(self) {
        drop(self);
    }

    /// Calls `ready` once SIGTERM and SIGINT are handled, then serves until one arrives. A closed
    /// terminal or a rotated log must not stop a fleet, so SIGHUP only has the TLS files read.
    pub fn run_until_signal(mut self, ready: impl FnOnce(&str)) -> Result<(), StartError> {
        let (mut terminate, mut interrupt, mut hang_up) = {
            let _context = self.runtime.enter();
            (
                signal(SignalKind::terminate())?,
                signal(SignalKind::interrupt())?,
                signal(SignalKind::hangup())?,
            )
        };
        let reload = Arc::clone(&self.reload);
        self.runtime.spawn(async move {
            while hang_up.recv().await.is_some() {
                tracing::info!(
                    "SIGHUP only reloads any TLS files; stop the control plane with SIGTERM"
                );
                reload.notify_one();
            }
        });
        let stop = self.stop.clone();
        self.runtime.spawn(async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            tracing::info!("stopping");
            stop.cancel();
        });
        ready(&self.url);
        match self.thread.take().map(thread::JoinHandle::join) {
            Some(Ok(Ok(()))) => Ok(()),
            _ => Err(io::Error::other(
                "a thread panicked; nothing acknowledged is lost, so start it again",
            )
            .into()),
        }
    }
}

/// What starting the driver takes, whichever engine keeps its store.
struct DriverStart<'a> {
    lease: Duration,
    folder: &'a Folder,
    location: &'a Location,
    runtime: &'a tokio::runtime::Handle,
    metrics: &'a Metrics,
}

impl DriverStart<'_> {
    fn spawn(
        self,
        store: impl Storage + Send + 'static,
        known: KnownHead,
    ) -> Result<(Handle, thread::JoinHandle<()>), StartError> {
        let driver = Driver::new(store, known, Settings::new(self.lease), read_clocks);
        let mut driver = driver.map_err(|error| self.location.unusable(error))?;
        let noted = self.folder.note_lease(driver.longest_lease());
        noted.map_err(|error| OpenError::at(self.folder.path(), error))?;
        let metrics = self.metrics.clone();
        let (handle, inbox) = driver.connect(self.runtime.clone(), move |it| metrics.note_stop(it));
        let thread = thread::Builder::new().name("haltgate-driver".to_owned());
        Ok((handle, thread.spawn(|| driver.serve(inbox))?))
    }
}

pub fn check_lease(lease: Duration) -> Result<(), StartError> {
    let is_allowed = (MIN_LEASE..=MAX_LEASE).contains(&lease);
    is_allowed.then_some(()).ok_or(StartError::Lease { min: MIN_LEASE, max: MAX_LEASE })
}

fn runtime(name: &str) -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread().thread_name(name).enable_all().build()
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop.cancel();
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}
