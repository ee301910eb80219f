//! Wire formats, errors and state machines of rankwire.
//!
//! Nothing here does I/O, reads a clock or draws randomness: bytes and `now` go in, and actions
//! come out. The sockets, the simulator and the fuzzers all run this same code.
#![forbid(unsafe_code)]

pub mod clock;
pub mod codec;
mod endpoint;
pub mod error;
pub mod group;
pub mod handshake;
pub mod judge;
mod key;
#[doc(hidden)]
pub mod log;
pub mod memory;
pub mod proxy;
mod rank_set;
pub mod retry;
mod socket_type;
pub mod store;
pub mod survey;
mod text;

pub use endpoint::Endpoint;
pub use error::{Cause, Error, Result};
pub use key::JobKey;
pub use rank_set::RankSet;
pub use socket_type::SocketType;
pub use text::printable;
