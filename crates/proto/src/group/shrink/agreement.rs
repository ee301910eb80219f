//! Makes a shrink succeed on every survivor, or on none.
//!
//! A death can stop the barrier's result half way, so that some ranks hold the smaller group and
//! others have only its failure. A rank that had given its share therefore asks the lowest member that
//! is left. That one polls all the others, and the shrink has succeeded if it has on any of them. If
//! that member dies too, the next one polls again, and so finds any answer that the first had given.

use std::collections::VecDeque;

use crate::group::request::Work;
use crate::group::wire::Control;
use crate::group::{GroupId, Map, Node, Outcome, RequestId};
use crate::{Cause, Error, RankSet};

/// How many of its successes a rank remembers, to answer for them.
const REMEMBERED: usize = 1024;

#[derive(Default)]
pub(in crate::group) struct Agreements {
    /// By the smaller group.
    undecided: Map<GroupId, Undecided>,
    succeeded: VecDeque<GroupId>,
}

struct Undecided {
    request: RequestId,
    parent: GroupId,
    /// What failed the barrier.
    error: Error,
    /// The rank in the smaller group of the member that decides. Those below it are gone.
    arbiter: u32,
    /// The arbiter, once it has been asked, or the members that have yet to answer our poll.
    awaited: Vec<u32>,
    /// The ranks that wait for our decision.
    askers: RankSet,
}

impl Agreements {
    pub(in crate::group) fn awaited(&self, group: GroupId) -> Vec<u32> {
        self.undecided.get(&group).map_or_else(Vec::new, |it| it.awaited.clone())
    }

    pub(super) fn note_success(&mut self, group: GroupId) {
        if self.succeeded.len() == REMEMBERED {
            self.succeeded.pop_front();
        }
        self.succeeded.push_back(group);
    }
}

impl Node {
    /// Takes over the `request` of a shrink of `parent`, whose barrier has failed after we gave our
    /// share.
    pub(in crate::group) fn seek_agreement(
        &mut self,
        request: RequestId,
        parent: GroupId,
        error: Error,
    ) {
        let group = self.requests[request].group;
        self.requests[request].work = Work::Agreement;
        self.requests[request].patience.restart(self.now, self.timeout);
        self.start_clock(request);
        let (awaited, askers) = Default::default();
        let undecided = Undecided { request, parent, error, arbiter: 0, awaited, askers };
        self.agreements.undecided.insert(group, undecided);
        self.turn_to_arbiter(group, 0);
    }

    /// Asks the lowest member from `first` on that can still answer, or polls if that is us.
    fn turn_to_arbiter(&mut self, group: GroupId, first: u32) {
        let (Ok(members), Some(undecided)) =
            (self.members(group), self.agreements.undecided.get(&group))
        else {
            return;
        };
        let (me, error) = (members.rank(), undecided.error.clone());
        let can_answer = |rank: &u32| self.can_answer(members.world_rank(*rank), &error);
        let arbiter = (first..me).find(can_answer).unwrap_or(me);
        let asked: Vec<u32> = match arbiter == me {
            true => (me + 1..members.size())
                .filter(can_answer)
                .map(|rank| members.world_rank(rank))
                .collect(),
            false => vec![members.world_rank(arbiter)],
        };
        if asked.is_empty() {
            return self.decide(group, false);
        }
        let question = Control::Undecided { group, error, is_poll: arbiter == me };
        for &rank in &asked {
            if let Some(link) = self.data_link_to(rank) {
                link.outbox.push_control(&question);
            }
        }
        if let Some(undecided) = self.agreements.undecided.get_mut(&group) {
            (undecided.arbiter, undecided.awaited) = (arbiter, asked);
        }
    }

    fn can_answer(&self, rank: u32, failure: &Error) -> bool {
        let is_at_fault = failure.ranks.contains(rank) && failure.cause != Cause::Aborted;
        !is_at_fault && !self.is_gone(rank)
    }

    pub(in crate::group) fn handle_undecided(
        &mut self,
        from: u32,
        group: GroupId,
        error: Error,
        is_poll: bool,
    ) {
        // Our own barrier must not succeed after we have said that it has not.
        self.handle_fail(from, group, error, None);
        let sender = self.members(group).ok().and_then(|members| members.rank_of(from));
        let undecided = self.agreements.undecided.get_mut(&group);
        if let (Some(undecided), Some(sender)) = (undecided, sender) {
            if !is_poll {
                return undecided.askers.insert(from);
            }
            // From here on, a late answer of an earlier arbiter must not count.
            if sender > undecided.arbiter {
                self.turn_to_arbiter(group, sender);
            }
        }
        let succeeded = self.agreements.succeeded.contains(&group);
        self.tell(from, &Control::Decided { group, succeeded });
    }

    pub(in crate::group) fn handle_decided(&mut self, from: u32, group: GroupId, succeeded: bool) {
        let Some(undecided) = self.agreements.undecided.get_mut(&group) else { return };
        let Some(at) = undecided.awaited.iter().position(|&rank| rank == from) else { return };
        undecided.awaited.swap_remove(at);
        if succeeded || undecided.awaited.is_empty() {
            self.decide(group, succeeded);
        }
    }

    /// Goes on without a rank that will not answer.
    pub(in crate::group) fn agree_without(&mut self, rank: u32) {
        let waiting = self.agreements.undecided.iter().filter(|(_, it)| it.awaited.contains(&rank));
        for (group, arbiter) in waiting.map(|(&group, it)| (group, it.arbiter)).collect::<Vec<_>>()
        {
            if self.members(group).is_ok_and(|members| members.rank() == arbiter) {
                self.handle_decided(rank, group, false);
            } else {
                self.turn_to_arbiter(group, arbiter + 1);
            }
        }
    }

    /// Ends the shrink. If it has succeeded, the caller gets a group that has already failed.
    pub(in crate::group) fn decide(&mut self, group: GroupId, succeeded: bool) {
        let Some(Undecided { request, parent, error, askers, .. }) =
            self.agreements.undecided.remove(&group)
        else {
            return;
        };
        for asker in askers.iter() {
            self.tell(asker, &Control::Decided { group, succeeded });
        }
        let result = match self.members(group).cloned() {
            Ok(members) if succeeded => {
                self.keep_shrunk_group(parent, group);
                Ok(Outcome { group: Some((group, members)), ..Outcome::default() })
            }
            _ => Err(self.drop_shrunk_group(parent, group, error)),
        };
        self.end_request(request, result);
    }
}
