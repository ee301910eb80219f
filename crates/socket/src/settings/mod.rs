//! The user's settings, from the environment and `nccl.conf`.
//!
//! They are read in this crate so that no socket is made without them. A program needs only
//! [`SocketSettings`]. The rest is what `rankwire::Config` is built on.

mod conf_file;
mod names;
mod sockets;
mod sources;
pub mod values;

pub use self::names::{Setting, unknown};
pub use self::sockets::SocketSettings;
pub use self::sources::{Environment, Given, Source, Sources};
