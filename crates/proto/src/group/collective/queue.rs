//! One group's collectives. They run one at a time, in the order that they were made.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;

use super::layout::Layout;
use super::running::{Running, Stage};
use super::transfer::Transfer;
use super::{Ended, Purpose};
use crate::Result;
use crate::group::buffer::{Buffer, BufferId, Spans};
use crate::group::context::{Context, Event};
use crate::group::fault::CallFault;
use crate::group::ids::{GroupId, RequestId};
use crate::group::limits::{RUN_AHEAD_BYTES, RUN_AHEAD_CALLS, SMALL_COLLECTIVE};
use crate::group::request::{Outcome, Work};
use crate::group::wire::{Call, CallKind, Header, Payload, Violation};
use crate::memory::zeroed;

pub(crate) struct Queue {
    group: GroupId,
    /// The first is running.
    calls: VecDeque<Running>,
    made: u64,
    /// The caller waits for the calls numbered below this, so their clocks run.
    attended: u64,
    /// The last calls made, to show beside a peer's that differs.
    recent: VecDeque<Call>,
    /// Broadcasts, and their bytes, since the last call that waited for everyone.
    run_ahead: (usize, usize),
    /// Frames of calls that we have not started, by number and sender.
    early: BTreeMap<(u64, u32), (Header, Bytes)>,
    suspended: Option<Suspended>,
}

/// A call whose wait was cancelled. It goes on unseen until the caller makes it again.
struct Suspended {
    request: RequestId,
    buffer: BufferId,
    call: Call,
    own_block: Range<usize>,
}

impl Queue {
    pub(super) fn new(group: GroupId) -> Self {
        Self {
            group,
            calls: VecDeque::with_capacity(1),
            made: 0,
            attended: 0,
            recent: VecDeque::new(),
            run_ahead: (0, 0),
            early: BTreeMap::new(),
            suspended: None,
        }
    }

    /// The running call's request and number, and whether it waits on the tree, where a question
    /// about it can only travel outward.
    pub(crate) fn running(&self) -> Option<(RequestId, u64, bool)> {
        let running = self.calls.front()?;
        Some((running.request, running.number, !matches!(running.stage, Stage::Transfer)))
    }

    /// The ranks that a request waits for. Only the running one waits for any.
    pub(crate) fn awaited(&self, request: RequestId) -> Vec<u32> {
        self.calls
            .front()
            .filter(|it| it.request == request)
            .map_or_else(Vec::new, Running::awaited)
    }

    /// Our call of this number, if we have made it lately.
    pub(crate) fn call(&self, number: u64) -> Option<Call> {
        let ago = usize::try_from(self.made.checked_sub(number)?).ok()?;
        self.recent.get(self.recent.len().checked_sub(ago)?).copied()
    }

    pub(crate) fn has_made(&self, number: u64) -> bool {
        number < self.made
    }

    pub(crate) fn has_finished_any(&self) -> bool {
        self.made > self.calls.len() as u64
    }

    pub(crate) fn has_early_frame(&self, number: u64, from: u32) -> bool {
        self.early.contains_key(&(number, from))
    }

    pub(crate) fn suspended(&self) -> Option<RequestId> {
        self.suspended.as_ref().map(|suspended| suspended.request)
    }

    pub(super) fn start(
        &mut self,
        cx: &mut Context,
        call: Call,
        layout: Layout,
        data: Buffer,
        purpose: Purpose,
    ) -> Result<RequestId> {
        let (group, members) = (self.group, cx.groups().usable(self.group)?.clone());
        if let Some(suspended) = self.suspended.take() {
            return self.resume(cx, suspended, call, data);
        }
        cx.requests().check_room()?;
        let transfer = Transfer::plan(call, &layout, &members)?;
        let scratch = zeroed(transfer.as_ref().map_or(0, |transfer| transfer.scratch_len()))?;
        let (number, floods) = self.record(call);
        let buffer = cx.net_mut().buffers_mut().insert(data, scratch);
        let request = cx.start(group, Work::Collective { number, call }, Some(buffer));
        let stage = Stage::Queued;
        self.calls.push_back(Running {
            sent: Vec::new(),
            request,
            buffer,
            group,
            number,
            call,
            purpose,
            members,
            layout,
            floods,
            transfer,
            stage,
        });
        self.run(cx);
        Ok(request)
    }

    /// The caller waits for a call, and so for those before it. Only the running one's clock runs.
    pub(crate) fn attend(&mut self, cx: &mut Context, number: u64) {
        self.attended = self.attended.max(number + 1);
        if let Some(running) = self.calls.front() {
            cx.start_clock(running.request);
        }
    }

    /// Stops the clock of a call that is given up, unless the caller waits for a later one.
    pub(crate) fn stop_attending(&mut self, cx: &mut Context, request: RequestId, number: u64) {
        cx.requests_mut().set_blocking(request, false);
        if self.attended == number + 1 {
            self.attended = number;
            cx.stop_clock(request);
        }
    }

