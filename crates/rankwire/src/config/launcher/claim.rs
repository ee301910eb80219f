//! Which launcher to believe. An outer launcher's variables leak into an inner one's processes, and
//! any of them may be the outer one.

use std::cmp::Ordering;
use std::fmt;

use rankwire_proto::{Cause, Error, Result, error::Phase};

use super::{Launcher, ancestors, parse_count};
use crate::config::{Given, Settings};

/// What one launcher's variables say of this process.
#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    pub launcher: Launcher,
    pub rank: u32,
    pub nranks: u32,
    variables: [&'a Given; 2],
    /// `RANK` and `WORLD_SIZE` with no sign of torchrun. Container runtimes and scripts set them too.
    is_bare: bool,
}

impl<'a> Claim<'a> {
    /// `None` unless both of the launcher's variables are set.
    pub(super) fn read(launcher: Launcher, settings: &'a Settings) -> Result<Option<Self>> {
        let variable = |name| settings.sources.environment(name);
        let (rank_name, size_name, _) = launcher.variables();
        let (Some(rank_given), Some(size_given)) = (variable(rank_name), variable(size_name))
        else {
            return Ok(None);
        };
        let (nranks, rank) = (parse_count(size_given)?, parse_count(rank_given)?);
        if rank >= nranks {
            return Err(rank_given.refuse(format_args!("it must be less than {size_given}")));
        }
        let is_bare = launcher == Launcher::Torch && variable("TORCHELASTIC_RUN_ID").is_none();
        Ok(Some(Self { launcher, rank, nranks, variables: [rank_given, size_given], is_bare }))
    }

    pub(super) fn agrees_with(&self, other: &Claim) -> bool {
        (self.rank, self.nranks) == (other.rank, other.nranks)
    }

    /// The real one of two claims. `other` comes later in [`Launcher::ALL`].
    pub(super) fn choose_real(self, other: Self, may_ask_ancestors: bool) -> Result<Self> {
        if self.is_bare && self.nranks == 1 && other.nranks > 1 {
            // `WORLD_SIZE=1` is a default, wherever it was set. Believing it would make each rank a job.
            return Ok(other);
        }
        if may_ask_ancestors {
            let [own, others] = [self, other].map(|it| ancestors::generations_with(it.variables));
            match own.cmp(&others) {
                Ordering::Less => return Ok(self),
                Ordering::Greater => return Ok(other),
                Ordering::Equal => {}
            }
        }
        // An inner launcher has at least one rank for each of the outer one's. Where this picks
        // wrongly, two processes claim one rank, and the join says so.
        let is_inner = if self.is_bare {
            other.nranks == 1 || (other.launcher == Launcher::Slurm && self.nranks > other.nranks)
        } else {
            self.nranks >= other.nranks
        };
        if is_inner || self.agrees_with(&other) { Ok(self) } else { Err(self.conflict(&other)) }
    }

    fn conflict(&self, other: &Claim) -> Error {
        let unset = |claim: &Claim| {
            let [rank, size] = claim.variables.map(Given::name);
            format!("`env -u {rank} -u {size}`")
        };
        let summary = format!("two launchers disagree on this process's place: {self}; {other}");
        Error::new(Cause::BadSetting, summary)
            .with_phase(Phase::Setup)
            .with_likely("one pair has leaked in from a container or an outer launcher")
            .with_advice(format!(
                "remove the pair that is not this job's: put {} or {} before the program",
                unset(self),
                unset(other)
            ))
    }
}

impl fmt::Display for Claim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rank, size] = self.variables.map(Given::name);
        write!(f, "{rank}={} and {size}={}", self.rank, self.nranks)?;
        if self.is_bare { Ok(()) } else { write!(f, " from {}", self.launcher) }
    }
}
