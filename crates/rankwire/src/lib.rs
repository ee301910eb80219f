//! Finds the ranks of a job, swaps their connection details, and names the cause when it cannot.

pub mod config;

pub use config::{Config, Settings};
pub use rankwire_iface as iface;
pub use rankwire_proto::{Cause, Error, JobKey, RankSet, Result, error, printable};
pub use rankwire_socket as socket;
pub use rankwire_socket::Cancel;
