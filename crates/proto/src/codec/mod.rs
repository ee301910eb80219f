//! Frames on a byte stream: one [`Outbox`] and one [`Decoder`], for groups and for the proxy.
//!
//! A frame is a header of fixed length and a payload. Each protocol brings its own header.

mod decoder;
mod outbox;

pub use self::decoder::{Decoded, Decoder, FrameHeader};
pub use self::outbox::{Outbox, SHARE_FROM, weight};
