//! What really happened in a trial, which only the simulator knows.
//!
//! Processes are numbered by their launch, and the root is one past the last.

use std::time::Duration;

use rankwire_proto::error::Party;

use super::{Ending, Fault, Launch, Root, Run, Slip, Trial};

pub(super) struct Facts<'a> {
    pub trial: &'a Trial,
    pub run: &'a Run,
}

impl Facts<'_> {
    pub(super) fn root(&self) -> usize {
        self.trial.scenario.launches.len()
    }

    /// A process's id is its number. What names neither a process nor a rank is the root, for which
    /// rank 0 also answers.
    pub(super) fn process(&self, party: &Party) -> usize {
        let claimant = party.rank.and_then(|rank| self.claimants(rank).next());
        let claimant = claimant.filter(|&process| Some(process) != self.root_owner());
        party.pid.map(|pid| pid as usize).or(claimant).unwrap_or(self.root())
    }

    pub(super) fn launch(&self, process: usize) -> Option<&Launch> {
        self.trial.scenario.launches.get(process)
    }

    pub(super) fn ending(&self, process: usize) -> &Ending {
        self.run.endings.get(process).unwrap_or(&self.run.root)
    }

    pub(super) fn claimants(&self, rank: u32) -> impl Iterator<Item = usize> {
        let launches = &self.trial.scenario.launches;
        (0..launches.len()).filter(move |&process| launches[process].rank == rank)
    }

    pub(super) fn is_duplicate(&self, process: usize) -> bool {
        self.launch(process).is_some_and(|launch| self.claimants(launch.rank).count() > 1)
    }

    pub(super) fn has(&self, fault: Fault) -> bool {
        self.trial.scenario.faults.iter().any(|(_, other)| *other == fault)
    }

    pub(super) fn slips(&self, process: usize, slip: Slip) -> bool {
        let rank = self.launch(process).map(|launch| launch.rank);
        self.trial.slips.iter().any(|other| (Some(other.0), other.2) == (rank, slip))
    }

    pub(super) fn was_killed(&self, process: usize) -> bool {
        let ending = self.ending(self.owner(process));
        ending.struck && ending.gone_at.is_some()
    }

    /// Whether the root was killed, or was to be in a rank 0 that never got as far as to listen.
    pub(super) fn root_is_dead(&self) -> bool {
        let is_stopped = |owner| self.ending(owner).struck && self.run.root.started_at.is_none();
        let never_ran = self.trial.scenario.root == Root::InRankZero
            && self.root_owner().is_none_or(is_stopped);
        never_ran || self.was_killed(self.root())
    }

    /// Whether a stop or a cut that never ends keeps `witness` from hearing `process`.
    pub(super) fn is_unheard(&self, witness: usize, process: usize) -> bool {
        self.has(Fault::Stop(self.owner(process), None)) || self.is_cut_off(witness, process)
    }

    /// Whether a cut that never heals lies between the two.
    pub(super) fn is_cut_off(&self, a: usize, b: usize) -> bool {
        let hosts = [self.host(a), self.host(b)];
        hosts[0] != hosts[1] && hosts.into_iter().any(|host| self.has(Fault::Cut(host, None)))
    }

    /// Whether a firewall drops what `dialler` sends to the listener of `process`.
    pub(super) fn is_firewalled(&self, dialler: usize, process: usize) -> bool {
        let hosts = (self.host(dialler), self.host(process));
        let is_blocked = self.trial.scenario.blocks.iter().any(|it| (it.from, it.to) == hosts);
        hosts.0 != hosts.1 && self.launch(process).is_some_and(|it| it.unreachable || is_blocked)
    }

    /// Whether what `dialler` sends to the first port of `process` is answered with a reset.
    pub(super) fn is_rejected(&self, dialler: usize, process: usize) -> bool {
        let hosts = (self.host(dialler), self.host(process));
        let mut blocks = self.trial.scenario.blocks.iter();
        let is_rejected = blocks.any(|block| (block.from, block.to) == hosts && block.rejects);
        hosts.0 != hosts.1 && self.launch(process).is_some_and(|it| it.is_captured || is_rejected)
    }

    /// Whether one of the two cannot dial the other, and a process between them had gone by `time`.
    pub(super) fn has_lost_relay(&self, a: usize, b: usize, time: Duration) -> bool {
        let is_hard = |a, b| self.is_firewalled(a, b) || self.is_rejected(a, b);
        let (up, down) = (self.lineage(a), self.lineage(b));
        let mut relays = up[1..].iter().chain(&down[1..]).copied().chain([self.root()]);
        let has_gone = |relay| {
            // Most roots go when the join ends.
            let ending = self.ending(self.owner(relay));
            (relay != a && relay != b)
                && ending.gone_at.is_some_and(|at| at <= time)
                && (self.owner(relay) != self.root() || ending.struck)
        };
        (is_hard(a, b) || is_hard(b, a)) && relays.any(has_gone)
    }

    pub(super) fn was_reset(&self, a: usize, b: usize) -> bool {
        let hosts = [self.host(a), self.host(b)];
        let is_burst =
            |fault: Fault| matches!(fault, Fault::ResetBurst(host, _) if hosts.contains(&host));
        let (a, b) = (self.owner(a), self.owner(b));
        let mut resets = self.run.resets.iter().map(|ends| ends.map(|end| self.owner(end)));
        resets.any(|ends| ends == [a, b] || ends == [b, a])
            || hosts[0] != hosts[1] && self.trial.scenario.faults.iter().any(|it| is_burst(it.1))
    }

    /// Whether a process on `path` was stopped, or a hop of it cut, between these two times.
    pub(super) fn was_held_up(&self, path: &[usize], from: Duration, to: Duration) -> bool {
        let crosses =
            |hop: &[usize], host| (self.host(hop[0]) == host) != (self.host(hop[1]) == host);
        self.trial.scenario.faults.iter().any(|&(at, fault)| {
            let (is_on_path, length) = match fault {
                Fault::Stop(stopped, length) => {
                    (path.iter().any(|&process| self.owner(process) == stopped), length)
                }
                Fault::Cut(host, length) => (path.windows(2).any(|hop| crosses(hop, host)), length),
                Fault::ResetBurst(host, _) => (path.windows(2).any(|hop| crosses(hop, host)), None),
                Fault::Reset(_) => {
                    (path.windows(2).any(|hop| self.was_reset(hop[0], hop[1])), None)
                }
                _ => return false,
            };
            is_on_path && at <= to && length.is_none_or(|length| from <= at + length)
        })
    }

    /// The process, its parent, and so on to the top of its part of the tree.
    pub(super) fn lineage(&self, process: usize) -> Vec<usize> {
        let parents = std::iter::successors(Some(process), |&child| self.ending(child).parent);
        parents.take(self.root() + 1).collect()
    }

    /// The way through the tree, with both ends, if the two are in one tree.
    pub(super) fn path(&self, from: usize, to: usize) -> Option<Vec<usize>> {
        let (up, down) = (self.lineage(from), self.lineage(to));
        let fork = up.iter().position(|process| down.contains(process))?;
        let below_fork = down.iter().position(|&process| process == up[fork])?;
        Some(up[..=fork].iter().chain(down[..below_fork].iter().rev()).copied().collect())
    }

    /// Each receive from anyone that `process` waited in or behind, with a sender that it lacked.
    pub(super) fn lacked_senders(&self, process: usize) -> Vec<(usize, usize)> {
        let (mut waiters, mut lacked, mut next) = (vec![process], Vec::new(), 0);
        while let Some(&waiter) = waiters.get(next) {
            let ending = self.ending(waiter);
            let is_receiver = !ending.lacked.is_empty();
            let awaited = if is_receiver { &ending.lacked } else { &ending.last_group };
            for other in awaited.iter().flat_map(|&rank| self.claimants(rank)) {
                if is_receiver {
                    lacked.push((waiter, other));
                }
                if !waiters.contains(&other) {
                    waiters.push(other);
                }
            }
            next += 1;
        }
        lacked
    }

    fn host(&self, process: usize) -> u32 {
        self.launch(self.owner(process)).map_or(0, |launch| launch.host)
    }

    fn root_owner(&self) -> Option<usize> {
        self.claimants(0).next().filter(|_| self.trial.scenario.root == Root::InRankZero)
    }

    /// The root counts as the process that it is in.
    pub(super) fn owner(&self, process: usize) -> usize {
        match self.root_owner() {
            Some(owner) if process == self.root() => owner,
            _ => process,
        }
    }
}
