//! Makes a close wait until all that its group sent has reached the peers' hosts.
//!
//! A group notes where its frames end on each channel. A peer's host has them once its kernel has
//! acknowledged that offset, which works for a stopped peer too, or once the peer itself has, which is
//! quicker than a delayed acknowledgement. Offered messages must have been taken.

use std::time::Instant;

use super::context::Context;
use super::fault::CallFault;
use super::ids::{GroupId, RequestId};
use super::mail::Outgoing;
use super::membership::Mark;
use super::request::{Outcome, Work};
use super::timer::Timer;
use super::timer::timeouts::{CLOSE_AFTER_FAILURE, FIRST_DELIVERY_CHECK, LAST_DELIVERY_CHECK};
use super::wire::{ChannelMessage, MailMessage};
use crate::{Cause, Error, RankSet};

/// The closes that are waiting.
#[derive(Default)]
pub(super) struct Deliveries {
    waiting: Vec<Delivery>,
    /// The first error of a close that nobody waited for, since this rank began to leave.
    unreported: Option<Error>,
}

struct Delivery {
    request: RequestId,
    group: GroupId,
    /// Dropped from the back, as they are settled.
    marks: Vec<(u32, Mark)>,
    /// The members that have closed the group, and so want nothing more.
    left: RankSet,
    unclaimed: Unclaimed,
    /// What has failed the group, before or since the close.
    failure: Option<Error>,
    /// When to stop waiting, and the error if something is undelivered then.
    cutoff: Option<(Instant, Error)>,
    /// Why something will never be delivered.
    loss: Option<Error>,
}

/// What a close does about the offered messages that no receive has claimed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unclaimed {
    /// It has their receivers fetch them, since a receive may wait for what this rank does next.
    HandOver,
    /// It waits for the receives, since this rank is leaving and has nothing more to do.
    Await,
}

/// What has become of the frames up to a mark.
enum Fate<'a> {
    Settled,
    OnTheWay,
    Lost(&'a Error),
}

impl Deliveries {
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Whether a group that has not failed is waiting.
    pub(super) fn any_healthy(&self) -> bool {
        self.waiting.iter().any(|delivery| delivery.failure.is_none())
    }

    pub(super) fn take_unreported(&mut self) -> Option<Error> {
        self.unreported.take()
    }

    /// The peers that the close of `group`, or any close, waits for.
    pub(super) fn awaited(
        &self,
        cx: &Context,
        outgoing: &Outgoing,
        group: Option<GroupId>,
    ) -> RankSet {
        let mut peers = RankSet::default();
        for delivery in self.waiting.iter().filter(|it| group.is_none_or(|id| it.group == id)) {
            peers.merge(&delivery.owed(cx, outgoing));
        }
        peers
    }

    /// Starts a request that ends once what a group has sent so far is delivered.
    pub(super) fn start(
        &mut self,
        cx: &mut Context,
        id: GroupId,
        unclaimed: Unclaimed,
    ) -> RequestId {
        let request = cx.start(id, Work::Close, None);
        let Some(group) = cx.groups().get(id) else {
            cx.complete(request, Ok(Outcome::default()));
            return request;
        };
        let failure = group.failure().cloned();
        // A rank that aborts has itself given up what it sent.
        let is_given_up = failure.as_ref().is_some_and(|why| cx.is_own_abort(why));
        let delivery = Delivery {
            request,
            group: id,
            marks: if is_given_up { Vec::new() } else { group.sent().collect() },
            left: group.left().clone(),
            unclaimed,
            cutoff: failure.clone().map(|failure| (cx.now() + CLOSE_AFTER_FAILURE, failure)),
            failure,
            loss: None,
        };
        for rank in delivery.unconfirmed(cx) {
            if !cx.directory().is_on_this_host(rank) {
                cx.tell(rank, ChannelMessage::AckRequest);
            }
        }
        let now = cx.now();
        cx.timers().set(Timer::Close(request), now);
        self.waiting.push(delivery);
        request
    }

    pub(super) fn note_leave(&mut self, group: GroupId, peer: u32) {
        for delivery in self.waiting.iter_mut().filter(|delivery| delivery.group == group) {
            delivery.left.insert(peer);
        }
    }

    pub(super) fn note_failure(&mut self, cx: &mut Context, group: GroupId, failure: &Error) {
        for delivery in self.waiting.iter_mut().filter(|delivery| delivery.group == group) {
            delivery.failure.get_or_insert_with(|| failure.clone());
            delivery.cut_off(cx, cx.now() + CLOSE_AFTER_FAILURE, failure);
        }
    }

    /// Has the close of `group`, or every close, stop waiting at `time`.
    pub(super) fn cut_off(
        &mut self,
        cx: &mut Context,
        group: Option<GroupId>,
        time: Instant,
        why: Error,
    ) {
        let why = explain_refusal(cx, why);
        for delivery in self.waiting.iter_mut().filter(|it| group.is_none_or(|id| it.group == id)) {
            delivery.cut_off(cx, time, &why);
        }
    }

