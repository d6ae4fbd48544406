//! Identifiers and digests, written in hexadecimal.

use std::fmt;
use std::num::ParseIntError;

use gate_protocol::KeyDigest;
use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(into = "String", try_from = "String")]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:016x}", self.0)
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.to_string()
            }
        }

        impl TryFrom<String> for $name {
            type Error = ParseIntError;

            fn try_from(text: String) -> Result<Self, ParseIntError> {
                u64::from_str_radix(&text, 16).map(Self)
            }
        }
    };
}

id! {
    /// Derived from the history, so that not even a restore reuses one.
    GrantId
}
id! {
    /// Derived from a secret that only the gate knows.
    GateId
}

id! {
    /// Derived from the history, as a grant's is.
    ApprovalId
}

impl GateId {
    pub const MIN: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);
}

impl GrantId {
    pub const MIN: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Digest(#[serde(with = "hex")] pub [u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(KeyDigest::of(bytes).0)
    }

    pub fn prefix(self) -> u64 {
        KeyDigest(self.0).prefix()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
