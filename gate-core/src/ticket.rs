//! A permit's grant, in a form that can travel between the processes of one engine.

use std::fmt;
use std::str::FromStr;

/// Names the grant behind a permit, for [`Gate::attach`](crate::Gate::attach).
///
/// It holds no secret and proves nothing, so never accept one from a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub(crate) grant: u64,
    pub(crate) generation: u32,
    pub(crate) history: u64,
    pub(crate) revision: u64,
}

impl Ticket {
    /// An observer's, for a key that it does not know.
    pub(crate) const OF_NO_GRANT: Self = Self { grant: 0, generation: 0, history: 0, revision: 0 };

    /// The grant's id, which the API shows in hexadecimal.
    pub fn grant_id(&self) -> u64 {
        self.grant
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { grant, generation, history, revision } = self;
        write!(f, "t1.{grant:016x}.{generation:x}.{history:x}.{revision:x}")
    }
}

impl FromStr for Ticket {
    type Err = InvalidTicket;

    fn from_str(text: &str) -> Result<Self, InvalidTicket> {
        let mut parts = text.strip_prefix("t1.").ok_or(InvalidTicket)?.splitn(4, '.');
        let mut number = || {
            parts.next().and_then(|part| u64::from_str_radix(part, 16).ok()).ok_or(InvalidTicket)
        };
        Ok(Self {
            grant: number()?,
            generation: number()?.try_into().map_err(|_| InvalidTicket)?,
            history: number()?,
            revision: number()?,
        })
    }
}

/// The text did not come from a [`Ticket`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a Haltgate ticket")]
pub struct InvalidTicket;
