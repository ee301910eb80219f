//! Collectives: small ones ride the group's tree, and large ones follow a plan.

mod exchange;
mod layout;
mod plan;
mod queue;
mod running;
mod transfer;

use self::layout::describe;
pub(super) use self::queue::Queue;
use super::buffer::{Buffer, BufferId};
use super::context::Context;
use super::ids::{GroupId, Map, RequestId};
use super::wire::{Call, CallKind, Header, Payload, Violation};
use crate::Result;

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

/// Whose collective it is.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Plain,
    /// The allgather of every rank's colour and key.
    Split,
    /// The first barrier of a group that `parent` is shrunk to. The caller does not hold that yet.
    Shrink {
        parent: GroupId,
    },
}

/// A call that its group's end has cut short.
pub(super) enum Ended {
    Call(RequestId),
    /// With `has_shared`, other ranks may have finished it.
    Shrink {
        request: RequestId,
        parent: GroupId,
        has_shared: bool,
    },
}

/// The collectives of all groups.
#[derive(Default)]
pub(super) struct Collectives(Map<GroupId, Box<Queue>>);

impl Collectives {
    pub(super) fn queue(&self, group: GroupId) -> Option<&Queue> {
        self.0.get(&group).map(Box::as_ref)
    }

    pub(super) fn queue_mut(&mut self, group: GroupId) -> Option<&mut Queue> {
        self.0.get_mut(&group).map(Box::as_mut)
    }

    /// Forgets a group, whose queue has been cleared.
    pub(super) fn remove(&mut self, group: GroupId) {
        self.0.remove(&group);
    }

    pub(super) fn start(
        &mut self,
        cx: &mut Context,
        group: GroupId,
        collective: Collective,
        data: Buffer,
        purpose: Purpose,
    ) -> Result<RequestId> {
        let (mut call, layout) =
            describe(collective, data.bytes().len(), cx.groups().usable(group)?.size())?;
        if let Purpose::Split = purpose {
            call = Call { kind: CallKind::Split, ..call };
        }
        self.open(group).start(cx, call, layout, data, purpose)
    }

    pub(super) fn handle_frame(
        &mut self,
        cx: &mut Context,
        from: u32,
        header: Header,
        payload: Payload,
    ) -> Result<(), Violation> {
        if !cx.groups_mut().admit_data(header.group())? {
            return Ok(());
        }
        self.open(header.group()).handle_frame(cx, from, header, payload)
    }

    /// A peer has all of one flow from this buffer, which may be that of a running call.
    pub(super) fn note_flow_sent(
        &mut self,
        cx: &mut Context,
        to: u32,
        buffer: BufferId,
        group: GroupId,
    ) {
        if let Some(queue) = self.queue_mut(group) {
            queue.note_flow_sent(cx, to, buffer);
        }
    }

    fn open(&mut self, group: GroupId) -> &mut Queue {
        self.0.entry(group).or_insert_with(|| Box::new(Queue::new(group)))
    }
}
