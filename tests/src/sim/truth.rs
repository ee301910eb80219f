//! Judges errors against what really went wrong.
//!
//! No rule reads an error's wording, and each looks only at the ranks that the error concerns and
//! at the path between them.

use std::time::Duration;

use rankwire_proto::error::Phase;
use rankwire_proto::{Cause, Error};

use super::Verdict::{Excused, True, Untrue};
use super::facts::Facts;
use super::{Ending, Excuse, Fault, Flaw, Run, Slip, Trial, Verdict};

/// One process's error.
struct Case<'a> {
    facts: &'a Facts<'a>,
    error: &'a Error,
    /// The ending of the process that got the error.
    report: &'a Ending,
    /// The process that made the error.
    witness: usize,
    at: Duration,
}

impl Trial {
    /// The first surviving process whose error is untrue.
    pub fn judge(&self, run: &Run) -> Option<usize> {
        let mut verdicts = self.verdicts(run).into_iter();
        verdicts.find(|(_, verdict)| verdict.is_untrue()).map(|(process, _)| process)
    }

    /// Each surviving process that has an error, with the verdict on it.
    pub fn verdicts(&self, run: &Run) -> Vec<(usize, Verdict)> {
        let facts = &Facts { trial: self, run };
        let judged = run.survivors().filter_map(|(process, report)| {
            let (error, at) = report.error.as_ref().zip(report.failed_at)?;
            let witness = facts.process(&error.local);
            Some((process, Case { facts, error, report, witness, at }.verdict()))
        });
        judged.collect()
    }
}

