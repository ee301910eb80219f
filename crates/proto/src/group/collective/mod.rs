//! Collectives. Those of one group run one at a time, in the order that they were made.

mod cancel;
mod exchange;
mod layout;
mod plan;
mod transfer;

use std::collections::VecDeque;
use std::fmt;

use std::sync::Arc;

use self::exchange::Exchange;
use self::layout::{Layout, describe};
use self::transfer::Transfer;
use super::buffer::Buffer;
use super::limits::{RUN_AHEAD_BYTES, RUN_AHEAD_CALLS, SMALL_COLLECTIVE};
use super::request::Work;
use super::subgroup::Sequel;
use super::wire::{Call, CallKind, Header, Payload, Violation};
use super::{GroupId, Members, Node, Outcome, RequestId, Set};
use crate::error::Phase;
use crate::memory::zeroed;
use crate::{Cause, Error, Result};

/// A collective call. Each works in place on one buffer.
#[derive(Clone, Copy, Debug)]
pub enum Collective<'a> {
    /// Ends once every rank has called it.
    Barrier,
    /// Copies the buffer of this rank to all.
    Broadcast(u32),
    /// The buffer has an equal block for each rank. Each gives its own, and gets all.
    Allgather,
    /// An allgather whose blocks have these sizes.
    AllgatherV(&'a [usize]),
    /// The buffer has an equal block for each rank. Block `j` of rank `i` goes to block `i` of
    /// rank `j`.
    Alltoall,
}

/// A group's collectives.
#[derive(Default)]
pub(super) struct Calls {
    /// The world ranks next to us in the tree, those on other hosts first.
    pub neighbours: Vec<u32>,
    neighbour_set: Set<u32>,
    /// The first is running.
    queue: VecDeque<RequestId>,
    made: u64,
    /// The caller waits for the calls numbered below this, so their clocks run.
    attended: u64,
    /// The last calls made, to show beside a peer's that differs.
    recent: VecDeque<Call>,
    /// Broadcasts, and their bytes, since the last call that waited for everyone.
    run_ahead: (usize, usize),
    /// A call whose wait was cancelled.
    pub suspended: Option<RequestId>,
}

pub(super) struct Running {
    pub number: u64,
    pub call: Call,
    members: Arc<Members>,
    layout: Layout,
    stage: Stage,
    /// Whether the root sends without waiting for anyone.
    floods: bool,
    /// The schedule of a large call, which follows an exchange with no data.
    transfer: Option<Box<Transfer>>,
    sequel: Option<Sequel>,
}

enum Stage {
    Queued,
    Exchange(Exchange),
    /// Waits for a small broadcast from this neighbour.
    Flood(u32),
    Transfer,
    Finished,
}

impl Calls {
    pub(super) fn set_neighbours(&mut self, neighbours: Vec<u32>) {
        self.neighbour_set = neighbours.iter().copied().collect();
        self.neighbours = neighbours;
    }

    pub(super) fn running(&self) -> Option<RequestId> {
        self.queue.front().copied()
    }

    /// Our call of this number, if we have made it lately.
    pub(super) fn call(&self, number: u64) -> Option<Call> {
        let ago = usize::try_from(self.made.checked_sub(number)?).ok()?;
        self.recent.get(self.recent.len().checked_sub(ago)?).copied()
    }

    pub(super) fn first_is_suspended(&self) -> bool {
        self.suspended.is_some() && self.made == 1
    }

    pub(super) fn has_finished_any(&self) -> bool {
        self.made > self.queue.len() as u64
    }

    pub(super) fn has_made(&self, number: u64) -> bool {
        number < self.made
    }

    /// Empties the queue. Returns the call that nobody waits for, if there is one.
    pub(super) fn clear(&mut self) -> Option<RequestId> {
        self.queue.clear();
        self.suspended.take()
    }

    /// Numbers a call. Also says whether it may flood, which every rank decides alike.
    fn record(&mut self, call: Call) -> (u64, bool) {
        if self.recent.len() > RUN_AHEAD_CALLS {
            self.recent.pop_front();
        }
        self.recent.push_back(call);
        self.made += 1;
        let len = call.size as usize;
        let ahead = (self.run_ahead.0 + 1, self.run_ahead.1.saturating_add(len));
        let floods = call.kind == CallKind::Broadcast
            && len <= SMALL_COLLECTIVE
            && ahead.0 <= RUN_AHEAD_CALLS
            && ahead.1 <= RUN_AHEAD_BYTES;
        self.run_ahead = if floods { ahead } else { (0, 0) };
        (self.made - 1, floods)
    }
}

