//! A listener that answers handshakes while its owner does something else.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use nix::poll::PollFlags;
use rankwire_proto::{Endpoint, Error, Result};

use crate::deadline::PollSource;
use crate::poller::Notifier;
use crate::reactor::{Driven, Reactor};
use crate::thread::{self, JoinHandle};
use crate::{Connection, Deadline, Events, Listener, Poller};

const LISTENER: u64 = 0;
/// With this many connections waiting to be accepted, further callers stay in the kernel's queue,
/// where they cost this process no descriptor.
const MAX_UNCLAIMED: usize = 256;

/// A [`Listener`] with a thread of its own, which runs the handshakes.
///
/// A dial ends only once the listener has answered it, and a plain `Listener` answers only inside its
/// owner's calls. With an `Acceptor`, every rank of a ring can connect first and accept afterwards,
/// as in NCCL:
///
/// ```
/// use std::time::Duration;
/// use rankwire_socket::*;
///
/// let deadline = Deadline::after(Duration::from_secs(10));
/// let options = ListenOptions::new(Credentials::keyed(random_key()), SocketType::NET_SOCKET);
/// let listener = Listener::bind(&Bind::at("127.0.0.1:0".parse()?), &options)?;
/// let acceptor = Acceptor::new(listener, vec!["127.0.0.1".parse()?])?;
///
/// // A ring of one rank.
/// let mut next = Dial::to_endpoint(&acceptor.endpoint()?, SocketType::NET_SOCKET).connect(&deadline)?;
/// let mut previous = acceptor.accept(&deadline)?;
/// next.send(b"ping", &deadline)?;
/// previous.recv(&mut [0; 4], &deadline)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Any thread may accept. Its descriptor is readable while an accept would not wait. Dropping it
/// closes the listener, and ends the thread.
pub struct Acceptor {
    reactor: Arc<Reactor<State>>,
    /// `None` only while this is dropped.
    thread: Option<JoinHandle>,
    is_ready: Arc<Notifier>,
    local_addr: Option<SocketAddr>,
    ips: Vec<IpAddr>,
}

struct State {
    /// `None` once it has been closed or given back.
    listener: Option<Listener>,
    is_ready: Arc<Notifier>,
    is_raised: bool,
}

impl Acceptor {
    /// Starts a thread for `listener`. Others reach this host at `ips`, best first.
    pub fn new(mut listener: Listener, ips: Vec<IpAddr>) -> Result<Self> {
        let poller = Poller::new()?;
        listener.register(&poller, LISTENER)?;
        listener.limit_unclaimed(MAX_UNCLAIMED);
        let local_addr = listener.local_addr();
        let is_ready = Arc::new(Notifier::new()?);
        let state =
            State { listener: Some(listener), is_ready: is_ready.clone(), is_raised: false };
        let reactor = Arc::new(Reactor::new(state, poller, None)?);
        let driven = reactor.clone();
        let thread = thread::spawn("rankwire-accept", move || {
            if let Ok(mut state) = driven.lock()
                && let Err(error) = state.wait((), None, |_| None::<()>)
                && !state.is_closed()
            {
                state.break_down(error);
            }
        })?;
        Ok(Self { reactor, thread: Some(thread), is_ready, local_addr, ips })
    }

    /// What a dialler needs. It holds the key, so pass it on with care.
    pub fn endpoint(&self) -> Result<Endpoint> {
        self.with_listener(|listener| listener.endpoint(self.ips.iter().copied()))
    }

    /// The best TCP address at which others reach it.
    pub fn address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(*self.ips.first()?, self.local_addr?.port()))
    }

    /// Waits for a caller that has passed the handshake. It fails as [`Listener::accept`] does.
    pub fn accept(&self, deadline: &Deadline) -> Result<Connection> {
        let started = Instant::now();
        match self.progress(deadline)? {
            Some(connection) => Ok(connection),
            None => self.with_listener(|listener| Err(listener.diagnosis(started))),
        }
    }

    /// Like [`accept`](Self::accept), but gives `None` at the deadline. With [`Deadline::now`] it
    /// never blocks.
    pub fn progress(&self, deadline: &Deadline) -> Result<Option<Connection>> {
        let mut wait = deadline.start_wait();
        let mut is_late = false;
        loop {
            let connection = self.with_listener(Listener::take_outcome)?;
            if connection.is_some() || is_late {
                return Ok(connection);
            }
            let source = PollSource { fd: self.as_fd(), slot: 0, flags: PollFlags::POLLIN };
            wait.sleep([source].into_iter(), None)?;
            is_late = wait.is_over(Instant::now());
        }
    }

    /// The next thing worth a warning, as from [`Listener::take_finding`].
    pub fn take_finding(&self) -> Option<Error> {
        self.reactor.lock().ok()?.listener.as_mut()?.take_finding()
    }

    /// Ends the thread, and gives the listener back with the callers that it has. Accepts on other
    /// threads then fail.
    pub fn take_listener(&self) -> Result<Listener> {
        let mut state = self.reactor.lock()?;
        let mut listener = state.listener.take().ok_or_else(closed)?;
        state.close();
        listener.limit_unclaimed(usize::MAX);
        Ok(listener)
    }

    fn with_listener<T>(&self, work: impl FnOnce(&mut Listener) -> Result<T>) -> Result<T> {
        work(self.reactor.lock()?.listener.as_mut().ok_or_else(closed)?)
    }
}

fn closed() -> Error {
    Error::invalid("the listener is closed")
}

impl Driven for State {
    /// Only the acceptor's own thread waits in the reactor. Callers wait for `is_ready`.
    type Interest = ();

    const NAME: &'static str = "listener";
    const EVENTS_PER_WAIT: usize = 64;

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn deadline(&self) -> Option<Instant> {
        self.listener.as_ref()?.deadline()
    }

    fn advance(&mut self, events: &Events) {
        if let Some(listener) = &mut self.listener {
            let now = Instant::now();
            for event in events.iter().filter(|event| event.key() == LISTENER) {
                listener.advance(Some(&event), now);
            }
            listener.advance(None, now);
        }
        self.flush();
    }

    fn flush(&mut self) {
        let is_ready = self.listener.as_ref().is_none_or(Listener::has_outcome);
        if is_ready && !self.is_raised {
            self.is_ready.raise();
        } else if !is_ready && self.is_raised {
            self.is_ready.lower();
        }
        self.is_raised = is_ready;
    }

    fn drain_news(&mut self, _: impl FnMut(())) {}

    fn close(&mut self) {
        self.listener = None;
        self.flush();
    }
}

impl AsFd for Acceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.is_ready.as_fd()
    }
}

impl fmt::Debug for Acceptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acceptor").field("local_addr", &self.local_addr).finish_non_exhaustive()
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        if let Ok(mut state) = self.reactor.lock() {
            state.close();
        }
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}
