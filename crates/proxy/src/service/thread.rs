//! A service on a thread of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire_socket::Result;
use rankwire_socket::sync::{Condvar, Mutex};
use rankwire_socket::thread::{self, JoinHandle};

use super::{Command, Control, Service, stop_timed_out};
use crate::{Handler, Reason};

/// How long an abort waits for a handler that is in the middle of a call.
const ABORT_WAIT: Duration = Duration::from_millis(80);

/// A [`Service`] that runs on its own thread. Dropping it ends the service at once.
#[derive(Debug)]
pub struct ServiceThread {
    control: Control,
    /// `None` once it has been joined.
    thread: Mutex<Option<JoinHandle>>,
    ending: Arc<Ending>,
}

#[derive(Debug, Default)]
struct Ending {
    has_ended: Mutex<bool>,
    changed: Condvar,
}

/// Announces the end of the thread as it is dropped, even by a panic.
struct Running(Arc<Ending>);

impl<H: Handler<State: Send> + Send + 'static> Service<H> {
    /// Moves the service to a new thread.
    pub fn spawn(mut self) -> Result<ServiceThread> {
        let control = self.control().clone();
        let ending = Arc::<Ending>::default();
        let running = Running(ending.clone());
        let thread = thread::spawn("rankwire-proxy", move || {
            loop {
                match self.progress(None) {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(error) => self.abort(&error.summary),
                }
            }
            drop((self, running));
        })?;
        Ok(ServiceThread { control, thread: Mutex::new(Some(thread)), ending })
    }
}

impl ServiceThread {
    /// Gives the service listeners and clients.
    pub fn control(&self) -> &Control {
        &self.control
    }

    /// Finishes what is in flight, releases every connection, drops the handler, and joins the
    /// thread. If that takes longer than `timeout`, it aborts and fails.
    pub fn stop(&self, timeout: Duration) -> Result<()> {
        self.control.stop();
        if self.join(timeout) {
            return Ok(());
        }
        let error = stop_timed_out(timeout);
        self.abort(&error.summary);
        Err(error)
    }

    /// Ends the service within 100 ms, with no wait for any peer. Calls in flight fail with
    /// `aborted` and this reason.
    ///
    /// It gives false if the handler is blocked. The thread then ends once the handler returns.
    pub fn abort(&self, reason: &str) -> bool {
        self.control.abort(reason);
        self.join(ABORT_WAIT)
    }

    /// Ends the service as dropping it does, but waits up to `patience` for its thread, and so for
    /// its listeners to close. It gives false if the thread is still running.
    pub fn end(&self, patience: Duration) -> bool {
        self.control.send(Command::End(Reason::Stopped));
        self.join(patience)
    }

    fn join(&self, timeout: Duration) -> bool {
        if self.control.is_inherited() {
            return true;
        }
        let started = Instant::now();
        let mut has_ended = self.ending.has_ended.lock();
        while !*has_ended {
            let Some(left) = timeout.checked_sub(started.elapsed()) else { return false };
            self.ending.changed.wait_for(&mut has_ended, left);
        }
        if let Some(thread) = self.thread.lock().take() {
            thread.join();
        }
        true
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        *self.0.has_ended.lock() = true;
        self.0.changed.notify_all();
    }
}

impl Drop for ServiceThread {
    fn drop(&mut self) {
        self.end(ABORT_WAIT);
    }
}