impl Node {
    /// Starts a collective on `buffer`.
    pub fn collective(
        &mut self,
        group: GroupId,
        collective: Collective,
        buffer: Buffer,
    ) -> Result<RequestId> {
        let (call, layout) =
            describe(collective, buffer.bytes().len(), self.usable(group)?.size())?;
        self.start_call(group, call, layout, buffer, None)
    }

    /// Starts the allgather or the barrier that a new group comes from.
    pub(super) fn collective_then(
        &mut self,
        group: GroupId,
        kind: CallKind,
        buffer: Buffer,
        sequel: Sequel,
    ) -> Result<RequestId> {
        let size = self.usable(group)?.size();
        let (call, layout) = describe(Collective::Allgather, buffer.bytes().len(), size)?;
        self.start_call(group, Call { kind, ..call }, layout, buffer, Some(sequel))
    }

    fn start_call(
        &mut self,
        group: GroupId,
        call: Call,
        layout: Layout,
        buffer: Buffer,
        sequel: Option<Sequel>,
    ) -> Result<RequestId> {
        let members = self.usable(group)?.clone();
        if let Some(id) = self.calls(group).suspended {
            return self.resume(id, call, buffer);
        }
        self.requests.check_room()?;
        let transfer = Transfer::plan(call, &layout, &members)?;
        let scratch = zeroed(transfer.as_ref().map_or(0, |transfer| transfer.scratch_len()))?;
        let (number, floods) = self.calls(group).record(call);
        let stage = Stage::Queued;
        let running = Running { number, call, members, layout, stage, floods, transfer, sequel };
        let id = self.add_request(group, Work::Collective(running), buffer);
        self.requests[id].memory.scratch = scratch;
        self.calls(group).queue.push_back(id);
        self.run_calls(group);
        Ok(id)
    }

    /// Ends the calls at the front of the queue that have finished, and starts the next.
    fn run_calls(&mut self, group: GroupId) {
        while let Some(id) = self.groups.get(&group).and_then(|group| group.calls.running()) {
            match self.running(id).stage {
                Stage::Queued => self.begin(id),
                Stage::Finished => {
                    self.calls(group).queue.pop_front();
                    self.mark_collective(id);
                    let result = match self.running(id).sequel.take() {
                        Some(sequel) => self.run_sequel(id, sequel),
                        None => Ok(Outcome::default()),
                    };
                    self.end_request(id, result);
                }
                _ => return self.check_leavers(id),
            }
        }
    }

    /// The caller waits for a collective, and so for those before it. Only the running one's clock
    /// runs.
    pub(super) fn attend_to_collective(&mut self, id: RequestId) {
        let (group, number) = (self.requests[id].group, self.running(id).number);
        let calls = self.calls(group);
        calls.attended = calls.attended.max(number + 1);
        if let Some(running) = calls.running() {
            self.start_clock(running);
        }
    }

    /// Stops the clock of a collective that is given up, unless the caller waits for a later one.
    pub(super) fn stop_collective_clock(&mut self, id: RequestId) {
        let (group, number) = (self.requests[id].group, self.running(id).number);
        let calls = self.calls(group);
        if calls.attended == number + 1 {
            calls.attended = number;
            self.requests[id].patience.stop(self.now);
        }
    }

    /// Notes where a collective's frames end, for the group's close to wait for.
    pub(super) fn mark_collective(&mut self, id: RequestId) {
        let request = &self.requests[id];
        let (Some(group), Work::Collective(running)) =
            (self.groups.get_mut(&request.group), &request.work)
        else {
            return;
        };
        let receivers = running.transfer.iter().flat_map(|transfer| transfer.receivers());
        for &rank in group.calls.neighbours.iter().chain(receivers) {
            let link = self.peers.get(&rank).and_then(|peer| self.links.get(peer.link?));
            if let Some(link) = link.filter(|link| link.needed) {
                group.sent.note_collective(rank, link.outbox.end());
            }
        }
    }

    fn begin(&mut self, id: RequestId) {
        let group = self.requests[id].group;
        let number = self.running(id).number;
        if number < self.calls(group).attended {
            self.start_clock(id);
        }
        self.begin_on_tree(id);
        while let Some(early) = self.groups.get_mut(&group).and_then(|g| g.early.first_entry())
            && early.key().0 == number
        {
            let ((_, from), (header, payload)) = early.remove_entry();
            self.release_early(payload.len());
            let placed = self.place_frame(id, from, header, Payload::Shared(payload));
            if let Err(violation) = placed {
                return self.peer_violated(from, violation);
            }
        }
        if self.requests.is_pending(id) {
            self.advance_exchange(id);
        }
    }