    /// Asks the kernel and the receivers about one close.
    pub(super) fn handle_timer(&self, cx: &mut Context, outgoing: &Outgoing, request: RequestId) {
        let Some(delivery) = self.waiting.iter().find(|it| it.request == request) else { return };
        let waited = cx.now() - cx.requests().clock(request).started();
        let next = cx.now() + waited.clamp(FIRST_DELIVERY_CHECK, LAST_DELIVERY_CHECK);
        let next = delivery.cutoff.as_ref().map_or(next, |(cutoff, _)| next.min(*cutoff));
        cx.timers().set(Timer::Close(request), next);
        for rank in delivery.unconfirmed(cx) {
            if let Some(peer) = cx.directory().peer_id(rank) {
                cx.net_mut().check_delivery(peer);
            }
        }
        if delivery.unclaimed == Unclaimed::HandOver {
            // Again each time, as a receiver may have had no room, or have withdrawn a receive.
            for rank in outgoing.receivers(Some(delivery.group)).iter() {
                cx.tell(rank, MailMessage::Collect(delivery.group));
            }
        }
    }

    /// Ends the closes that have nothing left to wait for.
    pub(super) fn advance(&mut self, cx: &mut Context, outgoing: &mut Outgoing) {
        self.waiting.retain_mut(|delivery| {
            let Some(result) = delivery.poll(cx, outgoing) else { return true };
            if cx.groups().is_final() && cx.requests().is_orphan(delivery.request) {
                self.unreported = self.unreported.take().or(result.as_ref().err().cloned());
            }
            cx.timers().stop(Timer::Close(delivery.request));
            cx.complete(delivery.request, result.map(|()| Outcome::default()));
            false
        });
    }
}

impl Delivery {
    fn cut_off(&mut self, cx: &mut Context, time: Instant, why: &Error) {
        if self.cutoff.as_ref().is_none_or(|(cutoff, _)| time < *cutoff) {
            self.cutoff = Some((time, why.clone()));
            cx.timers().set_by(Timer::Close(self.request), time);
        }
    }

    fn poll(&mut self, cx: &Context, outgoing: &mut Outgoing) -> Option<Result<(), Error>> {
        let cutoff = self.cutoff.take_if(|(time, _)| *time <= cx.now());
        self.settle_marks(cx, cutoff.is_some());
        let is_done = self.marks.is_empty() && outgoing.in_group(self.group).next().is_none();
        let late = match cutoff {
            _ if is_done => None,
            Some((_, why)) => Some(
                cx.error(CallFault::NotDelivered { why: &why, ranks: &self.owed(cx, outgoing) }),
            ),
            None => return None,
        };
        Some(outgoing.take_lost(self.group).or(self.loss.take()).or(late).map_or(Ok(()), Err))
    }

    fn settle_marks(&mut self, cx: &Context, is_last_look: bool) {
        // Stopping at the first that is on its way keeps each look short, however many peers there are.
        for index in (0..self.marks.len()).rev() {
            let (rank, mark) = self.marks[index];
            match self.fate(cx, rank, mark) {
                Fate::OnTheWay if is_last_look => continue,
                Fate::OnTheWay => return,
                Fate::Lost(why) if self.loss.is_none() => {
                    // The peer may have gone only because of a failure, which is then the cause.
                    let why = self.failure.as_ref().or(cx.groups().world_failure()).unwrap_or(why);
                    self.loss = Some(cx.error(CallFault::NotDelivered {
                        why,
                        ranks: &[rank].into_iter().collect(),
                    }));
                }
                Fate::Lost(_) | Fate::Settled => {}
            }
            self.marks.swap_remove(index);
        }
    }

    fn fate<'a>(&self, cx: &'a Context, rank: u32, mark: Mark) -> Fate<'a> {
        let delivered = cx.peer(rank).map_or(0, |peer| peer.delivered());
        if mark.is_within(delivered)
            || cx.departures().has_said_goodbye(rank)
            || self.left.contains(rank)
        {
            return Fate::Settled;
        }
        match cx.departures().why_gone(rank) {
            None => Fate::OnTheWay,
            // A process that has exited is in no collective any more.
            Some(why) if why.cause == Cause::PeerExited && mark.are_messages_within(delivered) => {
                Fate::Settled
            }
            Some(why) => Fate::Lost(why),
        }
    }

    fn unconfirmed(&self, cx: &Context) -> Vec<u32> {
        let is_on_the_way =
            |&&(rank, mark): &&(u32, Mark)| matches!(self.fate(cx, rank, mark), Fate::OnTheWay);
        self.marks.iter().filter(is_on_the_way).map(|&(rank, _)| rank).collect()
    }

    fn owed(&self, cx: &Context, outgoing: &Outgoing) -> RankSet {
        self.unconfirmed(cx)
            .into_iter()
            .chain(outgoing.receivers(Some(self.group)).iter())
            .collect()
    }
}

/// A receiver may no longer listen because the world has failed.
pub(super) fn explain_refusal(cx: &Context, why: Error) -> Error {
    match cx.groups().late_failure() {
        Some(failure) if why.cause == Cause::Refused => failure.clone().with_note(&why.summary),
        _ => why,
    }
}
