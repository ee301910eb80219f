//! Programs run with a clean environment and a time limit, in the lab or outside it.

mod job;
mod outcome;
mod program;
mod running;

pub use job::{JOB_KEY, Job, RunningJob};
pub use outcome::Outcome;
pub use program::{Program, rankwire};
pub use running::Process;
