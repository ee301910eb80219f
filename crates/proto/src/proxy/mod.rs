//! The proxy's wire format, and the state of each end of one socket.
//!
//! A [`Caller`] sends calls and a [`Session`] answers each exactly once. Both are generic over what
//! a descriptor is, so that they run without a kernel.

mod backlog;
mod caller;
mod decoder;
mod session;
#[cfg(test)]
mod tests;
mod wire;

pub use self::caller::{Answer, Caller, Reply};
pub use self::decoder::Decoder;
pub use self::session::{Host, Outcome, Reason, Request, Session};
pub use self::wire::{HEADER_LEN, Handle, Header, Kind, Op, Refusal};
use crate::codec::weight;
pub use crate::codec::{Outbox, SHARE_FROM};

/// The most bytes in one request or reply.
pub const MAX_MESSAGE: usize = 64 << 20;
/// The most descriptors in one request or reply.
pub const MAX_FDS: usize = 16;
/// The most logical connections of one client.
pub const MAX_CONNECTIONS: usize = 1 << 16;
/// The most calls of one client that the handler has begun and not finished.
pub const MAX_UNFINISHED: usize = 1 << 14;
/// The most bytes that one client's unfinished calls may hold, and likewise its unread replies.
pub const MAX_HELD: usize = 128 << 20;
