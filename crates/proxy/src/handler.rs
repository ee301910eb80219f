//! What the library that links us supplies, and what it is given.

use std::fmt::Display;
use std::os::fd::OwnedFd;

use bytes::Bytes;
use rankwire_proto::Error;
use rankwire_proto::proxy::Request;

use crate::service::{Command, Control};
use crate::{Handle, Op, Reason};

/// Any error. The caller gets its text, as `remote-error`.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

/// Does the work of a [`Service`](crate::Service).
///
/// Its methods run one at a time, on the thread that drives the service, and must not block. A
/// panic in one fails that call alone.
pub trait Handler {
    /// What is kept for each logical connection. It starts as the default, just before the init.
    type State: Default;

    /// Handles a call. The first on each connection is its [`Op::INIT`]. A close never comes here.
    fn call(&mut self, state: &mut Self::State, call: &mut Call) -> Result<Step, HandlerError>;

    /// Learns that the caller has given up the unfinished call with this [`id`](Call::id). It will
    /// not be polled again, and its [`Responder`] now does nothing.
    fn withdraw(&mut self, state: &mut Self::State, id: u64) {
        let _ = (state, id);
    }

    /// Learns that a post was refused before [`call`](Self::call) could see it, as when there is no
    /// memory for it. Its sender is not told.
    fn post_refused(&mut self, state: &mut Self::State, op: Op, error: Error) {
        let _ = (state, op, error);
    }

    /// Ends a connection, and with it any unfinished calls. It runs exactly once for every init
    /// that [`call`](Self::call) has seen, even one that failed.
    ///
    /// The release is over when `release` is dropped. To put that off, keep it or give it to
    /// another thread: the client's close and the service's stop wait for it.
    fn release(&mut self, state: Self::State, release: Release) {
        drop((state, release));
    }
}

/// How far a handler has come with a call.
#[derive(Debug)]
pub enum Step {
    /// It is done, and this is the reply.
    Done(Message),
    /// Hand it over again shortly: at once at first, and in the end every 20 ms.
    Again,
    /// Its [`Responder`] will finish it.
    Later,
}

impl Step {
    /// Done, with these bytes or this message.
    pub fn done(reply: impl Into<Message>) -> Self {
        Self::Done(reply.into())
    }
}

/// A handler's reply.
#[derive(Debug, Default)]
pub struct Message {
    pub(crate) bytes: Bytes,
    pub(crate) fds: Vec<OwnedFd>,
}

impl Message {
    /// Adds a descriptor, which is closed here once it has been sent, or cannot be.
    #[must_use]
    pub fn with_fd(mut self, fd: impl Into<OwnedFd>) -> Self {
        self.fds.push(fd.into());
        self
    }
}

impl<T: Into<Bytes>> From<T> for Message {
    fn from(bytes: T) -> Self {
        Self { bytes: bytes.into(), fds: Vec::new() }
    }
}

/// Who a client is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// The id in its handshake. In a group, that is its rank in the group that it joined.
    pub id: u64,
    /// Whether descriptors can pass: it is a process of this user, on a Unix socket.
    pub passes_fds: bool,
}

/// A call that a [`Handler`] is working on.
#[derive(Debug)]
pub struct Call<'a, 'b> {
    pub(crate) request: &'a mut Request<'b, OwnedFd>,
    pub(crate) client: &'a ClientRef<'a>,
    pub(crate) has_responder: bool,
}

/// A client, and the way back to it.
#[derive(Debug)]
pub(crate) struct ClientRef<'a> {
    pub(crate) control: &'a Control,
    pub(crate) key: u64,
    pub(crate) peer: Peer,
}

impl Call<'_, '_> {
    /// What is asked for.
    pub fn op(&self) -> Op {
        self.request.op
    }

    /// The caller's bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.request.bytes
    }

    /// Takes the caller's bytes, with no copy if they are many.
    pub fn take_bytes(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.request.bytes).into_owned()
    }

    /// The caller's descriptors. Those that are left here are closed when the call is done, or
    /// when it gives [`Step::Later`].
    pub fn fds(&mut self) -> &mut Vec<OwnedFd> {
        &mut self.request.fds
    }

    /// False for a [post](crate::Client::post), whose reply or error goes nowhere.
    pub fn is_answered(&self) -> bool {
        self.request.is_answered
    }

    /// Who is calling.
    pub fn peer(&self) -> Peer {
        self.client.peer
    }

    /// The logical connection.
    pub fn handle(&self) -> Handle {
        self.request.handle
    }

    /// Tells this call from all others of the service. It stays the same from poll to poll.
    pub fn id(&self) -> u64 {
        self.request.ticket
    }

    /// How often this call has given [`Step::Again`].
    pub fn polls(&self) -> u32 {
        self.request.polls
    }

    /// The means to finish this call later, from any thread. Take one, and give [`Step::Later`].
    pub fn responder(&mut self) -> Responder {
        self.has_responder = true;
        let control = Some(self.client.control.clone());
        Responder { control, key: self.client.key, ticket: self.id() }
    }
}

/// Finishes a call from any thread. Dropping it unused fails the call.
#[derive(Debug)]
pub struct Responder {
    control: Option<Control>,
    key: u64,
    ticket: u64,
}

impl Responder {
    /// Sends the reply. If the caller is gone or has given up, it is dropped.
    pub fn reply(mut self, reply: impl Into<Message>) {
        self.finish(|| Ok(reply.into()));
    }

    /// Fails the call with `remote-error`.
    pub fn fail(mut self, error: impl Display) {
        self.finish(|| Err(error.to_string()));
    }

    fn finish(&mut self, result: impl FnOnce() -> Result<Message, String>) {
        if let Some(control) = self.control.take() {
            control.send(Command::Answer { key: self.key, ticket: self.ticket, result: result() });
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.finish(|| Err("the handler dropped the call without an answer".into()));
    }
}

/// The end of a logical connection, which lasts until this is dropped, on any thread.
#[derive(Debug)]
pub struct Release {
    pub(crate) control: Control,
    pub(crate) key: u64,
    pub(crate) peer: Peer,
    pub(crate) handle: Handle,
    pub(crate) reason: Reason,
}

impl Release {
    /// Why the connection ends.
    pub fn reason(&self) -> &Reason {
        &self.reason
    }

    /// Whose it was.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The connection.
    pub fn handle(&self) -> Handle {
        self.handle
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        self.control.send(Command::Released { key: self.key, handle: self.handle });
    }
}
