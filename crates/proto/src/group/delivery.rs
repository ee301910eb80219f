//! Makes a close wait until all that its group sent has reached the peers' hosts.
//!
//! A group notes where its frames end on each link. A peer's host has them once its kernel has
//! acknowledged that offset, which works for a stopped peer too, or once the peer has confirmed it,
//! which is quicker than a delayed acknowledgement. Offered messages must have been taken.

use std::time::{Duration, Instant};

use super::wire::Control;
use super::{Action, GroupId, Map, Node, Outcome, RequestId};
use crate::error::Phase;
use crate::{Cause, Error, RankSet};

/// How long the close of a failed group waits. It is longer than a delayed acknowledgement, and the
/// peers that take longer may be stopped for good.
const AFTER_FAILURE: Duration = Duration::from_millis(250);
/// No event tells of an acknowledgement, so the kernel is asked: at first this soon, then less often.
const FIRST_PROBE: Duration = Duration::from_millis(10);
const LAST_PROBE: Duration = Duration::from_secs(1);

/// Where a group's frames end, on the link to each peer.
#[derive(Default)]
pub(super) struct Marks(Map<u32, Mark>);

#[derive(Clone, Copy, Default)]
struct Mark {
    /// The end of its last frame, and that of its last message.
    end: u64,
    messages_end: u64,
}

/// The closes that are waiting.
#[derive(Default)]
pub(super) struct Deliveries(Vec<Delivery>);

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
    started: Instant,
    next_probe: Instant,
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

impl Marks {
    pub(super) fn note_collective(&mut self, peer: u32, end: u64) {
        let mark = self.0.entry(peer).or_default();
        mark.end = mark.end.max(end);
    }

    pub(super) fn note_message(&mut self, peer: u32, end: u64) {
        self.0.insert(peer, Mark { end, messages_end: end });
    }
}

impl Deliveries {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a group that has not failed is waiting.
    pub(super) fn any_healthy(&self) -> bool {
        self.0.iter().any(|delivery| delivery.failure.is_none())
    }

    pub(super) fn next_check(&self) -> Option<Instant> {
        let cutoffs = self.0.iter().filter_map(|delivery| Some(delivery.cutoff.as_ref()?.0));
        self.0.iter().map(|delivery| delivery.next_probe).chain(cutoffs).min()
    }

    pub(super) fn note_leave(&mut self, group: GroupId, peer: u32) {
        self.of(group).for_each(|delivery| delivery.left.insert(peer));
    }

    pub(super) fn note_failure(&mut self, group: GroupId, failure: &Error, now: Instant) {
        for delivery in self.of(group) {
            delivery.failure.get_or_insert_with(|| failure.clone());
            delivery.cut_off(now + AFTER_FAILURE, failure);
        }
    }

    /// Has the close of `group`, or every close, stop waiting at `time`.
    pub(super) fn cut_off(&mut self, group: Option<GroupId>, time: Instant, why: &Error) {
        let chosen = self.0.iter_mut().filter(|it| group.is_none_or(|group| it.group == group));
        chosen.for_each(|delivery| delivery.cut_off(time, why));
    }

    fn of(&mut self, group: GroupId) -> impl Iterator<Item = &mut Delivery> {
        self.0.iter_mut().filter(move |delivery| delivery.group == group)
    }
}

impl Delivery {
    fn cut_off(&mut self, time: Instant, why: &Error) {
        if self.cutoff.as_ref().is_none_or(|cutoff| time < cutoff.0) {
            self.cutoff = Some((time, why.clone()));
        }
    }
}

impl Node {
    /// Has `request` end once what an open group has sent so far is delivered.
    pub(super) fn start_delivery(&mut self, request: RequestId, id: GroupId, unclaimed: Unclaimed) {
        let Some(group) = self.groups.get(&id) else {
            return self.end_request(request, Ok(Outcome::default()));
        };
        // A rank that aborts has itself given up what it sent.
        let is_given_up = group.failure.as_ref().is_some_and(|why| self.is_own_abort(why));
        let marks = group.sent.0.iter().filter(|_| !is_given_up);
        let delivery = Delivery {
            request,
            group: id,
            marks: marks.map(|(&peer, &mark)| (peer, mark)).collect(),
            left: group.left.clone(),
            unclaimed,
            failure: group.failure.clone(),
            cutoff: group.failure.clone().map(|failure| (self.now + AFTER_FAILURE, failure)),
            started: self.now,
            next_probe: self.now,
            loss: None,
        };
        for peer in self.unconfirmed(&delivery).collect::<Vec<_>>() {
            if let Some((link, end)) =
                self.remote_link(peer).map(|(id, link)| (id, link.outbox.end()))
            {
                self.links.send(link, &Control::Confirm(end));
            }
        }
        self.deliveries.0.push(delivery);
    }

    pub(super) fn note_delivered(&mut self, peer: u32, offset: u64) {
        let peer = self.peers.entry(peer).or_default();
        peer.delivered = peer.delivered.max(offset);
    }

