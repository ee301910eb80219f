//! One collective, from its turn in the queue to its end.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::Purpose;
use super::exchange::{Exchange, MISFIT, Turn, place_result};
use super::layout::Layout;
use super::transfer::Transfer;
use crate::group::buffer::BufferId;
use crate::group::context::Context;
use crate::group::directory::Members;
use crate::group::ids::{GroupId, RequestId};
use crate::group::wire::{Call, Header, Kind, Payload, Violation};

pub(super) struct Running {
    pub request: RequestId,
    pub buffer: BufferId,
    pub group: GroupId,
    pub number: u64,
    pub call: Call,
    pub purpose: Purpose,
    pub members: Arc<Members>,
    pub layout: Layout,
    /// Whether the root sends without waiting for anyone.
    pub floods: bool,
    /// The schedule of a large call, which follows an exchange with no data.
    pub transfer: Option<Box<Transfer>>,
    pub stage: Stage,
    /// Where its frames end on each channel. A close waits for them only if the call succeeds.
    pub sent: Vec<(u32, u64)>,
}

pub(super) enum Stage {
    Queued,
    Exchange(Exchange),
    /// Waits for a small broadcast from this neighbour.
    Flood(u32),
    /// A broadcast cannot go on, because this neighbour has left.
    Blocked(u32),
    Transfer,
    Finished,
}

impl Running {
    pub(super) fn own_block(&self) -> Range<usize> {
        self.layout.block(self.members.rank())
    }

    pub(super) fn awaited(&self) -> Vec<u32> {
        match (&self.stage, &self.transfer) {
            (Stage::Exchange(exchange), _) => exchange.unheard().to_vec(),
            (Stage::Flood(rank) | Stage::Blocked(rank), _) => vec![*rank],
            (Stage::Transfer, Some(transfer)) => transfer.awaited(),
            _ => Vec::new(),
        }
    }

    pub(super) fn begin(&mut self, cx: &mut Context) {
        if !self.floods {
            let own = if self.carried() > 0 { self.own_block() } else { 0..0 };
            self.stage = Stage::Exchange(Exchange::new(&cx.groups().neighbours(self.group), own));
        } else if let Some(upstream) = self.members.toward(self.call.root) {
            self.stage = Stage::Flood(upstream);
        } else {
            self.pass_result(cx, None, None);
        }
    }

    /// Takes in a neighbour's frame for this call.
    pub(super) fn take_frame(
        &mut self,
        cx: &mut Context,
        from: u32,
        kind: Kind,
        payload: Payload,
    ) -> Result<(), Violation> {
        let data = &mut cx.memory(self.buffer).buffer_mut().bytes_mut()[..self.carried()];
        match (&mut self.stage, kind) {
            (Stage::Exchange(exchange), Kind::Result) => exchange.take_result(from, payload, data),
            (Stage::Exchange(exchange), _) => exchange.take_share(from, &payload, data),
            (Stage::Flood(upstream), Kind::Result) if *upstream == from => {
                let result = place_result(payload, data)?;
                self.pass_result(cx, Some(from), result);
                Ok(())
            }
            _ => Err(MISFIT),
        }
    }

    /// Sends what can be sent.
    pub(super) fn advance(&mut self, cx: &mut Context) {
        if let Stage::Exchange(exchange) = &mut self.stage {
            match exchange.next_turn(cx.memory(self.buffer).buffer().bytes()) {
                Turn::Wait => {}
                Turn::Share(to, share) => self.send(cx, to, Kind::Share, &share),
                Turn::Result { except, bytes } => self.pass_result(cx, except, bytes),
            }
        }
        if let Stage::Transfer = self.stage {
            let header = self.header(Kind::CallChunk);
            if self
                .transfer
                .as_mut()
                .is_none_or(|transfer| transfer.advance(cx, header, self.buffer))
            {
                self.stage = Stage::Finished;
            }
        }
    }

    /// How much of the buffer rides the tree: all of it, or none.
    fn carried(&self) -> usize {
        if self.transfer.is_some() { 0 } else { self.layout.total() }
    }

    fn header(&self, kind: Kind) -> Header {
        Header::new(kind, self.group, self.number).with_call(self.call)
    }

    /// Sends the result to every neighbour but one, which ends the call's time on the tree.
    fn pass_result(&mut self, cx: &mut Context, except: Option<u32>, mut result: Option<Bytes>) {
        for &neighbour in
            cx.groups().neighbours(self.group).iter().filter(|&&it| Some(it) != except)
        {
            // In an exchange, we have heard from each of them.
            if self.floods && cx.has_left(self.group, neighbour) {
                self.stage = Stage::Blocked(neighbour);
                return;
            }
            let data = &cx.memory(self.buffer).buffer().bytes()[..self.carried()];
            let result = result.get_or_insert_with(|| Bytes::copy_from_slice(data));
            self.send(cx, neighbour, Kind::Result, result);
        }
        self.stage = Stage::Transfer;
    }

    fn send(&mut self, cx: &mut Context, to: u32, kind: Kind, payload: &Bytes) {
        if let Some(sender) = cx.sender(to) {
            sender.push_shared(self.header(kind), payload);
            self.sent.push((to, sender.mark_needed()));
        }
    }
}
