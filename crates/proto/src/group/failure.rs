//! What a failure or a departure takes down, and how the first cause reaches every rank.
//!
//! A failure goes out on every channel, and not only along the tree. So when a failed rank exits, each
//! of its peers reads the cause before it reads the end of the stream. Peers then report the original
//! failure, and not the exit that followed it.

use super::calls::Calls;
use super::context::{Context, Event};
use super::fault::{CallFault, in_brief};
use super::ids::{GroupId, PeerId};
use super::machine::Action;
use super::wire::{ChannelMessage, Control, GroupMessage};
use crate::{Cause, Error};

const WORLD: GroupId = GroupId::WORLD;

/// Tells everyone of a failure that is on record, and ends the group's requests.
pub(super) fn spread(cx: &mut Context, calls: &mut Calls, group: GroupId, dead: Option<u32>) {
    let Some(error) = cx.groups().failure(group).cloned() else { return };
    cx.net().trace(format_args!("group {} fails: {}", group.number(), error.summary));
    announce(cx, group, dead);
    cx.net_mut().act(Action::Failed(group));
    lose_messages(cx, calls, group, &error);
    calls.clear_group(cx, group, &error);
    if error.cause == Cause::PeerStalled {
        cx.raise(Event::Stalled(error));
    }
}

/// Sends a group's failure on every channel to a member, and a line about it on the others.
pub(super) fn announce(cx: &mut Context, id: GroupId, dead: Option<u32>) {
    let Some(error) = cx.groups().failure(id).cloned() else { return };
    if id == WORLD {
        cx.net_mut().note_world_failed();
    }
    let aside =
        cx.groups().failure(WORLD).is_none().then(|| GroupMessage::Aside(in_brief(&error)).into());
    let fail = Control::from(GroupMessage::Fail { group: id, error, dead });
    for peer in audience(cx) {
        let news = if is_member(cx, id, peer) { Some(&fail) } else { aside.as_ref() };
        if let Some(news) = news {
            cx.net_mut().send_if_open(peer, news);
        }
    }
    // A subgroup's tree may not be dialled yet. A new channel starts with every failure.
    for &neighbour in cx.groups().neighbours(id).iter().filter(|&&rank| Some(rank) != dead) {
        if let Some(sender) = cx.sender(neighbour) {
            sender.mark_needed();
        }
    }
}

/// Tells a new channel's peer of the failed groups that it is in.
pub(super) fn tell_failures(cx: &mut Context, peer: PeerId) {
    let at_close =
        cx.groups().closed(WORLD).and_then(Option::as_ref).filter(|_| cx.groups().is_final());
    let closed = at_close.or(cx.groups().late_failure()).map(|error| (WORLD, error));
    let open = cx.groups().iter().filter_map(|(id, group)| Some((id, group.failure()?)));
    let failures = closed.into_iter().chain(open.filter(|&(id, _)| is_member(cx, id, peer)));
    for (group, error) in failures.map(|(id, error)| (id, error.clone())).collect::<Vec<_>>() {
        let dead =
            cx.departures().first_death(|rank| error.ranks.contains(rank)).map(|death| death.0);
        let dead = dead.filter(|_| error.cause == Cause::PeerExited);
        cx.net_mut().send_if_open(peer, &GroupMessage::Fail { group, error, dead }.into());
        if cx.groups().neighbours(group).contains(&peer.rank)
            && let Some(sender) = cx.sender(peer.rank)
        {
            sender.mark_needed();
        }
    }
}

pub(super) fn handle_message(
    cx: &mut Context,
    calls: &mut Calls,
    from: u32,
    message: GroupMessage,
) {
    let now = cx.now();
    match message {
        GroupMessage::Fail { group, error, dead } => {
            cx.departures_mut().note_last_words(from, in_brief(&error), now);
            handle_fail(cx, calls, group, error, dead);
        }
        GroupMessage::Aside(words) => cx.departures_mut().note_last_words(from, words, now),
        GroupMessage::Leave(group) => {
            cx.groups_mut().note_left(group, from);
            calls.deliveries().note_leave(group, from);
            for request in cx.requests().pending_in(group) {
                calls.check_leavers(cx, request);
            }
        }
    }
}

/// Takes a peer's word that a group has failed. We may have closed it, or be about to make it.
pub(super) fn handle_fail(
    cx: &mut Context,
    calls: &mut Calls,
    group: GroupId,
    error: Error,
    dead: Option<u32>,
) {
    if cx.groups_mut().admit_ending(group) {
        fail_group(cx, calls, group, &error, dead);
    } else {
        if group == WORLD {
            pass_on(cx, &error, dead);
        }
        // A rank that is owed a message must hear why, though it may have no channel yet.
        for receiver in calls.outgoing().receivers(Some(group)).iter() {
            cx.tell(receiver, GroupMessage::Fail { group, error: error.clone(), dead });
        }
        lose_messages(cx, calls, group, &error);
    }
    if let Some(dead) =
        dead.filter(|&dead| dead != cx.rank() && cx.directory().peer_id(dead).is_some())
    {
        mark_dead(cx, calls, dead, error);
    }
}

