//! The service: one event loop that gives each client a short turn.

mod control;
mod dispatch;
mod served;
mod thread;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rankwire_proto::error::Phase;
use rankwire_proto::judge::seconds;
use rankwire_proto::log;
use rankwire_socket::{
    Cause, Connection, Deadline, Error, Events, Listener, Poller, Result, Waker,
};

pub(crate) use self::control::Command;
pub use self::control::Control;
use self::dispatch::{Dispatch, Dispatcher, SLOWEST_POLL};
use self::served::{AfterTurn, ServedClient, TURN};
pub use self::thread::ServiceThread;
use crate::{Handler, Reason};

/// Listeners and clients have the keys after this one, and none is used twice.
const CONTROL: u64 = 0;
/// Polling a ticket that no call has only gives its client a turn.
const NO_CALL: u64 = 0;

/// Runs a [`Handler`] for the clients that its [`Control`] is given.
///
/// Either [`spawn`](Self::spawn) it, or call [`progress`](Self::progress). In an event loop, do that
/// whenever its descriptor is readable and at its [`deadline`](Self::deadline). Dropping it ends it at once.
pub struct Service<H: Handler> {
    dispatcher: Dispatcher<H>,
    poller: Poller,
    events: Events,
    listeners: Vec<(u64, Box<Listener>)>,
    clients: HashMap<u64, Box<ServedClient<H::State>>>,
    last_key: u64,
    /// The clients that need a turn.
    queue: VecDeque<u64>,
    /// All clients read through this one buffer, so an idle one has none.
    buffer: Vec<u8>,
    /// Senders of commands are not waking the service, so it has to check for them before it sleeps.
    must_check_commands: bool,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Serving,
    Stopping,
    Ended,
}

impl<H: Handler> Service<H> {
    /// A service with no listener and no client yet.
    pub fn new(handler: H) -> Result<Self> {
        let poller = Poller::new()?;
        Ok(Self {
            dispatcher: Dispatcher::new(handler, Control::new(Waker::new(&poller, CONTROL)?)),
            poller,
            events: Events::with_capacity(256),
            listeners: Vec::new(),
            clients: HashMap::default(),
            last_key: CONTROL,
            queue: VecDeque::new(),
            buffer: Vec::new(),
            must_check_commands: false,
            stage: Stage::Serving,
        })
    }

    /// Gives it listeners and clients, and ends it, from any thread.
    pub fn control(&self) -> &Control {
        &self.dispatcher.control
    }

    /// The handler.
    pub fn handler(&mut self) -> &mut H {
        &mut self.dispatcher.handler
    }

    /// Sleeps until there is work or `timeout` has passed, does one round of it, and says whether
    /// the service goes on. With a zero timeout it never blocks.
    pub fn progress(&mut self, timeout: Option<Duration>) -> Result<bool> {
        if self.stage == Stage::Ended {
            return Ok(false);
        }
        let due = self.deadline().map(|at| at.saturating_duration_since(Instant::now()));
        self.poller.wait(&mut self.events, timeout.into_iter().chain(due).min())?;
        self.control().suppress_wakeups();
        self.handle_events();
        self.poll_due_calls();
        self.give_turns();
        self.run_commands();
        if self.stage == Stage::Stopping && self.clients.len() + self.dispatcher.releasing == 0 {
            self.end(&Reason::Stopped);
        }
        Ok(self.stage != Stage::Ended)
    }

    /// When to call [`progress`](Self::progress) even if the descriptor is not readable.
    pub fn deadline(&self) -> Option<Instant> {
        if self.must_check_commands || !self.queue.is_empty() {
            return Some(Instant::now());
        }
        let listeners = self.listeners.iter().filter_map(|(_, listener)| listener.deadline());
        listeners.chain(self.dispatcher.next_poll()).min()
    }

