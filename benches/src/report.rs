//! Prints rows as they are measured, as a Markdown table.

use std::fmt;
use std::process::ExitCode;

use crate::Figure;

/// One run's table.
#[derive(Debug)]
pub struct Report {
    /// A benchmark runs if its name holds any of these, or if there are none.
    wanted: Vec<String>,
    rows: usize,
    missed: usize,
}

impl Report {
    pub fn of(wanted: Vec<String>) -> Self {
        Self { wanted, rows: 0, missed: 0 }
    }

    /// Whether the benchmark of this name was asked for.
    pub fn wants(&self, name: &str) -> bool {
        self.wanted.is_empty() || self.wanted.iter().any(|word| name.contains(word.as_str()))
    }

    pub fn add(&mut self, row: Row) {
        self.missed += usize::from(row.is_met() == Some(false));
        self.print(&row);
    }

    /// Lists a row that could not be measured, so that nobody takes its absence for a pass.
    pub fn skip(&mut self, what: &str, why: &str) {
        self.print(&format_args!("| {what} | | | | | | skipped: {why} |"));
    }

    /// Status 3 if a target was missed, and a failure if no benchmark had any of the names.
    pub fn finish(self) -> ExitCode {
        match self {
            Self { rows: 0, wanted, .. } => {
                eprintln!("No benchmark's name holds any of {wanted:?}.");
                ExitCode::FAILURE
            }
            Self { missed: 0, .. } => ExitCode::SUCCESS,
            Self { missed, rows, .. } => {
                eprintln!("{missed} of {rows} rows missed their targets.");
                ExitCode::from(3)
            }
        }
    }

    fn print(&mut self, row: &dyn fmt::Display) {
        if self.rows == 0 {
            println!("| what | figure | floor or peer | its figure | ratio | target | |");
            println!("| --- | ---: | --- | ---: | ---: | --- | --- |");
        }
        self.rows += 1;
        println!("{row}");
    }
}

/// What a row must show.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The figure itself is no more than this, in the same unit.
    AtMost(Figure),
    /// The figure is no more than this many times its floor's or peer's.
    AtMostTimes(f64),
    /// The peer takes at least this many times as long.
    TimesFaster(f64),
}

/// One figure, and what it is judged by.
#[derive(Clone, Debug)]
#[must_use]
pub struct Row {
    what: String,
    figure: Figure,
    beside: Option<(String, Figure)>,
    ratio: Option<f64>,
    target: Option<Target>,
}

impl Row {
    pub fn new(what: impl Into<String>, figure: impl Into<Figure>) -> Self {
        Self { what: what.into(), figure: figure.into(), beside: None, ratio: None, target: None }
    }

    /// Names the floor or peer, which must have been measured in the same run.
    pub fn beside(self, name: impl Into<String>, figure: impl Into<Figure>) -> Self {
        let figure = figure.into();
        let ratio = Some(self.figure.amount() / figure.amount());
        Self { beside: Some((name.into(), figure)), ratio, ..self }
    }

    /// Replaces the quotient of the two figures with a better estimate, from paired rounds.
    pub fn with_ratio(self, ratio: f64) -> Self {
        Self { ratio: Some(ratio), ..self }
    }

    pub fn target(self, target: impl Into<Option<Target>>) -> Self {
        Self { target: target.into(), ..self }
    }

    fn is_met(&self) -> Option<bool> {
        self.target.map(|target| match target {
            Target::AtMost(most) => self.figure.amount() <= most.amount(),
            Target::AtMostTimes(most) => self.ratio.is_some_and(|ratio| ratio <= most),
            Target::TimesFaster(least) => self.ratio.is_some_and(|ratio| ratio * least <= 1.0),
        })
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "| {} | {} |", self.what, self.figure)?;
        match &self.beside {
            Some((name, figure)) => write!(f, " {name} | {figure} |")?,
            None => f.write_str(" | |")?,
        }
        match (self.ratio, self.target) {
            (Some(ratio), Some(Target::TimesFaster(_))) => {
                write!(f, " {:.1}x faster |", ratio.recip())?;
            }
            (Some(ratio), _) => write!(f, " {ratio:.2}x |")?,
            (None, _) => f.write_str(" |")?,
        }
        match self.target {
            Some(Target::AtMost(most)) => write!(f, " at most {most} |")?,
            Some(Target::AtMostTimes(most)) => write!(f, " at most {most}x |")?,
            Some(Target::TimesFaster(least)) => write!(f, " at least {least}x faster |")?,
            None => f.write_str(" |")?,
        }
        f.write_str(self.is_met().map_or(" |", |met| if met { " met |" } else { " MISSED |" }))
    }
}

#[cfg(test)]
mod tests {
    use super::Figure::{Bytes, Nanos};
    use super::*;

    #[test]
    fn row_shows_both_figures_their_ratio_and_the_outcome() {
        let row = Row::new("ours", Nanos(250.0)).beside("theirs", Nanos(1600.0));
        assert_eq!(
            row.target(Target::TimesFaster(6.0)).to_string(),
            "| ours | 250 ns | theirs | 1.60 µs | 6.4x faster | at least 6x faster | met |"
        );
    }

    #[test]
    fn each_kind_of_target_can_be_missed() {
        let row = Row::new("ours", Bytes(300.0)).beside("theirs", Bytes(100.0));
        for target in
            [Target::AtMost(Bytes(200.0)), Target::AtMostTimes(2.0), Target::TimesFaster(1.0)]
        {
            assert_eq!(row.clone().target(target).is_met(), Some(false));
        }
    }

    #[test]
    fn ratio_without_a_floor_is_missed() {
        assert_eq!(
            Row::new("ours", Nanos(1.0)).target(Target::AtMostTimes(2.0)).is_met(),
            Some(false)
        );
    }
}
