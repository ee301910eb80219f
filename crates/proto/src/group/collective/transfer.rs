//! Runs the [`Plan`] of a large collective.

use super::layout::Layout;
use super::plan::{self, Plan, Step};
use crate::group::buffer::{BufferId, Spans};
use crate::group::context::Context;
use crate::group::directory::Members;
use crate::group::ids::{Map, Set};
use crate::group::limits::{CHUNK, SMALL_COLLECTIVE};
use crate::group::wire::{Call, CallKind, Header};
use crate::{Result, memory};

/// A plan lists places in the buffer, so it grows with it, at about this ratio for an alltoall.
const BYTES_PER_PLAN_BYTE: usize = 64;

/// Up to this much is copied to its channel, which costs less than waiting to hear that it has come.
const WORTH_A_COPY: usize = 32 << 10;

/// A plan whose peers are world ranks, and how far it has come.
#[derive(Default)]
pub(super) struct Transfer {
    plan: Plan,
    received: Map<u32, usize>,
    /// How many of our flows each peer has yet to get.
    flows: Map<u32, usize>,
    /// Every peer that has been sent any.
    receivers: Set<u32>,
    /// How many bytes have been copied, and where each copy ends on its channel.
    copied: usize,
    copy_ends: Vec<(u32, u64)>,
}

impl Transfer {
    /// The transfer that a call needs, unless it can ride the tree.
    pub(super) fn plan(
        call: Call,
        layout: &Layout,
        members: &Members,
    ) -> Result<Option<Box<Self>>> {
        let (me, len) = (members.rank(), layout.total());
        if len > CHUNK {
            memory::probe(len / BYTES_PER_PLAN_BYTE)?;
        }
        let mut plan = match call.kind {
            CallKind::Alltoall if len > 0 => {
                plan::alltoall(members.hosts(), me, members.size() as usize, call.size as usize)
            }
            _ if len <= SMALL_COLLECTIVE => return Ok(None),
            CallKind::Broadcast => plan::broadcast(members.hosts(), me, call.root, len),
            _ => plan::allgather(members.hosts(), me, layout),
        };
        for step in &mut plan.steps {
            if let Step::Send(peer, _) | Step::Await(peer, _) = step {
                *peer = members.world_rank(*peer);
            }
        }
        let incoming = plan.incoming.into_iter();
        plan.incoming = incoming.map(|(peer, spans)| (members.world_rank(peer), spans)).collect();
        Ok(Some(Box::new(Self { plan, ..Self::default() })))
    }

    pub(super) fn scratch_len(&self) -> usize {
        self.plan.scratch
    }

    pub(super) fn awaited(&self) -> Vec<u32> {
        let sender = match self.plan.steps.front() {
            Some(Step::Await(peer, _)) => Some(*peer),
            _ => None,
        };
        self.flows.keys().copied().filter(|&peer| Some(peer) != sender).chain(sender).collect()
    }

    /// Where the next bytes from a peer go.
    pub(super) fn incoming(&mut self, from: u32) -> Option<&mut Spans> {
        self.plan.incoming.get_mut(&from)
    }

    pub(super) fn note_received(&mut self, from: u32, len: usize) {
        *self.received.entry(from).or_default() += len;
    }

    pub(super) fn note_sent(&mut self, to: u32) {
        match self.flows.get_mut(&to) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.flows.remove(&to)),
        }
    }

    /// Takes the steps that can be taken. Returns whether none is left.
    pub(super) fn advance(&mut self, cx: &mut Context, header: Header, buffer: BufferId) -> bool {
        loop {
            match self.plan.steps.front() {
                Some(Step::Await(peer, len)) if self.received.get(peer).unwrap_or(&0) < len => {
                    return false;
                }
                Some(Step::Flush) | None if !self.flows.is_empty() => return false,
                _ => {}
            }
            match self.plan.steps.pop_front() {
                None => return true,
                Some(Step::Await(..) | Step::Flush) => {}
                Some(Step::Copy(from, to)) => cx.memory(buffer).copy_across(from, to),
                Some(Step::Send(peer, spans)) if self.may_copy(peer, spans.len()) => {
                    let bytes = cx.memory(buffer).gather(&spans).collect::<Vec<_>>().concat();
                    self.copied += bytes.len();
                    if let Some(sender) = cx.sender(peer) {
                        sender.push_shared(header, &bytes.into());
                        self.copy_ends.push((peer, sender.mark_needed()));
                    }
                }
                Some(Step::Send(peer, spans)) => {
                    *self.flows.entry(peer).or_default() += 1;
                    self.receivers.insert(peer);
                    if let Some(sender) = cx.sender(peer) {
                        sender.push_flow(header, buffer, spans);
                    }
                }
            }
        }
    }

    /// Where the frames that were copied end, each on the channel to a rank.
    pub(super) fn copy_ends(&self) -> &[(u32, u64)] {
        &self.copy_ends
    }

    /// A copy must not pass a flow to the same peer.
    fn may_copy(&self, peer: u32, len: usize) -> bool {
        len <= WORTH_A_COPY && self.copied < CHUNK && !self.flows.contains_key(&peer)
    }

    /// Stops every write from the call's memory.
    pub(super) fn stop(&mut self, cx: &mut Context, buffer: BufferId) {
        for peer in self.receivers.drain() {
            cx.stop_sending(peer, buffer);
        }
    }
}
