//! What a policy makes of an action. The policy rules, and the ledger acts on the ruling.

use jiff::SignedDuration;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ruling {
    pub handling: Handling,
    /// The rule that let it go ahead.
    pub rule: Option<String>,
    /// For people. It quotes nothing from the action.
    pub why: String,
    /// How long an approval can be claimed.
    pub valid_for: SignedDuration,
    /// What to redact before the arguments are stored.
    pub redact: Vec<String>,
    /// How often in a row one key may ask for the same action. Once more pauses its grant.
    pub identical_calls: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Handling {
    Automatic,
    Ask(Ask),
    Deny,
}

/// How an action is put to a person.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ask {
    /// A token's name. `None` leaves it to any approver.
    pub approver: Option<String>,
    pub backup: Option<String>,
    /// Shorter than the deadline. Both count from the request.
    pub escalate_after: SignedDuration,
    pub deadline: SignedDuration,
    pub hold_tokens: bool,
}

/// The version of the condition language, which is stored with each policy that is applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Language(pub u32);

impl Ruling {
    pub fn is_automatic(&self) -> bool {
        self.handling == Handling::Automatic
    }

    pub fn ask(&self) -> Option<&Ask> {
        match &self.handling {
            Handling::Ask(ask) => Some(ask),
            Handling::Automatic | Handling::Deny => None,
        }
    }
}

impl Language {
    /// That of a policy stored without one.
    pub const FIRST: Self = Self(0);
    pub const CURRENT: Self = Self(1);

    pub fn is_first(&self) -> bool {
        *self == Self::FIRST
    }
}
