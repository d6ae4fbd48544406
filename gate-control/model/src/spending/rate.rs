//! How fast a grant may spend.

use std::fmt;

use crate::limits::BUDGET_TOKENS;
use crate::problem::{Result, refuse};

const WANTED: &str = "tokens and a time, such as 60k/min or 1000/s";

/// In any time `t`, at most `tokens × t / seconds + burst`. None of them is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub tokens: u64,
    pub seconds: u32,
    pub burst: u64,
}

impl Rate {
    /// `60k/min`, `1000/s`, `5000 tokens per 10s` or `60k tpm`, with a minute's worth as its burst.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim().to_ascii_lowercase();
        let abbreviated =
            |(suffix, unit)| text.strip_suffix::<&str>(suffix).map(|count| (count, unit));
        let parts = (text.split_once('/').or_else(|| text.split_once(" per ")))
            .or_else(|| [("tpm", "min"), ("tps", "s")].into_iter().find_map(abbreviated));
        let Some((count, unit)) = parts else { refuse!(Invalid, "rate needs {WANTED}") };
        let tokens = super::tokens("rate", count.trim_end().trim_end_matches("tokens"))?;
        let seconds = super::whole_seconds("rate", unit, WANTED)?;
        if tokens == 0 {
            refuse!(Invalid, "a rate of zero would hold the grant for good; pause it instead");
        }
        let burst = Self { tokens, seconds, burst: 1 }.usual_burst();
        BUDGET_TOKENS.check("a minute's worth of that rate", burst)?;
        Ok(Self { tokens, seconds, burst })
    }

    /// A minute's worth.
    pub fn usual_burst(self) -> u64 {
        (self.tokens * 60 / u64::from(self.seconds)).max(1)
    }

    pub fn is_faster_than(self, other: Self) -> bool {
        u128::from(self.tokens) * u128::from(other.seconds)
            > u128::from(other.tokens) * u128::from(self.seconds)
    }
}

/// Without its burst.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match super::in_one_unit(self.seconds) {
            (1, unit) => write!(f, "{}/{unit}", self.tokens),
            (count, unit) => write!(f, "{}/{count}{unit}", self.tokens),
        }
    }
}
