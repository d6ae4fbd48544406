//! Keeps etcd from filling silently: compacts its history, and warns as it nears its quota.

use std::time::{Duration, Instant};

use store::Result;

use super::chunked_kv::ChunkedKv;
use super::keys::get;

const CHECK_PERIOD: Duration = Duration::from_secs(10);
/// A load or a backup reads one etcd revision, and must finish before that is compacted away.
const HISTORY: Duration = Duration::from_secs(150);
const WARNING_PERIOD: Duration = Duration::from_secs(300);
/// etcd's default, for versions that do not say what theirs is.
const ASSUMED_QUOTA: i64 = 2 << 30;

#[derive(Debug)]
pub(super) struct Quota {
    compacts: bool,
    /// Where the next compaction will go to, and when that was the present.
    mark: Option<(i64, Instant)>,
    checked_at: Option<Instant>,
    warned_at: Option<Instant>,
    /// From etcd 3.5.28, only its root may ask how full it is.
    may_ask: bool,
}

impl Quota {
    pub(super) fn new(compacts: bool) -> Self {
        Self { compacts, mark: None, checked_at: None, warned_at: None, may_ask: true }
    }

    pub(super) fn maintain(&mut self, kv: &ChunkedKv) -> Result<()> {
        if self.checked_at.is_some_and(|at| at.elapsed() < CHECK_PERIOD) {
            return Ok(());
        }
        self.checked_at = Some(Instant::now());
        if let Some((etcd_revision, _)) = self.mark.take_if(|(_, at)| at.elapsed() >= HISTORY)
            && let Err(error) = compact(kv, etcd_revision)
        {
            tracing::warn!(%error, "cannot compact etcd; allow that, or pass --etcd-no-compaction");
        }
        if self.compacts && self.mark.is_none() {
            self.mark = Some((kv.get([get(kv.keys.head())])?.etcd_revision, Instant::now()));
        }
        if self.may_ask
            && self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_PERIOD)
            && let Some(warning) = self.warning(kv)
        {
            self.warned_at = Some(Instant::now());
            tracing::warn!("{warning}; see docs/fleet/replicas.md");
        }
        Ok(())
    }

    fn warning(&mut self, kv: &ChunkedKv) -> Option<String> {
        let ask = |mut client: etcd_client::Client| async move {
            match client.status().await {
                Err(etcd_client::Error::GRpcStatus(it))
                    if it.code() == tonic::Code::PermissionDenied =>
                {
                    Ok(None)
                }
                outcome => outcome.map(Some),
            }
        };
        let status = match kv.members.ask(ask) {
            Ok(Some(status)) => status,
            Ok(None) => {
                self.may_ask = false;
                return Some(
                    "this user may not ask how full etcd is, so alert on etcd's own metrics"
                        .to_owned(),
                );
            }
            Err(_) if kv.members.is_closed() => return None,
            Err(error) => return Some(format!("cannot tell how full etcd is ({error})")),
        };
        let quota =
            Some(status.db_size_quota()).filter(|quota| *quota > 0).unwrap_or(ASSUMED_QUOTA);
        let used = status.raft_used_db_size();
        if status.errors().iter().any(|alarm| alarm.contains("NOSPACE")) {
            return Some("etcd is full and refuses every write, so gates will deny".to_owned());
        }
        (used > quota / 4 * 3).then(|| format!("etcd uses {} of {} MiB", used >> 20, quota >> 20))
    }
}

pub(super) fn compact(kv: &ChunkedKv, etcd_revision: i64) -> Result<()> {
    kv.members.ask(|mut client| async move {
        match client.compact(etcd_revision, None).await {
            // Another has gone further already.
            Err(etcd_client::Error::GRpcStatus(it)) if it.code() == tonic::Code::OutOfRange => {
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    })
}
