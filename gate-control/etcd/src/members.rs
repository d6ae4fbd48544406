//! Asks etcd's members, one after another, until any of them answers.
//!
//! A slow attempt is left running while the next begins, so one request may be carried out several
//! times, and after its call has returned. Every request must be harmless when that happens.

use std::error::Error as _;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, fs, iter};

use etcd_client::{
    Certificate, Client, ConnectOptions, Error, Identity, KeyValue, TlsOptions, Txn, TxnOpResponse,
};
use store::{EtcdOptions, Result, StoreError};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tonic::Code;

/// Longer than an election, which takes one or two seconds with etcd's defaults.
const TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(20);
/// etcd hangs up on a client that pings more often than every five seconds.
const PING_PERIOD: Duration = Duration::from_secs(10);
const ANSWER_BYTES: usize = 16 << 20;

/// How long a member has to itself, before the next is asked too.
#[derive(Clone, Copy, Debug)]
pub(super) enum Priority {
    /// Heartbeats or stops are waiting.
    Urgent,
    /// Asking twice would mostly add to the load.
    Bulk,
}

/// Connections of its own to every member, and the thread that runs them.
#[derive(Debug)]
pub(super) struct Members {
    all: Vec<Arc<Member>>,
    /// The last to answer. Only a hint, so it needs no ordering.
    preferred: AtomicUsize,
    cluster_id: Arc<OnceLock<u64>>,
    priority: Priority,
    closed: CancellationToken,
    handle: Handle,
    /// Present until it is dropped.
    runtime: Option<Runtime>,
}

pub(super) struct Member {
    pub(super) url: String,
    options: ConnectOptions,
    client: Mutex<Option<Client>>,
}

/// The answer to a transaction.
#[derive(Debug)]
pub(super) struct Answer {
    pub(super) succeeded: bool,
    /// etcd's own revision, which is not the log's.
    pub(super) etcd_revision: i64,
    ranges: std::vec::IntoIter<Vec<KeyValue>>,
}

impl Answer {
    /// What the transaction's next read found.
    pub(super) fn range(&mut self) -> Vec<KeyValue> {
        self.ranges.next().unwrap_or_default()
    }

    pub(super) fn key(&mut self) -> Option<KeyValue> {
        self.range().pop()
    }

    /// What [`Self::key`] will return.
    pub(super) fn peek(&self) -> Option<&KeyValue> {
        self.ranges.as_slice().first()?.last()
    }
}

impl Members {
    /// Connects to none of them yet.
    pub(super) fn new(options: &EtcdOptions, priority: Priority) -> Result<Self> {
        let member = |url: &String| {
            let options = connect_options(options, url)?;
            Ok(Arc::new(Member { url: url.clone(), options, client: Mutex::default() }))
        };
        let mut runtime = Builder::new_multi_thread();
        let runtime =
            runtime.worker_threads(1).thread_name("haltgate-etcd").enable_all().build()?;
        Ok(Self {
            all: options.urls.iter().map(member).collect::<Result<_>>()?,
            preferred: AtomicUsize::new(0),
            cluster_id: Arc::default(),
            priority,
            closed: CancellationToken::new(),
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        })
    }

    /// One that only reads is linearizable, provided that it reads anything at all.
    pub(super) fn txn(&self, txn: Txn) -> Result<Answer> {
        self.ask(|client| {
            let (txn, cluster_id) = (txn.clone(), Arc::clone(&self.cluster_id));
            async move {
                let mut kv = client.kv_client().max_decoding_message_size(ANSWER_BYTES);
                let response = kv.txn(txn).await?;
                let header = response.header().ok_or(Error::Internal("no header".to_owned()))?;
                if *cluster_id.get_or_init(|| header.cluster_id()) != header.cluster_id() {
                    return Err(Error::Internal("it belongs to another cluster".to_owned()));
                }
                let ranges = response.op_responses().into_iter().filter_map(|done| match done {
                    TxnOpResponse::Get(mut found) => Some(found.take_kvs()),
                    _ => None,
                });
                let ranges = Vec::from_iter(ranges).into_iter();
                Ok(Answer {
                    succeeded: response.succeeded(),
                    etcd_revision: header.revision(),
                    ranges,
                })
            }
        })
    }

