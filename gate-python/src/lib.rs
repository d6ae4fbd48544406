//! `haltgate._native`: gate-core's types for Python. It translates, and decides nothing.
//!
//! A check keeps the GIL; whatever can block releases it. The docs are in `_native.pyi`.

mod gate;
mod verdict;
mod wakeups;

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        gate::{Batch, Gate, Permit, Status, has_observer_token},
        verdict::{Refusal, Verdict},
        wakeups::Wakeups,
    };
}

/// Anything too long to represent, infinity included, is simply the longest duration.
fn seconds(name: &str, seconds: f64) -> PyResult<Duration> {
    if seconds >= 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    } else {
        Err(PyValueError::new_err(format!("{name} must be zero or more seconds, not {seconds}")))
    }
}
