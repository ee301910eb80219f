//! The part of a collective that rides the tree.
//!
//! A rank that has heard from all neighbours but one sends that one its side's share. A rank that
//! has heard from all sends the result to the others. So the halves meet wherever the last rank
//! arrives, each edge carries one frame each way, and two ranks need a single hop.

use std::ops::Range;

use bytes::Bytes;

use super::{Running, Stage};
use crate::group::request::Work;
use crate::group::wire::{Header, Kind, Payload, Violation};
use crate::group::{GroupId, Node, RequestId, Set};

pub(super) struct Exchange {
    unheard: Set<u32>,
    /// The neighbour that has our share, and so needs no result.
    shared_with: Option<u32>,
    /// The parts of the buffer that our side has given, until they are shared.
    runs: Vec<Range<usize>>,
    /// The result as it came, to pass on with no copy.
    result: Option<Bytes>,
}

impl Exchange {
    pub(super) fn unheard(&self) -> impl Iterator<Item = u32> + '_ {
        self.unheard.iter().copied()
    }

    pub(super) fn has_shared(&self) -> bool {
        self.shared_with.is_some()
    }

    /// A share is runs of the buffer, each behind its offset and length.
    fn encode_share(&mut self, data: &[u8]) -> Vec<u8> {
        self.runs.sort_unstable_by_key(|run| run.start);
        self.runs.dedup_by(|next, run| {
            let joins = next.start <= run.end;
            run.end = if joins { run.end.max(next.end) } else { run.end };
            joins
        });
        let mut share = Vec::with_capacity(self.runs.iter().map(|run| 8 + run.len()).sum());
        for run in self.runs.drain(..) {
            share.extend((run.start as u32).to_le_bytes());
            share.extend((run.len() as u32).to_le_bytes());
            share.extend_from_slice(&data[run]);
        }
        share
    }

    fn place_share(&mut self, mut share: &[u8], data: &mut [u8]) -> Option<()> {
        while !share.is_empty() {
            let (start, rest) = share.split_first_chunk()?;
            let (len, rest) = rest.split_first_chunk()?;
            let (start, len) =
                (u32::from_le_bytes(*start) as usize, u32::from_le_bytes(*len) as usize);
            let (bytes, rest) = rest.split_at_checked(len).filter(|_| len > 0)?;
            data.get_mut(start..start + len)?.copy_from_slice(bytes);
            self.runs.push(start..start + len);
            share = rest;
        }
        Some(())
    }
}

impl Running {
    /// How much of the buffer rides the tree: all of it, or none.
    fn carried(&self) -> usize {
        if self.transfer.is_some() { 0 } else { self.layout.total() }
    }

    pub(super) fn header(&self, kind: Kind, group: GroupId) -> Header {
        Header::new(kind, group, self.number).with_call(self.call)
    }
}

impl Node {
    pub(super) fn begin_on_tree(&mut self, id: RequestId) {
        let group = self.requests[id].group;
        if !self.running(id).floods {
            let unheard = self.calls(group).neighbour_set.clone();
            let running = self.running(id);
            let own = running.layout.block(running.members.rank());
            let runs =
                Vec::from_iter(Some(own).filter(|own| !own.is_empty() && running.carried() > 0));
            running.stage =
                Stage::Exchange(Exchange { unheard, shared_with: None, runs, result: None });
            return;
        }
        let running = self.running(id);
        match running.members.toward(running.call.root) {
            Some(upstream) => running.stage = Stage::Flood(upstream),
            None => self.pass_result(id, None, None),
        }
    }

    /// Takes in a neighbour's frame for the running call.
    pub(super) fn place_frame(
        &mut self,
        id: RequestId,
        from: u32,
        header: Header,
        payload: Payload,
    ) -> Result<(), Violation> {
        let request = &mut self.requests[id];
        let (group, Work::Collective(running)) = (request.group, &mut request.work) else {
            return Ok(());
        };
        if header.call() != running.call {
            self.mismatch(group, header.number(), from, header.call());
            return Ok(());
        }
        let data = &mut request.memory.buffer.bytes_mut()[..running.carried()];
        let is_result = header.kind == Kind::Result;
        let expected = match &mut running.stage {
            Stage::Flood(upstream) => is_result && *upstream == from,
            Stage::Exchange(exchange) => {
                exchange.unheard.remove(&from) && (!is_result || exchange.shared_with == Some(from))
            }
            _ => false,
        };
        if !expected || (is_result && payload.len() != data.len()) {
            return Err(Violation("a frame that does not fit the call"));
        }
        if is_result {
            data.copy_from_slice(&payload);
        }
        let owned = match &payload {
            Payload::Shared(bytes) => Some(bytes.clone()),
            Payload::Borrowed(_) => None,
        };
        match &mut running.stage {
            Stage::Exchange(exchange) if is_result => exchange.result = owned,
            Stage::Exchange(exchange) => {
                exchange.place_share(&payload, data).ok_or(Violation("a malformed share"))?;
            }
            _ => self.pass_result(id, Some(from), owned),
        }
        Ok(())
    }

    pub(super) fn advance_exchange(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        let Work::Collective(running) = &mut request.work else { return };
        let header = running.header(Kind::Share, request.group);
        let Stage::Exchange(exchange) = &mut running.stage else { return };
        if exchange.unheard.is_empty() {
            let (shared_with, result) = (exchange.shared_with, exchange.result.take());
            self.pass_result(id, shared_with, result);
        } else if exchange.unheard.len() == 1 && exchange.shared_with.is_none() {
            let last = exchange.unheard().next();
            exchange.shared_with = last;
            let share = exchange.encode_share(request.memory.buffer.bytes());
            if let Some(link) = last.and_then(|last| self.data_link_to(last)) {
                link.outbox.push_shared(header, &share.into());
            }
        }
    }

    /// Sends the result to every neighbour but one, which ends the call's time on the tree.
    fn pass_result(&mut self, id: RequestId, except: Option<u32>, mut result: Option<Bytes>) {
        let group = self.requests[id].group;
        let running = self.running(id);
        let (header, len, floods) =
            (running.header(Kind::Result, group), running.carried(), running.floods);
        for index in 0..self.calls(group).neighbours.len() {
            let neighbour = self.calls(group).neighbours[index];
            if Some(neighbour) == except {
                continue;
            }
            // In an exchange, we have heard from each of them.
            if floods && self.fail_if_left(id, neighbour) {
                return;
            }
            let data = &self.requests[id].memory.buffer.bytes()[..len];
            let result = result.get_or_insert_with(|| Bytes::copy_from_slice(data));
            if let Some(link) = self.data_link_to(neighbour) {
                link.outbox.push_shared(header, result);
            }
        }
        self.running(id).stage = Stage::Transfer;
        self.advance_transfer(id);
    }
}
