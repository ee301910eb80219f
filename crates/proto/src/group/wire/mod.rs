//! What ranks and the root say to each other once the handshake is over.

mod control;
mod decoder;
mod frame;

pub use self::control::{Answer, Contact, PeerId};
pub(super) use self::control::{Blame, Control, Question, Topic};
pub(super) use self::decoder::{Decoder, Item, Payload};
pub(super) use self::frame::{Call, CallKind, HEADER_LEN, Header, Kind};

/// A peer broke the protocol. It says how.
#[derive(Clone, Copy, Debug)]
pub(super) struct Violation(pub &'static str);

/// Encodes one of this module's types.
pub(super) fn encode<T: serde::Serialize>(value: &T, into: &mut Vec<u8>) {
    postcard::to_io(value, into).expect("wire types have known lengths, and a Vec takes any write");
}
