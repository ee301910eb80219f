//! Wire formats, errors and state machines of rankwire.
//!
//! Nothing here does I/O, reads a clock or draws randomness: bytes and `now` go in, and actions
//! come out. The sockets, the simulator and the fuzzers all run this same code.
#![forbid(unsafe_code)]

pub mod error;
mod rank_set;
mod text;

pub use error::{Cause, Error, Result};
pub use rank_set::RankSet;
pub use text::printable;
