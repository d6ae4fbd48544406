//! A measured amount, with its unit.

use std::fmt;
use std::time::Duration;

/// Displays with about three digits, in a unit that fits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Figure {
    Nanos(f64),
    Bytes(f64),
    Percent(f64),
    Count(u32),
}

impl Figure {
    pub(crate) fn amount(self) -> f64 {
        match self {
            Self::Nanos(amount) | Self::Bytes(amount) | Self::Percent(amount) => amount,
            Self::Count(count) => count.into(),
        }
    }
}

impl From<Duration> for Figure {
    fn from(time: Duration) -> Self {
        Self::Nanos(time.as_secs_f64() * 1e9)
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut units, step): (&[&str], f64) = match self {
            Self::Nanos(_) => (&[" ns", " µs", " ms", " s"], 1000.0),
            Self::Bytes(_) => (&[" B", " KiB", " MiB", " GiB"], 1024.0),
            Self::Percent(_) => (&["%"], f64::INFINITY),
            Self::Count(count) => return write!(f, "{count}"),
        };
        let mut amount = self.amount();
        while amount >= step && units.len() > 1 {
            (amount, units) = (amount / step, &units[1..]);
        }
        let decimals = usize::from(amount < 100.0) + usize::from(amount < 10.0);
        write!(f, "{amount:.decimals$}{}", units[0])
    }
}
