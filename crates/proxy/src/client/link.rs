//! A client's socket, and the waiting on it.
//!
//! There is no thread here. One waiting caller drives the socket for all, and the others park.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rankwire_proto::proxy::Caller;
use rankwire_socket::sync::{Condvar, Mutex, MutexGuard};
use rankwire_socket::{
    Cause, Connection, Deadline, Error, Events, Poller, Received, Result, Waker,
};

use super::{ClientOptions, Connector};
use crate::transport;

const SOCKET: u64 = 1;
const WAKE: u64 = 2;
/// A connector cannot be woken, so it runs in slices that are short enough for an abort.
const DIAL_SLICE: Duration = Duration::from_millis(50);

pub(super) struct Link {
    pub(super) options: ClientOptions,
    pub(super) poller: Poller,
    waker: Waker,
    state: Mutex<State>,
    driven: Condvar,
}

pub(super) struct State {
    pub(super) caller: Caller<OwnedFd>,
    pub(super) socket: Socket,
    /// The driver takes this, so it is `None` while there is one.
    events: Option<Events>,
    buffer: Vec<u8>,
}

pub(super) enum Socket {
    /// The driver takes the connector while it runs it.
    Dialling(Option<Box<dyn Connector>>),
    Open(Connection),
    Failed(Error),
}

impl Link {
    pub(super) fn new(socket: Socket, options: ClientOptions) -> Result<Self> {
        let poller = Poller::new()?;
        let waker = Waker::new(&poller, WAKE)?;
        let bell = options.alarm.as_ref().map(|alarm| &alarm.bell);
        options.cancel.iter().chain(bell).for_each(|cancel| cancel.subscribe(&waker));
        let events = Some(Events::with_capacity(2));
        let mut state = State { caller: Caller::default(), socket, events, buffer: Vec::new() };
        if let Socket::Open(connection) = &mut state.socket {
            connection.register(&poller, SOCKET)?;
            state.send();
        }
        Ok(Self { options, poller, waker, state: Mutex::new(state), driven: Condvar::new() })
    }

    pub(super) fn lock(&self) -> Result<MutexGuard<'_, State>> {
        // In a forked child, the lock may be held by a thread that is not there.
        if self.poller.is_inherited() {
            return Err(Error::invalid("this proxy client was made before a fork"));
        }
        Ok(self.state.lock())
    }

    /// Sends what is queued, from a thread that is not the driver.
    pub(super) fn send(&self, state: &mut MutexGuard<State>) {
        state.send();
        if state.events.is_none() {
            if let Socket::Failed(_) = state.socket {
                self.waker.wake();
            }
        } else if !state.caller.outbox.is_empty() {
            // The service may be waiting for us to read, or the dial for its next step.
            self.drive(state, Duration::ZERO);
        }
    }

    /// Fails the link, and ends every wait on it.
    pub(super) fn fail(&self, state: &mut State, error: Error) {
        state.fail(error);
        self.waker.wake();
        self.driven.notify_all();
    }

    /// Lets the socket make progress once, for no longer than `timeout`.
    pub(super) fn drive(&self, state: &mut MutexGuard<State>, timeout: Duration) {
        let Some(mut events) = state.events.take() else {
            self.driven.wait_for(state, timeout);
            return;
        };
        let outcome = match &mut state.socket {
            Socket::Dialling(connector) => {
                let connector = connector.take();
                connector.map_or(Ok(()), |connector| self.dial(state, connector, timeout))
            }
            Socket::Open(connection) => {
                let timeout = Some(if connection.is_readable() { Duration::ZERO } else { timeout });
                let waited = MutexGuard::unlocked(state, || self.poller.wait(&mut events, timeout));
                if let Socket::Open(connection) = &mut state.socket {
                    let events = events.iter().filter(|event| event.key() == SOCKET);
                    events.for_each(|event| connection.handle_event(&event));
                }
                waited.and_then(|()| state.receive())
            }
            Socket::Failed(_) => Ok(()),
        };
        match outcome {
            Ok(()) => state.send(),
            Err(error) => state.fail(error),
        }
        state.events = Some(events);
        self.driven.notify_all();
    }

    fn dial(
        &self,
        state: &mut MutexGuard<State>,
        mut connector: Box<dyn Connector>,
        timeout: Duration,
    ) -> Result<()> {
        let deadline = Deadline::after(timeout.min(DIAL_SLICE));
        let dialled = match MutexGuard::unlocked(state, || connector.progress(&deadline)) {
            Err(error) if error.cause == Cause::Cancelled => None,
            dialled => dialled?,
        };
        if let Socket::Dialling(_) = state.socket {
            state.socket = match dialled {
                Some(mut connection) => {
                    connection.register(&self.poller, SOCKET)?;
                    Socket::Open(connection)
                }
                None => Socket::Dialling(Some(connector)),
            };
        }
        Ok(())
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
    fn fail(&mut self, error: Error) {
        if !matches!(self.socket, Socket::Failed(_)) {
            let farewell = self.caller.farewell();
            self.socket =
                Socket::Failed(farewell.map_or(error, |it| Error::new(it.cause, &it.text)));
        }
        (self.caller.outbox, self.caller.decoder, self.buffer) = Default::default();
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.caller.say_goodbye();
        self.send();
    }
}
