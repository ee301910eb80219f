//! Tests on the real kernel, one module a topic. Those that build a lab are ignored without root.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic as the test does")]

mod addresses;
mod check;
mod faults;
mod guest;
mod ifaces;
mod kit;
mod launch;
mod named_nic;
mod networks;
mod preflight;
mod robustness;
mod run;
mod sockets;
mod store;
