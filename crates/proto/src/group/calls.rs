//! The components that own requests, and what applies to a request of any kind: waiting for it,
//! giving it up, and ending it with its group.

use super::collective::{Collectives, Ended};
use super::context::Context;
use super::delivery::{Deliveries, Unclaimed};
use super::fault::Misuse;
use super::ids::{GroupId, LinkId, Map, RequestId};
use super::mail::{Incoming, Outgoing};
use super::membership::Remains;
use super::request::{Outcome, Work};
use super::shrink::Shrinks;
use super::wire::{Control, GroupMessage};
use crate::{Error, Result, SocketType};

#[derive(Default)]
pub(super) struct Calls {
    collectives: Collectives,
    incoming: Incoming,
    outgoing: Outgoing,
    deliveries: Deliveries,
    shrinks: Shrinks,
    /// The request for each dial of the caller's.
    connects: Map<LinkId, RequestId>,
    /// The offset at which our last `Leave` ends, on the channel to each rank.
    last_leaves: Map<u32, u64>,
}

impl Calls {
    pub(super) fn collectives(&self) -> &Collectives {
        &self.collectives
    }

    pub(super) fn collectives_mut(&mut self) -> &mut Collectives {
        &mut self.collectives
    }

    pub(super) fn incoming(&mut self) -> &mut Incoming {
        &mut self.incoming
    }

    pub(super) fn outgoing(&mut self) -> &mut Outgoing {
        &mut self.outgoing
    }

    pub(super) fn deliveries(&mut self) -> &mut Deliveries {
        &mut self.deliveries
    }

    pub(super) fn shrinks(&mut self) -> &mut Shrinks {
        &mut self.shrinks
    }

    /// Whether a close, or a message that no receive has taken, is still waiting.
    pub(super) fn must_deliver(&self) -> bool {
        !self.outgoing.is_empty() || !self.deliveries.is_empty()
    }

    /// Whether the host of `rank` may lack a `Leave` of ours. If our socket closed before it had
    /// that, the rank would take us for crashed, and fail a group that we closed in good health.
    pub(super) fn is_leave_on_its_way(&self, cx: &Context, rank: u32) -> bool {
        self.last_leaves
            .get(&rank)
            .zip(cx.peer(rank))
            .is_some_and(|(&end, peer)| peer.delivered() < end)
    }

    /// The ranks that a request waits to hear from.
    pub(super) fn awaited(&self, cx: &Context, id: RequestId) -> Vec<u32> {
        let group = cx.requests().group(id);
        let mut ranks = match cx.requests().work(id) {
            Work::Join => Vec::new(),
            Work::Collective { .. } => {
                self.collectives.queue(group).map_or_else(Vec::new, |it| it.awaited(id))
            }
            Work::Receive { from, .. } => Vec::from_iter(from),
            Work::Send { peer, .. } | Work::Watch { peer } | Work::Connect { peer, .. } => {
                vec![peer]
            }
            Work::Agreement => self.shrinks.awaited(group),
            Work::Close => {
                self.deliveries.awaited(cx, &self.outgoing, Some(group)).iter().collect()
            }
            Work::Leave => {
                let mut ranks = self.deliveries.awaited(cx, &self.outgoing, None);
                ranks.merge(&self.outgoing.receivers(None));
                ranks.merge(&cx.net().owed().map(|peer| peer.rank).collect());
                ranks.retain_below(cx.directory().nranks());
                ranks.iter().collect()
            }
        };
        ranks.retain(|&rank| rank != cx.rank());
        ranks
    }

    pub(super) fn shrink(
        &mut self,
        cx: &mut Context,
        group: GroupId,
        excluded: &[u32],
    ) -> Result<RequestId> {
        self.shrinks.start(cx, &mut self.collectives, group, excluded)
    }

    pub(super) fn connect(
        &mut self,
        cx: &mut Context,
        group: GroupId,
        rank: u32,
        socket_type: SocketType,
    ) -> Result<RequestId> {
        let peer = cx.world_rank(group, rank)?;
        let Some(id) =
            cx.directory().peer_id(peer).filter(|_| socket_type != SocketType::BOOTSTRAP)
        else {
            return Err(Misuse::ReservedType(socket_type).into());
        };
        cx.requests().check_room()?;
        let ticket = cx.net_mut().connect(id, socket_type);
        let request = cx.start(group, Work::Connect { peer, ticket }, None);
        self.connects.insert(ticket, request);
        Ok(request)
    }

    pub(super) fn connect_request(&self, ticket: LinkId) -> Option<RequestId> {
        self.connects.get(&ticket).copied()
    }

    pub(super) fn end_connect(&mut self, cx: &mut Context, ticket: LinkId, result: Result<()>) {
        let Some(request) = self.connects.remove(&ticket) else { return };
        if result.is_err() {
            cx.net_mut().close_link(ticket);
        }
        cx.complete(
            request,
            result.map(|()| Outcome { ticket: Some(ticket), ..Outcome::default() }),
        );
    }

