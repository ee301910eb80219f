//! A client's socket, as the state of a reactor.
//!
//! There is no thread here: the socket advances only while some caller drives the reactor.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rankwire_proto::proxy::Caller;
use rankwire_socket::reactor::{Driven, Guard, Reactor};
use rankwire_socket::{Cause, Connection, Deadline, Error, Events, Poller, Received, Result};

use super::{ClientOptions, Connector};
use crate::transport;

const SOCKET: u64 = 1;
/// A connector cannot be woken, so it runs in slices that are short enough for an abort.
const DIAL_SLICE: Duration = Duration::from_millis(50);

pub(super) struct Link {
    pub(super) options: ClientOptions,
    reactor: Reactor<State>,
}

pub(super) type Locked<'a> = Guard<'a, State>;

pub(super) struct State {
    pub(super) caller: Caller<OwnedFd>,
    pub(super) socket: Socket,
    buffer: Vec<u8>,
    /// Counts the changes that may end a wait: an advance, a slice of the dial, or a failure.
    changes: u64,
    /// How many of those the waiting threads have been woken for.
    announced: u64,
}

pub(super) enum Socket {
    /// A thread takes the connector while it runs it.
    Dialling(Option<Box<dyn Connector>>),
    Open(Connection),
    Failed(Error),
}

impl Link {
    pub(super) fn new(socket: Socket, options: ClientOptions) -> Result<Self> {
        let poller = Poller::new()?;
        let mut state = State {
            caller: Caller::default(),
            socket,
            buffer: Vec::new(),
            changes: 0,
            announced: 0,
        };
        if let Socket::Open(connection) = &mut state.socket {
            connection.register(&poller, SOCKET)?;
            state.send();
        }
        let reactor = Reactor::new(state, poller, options.cancel.clone())?;
        if let Some(alarm) = &options.alarm {
            alarm.raised.subscribe(reactor.waker());
        }
        Ok(Self { options, reactor })
    }

    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.reactor.lock()
    }

    /// Sends what is queued, without sleeping.
    pub(super) fn send(&self, state: &mut Locked) {
        state.send();
        if !state.caller.outbox.is_empty() {
            // The service may be waiting for us to read, or the dial for its next step.
            self.wait_for_change(state, Duration::ZERO);
        }
    }

    /// Advances the dial or the socket until something has changed, for no longer than `timeout`.
    pub(super) fn wait_for_change(&self, state: &mut Locked, timeout: Duration) {
        let result = if let Socket::Dialling(connector) = &mut state.socket
            && let Some(connector) = connector.take()
        {
            self.dial(state, connector, timeout)
        } else if timeout.is_zero() {
            state.poll_once()
        } else {
            let seen = state.changes;
            let has_changed = |state: &mut State| (state.changes != seen).then_some(());
            state.wait((), Instant::now().checked_add(timeout), has_changed).map(drop)
        };
        // The cancel flag ends only a wait, and the caller looks at it next.
        if let Err(error) = result
            && error.cause != Cause::Cancelled
        {
            state.fail(error);
        }
    }

    /// Runs one slice of the dial, with the lock free.
    fn dial(
        &self,
        state: &mut Locked,
        mut connector: Box<dyn Connector>,
        timeout: Duration,
    ) -> Result<()> {
        let deadline = Deadline::after(timeout.min(DIAL_SLICE));
        let dialled = match state.unlocked(|| connector.progress(&deadline))? {
            Err(error) if error.cause == Cause::Cancelled => None,
            dialled => dialled?,
        };
        // Another thread may have aborted the client meanwhile.
        if let Socket::Dialling(_) = state.socket {
            state.socket = match dialled {
                Some(mut connection) => {
                    connection.register(self.reactor.poller(), SOCKET)?;
                    Socket::Open(connection)
                }
                None => Socket::Dialling(Some(connector)),
            };
            state.changes += 1;
            state.send();
        }
        Ok(())
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reactor.poller().as_fd()
    }
}

impl Driven for State {
    /// Every change wakes every waiting thread.
    type Interest = ();

    const NAME: &'static str = "proxy client";
    /// The socket and the waker.
    const EVENTS_PER_WAIT: usize = 2;

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn deadline(&self) -> Option<Instant> {
        match &self.socket {
            // No event will come for bytes that have been announced already.
            Socket::Open(connection) if connection.is_readable() => Some(Instant::now()),
            _ => None,
        }
    }

    fn advance(&mut self, events: &Events) {
        self.changes += 1;
        let Socket::Open(connection) = &mut self.socket else { return };
        for event in events.iter().filter(|event| event.key() == SOCKET) {
            connection.handle_event(&event);
        }
        match self.receive() {
            Ok(()) => self.send(),
            Err(error) => self.fail(error),
        }
    }

    /// Callers send for themselves, because `Client::queue` holds calls back to batch them.
    fn flush(&mut self) {}

    fn drain_news(&mut self, mut wake: impl FnMut(())) {
        if self.announced != self.changes {
            self.announced = self.changes;
            wake(());
        }
    }

    fn close(&mut self) {
        self.fail(Error::invalid("the proxy client is closed"));
    }
}

impl State {
    /// Writes what the socket takes now.
    pub(super) fn send(&mut self) {
        let Socket::Open(connection) = &mut self.socket else { return };
        if let Err(error) = transport::flush(connection, &mut self.caller.outbox) {
            // The service may have answered, and said why it left.
            connection.assume_ready();
            let _ = self.receive();
            self.fail(error);
        }
    }

    /// Fails the link if the peer's kernel has been silent for too long.
    pub(super) fn check_link(&mut self, now: Instant, waiting_since: Instant) {
        if let Socket::Open(connection) = &mut self.socket
            && let Err(error) = connection.check_link(now, waiting_since)
        {
            self.fail(error);
        }
    }

    fn receive(&mut self) -> Result<()> {
        let Socket::Open(connection) = &mut self.socket else { return Ok(()) };
        while connection.is_readable() {
            match transport::read(connection, &mut self.caller.decoder, &mut self.buffer)? {
                Received::Bytes(_) => self.caller.receive(&self.buffer)?,
                Received::Blocked => break,
                Received::Closed => {
                    return Err(Error::new(
                        Cause::PeerExited,
                        "it closed the socket with no goodbye",
                    )
                    .with_peer(connection.peer_party())
                    .with_likely("that process exited or was killed")
                    .with_advice("look at its log, and at `dmesg` there for the OOM killer"));
                }
            }
        }
        Ok(())
    }

    /// Keeps the first failure, and closes the socket and any descriptors that were on their way.
    pub(super) fn fail(&mut self, error: Error) {
        if !matches!(self.socket, Socket::Failed(_)) {
            self.socket = Socket::Failed(match self.caller.farewell() {
                Some(farewell) => Error::new(farewell.cause, &farewell.text),
                None => error,
            });
        }
        self.caller.outbox = Default::default();
        self.caller.decoder = Default::default();
        self.buffer = Vec::new();
        self.changes += 1;
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.caller.say_goodbye();
        self.send();
    }
}
