//! The kit that rankwire's tests and benchmarks stand on: a network lab, a simulator,
//! processes with time limits, and the paths of fresh builds and real peers.
//!
//! Nothing here returns an error. A step that fails panics, and says what it was doing.
//!
//! ```no_run
//! use rankwire_tests::{Job, Lab};
//!
//! let lab = Lab::new();
//! let hosts = lab.cluster(2);
//! hosts[0].filter("input", "tcp dport 29500 drop");
//! let ranks = Job::check(&hosts, 1, "--root 10.0.0.1:29500 --timeout 1").run();
//! ranks[1].assert_cause("no-answer").assert_mentions("10.0.0.1:29500");
//! ```

pub mod bad_networks;
pub mod built;
mod flow_caps;
mod lab;
pub mod peers;
mod process;
pub mod sim;
mod strangers;
pub mod sys;
mod this_process;
mod wait;

use std::path::Path;

pub use flow_caps::cap_flows;
pub use lab::{Host, Lab, Nic, Switch};
pub use nix::sys::signal::Signal;
pub use process::{JOB_KEY, Job, Outcome, Process, Program, RunningJob, rankwire};
pub use strangers::{Listening, Strangers};
pub use this_process::{Usage, in_own_process, rain_signals};
pub use wait::{TIME_LIMIT, wait_until};

/// The top folder of the repository.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("this package is a folder of the repository")
}