    /// Lets a call whose wait is cancelled go on, on a copy of its buffer. It fails if that cannot be
    /// made, and aborts the group if the caller could never make the call again.
    pub(crate) fn suspend(&mut self, cx: &mut Context, request: RequestId) -> Result<()> {
        // An alltoall may have overwritten its input.
        let last = self
            .calls
            .back()
            .filter(|it| it.request == request && it.call.kind != CallKind::Alltoall);
        let Some(last @ &Running { buffer, call, number, .. }) = last else {
            cx.requests_mut().orphan(request);
            cx.abort(self.group, "it cancelled a collective that cannot be made again");
            return Ok(());
        };
        cx.detach(buffer)?;
        self.suspended = Some(Suspended { request, buffer, call, own_block: last.own_block() });
        self.stop_attending(cx, request, number);
        Ok(())
    }

    pub(super) fn handle_frame(
        &mut self,
        cx: &mut Context,
        from: u32,
        header: Header,
        payload: Payload,
    ) -> Result<(), Violation> {
        let number = header.number();
        let current = self.calls.front().map_or(self.made, |running| running.number);
        if number < current {
            self.fail_on_mismatch(cx, number, from, header.call());
        } else if number == current && !self.calls.is_empty() {
            self.place_frame(cx, from, header, payload)?;
            self.run(cx);
        } else if self.has_early_frame(number, from) {
            return Err(Violation("two frames for one call"));
        } else {
            match payload.try_keep(cx.headroom()) {
                Ok(payload) => {
                    let len = payload.len();
                    self.early.insert((number, from), (header, payload));
                    cx.hold_early(len)?;
                }
                Err(error) => cx.abort_for_lack_of_memory(self.group, &error),
            }
        }
        Ok(())
    }

    /// Where the bytes of a chunk go, unless its call is not the running one.
    pub(crate) fn chunk_target(
        &mut self,
        from: u32,
        header: Header,
    ) -> Option<(BufferId, &mut Spans)> {
        let running = self
            .calls
            .front_mut()
            .filter(|it| (it.number, it.call) == (header.number(), header.call()))?;
        Some((running.buffer, running.transfer.as_mut()?.incoming(from)?))
    }

    pub(crate) fn note_chunk_placed(&mut self, cx: &mut Context, from: u32, len: usize) {
        self.with_transfer(cx, |transfer| transfer.note_received(from, len));
    }

    pub(crate) fn note_flow_sent(&mut self, cx: &mut Context, to: u32, buffer: BufferId) {
        if self.calls.front().is_some_and(|running| running.buffer == buffer) {
            self.with_transfer(cx, |transfer| transfer.note_sent(to));
        }
    }

    /// Fails the group if the running call needs a rank that has left. It cannot fail alone, as
    /// other ranks are in it.
    pub(crate) fn check_leavers(&self, cx: &mut Context) {
        let Some(running) = self.calls.front() else { return };
        if cx.departures().is_empty()
            && cx.groups().get(self.group).is_none_or(|it| it.left().is_empty())
        {
            return;
        }
        let Some(rank) = running.awaited().into_iter().find(|&rank| cx.has_left(self.group, rank))
        else {
            return;
        };
        // The root of a broadcast does not wait, so it may have left after another call.
        let early = self.early.range((running.number, 0)..=(running.number, u32::MAX));
        let mut theirs = early.map(|(&(_, from), (header, _))| (from, header.call()));
        match theirs.find(|&(_, call)| call != running.call) {
            Some((from, call)) => self.fail_on_mismatch(cx, running.number, from, call),
            None => {
                cx.fail(self.group, cx.left_error(self.group, rank, &cx.describe(running.request)))
            }
        }
    }

    /// Fails the group, because `peer` made `theirs` as the call of this number and we did not.
    pub(crate) fn fail_on_mismatch(&self, cx: &mut Context, number: u64, peer: u32, theirs: Call) {
        cx.fail(
            self.group,
            cx.error(CallFault::Mismatch { number, peer, ours: self.call(number), theirs }),
        );
    }

    /// Drops the calls and what has come for them. Their requests are the caller's to end.
    pub(crate) fn clear(&mut self, cx: &mut Context) -> Vec<Ended> {
        for (_, payload) in std::mem::take(&mut self.early).into_values() {
            cx.release_early(payload.len());
        }
        match self.suspended.take() {
            Some(Suspended { request, .. }) if cx.requests().has_ended(request) => {
                cx.discard(request)
            }
            Some(Suspended { request, .. }) => cx.requests_mut().orphan(request),
            None => {}
        }
        let end = |mut running: Running| {
            if let Some(transfer) = &mut running.transfer {
                transfer.stop(cx, running.buffer);
            }
            let has_shared =
                matches!(&running.stage, Stage::Exchange(exchange) if exchange.has_shared());
            match running.purpose {
                Purpose::Shrink { parent } => {
                    Ended::Shrink { request: running.request, parent, has_shared }
                }
                Purpose::Plain | Purpose::Split => Ended::Call(running.request),
            }
        };
        self.calls.drain(..).map(end).collect()
    }

