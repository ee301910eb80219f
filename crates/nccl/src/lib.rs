//! Two plugins for the stock NCCL, in one shared library. See `docs/plugins.md` for their use.
//!
//! | Module | Its job |
//! |---|---|
//! | `sys` | NCCL's C tables, and all unsafe code |
//! | `env` | The env plugin's answers |
//! | [`net`] | The net plugin: listeners, dials, and the sockets of each connection |
//! | [`stream`] | Messages as chunks on several flows, and how many flows to use. It does no I/O |
//!
//! The Rust interface is there for tests and fuzzers, and is not stable.

mod env;
mod log;
pub mod net;
mod nics;
pub mod stream;
mod sys;
