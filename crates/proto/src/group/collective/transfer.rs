//! Runs the [`Plan`] of a large collective.

use super::plan::{self, Plan, Step};
use super::{Layout, Stage};
use crate::group::buffer::{Memory, Spans};
use crate::group::limits::{CHUNK, SMALL_COLLECTIVE};
use crate::group::link::{Flow, Source};
use crate::group::request::Work;
use crate::group::wire::{Call, CallKind, Header, Kind};
use crate::group::{GroupId, Map, Members, Node, RequestId, Set};
use crate::{Result, memory};

/// A plan lists places in the buffer, so it grows with it, at about this ratio for an alltoall.
const BYTES_PER_PLAN_BYTE: usize = 64;

/// A plan whose peers are world ranks, and how far it has come.
pub(super) struct Transfer {
    plan: Plan,
    received: Map<u32, usize>,
    /// How many flows to each peer are not yet written.
    flows: Map<u32, usize>,
    /// Every peer that the plan sends to.
    receivers: Set<u32>,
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
        let sends = plan.steps.iter().filter_map(|step| match step {
            Step::Send(peer, _) => Some(*peer),
            _ => None,
        });
        let receivers = sends.collect();
        let incoming = plan.incoming.into_iter();
        plan.incoming = incoming.map(|(peer, spans)| (members.world_rank(peer), spans)).collect();
        Ok(Some(Box::new(Self {
            plan,
            received: Map::default(),
            flows: Map::default(),
            receivers,
        })))
    }

    pub(super) fn receivers(&self) -> &Set<u32> {
        &self.receivers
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
}

impl Node {
    pub(super) fn advance_transfer(&mut self, id: RequestId) {
        loop {
            let request = &mut self.requests[id];
            let Work::Collective(running) = &mut request.work else { return };
            let header = running.header(Kind::CallChunk, request.group);
            let Stage::Transfer = running.stage else { return };
            let Some(transfer) = &mut running.transfer else {
                return running.stage = Stage::Finished;
            };
            match transfer.plan.steps.front() {
                Some(Step::Await(peer, len)) if transfer.received.get(peer).unwrap_or(&0) < len => {
                    return;
                }
                Some(Step::Flush) | None if !transfer.flows.is_empty() => return,
                _ => {}
            }
            match transfer.plan.steps.pop_front() {
                None => running.stage = Stage::Finished,
                Some(Step::Await(..) | Step::Flush) => {}
                Some(Step::Copy(from, to)) => request.memory.copy_across(from, to),
                Some(Step::Send(peer, spans)) => {
                    *transfer.flows.entry(peer).or_default() += 1;
                    if let Some(link) = self.data_link_to(peer) {
                        link.flows.push_back(Flow::new(header, Source::Collective(id), spans));
                    }
                }
            }
        }
    }

    pub(in crate::group) fn flow_written(&mut self, id: RequestId, peer: u32) {
        if let Some(transfer) = &mut self.running(id).transfer {
            match transfer.flows.get_mut(&peer) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(transfer.flows.remove(&peer)),
            }
        }
        self.advance_transfer(id);
        self.run_calls(self.requests[id].group);
    }

    /// Stops every write from a collective's memory.
    pub(in crate::group) fn stop_transfer(&mut self, id: RequestId) {
        let flows = self.running(id).transfer.as_mut().map(|t| std::mem::take(&mut t.flows));
        for peer in flows.unwrap_or_default().into_keys() {
            self.stop_flows(peer, Source::Collective(id));
        }
    }

    pub(in crate::group) fn call_chunk_target(
        &mut self,
        from: u32,
        header: Header,
    ) -> Option<(&mut Memory, &mut Spans)> {
        let request = &mut self.requests[self.groups.get(&header.group())?.calls.running()?];
        let Work::Collective(running) = &mut request.work else { return None };
        let is_ours = (running.number, running.call) == (header.number(), header.call());
        let transfer = running.transfer.as_mut().filter(|_| is_ours)?;
        Some((&mut request.memory, transfer.plan.incoming.get_mut(&from)?))
    }

    pub(in crate::group) fn call_chunk_placed(&mut self, from: u32, group: GroupId, len: usize) {
        let Some(id) = self.calls(group).running() else { return };
        if let Some(transfer) = &mut self.running(id).transfer {
            *transfer.received.entry(from).or_default() += len;
        }
        self.advance_transfer(id);
        self.run_calls(group);
    }
}
