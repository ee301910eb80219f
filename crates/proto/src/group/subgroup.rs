//! Groups made from other groups. They share the rank's channels, and dial more only when used.

use std::sync::Arc;

use super::buffer::Buffer;
use super::collective::{Collective, Collectives, Purpose};
use super::context::{Context, Event};
use super::directory::Members;
use super::fault::Misuse;
use super::ids::{GroupId, Origin, RequestId, Set};
use super::request::{Outcome, Work};
use crate::Result;

/// A flag for having a colour, the colour, and the key.
const ENTRY_LEN: usize = 9;
/// About what a group keeps for each member, and for itself.
const MEMBER_COST: usize = 32;
const GROUP_COST: usize = 1024;
/// How far back a chain of lists of lists is followed.
const MAX_ANCESTORS: usize = 16;

/// Starts the allgather of every rank's colour and key.
pub(super) fn start_split(
    cx: &mut Context,
    collectives: &mut Collectives,
    group: GroupId,
    colour: Option<i32>,
    key: i32,
) -> Result<RequestId> {
    let members = cx.groups().usable(group)?.clone();
    check_room(cx, members.size())?;
    let mut entries = Buffer::zeroed(ENTRY_LEN * members.size() as usize)?;
    let own = &mut entries.bytes_mut()[ENTRY_LEN * members.rank() as usize..][..ENTRY_LEN];
    own[0] = colour.is_some().into();
    own[1..5].copy_from_slice(&colour.unwrap_or(0).to_le_bytes());
    own[5..].copy_from_slice(&key.to_le_bytes());
    collectives.start(cx, group, Collective::Allgather, entries, Purpose::Split)
}

/// Makes the group of the ranks that have passed our colour.
pub(super) fn finish_split(cx: &mut Context, id: RequestId) -> Result<Outcome> {
    let (group, requests) = (cx.requests().group(id), cx.requests());
    let parent = cx.groups().members(group)?.clone();
    let (Work::Collective { number, .. }, Some(buffer)) = (requests.work(id), requests.buffer(id))
    else {
        unreachable!("a split is a collective with a buffer");
    };
    let (entries, _) = cx.memory(buffer).buffer().bytes().as_chunks::<ENTRY_LEN>();
    let [flag, colour @ .., _, _, _, _] = entries[parent.rank() as usize];
    if flag == 0 {
        return Ok(Outcome::default());
    }
    let same_colour =
        (0..).zip(entries).filter(|(_, entry)| entry[0] == flag && entry[1..5] == colour);
    let mut keyed: Vec<(i32, u32)> = same_colour
        .map(|(rank, [.., a, b, c, d])| (i32::from_le_bytes([*a, *b, *c, *d]), rank))
        .collect();
    keyed.sort_unstable();
    let ranks: Vec<u32> = keyed.into_iter().map(|(_, rank)| rank).collect();
    let child = group.derive(Origin::Split, [number, u32::from_le_bytes(colour).into()]);
    Ok(Outcome::of_group(child, open(cx, child, parent.subset(&ranks), vec![group])))
}

/// The group of these ranks, in this order.
pub(super) fn subset(
    cx: &mut Context,
    group: GroupId,
    ranks: &[u32],
) -> Result<(GroupId, Arc<Members>)> {
    let parent = cx.groups().usable(group)?.clone();
    let id = group.derive(Origin::Subset, ranks.iter().map(|&rank| rank.into()));
    if let Ok(members) = cx.groups().members(id).cloned() {
        cx.groups_mut().add_handle(id);
        return Ok((id, members));
    }
    check_list(ranks, &parent)?;
    if !ranks.contains(&parent.rank()) {
        return Err(Misuse::NotListed(parent.rank()).into());
    }
    check_room(cx, parent.size())?;
    // Nothing is sent, so the other members may not even have made the parent yet.
    let ancestors = [group].into_iter().chain(cx.groups().ancestors(group).iter().copied());
    let members = open(cx, id, parent.subset(ranks), ancestors.take(MAX_ANCESTORS).collect());
    cx.groups_mut().keep(group, id);
    Ok((id, members))
}

/// Opens a subgroup with one handle, and applies to it what we learnt before we made it.
pub(super) fn open(
    cx: &mut Context,
    id: GroupId,
    members: Members,
    ancestors: Vec<GroupId>,
) -> Arc<Members> {
    let members = Arc::new(members);
    cx.groups_mut().make(id, members.clone(), members.subgroup_neighbours(), ancestors);
    if cx.groups().failure(id).is_some() {
        cx.raise(Event::Announce(id));
    } else if let Some((rank, error)) =
        cx.departures().first_death(|rank| members.rank_of(rank).is_some()).cloned()
    {
        cx.groups_mut().set_failure(id, &error);
        cx.raise(Event::Failed { group: id, dead: Some(rank) });
    }
    members
}

pub(super) fn check_room(cx: &mut Context, most_members: u32) -> Result<()> {
    cx.groups().check_room()?;
    cx.headroom().claim(GROUP_COST + MEMBER_COST * most_members as usize)
}

pub(super) fn check_list(ranks: &[u32], parent: &Members) -> Result<()> {
    let (size, mut seen) = (parent.size(), Set::default());
    match ranks.iter().copied().find(|&rank| rank >= size || !seen.insert(rank)) {
        None => Ok(()),
        Some(rank) if rank >= size => Err(Misuse::NoSuchRank { rank, size }.into()),
        Some(rank) => Err(Misuse::ListedTwice(rank).into()),
    }
}
