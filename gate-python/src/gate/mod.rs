//! The gate: connecting, admitting and closing.

mod batch;
mod permit;

use std::time::Duration;

use gate_core::{Config, Denied, Ticket};
use hmac::{Hmac, KeyInit, Mac};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyCFunction, PyDict, PyTuple};
use sha2::Sha256;

pub(crate) use self::batch::Batch;
pub(crate) use self::permit::Permit;
use crate::seconds;
use crate::verdict::{Verdicts, raise};
use crate::wakeups::Wakeups;

pyo3::import_exception!(haltgate._errors, ConnectError);

#[pyclass(frozen, weakref, module = "haltgate")]
#[derive(Debug)]
pub(crate) struct Gate {
    pub(crate) core: gate_core::Gate,
    pub(crate) verdicts: &'static Verdicts,
    name: String,
}

#[pymethods]
impl Gate {
    #[staticmethod]
    #[pyo3(signature = (url=None, token=None, timeout=5.0, *, name=None, outage_grace=None))]
    fn connect(
        py: Python<'_>,
        url: Option<String>,
        token: Option<String>,
        timeout: f64,
        name: Option<String>,
        outage_grace: Option<f64>,
    ) -> PyResult<Bound<'_, Self>> {
        let failed = |error: gate_core::ConnectError| ConnectError::new_err(error.to_string());
        let mut config = Config::from_env_with(url, token).map_err(failed)?;
        config.timeout = seconds("timeout", timeout)?;
        config.name = name.unwrap_or(config.name);
        if let Some(grace) = outage_grace {
            config.outage_grace = seconds("outage_grace", grace)?;
        }
        let name = config.name.clone();
        let core = py.detach(|| gate_core::Gate::connect(config)).map_err(failed)?;
        if core.is_observing() {
            let message = "the gate %s has an observer's token, so it enforces nothing";
            py.import("logging")?
                .call_method1("getLogger", ("haltgate",))?
                .call_method1("warning", (message, &name))?;
        }
        let gate =
            Bound::new(py, Self { core: core.clone(), verdicts: Verdicts::shared(py)?, name })?;

        // Run at collection and at exit: a gate that never says goodbye strands its slices.
        let close = move |args: &Bound<'_, PyTuple>, _: Option<&Bound<'_, PyDict>>| {
            args.py().detach(|| core.close())
        };
        let close = PyCFunction::new_closure(py, None, None, close)?;
        py.import("weakref")?.call_method1("finalize", (&gate, close))?;
        Ok(gate)
    }

    #[pyo3(signature = (key, model=None))]
    fn admit(slf: &Bound<'_, Self>, key: Key, model: Option<String>) -> PyResult<Permit> {
        // No grant lists the empty name, so without a model only an unlimited scope passes.
        let admitted = slf.get().core.admit(key, model.as_deref().unwrap_or_default());
        Self::issue(slf, admitted, model)
    }

    fn admit_ignoring_scope(slf: &Bound<'_, Self>, key: Key) -> PyResult<Permit> {
        Self::issue(slf, slf.get().core.admit_ignoring_scope(key), None)
    }

    fn admit_or_hold(slf: &Bound<'_, Self>, key: Key) -> PyResult<Permit> {
        Self::issue(slf, slf.get().core.admit_or_hold(key), None)
    }

    fn admit_one_of(slf: &Bound<'_, Self>, keys: Vec<Key>) -> PyResult<Permit> {
        Self::issue(slf, slf.get().core.admit_one_of(&keys), None)
    }

    fn sign(&self, text: &[u8]) -> Option<String> {
        let signer = Hmac::<Sha256>::new_from_slice(self.core.fleet_secret()?).ok()?;
        Some(hex::encode(&signer.chain_update(text).finalize().into_bytes()[..12]))
    }

    #[getter]
    fn is_observing(&self) -> bool {
        self.core.is_observing()
    }

    #[pyo3(signature = (ticket, model=None))]
    fn attach(slf: &Bound<'_, Self>, ticket: &str, model: Option<String>) -> PyResult<Permit> {
        let ticket = ticket.parse::<Ticket>().map_err(|e| PyValueError::new_err(e.to_string()))?;
        let core = &slf.get().core;
        let permit = match &model {
            Some(model) => core.attach(ticket, model),
            None => core.attach_ignoring_scope(ticket),
        };
        Self::issue(slf, Ok(permit), model)
    }

    fn batch(slf: &Bound<'_, Self>) -> Batch {
        Batch::new(slf)
    }

    fn wakeups(&self) -> PyResult<Wakeups> {
        Ok(Wakeups(self.core.wakeups()?))
    }

    fn status(&self) -> Status {
        let status = self.core.status();
        Status {
            is_ready: status.is_ready(),
            is_closed: status.is_closed,
            lease_remaining: status.lease_remaining.as_secs_f64(),
            stale_for: status.stale_for.as_ref().map(Duration::as_secs_f64),
            grace_remaining: status.grace_remaining.as_ref().map(Duration::as_secs_f64),
            revision: status.revision,
            problem: status.problem.map(|problem| problem.to_string()),
        }
    }

    fn metrics(&self) -> String {
        self.core.metrics().to_string()
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.core.close());
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close(_exception.py());
    }

    fn __repr__(&self) -> String {
        format!("<Gate {:?}>", self.name)
    }
}

impl Gate {
    fn issue(
        gate: &Bound<'_, Self>,
        admitted: Result<gate_core::Permit, Denied>,
        model: Option<String>,
    ) -> PyResult<Permit> {
        Ok(Permit::new(gate, admitted.map_err(raise)?, model))
    }
}

#[pyfunction]
pub(crate) fn has_observer_token() -> bool {
    Config::from_env().is_ok_and(|config| gate_core::protocol::is_observer_token(&config.token))
}

#[derive(FromPyObject)]
enum Key {
    #[pyo3(annotation = "str")]
    Text(PyBackedStr),
    #[pyo3(annotation = "bytes")]
    Bytes(PyBackedBytes),
}

impl AsRef<[u8]> for Key {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Bytes(bytes) => bytes,
        }
    }
}

#[pyclass(frozen, get_all, module = "haltgate")]
#[derive(Debug)]
pub(crate) struct Status {
    is_ready: bool,
    is_closed: bool,
    lease_remaining: f64,
    stale_for: Option<f64>,
    grace_remaining: Option<f64>,
    revision: u64,
    problem: Option<String>,
}

#[pymethods]
impl Status {
    fn __repr__(&self) -> String {
        let Self { lease_remaining, revision, problem, .. } = self;
        let problem = problem.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        format!("<Status revision {revision}, {lease_remaining:.3} s of lease{problem}>")
    }
}
