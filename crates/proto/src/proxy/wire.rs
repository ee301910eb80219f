//! Frames: a fixed header, then the payload. Descriptors travel with a frame's first byte.

use std::fmt;

use bytes::Bytes;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{MAX_FDS, MAX_MESSAGE};
use crate::codec::{FrameHeader, Outbox};
use crate::{Cause, Error, Result};

/// The length of a frame's header.
pub const HEADER_LEN: usize = size_of::<Packed>();
/// The text of a refusal is cut to this many bytes.
pub(super) const MAX_TEXT: usize = 4096;

/// What a call asks for. The named ones have NCCL's numbers; a library may use any other.
///
/// Only [`INIT`](Self::INIT) and [`CLOSE`](Self::CLOSE) mean anything to the service itself.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Op(pub u32);

impl Op {
    /// Opens a logical connection.
    pub const INIT: Self = Self(1);
    /// Sets up what several connections share.
    pub const SHARED_INIT: Self = Self(2);
    /// Makes this end of a transport, and gives what the other end needs.
    pub const SETUP: Self = Self(3);
    /// Joins this end of a transport to the other.
    pub const CONNECT: Self = Self(4);
    /// Ends a logical connection, once its earlier calls have finished.
    pub const CLOSE: Self = Self(6);
    /// Asks for a descriptor.
    pub const GET_FD: Self = Self(9);
    /// Hands a descriptor over.
    pub const QUERY_FD: Self = Self(10);
    /// Registers a buffer.
    pub const REGISTER: Self = Self(11);
    /// Deregisters a buffer.
    pub const DEREGISTER: Self = Self(12);
    /// No number from here on will ever be given a name.
    pub const FIRST_CUSTOM: Self = Self(64);
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::INIT => "init",
            Self::SHARED_INIT => "shared-init",
            Self::SETUP => "setup",
            Self::CONNECT => "connect",
            Self::CLOSE => "close",
            Self::GET_FD => "get-fd",
            Self::QUERY_FD => "query-fd",
            Self::REGISTER => "register",
            Self::DEREGISTER => "deregister",
            Self(number) => return write!(f, "operation {number}"),
        })
    }
}

impl fmt::Debug for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Names a logical connection. It is good only on the client that opened it, until it is closed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Handle(pub u64);

impl Handle {
    /// Stands for the connection of the client's latest init, so that calls can follow an init
    /// without waiting for its answer. They are refused if it has failed, or is not done yet.
    pub const LATEST: Self = Self(u64::MAX);
}

/// What a frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A request, which gets one `Reply` or one `Refusal`.
    Call = 1,
    /// A request that gets no answer.
    Post = 2,
    /// The caller no longer wants the call with this id.
    Withdraw = 3,
    /// A call has succeeded.
    Reply = 4,
    /// A call has failed, for the [`Refusal`] in the payload.
    Refusal = 5,
    /// The sender is leaving on purpose. A service says why with a [`Refusal`].
    Goodbye = 6,
}

/// The start of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What the frame is.
    pub kind: Kind,
    /// How many descriptors go with it.
    pub fds: u8,
    /// The length of the payload.
    pub len: u32,
    /// What a request asks for.
    pub op: Op,
    /// The call's number. Each request has a higher one than the last.
    pub id: u64,
    /// The logical connection.
    pub handle: Handle,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Packed {
    kind: u8,
    fds: u8,
    len: U32,
    op: U32,
    id: U64,
    handle: U64,
}

impl Header {
    /// A header with no payload, operation or connection.
    pub fn new(kind: Kind, id: u64) -> Self {
        Self { kind, fds: 0, len: 0, op: Op(0), id, handle: Handle(0) }
    }

    /// As it goes on the wire.
    #[inline]
    pub fn encode(&self) -> [u8; HEADER_LEN] {
        zerocopy::transmute!(Packed {
            kind: self.kind as u8,
            fds: self.fds,
            len: self.len.into(),
            op: self.op.0.into(),
            id: self.id.into(),
            handle: self.handle.0.into(),
        })
    }

