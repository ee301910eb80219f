//! Shrinking a group, which must work while its ranks are dying.
//!
//! The ranks that stay make the smaller group and pass its first barrier. `losses` has them arrive at
//! the same list, and `agreement` at the same result.

mod agreement;
mod losses;

use std::collections::VecDeque;

use self::agreement::Agreement;
use self::losses::Losses;
use super::buffer::Buffer;
use super::collective::{Collective, Collectives, Purpose};
use super::context::{Context, Event};
use super::fault::Misuse;
use super::ids::{GroupId, Map, Origin, RequestId};
use super::request::{Outcome, Work};
use super::subgroup;
use super::wire::ShrinkMessage;
use crate::{Error, RankSet, Result, memory};

/// How many of its successes a rank remembers, to answer for them.
const REMEMBERED: usize = 1024;

#[derive(Default)]
pub(super) struct Shrinks {
    /// By the group that is shrunk.
    losses: Map<GroupId, Losses>,
    /// By the smaller group.
    undecided: Map<GroupId, Agreement>,
    succeeded: VecDeque<GroupId>,
}

impl Shrinks {
    pub(super) fn awaited(&self, smaller: GroupId) -> Vec<u32> {
        self.undecided.get(&smaller).map_or_else(Vec::new, |agreement| agreement.awaited.clone())
    }

    /// Forgets a group that has been closed.
    pub(super) fn remove(&mut self, group: GroupId) {
        self.losses.remove(&group);
    }

    pub(super) fn start(
        &mut self,
        cx: &mut Context,
        collectives: &mut Collectives,
        group: GroupId,
        excluded: &[u32],
    ) -> Result<RequestId> {
        let parent = cx.groups().members(group)?.clone();
        let mut excluded = memory::copy_of(excluded)?;
        excluded.sort_unstable();
        excluded.dedup();
        subgroup::check_list(&excluded, &parent)?;
        if excluded.contains(&parent.rank()) {
            return Err(Misuse::ExcludedFromShrink(parent.rank()).into());
        }
        subgroup::check_room(cx, parent.size())?;
        cx.requests().check_room()?;

        let list = group.derive(Origin::Shrink, excluded.iter().map(|&rank| rank.into()));
        let losses = self.losses.entry(group).or_default();
        let times = losses.counts.entry(list).or_default();
        let mut smaller = list.derive(Origin::Shrink, [*times]);
        // A shrink that was cancelled is taken up again.
        if !collectives.queue(smaller).is_some_and(|it| it.suspended().is_some() && !it.has_made(1))
        {
            *times += 1;
            smaller = list.derive(Origin::Shrink, [*times]);
            let stay: Vec<u32> =
                (0..parent.size()).filter(|rank| excluded.binary_search(rank).is_err()).collect();
            subgroup::open(cx, smaller, parent.subset(&stay), Vec::new());
            losses.announce(cx, group, &parent, smaller);
        }
        let purpose = Purpose::Shrink { parent: group };
        let barrier =
            collectives.start(cx, smaller, Collective::Barrier, Buffer::default(), purpose);
        barrier.map_err(|error| self.drop_group(cx, group, smaller, error))
    }

    /// Ends a shrink with its group, which may have failed since.
    pub(super) fn succeed(&mut self, cx: &mut Context, request: RequestId, parent: GroupId) {
        let smaller = cx.requests().group(request);
        if self.succeeded.len() == REMEMBERED {
            self.succeeded.pop_front();
        }
        self.succeeded.push_back(smaller);
        if let Some(losses) = self.losses.get_mut(&parent) {
            losses.note_ended(smaller);
        }
        let members = cx.groups().members(smaller).cloned();
        cx.complete(request, members.map(|members| Outcome::of_group(smaller, members)));
    }