    // Waiting, and giving up.

    pub(super) fn set_blocking(&mut self, cx: &mut Context, id: RequestId, is_blocking: bool) {
        let work = cx.requests().work(id);
        // A rank that only watches another is not held up by it.
        cx.requests_mut().set_blocking(id, is_blocking && !matches!(work, Work::Watch { .. }));
        match work {
            Work::Receive { .. } if is_blocking => cx.start_clock(id),
            Work::Receive { .. } => cx.stop_clock(id),
            _ => self.note_poll(cx, id),
        }
    }

    pub(super) fn note_poll(&mut self, cx: &mut Context, id: RequestId) {
        match (cx.requests().work(id), self.collectives.queue_mut(cx.requests().group(id))) {
            (Work::Receive { .. }, _) => {
                let now = cx.now();
                cx.requests_mut().clock_mut(id).note_poll(now);
                cx.schedule_check(id);
            }
            (Work::Collective { number, .. }, Some(queue)) => queue.attend(cx, number),
            _ => cx.start_clock(id),
        }
    }

    pub(super) fn try_abandon(&mut self, cx: &mut Context, id: RequestId) -> Result<()> {
        match cx.requests().work(id) {
            Work::Receive { .. } => self.incoming.withdraw(cx, id),
            _ if cx.requests().has_ended(id) => cx.discard(id),
            Work::Watch { .. } => cx.discard(id),
            Work::Send { offer, .. } => {
                self.outgoing.buffer(cx, offer)?;
                cx.discard(id);
            }
            Work::Connect { ticket, .. } => {
                cx.requests_mut().orphan(id);
                self.end_connect(cx, ticket, Err(Misuse::ClosedInFlight.into()));
            }
            Work::Join => {
                cx.requests_mut().orphan(id);
                cx.abort(GroupId::WORLD, "it gave up the join");
            }
            work @ (Work::Collective { .. } | Work::Agreement | Work::Close | Work::Leave) => {
                cx.requests().buffer(id).map_or(Ok(()), |buffer| cx.detach(buffer))?;
                cx.requests_mut().orphan(id);
                cx.requests_mut().set_blocking(id, false);
                if let (Work::Collective { number, .. }, Some(queue)) =
                    (work, self.collectives.queue_mut(cx.requests().group(id)))
                {
                    queue.stop_attending(cx, id, number);
                }
            }
        }
        Ok(())
    }

    /// Ends a call that peers count on, and whose memory the caller takes back.
    pub(super) fn break_off(&mut self, cx: &mut Context, id: RequestId, why: &Error) {
        cx.requests_mut().orphan(id);
        cx.abort(
            cx.requests().group(id),
            &format!("it gave up a call that cannot go on alone: {}", why.summary),
        );
        // The abort does nothing if the send has outlived its group.
        if let Work::Send { offer, .. } = cx.requests().work(id) {
            self.outgoing.end(cx, offer, Err(why.clone()));
        }
    }

    /// Ends the wait for a pending request. Only a send can still succeed.
    pub(super) fn interrupt(
        &mut self,
        cx: &mut Context,
        id: RequestId,
        reason: Error,
    ) -> Result<Outcome> {
        let work = cx.requests().work(id);
        let given_up = match (work, self.collectives.queue_mut(cx.requests().group(id))) {
            (Work::Collective { .. }, Some(queue)) => queue.suspend(cx, id),
            (Work::Send { offer, .. }, _) if self.outgoing.is_held_back(offer) => {
                cx.requests_mut().orphan(id);
                self.outgoing.end(cx, offer, Ok(()));
                return Err(reason);
            }
            _ => self.try_abandon(cx, id),
        };
        if let Err(why) = &given_up {
            self.break_off(cx, id, why);
        }
        if let Work::Send { .. } = work {
            given_up.map(|()| Outcome::default())
        } else {
            Err(reason)
        }
    }

    /// Ends a request that has waited for its whole timeout.
    pub(super) fn time_out(&mut self, cx: &mut Context, id: RequestId, error: Error) {
        let group = cx.requests().group(id);
        match cx.requests().work(id) {
            Work::Close => self.deliveries.cut_off(cx, Some(group), cx.now(), error),
            Work::Agreement => self.shrinks.give_up(cx, group),
            Work::Connect { ticket, .. } => self.end_connect(cx, ticket, Err(error)),
            Work::Send { offer, .. } if cx.groups().members(group).is_err() => {
                self.outgoing.end(cx, offer, Err(error))
            }
            _ => cx.fail(group, error),
        }
    }