impl Case<'_> {
    fn verdict(&self) -> Verdict {
        let Self { facts, error, witness, .. } = *self;
        let peer = facts.process(&error.peer);
        let names_nobody = error.ranks.is_empty();
        match error.cause {
            Cause::PeerExited | Cause::PeerStalled
                if names_nobody && error.phase != Some(Phase::Join) =>
            {
                self.no_sender()
            }
            Cause::PeerExited if names_nobody => self.root_gone(),
            // Rank 0 answers for the root that is in its process.
            Cause::PeerExited if error.phase == Some(Phase::Join) && error.peer.pid.is_none() => {
                let root_owner = facts.owner(facts.root());
                self.each(|named| match named == root_owner {
                    true => self.gone(named).min(self.root_gone()),
                    false => self.gone(named),
                })
            }
            Cause::PeerExited => self.each(|named| self.gone(named)),
            Cause::PeerStalled if names_nobody => {
                let above = facts.ending(witness).parent.unwrap_or(facts.root());
                true_if(facts.is_unheard(witness, above), Flaw::NoSuchFault)
            }
            Cause::PeerStalled if self.some(|named| !self.stalled(named).is_untrue()) => {
                self.each(|named| self.stalled(named).min(self.gone(named)))
            }
            Cause::PeerStalled => Untrue(Flaw::HealthyRank),
            Cause::LinkLost => {
                let cannot_dial =
                    facts.is_firewalled(witness, peer) || facts.is_rejected(witness, peer);
                let cannot_dial = cannot_dial || witness == facts.root();
                let has_ended = facts.ending(peer).gone_at.is_some_and(|at| at <= self.at);
                true_if(
                    facts.is_cut_off(witness, peer) || cannot_dial && has_ended,
                    Flaw::NoSuchFault,
                )
            }
            Cause::NoAnswer => {
                let is_dropped = facts.is_firewalled(witness, peer);
                true_if(is_dropped || facts.is_cut_off(witness, peer), Flaw::NoSuchFault)
            }
            // A listener that says nothing may be a stranger's, or that of a stopped root.
            Cause::NotAPeer if peer == facts.root() => match facts.is_unheard(witness, peer) {
                true => True,
                false => self.root_gone(),
            },
            Cause::PortHijacked => {
                true_if(facts.launch(peer).is_some_and(|it| it.is_captured), Flaw::NoSuchFault)
            }
            Cause::Refused if peer == facts.root() => self.root_gone(),
            Cause::Refused if facts.is_rejected(witness, peer) => True,
            Cause::Refused => self.gone(peer),
            Cause::MissingRanks => self.each_rank(|rank| {
                facts.claimants(rank).map(|named| self.missing(named)).min().unwrap_or(True)
            }),
            Cause::DuplicateRank => self.each_is(|named| facts.is_duplicate(named)),
            Cause::SizeMismatch => self.mismatch(|named| {
                facts.launch(named).is_some_and(|launch| launch.nranks != facts.trial.nranks)
            }),
            Cause::SettingsMismatch => {
                let is_odd = |named| facts.launch(named).is_some_and(|it| !it.agreed.is_empty());
                // Of two camps, the smaller is named.
                let is_smaller_camp = self.each_is(|named| !is_odd(named)) == True
                    && 2 * error.ranks.len() <= facts.root();
                if is_smaller_camp { Excused(Excuse::OtherSide) } else { self.each_is(is_odd) }
            }
            Cause::CallMismatch => self.mismatch(|named| facts.slips(named, Slip::Mismatch)),
            Cause::Aborted => self.each_is(|named| facts.has(Fault::Abort(named))),
            _ => Untrue(Flaw::NoSuchFault),
        }
    }

    /// The error says that a process has exited or left.
    fn gone(&self, named: usize) -> Verdict {
        let (facts, ending) = (self.facts, self.facts.ending(named));
        let has_finished = ending.finished_at.is_some_and(|at| at <= self.at);
        // A broadcast's root does not wait, so it may never hear that the others disagree.
        let slipped = facts.slips(named, Slip::LeavesEarly) || facts.slips(named, Slip::Mismatch);
        if facts.was_killed(named) || has_finished && slipped && ending.world_failure.is_none() {
            True
        } else if facts.is_rejected(self.witness, named)
            && (facts.was_reset(self.witness, named)
                || facts.has_lost_relay(self.witness, named, self.at))
        {
            Excused(Excuse::Rejected)
        } else if !has_finished {
            Untrue(Flaw::HealthyRank)
        } else if let Some(excuse) = self.never_admitted(named).or_else(|| self.untold(named)) {
            Excused(excuse)
        } else {
            Untrue(if ending.error.is_some() { Flaw::Echo } else { Flaw::HealthyRank })
        }
    }

    /// The error says that the root has exited, or does not listen.
    fn root_gone(&self) -> Verdict {
        let root = self.facts.root();
        if self.facts.root_is_dead() || self.facts.has(Fault::Abort(self.facts.owner(root))) {
            True
        } else {
            self.never_admitted(root).map_or(Untrue(Flaw::Echo), Excused)
        }
    }

    /// Why the root or a parent went before the witness, which was joining, had a link to it.
    fn never_admitted(&self, named: usize) -> Option<Excuse> {
        let Self { facts, witness, .. } = *self;
        let (ending, own) = (facts.ending(named), facts.ending(witness));
        let gone_at = ending.gone_at?;
        let is_above = named == facts.root() || own.parent == Some(named);
        if !is_above || own.joined_at.is_some() || ending.linked.contains(&witness) {
            return None;
        }
        let was_late = facts.was_held_up(&[witness, named], Duration::ZERO, gone_at);
        let job_was_full = facts.run.root.stopped_listening
            || facts.run.endings.iter().any(|ending| ending.joined_at.is_some());
        if job_was_full && facts.is_duplicate(witness) {
            Some(Excuse::SecondClaimant)
        } else {
            was_late.then_some(Excuse::Latecomer)
        }
    }

    /// Why a process that went over an error could not have told the witness of it.
    fn untold(&self, named: usize) -> Option<Excuse> {
        let Self { facts, witness, .. } = *self;
        let ending = facts.ending(named);
        let failed_at = ending.failed_at?;
        if ending.world_failure.is_none() {
            return Some(Excuse::OwnError);
        }
        if self.report.in_subgroup && !ending.closed {
            return Some(Excuse::SparedSubgroup);
        }
        if ending.unflushed.contains(&witness) {
            return Some(Excuse::FullSocket);
        }
        if facts.was_reset(named, witness) {
            return Some(Excuse::BrokenLink);
        }
        if facts.has_lost_relay(named, witness, self.at) {
            return Some(Excuse::NoRelay);
        }
        if ending.linked.contains(&witness) {
            return None;
        }
        let path = facts.path(named, witness)?;
        let between = path.get(1..path.len() - 1)?;
        let left_unaware = |&process: &usize| {
            let ending = facts.ending(process);
            !ending.could_tell && ending.finished_at.is_some_and(|at| at < self.at)
        };
        if between.iter().any(left_unaware) {
            Some(Excuse::TreeGap)
        } else if path.windows(2).any(|hop| facts.ending(hop[0]).unflushed.contains(&hop[1])) {
            Some(Excuse::FullSocket)
        } else {
            facts.was_held_up(&path, failed_at, self.at).then_some(Excuse::TreeBlocked)
        }
    }

    /// The error says that a process holds up a wait.
    fn stalled(&self, named: usize) -> Verdict {
        let Self { facts, witness, .. } = *self;
        if facts.is_unheard(witness, named) || facts.slips(named, Slip::NeverCalls) {
            return True;
        }
        // The named rank may itself wait for one that it no longer has a route to.
        if (0..facts.root()).any(|other| facts.has_lost_relay(other, named, self.at)) {
            return Excused(Excuse::NoRelay);
        }
        // A rank that the table has not reached makes no call.
        let awaits_table = facts.ending(named).joined_at.is_none()
            && facts.ending(witness).joined_at.is_some()
            && facts.lineage(named).iter().any(|&above| facts.is_unheard(named, above));
        if awaits_table { Excused(Excuse::BehindFault) } else { Untrue(Flaw::HealthyRank) }
    }

    /// The error says that a process has not joined.
    fn missing(&self, named: usize) -> Verdict {
        let Self { facts, witness, .. } = *self;
        let is_at_fault = |process| {
            facts.is_unheard(witness, process)
                || facts.was_killed(process)
                || facts.has(Fault::Abort(process))
                || facts.is_duplicate(process)
        };
        let lineage = facts.lineage(named);
        let is_admitted = |hop: &[usize]| facts.ending(hop[1]).linked.contains(&hop[0]);
        let is_attached = lineage.contains(&witness) && lineage.windows(2).all(is_admitted);
        let root_failed = facts.root_is_dead() || facts.is_unheard(named, facts.root());
        let ending = facts.ending(named);
        if is_at_fault(named) {
            True
        } else if lineage.iter().take_while(|&&above| above != witness).copied().any(is_at_fault)
            || !is_attached && root_failed
        {
            Excused(Excuse::BehindFault)
        } else if !is_attached
            && ending.joined_at.or(ending.failed_at).is_some_and(|at| at < self.at)
        {
            Excused(Excuse::JoinedApart)
        } else {
            Untrue(Flaw::HealthyRank)
        }
    }

    /// The error is that of a wait in or behind a receive from anyone, and names no rank.
    fn no_sender(&self) -> Verdict {
        let is_explained = |(receiver, sender)| {
            let case = Case { witness: receiver, report: self.facts.ending(receiver), ..*self };
            self.facts.is_firewalled(sender, receiver)
                || !case.stalled(sender).min(case.gone(sender)).is_untrue()
        };
        match self.facts.lacked_senders(self.witness).into_iter().any(is_explained) {
            true => Excused(Excuse::UnknownSender),
            false => Untrue(Flaw::NoSuchFault),
        }
    }

    /// The error names ranks that disagree, and cannot know which is wrong.
    fn mismatch(&self, is_wrong: impl Fn(usize) -> bool) -> Verdict {
        match self.each_is(&is_wrong) {
            Untrue(_) if self.some(is_wrong) => Excused(Excuse::OtherSide),
            verdict => verdict,
        }
    }

    /// The worst verdict on any rank that the error names.
    fn each_rank(&self, judge: impl Fn(u32) -> Verdict) -> Verdict {
        self.error.ranks.iter().map(judge).max().unwrap_or(Untrue(Flaw::NoSuchFault))
    }

    /// Like `each_rank`. Of two claimants to a rank, either may be meant.
    fn each(&self, judge: impl Fn(usize) -> Verdict) -> Verdict {
        self.each_rank(|rank| {
            self.facts.claimants(rank).map(&judge).min().unwrap_or(Untrue(Flaw::NoSuchFault))
        })
    }

    fn each_is(&self, is_at_fault: impl Fn(usize) -> bool) -> Verdict {
        self.each(|named| true_if(is_at_fault(named), Flaw::HealthyRank))
    }

    fn some(&self, test: impl Fn(usize) -> bool) -> bool {
        self.error.ranks.iter().flat_map(|rank| self.facts.claimants(rank)).any(test)
    }
}

fn true_if(holds: bool, otherwise: Flaw) -> Verdict {
    if holds { True } else { Untrue(otherwise) }
}
