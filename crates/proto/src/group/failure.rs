//! What a failure takes down, and how the first cause reaches every rank.
//!
//! A failure goes out on every link, and not only along the tree. So when a failed rank exits, each
//! of its peers reads the cause before it reads the end of the stream.

use super::link::{Role, State};
use super::request::Work;
use super::wire::{Control, Violation};
use super::{GroupId, LinkId, Node, RequestId};
use crate::error::Phase;
use crate::{Cause, Error};

/// An abort's reason is cut to this many bytes.
const MAX_REASON: usize = 1024;

impl Node {
    /// Fails a group on every rank, with the caller's reason.
    pub fn abort(&mut self, group: GroupId, reason: &str) {
        let reason = &reason[..reason.floor_char_boundary(MAX_REASON)];
        let local = self.local_party();
        let error = Error::new(Cause::Aborted, format!("{local} aborted the group: {reason}"))
            .with_phase(self.phase())
            .with_ranks([self.me.id.rank].into_iter().collect())
            .with_local(local);
        self.fail(group, error);
    }

    /// Fails a group on every rank, unless it has failed already.
    pub fn fail(&mut self, group: GroupId, error: Error) {
        if self.groups.contains_key(&group) {
            self.spread(group, error, None, None);
        }
    }

    pub(super) fn phase(&self) -> Phase {
        if self.table.is_some() { Phase::Call } else { Phase::Join }
    }

    pub(super) fn handle_fail(
        &mut self,
        from: u32,
        group: GroupId,
        error: Error,
        dead: Option<u32>,
    ) {
        // It may be for a group that we are about to make.
        if self.receiving(group).is_ok_and(|group| group.is_some()) {
            self.spread(group, error.clone(), dead, Some(from));
        }
        let nranks = self.table.as_ref().map_or(0, |table| table.nranks());
        if let Some(dead) = dead.filter(|&dead| dead != self.me.id.rank && dead < nranks) {
            self.bury(dead, error);
        }
    }

    fn spread(&mut self, id: GroupId, error: Error, dead: Option<u32>, from: Option<u32>) {
        let Some(group) = self.groups.get_mut(&id).filter(|group| group.failure.is_none()) else {
            return;
        };
        group.failure = Some(error.clone());
        self.announce(id, dead, from);
        self.drop_offers(|group, _| group == id, &error);
        self.clear_group(id, &error);
    }

    fn announce(&mut self, id: GroupId, dead: Option<u32>, from: Option<u32>) {
        let Some(group) = self.groups.get(&id) else { return };
        let Some(error) = group.failure.clone() else { return };
        let neighbours = group.calls.neighbours.clone();
        let is_member = |rank| match &group.members {
            Some(members) => members.rank_of(rank).is_some() && Some(rank) != from,
            None => id == GroupId::WORLD,
        };
        let links = self.links.select(|link| link.role != Role::Stray && is_member(link.peer.rank));
        let fail = Control::Fail { group: id, error, dead };
        links.into_iter().for_each(|link| self.links.send(link, &fail));
        // A subgroup's tree may not be dialled yet. A new link starts with every failure.
        for neighbour in neighbours.into_iter().filter(|&rank| Some(rank) != dead) {
            self.data_link_to(neighbour);
        }
    }