    /// Ends a request that needs something from a rank that has left.
    pub(super) fn check_leavers(&mut self, cx: &mut Context, id: RequestId) {
        if !cx.requests().is_pending(id) {
            return;
        }
        let group = cx.requests().group(id);
        match (cx.requests().work(id), self.collectives.queue(group)) {
            (Work::Receive { .. }, _) => self.incoming.check_sender(cx, id),
            (Work::Watch { peer }, _) if cx.has_left(group, peer) => {
                cx.complete(id, Ok(Outcome::default()))
            }
            (Work::Collective { .. }, Some(queue))
                if queue.running().is_some_and(|it| it.0 == id) =>
            {
                queue.check_leavers(cx)
            }
            _ => {}
        }
    }

    // Ending groups.

    /// Closes one handle. The request ends once what the group has sent is delivered.
    pub(super) fn close(
        &mut self,
        cx: &mut Context,
        group: GroupId,
        unclaimed: Unclaimed,
    ) -> RequestId {
        let request = self.deliveries.start(cx, group, unclaimed);
        self.release(cx, group);
        request
    }

    pub(super) fn check_delivery(&self, cx: &mut Context, close: RequestId) {
        self.deliveries.handle_timer(cx, &self.outgoing, close);
    }

    pub(super) fn advance_closes(&mut self, cx: &mut Context) {
        self.deliveries.advance(cx, &mut self.outgoing);
    }

    /// Drops one handle to a group, with no wait for what it has sent.
    pub(super) fn release(&mut self, cx: &mut Context, group: GroupId) {
        match cx.groups_mut().drop_handle(group) {
            Some(Remains::Nothing) => self.remove_group(cx, group),
            Some(Remains::Kept) => self.close_kept(cx, group),
            Some(Remains::Handles) | None => {}
        }
    }

    /// Closes a group for good, and tells the members that we have channels to.
    pub(super) fn remove_group(&mut self, cx: &mut Context, id: GroupId) {
        self.clear_group(cx, id, &Misuse::ClosedInFlight.into());
        if let Some(group) = cx.groups().get(id).filter(|group| group.failure().is_none()) {
            let is_member = |peer: &_| cx.directory().holds(*peer) && group.has_member(peer.rank);
            let members: Vec<_> =
                cx.net().peers().map(|(peer, _)| peer).filter(is_member).collect();
            let leave = Control::from(GroupMessage::Leave(id));
            for peer in members {
                self.last_leaves
                    .extend(cx.net_mut().send_if_open(peer, &leave).map(|end| (peer.rank, end)));
            }
        }
        self.shrinks.remove(id);
        for subset in cx.groups_mut().remove(id) {
            self.remove_group(cx, subset);
        }
    }

    /// Ends every request of a group, and drops what has come for it.
    pub(super) fn clear_group(&mut self, cx: &mut Context, group: GroupId, error: &Error) {
        let is_held = cx.groups().get(group).is_some_and(|group| group.is_held());
        let ended =
            self.collectives.queue_mut(group).map(|queue| queue.clear(cx)).unwrap_or_default();
        self.collectives.remove(group);
        self.incoming.clear(cx, group);
        if !is_held {
            self.shrinks.give_up(cx, group);
        }
        for call in ended {
            match call {
                Ended::Shrink { request, parent, has_shared } if is_held => {
                    self.shrinks.handle_failure(cx, request, parent, has_shared, error.clone());
                }
                Ended::Shrink { request, .. } | Ended::Call(request) => {
                    cx.complete(request, Err(error.clone()))
                }
            }
        }
        for id in cx.requests().pending_in(group) {
            self.end_single(cx, id, error);
        }
    }

    /// Ends the calls of a group that the caller has closed, and may open again.
    fn close_kept(&mut self, cx: &mut Context, group: GroupId) {
        let suspended = self.collectives.queue(group).and_then(|queue| queue.suspended());
        let mut is_in_collective = false;
        for id in cx.requests().pending_in(group) {
            if cx.requests().is_pending(id) && !cx.requests().is_orphan(id) {
                is_in_collective |= matches!(cx.requests().work(id), Work::Collective { .. })
                    && Some(id) != suspended;
                self.end_single(cx, id, &Misuse::ClosedInFlight.into());
            }
        }
        // Other ranks are in it, and this one's next call would have the wrong number.
        if is_in_collective {
            cx.abort(group, "it closed the group during a collective");
        } else if cx.groups().out_of_reach(group, cx.groups().ancestors(group)).is_some() {
            self.remove_group(cx, group);
        }
    }

    /// Ends a request that concerns one peer at most, because its group has ended.
    fn end_single(&mut self, cx: &mut Context, id: RequestId, error: &Error) {
        if !cx.requests().is_pending(id) {
            return;
        }
        match cx.requests().work(id) {
            Work::Receive { .. } => self.incoming.fail(cx, id, error.clone()),
            Work::Send { offer, .. } => self.outgoing.close_send(cx, offer, error),
            Work::Connect { ticket, .. } => self.end_connect(cx, ticket, Err(error.clone())),
            Work::Join | Work::Watch { .. } => cx.complete(id, Err(error.clone())),
            Work::Collective { .. } | Work::Agreement | Work::Close | Work::Leave => {}
        }
    }
}
