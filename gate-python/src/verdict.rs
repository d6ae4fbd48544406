//! Verdicts, and what a server says when it refuses.

use std::time::{Duration, UNIX_EPOCH};

use gate_core::{Denied, Reason};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

mod python {
    pyo3::import_exception!(haltgate._errors, Denied);
}

pub(crate) fn raise(denied: Denied) -> PyErr {
    python::Denied::new_err(denied.reason().as_str())
}

#[pyclass(frozen, module = "haltgate")]
#[derive(Debug)]
pub(crate) struct Verdict(pub(crate) gate_core::Verdict);

#[pymethods]
impl Verdict {
    fn __bool__(&self) -> bool {
        self.0.is_allowed()
    }

    fn __repr__(&self) -> String {
        format!("<Verdict {}>", self.0)
    }

    #[getter]
    fn held(&self) -> bool {
        self.0.is_held()
    }

    #[getter(r#final)]
    fn is_final(&self) -> bool {
        self.0.is_final()
    }

    #[getter]
    fn reason(&self) -> Option<&'static str> {
        self.0.reason().map(Reason::as_str)
    }
}

/// One object for each verdict, so that a check allocates nothing.
#[derive(Debug)]
pub(crate) struct Verdicts {
    allow: Py<Verdict>,
    refusals: Vec<Py<Verdict>>,
    internal: Py<Verdict>,
}

impl Verdicts {
    pub(crate) fn shared(py: Python<'_>) -> PyResult<&'static Self> {
        static SHARED: PyOnceLock<Verdicts> = PyOnceLock::new();
        SHARED.get_or_try_init(py, || {
            let refusal = |reason: &Reason| Py::new(py, Verdict((*reason).into()));
            Ok(Self {
                allow: Py::new(py, Verdict(gate_core::Verdict::Allow))?,
                refusals: Reason::ALL.iter().map(refusal).collect::<PyResult<_>>()?,
                internal: refusal(&Reason::Internal)?,
            })
        })
    }

    #[inline]
    pub(crate) fn of(&self, verdict: gate_core::Verdict) -> &Py<Verdict> {
        if verdict.is_allowed() {
            return &self.allow;
        }
        self.refusals.iter().find(|known| known.get().0 == verdict).unwrap_or(&self.internal)
    }
}

#[pyclass(frozen, module = "haltgate._native")]
#[derive(Debug)]
pub(crate) struct Refusal(Denied);

#[pymethods]
impl Refusal {
    #[new]
    #[pyo3(signature = (reason, resets_at=None))]
    fn new(reason: &str, resets_at: Option<u32>) -> PyResult<Self> {
        let resets_at = resets_at.map(|second| UNIX_EPOCH + Duration::from_secs(second.into()));
        match Reason::ALL.iter().find(|known| known.as_str() == reason) {
            Some(Reason::Exhausted) if let Some(time) = resets_at => {
                Ok(Self(Denied::exhausted_until(time)))
            }
            Some(&reason) => Ok(Self(reason.into())),
            None => Err(PyValueError::new_err(format!("{reason:?} is not a reason for refusal"))),
        }
    }

    #[getter]
    fn retryable(&self) -> bool {
        self.0.is_retryable()
    }

    #[getter]
    fn description(&self) -> &'static str {
        self.0.reason().description()
    }

    #[getter]
    fn status(&self) -> u16 {
        self.0.reason().http_status()
    }

    #[getter]
    fn headers(&self) -> Vec<(&'static str, String)> {
        let fixed = self.0.http_headers().map(|(name, value)| (name, value.to_owned()));
        fixed.chain(self.0.retry_after().map(|it| ("retry-after", it.to_string()))).collect()
    }

    #[getter]
    fn body(&self) -> String {
        self.0.to_json()
    }
}
