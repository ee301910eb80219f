//! How other threads reach a service.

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
    mailbox: Mutex<Mailbox>,
    generation: Generation,
}

#[derive(Debug)]
struct Mailbox {
    mail: Vec<Mail>,
    /// `None` once the service has ended.
    waker: Option<Waker>,
    /// The service will look here before it sleeps, so it need not be woken.
    will_look: bool,
}

#[derive(Debug)]
pub(crate) enum Mail {
    Listen(Box<Listener>),
    Adopt(Box<Connection>, u64),
    Answer { key: u64, ticket: u64, result: Result<Message, String> },
    Released { key: u64, handle: Handle },
    Stop,
    End(Reason),
}

impl Control {
    pub(super) fn new(waker: Waker) -> Self {
        let mailbox =
            Mutex::new(Mailbox { mail: Vec::new(), waker: Some(waker), will_look: false });
        Self(Arc::new(Shared { mailbox, generation: Generation::current() }))
    }

    /// Serves whoever `listener` admits. A service may have any number of listeners.
    pub fn listen(&self, listener: Listener) {
        self.send(Mail::Listen(Box::new(listener)));
    }

    /// Serves a client that was accepted elsewhere. The handler sees `id` as its
    /// [`Peer::id`](crate::Peer::id).
    pub fn adopt(&self, connection: Connection, id: u64) {
        self.send(Mail::Adopt(Box::new(connection), id));
    }

    /// Has the service finish what is in flight, refuse anything new, and end.
    pub fn stop(&self) {
        self.send(Mail::Stop);
    }

    /// Has the service end at once. Its clients' calls fail with `aborted` and this reason.
    pub fn abort(&self, reason: &str) {
        self.send(Mail::End(Reason::aborted(reason)));
    }

    /// Whether the service has ended.
    pub fn has_ended(&self) -> bool {
        self.is_inherited() || self.0.mailbox.lock().waker.is_none()
    }

    pub(crate) fn send(&self, mail: Mail) {
        // In a forked child, the lock may be held by a thread that is not there.
        if self.is_inherited() {
            return;
        }
        let mailbox = &mut *self.0.mailbox.lock();
        if let Some(waker) = &mailbox.waker {
            mailbox.mail.push(mail);
            if !std::mem::replace(&mut mailbox.will_look, true) {
                waker.wake();
            }
        }
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.0.generation.is_inherited()
    }

    /// Promises a [`take`](Self::take) before the next sleep.
    pub(super) fn expect_mail(&self) {
        self.0.mailbox.lock().will_look = true;
    }

    /// All the mail. If there is any, that is a promise to look again before the next sleep.
    pub(super) fn take(&self) -> Vec<Mail> {
        let mut mailbox = self.0.mailbox.lock();
        mailbox.will_look = !mailbox.mail.is_empty();
        std::mem::take(&mut mailbox.mail)
    }

    pub(super) fn holds_answer(&self, wanted: u64) -> bool {
        let answers =
            |mail: &Mail| matches!(mail, Mail::Answer { ticket, .. } if *ticket == wanted);
        self.0.mailbox.lock().mail.iter().any(answers)
    }

    pub(super) fn close(&self) {
        let mut mailbox = self.0.mailbox.lock();
        (mailbox.waker, mailbox.mail) = (None, Vec::new());
    }
}
