//! Every limit on what users send. A refusal names the limit, as `docs/limits.md` lists it.

use crate::api::types::{Code, Problem};

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub name: &'static str,
    pub max: u64,
}

macro_rules! limits {
    ($($(#[$doc:meta])* $constant:ident $name:literal = $max:expr;)*) => {
        $($(#[$doc])* pub const $constant: Limit = Limit { name: $name, max: $max };)*
    };
}

limits! {
    /// One segment of a grant's name, or a token's name.
    NAME_BYTES "name_bytes" = 64;
    /// An owner, a model, or a label's key or value.
    FIELD_BYTES "field_bytes" = 256;
    /// A purpose or a reason.
    TEXT_BYTES "text_bytes" = 1024;
    LABELS "labels" = 32;
    MODELS "models" = 32;
    DEPTH "depth" = gate_core::protocol::MAX_DEPTH as u64;
    /// Children of one grant that have not been revoked or completed.
    CHILDREN "children" = 10_000;
    /// Grants under one root that have not been archived.
    TREE_GRANTS "tree_grants" = 250_000;
    BUDGET_TOKENS "budget_tokens" = gate_core::protocol::MAX_TOKENS;
    IDEMPOTENCY_KEY_BYTES "idempotency_key_bytes" = 256;
    BODY_BYTES "body_bytes" = 64 << 10;
    /// An import's file, and its request.
    IMPORT_BYTES "import_bytes" = 128 << 20;
    IMPORT_ROWS "import_rows" = 250_000;
}

impl Limit {
    pub fn check(self, what: &str, amount: impl TryInto<u64>) -> Result<(), Problem> {
        match amount.try_into() {
            Ok(amount) if amount <= self.max => Ok(()),
            _ => Err(self.exceeded(what)),
        }
    }

    pub fn exceeded(self, what: &str) -> Problem {
        let Self { name, max } = self;
        Problem {
            code: Code::LimitExceeded,
            message: format!("{what} is over the limit {name} ({max})"),
        }
    }
}
