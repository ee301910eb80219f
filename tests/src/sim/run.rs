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
    /// When the root went away, if it did.
    pub root_gone_at: Option<Duration>,
    /// The processes at the two ends of each connection that a fault reset. The root is one past
    /// the last launch.
    pub resets: Vec<[usize; 2]>,
    /// The most bytes that any one NIC sent, or received.
    pub busiest_nic: u64,
}

/// What became of one process.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ending {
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
    /// Its program's last call was on a subgroup.
    pub in_subgroup: bool,
    /// The group of all ranks had failed when it finished.
    pub world_failed: bool,
    /// It knew of that failure while it was still in the tree.
    pub could_tell: bool,
    /// The processes whose hello it had answered, and whose proof it never read.
    pub unproven: Vec<usize>,
    /// A fault killed it, or stopped it for good.
    pub struck: bool,
    /// It went with output that a full socket had not taken.
    pub lost_output: bool,
    /// How many links to ranks of other hosts it held when it joined.
    pub remote_links: usize,
    /// How many connections it dialled or accepted in all.
    pub connections: usize,
    /// What it warned of during long waits.
    pub warnings: Vec<Error>,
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
        writeln!(f, "seed {}, root gone at {:?}", self.seed, self.root_gone_at)?;
        for (process, ending) in self.endings.iter().enumerate() {
            let Ending { joined_at, finished_at, gone_at, .. } = ending;
            let struck = if ending.struck { ", struck" } else { "" };
            write!(f, "process {process}: joined {joined_at:?}, finished {finished_at:?}")?;
            writeln!(f, ", gone {gone_at:?}{struck}")?;
            if let Some(error) = &ending.error {
                writeln!(f, "    {} [{}] {:?}", error.summary, error.cause, error.evidence.notes)?;
            }
        }
        Ok(())
    }
}
