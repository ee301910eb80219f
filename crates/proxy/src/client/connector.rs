//! Where a client's socket comes from.

use std::time::{Duration, Instant};

use rankwire_proto::clock::AwakeClock;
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
    pub(super) started: Option<(AwakeClock, Instant)>,
}

impl Connector for TimedDial {
    fn progress(&mut self, deadline: &Deadline) -> Result<Option<Connection>> {
        let now = Instant::now();
        let (clock, started) = self.started.get_or_insert((AwakeClock::new(now), now));
        let slice = deadline.instant().map(|at| at.saturating_duration_since(now));
        let wakes = slice.and_then(|slice| clock.advance(now, || None).checked_add(slice));
        let connection = self.dial.progress_unflushed(deadline)?;
        let waited = clock.advance(Instant::now(), || wakes) - *started;
        match connection {
            None if waited >= self.timeout => Err(self.diagnosis()),
            connection => Ok(connection),
        }
    }

    fn diagnosis(&self) -> Error {
        self.dial.diagnosis(Instant::now())
    }
}
