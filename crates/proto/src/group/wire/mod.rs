//! What ranks and the root say to each other once the handshake is over.
//!
//! Everything here is plain data. docs/architecture.md has the format.

mod control;
mod frame;
mod records;

use std::ops::Deref;

use bytes::Bytes;

pub(super) use self::control::*;
pub(super) use self::frame::{Call, CallKind, Header, Kind, MAX_CARRIED};
pub use self::records::Contact;
pub(super) use self::records::{
    Answer, Arrival, Blame, Envelope, Place, Preamble, Question, Topic,
};
use crate::codec::FrameHeader;
use crate::memory::{self, Headroom};

/// A peer broke the protocol. It says how.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Violation(pub &'static str);

/// A frame that has come, or a part of a chunk.
pub(super) enum Frame<'a> {
    Control(Control),
    Data(Header, Payload<'a>),
}

/// A payload that is copied only if it must be kept and nothing owns it yet.
pub(super) enum Payload<'a> {
    Borrowed(&'a [u8]),
    Shared(Bytes),
}

/// Encodes one of this module's types.
pub(super) fn encode<T: serde::Serialize>(value: &T, into: &mut Vec<u8>) {
    postcard::to_io(value, into).expect("wire types have known lengths, and a Vec takes any write");
}

impl Frame<'_> {
    /// The length of a data frame's payload.
    pub(super) fn len(&self) -> usize {
        if let Frame::Data(_, payload) = self { payload.len() } else { 0 }
    }

    pub(super) fn into_owned(self) -> Frame<'static> {
        match self {
            Frame::Control(control) => Frame::Control(control),
            Frame::Data(header, payload) => Frame::Data(header, Payload::Shared(payload.keep())),
        }
    }
}

impl Payload<'_> {
    pub(super) fn keep(self) -> Bytes {
        match self {
            Payload::Borrowed(bytes) => Bytes::copy_from_slice(bytes),
            Payload::Shared(bytes) => bytes,
        }
    }

    /// Like `keep`, for payloads of which a peer can have us keep many.
    pub(super) fn try_keep(self, headroom: &mut Headroom) -> crate::Result<Bytes> {
        headroom.claim(self.len() + Header::LEN)?;
        match self {
            Payload::Borrowed(bytes) => memory::copy_of(bytes).map(Bytes::from),
            Payload::Shared(bytes) => Ok(bytes),
        }
    }
}

impl Deref for Payload<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Payload::Borrowed(bytes) => bytes,
            Payload::Shared(bytes) => bytes,
        }
    }
}
