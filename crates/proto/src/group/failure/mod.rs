//! What a failure takes down, and how the first cause reaches every rank.
//!
//! A failure goes out on every link, and not only along the tree. So when a failed rank exits, each
//! of its peers reads the cause before it reads the end of the stream.

mod loss;

pub(super) use self::loss::Doubt;
use super::link::Role;
use super::request::Work;
use super::wire::{Control, Violation, encode};
use super::{Action, GroupId, LinkId, Node, Outcome, RequestId};
use crate::error::{Party, Phase};
use crate::{Cause, Error};

/// An abort's reason is cut to this many bytes.
const MAX_REASON: usize = 1024;
/// A rank's own error goes to the others whole if it encodes to this many bytes.
const MAX_OWN_ERROR: usize = 64 << 10;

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

    /// Aborts every group, because this rank cannot go on.
    pub(super) fn abort_all(&mut self, reason: &str) {
        self.abort(GroupId::WORLD, reason);
        for group in self.groups.keys().copied().collect::<Vec<_>>() {
            self.abort(group, reason);
        }
    }

    /// Aborts a group, which we may not have made yet, because something of it cannot be kept.
    pub(super) fn abort_for_lack_of_memory(&mut self, group: GroupId, why: &Error) {
        if self.group_that_ends(group).is_some() {
            self.abort(group, &format!("it has no memory for what it was sent: {}", why.summary));
        }
    }

    pub(super) fn is_own_abort(&self, failure: &Error) -> bool {
        failure.cause == Cause::Aborted && failure.ranks.contains(self.me.id.rank)
    }

    /// Like [`fail`](Self::fail), for an error that was meant for this rank's caller. The others
    /// must not take it for their own, or for one that a call can recover from.
    pub fn fail_with_own(&mut self, group: GroupId, mut error: Error) {
        let mut encoded = Vec::new();
        encode(&error, &mut encoded);
        let is_of_one_call = match error.cause {
            Cause::InvalidArgument | Cause::LimitExceeded | Cause::RemoteError => {
                self.phase() == Phase::Call
            }
            cause => cause == Cause::Cancelled,
        };
        if is_of_one_call || encoded.len() > MAX_OWN_ERROR {
            return self.abort(group, &error.summary);
        }
        if error.local.rank.is_none() {
            let Party { address, interface, .. } = error.local.clone();
            error.local = Party { address, interface, ..self.local_party() };
            error.summary = format!("{} failed: {}", error.local, error.summary);
        }
        if error.ranks.is_empty() {
            error.ranks.insert(self.me.id.rank);
        }
        self.fail(group, error);
    }

    /// Fails a group on every rank, unless it has failed already.
    pub fn fail(&mut self, group: GroupId, error: Error) {
        if self.groups.contains_key(&group) {
            self.spread(group, error, None);
        }
    }

    /// Whether this rank knows that the world has failed, though it may have closed it.
    pub fn knows_world_failed(&self) -> bool {
        self.world_failure().is_some()
    }

    pub(super) fn world_failure(&self) -> Option<&Error> {
        let at_close = || self.closed.get(GroupId::WORLD)?.as_ref();
        self.failure(GroupId::WORLD).or_else(at_close).or(self.closed.late_failure())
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
        if self.table.is_some() {
            self.note_last_words(from, in_brief(&error));
        }
        // It may be for a group that we are about to make.
        if self.group_that_ends(group).is_some() {
            self.spread(group, error.clone(), dead);
        } else {
            if group == GroupId::WORLD {
                self.relay(&error, dead);
            }
            // A rank that is owed a message must hear why, though it may have no link yet.
            for receiver in self.offers.receivers(group).iter() {
                self.tell(receiver, &Control::Fail { group, error: error.clone(), dead });
            }
            self.lose_offers(self.offers.in_group(group).collect(), &error);
            self.deliveries.note_failure(group, &error, self.now);
        }
        let nranks = self.table.as_ref().map_or(0, |table| table.nranks());
        if let Some(dead) = dead.filter(|&dead| dead != self.me.id.rank && dead < nranks) {
            self.bury(dead, error);
        }
    }

    fn spread(&mut self, id: GroupId, error: Error, dead: Option<u32>) {
        let Some(group) = self.groups.get_mut(&id).filter(|group| group.failure.is_none()) else {
            return;
        };
        group.failure = Some(error.clone());
        self.inquiries.note_failure(&error, self.now);
        self.announce(id, dead);
        self.links.act(Action::Failed(id));
        self.lose_offers(self.offers.in_group(id).collect(), &error);
        self.deliveries.note_failure(id, &error, self.now);
        self.clear_group(id, &error);
    }

    /// Passes on the first failure of a world that we have closed.
    fn relay(&mut self, error: &Error, dead: Option<u32>) {
        let Some(world) = self.closed.world.as_mut().filter(|world| world.failure.is_none()) else {
            return;
        };
        world.failure = Some(error.clone());
        let fail = Control::Fail { group: GroupId::WORLD, error: error.clone(), dead };
        for link in self.links.select(|link| link.role != Role::Stray) {
            self.links.send(link, &fail);
        }
    }

    fn announce(&mut self, id: GroupId, dead: Option<u32>) {
        let Some(group) = self.groups.get(&id) else { return };
        let Some(error) = group.failure.clone() else { return };
        let neighbours = group.calls.neighbours.clone();
        let is_member = |rank| match &group.members {
            Some(members) => members.rank_of(rank).is_some(),
            None => id == GroupId::WORLD,
        };
        let links = self.links.iter().filter(|(_, link)| link.role != Role::Stray);
        let links: Vec<_> = links.map(|(id, link)| (id, is_member(link.peer.rank))).collect();
        let aside =
            self.failure(GroupId::WORLD).is_none().then(|| Control::Aside(in_brief(&error)));
        let fail = Control::Fail { group: id, error, dead };
        for (link, is_member) in links {
            let news = if is_member { Some(&fail) } else { aside.as_ref() };
            news.into_iter().for_each(|news| self.links.send(link, news));
        }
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
        match suspended {
            Some(call) if self.requests.is_pending(call) => self.requests[call].orphan = true,
            Some(call) => self.abandon(call),
            None => {}
        }
        for request in self.requests.pending_in(id) {
            if !self.requests.is_pending(request) {
                continue;
            }
            match &self.requests[request].work {
                Work::Receive(_) => self.fail_receive(request, error.clone()),
                &Work::Send { offer } => self.close_send(offer, error),
                Work::Collective(_) => self.fail_collective(request, error.clone()),
                Work::Join | Work::Watch { .. } => self.end_request(request, Err(error.clone())),
                Work::Agreement if self.groups.get(&id).is_none_or(|it| it.handles == 0) => {
                    self.decide(id, false)
                }
                Work::Agreement | Work::Close | Work::Leave => {}
            }
        }
    }

    fn fail_collective(&mut self, id: RequestId, error: Error) {
        self.stop_transfer(id);
        let request = &self.requests[id];
        let (group, Work::Collective(running)) = (request.group, &request.work) else { return };
        let is_open = self.groups.get(&group).is_some_and(|group| group.handles > 0);
        match running.shrinks().filter(|_| is_open) {
            Some(parent) if running.may_have_ended_elsewhere() => {
                self.seek_agreement(id, parent, error)
            }
            Some(parent) => {
                // First, so that dropping the group finds no call in flight.
                self.requests[id].work = Work::Agreement;
                let error = self.drop_shrunk_group(parent, group, error);
                self.end_request(id, Err(error));
            }
            None => self.end_request(id, Err(error)),
        }
    }

    /// Tells a new link's peer of the failed groups that it is in.
    pub(super) fn tell_failures(&mut self, link: LinkId) {
        let Some(rank) = self.links.get(link).map(|link| link.peer.rank) else { return };
        let at_close = self.leaving.as_ref().and(self.closed.get(GroupId::WORLD));
        if let Some(error) = at_close.and_then(Option::as_ref).or(self.closed.late_failure()) {
            self.links.send(
                link,
                &Control::Fail { group: GroupId::WORLD, error: error.clone(), dead: None },
            );
        }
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
            return self.announce(id, None);
        }
        let Ok(members) = self.members(id) else { return };
        let dead = self.dead.iter().find(|(rank, _)| members.rank_of(*rank).is_some());
        if let Some((rank, error)) = dead.cloned() {
            self.spread(id, error, Some(rank));
        }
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
            &Work::Watch { peer } if self.has_left(request.group, peer) => {
                return self.end_request(id, Ok(Outcome::default()));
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
        let error = self.first_cause(group, self.leaver(rank, &self.describe(request)));
        match request.work {
            Work::Receive(_) => self.fail_receive(id, error),
            _ => {
                // The root of a broadcast does not wait, so it may have left after another call.
                self.check_early_frames(id);
                self.fail(group, error);
            }
        }
        true
    }
}

fn in_brief(error: &Error) -> String {
    format!("{} [{}]", error.summary, error.cause)
}
