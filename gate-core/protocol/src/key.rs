//! Keys are random, so one SHA-256 hides them. Only digests are stored or sent to gates.

use sha2::{Digest, Sha256};

/// A longer key is `unknown_key`, without being hashed.
pub const MAX_KEY_BYTES: usize = 4096;

/// Starts each token with the role `observer`, so that a gate knows its role without asking.
pub const OBSERVER_PREFIX: &str = "hgo_";

pub fn is_observer_token(token: &str) -> bool {
    token.starts_with(OBSERVER_PREFIX)
}

/// The SHA-256 of a key or token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyDigest(pub [u8; 32]);

impl KeyDigest {
    /// Hashes a secret exactly as it was presented.
    #[inline]
    pub fn of(secret: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(secret).into())
    }

    /// The first eight bytes, as a number.
    #[inline]
    pub fn prefix(&self) -> u64 {
        let [a, b, c, d, e, f, g, h, ..] = self.0;
        u64::from_be_bytes([a, b, c, d, e, f, g, h])
    }
}
