//! The key-value store: its wire format, its [`Server`], and how a client reads a [`Reply`].
//!
//! Requests travel as proxy calls. The server needs no clock, because a client whose timeout has
//! passed sends [`Command::GiveUp`]. So the server alone decides whether a wait was answered or
//! timed out, and a queue's item is never lost between the two.

mod reply;
mod server;
mod table;
#[cfg(test)]
mod tests;
mod waits;
mod wire;

pub use self::reply::{Reply, is_timeout};
pub use self::server::{Request, Server};
pub use self::table::check_entry;
pub use self::wire::{Command, Packet};

/// The most bytes in a key.
pub const MAX_KEY: usize = 64 << 10;
/// The most bytes in a value, or in an item of a queue.
pub const MAX_VALUE: usize = 32 << 20;
/// The most bytes that a store holds in all.
pub const MAX_TOTAL: u64 = 8 << 30;
