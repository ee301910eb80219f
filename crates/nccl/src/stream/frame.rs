//! The bytes on a flow: a header, its chunk, the next header, and so on.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The longest line of NCCL's LL protocols. Every chunk starts at a multiple of it.
pub const LINE: usize = 128;
/// The longest message. NCCL is told of it, and cuts longer transfers up.
pub const MAX_MESSAGE_LEN: usize = 1 << 30;

/// Says where the bytes that follow it belong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    /// The message's number, from 0. It wraps around.
    pub message: U32,
    /// The length of the whole message.
    pub message_len: U32,
    /// Where in the message this chunk starts.
    pub offset: U32,
    /// The length of this chunk: 0 only if the message is empty.
    pub len: U32,
}

impl Header {
    /// Its length on the wire.
    pub const LEN: usize = size_of::<Self>();
}

/// A part of a message that one flow carries.
#[derive(Debug)]
pub struct Chunk<'a> {
    /// What goes ahead of it.
    pub header: Header,
    /// The part, in the sender's own buffer.
    pub bytes: &'a [u8],
}