    pub(super) fn handle_call_frame(
        &mut self,
        from: u32,
        header: Header,
        payload: Payload,
    ) -> Result<(), Violation> {
        let (id, number) = (header.group(), header.number());
        let Some(group) = self.receiving(id)? else { return Ok(()) };
        let (running, made) = (group.calls.running(), group.calls.made);
        let current = running.map_or(made, |request| self.running(request).number);
        match running {
            _ if number < current => self.mismatch(id, number, from, header.call()),
            Some(request) if number == current => {
                self.place_frame(request, from, header, payload)?;
                if self.requests.is_pending(request) {
                    self.advance_exchange(request);
                    self.run_calls(id);
                }
            }
            _ => {
                let len = payload.len();
                let payload = match payload.try_keep(&mut self.headroom) {
                    Ok(payload) => payload,
                    Err(error) => {
                        self.abort_for_lack_of_memory(id, &error);
                        return Ok(());
                    }
                };
                let Some(group) = self.groups.get_mut(&id) else { return Ok(()) };
                if group.early.contains_key(&(number, from)) {
                    return Err(Violation("two frames for one call"));
                }
                group.early.insert((number, from), (header, payload));
                self.hold_early(len)?;
            }
        }
        Ok(())
    }

    /// Fails the group if a frame that waits for this call is from another.
    pub(super) fn check_early_frames(&mut self, id: RequestId) {
        let group = self.requests[id].group;
        let Running { number, call, .. } = *self.running(id);
        let early = self
            .groups
            .get(&group)
            .into_iter()
            .flat_map(|g| g.early.range((number, 0)..=(number, u32::MAX)));
        let mut theirs = early.map(|(&(_, from), (header, _))| (from, header.call()));
        if let Some((from, theirs)) = theirs.find(|&(_, theirs)| theirs != call) {
            self.mismatch(group, number, from, theirs);
        }
    }

    /// Fails the group, because `peer` made `theirs` as the call of this number and we did not.
    pub(super) fn mismatch(&mut self, group: GroupId, number: u64, peer: u32, theirs: Call) {
        let ours = self.calls(group).call(number);
        let ours = ours.map_or("another collective".into(), |call| call.to_string());
        let (local, peer) = (self.local_party(), self.party(peer));
        let summary = format!(
            "ranks disagree on collective {} of the group: rank {} called {ours}, \
             and rank {} called {theirs}",
            number.saturating_add(1),
            self.me.id.rank,
            peer.rank.unwrap_or_default(),
        );
        let error = Error::new(Cause::CallMismatch, summary)
            .with_phase(Phase::Call)
            .with_note(format!("seen by {local}, in a frame from {peer}"))
            .with_ranks([self.me.id.rank].into_iter().collect())
            .with_local(local)
            .with_peer(peer)
            .with_advice("make the same collectives on every rank, in one order, with equal sizes");
        self.fail(group, error);
    }

    fn calls(&mut self, group: GroupId) -> &mut Calls {
        &mut self.groups.entry(group).or_default().calls
    }

    fn running(&mut self, id: RequestId) -> &mut Running {
        match &mut self.requests[id].work {
            Work::Collective(running) => running,
            _ => unreachable!("a group's queue holds only collectives"),
        }
    }
}

impl Running {
    pub(super) fn awaited(&self) -> Vec<u32> {
        match (&self.stage, &self.transfer) {
            (Stage::Exchange(exchange), _) => exchange.unheard().collect(),
            (Stage::Flood(upstream), _) => vec![*upstream],
            (Stage::Transfer, Some(transfer)) => transfer.awaited(),
            _ => Vec::new(),
        }
    }

    /// Whether it waits on the tree, where a question about it can only travel outward.
    pub(super) fn is_on_tree(&self) -> bool {
        !matches!(self.stage, Stage::Transfer)
    }

    /// The group that is being shrunk, if this is the barrier of the smaller one. The caller does
    /// not hold that yet.
    pub(super) fn shrinks(&self) -> Option<GroupId> {
        match self.sequel {
            Some(Sequel::Confirm { parent }) => Some(parent),
            _ => None,
        }
    }

    /// Whether other ranks may have finished it, because this one has given its share.
    pub(super) fn may_have_ended_elsewhere(&self) -> bool {
        matches!(&self.stage, Stage::Exchange(exchange) if exchange.has_shared())
    }
}

impl fmt::Display for Running {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (collective {})", self.call, self.number + 1)
    }
}
