//! Shrinking a group, which must work while its ranks are dying.
//!
//! The ranks that stay make the smaller group and pass its first barrier. Survivors may each have
//! heard of different deaths, and so wait in the barriers of different groups. So they tell each
//! other of the members that they know to be lost. A shrink that keeps such a member fails and names
//! them all, until every survivor passes the same list.

mod agreement;

pub(super) use self::agreement::Agreements;
use super::buffer::Buffer;
use super::subgroup::{Origin, Sequel, check_list, derive};
use super::wire::{CallKind, Control};
use super::{GroupId, Map, Node, RequestId};
use crate::{Cause, Error, RankSet, Result, memory};

/// What a group keeps about its shrinks.
#[derive(Default)]
pub(super) struct Shrinks {
    /// How many times each list of ranks has been shrunk away.
    counts: Map<GroupId, u64>,
    /// The smaller groups whose barriers may still be running.
    open: Vec<GroupId>,
    /// The members that have died, left or are out of reach, and the errors that say so.
    lost: RankSet,
    losses: Vec<Error>,
    /// The ranks that may be waiting for us in a shrink, and must hear of each new loss.
    listeners: RankSet,
}

impl Shrinks {
    /// Returns whether `error` names a member that was not known to be lost.
    fn note_loss(&mut self, error: &Error) -> bool {
        let known = self.lost.len();
        self.lost.merge(&error.ranks);
        let is_news = self.lost.len() > known;
        if is_news {
            self.losses.push(error.clone());
        }
        is_news
    }
}

impl Node {
    /// Makes a group without these ranks, which do not call. `group` may have failed.
    pub fn shrink(&mut self, group: GroupId, excluded: &[u32]) -> Result<RequestId> {
        let parent = self.members(group)?.clone();
        let mut excluded = memory::copy_of(excluded)?;
        excluded.sort_unstable();
        excluded.dedup();
        check_list(&excluded, &parent)?;
        if excluded.contains(&parent.rank()) {
            let summary = format!("rank {} is left out, so it must not call shrink", parent.rank());
            return Err(Error::invalid(summary));
        }
        self.check_room_for_group(parent.size())?;
        self.requests.check_room()?;

        let list = derive(group, Origin::Shrink, excluded.iter().map(|&rank| rank.into()));
        let times = *self.shrinks(group).counts.entry(list).or_default();
        let mut id = derive(list, Origin::Shrink, [times]);
        // A shrink that was cancelled is taken up again.
        if !self.groups.get(&id).is_some_and(|last| last.calls.first_is_suspended()) {
            self.shrinks(group).counts.insert(list, times + 1);
            id = derive(list, Origin::Shrink, [times + 1]);
            let stay = (0..parent.size()).filter(|rank| excluded.binary_search(rank).is_err());
            self.open_group(id, parent.subset(&stay.collect::<Vec<_>>()), Vec::new());
            self.announce_shrink(group, id);
        }
        let sequel = Sequel::Confirm { parent: group };
        let barrier = self.collective_then(id, CallKind::Barrier, Buffer::default(), sequel);
        barrier.map_err(|error| self.drop_shrunk_group(group, id, error))
    }

    /// Tells our neighbours in the smaller group what we know, and so asks what they do.
    fn announce_shrink(&mut self, group: GroupId, smaller: GroupId) {
        let Ok(members) = self.members(group) else { return };
        let mut gone = Vec::new();
        for (&rank, peer) in self.peers.iter().filter(|(rank, _)| members.rank_of(**rank).is_some())
        {
            gone.extend(peer.gone.clone().map(|mut why| {
                why.ranks = [rank].into_iter().collect();
                why
            }));
        }
        let neighbours: RankSet = self.neighbours(smaller).iter().copied().collect();
        let shrinks = self.shrinks(group);
        gone.iter().for_each(|error| _ = shrinks.note_loss(error));
        shrinks.listeners.merge(&neighbours);
        shrinks.open.push(smaller);
        self.share_losses(group);
    }

    pub(super) fn handle_losses(&mut self, from: u32, id: GroupId, errors: Vec<Error>) {
        let is_open = self.members(id).is_ok_and(|members| members.rank_of(from).is_some());
        // A rank that was cut off and has come back takes all the others for lost.
        if !is_open || self.is_gone(from) || self.shrinks(id).lost.contains(from) {
            return;
        }
        let shrinks = self.shrinks(id);
        shrinks.listeners.insert(from);
        let mut theirs = Shrinks::default();
        let mut is_news = false;
        for error in &errors {
            theirs.note_loss(error);
            is_news |= shrinks.note_loss(error);
        }
        if is_news {
            self.share_losses(id);
        } else if theirs.lost != shrinks.lost {
            let errors = shrinks.losses.clone();
            self.tell(from, &Control::Losses { group: id, errors });
        }
    }

    /// Tells the listeners of the losses, and fails our own shrinks that keep a lost member.
    fn share_losses(&mut self, group: GroupId) {
        let shrinks = self.shrinks(group);
        let listeners: Vec<u32> =
            shrinks.listeners.iter().filter(|&rank| !shrinks.lost.contains(rank)).collect();
        let (errors, open) = (shrinks.losses.clone(), shrinks.open.clone());
        let news = Control::Losses { group, errors: errors.clone() };
        for rank in listeners {
            self.tell(rank, &news);
        }
        for smaller in open {
            let Ok(members) = self.members(smaller) else { continue };
            let keeps =
                |error: &&Error| error.ranks.iter().any(|rank| members.rank_of(rank).is_some());
            if let Some(loss) = errors.iter().find(keeps) {
                self.fail(smaller, loss.clone());
            }
        }
    }

    /// The shrink of `parent` has succeeded, and the caller is about to get the `smaller` group.
    pub(super) fn keep_shrunk_group(&mut self, parent: GroupId, smaller: GroupId) {
        self.agreements.note_success(smaller);
        if let Some(shrinks) = self.groups.get_mut(&parent).and_then(|it| it.shrinks.as_mut()) {
            shrinks.open.retain(|&open| open != smaller);
        }
    }

    /// The shrink of `parent` has failed with `error`. Returns the error for the caller, which
    /// names every lost member that the `smaller` group would have kept.
    pub(super) fn drop_shrunk_group(
        &mut self,
        parent: GroupId,
        smaller: GroupId,
        mut error: Error,
    ) -> Error {
        let members = self.members(smaller).cloned();
        self.release(smaller);
        let (Ok(members), Ok(_)) = (members, self.members(parent)) else { return error };
        let shrinks = self.shrinks(parent);
        shrinks.open.retain(|&open| open != smaller);
        if error.cause == Cause::PeerExited {
            let kept: RankSet =
                shrinks.lost.iter().filter(|&rank| members.rank_of(rank).is_some()).collect();
            // The listeners hear of it at our next shrink.
            shrinks.note_loss(&error);
            let named = error.ranks.len();
            error.ranks.merge(&kept);
            if error.ranks.len() > named {
                error = error.with_note(format!("{}: known to be gone", kept.named()));
            }
        }
        error
    }

    fn shrinks(&mut self, group: GroupId) -> &mut Shrinks {
        self.groups.entry(group).or_default().shrinks.get_or_insert_default()
    }
}
