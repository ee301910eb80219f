//! What a component of a rank works with: it sends, completes requests and fails groups through this.
//!
//! A component never calls another that is above it. What it sets off is queued as an [`Event`], and
//! one loop in the node drains the queue, so nothing is ever re-entered.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::buffer::{Buffer, BufferId, Memory};
use super::directory::Directory;
use super::fault::{CallFault, Fault, Misuse};
use super::ids::{GroupId, PeerId, RequestId};
use super::limits::MAX_EARLY;
use super::membership::{Departures, Groups};
use super::net::{Net, Peer, Sender};
use super::request::{Outcome, Requests, WaitClock, Work};
use super::timer::{Timer, Timers};
use super::wire::{Control, Violation};
use crate::memory::Headroom;
use crate::{Cause, Error, Result};

pub(super) struct Context {
    net: Net,
    requests: Requests,
    groups: Groups,
    departures: Departures,
    events: VecDeque<Event>,
    headroom: Headroom,
    /// What the frames cost that are kept for calls which this rank has not made yet.
    early_bytes: usize,
}

/// Something that a component has set off, and that is not its own to finish.
pub(super) enum Event {
    /// The group's failure is on record, and has yet to be spread. `dead` is the rank whose loss it is.
    Failed {
        group: GroupId,
        dead: Option<u32>,
    },
    /// A group that had failed before we made it must now tell its other members.
    Announce(GroupId),
    Violation(PeerId, Violation),
    /// The allgather of a split has finished.
    Split(RequestId),
    /// The first barrier of a group that `parent` is shrunk to has finished.
    Shrunk {
        request: RequestId,
        parent: GroupId,
    },
    /// A group has failed because a rank stalled.
    Stalled(Error),
    /// Drop a handle that the caller never got.
    Release(GroupId),
    /// A request has waited for its whole timeout.
    TimedOut {
        request: RequestId,
        serial: u64,
        error: Error,
    },
}

impl Context {
    pub(super) fn new(net: Net) -> Self {
        Self {
            net,
            requests: Requests::default(),
            groups: Groups::new(),
            departures: Departures::default(),
            events: VecDeque::new(),
            headroom: Headroom::default(),
            early_bytes: 0,
        }
    }

    // The records.

    pub(super) fn net(&self) -> &Net {
        &self.net
    }

    pub(super) fn net_mut(&mut self) -> &mut Net {
        &mut self.net
    }

    pub(super) fn requests(&self) -> &Requests {
        &self.requests
    }

    pub(super) fn requests_mut(&mut self) -> &mut Requests {
        &mut self.requests
    }

    pub(super) fn groups(&self) -> &Groups {
        &self.groups
    }

    pub(super) fn groups_mut(&mut self) -> &mut Groups {
        &mut self.groups
    }

    pub(super) fn departures(&self) -> &Departures {
        &self.departures
    }

    pub(super) fn departures_mut(&mut self) -> &mut Departures {
        &mut self.departures
    }

    pub(super) fn directory(&self) -> &Directory {
        self.net.directory()
    }

    pub(super) fn timers(&mut self) -> &mut Timers {
        self.net.timers_mut()
    }

    /// This process's world rank. All ranks outside `Members` are world ranks.
    pub(super) fn rank(&self) -> u32 {
        self.directory().rank()
    }

    pub(super) fn now(&self) -> Instant {
        self.net.timers().now()
    }

    pub(super) fn timeout(&self) -> Option<Duration> {
        self.net.patience().timeout
    }

    /// The world rank of a peer that the caller has named.
    pub(super) fn world_rank(&self, group: GroupId, rank: u32) -> Result<u32> {
        let members = self.groups.usable(group)?;
        match members.size() {
            size if rank < size => Ok(members.world_rank(rank)),
            size => Err(Misuse::NoSuchRank { rank, size }.into()),
        }
    }

    pub(super) fn has_left(&self, group: GroupId, rank: u32) -> bool {
        self.groups.get(group).is_some_and(|group| group.left().contains(rank))
            || self.departures.is_gone(rank)
    }

    // Memory.

    pub(super) fn headroom(&mut self) -> &mut Headroom {
        &mut self.headroom
    }

