//! What a long wait does about its peers: it makes sure to hear if they leave, and has their links
//! checked.

use std::time::Duration;

use crate::Error;
use crate::group::calls::Calls;
use crate::group::context::Context;
use crate::group::failure;
use crate::group::fault::CallFault;
use crate::group::ids::{GroupId, Map, RequestId};
use crate::group::net::Checks;
use crate::group::request::Work;
use crate::group::timer::timeouts::LINK_CHECK;
use crate::group::wire::{GroupMessage, StallMessage};

/// How many members one check of a receive from anyone dials, to learn whether they have left.
const MOST_DIALS: usize = 32;

/// The checks of each group's tree, for receives from anyone.
#[derive(Default)]
pub(super) struct TreeWatches(Map<GroupId, Checks>);

impl TreeWatches {
    /// Checks on the peers of a request, which the caller has attended to for `waited`.
    pub(super) fn watch_peers(
        &mut self,
        cx: &mut Context,
        calls: &mut Calls,
        id: RequestId,
        waited: Duration,
    ) {
        let (group, is_first) =
            (cx.requests().group(id), cx.requests_mut().clock_mut(id).take_first_check());
        // A receive from anyone depends on every member, and has the group's tree watch them.
        if let Work::Receive { from: None, .. } = cx.requests().work(id) {
            if self.watch_tree(cx, calls, group, None, waited) {
                ask_who_is_left(cx, group);
            }
            return fail_if_deserted(cx, calls, id);
        }
        // A member may yet lose the group that this one is made from, so it is asked again.
        let asks = is_first || !cx.groups().ancestors(group).is_empty();
        for rank in calls.awaited(cx, id) {
            if asks {
                ask_if_left(cx, group, rank);
            }
            watch_link(cx, rank, waited);
        }
    }

    pub(super) fn handle_watch_all(
        &mut self,
        cx: &mut Context,
        calls: &mut Calls,
        from: u32,
        group: GroupId,
        ancestors: &[GroupId],
    ) {
        // Our leaving alone would not end a receive from anyone, though we may be its sender.
        if let Some(failure) = cx.groups().out_of_reach(group, ancestors).flatten() {
            failure::handle_fail(cx, calls, group, failure, None);
        }
        handle_watch(cx, calls, from, group, ancestors);
        self.watch_tree(cx, calls, group, Some(from), Duration::ZERO);
    }

    /// Checks our links in a group's tree, and has each neighbour but `asker` do the same. Returns
    /// whether that was due.
    fn watch_tree(
        &mut self,
        cx: &mut Context,
        calls: &Calls,
        group: GroupId,
        asker: Option<u32>,
        waited: Duration,
    ) -> bool {
        if cx.groups().usable(group).is_err() {
            return false;
        }
        if !self.0.contains_key(&group) && self.0.len() == self.0.capacity() {
            self.0.retain(|&id, _| cx.groups().usable(id).is_ok());
        }
        let Some(waited) = self.0.entry(group).or_default().add(cx.now(), waited) else {
            return false;
        };
        let neighbours = cx.groups().neighbours(group);
        if let Some(failure) =
            neighbours.iter().find_map(|&rank| why_never_made(cx, calls, group, rank))
        {
            cx.fail(group, failure);
            return false;
        }
        for &rank in neighbours.iter() {
            if cx.has_left(group, rank) {
                continue;
            }
            if Some(rank) != asker {
                cx.tell(
                    rank,
                    StallMessage::WatchAll {
                        group,
                        ancestors: cx.groups().ancestors(group).to_vec(),
                    },
                );
            }
            watch_link(cx, rank, waited);
        }
        true
    }
}

/// Tells a rank that waits for us in a group if we have closed it, or can no longer make it.
pub(super) fn handle_watch(
    cx: &mut Context,
    calls: &mut Calls,
    from: u32,
    group: GroupId,
    ancestors: &[GroupId],
) {
    if cx.groups().out_of_reach(group, ancestors).is_some() {
        calls.remove_group(cx, group);
    }
    match cx.groups().closed(group).cloned() {
        Some(Some(error)) => cx.tell(from, GroupMessage::Fail { group, error, dead: None }),
        Some(None) => cx.tell(from, GroupMessage::Leave(group)),
        // We will never make it, and our goodbye may wait long for a rank that is stopped.
        None if cx.groups().is_final() => cx.tell(from, GroupMessage::Leave(group)),
        None => {}
    }
}

/// The failure that has kept a member from making a group, if it has left the job with no sign of
/// having made it. It can no longer be asked, as a member that is still there would be.
fn why_never_made(cx: &Context, calls: &Calls, id: GroupId, rank: u32) -> Option<Error> {
    let has_made = cx.groups().get(id)?.left().contains(rank)
        || calls.collectives().queue(id).is_some_and(|it| it.has_finished_any());
    if has_made || !cx.departures().is_gone(rank) {
        None
    } else {
        cx.groups().inherited_failure(id).cloned()
    }
}

/// Fails a receive from anyone, once nobody else has been left to send for two checks in a row.
/// Another thread of this rank may be just about to.
fn fail_if_deserted(cx: &mut Context, calls: &mut Calls, id: RequestId) {
    let group = cx.requests().group(id);
    let is_deserted = cx.groups().usable(group).is_ok_and(|members| members.size() > 1)
        && have_neighbours_left(cx, group)
        && others(cx, group).next().is_none();
    if cx.requests_mut().clock_mut(id).note_deserted(is_deserted) {
        let error = cx.first_cause(group, cx.error(CallFault::Deserted { call: &cx.describe(id) }));
        calls.incoming().fail(cx, id, error);
    }
}

/// The tree does not reach past a member that has left. Once all our neighbours have, we ask the
/// other members ourselves.
fn ask_who_is_left(cx: &mut Context, group: GroupId) {
    if have_neighbours_left(cx, group) {
        for rank in others(cx, group).take(MOST_DIALS).collect::<Vec<_>>() {
            ask_if_left(cx, group, rank);
        }
    }
}

fn have_neighbours_left(cx: &Context, group: GroupId) -> bool {
    cx.groups().neighbours(group).iter().all(|&rank| cx.has_left(group, rank))
}

/// The other members that are not known to have left.
fn others(cx: &Context, group: GroupId) -> impl Iterator<Item = u32> {
    let members = cx.groups().members(group).into_iter();
    let all = members.flat_map(|members| (0..members.size()).map(|rank| members.world_rank(rank)));
    all.filter(move |&rank| rank != cx.rank() && !cx.has_left(group, rank))
}

fn ask_if_left(cx: &mut Context, group: GroupId, rank: u32) {
    // A peer that closes the world tells all its channels, and those of the tree are as old as it.
    if group != GroupId::WORLD || !cx.peer(rank).is_some_and(|peer| peer.is_in_tree()) {
        cx.tell(
            rank,
            StallMessage::Watch { group, ancestors: cx.groups().ancestors(group).to_vec() },
        );
    }
}

fn watch_link(cx: &mut Context, rank: u32, waited: Duration) {
    if waited >= LINK_CHECK
        && let Some(peer) = cx.directory().peer_id(rank)
    {
        cx.net_mut().watch(peer, waited);
    }
}
