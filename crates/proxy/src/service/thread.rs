//! A service on a thread of its own.

use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rankwire_socket::{Result, thread};

use super::{Control, Mail, Service, stop_timed_out};
use crate::{Handler, Reason};

/// How long an abort waits for a handler that is in the middle of a call.
const ABORT_WAIT: Duration = Duration::from_millis(80);

/// A [`Service`] that runs on its own thread. Dropping it ends the service at once.
#[derive(Debug)]
pub struct ServiceThread {
    control: Control,
    /// The thread, and a channel that closes as it ends. `None` once it has been joined.
    thread: Mutex<Option<(JoinHandle<()>, Receiver<()>)>>,
}

impl<H: Handler<State: Send> + Send + 'static> Service<H> {
    /// Moves the service to a new thread.
    pub fn spawn(mut self) -> Result<ServiceThread> {
        let (control, (running, ended)) = (self.control().clone(), channel());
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
        Ok(ServiceThread { control, thread: Mutex::new(Some((thread, ended))) })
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
        self.control.send(Mail::End(Reason::Stopped));
        self.join(patience)
    }

    fn join(&self, timeout: Duration) -> bool {
        if self.control.is_inherited() {
            return true;
        }
        let Some(mut thread) = self.thread.try_lock_for(timeout) else { return false };
        let ends = |(_, ended): &mut (_, Receiver<()>)| {
            ended.recv_timeout(timeout) == Err(RecvTimeoutError::Disconnected)
        };
        if let Some((thread, _)) = thread.take_if(ends) {
            let _ = thread.join();
        }
        thread.is_none()
    }
}

impl Drop for ServiceThread {
    fn drop(&mut self) {
        if self.control.is_inherited() {
            return std::mem::forget(self.thread.get_mut().take());
        }
        self.end(ABORT_WAIT);
    }
}