    /// Asks the kernel and the receivers about the closes whose turn it is.
    pub(super) fn probe_deliveries(&mut self) {
        for index in 0..self.deliveries.0.len() {
            let delivery = &mut self.deliveries.0[index];
            if self.now < delivery.next_probe {
                continue;
            }
            delivery.next_probe =
                self.now + (self.now - delivery.started).clamp(FIRST_PROBE, LAST_PROBE);
            let (group, unclaimed) = (delivery.group, delivery.unclaimed);
            for peer in self.unconfirmed(&self.deliveries.0[index]).collect::<Vec<_>>() {
                if let Some((link, _)) = self.remote_link(peer) {
                    self.links.act(Action::CheckDelivery(link));
                }
            }
            if unclaimed == Unclaimed::HandOver {
                // Again each time, as a receiver may have had no room, or have withdrawn a receive.
                for peer in self.offers.receivers(group).iter() {
                    self.tell(peer, &Control::Collect(group));
                }
            }
        }
    }

    /// Ends the closes that have nothing left to wait for.
    pub(super) fn advance_deliveries(&mut self) {
        if self.deliveries.is_empty() {
            return;
        }
        for mut delivery in std::mem::take(&mut self.deliveries.0) {
            self.settle_marks(&mut delivery);
            let is_done =
                delivery.marks.is_empty() && self.offers.in_group(delivery.group).next().is_none();
            let cutoff = delivery.cutoff.take_if(|cutoff| cutoff.0 <= self.now);
            if !is_done && cutoff.is_none() {
                self.deliveries.0.push(delivery);
                continue;
            }
            let owed = self.owed_by(&delivery);
            let late =
                cutoff.filter(|_| !owed.is_empty()).map(|(_, why)| self.not_delivered(&why, &owed));
            match self.offers.take_lost(delivery.group).or(delivery.loss).or(late) {
                Some(error) => self.fail_close(delivery.request, error),
                None => self.end_request(delivery.request, Ok(Outcome::default())),
            }
        }
    }

    /// The peers that the close of `group`, or any close, waits for.
    pub(super) fn undelivered(&self, group: Option<GroupId>) -> RankSet {
        let mut peers = RankSet::default();
        for delivery in self.deliveries.0.iter().filter(|it| group.is_none_or(|id| it.group == id))
        {
            peers.merge(&self.owed_by(delivery));
        }
        peers
    }

    fn settle_marks(&self, delivery: &mut Delivery) {
        let is_cut_off = delivery.cutoff.as_ref().is_some_and(|cutoff| cutoff.0 <= self.now);
        // Stopping at the first that is on its way keeps each look short, however many peers there are.
        for index in (0..delivery.marks.len()).rev() {
            let (peer, mark) = delivery.marks[index];
            match self.fate(delivery, peer, mark) {
                Fate::OnTheWay if is_cut_off => continue,
                Fate::OnTheWay => return,
                Fate::Lost(why) if delivery.loss.is_none() => {
                    // The peer may have gone only because of a failure, which is then the cause.
                    let why = delivery.failure.as_ref().or(self.world_failure()).unwrap_or(why);
                    delivery.loss = Some(self.not_delivered(why, &[peer].into_iter().collect()));
                }
                Fate::Lost(_) | Fate::Settled => {}
            }
            delivery.marks.swap_remove(index);
        }
    }

    fn fate(&self, delivery: &Delivery, rank: u32, mark: Mark) -> Fate<'_> {
        let Some(peer) = self.peers.get(&rank) else { return Fate::Settled };
        let delivered = match self.existing_link(rank) {
            // A Unix socket's bytes are with the peer as soon as they are written.
            Some((_, link)) if self.is_on_this_host(rank) => link.outbox.written(),
            _ => peer.delivered,
        };
        if delivered >= mark.end || peer.said_goodbye || delivery.left.contains(rank) {
            return Fate::Settled;
        }
        match &peer.gone {
            None => Fate::OnTheWay,
            // A process that has exited is in no collective any more.
            Some(why) if why.cause == Cause::PeerExited && delivered >= mark.messages_end => {
                Fate::Settled
            }
            Some(why) => Fate::Lost(why),
        }
    }

    fn unconfirmed(&self, delivery: &Delivery) -> impl Iterator<Item = u32> {
        let marks = delivery.marks.iter();
        let marks = marks
            .filter(|&&(peer, mark)| matches!(self.fate(delivery, peer, mark), Fate::OnTheWay));
        marks.map(|&(peer, _)| peer)
    }

    fn owed_by(&self, delivery: &Delivery) -> RankSet {
        let mut peers = self.offers.receivers(delivery.group);
        self.unconfirmed(delivery).for_each(|peer| peers.insert(peer));
        peers
    }

    fn not_delivered(&self, why: &Error, peers: &RankSet) -> Error {
        let (me, verb) = (self.me.id.rank, if peers.len() == 1 { "has" } else { "have" });
        let note = format!(
            "as far as rank {me} knows, {} {verb} not taken the last bytes that it sent",
            peers.named()
        );
        why.clone().with_note(note).with_phase(Phase::Close)
    }
}