    /// Takes the running call as far as it goes, and the next ones as their turns come.
    fn run(&mut self, cx: &mut Context) {
        while cx.groups().failure(self.group).is_none()
            && let Some(running) = self.calls.front_mut()
        {
            if let Stage::Queued = running.stage {
                if !self.begin(cx) {
                    return;
                }
                continue;
            }
            running.advance(cx);
            let Some(finished) = self.calls.pop_front_if(|it| matches!(it.stage, Stage::Finished))
            else {
                return self.check_leavers(cx);
            };
            let Running { request, buffer, purpose, transfer, group, sent, .. } = finished;
            for &(rank, end) in sent.iter().chain(transfer.iter().flat_map(|it| it.copy_ends())) {
                cx.groups_mut().note_sent(group, rank, end, false);
            }
            if let Some(mut transfer) = transfer {
                transfer.stop(cx, buffer);
            }
            match purpose {
                Purpose::Plain => cx.complete(request, Ok(Outcome::default())),
                Purpose::Split => cx.raise(Event::Split(request)),
                Purpose::Shrink { parent } => cx.raise(Event::Shrunk { request, parent }),
            }
        }
    }

    /// Starts the first call, with the frames that came before it. Returns whether they all fit.
    fn begin(&mut self, cx: &mut Context) -> bool {
        let running = &mut self.calls[0];
        let number = running.number;
        if number < self.attended {
            cx.start_clock(running.request);
        }
        running.begin(cx);
        while let Some(early) = self.early.first_entry().filter(|early| early.key().0 == number) {
            let ((_, from), (header, payload)) = early.remove_entry();
            cx.release_early(payload.len());
            if let Err(violation) = self.place_frame(cx, from, header, Payload::Shared(payload)) {
                if let Some(peer) = cx.directory().peer_id(from) {
                    cx.raise(Event::Violation(peer, violation));
                }
                return false;
            }
        }
        true
    }

    fn place_frame(
        &mut self,
        cx: &mut Context,
        from: u32,
        header: Header,
        payload: Payload,
    ) -> Result<(), Violation> {
        if header.call() != self.calls[0].call {
            self.fail_on_mismatch(cx, header.number(), from, header.call());
        }
        match cx.groups().failure(self.group) {
            None => self.calls[0].take_frame(cx, from, header.kind(), payload),
            Some(_) => Ok(()),
        }
    }

    fn with_transfer(&mut self, cx: &mut Context, note: impl FnOnce(&mut Transfer)) {
        if let Some(transfer) = self.calls.front_mut().and_then(|running| running.transfer.as_mut())
        {
            note(transfer);
            self.run(cx);
        }
    }

    /// Numbers a call. Also says whether it may flood, which every rank decides alike.
    fn record(&mut self, call: Call) -> (u64, bool) {
        if self.recent.len() > RUN_AHEAD_CALLS {
            self.recent.pop_front();
        }
        self.recent.push_back(call);
        self.made += 1;
        let len = call.size as usize;
        let (calls, bytes) = (self.run_ahead.0 + 1, self.run_ahead.1.saturating_add(len));
        let floods = call.kind == CallKind::Broadcast
            && len <= SMALL_COLLECTIVE
            && calls <= RUN_AHEAD_CALLS
            && bytes <= RUN_AHEAD_BYTES;
        self.run_ahead = if floods { (calls, bytes) } else { (0, 0) };
        (self.made - 1, floods)
    }

    /// Peers may hold what a cancelled call gave. So the next call takes it up again, and must be
    /// the very same.
    fn resume(
        &mut self,
        cx: &mut Context,
        suspended: Suspended,
        call: Call,
        mut data: Buffer,
    ) -> Result<RequestId> {
        let (held, own) = (cx.memory(suspended.buffer).buffer_mut(), &suspended.own_block);
        if suspended.call != call || held.bytes().get(own.clone()) != data.bytes().get(own.clone())
        {
            let error = cx.error(CallFault::NotRepeated { cancelled: suspended.call, next: call });
            cx.fail(self.group, error.clone());
            self.suspended = Some(suspended);
            return Err(error);
        }
        data.bytes_mut().copy_from_slice(held.bytes());
        *held = data;
        Ok(suspended.request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_runs_ahead_only_so_far() {
        let mut queue = Queue::new(GroupId::WORLD);
        let broadcast = Call { kind: CallKind::Broadcast, root: 0, size: 8 };
        let waits: Vec<u64> =
            (0..600).map(|_| queue.record(broadcast)).filter(|it| !it.1).map(|it| it.0).collect();
        assert_eq!(waits, [256, 513]);
        assert_eq!(
            (queue.call(599), queue.call(0), queue.call(600)),
            (Some(broadcast), None, None)
        );
    }
}
