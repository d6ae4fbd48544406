//! What a check answers, and why.

use std::fmt;
use std::time::SystemTime;

/// The answer to a check. Only [`Verdict::Allow`] lets a token out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "a token may be released only on `Allow`"]
pub enum Verdict {
    /// Release the token.
    Allow,
    /// Release nothing, and keep the request.
    Hold(Reason),
    /// Release nothing. Final, unless the reason is [`Reason::Stale`].
    Deny(Reason),
}

impl Verdict {
    /// Whether a token may be released.
    #[inline]
    pub fn is_allowed(self) -> bool {
        matches!(self, Self::Allow)
    }

    /// Whether the request should be kept, and checked again later.
    pub fn is_held(self) -> bool {
        matches!(self, Self::Hold(_))
    }

    /// Whether this permit will never allow again.
    pub fn is_final(self) -> bool {
        self.reason().is_some_and(Reason::is_final)
    }

    /// Why this is not `Allow`.
    pub fn reason(self) -> Option<Reason> {
        match self {
            Self::Allow => None,
            Self::Hold(reason) | Self::Deny(reason) => Some(reason),
        }
    }

    /// `Ok` for `Allow` alone.
    pub fn into_result(self) -> Result<(), Denied> {
        self.reason().map_or(Ok(()), |reason| Err(reason.into()))
    }
}

impl From<Reason> for Verdict {
    fn from(reason: Reason) -> Self {
        if reason.is_final() || reason == Reason::Stale {
            Self::Deny(reason)
        } else {
            Self::Hold(reason)
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allow => f.write_str("allow"),
            Self::Hold(reason) => write!(f, "hold ({reason})"),
            Self::Deny(reason) => write!(f, "deny ({reason})"),
        }
    }
}

macro_rules! reasons {
    ($(#[doc = $doc:literal] $name:ident = $code:literal $text:literal,)*) => {
        /// Why a token may not be released. Codes and names never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum Reason {
            $(#[doc = $doc] $name = $code,)*
        }

        impl Reason {
            /// Every reason, in the order of their codes.
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            /// One sentence, for the person who was refused.
            pub fn description(self) -> &'static str {
                match self {
                    $(Self::$name => $doc.trim_ascii_start(),)*
                }
            }

            /// The stable name, such as `unknown_key`.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)*
                }
            }

            /// The reason with this [`code`](Self::code).
            pub fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

reasons! {
    /// No grant has this key.
    UnknownKey = 1 "unknown_key",
    /// The grant does not cover this model.
    OutOfScope = 2 "out_of_scope",
    /// The grant or an ancestor was revoked, or the key was rotated.
    Revoked = 3 "revoked",
    /// The grant or an ancestor was marked as done.
    Completed = 4 "completed",
    /// The grant or an ancestor passed its expiry.
    Expired = 5 "expired",
    /// A budget cannot cover the tokens asked for.
    Exhausted = 6 "exhausted",
    /// The gate was inherited through a fork; connect a new one.
    Forked = 7 "forked",
    /// The gate or the permit was closed.
    Closed = 8 "closed",
    /// The gate failed, or was misused.
    Internal = 9 "internal",
    /// The gate has no lease, so it cannot trust what it knows.
    Stale = 32 "stale",
    /// The grant, an ancestor, the model or the whole fleet is paused.
    Paused = 64 "paused",
    /// The grant or an ancestor passed its review date.
    ReviewDue = 65 "review_due",
    /// A person has yet to decide on one of the grant's actions.
    AwaitingApproval = 66 "awaiting_approval",
    /// The grant came from a backup, and has not been released.
    Quarantined = 67 "quarantined",
    /// A stop is on its way to the store.
    Stopping = 68 "stopping",
    /// The gate is fetching more of the budget.
    Refilling = 69 "refilling",
    /// The gate has yet to reach the ticket's revision.
    Syncing = 70 "syncing",
    /// The grant or an ancestor has reached its rate.
    Throttled = 71 "throttled",
    /// The key of the grant or an ancestor has not checked in.
    Unattended = 72 "unattended",
}

impl Reason {
    /// The stable number.
    pub fn code(self) -> u8 {
        self as u8
    }

    /// Whether a permit that is denied for this reason stays denied.
    pub fn is_final(self) -> bool {
        self.code() < Self::Stale.code()
    }

    /// The status with which an HTTP server refuses a request for this reason.
    pub fn http_status(self) -> u16 {
        match self {
            Self::UnknownKey => 401,
            Self::OutOfScope | Self::Revoked | Self::Completed | Self::Expired => 403,
            Self::Exhausted => 429,
            Self::Forked | Self::Closed | Self::Internal => 500,
            _ => 503,
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A refusal, as an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("denied: {reason}")]
pub struct Denied {
    reason: Reason,
    resets_at: Option<SystemTime>,
}

impl From<Reason> for Denied {
    fn from(reason: Reason) -> Self {
        Self { reason, resets_at: None }
    }
}

impl Denied {
    /// A refusal as `exhausted`, by a budget whose next period begins at that time.
    pub fn exhausted_until(resets_at: SystemTime) -> Self {
        Self { reason: Reason::Exhausted, resets_at: Some(resets_at) }
    }

    /// Why.
    pub fn reason(self) -> Reason {
        self.reason
    }

    /// When a new request can have the tokens that this one was refused, if a period brings them.
    pub fn resets_at(self) -> Option<SystemTime> {
        self.resets_at
    }

    /// Whether the same request may succeed later.
    pub fn is_retryable(self) -> bool {
        !self.reason.is_final()
    }
}
