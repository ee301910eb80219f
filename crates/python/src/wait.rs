//! Waiting that lets other Python threads run, and that a signal handler's exception ends.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use pyo3::prelude::*;
use rankwire::{Cancel, Cause, Config, Error, Request, Result};

use crate::config::{Options, config};
use crate::error::{Outcome, Raised};
use crate::logging;

/// How long Ctrl-C may go unnoticed.
const SLICE: Duration = Duration::from_millis(50);

/// Starts a request and waits for it. It is dropped if a signal handler raises.
pub(crate) fn wait<T: Send>(
    py: Python<'_>,
    start: impl FnOnce() -> Result<Request<T>> + Send,
) -> Outcome<T> {
    let (mut start, mut request) = (Some(start), None);
    let outcome = in_slices(py, || {
        if let Some(start) = start.take() {
            request = Some(start()?);
        }
        request.as_mut().map_or(Ok(None), |request| request.wait_timeout(SLICE))
    });
    if outcome.is_err() {
        py.detach(move || drop(request));
    }
    outcome
}

/// Waits for a request that reads the settings as it starts. It starts while we are attached, or
/// another Python thread could change the environment as it is read.
pub(crate) fn wait_configured<T: Send>(
    py: Python<'_>,
    options: Option<&Options>,
    start: impl FnOnce(Config) -> Result<Request<T>>,
) -> Outcome<T> {
    let request = start(config(py, options)?);
    wait(py, || request)
}

/// Waits for a call that has no request, on a thread of its own. `cancel` must end it.
pub(crate) fn wait_on_thread<T: Send>(
    py: Python<'_>,
    cancel: &Cancel,
    call: impl FnOnce() -> Result<T> + Send,
) -> Outcome<T> {
    let (sender, mut receiver) = channel();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .spawn_scoped(scope, move || drop(sender.send(call())))
            .map_err(|error| rankwire::socket::os_error("start a thread", error))?;
        let receiver = &mut receiver;
        let outcome = in_slices(py, move || match receiver.recv_timeout(SLICE) {
            Ok(result) => result.map(Some),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                Err(Error::new(Cause::System, "a call panicked"))
            }
        });
        if matches!(outcome, Err(Raised::Python(_))) {
            cancel.set();
        }
        drop(py.detach(|| thread.join()));
        cancel.clear();
        outcome
    })
}

/// Closes an object that is being freed, and so has no caller to raise to.
pub(crate) fn close_unused(close: impl FnOnce(Python<'_>) -> Outcome<()>) {
    Python::attach(|py| {
        // Objects are freed while an exception unwinds the stack, too.
        let passing = PyErr::take(py);
        match close(py) {
            Ok(()) => {}
            // As in a forked child, whose copy is dead.
            Err(Raised::Rankwire(error)) if error.cause == Cause::InvalidArgument => {}
            Err(Raised::Rankwire(error)) => tracing::warn!(target: "rankwire", "{error}"),
            Err(Raised::Python(error)) => error.write_unraisable(py, None),
        }
        if let Some(exception) = passing {
            exception.restore(py);
        }
    });
}

fn in_slices<T: Send>(
    py: Python<'_>,
    mut slice: impl FnMut() -> Result<Option<T>> + Send,
) -> Outcome<T> {
    loop {
        let result = py.detach(&mut slice);
        // What was logged on the way to a result comes before it.
        logging::deliver(py)?;
        match result? {
            Some(value) => return Ok(value),
            None => py.check_signals()?,
        }
    }
}
