//! `rankwire run`, around shell scripts.

mod failures;
mod variables;
mod wrapper;

use rankwire_tests::{Host, Job, Program, built};

/// `rankwire run WORDS -- sh -c SCRIPT`.
fn wrapped(words: &str, script: &str) -> Program {
    Program::new(built::command()).arg("run").words(words).words("-- sh -c").arg(script)
}

/// The same on each rank of a job that meets at `root`.
fn job(hosts: &[Host], per_host: usize, root: &str, words: &str, script: &str) -> Job {
    Job::new(hosts, per_host, |rank, nranks| {
        wrapped(&format!("--rank {rank} --nranks {nranks} --root {root} {words}"), script)
    })
}
