//! Judges errors against what really went wrong, which only the simulator knows.

use rankwire_proto::error::{Party, Phase};
use rankwire_proto::{Cause, Error};

use super::{Ending, Fault, Launch, Root, Run, Slip, Trial};

struct Truth<'a> {
    trial: &'a Trial,
    run: &'a Run,
    launches: &'a [Launch],
}

impl Trial {
    /// The first surviving process whose error is untrue: it has no fault behind it, names a rank
    /// that is not at fault, or is the echo of an earlier failure.
    pub fn judge(&self, run: &Run) -> Option<usize> {
        let truth = Truth { trial: self, run, launches: &self.scenario.launches };
        let untrue = |(index, ending): &(usize, &Ending)| {
            ending.error.as_ref().is_some_and(|e| !truth.holds(e, *index))
        };
        run.survivors().find(untrue).map(|(index, _)| index)
    }
}

impl Truth<'_> {
    fn holds(&self, error: &Error, reporter: usize) -> bool {
        let (witness, peer) = (self.process(&error.local), self.process(&error.peer));
        let each = |test: &dyn Fn(usize) -> bool| {
            let claimed = |rank| self.claimants(rank).any(test);
            !error.ranks.is_empty() && error.ranks.iter().all(claimed)
        };
        let some = |test: &dyn Fn(usize) -> bool| {
            error.ranks.iter().any(|rank| self.claimants(rank).any(test))
        };
        let unheard = |index| self.is_stopped(index) || self.is_cut_off(witness, index);
        let ending = |index: usize| &self.run.endings[index];
        match error.cause {
            Cause::PeerExited
                if error.to_string().contains("may also have ended")
                    && self.root_was_missed(witness) =>
            {
                true
            }
            Cause::PeerExited if self.came_unnoticed(witness, peer) => true,
            Cause::PeerExited if self.had_no_link(witness, peer) => true,
            // It waited for any rank.
            Cause::PeerExited if error.ranks.is_empty() && error.phase == Some(Phase::Call) => {
                (0..self.root()).any(|index| self.is_absent(index, reporter))
            }
            Cause::PeerExited if error.ranks.is_empty() => {
                self.has(Fault::KillRoot) || self.was_reset(witness, self.root())
            }
            Cause::PeerExited => {
                each(&|index| self.has_gone(index, reporter) || self.was_reset(witness, index))
            }
            // It waited for the root, or for any rank.
            Cause::PeerStalled if error.ranks.is_empty() => {
                (0..=self.root()).any(|index| unheard(index) || self.is_absent(index, reporter))
            }
            // A rank that is still in the join has not made the call either.
            Cause::PeerStalled => {
                let in_join = |index| {
                    ending(index).joined_at.is_none() && ending(witness).joined_at.is_some()
                };
                let holds_up = |index| unheard(index) || self.is_idle(index) || in_join(index);
                some(&holds_up) && each(&|index| holds_up(index) || self.has_gone(index, reporter))
            }
            Cause::LinkLost => self.is_cut_off(witness, peer),
            Cause::NoAnswer => {
                self.is_cut_off(witness, peer)
                    || self.launches.get(peer).is_some_and(|l| l.unreachable)
            }
            Cause::Refused if peer == self.root() => self.root_was_missed(witness),
            Cause::Refused => {
                ending(peer).gone_at.is_some_and(|at| Some(at) < ending(reporter).finished_at)
            }
            Cause::MissingRanks => {
                let never_came = error.ranks.iter().any(|rank| self.claimants(rank).count() == 0);
                let at_fault = |index| {
                    unheard(index)
                        || ending(index).struck
                        || self.has(Fault::Abort(index))
                        || self.is_duplicate(index)
                        || self.run.resets.as_flattened().contains(&index)
                };
                // A rank is also missing if the leader of its host, or the root, failed it.
                let let_down = |index: usize| self.host_mates(index).any(at_fault);
                let root_failed = unheard(self.root()) || self.has(Fault::KillRoot);
                never_came || root_failed || some(&let_down) || self.was_left_behind(witness)
            }
            Cause::DuplicateRank => each(&|index| self.is_duplicate(index)),
            Cause::SizeMismatch => some(&|index| self.launches[index].nranks != self.trial.nranks),
            Cause::SettingsMismatch => {
                let odd = |index: usize| !self.launches[index].agreed.is_empty();
                // Of two camps, the smaller is named.
                each(&odd) || each(&|index| !odd(index)) && 2 * error.ranks.len() <= self.root()
            }
            Cause::CallMismatch => some(&|index| self.slips(index, Slip::Mismatch)),
            Cause::Aborted => each(&|index| self.has(Fault::Abort(index))),
            _ => false,
        }
    }

    /// Whether it is fair to say that a process has exited or left. If it went over a failure that
    /// the reporter should have heard of instead, that is an echo.
    fn has_gone(&self, index: usize, reporter: usize) -> bool {
        let (ending, report) = (&self.run.endings[index], &self.run.endings[reporter]);
        // A rank that gives up over one group is really gone from the others.
        let other_group = report.in_subgroup || !ending.world_failed;
        // A rank that said goodbye before the cause came to it has no link left to pass it on.
        let tree_had_gaps = self.run.survivors().any(|(_, other)| {
            let unaware = !other.world_failed && !other.could_tell;
            other.joined_at.is_some() && unaware && other.finished_at < report.failed_at
        });
        let too_late = report.joined_at.is_none() && self.was_held_up();
        let untold = other_group || tree_had_gaps || too_late || ending.lost_output;
        // A broadcast's root does not wait, so it may never hear that the others disagree.
        let slipped = self.slips(index, Slip::LeavesEarly) || self.slips(index, Slip::Mismatch);
        ending.struck && ending.gone_at.is_some() || ending.error.is_some() && untold || slipped
    }

    /// Whether a message that it owes may never come.
    fn is_absent(&self, index: usize, reporter: usize) -> bool {
        let Some(launch) = self.launches.get(index) else { return false };
        let cut_off = launch.unreachable || self.run.resets.as_flattened().contains(&index);
        cut_off || self.is_idle(index) || self.has_gone(index, reporter)
    }

    fn is_idle(&self, index: usize) -> bool {
        self.slips(index, Slip::NeverCalls)
    }

    /// Whether the root was never there, had died, or had gone before this process could ask it.
    fn root_was_missed(&self, index: usize) -> bool {
        let excused =
            self.was_held_up() || self.host_mates(index).any(|mate| self.is_duplicate(mate));
        match self.root_owner() {
            None if self.trial.scenario.root == Root::InRankZero => true,
            Some(owner) if self.run.endings[owner].struck => true,
            _ => self.has(Fault::KillRoot) || excused && self.run.root_gone_at.is_some(),
        }
    }

    /// Whether a second claimant's parent joined and went before it had read the claimant's proof.
    /// No process then knew of both claims, and the claimant never had a link to hear anything on.
    fn came_unnoticed(&self, index: usize, parent: usize) -> bool {
        let parent = self.run.endings.get(parent).filter(|parent| parent.joined_at.is_some());
        parent.is_some_and(|parent| parent.unproven.contains(&index))
            && self.is_duplicate(index)
            && self.run.endings[index].joined_at.is_none()
    }

    /// Whether a rank failed and went before it had read a dialler's proof, while the tree was
    /// blocked for good. The cause then had neither that link nor the tree to come by.
    fn had_no_link(&self, dialler: usize, index: usize) -> bool {
        let mut faults = self.trial.scenario.faults.iter();
        let blocked =
            faults.any(|(_, it)| matches!(it, Fault::Stop(_, None) | Fault::Cut(_, None)));
        let failed = self.run.endings.get(index).filter(|ending| ending.error.is_some());
        blocked && failed.is_some_and(|ending| ending.unproven.contains(&dialler))
    }

    /// With no root, a rank that comes after the join has ended starts one of its own.
    fn was_left_behind(&self, index: usize) -> bool {
        let ended = |ending: &Ending| ending.joined_at.or(ending.gone_at);
        let before = |other: &Ending| {
            ended(other).is_some_and(|at| Some(at) < self.run.endings[index].finished_at)
        };
        self.trial.scenario.root == Root::Nowhere && self.run.endings.iter().any(before)
    }

    fn was_held_up(&self) -> bool {
        let mut faults = self.trial.scenario.faults.iter();
        faults.any(|(_, fault)| matches!(fault, Fault::Stop(..) | Fault::Cut(..)))
    }

    fn is_duplicate(&self, index: usize) -> bool {
        self.claimants(self.launches[index].rank).count() > 1
    }

    fn host_mates(&self, index: usize) -> impl Iterator<Item = usize> {
        (0..self.root()).filter(move |&mate| self.launches[mate].host == self.launches[index].host)
    }

    fn is_stopped(&self, index: usize) -> bool {
        self.has(Fault::Stop(self.owner(index), None))
    }

    fn is_cut_off(&self, a: usize, b: usize) -> bool {
        let hosts = [a, b].map(|index| self.launches.get(self.owner(index)).map_or(0, |l| l.host));
        hosts[0] != hosts[1] && hosts.into_iter().any(|host| self.has(Fault::Cut(host, None)))
    }

    /// A reset on the way looks just like one from a process that has died.
    fn was_reset(&self, witness: usize, named: usize) -> bool {
        let (witness, named) = (self.owner(witness), self.owner(named));
        let mut resets = self.run.resets.iter().map(|ends| ends.map(|end| self.owner(end)));
        resets.any(|ends| ends == [witness, named] || ends == [named, witness])
    }

    fn has(&self, fault: Fault) -> bool {
        self.trial.scenario.faults.iter().any(|(_, other)| *other == fault)
    }

    fn slips(&self, index: usize, slip: Slip) -> bool {
        let rank = self.launches[index].rank;
        self.trial.slips.iter().any(|other| (other.0, other.2) == (rank, slip))
    }

    fn claimants(&self, rank: u32) -> impl Iterator<Item = usize> {
        (0..self.launches.len()).filter(move |&index| self.launches[index].rank == rank)
    }

    /// A process's id is its number, and what names no process is the root.
    fn process(&self, party: &Party) -> usize {
        party.pid.map_or(self.root(), |pid| pid as usize)
    }

    fn root(&self) -> usize {
        self.launches.len()
    }

    fn root_owner(&self) -> Option<usize> {
        self.claimants(0).next().filter(|_| self.trial.scenario.root == Root::InRankZero)
    }

    /// The root counts as the process that it is in.
    fn owner(&self, index: usize) -> usize {
        self.root_owner().filter(|_| index == self.root()).unwrap_or(index)
    }
}
