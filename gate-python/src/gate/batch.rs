//! An engine's open requests, checked and charged a step at a time.

use std::sync::Arc;

use gate_core::{Reason, Verdict};
use pyo3::exceptions::{PyKeyError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyType};

use super::Gate;
use super::permit::Permit;

/// Row `i` of each column is one request.
#[pyclass(generic, mapping, module = "haltgate")]
#[derive(Debug)]
pub(crate) struct Batch {
    gate: Py<Gate>,
    /// From an id to its row.
    rows: Py<PyDict>,
    ids: Vec<Py<PyAny>>,
    handles: Vec<Py<Permit>>,
    permits: Vec<Arc<gate_core::Permit>>,
    tokens: Vec<u64>,
    verdicts: Vec<Verdict>,
}

#[pymethods]
impl Batch {
    fn check<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let all_allowed = self.gate.get().core.check_batch(&self.permits, &mut self.verdicts);
        self.refused(py, all_allowed)
    }

    #[pyo3(signature = (tokens=None))]
    fn spend<'py>(
        &mut self,
        py: Python<'py>,
        tokens: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        match tokens {
            Some(tokens) => self
                .read_amounts(tokens.iter().map(|(id, n)| Ok((id, n.extract()?))))
                .and_then(|unknown| self.charge_known(py, unknown)),
            None => {
                self.tokens.fill(1);
                self.charge(py)
            }
        }
    }

    fn spend_outputs<'py>(
        &mut self,
        ids: &Bound<'py, PyList>,
        outputs: &Bound<'py, PyList>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let unknown = self.read_lengths(ids, outputs)?;
        self.charge_known(ids.py(), unknown)
    }

    fn spend_up_to<'py>(
        &mut self,
        ids: &Bound<'py, PyList>,
        outputs: &Bound<'py, PyList>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let unknown = self.read_lengths(ids, outputs)?;
        for (tokens, permit) in self.tokens.iter_mut().zip(&self.permits) {
            *tokens = tokens.saturating_sub(permit.output_tokens());
        }
        self.charge_known(ids.py(), unknown)
    }

    fn __setitem__(&mut self, id: &Bound<'_, PyAny>, permit: Bound<'_, Permit>) -> PyResult<()> {
        let core = Arc::clone(&permit.get().core);
        if let Some(row) = self.find(id)? {
            (self.handles[row], self.permits[row]) = (permit.unbind(), core);
            return Ok(());
        }
        self.rows.bind(id.py()).set_item(id, self.ids.len())?;
        self.ids.push(id.clone().unbind());
        self.handles.push(permit.unbind());
        self.permits.push(core);
        self.tokens.push(0);
        self.verdicts.push(UNKNOWN);
        Ok(())
    }

    fn __getitem__(&self, id: &Bound<'_, PyAny>) -> PyResult<&Py<Permit>> {
        Ok(&self.handles[self.row(id)?])
    }

    fn __delitem__(&mut self, id: &Bound<'_, PyAny>) -> PyResult<()> {
        let (row, rows) = (self.row(id)?, self.rows.bind(id.py()));
        if let Some(last) = self.ids.last() {
            rows.set_item(last, row)?;
        }
        rows.del_item(id)?;
        self.ids.swap_remove(row);
        self.handles.swap_remove(row);
        self.permits.swap_remove(row);
        self.tokens.pop();
        self.verdicts.pop();
        Ok(())
    }

    fn __contains__(&self, id: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.rows.bind(id.py()).contains(id)
    }

    fn __len__(&self) -> usize {
        self.ids.len()
    }
}

const UNKNOWN: Verdict = Verdict::Deny(Reason::Internal);

impl Batch {
    pub(crate) fn new(gate: &Bound<'_, Gate>) -> Self {
        let (ids, handles, permits, tokens, verdicts) = Default::default();
        let rows = PyDict::new(gate.py()).unbind();
        Self { gate: gate.clone().unbind(), rows, ids, handles, permits, tokens, verdicts }
    }

    fn find(&self, id: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
        self.rows.bind(id.py()).get_item(id)?.map(|row| row.extract()).transpose()
    }

    fn row(&self, id: &Bound<'_, PyAny>) -> PyResult<usize> {
        self.find(id)?.ok_or_else(|| PyKeyError::new_err((id.clone().unbind(),)))
    }

    fn read_lengths<'py>(
        &mut self,
        ids: &Bound<'py, PyList>,
        outputs: &Bound<'py, PyList>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        if ids.len() != outputs.len() {
            return Err(PyValueError::new_err("need one output for each id"));
        }
        self.read_amounts(
            ids.iter().zip(outputs).map(|(id, output)| Ok((id, output.len()? as u64))),
        )
    }

    /// All are read before any is charged, so that an error charges nothing. Returns unknown ids.
    fn read_amounts<'py>(
        &mut self,
        amounts: impl Iterator<Item = PyResult<(Bound<'py, PyAny>, u64)>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.tokens.fill(0);
        let (mut unknown_ids, mut next) = (Vec::new(), 0);
        for amount in amounts {
            let (id, tokens) = amount?;
            // Engines mostly keep their order from step to step, which saves the look-up.
            let expected = self.ids.get(next).is_some_and(|known| id.is(known));
            match if expected { Some(next) } else { self.find(&id)? } {
                Some(row) => {
                    self.tokens[row] = self.tokens[row].saturating_add(tokens);
                    next = row + 1;
                }
                None => unknown_ids.push(id),
            }
        }
        Ok(unknown_ids)
    }

    fn charge_known<'py>(
        &mut self,
        py: Python<'py>,
        unknown_ids: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let refused = self.charge(py)?;
        for id in unknown_ids {
            refused.set_item(id, self.gate.get().verdicts.of(UNKNOWN))?;
        }
        Ok(refused)
    }

    fn charge<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let gate = &self.gate.get().core;
        let all_allowed = gate.spend_batch(&self.permits, &self.tokens, &mut self.verdicts);
        self.refused(py, all_allowed)
    }

    fn refused<'py>(&self, py: Python<'py>, all_allowed: bool) -> PyResult<Bound<'py, PyDict>> {
        // Written in Python, since the stable ABI of 3.10 cannot extend `dict`.
        static REFUSALS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let refusals = REFUSALS.import(py, "haltgate._truth", "Refusals")?;
        let refused = refusals.call0()?.cast_into::<PyDict>()?;
        if !all_allowed {
            for (id, &verdict) in self.ids.iter().zip(&self.verdicts) {
                if !verdict.is_allowed() {
                    refused.set_item(id, self.gate.get().verdicts.of(verdict))?;
                }
            }
        }
        Ok(refused)
    }
}
