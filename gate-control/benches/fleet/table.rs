//! Prints figures as they are measured, as a Markdown table.

use std::process::ExitCode;
use std::time::Duration;
use std::{fmt, io};

use lab::bench::fleet::Report;

use self::Figure::{Bytes, Count, Millis, Percent, Times};

#[derive(Clone, Copy)]
pub enum Figure {
    Count(u64),
    Percent(f64),
    Bytes(f64),
    Millis(f64),
    Times(f64),
}

#[derive(Default)]
pub struct Table {
    benchmark: String,
    missed: usize,
    unfinished: usize,
}

impl Table {
    pub fn start() -> Self {
        println!("| benchmark | what | figure | target | |\n| --- | --- | ---: | --- | --- |");
        Self::default()
    }

    /// An error is a row too, so that nobody takes missing figures for a pass.
    pub fn section(&mut self, benchmark: String, run: impl FnOnce(&mut Self) -> io::Result<()>) {
        self.benchmark = benchmark;
        if let Err(error) = run(self) {
            self.unfinished += 1;
            println!("| {} | {error} | | | NOT FINISHED |", self.benchmark);
        }
    }

    /// A figure that has no target.
    pub fn show(&self, what: &str, figure: impl Into<Figure>) {
        println!("| {} | {what} | {} | | |", self.benchmark, figure.into());
    }

    pub fn at_most<F: Into<Figure>>(&mut self, what: &str, figure: F, most: F) {
        self.judge(what, figure.into(), "at most", most.into(), f64::le);
    }

    pub fn under<F: Into<Figure>>(&mut self, what: &str, figure: F, limit: F) {
        self.judge(what, figure.into(), "under", limit.into(), f64::lt);
    }

    pub fn at_least<F: Into<Figure>>(&mut self, what: &str, figure: F, least: F) {
        self.judge(what, figure.into(), "at least", least.into(), f64::ge);
    }

    pub fn none(&mut self, what: &str, count: u64) {
        self.at_most(what, Count(count), Count(0));
    }

    /// Refusals count too, since a gate that was stale from the start has no lapse to show.
    pub fn no_lapse(&mut self, during: &str, report: &Report) -> io::Result<()> {
        let Report { lapses, served, .. } = report;
        let refused = served.tokens_refused + served.admissions_refused;
        self.none(&format!("{during}: lapses"), *lapses);
        if refused > 0 {
            self.none(&format!("{during}: tokens and admissions refused"), refused);
        } else if served.tokens_allowed == 0 {
            return Err(io::Error::other("no stream was running"));
        }
        Ok(())
    }

    pub fn finish(self) -> ExitCode {
        let Self { missed, unfinished, .. } = self;
        eprintln!("Targets missed: {missed}. Benchmarks not finished: {unfinished}.");
        match (unfinished, missed) {
            (0, 0) => ExitCode::SUCCESS,
            (0, _) => ExitCode::from(3),
            _ => ExitCode::FAILURE,
        }
    }

    fn judge(
        &mut self,
        what: &str,
        figure: Figure,
        relation: &str,
        target: Figure,
        holds: fn(&f64, &f64) -> bool,
    ) {
        let is_met = holds(&figure.amount(), &target.amount());
        self.missed += usize::from(!is_met);
        let outcome = if is_met { "met" } else { "MISSED" };
        println!("| {} | {what} | {figure} | {relation} {target} | {outcome} |", self.benchmark);
    }
}

impl Figure {
    fn amount(self) -> f64 {
        match self {
            Count(count) => count as f64,
            Percent(amount) | Bytes(amount) | Millis(amount) | Times(amount) => amount,
        }
    }
}

impl From<Duration> for Figure {
    fn from(time: Duration) -> Self {
        Millis(1e3 * time.as_secs_f64())
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Count(count) => write!(f, "{count}"),
            Percent(share) if share < 1.0 => write!(f, "{share:.3}%"),
            Percent(share) => write!(f, "{share:.1}%"),
            Bytes(bytes) => write!(f, "{:.2} MB", bytes / 1e6),
            Millis(millis) if millis < 1e3 => write!(f, "{millis:.1} ms"),
            Millis(millis) => write!(f, "{:.2} s", millis / 1e3),
            Times(ratio) => write!(f, "{ratio:.2}x"),
        }
    }
}
