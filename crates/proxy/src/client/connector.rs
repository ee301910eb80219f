//! Where a client's socket comes from.

use std::time::{Duration, Instant};

use rankwire_socket::{Connection, Deadline, Dial, Error, Result};

/// Makes the socket of a [`Client`](super::Client), while its first calls wait.
pub trait Connector: Send {
    /// Goes on until `deadline`. It has to fail by itself soon after the client's timeout.
    /// The client flushes the connection, so its proof can leave with the first calls.
    fn progress(&mut self, deadline: &Deadline) -> Result<Option<Connection>>;

    /// Why there is no connection yet, for a call that gives up sooner.
    fn diagnosis(&self) -> Error;
}

pub(super) struct TimedDial {
    pub(super) dial: Dial,
    pub(super) timeout: Duration,
    /// The dial starts with the first call.
    pub(super) limit: Option<Deadline>,
}

impl Connector for TimedDial {
    fn progress(&mut self, deadline: &Deadline) -> Result<Option<Connection>> {
        let limit = self.limit.get_or_insert_with(|| Deadline::after(self.timeout));
        match self.dial.progress_unflushed(deadline)? {
            None if limit.has_passed(Instant::now()) => Err(self.diagnosis()),
            connection => Ok(connection),
        }
    }

    fn diagnosis(&self) -> Error {
        self.dial.diagnosis(Instant::now())
    }
}
