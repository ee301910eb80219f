use std::ffi::OsStr;
use std::ops::Deref;
use std::time::{Duration, Instant};

use super::{Outcome, Process, Program, rankwire};
use crate::{Host, TIME_LIMIT};

/// The `RANKWIRE_JOB_KEY` of every [`Job`], unless a test changes it.
pub const JOB_KEY: &str = "4f1c9be27a60d3855e0b7cd2a91f6e43";

/// One program a rank, not yet started.
#[derive(Clone)]
#[must_use = "a job does nothing until it is run or spawned"]
pub struct Job {
    /// In rank order. Remove one for a rank that never comes, or spawn them one by one.
    pub ranks: Vec<Program>,
}

/// The processes of a [`Job`]: `running[3].signal(Signal::SIGKILL)`.
pub struct RunningJob(Vec<Process>);

impl Job {
    /// `program(rank, nranks)` for each rank, the first `per_host` of them on the first host, and so on.
    pub fn new(hosts: &[Host], per_host: usize, program: impl Fn(usize, usize) -> Program) -> Job {
        let nranks = hosts.len() * per_host;
        let place = |rank| {
            program(rank, nranks).on(&hosts[rank / per_host]).env("RANKWIRE_JOB_KEY", JOB_KEY)
        };
        Job { ranks: (0..nranks).map(place).collect() }
    }

    /// A [`preflight`](Job::preflight) that passes wherever rankwire's own ranks work.
    pub fn check(hosts: &[Host], per_host: usize, words: &str) -> Job {
        Job::preflight(hosts, per_host, &format!("--for rankwire {words}"))
    }

    /// `rankwire check --rank R --nranks N --json` with these words, such as `--root 10.0.0.1:29500`.
    pub fn preflight(hosts: &[Host], per_host: usize, words: &str) -> Job {
        Job::new(hosts, per_host, |rank, nranks| {
            rankwire(&format!("check --rank {rank} --nranks {nranks} {words}"))
        })
    }

    /// Sets an environment variable for every rank.
    pub fn env(self, name: &str, value: impl AsRef<OsStr>) -> Job {
        self.map(|_, program| program.env(name, &value))
    }

    /// Changes each rank's program.
    pub fn map(self, mut change: impl FnMut(usize, Program) -> Program) -> Job {
        Job {
            ranks: self
                .ranks
                .into_iter()
                .enumerate()
                .map(|(rank, program)| change(rank, program))
                .collect(),
        }
    }

    /// Starts every rank.
    pub fn spawn(&self) -> RunningJob {
        RunningJob(self.ranks.iter().map(Program::spawn).collect())
    }

    /// Runs every rank to its end, within [`TIME_LIMIT`].
    pub fn run(&self) -> Vec<Outcome> {
        self.spawn().wait()
    }

    /// Runs every rank, and asserts that all succeed.
    #[track_caller]
    pub fn run_ok(&self) -> Vec<Outcome> {
        let outcomes = self.run();
        // The rank that failed first most often shows why the others did.
        if let Some(first) =
            outcomes.iter().filter(|rank| !rank.status.success()).min_by_key(|rank| rank.ended)
        {
            first.assert_ok();
        }
        outcomes
    }
}

impl RunningJob {
    /// Takes one process out, such as a stopped one that the others should not be waited with.
    pub fn remove(&mut self, index: usize) -> Process {
        self.0.remove(index)
    }

    /// Waits for every rank, within [`TIME_LIMIT`].
    pub fn wait(self) -> Vec<Outcome> {
        self.wait_within(TIME_LIMIT)
    }

    /// Waits for every rank. Past `limit`, kills them all and panics.
    pub fn wait_within(self, limit: Duration) -> Vec<Outcome> {
        let deadline = Instant::now() + limit;
        self.0
            .into_iter()
            .map(|rank| rank.wait_within(deadline.saturating_duration_since(Instant::now())))
            .collect()
    }
}

impl Deref for RunningJob {
    type Target = [Process];

    fn deref(&self) -> &[Process] {
        &self.0
    }
}
