//! Which groups this rank is in, which of them have failed, and which ranks have gone.
//!
//! This is the record alone. The components that act on it are above.

mod departures;

use std::collections::VecDeque;
use std::sync::Arc;

pub(super) use self::departures::Departures;
use super::directory::Members;
use super::fault::Misuse;
use super::ids::{GroupId, Map};
use super::limits::{Limit, MAX_GROUPS};
use super::wire::Violation;
use crate::{Error, RankSet, Result};

/// How many closed groups are remembered, to answer peers that are still in them.
const REMEMBERED: usize = 4096;

#[derive(Default)]
pub(super) struct Groups {
    open: Map<GroupId, Box<Group>>,
    /// The groups that we closed last, each with the failure that it had.
    closed: Map<GroupId, Option<Error>>,
    closing_order: VecDeque<GroupId>,
    /// The last groups that a peer left or failed, and that we had not made. We may be about to make
    /// such a group, or have closed it too long ago to remember.
    heard_of: VecDeque<GroupId>,
    /// There once we have closed the world in good health.
    closed_world: Option<ClosedWorld>,
    /// This rank is leaving, and makes no more groups.
    is_final: bool,
}

#[derive(Default)]
pub(super) struct Group {
    /// `None` while only faster peers have made the group.
    members: Option<Arc<Members>>,
    /// The world ranks next to us in its tree, those on other hosts first.
    neighbours: Arc<[u32]>,
    /// How many handles the caller has yet to close.
    handles: usize,
    /// The group whose `subsets` has this one keeps it open, so that its calls stay numbered.
    is_kept: bool,
    subsets: Vec<GroupId>,
    /// The groups that a member must hold in good health to make this one, nearest first.
    ancestors: Vec<GroupId>,
    /// Members that have closed it.
    left: RankSet,
    failure: Option<Error>,
    /// Where what its calls have sent ends, on each channel.
    sent: Map<u32, Mark>,
    /// Peers' data waits for it.
    holds_data: bool,
    is_in_heard_of: bool,
}

/// The offsets at which a group's last frame ends on a channel, and its last message.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    frames: u64,
    messages: u64,
}

/// The world goes on without us, and our links may be the only way between its other ranks.
struct ClosedWorld {
    /// The others that have closed it, whose death would not fail it.
    left: RankSet,
    /// What has failed it since. We still deliver what we sent, as our caller was told nothing.
    failure: Option<Error>,
}

/// What remains of a group once the caller has closed one handle.
#[derive(PartialEq)]
pub(super) enum Remains {
    Handles,
    /// Only its parent keeps it, and the caller may open it again.
    Kept,
    Nothing,
}

impl Groups {
    /// With the world, which has no members until the join has succeeded.
    pub(super) fn new() -> Self {
        let mut groups = Self::default();
        groups.open.insert(GroupId::WORLD, Box::new(Group { handles: 1, ..Group::default() }));
        groups
    }

