//! What the survivors of one group know of its lost members.
//!
//! Survivors may each have heard of different deaths, and so wait in the barriers of different
//! groups. So they tell each other of the members that they know to be lost. A shrink that keeps such
//! a member fails and names them all, until every survivor passes the same list.

use crate::group::context::Context;
use crate::group::directory::Members;
use crate::group::ids::{GroupId, Map};
use crate::group::wire::ShrinkMessage;
use crate::{Cause, Error, RankSet};

#[derive(Default)]
pub(super) struct Losses {
    /// How many times each list of ranks has been shrunk away.
    pub counts: Map<GroupId, u64>,
    /// The smaller groups whose barriers may still be running.
    open: Vec<GroupId>,
    /// The members that have died, left or are out of reach, and the errors that say so.
    lost: RankSet,
    errors: Vec<Error>,
    /// The ranks that may be waiting for us in a shrink, and must hear of each new loss.
    listeners: RankSet,
}

impl Losses {
    /// Tells our neighbours in the `smaller` group what we know, and so asks what they do.
    pub(super) fn announce(
        &mut self,
        cx: &mut Context,
        group: GroupId,
        members: &Members,
        smaller: GroupId,
    ) {
        for (rank, why) in
            cx.departures().gone().filter(|(rank, _)| members.rank_of(*rank).is_some())
        {
            self.note(&why.clone().with_ranks([rank].into_iter().collect()));
        }
        self.listeners.merge(&cx.groups().neighbours(smaller).iter().copied().collect());
        self.open.push(smaller);
        self.share(cx, group);
    }

    pub(super) fn handle_news(
        &mut self,
        cx: &mut Context,
        group: GroupId,
        from: u32,
        errors: &[Error],
    ) {
        // A rank that was cut off and has come back takes all the others for lost.
        if cx.departures().is_gone(from) || self.lost.contains(from) {
            return;
        }
        self.listeners.insert(from);
        let (mut theirs, mut is_news) = (RankSet::default(), false);
        for error in errors {
            theirs.merge(&error.ranks);
            is_news |= self.note(error);
        }
        if is_news {
            self.share(cx, group);
        } else if theirs != self.lost {
            cx.tell(from, ShrinkMessage::Losses { group, errors: self.errors.clone() });
        }
    }

    pub(super) fn note_ended(&mut self, smaller: GroupId) {
        self.open.retain(|&open| open != smaller);
    }

    /// Has a shrink's `error` name every lost member that it would have kept.
    pub(super) fn name_all(&mut self, mut error: Error, kept: &Members) -> Error {
        if error.cause != Cause::PeerExited {
            return error;
        }
        let lost: RankSet = self.lost.iter().filter(|&rank| kept.rank_of(rank).is_some()).collect();
        // The listeners hear of it at our next shrink.
        self.note(&error);
        let named = error.ranks.len();
        error.ranks.merge(&lost);
        if error.ranks.len() > named {
            error.with_note(format!("{}: known to be gone", lost.named()))
        } else {
            error
        }
    }

    /// Returns whether `error` names a member that was not known to be lost.
    fn note(&mut self, error: &Error) -> bool {
        let known = self.lost.len();
        self.lost.merge(&error.ranks);
        let is_news = self.lost.len() > known;
        if is_news {
            self.errors.push(error.clone());
        }
        is_news
    }

    /// Tells the listeners of the losses, and fails our own shrinks that keep a lost member.
    fn share(&self, cx: &mut Context, group: GroupId) {
        for rank in self.listeners.iter().filter(|&rank| !self.lost.contains(rank)) {
            cx.tell(rank, ShrinkMessage::Losses { group, errors: self.errors.clone() });
        }
        for &smaller in &self.open {
            let Some(kept) = cx.groups().get(smaller) else { continue };
            if let Some(loss) =
                self.errors.iter().find(|it| it.ranks.iter().any(|rank| kept.has_member(rank)))
            {
                cx.fail(smaller, loss.clone());
            }
        }
    }
}
