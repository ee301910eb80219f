//! The interface selector.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rankwire::Settings;
use rankwire::iface::{Candidate, Host, Selection};

use crate::config::{Options, config};
use crate::error::Outcome;

/// The interface and address that this host should use, by `NCCL_SOCKET_IFNAME` and the other
/// settings. With `root`, it is the one that reaches that host. Raises `no-interface` if none will do.
#[pyfunction]
#[pyo3(signature = (**options))]
pub(crate) fn select_interface<'py>(
    py: Python<'py>,
    options: Option<&Options>,
) -> Outcome<Bound<'py, PyAny>> {
    let (settings, host, selection) = select(py, options)?;
    let best =
        selection.selected.first().ok_or_else(|| settings.no_interface(&host, &selection))?;
    Ok(interface(&module(py)?, best)?)
}

/// Every interface of this host: those that can be used, best first, and why the rest cannot.
#[pyfunction]
#[pyo3(signature = (**options))]
pub(crate) fn interfaces<'py>(
    py: Python<'py>,
    options: Option<&Options>,
) -> Outcome<Bound<'py, PyAny>> {
    let (module, (_, _, selection)) = (module(py)?, select(py, options)?);
    let selected = selection.selected.iter().map(|candidate| interface(&module, candidate));
    let skipped = PyDict::new(py);
    for passed_over in &selection.skipped {
        skipped.set_item(&passed_over.name, passed_over.reason.to_string())?;
    }
    Ok(module.call_method1("Selection", (selected.collect::<PyResult<Vec<_>>>()?, skipped))?)
}

fn select(py: Python<'_>, options: Option<&Options>) -> Outcome<(Settings, Host, Selection)> {
    let settings = config(py, options)?.load()?;
    let (host, selection) = py.detach(|| settings.select(settings.root_ip()?))?;
    Ok((settings, host, selection))
}

fn interface<'py>(
    module: &Bound<'py, PyModule>,
    candidate: &Candidate,
) -> PyResult<Bound<'py, PyAny>> {
    let Candidate { name, index, address, alternate, .. } = candidate;
    let fields = (name, address.to_string(), index, alternate.map(|ip| ip.to_string()));
    module.call_method1("Interface", fields)
}

fn module(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("rankwire._selection")
}