    pub(super) fn get(&self, id: GroupId) -> Option<&Group> {
        self.open.get(&id).map(Box::as_ref)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (GroupId, &Group)> {
        self.open.iter().map(|(&id, group)| (id, &**group))
    }

    pub(super) fn failure(&self, id: GroupId) -> Option<&Error> {
        self.get(id)?.failure.as_ref()
    }

    pub(super) fn members(&self, id: GroupId) -> Result<&Arc<Members>> {
        self.get(id).and_then(Group::members).ok_or_else(|| Misuse::Closed.into())
    }

    /// The members of a group that the caller may use, or why it may not.
    pub(super) fn usable(&self, id: GroupId) -> Result<&Arc<Members>> {
        self.failure(id).map_or_else(|| self.members(id), |failure| Err(failure.clone()))
    }

    pub(super) fn neighbours(&self, id: GroupId) -> Arc<[u32]> {
        self.get(id).map(|group| group.neighbours.clone()).unwrap_or_default()
    }

    pub(super) fn ancestors(&self, id: GroupId) -> &[GroupId] {
        self.get(id).map_or(&[], |group| &group.ancestors)
    }

    /// The failure of the nearest group that this one was made from and that has failed.
    pub(super) fn inherited_failure(&self, id: GroupId) -> Option<&Error> {
        self.ancestors(id).iter().find_map(|&ancestor| self.failure(ancestor))
    }

    /// `Some` if we have closed the group lately. It holds the failure that it had.
    pub(super) fn closed(&self, id: GroupId) -> Option<&Option<Error>> {
        self.closed.get(&id)
    }

    pub(super) fn has_any_failed(&self) -> bool {
        let last_closed = self.closing_order.back().and_then(|&id| self.closed(id));
        self.open.values().any(|group| group.failure.is_some())
            || last_closed.is_some_and(Option::is_some)
    }

    /// What has failed the world, though we may have closed it.
    pub(super) fn world_failure(&self) -> Option<&Error> {
        let at_close = || self.closed(GroupId::WORLD)?.as_ref();
        self.failure(GroupId::WORLD).or_else(at_close).or(self.late_failure())
    }

    /// What has failed the world since we closed it.
    pub(super) fn late_failure(&self) -> Option<&Error> {
        self.closed_world.as_ref()?.failure.as_ref()
    }

    /// Whether we have closed the world in good health, and `rank` has not.
    pub(super) fn is_in_closed_world(&self, rank: u32) -> bool {
        self.closed_world.as_ref().is_some_and(|world| !world.left.contains(rank))
    }

    pub(super) fn is_final(&self) -> bool {
        self.is_final
    }

    pub(super) fn make_final(&mut self) {
        self.is_final = true;
    }

    pub(super) fn check_room(&self) -> Result<()> {
        if self.open.len() < MAX_GROUPS { Ok(()) } else { Err(Limit::Groups.into()) }
    }

    /// Opens a group with one handle.
    pub(super) fn make(
        &mut self,
        id: GroupId,
        members: Arc<Members>,
        neighbours: Vec<u32>,
        ancestors: Vec<GroupId>,
    ) {
        let group = self.open.entry(id).or_default();
        group.members = Some(members);
        group.neighbours = neighbours.into();
        group.ancestors = ancestors;
        group.handles = 1;
    }

    /// Has `parent` keep a group that has just been made.
    pub(super) fn keep(&mut self, parent: GroupId, id: GroupId) {
        self.open.entry(id).or_default().is_kept = true;
        self.open.entry(parent).or_default().subsets.push(id);
    }

    pub(super) fn add_handle(&mut self, id: GroupId) {
        self.open.entry(id).or_default().handles += 1;
    }

    pub(super) fn drop_handle(&mut self, id: GroupId) -> Option<Remains> {
        let group = self.open.get_mut(&id)?;
        group.handles = group.handles.checked_sub(1)?;
        Some(match (group.handles, group.is_kept) {
            (0, true) => Remains::Kept,
            (0, false) => Remains::Nothing,
            _ => Remains::Handles,
        })
    }

    /// Moves a group to those that are closed. Returns the subsets that nobody holds any more.
    pub(super) fn remove(&mut self, id: GroupId) -> Vec<GroupId> {
        let Group { left, failure, mut subsets, .. } = *self.open.remove(&id).unwrap_or_default();
        if id == GroupId::WORLD && failure.is_none() {
            self.closed_world = Some(ClosedWorld { left, failure: None });
        }
        if self.closing_order.len() == REMEMBERED
            && let Some(oldest) = self.closing_order.pop_front()
        {
            self.closed.remove(&oldest);
        }
        self.closing_order.push_back(id);
        self.closed.insert(id, failure);
        subsets.retain(|subset| {
            self.open
                .get_mut(subset)
                .is_some_and(|it| std::mem::take(&mut it.is_kept) && it.handles == 0)
        });
        subsets
    }

    /// Records a group's first failure. Returns whether this is it.
    pub(super) fn set_failure(&mut self, id: GroupId, error: &Error) -> bool {
        let Some(group) = self.open.get_mut(&id).filter(|group| group.failure.is_none()) else {
            return false;
        };
        group.failure = Some(error.clone());
        group.holds_data = false;
        true
    }

    /// Like `set_failure`, for a world that we have closed in good health.
    pub(super) fn set_late_failure(&mut self, error: &Error) -> bool {
        let Some(world) = self.closed_world.as_mut().filter(|world| world.failure.is_none()) else {
            return false;
        };
        world.failure = Some(error.clone());
        true
    }

    /// Whether a peer's data for the group is wanted: it has not failed, and we have not closed it.
    pub(super) fn admit_data(&mut self, id: GroupId) -> Result<bool, Violation> {
        Ok(self.healthy(id)?.map(|group| group.holds_data = true).is_some())
    }

    /// Like `admit_data`, for a peer's last word in a group. Nothing else would drop what that leaves
    /// behind of a group that we have forgotten.
    pub(super) fn admit_ending(&mut self, id: GroupId) -> bool {
        let Ok(Some(group)) = self.healthy(id) else { return false };
        let is_made = id == GroupId::WORLD || group.members.is_some();
        if !is_made && !std::mem::replace(&mut group.is_in_heard_of, true) {
            self.heard_of.push_back(id);
        }
        if self.heard_of.len() > REMEMBERED
            && let Some(oldest) = self.heard_of.pop_front()
            && let Some(group) = self.open.get_mut(&oldest)
        {
            group.is_in_heard_of = false;
            if group.members.is_none() && !group.holds_data {
                self.open.remove(&oldest);
            }
        }
        true
    }

    /// Notes that `rank` has closed a group.
    pub(super) fn note_left(&mut self, id: GroupId, rank: u32) {
        if let (GroupId::WORLD, Some(world)) = (id, &mut self.closed_world) {
            world.left.insert(rank);
        }
        if self.admit_ending(id) {
            self.open.entry(id).or_default().left.insert(rank);
        }
    }

    /// Notes that a frame of the group ends at offset `end` on the channel to `rank`.
    pub(super) fn note_sent(&mut self, id: GroupId, rank: u32, end: u64, is_message: bool) {
        if let Some(group) = self.open.get_mut(&id) {
            let mark = group.sent.entry(rank).or_default();
            *mark = Mark { frames: end, messages: if is_message { end } else { mark.messages } };
        }
    }

    /// `Some` if the caller has no handle to a group and can never get one, because the nearest of its
    /// `ancestors` that the caller has had is closed or has failed. It holds that failure.
    pub(super) fn out_of_reach(&self, id: GroupId, ancestors: &[GroupId]) -> Option<Option<Error>> {
        let is_held = |id| self.get(id).is_some_and(Group::is_held);
        if is_held(id) || self.closed(id).is_some() {
            return None;
        }
        for &ancestor in ancestors {
            match (self.closed(ancestor), self.failure(ancestor)) {
                (Some(failure), _) => return Some(failure.clone()),
                (None, Some(failure)) => return Some(Some(failure.clone())),
                (None, None) if is_held(ancestor) => return None,
                (None, None) => {}
            }
        }
        None
    }

    fn healthy(&mut self, id: GroupId) -> Result<Option<&mut Group>, Violation> {
        if !self.open.contains_key(&id) {
            if self.closed.contains_key(&id) || self.is_final {
                return Ok(None);
            }
            if self.open.len() >= 2 * MAX_GROUPS {
                return Err(Violation("frames for too many groups"));
            }
        }
        Ok(Some(&mut **self.open.entry(id).or_default()).filter(|group| group.failure.is_none()))
    }
}

impl Group {
    pub(super) fn members(&self) -> Option<&Arc<Members>> {
        self.members.as_ref()
    }

