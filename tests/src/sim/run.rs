//! What came of a scenario.

use std::fmt;
use std::time::Duration;

use rankwire_proto::Error;

/// What came of a scenario. It displays as a report on every process.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// The scenario's.
    pub seed: u64,
    /// One for each launch.
    pub endings: Vec<Ending>,
    /// What became of the root.
    pub root: Ending,
    /// The processes at the two ends of each link that a fault reset. The root is one past the
    /// last launch.
    pub resets: Vec<[usize; 2]>,
    /// The most bytes that any one NIC sent, or received.
    pub busiest_nic: u64,
}

/// What became of one process.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ending {
    /// When it began to listen.
    pub started_at: Option<Duration>,
    /// When its `init` succeeded.
    pub joined_at: Option<Duration>,
    /// When its `init` failed, or its program ended.
    pub finished_at: Option<Duration>,
    /// When its sockets were gone.
    pub gone_at: Option<Duration>,
    /// What its `init`, its program or else its close failed with.
    pub error: Option<Error>,
    /// When it got that error.
    pub failed_at: Option<Duration>,
    /// The ranks of the group that its program last used, if that failed.
    pub last_group: Vec<u32>,
    /// That was a subgroup.
    pub in_subgroup: bool,
    /// What the group of all ranks had failed with, when it finished.
    pub world_failure: Option<Error>,
    /// It closed the listener that the next join wants, which the root does once the job is full.
    pub stopped_listening: bool,
    /// It began to close its groups, and did not just exit.
    pub closed: bool,
    /// It knew of that failure while it was still in the tree.
    pub could_tell: bool,
    /// The process that it last turned to in the join, which is above it in the tree.
    pub parent: Option<usize>,
    /// The process at the other end of each connection whose handshake it finished.
    pub linked: Vec<usize>,
    /// The ranks whose messages it still lacked when a receive from anyone failed.
    pub lacked: Vec<u32>,
    /// A fault killed it, or stopped it for good.
    pub struck: bool,
    /// The processes for which it had output when it went, that a full socket had not taken.
    pub unflushed: Vec<usize>,
    /// How many links to ranks of other hosts it held when it joined.
    pub remote_links: usize,
    /// How many connections it dialled or accepted in all.
    pub connections: usize,
    /// What it warned of during long waits.
    pub warnings: Vec<Error>,
    /// What it found wrong, and worked around.
    pub findings: Vec<Error>,
}

impl Run {
    /// Panics unless every process that no fault struck has succeeded.
    #[track_caller]
    pub fn assert_ok(&self) {
        assert!(self.survivors().all(|(_, ending)| ending.error.is_none()), "{self}");
    }

    /// The processes that no fault killed, or stopped for good.
    pub fn survivors(&self) -> impl Iterator<Item = (usize, &Ending)> {
        self.endings.iter().enumerate().filter(|(_, ending)| !ending.struck)
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "seed {}, root gone at {:?}", self.seed, self.root.gone_at)?;
        for (process, ending) in self.endings.iter().enumerate() {
            let Ending { parent, joined_at, finished_at, gone_at, .. } = ending;
            let struck = if ending.struck { ", struck" } else { "" };
            write!(f, "process {process}, under {parent:?}: ")?;
            write!(f, "joined {joined_at:?}, finished {finished_at:?}")?;
            writeln!(f, ", gone {gone_at:?}{struck}")?;
            if let Some(error) = &ending.error {
                writeln!(f, "    {} [{}] {:?}", error.summary, error.cause, error.evidence.notes)?;
            }
        }
        Ok(())
    }
}
