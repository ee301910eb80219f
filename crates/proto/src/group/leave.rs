//! Closing groups, and leaving the job in a way that harms no call that this rank took part in.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::buffer::Buffer;
use super::delivery::Unclaimed;
use super::link::{Link, Role, State};
use super::node::Group;
use super::request::Work;
use super::wire::Control;
use super::{GroupId, LinkId, Map, Node, Outcome, RequestId};
use crate::error::Phase;
use crate::{Cause, Error, RankSet};

/// How many closed groups are remembered, to answer peers that are still in them.
const REMEMBERED: usize = 4096;
/// How long to wait for peers to close their end, once they have all that we sent.
const DRAIN: Duration = Duration::from_secs(1);
/// How long each step may take after a failure, when the peers may be dead or stopped.
const HURRY: Duration = Duration::from_millis(30);

/// The groups that we closed last, each with the failure that it had.
#[derive(Default)]
pub(super) struct Closed {
    failures: Map<GroupId, Option<Error>>,
    order: VecDeque<GroupId>,
    /// The last groups that a peer left or failed, and that we had not made. We may be about to make
    /// such a group, or have closed it too long ago to remember.
    heard_of: VecDeque<GroupId>,
    /// There once we have closed the world in good health.
    pub world: Option<ClosedWorld>,
}

/// The world goes on without us, and our links may be the only way between its other ranks.
pub(super) struct ClosedWorld {
    /// The others that have closed it, whose death would not fail it.
    pub left: RankSet,
    /// What has failed it since. We still deliver what we sent, as our caller was told nothing.
    pub failure: Option<Error>,
}

pub(super) struct Leaving {
    request: RequestId,
    step: Step,
    /// When to go on to the next step, done or not.
    until: Option<Instant>,
    hurried: bool,
    /// Why the flush has been cut short, which fails the leave if something is undelivered.
    cut_short_by: Option<Error>,
    failure: Option<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
enum Step {
    Flush,
    /// The tree hears last, so it never says that we left while our messages are on their way.
    DirectLinks,
    TreeLinks,
    Gone,
}

impl Closed {
    pub(super) fn get(&self, id: GroupId) -> Option<&Option<Error>> {
        self.failures.get(&id)
    }

    pub(super) fn late_failure(&self) -> Option<&Error> {
        self.world.as_ref()?.failure.as_ref()
    }

    fn insert(&mut self, id: GroupId, failure: Option<Error>) {
        if self.order.len() == REMEMBERED {
            self.order.pop_front().and_then(|oldest| self.failures.remove(&oldest));
        }
        self.order.push_back(id);
        self.failures.insert(id, failure);
    }
}

impl Leaving {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.until.filter(|_| self.step != Step::Gone)
    }
}

impl Node {
    /// Closes one handle to a group. Its requests fail. The request that this returns ends once all
    /// that the group has sent has reached the peers' hosts, and fails if that is not known.
    pub fn close(&mut self, group: GroupId) -> RequestId {
        let request = self.start_close(group, Unclaimed::HandOver);
        self.probe_deliveries();
        self.advance_leave();
        request
    }

    fn start_close(&mut self, group: GroupId, unclaimed: Unclaimed) -> RequestId {
        // Other ranks may be finishing a collective with the share that we gave.
        let running = self.groups.get(&group).and_then(|group| group.calls.running());
        if let Some(running) = running {
            self.mark_collective(running);
        }
        let request = self.add_request(group, Work::Close, Buffer::default());
        self.start_delivery(request, group, unclaimed);
        self.release(group);
        request
    }

    /// Drops one handle to a group, with no wait for what it has sent.
    pub(super) fn release(&mut self, id: GroupId) {
        let Some(group) = self.groups.get_mut(&id).filter(|group| group.handles > 0) else {
            return;
        };
        group.handles -= 1;
        match (group.handles, group.is_kept) {
            (0, _) => self.remove_group(id),
            (1, true) => self.end_calls_of_kept(id),
            _ => {}
        }
    }

