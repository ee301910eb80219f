//! Where a client's socket comes from.

use std::time::{Duration, Instant};

use rankwire_proto::clock::{Stopwatch, tick};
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
    pub(super) stopwatch: Option<Stopwatch>,
}

impl Connector for TimedDial {
    fn progress(&mut self, deadline: &Deadline) -> Result<Option<Connection>> {
        let now = Instant::now();
        let stopwatch = self.stopwatch.get_or_insert(Stopwatch::start(now));
        stopwatch.read(now, tick(Some(self.timeout)));
        let slice =
            deadline.instant().map_or(Duration::MAX, |at| at.saturating_duration_since(now));
        let connection = self.dial.progress_unflushed(deadline)?;
        let waited = stopwatch.read(Instant::now(), slice);
        match connection {
            None if waited >= self.timeout => Err(self.diagnosis()),
            connection => Ok(connection),
        }
    }

    fn diagnosis(&self) -> Error {
        self.dial.diagnosis(Instant::now())
    }
}
