//! Groups made from other groups. They share the node's links, and dial more only when used.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::buffer::Buffer;
use super::limits::MAX_GROUPS;
use super::members::first_bad_rank;
use super::request::Work;
use super::wire::CallKind;
use super::{GroupId, Members, Node, Outcome, RequestId};
use crate::{Cause, Error, Result};

/// A flag for having a colour, the colour, and the key.
const ENTRY_LEN: usize = 9;
/// About what a group keeps for each member, and for itself.
const MEMBER_COST: usize = 32;
const GROUP_COST: usize = 1024;
/// How far back a chain of lists of lists is followed.
const MAX_ANCESTORS: usize = 16;

/// What follows from a collective that makes a group.
pub(super) enum Sequel {
    /// The buffer holds every rank's colour and key.
    Split,
    /// The collective was the first barrier of a group that `parent` is shrunk to.
    Confirm { parent: GroupId },
}

/// Keeps ids apart that come from the same numbers by different calls.
pub(super) enum Origin {
    Split,
    Subset,
    Shrink,
}

impl Node {
    /// Makes a group of the ranks that pass the same colour, ordered by key and then by rank. With
    /// no colour, this rank takes part and gets no group.
    pub fn split(&mut self, group: GroupId, colour: Option<i32>, key: i32) -> Result<RequestId> {
        self.check_room_for_group(self.usable(group)?.size())?;
        let members = self.usable(group)?;
        let mut entries = Buffer::zeroed(ENTRY_LEN * members.size() as usize)?;
        let own = &mut entries.bytes_mut()[ENTRY_LEN * members.rank() as usize..][..ENTRY_LEN];
        own[0] = colour.is_some().into();
        own[1..5].copy_from_slice(&colour.unwrap_or(0).to_le_bytes());
        own[5..].copy_from_slice(&key.to_le_bytes());
        self.collective_then(group, CallKind::Split, entries, Sequel::Split)
    }

    /// The group of these ranks, in this order. Only they call, and nothing is sent. The same list
    /// gives the same group for as long as `group` is open.
    pub fn subset(&mut self, group: GroupId, ranks: &[u32]) -> Result<(GroupId, Arc<Members>)> {
        let parent = self.usable(group)?.clone();
        let id = derive(group, Origin::Subset, ranks.iter().map(|&rank| rank.into()));
        if self.members(id).is_err() {
            check_list(ranks, &parent)?;
            if !ranks.contains(&parent.rank()) {
                let summary = format!("the list of ranks lacks this one, {}", parent.rank());
                return Err(Error::invalid(summary));
            }
            self.check_room_for_group(parent.size())?;
            // Nothing is sent, so the other members may not even have made the parent yet.
            let ancestors = [group].into_iter().chain(self.ancestors(group).iter().copied());
            self.open_group(id, parent.subset(ranks), ancestors.take(MAX_ANCESTORS).collect());
            self.groups.entry(id).or_default().is_kept = true;
            self.groups.entry(group).or_default().subsets.push_back(id);
        }
        self.groups.entry(id).or_default().handles += 1;
        Ok((id, self.members(id)?.clone()))
    }

    pub(super) fn run_sequel(&mut self, id: RequestId, sequel: Sequel) -> Result<Outcome> {
        let request = &self.requests[id];
        let parent = self.members(request.group)?.clone();
        if let Sequel::Confirm { parent: larger } = sequel {
            let group = request.group;
            self.keep_shrunk_group(larger, group);
            return Ok(Outcome { group: Some((group, parent)), ..Outcome::default() });
        }
        let Work::Collective(running) = &request.work else { return Ok(Outcome::default()) };
        let (entries, _) = request.memory.buffer.bytes().as_chunks::<ENTRY_LEN>();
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
        let numbers = [running.number, u32::from_le_bytes(colour).into()];
        let child = derive(request.group, Origin::Split, numbers);
        let members = self.open_group(child, parent.subset(&ranks), vec![request.group]);
        Ok(Outcome { group: Some((child, members)), ..Outcome::default() })
    }

    pub(super) fn ancestors(&self, group: GroupId) -> &[GroupId] {
        self.groups.get(&group).map_or(&[], |group| &group.ancestors)
    }

    /// `Some` if the caller has no handle to a group and can never get one, because the nearest of its
    /// `ancestors` that the caller has had is closed or has failed. It holds that failure.
    pub(super) fn out_of_reach(&self, id: GroupId, ancestors: &[GroupId]) -> Option<Option<Error>> {
        let is_held =
            |id| self.groups.get(id).is_some_and(|it| it.handles > usize::from(it.is_kept));
        if is_held(&id) || self.closed.get(id).is_some() {
            return None;
        }
        for ancestor in ancestors {
            let failure = self.failure(*ancestor);
            match self.closed.get(*ancestor) {
                Some(failure) => return Some(failure.clone()),
                None if failure.is_some() => return Some(failure.cloned()),
                None if is_held(ancestor) => return None,
                None => {}
            }
        }
        None
    }

    /// Opens a subgroup with one handle.
    pub(super) fn open_group(
        &mut self,
        id: GroupId,
        members: Members,
        ancestors: Vec<GroupId>,
    ) -> Arc<Members> {
        let members = Arc::new(members);
        let group = self.groups.entry(id).or_default();
        group.calls.set_neighbours(members.subgroup_neighbours());
        (group.members, group.handles) = (Some(members.clone()), 1);
        group.ancestors = ancestors;
        self.catch_up_on_failures(id);
        members
    }

    pub(super) fn check_room_for_group(&mut self, most_members: u32) -> Result<()> {
        if self.groups.len() < MAX_GROUPS {
            return self.headroom.claim(GROUP_COST + MEMBER_COST * most_members as usize);
        }
        let summary = format!("{MAX_GROUPS} groups are open, which is the limit");
        Err(Error::new(Cause::LimitExceeded, summary))
    }
}

pub(super) fn check_list(ranks: &[u32], parent: &Members) -> Result<()> {
    match (first_bad_rank(ranks, parent.size()), parent.size()) {
        (None, _) => Ok(()),
        (Some(rank), size) if rank >= size => {
            Err(Error::invalid(format!("there is no rank {rank} among {size} ranks")))
        }
        (Some(rank), _) => Err(Error::invalid(format!("the list has rank {rank} twice"))),
    }
}

pub(super) fn derive(
    parent: GroupId,
    origin: Origin,
    numbers: impl IntoIterator<Item = u64>,
) -> GroupId {
    GroupId(digest([parent.0, origin as u64].into_iter().chain(numbers)))
}

/// A hash that every rank computes alike.
pub(super) fn digest(numbers: impl IntoIterator<Item = u64>) -> u64 {
    let mut hash = Sha256::new();
    numbers.into_iter().for_each(|number| hash.update(number.to_le_bytes()));
    hash.finalize().iter().take(8).fold(0, |digest, &byte| digest << 8 | u64::from(byte))
}