/// Our own channel to `rank` is lost: it has died, or no route to it is left.
pub(super) fn handle_loss(
    cx: &mut Context,
    calls: &mut Calls,
    rank: u32,
    mut error: Error,
    was_unheard: bool,
) {
    // With its relay gone, nothing says whether it has itself gone over an earlier failure.
    let may_be_echo = error.cause == Cause::Refused || !error.ranks.contains(rank);
    let earlier = cx.groups().world_failure().or(cx.groups().late_failure());
    if let Some(earlier) = earlier.filter(|_| may_be_echo) {
        error = earlier.clone().with_note(&error.summary);
    } else if error.cause == Cause::PeerExited {
        error = cx.departures().add_last_words(rank, error, cx.now());
        if was_unheard {
            error = cx.first_cause(WORLD, error);
        }
    }
    let is_news = cx.groups().world_failure().is_none() && !cx.has_left(WORLD, rank);
    mark_dead(cx, calls, rank, error);
    if is_news && cx.groups().world_failure().is_some() {
        bear_witness(cx, rank);
    }
}

/// Fails every group that holds a rank which is dead or out of reach.
pub(super) fn mark_dead(cx: &mut Context, calls: &mut Calls, rank: u32, error: Error) {
    if cx.departures().is_gone(rank) {
        return;
    }
    cx.departures_mut().note_death(rank, error.clone());
    if cx.groups().is_in_closed_world(rank) {
        pass_on(cx, &error, Some(rank));
    }
    let holding = cx
        .groups()
        .iter()
        .filter(|(_, group)| group.has_member(rank) && !group.left().contains(rank));
    let mut holding: Vec<GroupId> = holding.map(|(id, _)| id).collect();
    // Every channel hears of the world's failure, and then needs no aside about the others.
    holding.sort_unstable();
    for group in holding {
        fail_group(cx, calls, group, &error, Some(rank));
    }
    let offers = calls.outgoing().to_peer(rank);
    calls.outgoing().lose_all(cx, offers, &error);
    mark_gone(cx, calls, rank, error);
}

pub(super) fn handle_goodbye(cx: &mut Context, calls: &mut Calls, rank: u32) {
    if !cx.departures().is_gone(rank) {
        cx.departures_mut().note_goodbye(rank);
        mark_gone(cx, calls, rank, cx.error(CallFault::SaidGoodbye(rank)));
    }
}

/// Nothing more will come from `rank`, and it will take nothing more.
pub(super) fn mark_gone(cx: &mut Context, calls: &mut Calls, rank: u32, why: Error) {
    if cx.departures().is_gone(rank) {
        return;
    }
    let offers = calls.outgoing().to_peer(rank);
    if cx.departures().has_said_goodbye(rank) {
        calls.outgoing().drop_all(cx, offers, &why);
    } else {
        // Our own abort would count the offers as given up, though their groups may be healthy.
        let earlier = cx.groups().world_failure().filter(|failure| !cx.is_own_abort(failure));
        calls.outgoing().lose_all(cx, offers, &earlier.unwrap_or(&why).clone());
    }
    if let Some(peer) = cx.directory().peer_id(rank) {
        cx.net_mut().close(peer, Some(&why));
    }
    cx.departures_mut().note_gone(rank, why);
    calls.shrinks().handle_departure(cx, rank);
    for request in cx.requests().pending() {
        calls.check_leavers(cx, request);
    }
}

fn fail_group(
    cx: &mut Context,
    calls: &mut Calls,
    group: GroupId,
    error: &Error,
    dead: Option<u32>,
) {
    if cx.groups_mut().set_failure(group, error) {
        spread(cx, calls, group, dead);
    }
}

fn lose_messages(cx: &mut Context, calls: &mut Calls, group: GroupId, error: &Error) {
    let offers = calls.outgoing().in_group(group).collect();
    calls.outgoing().lose_all(cx, offers, error);
    calls.deliveries().note_failure(cx, group, error);
}

/// Passes on the first failure of a world that we have closed.
fn pass_on(cx: &mut Context, error: &Error, dead: Option<u32>) {
    if cx.groups_mut().set_late_failure(error) {
        cx.net_mut().note_world_failed();
        let fail = GroupMessage::Fail { group: WORLD, error: error.clone(), dead }.into();
        for peer in audience(cx) {
            cx.net_mut().send_if_open(peer, &fail);
        }
    }
}

/// When a host's leader dies, its other ranks know at once, while other hosts must first rule out a
/// reset. So those ranks share out the leader's neighbours, and tell them.
fn bear_witness(cx: &mut Context, dead: u32) {
    let me = cx.rank();
    let Some(table) = cx.directory().table().filter(|table| table.leader(me) == dead) else {
        return;
    };
    let (witnesses, remote): (Vec<u32>, Vec<u32>) =
        table.neighbours(dead).partition(|&rank| table.leader(rank) == dead);
    let place = witnesses.iter().take_while(|&&rank| rank != me).count();
    for &rank in remote.iter().skip(place).step_by(witnesses.len().max(1)) {
        // A new channel starts with every failure.
        cx.deliver(rank, ChannelMessage::Ping);
    }
}

/// The peers that hear of failures. The root does only during the join.
fn audience(cx: &Context) -> Vec<PeerId> {
    let is_joining = cx.directory().table().is_none();
    cx.net()
        .peers()
        .map(|(peer, _)| peer)
        .filter(|&peer| is_joining || cx.directory().holds(peer))
        .collect()
}

fn is_member(cx: &Context, id: GroupId, peer: PeerId) -> bool {
    id == WORLD || cx.groups().get(id).is_some_and(|group| group.has_member(peer.rank))
}
