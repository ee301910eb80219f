//! How other threads reach a service.
//!
//! This is a locked queue and not a channel, because the service must look into it, to see whether
//! a call that is withdrawn has been answered already.

use std::sync::Arc;

use rankwire_socket::sync::Mutex;
use rankwire_socket::{Connection, Generation, Listener, Waker};

use crate::{Handle, Message, Reason};

/// Reaches a [`Service`](super::Service) from any thread. None of its calls waits, and once the
/// service has ended they only drop what they are given.
#[derive(Clone, Debug)]
pub struct Control(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    queue: Mutex<Queue>,
    generation: Generation,
}

#[derive(Debug)]
struct Queue {
    commands: Vec<Command>,
    /// `None` once the service has ended.
    waker: Option<Waker>,
    /// The service will check the queue before it sleeps, so it need not be woken.
    will_check: bool,
}

#[derive(Debug)]
pub(crate) enum Command {
    Listen(Box<Listener>),
    Adopt(Box<Connection>, u64),
    Answer { key: u64, ticket: u64, result: Result<Message, String> },
    Released { key: u64, handle: Handle },
    Stop,
    End(Reason),
}

impl Control {
    pub(super) fn new(waker: Waker) -> Self {
        let queue =
            Mutex::new(Queue { commands: Vec::new(), waker: Some(waker), will_check: false });
        Self(Arc::new(Shared { queue, generation: Generation::current() }))
    }

    /// Serves whoever `listener` admits. A service may have any number of listeners.
    pub fn listen(&self, listener: Listener) {
        self.send(Command::Listen(Box::new(listener)));
    }

    /// Serves a client that was accepted elsewhere. The handler sees `id` as its
    /// [`Peer::id`](crate::Peer::id).
    pub fn adopt(&self, connection: Connection, id: u64) {
        self.send(Command::Adopt(Box::new(connection), id));
    }

    /// Has the service finish what is in flight, refuse anything new, and end.
    pub fn stop(&self) {
        self.send(Command::Stop);
    }

    /// Has the service end at once. Its clients' calls fail with `aborted` and this reason.
    pub fn abort(&self, reason: &str) {
        self.send(Command::End(Reason::aborted(reason)));
    }

    /// Whether the service has ended.
    pub fn has_ended(&self) -> bool {
        self.is_inherited() || self.0.queue.lock().waker.is_none()
    }

    pub(crate) fn send(&self, command: Command) {
        // In a forked child, the lock may be held by a thread that is not there.
        if self.is_inherited() {
            return;
        }
        let queue = &mut *self.0.queue.lock();
        if let Some(waker) = &queue.waker {
            queue.commands.push(command);
            if !std::mem::replace(&mut queue.will_check, true) {
                waker.wake();
            }
        }
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.0.generation.is_inherited()
    }

    /// Saves senders the wake-up. The service must then [`take`](Self::take) before it sleeps.
    pub(super) fn suppress_wakeups(&self) {
        self.0.queue.lock().will_check = true;
    }

    /// Takes every command. If there are any, wake-ups stay suppressed, and the service must take
    /// again before it sleeps.
    pub(super) fn take(&self) -> Vec<Command> {
        let mut queue = self.0.queue.lock();
        queue.will_check = !queue.commands.is_empty();
        std::mem::take(&mut queue.commands)
    }

    pub(super) fn holds_answer(&self, wanted: u64) -> bool {
        let answers = |command: &Command| matches!(command, Command::Answer { ticket, .. } if *ticket == wanted);
        self.0.queue.lock().commands.iter().any(answers)
    }

    pub(super) fn close(&self) {
        let mut queue = self.0.queue.lock();
        queue.waker = None;
        let commands = std::mem::take(&mut queue.commands);
        // A reply's bytes may have a destructor of the application's, and a socket logs its close.
        drop(queue);
        drop(commands);
    }
}
