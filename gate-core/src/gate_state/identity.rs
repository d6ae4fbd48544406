//! Who a gate is to the control plane.
//!
//! A copy of the process has the same identity. No stop depends on telling the two apart, since the
//! control plane waits for each stream. But they would keep ending each other's streams, and share
//! their loans, so the one whose stream is ended takes a new identity.

use std::{fmt, io};

use gate_protocol::Instant;
use sha2::{Digest, Sha256};

pub(super) struct Identity {
    secret: Vec<u8>,
    streams: u64,
}

impl Identity {
    pub(super) fn new(secret: [u8; 16]) -> Self {
        Self { secret: secret.into(), streams: 0 }
    }

    pub(super) fn secret(&self) -> Vec<u8> {
        self.secret.clone()
    }

    pub(super) fn next_stream(&mut self) -> u64 {
        self.streams += 1;
        self.streams
    }

    /// Draws no random bytes, which could fail. Two copies that pass the same `salt` stay alike, and
    /// come here again.
    pub(super) fn replace(&mut self, salt: Instant) {
        let hash =
            Sha256::new_with_prefix(&self.secret).chain_update(salt.as_nanos().to_be_bytes());
        self.secret = hash.finalize().to_vec();
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").field("streams", &self.streams).finish_non_exhaustive()
    }
}

pub(crate) fn random_secret() -> io::Result<[u8; 16]> {
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).map_err(io::Error::other)?;
    Ok(secret)
}
