//! rankwire's errors as Python's exceptions.

use std::io::Write;

use pyo3::prelude::*;

/// The result of a method. Both a rankwire error and a Python one convert to it with `?`.
pub(crate) type Outcome<T> = Result<T, Raised>;

/// An exception on its way to Python.
pub(crate) enum Raised {
    Rankwire(rankwire::Error),
    Python(PyErr),
}

impl From<rankwire::Error> for Raised {
    fn from(error: rankwire::Error) -> Self {
        Self::Rankwire(error)
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        match raised {
            Raised::Python(error) => error,
            Raised::Rankwire(error) => Python::attach(|py| {
                exception(py, &error).map_or_else(|failure| failure, PyErr::from_value)
            }),
        }
    }
}

/// `error` as a `rankwire.Error`.
pub(crate) fn exception<'py>(
    py: Python<'py>,
    error: &rankwire::Error,
) -> PyResult<Bound<'py, PyAny>> {
    let diagnosis = serde_json::json!(error).to_string();
    diagnosis_module(py)?.call_method1("Error", (error.to_string(), diagnosis))
}

/// Shows a failure that has no Python caller to raise to. It goes straight to stderr, since `logging`
/// needs the GIL, which a stuck thread may hold until the process is ended.
pub(crate) fn report(error: &rankwire::Error) {
    let _ = std::io::stderr().write_all(format!("rankwire: {error}\n").as_bytes());
}

/// `party` as a `rankwire.Party`.
pub(crate) fn party<'py>(
    py: Python<'py>,
    party: &rankwire::error::Party,
) -> PyResult<Bound<'py, PyAny>> {
    let address = party.address.map(|address| address.to_string());
    let fields = (party.rank, &party.host, party.pid, address, &party.interface);
    diagnosis_module(py)?.call_method1("Party", fields)
}

/// What to tell the other ranks when `exception` ends this one, unless it is a clean exit.
pub(crate) fn abort_reason(exception: &Bound<'_, PyAny>) -> PyResult<Option<String>> {
    diagnosis_module(exception.py())?.call_method1("abort_reason", (exception,))?.extract()
}

fn diagnosis_module(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("rankwire._diagnosis")
}