    fn remove_group(&mut self, id: GroupId) {
        self.clear_group(id, &closed_in_flight());
        let Some(group) = self.groups.remove(&id) else { return };
        if let (Some(members), None) = (&group.members, &group.failure) {
            for (_, peer) in
                self.peers.iter_mut().filter(|(rank, _)| members.rank_of(**rank).is_some())
            {
                if let Some(link) = peer.link.and_then(|link| self.links.writer(link)) {
                    link.outbox.push_control(&Control::Leave(id));
                    peer.last_leave = link.outbox.end();
                }
            }
        }
        if id == GroupId::WORLD && group.failure.is_none() {
            self.closed.world = Some(ClosedWorld { left: group.left, failure: None });
        }
        self.closed.insert(id, group.failure);
        for subset in group.subsets {
            if self.groups.get_mut(&subset).is_some_and(|it| std::mem::take(&mut it.is_kept)) {
                self.release(subset);
            }
        }
    }

    /// Ends the calls of a group that the caller has closed, and may open again.
    fn end_calls_of_kept(&mut self, id: GroupId) {
        let suspended = self.groups.get(&id).and_then(|group| group.calls.suspended);
        let mut is_in_collective = false;
        for request in self.requests.pending_in(id) {
            if !self.requests.is_pending(request) || self.requests[request].orphan {
                continue;
            }
            match self.requests[request].work {
                Work::Receive(_) => self.fail_receive(request, closed_in_flight()),
                Work::Watch { .. } => self.end_request(request, Err(closed_in_flight())),
                Work::Send { offer } => self.close_send(offer, &closed_in_flight()),
                Work::Collective(_) => is_in_collective |= Some(request) != suspended,
                Work::Join | Work::Agreement | Work::Close | Work::Leave => {}
            }
        }
        // Other ranks are in it, and this one's next call would have the wrong number.
        if is_in_collective {
            self.abort(id, "it closed the group during a collective");
        }
        if self.out_of_reach(id, self.ancestors(id)).is_some() {
            self.remove_group(id);
        }
    }

    /// Closes every group, delivers what was sent, and says goodbye. The request fails if something
    /// could not be delivered. After it, the driver drops the links that are left.
    pub fn leave(&mut self) -> RequestId {
        let last_closed = self.closed.order.back().and_then(|&id| self.closed.get(id));
        let failed = self.groups.values().any(|group| group.failure.is_some())
            || last_closed.is_some_and(|failure| failure.is_some());
        let mut closes = Vec::new();
        for id in self.groups.keys().copied().collect::<Vec<_>>() {
            while self.groups.get(&id).is_some_and(|it| it.handles > usize::from(it.is_kept)) {
                closes.push(self.start_close(id, Unclaimed::Await));
            }
        }
        // The leave waits for them all, under one deadline.
        closes.into_iter().for_each(|close| self.abandon(close));
        let request = self.add_request(GroupId::WORLD, Work::Leave, Buffer::default());
        let (step, hurried) =
            (Step::Flush, failed && self.offers.is_empty() && !self.deliveries.any_healthy());
        self.leaving = Some(Leaving {
            request,
            step,
            until: None,
            hurried,
            cut_short_by: None,
            failure: None,
        });
        self.probe_deliveries();
        self.advance_leave();
        request
    }

    /// Whether [`Node::leave`] has been called.
    pub fn is_leaving(&self) -> bool {
        self.leaving.is_some()
    }

    /// Has a close, or the leave, end soon. It fails with `why` if something is still undelivered.
    pub fn hurry(&mut self, id: RequestId, why: Error) {
        if !self.requests.is_pending(id) {
            return;
        }
        match (&self.requests[id].work, &mut self.leaving) {
            (Work::Leave, Some(leaving)) => {
                (leaving.hurried, leaving.until) = (true, Some(self.now + HURRY));
                self.give_up_flush(self.now + HURRY, why);
            }
            _ => self.cut_off_closes(Some(self.requests[id].group), self.now + HURRY, why),
        }
    }

    /// Has the leave go on at `time`, whatever is undelivered then.
    pub(super) fn give_up_flush(&mut self, time: Instant, why: Error) {
        let why = self.explain_refusal(why);
        if let Some(leaving) = self.leaving.as_mut().filter(|leaving| leaving.step == Step::Flush) {
            (leaving.until, leaving.cut_short_by) = (Some(time), Some(why.clone()));
            self.cut_off_closes(None, time, why);
        }
    }

    pub(super) fn cut_off_closes(&mut self, group: Option<GroupId>, time: Instant, why: Error) {
        let why = self.explain_refusal(why);
        self.deliveries.cut_off(group, time, &why);
    }