    /// Ends every request of a group, and drops what has come for it.
    pub(super) fn clear_group(&mut self, id: GroupId, error: &Error) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let suspended = group.calls.clear();
        for (_, payload) in std::mem::take(&mut group.early).into_values() {
            self.release_early(payload.len());
        }
        self.empty_mailbox(id);
        let mut unwanted = false;
        for request in self.requests.select(|request| request.group == id) {
            match &self.requests[request].work {
                Work::Receive(_) => self.fail_receive(request, error.clone()),
                &Work::Send { offer } => self.buffer_offer(offer),
                Work::Collective(running) => {
                    unwanted |= running.confirms_group();
                    self.stop_transfer(request);
                    self.end_request(request, Err(error.clone()));
                }
                Work::Join => self.end_request(request, Err(error.clone())),
                Work::Leave => {}
            }
        }
        if let Some(suspended) = suspended {
            self.abandon(suspended);
        }
        // The caller never got a handle to close.
        if unwanted {
            self.release(id);
        }
    }

    /// Tells a new link's peer of the failed groups that it is in.
    pub(super) fn tell_failures(&mut self, link: LinkId) {
        let Some(rank) = self.links.get(link).map(|link| link.peer.rank) else { return };
        for (&id, group) in &self.groups {
            let Some(error) = &group.failure else { continue };
            let holds = group.members.as_ref().map(|members| members.rank_of(rank).is_some());
            if holds.unwrap_or(id == GroupId::WORLD) {
                self.links
                    .send(link, &Control::Fail { group: id, error: error.clone(), dead: None });
            }
        }
    }

    /// Applies to a new group what we learnt before we made it.
    pub(super) fn catch_up_on_failures(&mut self, id: GroupId) {
        if self.failure(id).is_some() {
            return self.announce(id, None, None);
        }
        let Ok(members) = self.members(id) else { return };
        let dead = self.dead.iter().find(|(rank, _)| members.rank_of(*rank).is_some());
        if let Some((rank, error)) = dead.cloned() {
            self.spread(id, error, Some(rank), None);
        }
    }

    pub(super) fn link_ended(&mut self, id: LinkId, error: Option<Error>) {
        let Some(link) = self.links.get(id) else { return };
        let (rank, state, needed) = (link.peer.rank, link.state, link.needed);
        let says_nothing = link.spare || link.role == Role::Stray || state == State::Finishing;
        if self.table.is_none() && !says_nothing {
            return self.join_link_ended(id, error);
        }
        self.unlink(id);
        match (state, error) {
            _ if says_nothing || self.has_said_goodbye() => {}
            (State::Dialling, Some(error)) if error.cause == Cause::PeerExited => {
                self.peer_left(rank, error);
            }
            // It may yet dial us.
            (State::Dialling, _) if !needed => self.peers.entry(rank).or_default().unlinked = false,
            (_, error) => {
                let error = self.loss(rank, error);
                self.bury(rank, error);
            }
        }
    }

    /// The error for a link to `rank` that ended with no goodbye.
    pub(super) fn loss(&self, rank: u32, error: Option<Error>) -> Error {
        let (local, peer) = (self.local_party(), self.party(rank));
        let errno = match error {
            Some(error) if error.cause != Cause::PeerExited => return error,
            error => error.and_then(|error| error.evidence.errno),
        };
        let when =
            if self.table.is_some() { "without closing the group" } else { "during the join" };
        let how = if errno.is_some() { "was reset" } else { "was closed" };
        let mut error = Error::new(Cause::PeerExited, format!("{peer} exited {when}"))
            .with_phase(self.phase())
            .with_note(format!("its connection to {local} {how}, with no goodbye"))
            .with_likely("it crashed, was killed (by the OOM killer, say), or returned early")
            .with_advice(format!(
                "read rank {rank}'s own output and exit status, and dmesg on its host"
            ))
            .with_local(local)
            .with_peer(peer);
        error.evidence.errno = errno;
        error
    }

    /// Fails every group that holds a rank which is dead or out of reach.
    fn bury(&mut self, rank: u32, error: Error) {
        if self.peers.get(&rank).is_some_and(|peer| peer.gone.is_some()) {
            return;
        }
        self.dead.push((rank, error.clone()));
        let holding = self.groups.iter().filter_map(|(&id, group)| {
            let holds =
                group.members.as_ref()?.rank_of(rank).is_some() && !group.left.contains(rank);
            holds.then_some(id)
        });
        for id in holding.collect::<Vec<_>>() {
            self.spread(id, error.clone(), Some(rank), None);
        }
        self.peer_left(rank, error);
    }

    pub(super) fn handle_violation(&mut self, link: LinkId, violation: Violation) {
        let Some(rank) = self.links.get(link).map(|link| link.peer.rank) else { return };
        self.unlink(link);
        self.peer_violated(rank, violation);
    }

    pub(super) fn peer_violated(&mut self, rank: u32, Violation(what): Violation) {
        let (local, peer) = (self.local_party(), self.party(rank));
        let error = Error::new(Cause::NotAPeer, format!("{peer} broke the protocol"))
            .with_phase(self.phase())
            .with_note(format!("it passed the handshake with {local}, and then sent {what}"))
            .with_likely("bytes were changed on the way, or its memory is corrupt")
            .with_advice("RANKWIRE_ENCRYPT=1 detects changes on the way")
            .with_local(local)
            .with_peer(peer);
        match self.table {
            Some(_) => self.bury(rank, error),
            None => self.fail(GroupId::WORLD, error),
        }
    }

    /// Fails a request that needs something from a rank that has left.
    pub(super) fn check_leavers(&mut self, id: RequestId) {
        if !self.requests.is_pending(id) {
            return;
        }
        let request = &self.requests[id];
        let Some(group) = self.groups.get(&request.group) else { return };
        if group.left.is_empty() && !self.any_gone {
            return;
        }
        let awaited = match &request.work {
            Work::Receive(receive) if receive.is_pulling() => {
                let gone = receive.awaited().and_then(|rank| self.peers.get(&rank)?.gone.clone());
                return gone.into_iter().for_each(|error| self.fail_receive(id, error));
            }
            Work::Receive(_) | Work::Collective(_) => self.awaited(request),
            _ => return,
        };
        awaited.into_iter().any(|rank| self.fail_if_left(id, rank));
    }

    /// A receive fails alone. A collective cannot, as other ranks are in it.
    pub(super) fn fail_if_left(&mut self, id: RequestId, rank: u32) -> bool {
        let request = &self.requests[id];
        let group = request.group;
        if !self.has_left(group, rank) {
            return false;
        }
        let error = self.leaver(rank, &self.describe(request));
        match request.work {
            Work::Receive(_) => self.fail_receive(id, error),
            _ => self.fail(group, error),
        }
        true
    }
}
