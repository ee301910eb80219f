//! `rankwire._native`, the compiled half of the Python package. `rankwire/_native.pyi` has its types.
//!
//! No thread of the library ever waits for the interpreter: they queue their log records, and the
//! caller's own thread holds and releases the buffers that they use.

mod arguments;
mod buffer;
mod config;
mod error;
mod group;
mod job;
mod logging;
mod select;
mod store;
mod wait;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `rankwire` command. `program` is the words that start it in a new process.
#[pyfunction]
fn run_command(py: Python<'_>, program: Vec<OsString>, args: Vec<OsString>) -> u8 {
    py.detach(|| rankwire_cli::run_as(&program, args))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        config::launch,
        group::{Group, unique_id},
        job::{Job, is_this_host, meeting_settings, missing_ranks},
        logging::{restart_logging, stop_logging},
        run_command,
        select::{interfaces, select_interface},
        store::Store,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