    /// Blocks until there is an answer, a refusal that any member would give, or a time-out.
    pub(super) fn ask<T, F>(&self, request: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
        T: Send + 'static,
    {
        let asked = self.handle.block_on(self.closed.run_until_cancelled(self.hedge(request)));
        asked.unwrap_or_else(|| Err(StoreError::Etcd("the store is closed".to_owned())))
    }

    /// Runs a task for each member, for as long as these connections last.
    pub(super) fn spawn_for_each<F>(&self, task: impl Fn(Arc<Member>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.all.iter().for_each(|member| _ = self.handle.spawn(task(Arc::clone(member))));
    }

    /// Fails every call, now and later.
    pub(super) fn close(&self) {
        self.closed.cancel();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    async fn hedge<T, F>(&self, request: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
        T: Send + 'static,
    {
        enum Progress<T> {
            Connected(Box<Client>),
            Answered(T),
        }

        let (head_start, timeout) = match self.priority {
            Priority::Urgent => (Duration::from_millis(200), TIMEOUT),
            Priority::Bulk => (Duration::from_secs(1), 3 * TIMEOUT),
        };
        let (mut next, mut next_at) = (self.preferred.load(Relaxed), Instant::now());
        let (give_up_at, mut attempts) = (next_at + timeout, JoinSet::new());
        let mut cause = "no member answers".to_owned();
        loop {
            let now = Instant::now();
            if now >= give_up_at {
                return Err(StoreError::Etcd(format!("no quorum within {timeout:?} ({cause})")));
            }
            if now >= next_at {
                let (index, member) = (next, Arc::clone(&self.all[next]));
                match member.connected() {
                    Some(client) => {
                        let asked = request(client);
                        attempts.spawn(async move { (index, asked.await.map(Progress::Answered)) })
                    }
                    None => attempts.spawn(async move {
                        (index, member.client().await.map(Box::new).map(Progress::Connected))
                    }),
                };
                (next, next_at) = ((next + 1) % self.all.len(), now + head_start);
            }
            let (index, outcome) = tokio::select! {
                biased;
                Some(Ok(ended)) = attempts.join_next() => ended,
                () = sleep_until(next_at.min(give_up_at)) => continue,
            };
            match outcome {
                Ok(Progress::Answered(answer)) => {
                    self.preferred.store(index, Relaxed);
                    return Ok(answer);
                }
                Ok(Progress::Connected(client)) => {
                    let asked = request(*client);
                    attempts.spawn(async move { (index, asked.await.map(Progress::Answered)) });
                }
                Err(error) => {
                    cause = format!("{}: {}", self.all[index].url, describe(&error));
                    if self.all[index].is_final(&error) {
                        return Err(StoreError::Etcd(cause));
                    }
                    next_at = next_at.min(Instant::now() + PAUSE_AFTER_FAILURE);
                }
            }
        }
    }
}

impl Drop for Members {
    /// A reader may be dropped last within an async task, where waiting for the runtime would panic.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Member {
    /// Logs in at the first call.
    pub(super) async fn client(&self) -> Result<Client, Error> {
        let mut client = self.client.lock().await;
        if let Some(client) = &*client {
            return Ok(client.clone());
        }
        Ok(client.insert(Client::connect([&self.url], Some(self.options.clone())).await?).clone())
    }

    fn connected(&self) -> Option<Client> {
        self.client.try_lock().ok()?.clone()
    }

    /// Whether asking again, here or elsewhere, is of no use. etcd gives passing and lasting errors
    /// the same gRPC code, and its own clients tell them apart by these fixed texts.
    fn is_final(&self, error: &Error) -> bool {
        let Error::GRpcStatus(status) = error else { return false };
        // A change to etcd's users or roles outdates every signed token.
        if status.message().contains("revision of auth store is old") {
            if let Ok(mut client) = self.client.try_lock() {
                *client = None;
            }
            return false;
        }
        match status.code() {
            Code::InvalidArgument | Code::PermissionDenied | Code::OutOfRange => true,
            Code::FailedPrecondition => status.message().contains("authentication"),
            Code::ResourceExhausted => status.message().contains("space exceeded"),
            _ => false,
        }
    }
}

impl fmt::Debug for Member {
    /// Leaves out the options, which hold the password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url)
    }
}

fn connect_options(options: &EtcdOptions, url: &str) -> Result<ConnectOptions> {
    let mut connect = ConnectOptions::new()
        .with_connect_timeout(TIMEOUT)
        .with_timeout(3 * TIMEOUT)
        .with_keep_alive(PING_PERIOD, TIMEOUT)
        .with_keep_alive_while_idle(false)
        // A member that is cut off then refuses at once, and ends its watches.
        .with_require_leader(true)
        .with_auto_token_refresh(true);
    if let Some(login) = &options.login {
        connect = connect.with_user(&login.user, &login.password);
    }
    if !url.starts_with("https://") {
        return Ok(connect);
    }
    let read = |path: &Path| {
        fs::read(path)
            .map_err(|error| StoreError::Etcd(format!("cannot read {}: {error}", path.display())))
    };
    let mut tls = match &options.ca {
        Some(ca) => TlsOptions::new().ca_certificate(Certificate::from_pem(read(ca)?)),
        None => TlsOptions::new().with_native_roots(),
    };
    if let Some((cert, key)) = &options.identity {
        tls = tls.identity(Identity::from_pem(read(cert)?, read(key)?));
    }
    Ok(connect.with_tls(tls))
}

/// The innermost cause, since tonic's own text is only "transport error".
fn describe(error: &Error) -> String {
    let (outer, source) = match error {
        Error::GRpcStatus(status) => (status.message().to_owned(), status.source()),
        Error::TransportError(transport) => (transport.to_string(), transport.source()),
        other => (other.to_string(), None),
    };
    iter::successors(source, |&cause| cause.source()).last().map_or(outer, ToString::to_string)
}
