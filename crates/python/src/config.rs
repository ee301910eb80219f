//! Keyword arguments as a [`Config`].

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyMapping, PyString};
use rankwire::Config;
use rankwire::config::Setting;

use crate::error::Outcome;
use crate::logging;

/// A function's `**options`.
pub(crate) type Options<'py> = Bound<'py, PyDict>;

/// The config that `options` describe. `None` leaves a setting to the environment.
///
/// Use it while attached: other Python threads then cannot change the environment as it is read.
pub(crate) fn config(py: Python<'_>, options: Option<&Options>) -> Outcome<Config> {
    logging::start(py)?;
    let mut config = Config::new();
    for (option, value) in options.into_iter().flatten() {
        let option: String = option.extract()?;
        let with = |config: Config, setting| match value.is_none() {
            true => Ok(config),
            false => text(&option, &value).map(|text| config.with(setting, text)),
        };
        let by_name = || entries(&value);
        config = match &*option {
            "interfaces" => with(config, Setting::Interfaces)?,
            "family" => with(config, Setting::Family)?,
            "root" => with(config, Setting::Root)?,
            "job_key" => with(config, Setting::JobKey)?,
            "timeout" => with(config, Setting::Timeout)?,
            "link_timeout" => with(config, Setting::LinkTimeout)?,
            "port_range" => with(config, Setting::PortRange)?,
            "advertise" => with(config, Setting::Advertise)?,
            "encrypt" => with(config, Setting::Encrypt)?,
            "name" if value.is_none() => config,
            "name" => config.name(&text(&option, &value)?),
            "must_agree" => by_name()?.into_iter().try_fold(config, |config, (name, value)| {
                value.str().map(|value| config.must_agree(&name, value))
            })?,
            "settings" => {
                for (name, value) in by_name()? {
                    if !value.is_none() {
                        config.set(&name, &text(&name, &value)?)?;
                    }
                }
                config
            }
            _ => Err(PyTypeError::new_err(format!("there is no option {option:?}")))?,
        };
    }
    Ok(config)
}

fn entries<'py>(mapping: &Bound<'py, PyAny>) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
    if mapping.is_none() { Ok(Vec::new()) } else { mapping.cast::<PyMapping>()?.items()?.extract() }
}

/// `value` as its variable would hold it.
fn text(name: &str, value: &Bound<'_, PyAny>) -> PyResult<String> {
    if value.is_instance_of::<PyString>() {
        value.extract()
    } else if value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>() {
        Ok(value.to_string())
    } else if let Ok(duration) = value.extract::<Duration>() {
        Ok(duration.as_secs_f64().to_string())
    } else {
        let given = value.get_type().name()?;
        Err(PyTypeError::new_err(format!(
            "{name} takes text, a number or a positive timedelta, not this {given}"
        )))
    }
}

/// This process's rank and the job's size, from torchrun, Slurm or an MPI launcher.
#[pyfunction]
pub(crate) fn launch() -> Outcome<(u32, u32)> {
    let launch = Config::new().load()?.launch()?;
    Ok((launch.rank, launch.nranks))
}
