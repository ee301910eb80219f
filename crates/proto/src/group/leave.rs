//! Closing groups, and leaving the job in a way that harms no call that this rank took part in.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::buffer::Buffer;
use super::link::{Link, Role, State};
use super::node::Group;
use super::request::{Request, Work};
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
    /// Closes one handle to a group. Its requests fail, but what it has sent is still delivered.
    pub fn release(&mut self, id: GroupId) {
        let Some(group) = self.groups.get_mut(&id).filter(|group| group.handles > 0) else {
            return;
        };
        group.handles -= 1;
        match (group.handles, group.is_kept) {
            (0, _) => self.clear_group(id, &closed_in_flight()),
            (1, true) => return self.end_calls_of_kept(id),
            _ => return,
        }
        let Some(group) = self.groups.remove(&id) else { return };
        if let (Some(members), None) = (&group.members, &group.failure) {
            let linked = self.peers.iter().filter(|(rank, _)| members.rank_of(**rank).is_some());
            for link in linked.filter_map(|(_, peer)| peer.link) {
                self.links.send(link, &Control::Leave(id));
            }
        }
        if id == GroupId::WORLD && group.failure.is_none() {
            self.closed.world = Some(ClosedWorld { left: group.left, failure: None });
        }
        self.closed.insert(id, group.failure);
        for subset in group.subsets {
            self.groups.entry(subset).and_modify(|subset| subset.is_kept = false);
            self.release(subset);
        }
    }

    /// Ends the calls of a group that the caller has closed, and may open again.
    fn end_calls_of_kept(&mut self, id: GroupId) {
        for request in self.requests.select(|request| request.group == id && !request.orphan) {
            match self.requests[request].work {
                Work::Receive(_) => self.fail_receive(request, closed_in_flight()),
                Work::Send { offer } => self.buffer_offer(offer),
                _ => {}
            }
        }
        let suspended = self.groups.get(&id).and_then(|group| group.calls.suspended);
        let is_awaited = |(call, request): (_, &Request)| {
            request.group == id && !request.orphan && Some(call) != suspended
        };
        // Other ranks are in it, and this one's next call would have the wrong number.
        if self.requests.pending().any(is_awaited) {
            self.abort(id, "it closed the group during a collective");
        }
    }

    /// Closes every group, delivers what was sent, and says goodbye. The request fails if something
    /// could not be delivered. After it, the driver drops the links that are left.
    pub fn leave(&mut self) -> RequestId {
        let last_closed = self.closed.order.back().and_then(|&id| self.closed.get(id));
        let failed = self.groups.values().any(|group| group.failure.is_some())
            || last_closed.is_some_and(|failure| failure.is_some());
        while let Some((&id, _)) = self.groups.iter().find(|(_, group)| group.handles > 0) {
            self.release(id);
        }
        let request = self.add_request(GroupId::WORLD, Work::Leave, Buffer::default());
        let hurried = failed && !self.must_deliver();
        self.leaving =
            Some(Leaving { request, step: Step::Flush, until: None, hurried, failure: None });
        self.advance_leave();
        request
    }

    /// Whether [`Node::leave`] has been called.
    pub fn is_leaving(&self) -> bool {
        self.leaving.is_some()
    }

    /// Has the leave end soon. It fails with `why` if something is still undelivered.
    pub fn hurry_leave(&mut self, why: Error) {
        let Some(leaving) = &mut self.leaving else { return };
        (leaving.hurried, leaving.until) = (true, Some(self.now + HURRY));
        if self.must_deliver() {
            self.give_up_flush(why);
        }
        self.advance_leave();
    }

    /// The close is at its deadline, and goes on with something undelivered.
    pub(super) fn give_up_flush(&mut self, why: Error) {
        let why = match self.closed.late_failure() {
            // The receiver no longer listens because the world has failed.
            Some(failure) if why.cause == Cause::Refused => failure.clone().with_note(&why.summary),
            _ => why,
        };
        if let Some(leaving) = self.leaving.as_mut().filter(|leaving| leaving.step == Step::Flush) {
            (leaving.until, leaving.failure) = (Some(self.now), Some(why.with_phase(Phase::Close)));
        }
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
        while let Some(Leaving { step, until, hurried, request, .. }) = self.leaving {
            let busy = match step {
                Step::Flush => !self.offers.is_empty() || self.links.iter().any(|(_, l)| owes(l)),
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
            let Some(leaving) = &mut self.leaving else { return };
            (leaving.step, leaving.until) = (next, soon);

            if next == Step::Gone {
                let result = leaving.failure.take().map_or(Ok(Outcome::default()), Err);
                self.end_request(request, result);
            }
        }
    }

    /// Whether something is undelivered that a group which has not failed counts on. What a failed
    /// one has left behind may be for a rank that is stopped for good.
    fn must_deliver(&self) -> bool {
        let is_healthy = |group| self.closed.get(group).is_none_or(Option::is_none);
        let waits = |link: &Link| owes(link) && link.outbox.last_group().is_some_and(is_healthy);
        !self.offers.is_empty() || self.links.iter().any(|(_, link)| waits(link))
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

    pub(super) fn unflushed_peers(&self) -> Vec<u32> {
        let linked =
            self.links.iter().filter(|(_, link)| owes(link)).map(|(_, link)| link.peer.rank);
        let mut ranks: Vec<u32> = linked.chain(self.offers.peers()).collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    pub(super) fn handle_watch(&mut self, from: u32, group: GroupId) {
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
        let Some(group) = self.group_that_ends(id) else { return };
        group.left.insert(from);
        for request in self.requests.select(|request| request.group == id) {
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
        let summary = format!("rank {rank} has closed its groups");
        self.peer_left(rank, Error::new(Cause::PeerExited, summary).with_peer(self.party(rank)));
    }

    /// Nothing more will come from `rank`, and it will take nothing more.
    pub(super) fn peer_left(&mut self, rank: u32, why: Error) {
        self.drop_offers(|_, peer| peer == rank, &why);
        self.inquiries.peer_left(rank, self.now);
        let peer = self.peers.entry(rank).or_default();
        (peer.gone, peer.unlinked, self.any_gone) = (Some(why), true, true);
        // If it is only out of someone's reach, it should hear that, and not just see us hang up.
        if let Some(link) = peer.link.take() {
            self.links.wind_up(link);
        }
        for request in self.requests.select(|_| true) {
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
