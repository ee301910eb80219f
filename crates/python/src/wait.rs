//! Waiting that lets other Python threads run, and that a signal handler's exception ends.

use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, bounded};
use pyo3::prelude::*;
use rankwire::socket::thread;
use rankwire::{Cancel, Cause, Config, Error, Request, Result};

use crate::config::{Options, config};
use crate::error::{Outcome, Raised};
use crate::logging;

/// How long Ctrl-C may go unnoticed.
const SLICE: Duration = Duration::from_millis(50);

/// Starts a request and waits for it. It is abandoned if a signal handler raises.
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
    if let (Err(_), Some(request)) = (&outcome, request) {
        py.detach(move || request.abandon());
    }
    outcome
}

/// Waits for a request that reads the settings as it starts. Its config has a cancel flag.
pub(crate) fn wait_configured<T: Send>(
    py: Python<'_>,
    options: Option<&Options>,
    start: impl FnOnce(Config) -> Result<Request<T>> + Send,
) -> Outcome<T> {
    let request = call_configured(py, options, start)?;
    let value = wait(py, || Ok(request))?;
    logging::deliver(py)?;
    Ok(value)
}

/// Makes a call that reads the settings, and that may wait for a name, an address or its turn.
pub(crate) fn call_configured<T: Send>(
    py: Python<'_>,
    options: Option<&Options>,
    call: impl FnOnce(Config) -> Result<T> + Send,
) -> Outcome<T> {
    // The environment is copied while we are attached, so no Python thread is changing it.
    let cancel = Cancel::new();
    let config = config(py, options)?.freeze_environment().cancel(cancel.clone());
    wait_on_thread(py, &cancel, || call(config))
}

/// Waits for a call that has no request, on a thread of its own. `cancel` must end it.
pub(crate) fn wait_on_thread<T: Send>(
    py: Python<'_>,
    cancel: &Cancel,
    call: impl FnOnce() -> Result<T> + Send,
) -> Outcome<T> {
    let (sender, receiver) = bounded::<Result<T>>(1);
    let receiver = &receiver;
    let wait = move || {
        let outcome = in_slices(py, move || match receiver.recv_timeout(SLICE) {
            Ok(result) => result.map(Some),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                Err(Error::new(Cause::System, "a call panicked"))
            }
        });
        // Only then is the flag ours to clear: another thread may be ending its own call with it.
        if matches!(outcome, Err(Raised::Python(_))) {
            cancel.set();
            py.detach(move || drop(receiver.recv()));
            cancel.clear();
        }
        outcome
    };
    let outcome = thread::beside("rankwire-call", move || drop(sender.send(call())), wait)?;
    logging::deliver(py)?;
    outcome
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
        // Delivery runs Python code, in which Ctrl-C would be raised and the value lost. So what was
        // logged on the way to a value is left to the courier.
        if let Ok(Some(value)) = result {
            return Ok(value);
        }
        logging::deliver(py)?;
        result?;
        py.check_signals()?;
    }
}