    /// Finishes what is in flight, releases every connection, and ends. If that takes longer than
    /// `timeout`, it aborts and fails.
    pub fn stop(&mut self, timeout: Duration) -> Result<()> {
        self.control().stop();
        self.run_commands();
        let deadline = Deadline::after(timeout);
        let left = || deadline.instant().map(|at| at.saturating_duration_since(Instant::now()));
        while self.progress(left())? {
            if deadline.has_passed(Instant::now()) {
                let error = stop_timed_out(timeout);
                self.abort(&error.summary);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Releases every connection and ends, with no wait for any peer. Calls in flight fail with
    /// `aborted` and this reason.
    pub fn abort(&mut self, reason: &str) {
        self.end(&Reason::aborted(reason));
    }

    fn end(&mut self, reason: &Reason) {
        self.stage = Stage::Ended;
        // A forked child must not release what its parent still uses.
        if self.control().is_inherited() {
            return std::mem::forget(std::mem::take(&mut self.clients));
        }
        self.listeners.clear();
        for (key, mut client) in self.clients.drain() {
            client.end(reason, &mut self.dispatcher.for_client(key, client.peer));
        }
        self.control().close();
    }

    fn handle_events(&mut self) {
        for event in self.events.iter() {
            let key = event.key();
            if let Some(client) = self.clients.get_mut(&key) {
                client.connection.handle_event(&event);
                enqueue(&mut self.queue, key, client);
            } else if let Some((_, listener)) = self.listeners.iter_mut().find(|(k, _)| *k == key) {
                listener.advance(Some(&event), Instant::now());
            }
        }
        let mut listeners = std::mem::take(&mut self.listeners);
        for (_, listener) in &mut listeners {
            if listener.deadline().is_some() {
                listener.advance(None, Instant::now());
            }
            while let Some(connection) = listener.take_connection() {
                let id = connection.peer_id();
                self.adopt(connection, id);
            }
            while let Some(finding) = listener.take_finding() {
                log::warn!("{finding}");
            }
        }
        self.listeners = listeners;
    }

    fn poll_due_calls(&mut self) {
        if self.dispatcher.next_poll().is_none() {
            return;
        }
        let started = Instant::now();
        while let Some((key, ticket)) = self.dispatcher.take_due(started) {
            if self.clients.get(&key).is_some_and(|client| client.session.is_backed_up()) {
                self.dispatcher.poll_after(SLOWEST_POLL, key, ticket);
            } else {
                self.with_client(key, |client, host| client.session.retry(ticket, host));
            }
            if started.elapsed() > TURN {
                break;
            }
        }
    }

    fn give_turns(&mut self) {
        let is_stopping = self.stage == Stage::Stopping;
        for _ in 0..self.queue.len() {
            let Some(key) = self.queue.pop_front() else { break };
            let Some(client) = self.clients.get_mut(&key) else { continue };
            let host = &mut self.dispatcher.for_client(key, client.peer);
            match client.take_turn(host, &mut self.buffer, is_stopping) {
                AfterTurn::Event => client.is_queued = false,
                AfterTurn::Turn => self.queue.push_back(key),
                AfterTurn::Pause => {
                    client.is_queued = false;
                    self.dispatcher.poll_after(Duration::from_millis(1), key, NO_CALL);
                }
                AfterTurn::Removal => drop(self.clients.remove(&key)),
            }
        }
    }

    fn run_commands(&mut self) {
        let commands = self.control().take();
        self.must_check_commands = !commands.is_empty();
        for command in commands {
            match command {
                Command::Listen(listener) => self.listen(listener),
                Command::Adopt(connection, id) => self.adopt(*connection, id),
                Command::Answer { key, ticket, result } => self.with_client(key, |client, host| {
                    client.session.finish(ticket, result.map(|it| (it.bytes, it.fds)), host);
                }),
                Command::Released { key, handle } => {
                    self.dispatcher.releasing -= 1;
                    self.with_client(key, |client, _| client.session.released(handle));
                }
                Command::Stop if self.stage == Stage::Serving => self.begin_stop(),
                Command::Stop => {}
                Command::End(reason) => self.end(&reason),
            }
        }
        if self.must_check_commands {
            self.give_turns();
        }
    }

    fn begin_stop(&mut self) {
        log::debug!("the proxy is stopping, with {} clients", self.clients.len());
        self.stage = Stage::Stopping;
        self.listeners.clear();
        for (key, client) in &mut self.clients {
            client.connection.assume_ready();
            enqueue(&mut self.queue, *key, client);
        }
    }

    fn listen(&mut self, mut listener: Box<Listener>) {
        self.last_key += 1;
        match listener.register(&self.poller, self.last_key) {
            Ok(()) if self.stage == Stage::Serving => {
                self.listeners.push((self.last_key, listener))
            }
            Ok(()) => {}
            Err(error) => tracing::error!("the proxy cannot use its listener: {error}"),
        }
    }

    fn adopt(&mut self, mut connection: Connection, id: u64) {
        self.last_key += 1;
        match connection.register(&self.poller, self.last_key) {
            Ok(()) if self.stage == Stage::Ended => {}
            Ok(()) => {
                log::debug!("serving proxy client {id} at {}", connection.peer_party());
                connection.assume_ready();
                let mut client = Box::new(ServedClient::new(connection, id));
                enqueue(&mut self.queue, self.last_key, &mut client);
                self.clients.insert(self.last_key, client);
            }
            Err(error) => tracing::error!("the proxy cannot take client {id}: {error}"),
        }
    }

    /// Does `work` for a client, if it is still there, and sees that the outcome is sent.
    fn with_client(
        &mut self,
        key: u64,
        work: impl FnOnce(&mut ServedClient<H::State>, &mut Dispatch<H>),
    ) {
        if let Some(client) = self.clients.get_mut(&key) {
            let host = &mut self.dispatcher.for_client(key, client.peer);
            work(client, host);
            enqueue(&mut self.queue, key, client);
        }
    }
}

impl<H: Handler> AsFd for Service<H> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl<H: Handler> Drop for Service<H> {
    fn drop(&mut self) {
        self.end(&Reason::Stopped);
    }
}

fn enqueue<S>(queue: &mut VecDeque<u64>, key: u64, client: &mut ServedClient<S>) {
    if !std::mem::replace(&mut client.is_queued, true) {
        queue.push_back(key);
    }
}

fn stop_timed_out(timeout: Duration) -> Error {
    Error::new(Cause::PeerStalled, format!("the proxy did not stop in {}", seconds(timeout)))
        .with_phase(Phase::Close)
        .with_likely("its handler has not finished a call or a release, or a client does not read")
}