    /// A receiver may no longer listen because the world has failed.
    fn explain_refusal(&self, why: Error) -> Error {
        match self.closed.late_failure() {
            Some(failure) if why.cause == Cause::Refused => failure.clone().with_note(&why.summary),
            _ => why,
        }
    }

    /// Ends a close that has not delivered everything. If it is part of the leave, that fails.
    pub(super) fn fail_close(&mut self, id: RequestId, error: Error) {
        if let Some(leaving) = self.leaving.as_mut().filter(|_| self.requests[id].orphan) {
            leaving.failure.get_or_insert_with(|| error.clone());
        }
        self.end_request(id, Err(error));
    }

    /// Whether the peer's host may lack a `Leave` of ours. If our socket closed before it had that,
    /// the peer would take us for crashed, and fail a group that we closed in good health.
    pub fn is_leave_on_its_way(&self, rank: u32) -> bool {
        self.peers.get(&rank).is_some_and(|peer| peer.delivered < peer.last_leave)
    }

    /// A rank that dials us too late must not take the end of its link for a crash.
    pub(super) fn greet_while_leaving(&mut self, id: LinkId) {
        if self.leaving.as_ref().is_some_and(|leaving| leaving.step > Step::Flush) {
            self.say_goodbye_on(id);
        }
    }

    /// Whether it has said goodbye to the tree, so that it passes nothing on.
    pub fn has_said_goodbye(&self) -> bool {
        self.leaving.as_ref().is_some_and(|leaving| leaving.step >= Step::TreeLinks)
    }

    pub(super) fn advance_leave(&mut self) {
        self.advance_deliveries();
        while let Some(Leaving { step, until, hurried, request, .. }) = self.leaving {
            let busy = match step {
                Step::Flush => self.must_deliver() || self.links.iter().any(|(_, l)| owes(l)),
                Step::Gone => return,
                _ => self.links.iter().any(|(_, link)| link.state == State::Draining),
            };
            let soon = Some(self.now + if hurried { HURRY } else { DRAIN });
            if busy && until.is_none_or(|until| self.now < until) {
                if until.is_none() && !self.must_deliver() {
                    self.leaving.iter_mut().for_each(|leaving| leaving.until = soon);
                }
                return;
            }

            let next = match step {
                Step::Flush => Step::DirectLinks,
                Step::DirectLinks => Step::TreeLinks,
                _ => Step::Gone,
            };
            self.say_goodbye(next);
            let is_undelivered = step == Step::Flush && self.must_deliver();
            let Some(leaving) = &mut self.leaving else { return };
            (leaving.step, leaving.until) = (next, soon);
            if is_undelivered && leaving.failure.is_none() {
                leaving.failure =
                    leaving.cut_short_by.take().map(|why| why.with_phase(Phase::Close));
            }

            if next == Step::Gone {
                let result = leaving.failure.take().map_or(Ok(Outcome::default()), Err);
                self.end_request(request, result);
            }
        }
    }

    fn must_deliver(&self) -> bool {
        !self.offers.is_empty() || !self.deliveries.is_empty()
    }

    fn say_goodbye(&mut self, step: Step) {
        for id in self.links.select(|link| link.role != Role::Tree || step >= Step::TreeLinks) {
            self.say_goodbye_on(id);
        }
    }

    fn say_goodbye_on(&mut self, id: LinkId) {
        match self.links.writer(id) {
            Some(link) if link.state == State::Dialling => self.unlink(id),
            Some(link) => {
                link.outbox.push_control(&Control::Goodbye);
                link.state = State::Draining;
            }
            None => {}
        }
    }

    pub(super) fn unflushed_peers(&self) -> RankSet {
        let linked =
            self.links.iter().filter(|(_, link)| owes(link)).map(|(_, link)| link.peer.rank);
        let mut ranks = self.undelivered(None);
        linked.chain(self.offers.peers()).for_each(|rank| ranks.insert(rank));
        ranks
    }

    pub(super) fn handle_watch(&mut self, from: u32, group: GroupId, ancestors: &[GroupId]) {
        // The asker has made a group that we no longer can, and would wait for us for ever.
        if self.out_of_reach(group, ancestors).is_some() {
            self.groups.entry(group).or_default();
            self.remove_group(group);
        }
        match self.closed.get(group).cloned() {
            Some(Some(error)) => self.tell(from, &Control::Fail { group, error, dead: None }),
            Some(None) => self.tell(from, &Control::Leave(group)),
            // We will never make it, and our goodbye may wait long for a rank that is stopped.
            None if self.is_leaving() => self.tell(from, &Control::Leave(group)),
            None => {}
        }
    }

