//! Makes a shrink succeed on every survivor, or on none.
//!
//! A death can stop the barrier's result half way, so that some ranks hold the smaller group and
//! others have only its failure. A rank that had given its share therefore asks the lowest member that
//! is left. That one polls all the others, and the shrink has succeeded if it has on any of them. If
//! that member dies too, the next one polls again, and so finds any answer that the first had given.

use std::sync::Arc;

use crate::group::context::Context;
use crate::group::directory::Members;
use crate::group::ids::{GroupId, RequestId};
use crate::group::wire::ShrinkMessage;
use crate::{Cause, Error, RankSet};

/// One undecided shrink. Its methods return whether it has succeeded, once that is decided.
pub(super) struct Agreement {
    pub request: RequestId,
    pub parent: GroupId,
    pub members: Arc<Members>,
    /// What failed the barrier.
    pub error: Error,
    /// The ranks that wait for our decision.
    pub askers: RankSet,
    /// The arbiter, once it has been asked, or the members that have yet to answer our poll.
    pub awaited: Vec<u32>,
    /// The rank in the smaller group of the member that decides. Those below it are gone.
    pub arbiter: u32,
}

impl Agreement {
    /// Asks the lowest member from `first` on that can still answer, or polls if that is us.
    pub(super) fn turn_to_arbiter(&mut self, cx: &mut Context, first: u32) -> Option<bool> {
        let (me, members, error) = (self.members.rank(), &self.members, &self.error);
        let can_answer = |&rank: &u32| {
            let rank = members.world_rank(rank);
            let is_at_fault = error.ranks.contains(rank) && error.cause != Cause::Aborted;
            !is_at_fault && !cx.departures().is_gone(rank)
        };
        self.arbiter = (first..me).find(can_answer).unwrap_or(me);
        let is_poll = self.arbiter == me;
        let asked = if is_poll { me + 1..members.size() } else { self.arbiter..self.arbiter + 1 };
        self.awaited = asked.filter(can_answer).map(|rank| members.world_rank(rank)).collect();
        let group = cx.requests().group(self.request);
        for &rank in &self.awaited {
            cx.deliver(rank, ShrinkMessage::Undecided { group, error: error.clone(), is_poll });
        }
        self.awaited.is_empty().then_some(false)
    }

    pub(super) fn handle_answer(&mut self, from: u32, succeeded: bool) -> Option<bool> {
        self.awaited.swap_remove(self.awaited.iter().position(|&rank| rank == from)?);
        (succeeded || self.awaited.is_empty()).then_some(succeeded)
    }

    /// Goes on without a rank that will not answer.
    pub(super) fn handle_departure(&mut self, cx: &mut Context, rank: u32) -> Option<bool> {
        if self.arbiter == self.members.rank() || !self.awaited.contains(&rank) {
            return self.handle_answer(rank, false);
        }
        self.turn_to_arbiter(cx, self.arbiter + 1)
    }
}
