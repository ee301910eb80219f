//! Collectives whose wait is cancelled. They go on unseen until the caller makes them again.

use crate::error::Phase;
use crate::group::wire::{Call, CallKind};
use crate::group::{Buffer, Node, RequestId};
use crate::{Cause, Error, Result};

impl Node {
    pub(in crate::group) fn suspend_collective(&mut self, id: RequestId) {
        let group = self.requests[id].group;
        let kind = self.running(id).call.kind;
        // An alltoall may have overwritten its input, so the caller could not make it again.
        if kind == CallKind::Alltoall || self.calls(group).queue.back() != Some(&id) {
            self.requests[id].orphan = true;
            return self.abort(group, "it cancelled a collective that cannot be made again");
        }
        if let Err(why) = self.requests[id].memory.buffer.detach(&mut self.headroom) {
            return self.break_off(id, &why);
        }
        self.stop_waiting(id);
        self.calls(group).suspended = Some(id);
    }

    /// Peers may hold what a cancelled call gave. So the next call takes it up again, and must be
    /// the very same.
    pub(super) fn resume(
        &mut self,
        id: RequestId,
        call: Call,
        mut buffer: Buffer,
    ) -> Result<RequestId> {
        let group = self.requests[id].group;
        let running = self.running(id);
        let (earlier, own) = (running.call, running.layout.block(running.members.rank()));
        let held = self.requests[id].memory.buffer.bytes();
        if earlier != call || held.get(own.clone()) != buffer.bytes().get(own) {
            let summary = format!(
                "{} cancelled {earlier}, and then called {call} {}",
                self.local_party(),
                if earlier == call { "with other data" } else { "in its place" },
            );
            let error = Error::new(Cause::CallMismatch, summary)
                .with_phase(Phase::Call)
                .with_ranks([self.me.id.rank].into_iter().collect())
                .with_advice("repeat the cancelled call first, or shrink to a new group");
            self.fail(group, error.clone());
            return Err(error);
        }
        buffer.bytes_mut().copy_from_slice(held);
        self.requests[id].memory.buffer = buffer;
        self.calls(group).suspended = None;
        Ok(id)
    }
}
