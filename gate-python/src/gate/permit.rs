//! One request's handle.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, UNIX_EPOCH};

use gate_core::Reason;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use super::Gate;
use crate::seconds;
use crate::verdict::{Verdict, Verdicts, raise};

/// How soon a blocked `wait` notices Ctrl-C. A change of verdict wakes it at once.
const SIGNAL_PERIOD: Duration = Duration::from_millis(100);

#[pyclass(frozen, module = "haltgate")]
#[derive(Debug)]
pub(crate) struct Permit {
    pub(crate) core: Arc<gate_core::Permit>,
    verdicts: &'static Verdicts,
    /// Also keeps the gate open for as long as the permit lives.
    #[pyo3(get)]
    gate: Py<Gate>,
    model: OnceLock<String>,
}

#[pymethods]
impl Permit {
    fn check(&self) -> &Py<Verdict> {
        self.verdicts.of(self.core.check())
    }

    #[pyo3(signature = (tokens=1))]
    fn spend(&self, tokens: u64) -> &Py<Verdict> {
        self.verdicts.of(self.core.spend(tokens))
    }

    fn set_prompt(&self, tokens: u64) {
        self.core.set_prompt(tokens);
    }

    fn set_model(&self, model: String) -> PyResult<()> {
        self.core.set_model(&model).map_err(raise)?;
        _ = self.model.set(model);
        Ok(())
    }

    fn enforce_scope(&self) -> PyResult<()> {
        self.core.enforce(Reason::OutOfScope).map_err(raise)
    }

    fn set_aliases(&self, names: Vec<String>) {
        self.core.set_aliases(names);
    }

    fn set_request_id(&self, request_id: &Bound<'_, PyString>) {
        // A client may choose it, and JSON can hold half of a surrogate pair.
        self.core.set_request_id(&request_id.to_string_lossy());
    }

    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<&Py<Verdict>> {
        let timeout = timeout.map_or(Ok(Duration::MAX), |timeout| seconds("timeout", timeout))?;
        let started = Instant::now();
        loop {
            // Read with the GIL held, since regaining it can take long enough to outdate a verdict.
            let verdict = self.core.wait(Duration::ZERO);
            let left = timeout.saturating_sub(started.elapsed());
            if verdict.is_allowed() || verdict.is_final() || left.is_zero() {
                return Ok(self.verdicts.of(verdict));
            }
            _ = py.detach(|| self.core.wait(left.min(SIGNAL_PERIOD)));
            py.check_signals()?;
        }
    }

    #[pyo3(signature = (timeout=None))]
    fn wait_async<'py>(
        slf: &Bound<'py, Self>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        timeout.map(|timeout| seconds("timeout", timeout)).transpose()?;
        waiting(slf.py())?.call_method1("ready", (slf, timeout))
    }

    fn ended<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        waiting(slf.py())?.call_method1("ended", (slf,))
    }

    fn must_end(&self, verdict: &Verdict) -> bool {
        self.core.must_end(verdict.0)
    }

    fn covers(&self, model: &str) -> bool {
        self.core.covers(model)
    }

    fn ticket(&self) -> String {
        self.core.ticket().to_string()
    }

    #[getter]
    fn grant_id(&self) -> String {
        format!("{:016x}", self.core.grant_id())
    }

    #[getter]
    fn model(&self) -> Option<&str> {
        self.model.get().map(String::as_str)
    }

    #[getter]
    fn resets_at(&self) -> Option<u64> {
        let time = self.core.denied(Reason::Exhausted).resets_at()?;
        Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs())
    }

    #[getter]
    fn tree(&self) -> u64 {
        self.core.tree()
    }

    #[getter]
    fn output_tokens(&self) -> u64 {
        self.core.output_tokens()
    }

    #[getter]
    fn needs_charge(&self) -> bool {
        self.core.needs_charge()
    }

    #[getter]
    fn grace_remaining(&self) -> Option<f64> {
        self.core.grace_remaining().as_ref().map(Duration::as_secs_f64)
    }

    fn close(&self) {
        self.core.close();
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close();
    }

    fn __bool__(&self) -> PyResult<bool> {
        Err(PyTypeError::new_err(
            "a permit has no truth value, since it outlives a stop: \
             write `if permit.check():`, or `if permit is not None:`",
        ))
    }

    fn __repr__(&self) -> String {
        format!("<Permit of grant {}>", self.grant_id())
    }
}

impl Permit {
    pub(crate) fn new(
        gate: &Bound<'_, Gate>,
        core: gate_core::Permit,
        model: Option<String>,
    ) -> Self {
        let verdicts = gate.get().verdicts;
        let model = model.map_or_else(OnceLock::new, OnceLock::from);
        Self { core: Arc::new(core), verdicts, gate: gate.clone().unbind(), model }
    }
}

/// The asyncio waits are written in Python, so that the gate's thread never needs the GIL.
fn waiting(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("haltgate._waiting")
}
