//! Which replica the client asks, and when it turns to another.

use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use ureq::Agent;
use ureq::http::Uri;

use super::failure::Failure;

/// The pauses between rounds of attempts.
const RETRY_DELAYS_MS: &[u64] = &[50, 200, 750];
/// The same with several replicas, which must outlast an election.
const REPLICATED_RETRY_DELAYS_MS: &[u64] = &[50, 200, 750, 1500, 2500];
const PROBE_PERIOD: Duration = Duration::from_millis(500);
/// A replica that takes longer is frozen, or waiting for its store.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1500);

pub(super) struct Replicas {
    all: Vec<Replica>,
    /// The one that last answered. Relaxed, since it is only a hint.
    preferred: AtomicUsize,
}

#[derive(Clone)]
pub(super) struct Replica {
    pub url: String,
    pub is_secure: bool,
    /// Whether its host is a name, to be looked up.
    pub is_named: bool,
}

impl Replicas {
    pub(super) fn new(urls: &[&str]) -> Self {
        let all = urls.iter().copied().map(Replica::new).collect();
        Self { all, preferred: AtomicUsize::new(0) }
    }

    pub(super) fn are_several(&self) -> bool {
        self.all.len() > 1
    }

    pub(super) fn any_is_secure(&self) -> bool {
        self.all.iter().any(|replica| replica.is_secure)
    }

    pub(super) fn urls(&self) -> String {
        Vec::from_iter(self.all.iter().map(|replica| replica.url.as_str())).join(",")
    }

    /// Goes round until one gives an answer that any would, or none is worth asking again.
    pub(super) fn try_each<T>(
        &self,
        mut attempt: impl FnMut(&Replica) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let several = self.are_several();
        let mut delays_ms =
            if several { REPLICATED_RETRY_DELAYS_MS } else { RETRY_DELAYS_MS }.iter();
        let (first, count) = (self.preferred.load(Relaxed), self.all.len());
        let (mut place, mut is_hopeful) = (first, false);
        loop {
            let failure = match attempt(&self.all[place]) {
                Err(failure) if !failure.is_final() => failure,
                answer => {
                    self.preferred.store(place, Relaxed);
                    return answer;
                }
            };
            is_hopeful |= failure.is_worth_retrying(several);
            place = (place + 1) % count;
            if place == first {
                let delay_ms = delays_ms.next().filter(|_| std::mem::take(&mut is_hopeful));
                thread::sleep(Duration::from_millis(*delay_ms.ok_or(failure)?));
            }
        }
    }

    /// Runs `exchange` and, if there is another replica to turn to, waits only while this is ready.
    ///
    /// No time-out would do, since a healthy replica keeps a stop waiting for a silent gate's lease.
    pub(super) fn watch<T: Send + 'static>(
        &self,
        replica: &Replica,
        agent: &Agent,
        exchange: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        if !self.are_several() {
            return exchange();
        }
        let (reply, answer) = mpsc::channel();
        // If it is abandoned, it ends at the exchange's own time-out.
        let thread = thread::Builder::new().spawn(move || _ = reply.send(exchange()));
        thread.map_err(|error| Failure::Link { error: error.into(), delivered: false })?;
        loop {
            match answer.recv_timeout(PROBE_PERIOD) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Timeout) if replica.is_ready(agent) => {}
                Err(_) => return answer.try_recv().unwrap_or(Err(Failure::Abandoned)),
            }
        }
    }
}

impl Replica {
    fn new(url: &str) -> Self {
        let uri = url.parse::<Uri>().unwrap_or_default();
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        Self {
            url: url.to_owned(),
            is_secure: uri.scheme_str() == Some("https"),
            is_named: host.parse::<IpAddr>().is_err(),
        }
    }

    /// A proxy that does not pass the probe on, and refuses it, gets the benefit of the doubt.
    fn is_ready(&self, agent: &Agent) -> bool {
        let probe = agent.get(format!("{}/readyz", self.url));
        let answer = probe.config().timeout_global(Some(PROBE_TIMEOUT)).build().call();
        answer.is_ok_and(|answer| !answer.status().is_server_error())
    }
}
