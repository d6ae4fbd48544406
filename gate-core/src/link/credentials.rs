//! The token and the TLS files, and their rotation.
//!
//! New ones are taken only once a control plane has accepted them, so a file that is wrong or half
//! written costs no stream.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::dial::Dialer;
use crate::protocol::is_observer_token;
use crate::{Config, ConnectError};

const READ_PERIOD: Duration = Duration::from_secs(1);

/// It holds secrets, so it has no `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Credentials {
    pub(super) token: String,
    pub(super) authorities: Option<Vec<u8>>,
    pub(super) identity: Option<[Vec<u8>; 2]>,
}

impl Credentials {
    /// With the token that `config` has already.
    pub(super) fn of(config: &Config) -> Result<Self, ConnectError> {
        let tls = Some(&config.tls).filter(|_| config.url.contains("https://"));
        Ok(Self {
            token: config.token.clone(),
            authorities: tls.map_or(Ok(None), |tls| tls.authorities())?,
            identity: tls.map_or(Ok(None), |tls| tls.identity())?,
        })
    }

    fn read_again(config: &Config) -> Result<Self, ConnectError> {
        Ok(Self { token: config.latest_token()?, ..Self::of(config)? })
    }
}

/// Sends a dialer for each change to the files. `stream_ended` has them read at once.
pub(super) async fn follow_files(
    config: Config,
    mut in_use: Dialer,
    stream_ended: Arc<Notify>,
    dialers: mpsc::Sender<Dialer>,
) {
    let config = Arc::new(config);
    while config.has_files() {
        _ = timeout(READ_PERIOD, stream_ended.notified()).await;
        let config = Arc::clone(&config);
        // On another thread, since a file system can hang.
        let Ok(Ok(read)) = spawn_blocking(move || Credentials::read_again(&config)).await else {
            continue;
        };
        let would_stop_enforcing = is_observer_token(&read.token) && !in_use.observes();
        if read != *in_use.credentials()
            && !would_stop_enforcing
            && let Ok(dialer) = in_use.with_credentials(read)
            && dialer.is_accepted().await
        {
            in_use = dialer;
            _ = dialers.send(in_use.clone()).await;
        }
    }
}
