//! An ordered stream of messages, carried as chunks by one or more flows. Nothing here does I/O or
//! reads a clock, and nothing allocates once it is made.
//!
//! ```text
//! Outbox -> chunks -> Writer -> flow -> Reader -> Inbox
//!                  -> Writer -> flow -> Reader ->
//! ```
//!
//! Chunks are cut in order, so each flow carries them in order too. A reader that meets a chunk
//! whose receive is not posted can therefore wait: no earlier chunk is behind it.
//!
//! # What lands in a receive buffer
//!
//! Under NCCL's LL protocols the GPU does not wait for a receive to complete. It polls the buffer,
//! and takes a line's data as soon as the flag that follows it has the right value. So:
//!
//! 1. A byte is written once, with its final value. A reader gets a part of a buffer only from
//!    [`Inbox::claim`], which hands each byte of a message out once and no other byte at all.
//! 2. One line is never filled by two flows, because chunks start at multiples of [`LINE`].
//! 3. A flag never lands before its data. The kernel fills a chunk from front to back, as it does
//!    for NCCL's own sockets, and so does our copy of bytes that were read ahead or decrypted.

mod frame;
mod inbox;
mod outbox;
mod reader;
mod width;
mod writer;

pub use self::frame::{Chunk, Header, LINE, MAX_MESSAGE_LEN};
pub use self::inbox::Inbox;
pub use self::outbox::Outbox;
pub use self::reader::{Reader, ReaderState, Source};
pub use self::width::{MAX_FLOWS, UNSENT_LIMIT, Width, batch_limit, chunk_limit};
pub use self::writer::{BATCH_CHUNKS, Sink, Writer};

/// How many messages one end may have posted. NCCL's `NCCL_NET_MAX_REQUESTS`.
pub const SLOTS: usize = 32;

/// The slot that holds the message with this number.
fn slot_of(message: u32) -> usize {
    message as usize % SLOTS
}
