//! Tests against real libraries and launchers, one module a peer. `tests/run` installs them.
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic as the test does")]

mod c;
mod forecast;
mod launchers;
mod nccl_peer;
mod nccl_plugins;
mod nccl_selector;
mod nccl_sockets;
mod python;
mod run;
mod slurm_peer;
mod torch;
