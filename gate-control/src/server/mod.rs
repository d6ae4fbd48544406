//! `haltgate serve` as a library: one port for gates and the API, on threads of its own.

mod codec;
mod connections;
mod data;
mod error;
mod grpc;
mod listen;
#[cfg(feature = "etcd")]
mod replica;
mod restore;
mod socket;
mod tls;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use std::{io, thread};

use gate_core::protocol::MAX_LEASE;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub use self::error::StartError;
use self::listen::Port;
pub use self::restore::{Restored, restore, restore_to_etcd};
pub use self::tls::TlsFiles;
use crate::api;
use crate::driver::{Driver, Handle};
#[doc(hidden)]
pub use crate::plane::with_drift;
pub use crate::store::{EtcdLogin, EtcdOptions};
use crate::store::{Folder, KnownHead, Location, Storage, StoreError};
use crate::webhooks::{Courier, Receiver};

pub(crate) const DEFAULT_LEASE: Duration = Duration::from_millis(500);
/// Outlasts an election at etcd's default timing. docs/replicas.md has the arithmetic.
pub(crate) const REPLICA_LEASE: Duration = Duration::from_secs(5);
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
    /// A URL that is told of pending approvals and of stops.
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
    thread: Option<thread::JoinHandle<thread::Result<()>>>,
}

impl Server {
    /// Returns once the port is open and the store is loaded.
    pub fn start(options: Options) -> Result<Self, StartError> {
        let Options { data, listen, lease, tls, insecure_allow_plaintext, etcd, webhook } = options;
        check_lease(lease)?;
        match &etcd {
            Some(etcd) if cfg!(feature = "etcd") => etcd.check().map_err(StartError::Etcd)?,
            Some(_) => return Err(StartError::BuiltWithoutEtcd),
            None => {}
        }
        if tls.is_none() && !insecure_allow_plaintext && !listen.ip().is_loopback() {
            return Err(StartError::Plaintext(listen));
        }
        let tls = tls.as_ref().map(TlsFiles::acceptor).transpose()?;
        let folder = data::lock(&data)?;
        let metrics = api::Metrics::new();
        let courier = webhook.map(|url| {
            let receiver = Receiver::new(&url, insecure_allow_plaintext, &folder)
                .map_err(StartError::Webhook)?;
            Courier::new(receiver, &folder, metrics.clone()).map_err(|error| {
                StartError::Webhook(format!(
                    "cannot read webhook.cursor ({error}); delete it to go on from now"
                ))
            })
        });
        let courier = courier.transpose()?;
        let (runtime, api_runtime) = (runtime("haltgate-gates")?, runtime("haltgate-api")?);
        let listener = {
            let _context = api_runtime.enter();
            listen::bind(listen).map_err(|source| StartError::listen(listen, source))?
        };
        let url = format!(
            "{}://{}",
            if tls.is_some() { "https" } else { "http" },
            listener.local_addr()?
        );

        let ((handle, driver), location) = match etcd {
            #[cfg(feature = "etcd")]
            Some(etcd) => {
                let store = replica::join(&folder, &etcd)?;
                let driven =
                    drive(store, lease, &folder, &runtime, &metrics, replica::unusable(&etcd))?;
                (driven, Location::Etcd(Box::new(etcd)))
            }
            _ => {
                let unusable = |error| StartError::store(&folder.store(), error);
                let driven =
                    drive(data::open(&folder)?, lease, &folder, &runtime, &metrics, unusable)?;
                (driven, Location::Sqlite(folder.store()))
            }
        };
        let port = Port { listener, tls, api_runtime: api_runtime.handle().clone() };
        if let Some(courier) = courier {
            api_runtime.spawn(courier.run(handle.clone()));
        }
        let router = api::router(handle.clone(), &folder, location, metrics)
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
        Ok(Self { url, runtime: runtime_handle, stop, thread: Some(thread) })
    }

    /// What `HALTGATE_URL` should be.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Lets waiting writes finish, for five seconds at most, then stops. Gates go stale.
    pub fn stop(self) {
        drop(self);
    }

    /// Calls `ready` once SIGTERM and SIGINT are handled, then serves until one arrives.
    pub fn run_until_signal(mut self, ready: impl FnOnce(&str)) -> Result<(), StartError> {
        let (mut terminate, mut interrupt) = {
            let _context = self.runtime.enter();
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?)
        };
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

fn drive(
    (store, known): (impl Storage + Send + 'static, KnownHead),
    lease: Duration,
    folder: &Folder,
    runtime: &tokio::runtime::Runtime,
    metrics: &api::Metrics,
    unusable: impl Fn(StoreError) -> StartError,
) -> Result<(Handle, thread::JoinHandle<()>), StartError> {
    let driver = Driver::new(store, known, lease).map_err(unusable)?;
    let noted = folder.note_lease(driver.longest_lease());
    noted.map_err(|error| StartError::store(folder.path(), error))?;
    Ok(driver.spawn(runtime.handle().clone(), metrics.clone())?)
}

pub(crate) fn check_lease(lease: Duration) -> Result<(), StartError> {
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
