//! A connection manager for collective libraries.

pub use rankwire_proxy::*;
