//! The options that set a grant's limits, and `haltgate grant check-in`.

use clap::Args;
use model::api::{ActionRequest, Problem};
use model::spending;

use super::args::Global;
use super::outcome::{Failure, Report};
use super::render;

#[derive(Args)]
#[command(next_help_heading = "Limits, over the grant and all below it (`none` removes one)")]
pub(super) struct Limits {
    /// The most prompt and generated tokens, such as 500k
    #[arg(long, value_name = "TOKENS", value_parser = budget)]
    budget: Option<Budget>,
    /// How often the budget comes back: day, week, month (all in UTC) or a duration
    #[arg(long, value_name = "PERIOD")]
    per: Option<String>,
    /// The share of the budget whose use is logged as a warning [default: 80%]
    #[arg(long, value_name = "PERCENT", value_parser = spending::warn_at)]
    warn_at: Option<u8>,
    /// How fast it may spend, such as 60k/min. Faster requests wait
    #[arg(long, value_name = "TOKENS/TIME")]
    rate: Option<String>,
    /// What it may spend at once under that rate [default: a minute's worth]
    #[arg(long, value_name = "TOKENS", value_parser = |text: &str| spending::tokens("burst", text))]
    burst: Option<u64>,
    /// Hold it once its key has not checked in for this long, such as 30s
    #[arg(long, value_name = "DURATION")]
    check_in: Option<String>,
}

/// `None` is unlimited.
#[derive(Clone, Copy)]
pub(super) struct Budget(pub Option<u64>);

impl From<Limits> for ActionRequest {
    fn from(Limits { budget, per, warn_at, rate, burst, check_in }: Limits) -> Self {
        let (unlimited, budget) =
            (matches!(budget, Some(Budget(None))), budget.and_then(|it| it.0));
        Self { budget, unlimited, per, warn_at, rate, burst, check_in, ..Self::default() }
    }
}

pub(super) fn budget(text: &str) -> Result<Budget, Problem> {
    (!spending::is_off(text)).then(|| spending::tokens("budget", text)).transpose().map(Budget)
}

pub(super) fn check_in(global: &Global) -> Result<Report, Failure> {
    global.report(&global.client()?.check_in()?, render::check_in)
}