    #[inline]
    /// Queues a frame, whose size has been checked.
    pub(super) fn push<F>(self, outbox: &mut Outbox<F>, payload: &[u8], fds: Vec<F>) {
        self.push_alone(outbox, payload.len(), fds);
        outbox.push(payload);
    }

    /// Like [`push`](Self::push), with no copy of a long payload.
    pub(super) fn push_shared<F>(self, outbox: &mut Outbox<F>, payload: Bytes, fds: Vec<F>) {
        self.push_alone(outbox, payload.len(), fds);
        outbox.push_shared(&payload);
    }

    pub(super) fn check_size(&self) -> Result<(), Refusal> {
        Refusal::check_size(self.payload_len(), self.fds.into())
    }

    fn push_alone<F>(self, outbox: &mut Outbox<F>, len: usize, fds: Vec<F>) {
        outbox.push_header(&Self { len: len as u32, fds: fds.len() as u8, ..self }.encode(), fds);
    }
}

impl FrameHeader for Header {
    const LEN: usize = HEADER_LEN;
    type Error = Error;

    fn parse(bytes: &[u8]) -> Result<Self> {
        use Kind::{Call, Goodbye, Post, Refusal, Reply, Withdraw};
        let Packed { kind, fds, len, op, id, handle } =
            Packed::read_from_bytes(bytes).map_err(|_| violation("a short header"))?;
        let mut kinds = [Call, Post, Withdraw, Reply, Refusal, Goodbye].into_iter();
        let known = kinds.find(|known| *known as u8 == kind);
        let kind = known.ok_or_else(|| violation(format_args!("a frame of kind {kind}")))?;
        let (op, handle) = (Op(op.get()), Handle(handle.get()));
        Ok(Self { kind, fds, len: len.get(), op, id: id.get(), handle })
    }

    fn payload_len(&self) -> usize {
        self.len as usize
    }

    /// A frame that is too large is refused, and its bytes are dropped as they come.
    fn is_streamed(&self) -> bool {
        self.check_size().is_err()
    }
}

/// Why a call failed, or why a service left.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The cause that the caller reports.
    pub cause: Cause,
    /// The reason in words. It may be a peer's, so show it with [`printable`](crate::printable).
    pub text: String,
}

impl Refusal {
    /// A refusal for `cause`.
    pub fn new(cause: Cause, text: impl Into<String>) -> Self {
        Self { cause, text: text.into() }
    }

    /// Refuses a message that has too many bytes or descriptors.
    #[inline]
    pub fn check_size(bytes: usize, fds: usize) -> Result<(), Self> {
        let text = if bytes > MAX_MESSAGE {
            format!("a message has at most {MAX_MESSAGE} bytes, not {bytes}")
        } else if fds > MAX_FDS {
            format!("a message has at most {MAX_FDS} descriptors, not {fds}")
        } else {
            return Ok(());
        };
        Err(Self::new(Cause::LimitExceeded, text))
    }

    /// For a message of `len` bytes that this process has no memory to keep.
    pub fn of_memory(len: usize) -> Self {
        let text = format!("a process has no memory left for a message of {len} bytes");
        Self::new(Cause::LimitExceeded, text)
    }

    /// For descriptors on a socket that cannot carry them.
    pub fn of_fds(cause: Cause) -> Self {
        Self::new(cause, "descriptors pass only between processes of one user on one host")
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let text = &self.text[..self.text.floor_char_boundary(MAX_TEXT)];
        [&[self.cause.code() as u8], text.as_bytes()].concat()
    }

    pub(super) fn decode(payload: &[u8]) -> Result<Self> {
        let parts = payload.split_first().filter(|(_, text)| text.len() <= MAX_TEXT);
        let refusal = parts.and_then(|(code, text)| {
            Some(Self::new(Cause::from_code((*code).into())?, String::from_utf8_lossy(text)))
        });
        refusal.ok_or_else(|| violation("a malformed refusal"))
    }
}

/// The peer has sent `what`, after which nothing on the socket can be trusted.
#[cold]
pub(super) fn violation(what: impl fmt::Display) -> Error {
    Error::new(Cause::NotAPeer, format!("the proxy protocol does not allow {what}"))
}
