//! A key-value store for the ranks of a group, with the semantics of PyTorch's `Store`.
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

mod calls;
mod exchange;
mod server;
mod table;
mod waits;
mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use rankwire_proto::error::Party;
use rankwire_proxy::{Client, Handle, Request as ProxyRequest, Service, ServiceThread};

pub use self::exchange::is_timeout;
use self::server::Server;
use self::wire::Command;
use crate::{Cause, Error, Group, Request, Result};

/// The most bytes in a key.
pub const MAX_KEY: usize = 64 << 10;
/// The most bytes in a value, or in an item of a queue.
pub const MAX_VALUE: usize = 32 << 20;
/// The most bytes that a store holds in all.
pub const MAX_TOTAL: u64 = 8 << 30;

/// A rank's way to a store, which rank 0 of its group serves.
///
/// Any thread may make any call, and one that waits holds up no other. Clones share one socket, and
/// each has its own timeout. A method that starts with `i` starts the call and returns a [`Request`].
///
/// As with `TCPStore`, a short `set`, `multi_set`, `append` or `queue_push` returns once it is sent.
/// This rank's later calls see it, and so does any rank that waits for the key.
#[derive(Clone, Debug)]
pub struct Store {
    shared: Arc<Shared>,
    timeout: Duration,
}

#[derive(Debug)]
struct Shared {
    client: Client,
    handle: Handle,
    last_tag: AtomicU64,
    /// How many writes were not waited for, and how many of those a later answer has shown to have arrived.
    posted: AtomicU64,
    confirmed: AtomicU64,
    local: Party,
    service: Mutex<Option<ServiceThread>>,
}

impl Store {
    /// Opens a new, empty store. Every rank of `group` does so, and each waits only for rank 0.
    /// The n-th store that one rank opens on a group is the n-th of every other.
    ///
    /// Its timeout starts as the group's, and a failure of the group fails its calls.
    pub fn open(group: &Group) -> Result<Self> {
        Self::iopen(group)?.wait()
    }

    /// Starts [`open`](Self::open).
    pub fn iopen(group: &Group) -> Result<Request<Self>> {
        let socket_type = group.next_private_type();
        let mut service = None;
        if group.rank() == 0 {
            let started = service.insert(Service::new(Server::new(group.size()))?.spawn()?);
            group.serve(socket_type, started.control())?;
        }
        let (client, local) = (group.client(0, socket_type)?, group.party(group.rank())?);
        let mut init = client.start(ProxyRequest::init(&[]).named("opening the store"))?;
        let timeout = group.settings().timeout().unwrap_or(Duration::MAX);
        Ok(Request::new(move |patience| exchange::advance(&mut init, patience)).map(move |reply| {
            let ((last_tag, posted, confirmed), service) =
                (Default::default(), Mutex::new(service));
            let shared = Shared {
                client,
                handle: reply.handle,
                last_tag,
                posted,
                confirmed,
                local,
                service,
            };
            Ok(Self { shared: Arc::new(shared), timeout })
        }))
    }

    /// How long a call waits for keys. [`Duration::MAX`] means for ever.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// A clone with another timeout.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { shared: self.shared.clone(), timeout }
    }

    /// Closes the store for all clones. It fails unless all of this rank's writes are known to have arrived.
    ///
    /// Rank 0 first goes on serving until every other rank has closed or dropped the store, for at
    /// most `linger`. Dropping the last clone closes it with no wait.
    pub fn close(&self, linger: Duration) -> Result<()> {
        self.iclose(linger).wait()
    }

    /// Starts [`close`](Self::close).
    pub fn iclose(&self, linger: Duration) -> Request<()> {
        let shared = self.shared.clone();
        let command =
            if shared.service.lock().is_some() { Command::Linger } else { Command::Check };
        let mut last = self.with_timeout(linger).start(command, 0, None::<&[u8]>, |_| ());
        Request::new(move |patience| {
            let error = match last.as_mut().map(|last| last.advance(patience)) {
                Ok(Ok(None)) => return Ok(None),
                Ok(Err(error)) if error.cause == Cause::Cancelled => return Err(error),
                Ok(result) => result.err(),
                Err(error) => Some(error.clone()),
            };
            shared.client.abort(Error::invalid("the store is closed"));
            drop(shared.service.lock().take());
            // A store that is gone already is no failure, unless it may have taken a write with it.
            let is_in_doubt = shared.confirmed.load(SeqCst) < shared.posted.load(SeqCst);
            match error {
                Some(error) if error.cause == Cause::LimitExceeded => Err(error),
                Some(error) if is_in_doubt => {
                    Err(error
                        .with_note("this rank's last writes to the store may not have arrived"))
                }
                _ => Ok(Some(())),
            }
        })
    }
}
