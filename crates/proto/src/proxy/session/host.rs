//! What a session needs from whoever runs it.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;

use crate::proxy::wire::MAX_TEXT;
use crate::proxy::{Handle, Op, Refusal};
use crate::{Error, printable};

/// Runs the handler for a [`Session`](super::Session).
pub trait Host {
    /// What is kept for each logical connection.
    type State: Default;
    /// A descriptor.
    type Fd;

    /// Begins a call, or goes on with one that gave [`Outcome::Again`].
    fn call(
        &mut self,
        state: &mut Self::State,
        request: &mut Request<Self::Fd>,
    ) -> Outcome<Self::Fd>;

    /// Gives up an unfinished call. False if it is too late: the answer is on its way.
    fn withdraw(&mut self, state: &mut Self::State, ticket: u64) -> bool;

    /// Ends a logical connection. Report the end with [`released`](super::Session::released).
    fn release(&mut self, state: Self::State, handle: Handle, reason: &Reason);

    /// Learns that a connection's post was refused before [`call`](Self::call) could see it.
    fn post_refused(&mut self, _state: &mut Self::State, _op: Op, _refusal: &Refusal) {}

    /// Learns of the failure of a request that gets no answer.
    fn post_failed(&mut self, op: Op, refusal: &Refusal);
}

/// A call, as the handler gets it.
#[derive(Debug)]
pub struct Request<'a, F> {
    /// Names the call among those of all sessions.
    pub ticket: u64,
    /// The logical connection.
    pub handle: Handle,
    /// What is asked for.
    pub op: Op,
    /// The caller's bytes.
    pub bytes: Cow<'a, [u8]>,
    /// The caller's descriptors.
    pub fds: Vec<F>,
    /// False for a post.
    pub is_answered: bool,
    /// How often the handler has had this call before.
    pub polls: u32,
}

/// What the handler made of a call.
#[derive(Debug)]
pub enum Outcome<F> {
    /// It is over, with a reply or with the text of an error.
    Done(Result<(Bytes, Vec<F>), String>),
    /// The host will [`retry`](super::Session::retry) it.
    Again,
    /// The host will [`finish`](super::Session::finish) it.
    Later,
}

/// Why a logical connection ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The client closed it.
    Closed,
    /// Its init failed or was withdrawn, so the client never had it.
    InitFailed,
    /// The client said goodbye without closing it.
    ClientLeft,
    /// The client died, its link broke, or it broke the protocol.
    ClientLost(Error),
    /// The service was stopped.
    Stopped,
    /// The service was aborted, for this reason.
    Aborted(String),
}

impl Reason {
    /// [`Aborted`](Self::Aborted), with as much of `reason` as a client is told.
    pub fn aborted(reason: &str) -> Self {
        Self::Aborted(reason[..reason.floor_char_boundary(MAX_TEXT)].into())
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed => f.write_str("the client closed the connection"),
            Self::InitFailed => f.write_str("the connection's init failed"),
            Self::ClientLeft => f.write_str("the client left"),
            Self::ClientLost(error) => f.write_str(&printable(&error.summary)),
            Self::Stopped => f.write_str("the service has stopped"),
            Self::Aborted(reason) => write!(f, "the service was aborted: {}", printable(reason)),
        }
    }
}
