//! A key-value store, for the ranks of a group or at an address, with the semantics of PyTorch's `Store`.
//!
//! ```
//! # use rankwire::{Config, Group, UniqueId};
//! # let group = Group::init(&Config::new(), &UniqueId::new(&Config::new())?, 0, 1)?;
//! let store = rankwire::store::Store::open(&group)?;
//! store.set("address", "192.0.2.7")?;
//! assert_eq!(store.get("address")?, b"192.0.2.7");
//! assert_eq!(store.add("ready", 1)?, 1);
//! store.close(std::time::Duration::from_secs(60))?;
//! # Ok::<(), rankwire::Error>(())
//! ```

mod address;
mod calls;
mod exchange;
mod open;
mod service;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rankwire_proto::store::Command;
pub use rankwire_proto::store::{MAX_KEY, MAX_TOTAL, MAX_VALUE, is_timeout};
use rankwire_proxy::{Client, ServiceThread};
use rankwire_socket::sync::ForkSafe;

use crate::{Cause, Error, Request, Result};

/// A client of a store. In the process that serves the store, it also keeps that going.
///
/// Any thread may make any call, and one that waits holds up no other. Clones share one socket, and
/// each has its own timeout. A method that starts with `i` starts the call and returns a [`Request`].
///
/// As with `TCPStore`, `set`, `multi_set`, `append` and `queue_push` return once they are sent.
/// This client's later calls see the write, and so does any client that waits for the key, even if
/// this process exits.
#[derive(Clone, Debug)]
pub struct Store {
    shared: Arc<Shared>,
    timeout: Duration,
}

#[derive(Debug)]
struct Shared {
    client: Client,
    last_tag: AtomicU64,
    /// How many writes were not waited for, and how many of those a later answer has shown to have arrived.
    posted: AtomicU64,
    confirmed: AtomicU64,
    service: ForkSafe<Option<ServiceThread>>,
}

impl Shared {
    /// Waits until the service has closed its listeners, as the next server may want the address.
    fn stop_serving(&self) {
        let service = self.service.with(Option::take);
        if let Some(service) = service {
            service.end(exchange::ANSWER_TIME);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.stop_serving();
    }
}

impl Store {
    /// How long a call waits for keys. [`Duration::MAX`] means for ever.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// A clone with another timeout.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { shared: self.shared.clone(), timeout }
    }

    /// Gives back a value that has been copied or used, so that the next long one can have its memory.
    pub fn recycle(&self, value: Vec<u8>) {
        self.shared.client.recycle(value);
    }

    /// Closes the store for all clones. It fails unless all of this client's writes are known to have arrived.
    ///
    /// The server first goes on for at most `linger`, until every other rank of its group, or every
    /// client that it has heard from, has left. Dropping the last clone closes it with no wait.
    pub fn close(&self, linger: Duration) -> Result<()> {
        self.iclose(linger).wait()
    }

    /// Starts [`close`](Self::close).
    pub fn iclose(&self, linger: Duration) -> Request<()> {
        let (shared, store) = (self.shared.clone(), self.with_timeout(linger));
        // The server lingers for its clients even if its own last writes fail.
        let mut last = store.confirm();
        let mut lingering = None;
        if shared.service.with(|service| service.is_some()) {
            lingering = store.start(Command::Linger, 0, exchange::NOTHING, |_| ()).ok();
        }
        Request::new(move |patience| {
            match lingering.as_mut().map(|lingering| lingering.advance(patience)) {
                Some(Ok(None)) => return Ok(None),
                Some(Err(error)) if error.cause == Cause::Cancelled => return Err(error),
                _ => lingering = None,
            }
            let error = match last.as_mut().map(|last| last.advance(patience)) {
                Ok(Ok(None)) => return Ok(None),
                Ok(Err(error)) if error.cause == Cause::Cancelled => return Err(error),
                Ok(result) => result.err(),
                Err(error) => Some(error.clone()),
            };
            shared.client.abort(Error::invalid("the store is closed"));
            shared.stop_serving();
            // A store that is gone already is no failure, unless it may have taken a write with it.
            let is_in_doubt = shared.confirmed.load(SeqCst) < shared.posted.load(SeqCst);
            match error {
                Some(error) if error.cause == Cause::LimitExceeded => Err(error),
                Some(error) if is_in_doubt => {
                    Err(error
                        .with_note("this client's last writes to the store may not have arrived"))
                }
                _ => Ok(Some(())),
            }
        })
    }
}