    pub(super) fn memory(&mut self, buffer: BufferId) -> &mut Memory {
        &mut self.net.buffers_mut()[buffer]
    }

    /// Stops using the caller's memory, by copying it.
    pub(super) fn detach(&mut self, buffer: BufferId) -> Result<()> {
        self.net.buffers_mut()[buffer].buffer_mut().detach(&mut self.headroom)
    }

    /// Accounts for a frame that is kept until its call is made.
    pub(super) fn hold_early(&mut self, len: usize) -> Result<(), Violation> {
        self.early_bytes += cost(len);
        if self.early_bytes <= MAX_EARLY {
            Ok(())
        } else {
            Err(Violation("too much ahead of time"))
        }
    }

    pub(super) fn release_early(&mut self, len: usize) {
        self.early_bytes -= cost(len);
    }

    // Sending.

    pub(super) fn peer(&self, rank: u32) -> Option<Peer<'_>> {
        self.net.peer(self.directory().peer_id(rank)?)
    }

    /// Where to queue something for `rank`, unless it has gone.
    pub(super) fn sender(&mut self, rank: u32) -> Option<&mut Sender> {
        self.net.sender(self.net.directory().peer_id(rank)?)
    }

    /// Like `sender`, with room made for a frame of `len` bytes.
    pub(super) fn sender_with_room(
        &mut self,
        rank: u32,
        len: usize,
    ) -> Result<Option<&mut Sender>> {
        let Some(sender) =
            self.net.directory().peer_id(rank).and_then(|peer| self.net.sender(peer))
        else {
            return Ok(None);
        };
        sender.reserve(len, &mut self.headroom).map(|()| Some(sender))
    }

    /// Sends a message that the rank can do without.
    pub(super) fn tell(&mut self, rank: u32, message: impl Into<Control>) {
        if let Some(sender) = self.sender(rank) {
            sender.push_control(&message.into());
        }
    }

    /// Sends a message that the rank must get, so that having no route to it is a failure.
    pub(super) fn deliver(&mut self, rank: u32, message: impl Into<Control>) {
        if let Some(sender) = self.sender(rank) {
            sender.push_control(&message.into());
            sender.mark_needed();
        }
    }

    /// Stops all use of a buffer on the channel to `rank`.
    pub(super) fn stop_sending(&mut self, rank: u32, buffer: BufferId) {
        if let Some(peer) = self.directory().peer_id(rank) {
            self.net.release(peer, buffer);
        }
    }

    // Requests.

    pub(super) fn start(
        &mut self,
        group: GroupId,
        work: Work,
        buffer: Option<BufferId>,
    ) -> RequestId {
        let clock = match work {
            Work::Watch { .. } => WaitClock::endless(self.now()),
            _ => WaitClock::new(self.now(), self.timeout()),
        };
        let id = self.requests.insert(group, work, buffer, clock);
        // Other ranks depend on these, whether or not anyone waits for them here.
        if !matches!(work, Work::Collective { .. } | Work::Receive { .. } | Work::Send { .. }) {
            self.start_clock(id);
        }
        id
    }

    pub(super) fn start_clock(&mut self, id: RequestId) {
        let now = self.now();
        self.requests.clock_mut(id).start(now);
        self.schedule_check(id);
    }

    pub(super) fn stop_clock(&mut self, id: RequestId) {
        let now = self.now();
        self.requests.clock_mut(id).stop(now);
    }

    pub(super) fn schedule_check(&mut self, id: RequestId) {
        if let Some(time) = self.requests.clock(id).next_check(self.now()) {
            self.timers().set_by(Timer::Request(id), time);
        }
    }

    /// Gives a request its result. Whatever else refers to it must be gone.
    pub(super) fn complete(&mut self, id: RequestId, result: Result<Outcome>) {
        self.timers().stop(Timer::Request(id));
        self.requests.end(id, result);
        if self.requests.is_orphan(id) {
            self.discard(id);
        }
    }

    /// Spends a request. Returns its buffer, and its result if it has one.
    pub(super) fn take(&mut self, id: RequestId) -> (Buffer, Option<Result<Outcome>>) {
        if self.requests.is_pending(id) {
            self.timers().stop(Timer::Request(id));
        }
        let buffer = self.requests.buffer(id).map(|buffer| self.net.buffers_mut().remove(buffer));
        (buffer.unwrap_or_default(), self.requests.remove(id))
    }

    /// Drops a request, and closes any group or connection that it has made.
    pub(super) fn discard(&mut self, id: RequestId) {
        let (_, Some(Ok(Outcome { group, ticket, .. }))) = self.take(id) else { return };
        self.events.extend(group.map(|(group, _)| Event::Release(group)));
        if let Some(ticket) = ticket {
            self.net.close_link(ticket);
        }
    }

    /// The call, as errors name it.
    pub(super) fn describe(&self, id: RequestId) -> String {
        let call = match self.requests.work(id) {
            Work::Join => "join".into(),
            Work::Collective { number, call } => format!("{call} (collective {})", number + 1),
            Work::Receive { tag, .. } => format!("recv with tag {tag}"),
            Work::Send { .. } => "send".into(),
            Work::Watch { .. } => "watch".into(),
            Work::Connect { .. } => "connect".into(),
            Work::Agreement => "shrink".into(),
            Work::Close | Work::Leave => "close".into(),
        };
        let group = self.requests.group(id);
        match self.groups.members(group) {
            Ok(members) if group != GroupId::WORLD => {
                format!("{call} in a subgroup of {} ranks", members.size())
            }
            _ => call,
        }
    }

    // Failing.

    pub(super) fn error(&self, fault: impl Fault) -> Error {
        fault.into_error(self.directory())
    }

    /// Fails a group on every rank, unless it has failed already. From here on it takes no frame and
    /// no call, and its requests end once the caller has returned to the node.
    pub(super) fn fail(&mut self, group: GroupId, error: Error) {
        if self.groups.set_failure(group, &error) {
            self.raise(Event::Failed { group, dead: None });
        }
    }

    pub(super) fn abort(&mut self, group: GroupId, reason: &str) {
        self.fail(group, self.error(CallFault::Aborted(reason)));
    }

    /// Aborts a group, which we may not have made yet, because something of it cannot be kept.
    pub(super) fn abort_for_lack_of_memory(&mut self, group: GroupId, why: &Error) {
        if self.groups.admit_ending(group) {
            self.abort(group, &format!("it has no memory for what it was sent: {}", why.summary));
        }
    }

    pub(super) fn is_own_abort(&self, failure: &Error) -> bool {
        failure.cause == Cause::Aborted && failure.ranks.contains(self.rank())
    }

    pub(super) fn raise(&mut self, event: Event) {
        self.events.push_back(event);
    }

    pub(super) fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The error of a `call` that needs a rank which has left the group.
    pub(super) fn left_error(&self, group: GroupId, rank: u32, call: &str) -> Error {
        let mut error = self.error(CallFault::Left { rank, call });
        if let Some(gone) = self.departures.why_gone(rank) {
            error.evidence = gone.evidence.clone();
        }
        if error.evidence.notes.is_empty() {
            error = self.departures.add_last_words(rank, error, self.now());
        }
        self.first_cause(group, error)
    }

    /// Puts a death that we saw before the `error` that a rank has gone without a word. A member
    /// that dies as it closes fails the group only on the ranks that its `Leave` did not reach.
    ///
    /// The failure of a group that this one was made from goes first too. A member that it has
    /// reached leaves the groups that it can no longer make.
    pub(super) fn first_cause(&self, id: GroupId, error: Error) -> Error {
        let Some(left) = self.groups.get(id).map(|group| group.left()) else { return error };
        let went_silently = error.peer.rank.is_none_or(|rank| !left.contains(rank));
        let death = self.departures.first_death(|dead| went_silently && left.contains(dead));
        match death.map(|(_, cause)| cause).or_else(|| self.groups.inherited_failure(id)) {
            Some(cause) => cause.clone().with_note(&error.summary),
            None => error,
        }
    }
}

/// What a held frame counts for against a limit. Empty ones take room too.
pub(super) fn cost(len: usize) -> usize {
    len + 128
}