    pub(super) fn handle_leave(&mut self, from: u32, id: GroupId) {
        if let (GroupId::WORLD, Some(world)) = (id, &mut self.closed.world) {
            world.left.insert(from);
        }
        self.deliveries.note_leave(id, from);
        let Some(group) = self.group_that_ends(id) else { return };
        group.left.insert(from);
        for request in self.requests.pending_in(id) {
            self.check_leavers(request);
        }
    }

    /// Like [`receiving`](Node::receiving), for a peer's last word in a group. Nothing else would
    /// drop what that leaves behind of a group that we have forgotten.
    pub(super) fn group_that_ends(&mut self, id: GroupId) -> Option<&mut Group> {
        let group = self.receiving(id).ok()??;
        let is_made = id == GroupId::WORLD || group.members.is_some();
        if !is_made && !std::mem::replace(&mut group.is_queued, true) {
            self.closed.heard_of.push_back(id);
        }
        let is_full = self.closed.heard_of.len() > REMEMBERED;
        if let Some(oldest) = self.closed.heard_of.pop_front_if(|_| is_full)
            && let Some(group) = self.groups.get_mut(&oldest)
        {
            group.is_queued = false;
            if group.is_only_heard_of() {
                self.groups.remove(&oldest);
            }
        }
        self.receiving(id).ok()?
    }

    pub(super) fn handle_goodbye(&mut self, id: LinkId) {
        let Some((rank, spare)) = self.links.get(id).map(|link| (link.peer.rank, link.spare))
        else {
            return;
        };
        self.unlink(id);
        if !spare {
            self.peer_said_goodbye(rank);
        }
    }

    pub(super) fn peer_said_goodbye(&mut self, rank: u32) {
        self.peers.entry(rank).or_default().said_goodbye = true;
        let summary = format!("rank {rank} has closed its groups");
        self.peer_left(rank, Error::new(Cause::PeerExited, summary).with_peer(self.party(rank)));
    }

    /// Nothing more will come from `rank`, and it will take nothing more.
    pub(super) fn peer_left(&mut self, rank: u32, why: Error) {
        if self.peers.get(&rank).is_some_and(|peer| peer.said_goodbye) {
            self.drop_offers(self.offers_to(rank), &why);
        } else {
            // Our own abort would count the offers as given up, though their groups may be healthy.
            let earlier = self.world_failure().filter(|failure| !self.is_own_abort(failure));
            self.lose_offers(self.offers_to(rank), &earlier.unwrap_or(&why).clone());
        }
        self.inquiries.peer_left(rank, self.now);
        let peer = self.peers.entry(rank).or_default();
        (peer.gone, peer.unlinked, self.any_gone) = (Some(why), true, true);
        // If it is only out of someone's reach, it should hear that, and not just see us hang up.
        if let Some(link) = peer.link.take() {
            self.links.wind_up(link);
        }
        self.agree_without(rank);
        for request in self.requests.pending() {
            self.check_leavers(request);
        }
    }

    pub(super) fn has_left(&self, group: GroupId, rank: u32) -> bool {
        self.groups.get(&group).is_some_and(|group| group.left.contains(rank)) || self.is_gone(rank)
    }

    /// The error of a `call` that needs a rank which has left.
    pub(super) fn leaver(&self, rank: u32, call: &str) -> Error {
        let (local, peer) = (self.local_party(), self.party(rank));
        let summary = format!("{peer} has left the group, and {local} needs it for {call}");
        let mut error = Error::new(Cause::PeerExited, summary)
            .with_phase(Phase::Call)
            .with_likely(
                "it made fewer calls than the others, or closed the group on an error of its own",
            )
            .with_advice(format!("read rank {rank}'s own output"))
            .with_local(local)
            .with_peer(peer);
        if let Some(gone) = self.peers.get(&rank).and_then(|peer| peer.gone.as_ref()) {
            error.evidence = gone.evidence.clone();
        }
        if error.evidence.notes.is_empty() { self.add_last_words(rank, error) } else { error }
    }
}

fn closed_in_flight() -> Error {
    Error::invalid("the group was closed while this call was in flight")
}

/// Whether the link still holds something that its peer must get.
fn owes(link: &Link) -> bool {
    link.needed && link.has_output()
}