    pub(super) fn has_member(&self, rank: u32) -> bool {
        self.members.as_ref().is_some_and(|members| members.rank_of(rank).is_some())
    }

    /// Whether the caller has a handle to it.
    pub(super) fn is_held(&self) -> bool {
        self.handles > 0
    }

    pub(super) fn left(&self) -> &RankSet {
        &self.left
    }

    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub(super) fn sent(&self) -> impl Iterator<Item = (u32, Mark)> {
        self.sent.iter().map(|(&rank, &mark)| (rank, mark))
    }
}

impl Mark {
    pub(super) fn is_within(self, delivered: u64) -> bool {
        self.frames <= delivered
    }

    pub(super) fn are_messages_within(self, delivered: u64) -> bool {
        self.messages <= delivered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(number: u64) -> GroupId {
        GroupId::from_number(number)
    }

    #[test]
    fn last_words_in_forgotten_groups_do_not_use_up_the_room_for_groups() {
        let mut groups = Groups::new();
        assert!(groups.admit_data(id(1)).unwrap());
        for number in 1..=2 * MAX_GROUPS as u64 {
            if number % 4 == 0 {
                groups.admit_data(id(number)).unwrap();
            }
            match number % 2 {
                0 => assert!(
                    groups.admit_ending(id(number))
                        && groups.set_failure(id(number), &Error::invalid(""))
                ),
                _ => groups.note_left(id(number), 1),
            }
        }
        assert!(groups.iter().count() < 5000 && groups.check_room().is_ok());
        assert!(groups.get(id(1)).unwrap().left().contains(1), "data had come for this one");
    }

    #[test]
    fn a_subset_is_out_of_reach_once_its_parent_is_closed() {
        let mut groups = Groups::new();
        assert_eq!(groups.out_of_reach(id(1), &[GroupId::WORLD]), None);
        assert!(groups.drop_handle(GroupId::WORLD) == Some(Remains::Nothing));
        groups.remove(GroupId::WORLD);
        assert_eq!(groups.out_of_reach(id(1), &[GroupId::WORLD]), Some(None));
        assert!(!groups.admit_data(GroupId::WORLD).unwrap());
    }
}