    /// The barrier has failed here. If we had given our share, it may have ended on other ranks.
    pub(super) fn handle_failure(
        &mut self,
        cx: &mut Context,
        request: RequestId,
        parent: GroupId,
        has_shared: bool,
        error: Error,
    ) {
        let smaller = cx.requests().group(request);
        let Some(members) = cx.groups().members(smaller).ok().filter(|_| has_shared).cloned()
        else {
            let error = self.drop_group(cx, parent, smaller, error);
            return cx.complete(request, Err(error));
        };
        let (now, timeout) = (cx.now(), cx.timeout());
        cx.requests_mut().set_work(request, Work::Agreement);
        cx.requests_mut().clock_mut(request).restart(now, timeout);
        cx.start_clock(request);
        let askers = RankSet::default();
        self.undecided.insert(
            smaller,
            Agreement { request, parent, members, error, askers, awaited: Vec::new(), arbiter: 0 },
        );
        self.step(cx, smaller, |agreement, cx| agreement.turn_to_arbiter(cx, 0));
    }

    pub(super) fn handle_losses(
        &mut self,
        cx: &mut Context,
        from: u32,
        group: GroupId,
        errors: &[Error],
    ) {
        if cx.groups().get(group).is_some_and(|group| group.has_member(from)) {
            self.losses.entry(group).or_default().handle_news(cx, group, from, errors);
        }
    }

    /// Our own barrier must have failed by now: it may not succeed after we have said that it has not.
    pub(super) fn handle_undecided(
        &mut self,
        cx: &mut Context,
        from: u32,
        smaller: GroupId,
        is_poll: bool,
    ) {
        if let Some(agreement) = self.undecided.get_mut(&smaller)
            && let Some(sender) = agreement.members.rank_of(from)
        {
            if !is_poll {
                return agreement.askers.insert(from);
            }
            // From here on, a late answer of an earlier arbiter must not count.
            if sender > agreement.arbiter {
                self.step(cx, smaller, |agreement, cx| agreement.turn_to_arbiter(cx, sender));
            }
        }
        cx.tell(
            from,
            ShrinkMessage::Decided { group: smaller, succeeded: self.succeeded.contains(&smaller) },
        );
    }

    pub(super) fn handle_decided(
        &mut self,
        cx: &mut Context,
        from: u32,
        smaller: GroupId,
        succeeded: bool,
    ) {
        self.step(cx, smaller, |agreement, _| agreement.handle_answer(from, succeeded));
    }

    pub(super) fn handle_departure(&mut self, cx: &mut Context, rank: u32) {
        for smaller in self.undecided.keys().copied().collect::<Vec<_>>() {
            self.step(cx, smaller, |agreement, cx| agreement.handle_departure(cx, rank));
        }
    }

    pub(super) fn give_up(&mut self, cx: &mut Context, smaller: GroupId) {
        self.step(cx, smaller, |_, _| Some(false));
    }

    /// Gives an agreement some input, and ends its shrink if that decides it.
    fn step(
        &mut self,
        cx: &mut Context,
        smaller: GroupId,
        input: impl FnOnce(&mut Agreement, &mut Context) -> Option<bool>,
    ) {
        let Some(succeeded) = self.undecided.get_mut(&smaller).and_then(|it| input(it, cx)) else {
            return;
        };
        let Some(Agreement { request, parent, error, askers, .. }) =
            self.undecided.remove(&smaller)
        else {
            return;
        };
        for asker in askers.iter() {
            cx.tell(asker, ShrinkMessage::Decided { group: smaller, succeeded });
        }
        if succeeded {
            self.succeed(cx, request, parent);
        } else {
            let error = self.drop_group(cx, parent, smaller, error);
            cx.complete(request, Err(error));
        }
    }

    /// Drops the `smaller` group of a shrink that has failed. Returns the error for the caller.
    fn drop_group(
        &mut self,
        cx: &mut Context,
        parent: GroupId,
        smaller: GroupId,
        error: Error,
    ) -> Error {
        cx.raise(Event::Release(smaller));
        let (Ok(kept), Some(losses)) = (cx.groups().members(smaller), self.losses.get_mut(&parent))
        else {
            return error;
        };
        losses.note_ended(smaller);
        losses.name_all(error, kept)
    }
}
