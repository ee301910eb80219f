//! What a long wait does about its peers: it makes sure to hear if they leave, and has their links
//! checked.

use std::time::{Duration, Instant};

use super::Patience;
use crate::group::buffer::Buffer;
use crate::group::link::{Role, State};
use crate::group::request::Work;
use crate::group::wire::Control;
use crate::group::{Action, GroupId, Node, RequestId};
use crate::{Error, Result};

/// How long a wait lasts before its links are checked.
const FIRST_LINK_CHECK: Duration = Duration::from_secs(1);
/// However many waits depend on a link, it is checked this seldom.
const LEAST_GAP: Duration = Duration::from_millis(900);
/// A run of checks has ended when none has come for this long.
const LONGEST_GAP: Duration = Duration::from_secs(3);
/// How many members one check of a receive from anyone dials, to learn whether they have left.
const MOST_DIALS: usize = 32;

/// A run of checks on behalf of any number of waits.
#[derive(Clone, Copy, Debug)]
pub(in crate::group) struct Checks {
    /// When the longest of those waits began.
    since: Instant,
    last: Instant,
}

impl Checks {
    /// Adds a wait to the run. If a check is due, says how long the longest wait has been.
    fn add(run: &mut Option<Self>, now: Instant, waited: Duration) -> Option<Duration> {
        let since = now - waited;
        let Some(run) = run.as_mut().filter(|run| now - run.last < LONGEST_GAP) else {
            *run = Some(Self { since, last: now });
            return Some(waited);
        };
        run.since = run.since.min(since);
        if now - run.last < LEAST_GAP {
            return None;
        }
        run.last = now;
        Some(now - run.since)
    }
}

impl Node {
    /// Starts a request that ends when `peer` has left the group, and fails when the group does. It
    /// has no deadline, but the link to that peer is checked as for any wait.
    pub fn watch(&mut self, group: GroupId, peer: u32) -> Result<RequestId> {
        let peer = self.world_rank(group, peer)?;
        self.requests.check_room()?;
        let id = self.add_request(group, Work::Watch { peer }, Buffer::default());
        self.requests[id].patience = Patience::endless(self.now);
        self.start_clock(id);
        self.requests.check_by(id, self.now);
        self.check_leavers(id);
        Ok(id)
    }

    /// Checks on the peers of a request, which the caller has attended to for `waited`.
    pub(super) fn watch_peers(&mut self, id: RequestId, waited: Duration) {
        let is_first = self.requests[id].patience.take_first_check();
        let request = &self.requests[id];
        let group = request.group;
        if matches!(&request.work, Work::Receive(receive) if receive.awaited().is_none()) {
            return self.watch_members(id, waited);
        }
        // A member may yet lose the group that this one is made from, so it is asked again.
        let ask = is_first || !self.ancestors(group).is_empty();
        for rank in self.awaited(request) {
            if ask {
                self.ask_if_left(group, rank);
            }
            self.watch_link(rank, waited);
        }
    }

    /// A receive from anyone depends on every member, and has the group's tree watch them.
    fn watch_members(&mut self, id: RequestId, waited: Duration) {
        let group = self.requests[id].group;
        if self.watch_tree(group, None, waited) {
            self.ask_who_is_left(group);
        }
        if self.requests.is_pending(id) {
            self.fail_if_deserted(id);
        }
    }

    /// Checks our links in a group's tree, and has each neighbour but `asker` do the same. Returns
    /// whether that was due.
    fn watch_tree(&mut self, id: GroupId, asker: Option<u32>, waited: Duration) -> bool {
        let Some(group) = self.groups.get_mut(&id).filter(|group| group.failure.is_none()) else {
            return false;
        };
        let Some(waited) = Checks::add(&mut group.checks, self.now, waited) else { return false };
        let (neighbours, ancestors) = (group.calls.neighbours.clone(), group.ancestors.clone());
        let watch = Control::WatchAll { group: id, ancestors };
        if let Some(failure) = neighbours.iter().find_map(|&rank| self.why_never_made(id, rank)) {
            self.fail(id, failure);
            return false;
        }
        for rank in neighbours {
            if self.has_left(id, rank) {
                continue;
            }
            if Some(rank) != asker {
                self.tell(rank, &watch);
            }
            self.watch_link(rank, waited);
        }
        true
    }

    /// The failure that has kept a member from making a group, if it has left the job with no sign
    /// of having made it. It can no longer be asked, as a member that is still there would be.
    fn why_never_made(&self, id: GroupId, rank: u32) -> Option<Error> {
        let group = self.groups.get(&id)?;
        if !self.is_gone(rank) || group.left.contains(rank) || group.calls.has_finished_any() {
            return None;
        }
        group.ancestors.iter().find_map(|&ancestor| self.failure(ancestor)).cloned()
    }

    pub(in crate::group) fn handle_watch_all(
        &mut self,
        from: u32,
        group: GroupId,
        ancestors: &[GroupId],
    ) {
        // Our leaving alone would not end a receive from anyone, though we may be its sender.
        if let Some(failure) = self.out_of_reach(group, ancestors).flatten() {
            self.handle_fail(from, group, failure, None);
        }
        self.handle_watch(from, group, ancestors);
        self.watch_tree(group, Some(from), Duration::ZERO);
    }

    /// The tree does not reach past a member that has left. Once all our neighbours have, we ask
    /// the other members ourselves.
    fn ask_who_is_left(&mut self, group: GroupId) {
        if self.neighbours(group).iter().all(|&rank| self.has_left(group, rank)) {
            for rank in self.other_members(group).take(MOST_DIALS).collect::<Vec<_>>() {
                self.ask_if_left(group, rank);
            }
        }
    }

    fn ask_if_left(&mut self, group: GroupId, rank: u32) {
        // A peer that closes the world tells all its links, and those of the tree are as old as it.
        let in_tree = self.existing_link(rank).is_some_and(|(_, link)| link.role == Role::Tree);
        if group != GroupId::WORLD || !in_tree {
            let ancestors = self.ancestors(group).to_vec();
            self.tell(rank, &Control::Watch { group, ancestors });
        }
    }

    fn watch_link(&mut self, rank: u32, waited: Duration) {
        let Some((id, _)) = self.remote_link(rank).filter(|_| waited >= FIRST_LINK_CHECK) else {
            return;
        };
        let Some(link) = self.links.get_mut(id).filter(|link| link.state == State::Open) else {
            return;
        };
        let Some(waited) = Checks::add(&mut link.checks, self.now, waited) else { return };
        if !link.has_output() {
            self.links.send(id, &Control::Ping);
        }
        self.links.act(Action::CheckLink(id, waited));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_waits_share_one_check_for_the_longest_of_them() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let at = |tenths: u32| start + 100 * second + tenths * second / 10;
        let mut run = None;
        assert_eq!(Checks::add(&mut run, at(0), second), Some(second));
        assert_eq!(Checks::add(&mut run, at(5), 5 * second), None);
        assert_eq!(Checks::add(&mut run, at(15), second), Some(6 * second));
        assert_eq!(Checks::add(&mut run, at(100), second), Some(second));
    }
}
