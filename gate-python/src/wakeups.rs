//! The descriptor that event loops wait on.

use std::os::fd::{AsRawFd, RawFd};

use pyo3::prelude::*;

#[pyclass(frozen, module = "haltgate")]
#[derive(Debug)]
pub(crate) struct Wakeups(pub(crate) gate_core::Wakeups);

#[pymethods]
impl Wakeups {
    fn fileno(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    fn clear(&self) {
        self.0.clear();
    }
}
