//! Calls in flight, from their start until the caller has taken the result.

mod table;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::table::RequestId;
pub(super) use self::table::Requests;
use super::buffer::{Buffer, Memory};
use super::collective::Running;
use super::mail::Receive;
use super::stall::Patience;
use super::{GroupId, Members, Node};
use crate::{Error, RankSet, Result};

/// What a request ends with. Each call fills in the fields that apply to it.
#[derive(Default)]
pub struct Outcome {
    /// The buffer that the call was given.
    pub buffer: Buffer,
    /// The sender of a message, as a rank of the group.
    pub from: u32,
    /// The length of a message.
    pub len: usize,
    /// The group that a join, a split or a shrink made. The caller must close it.
    pub group: Option<(GroupId, Arc<Members>)>,
}

/// A request that has not ended, for people to read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wait {
    /// The call.
    pub call: String,
    /// How long it has waited.
    pub waited: Duration,
    /// The ranks that it waits to hear from directly or, at the top of a join, that are missing.
    pub ranks: RankSet,
}

pub(super) struct Request {
    /// Tells it from a later request with the same id.
    pub serial: u64,
    pub group: GroupId,
    pub work: Work,
    pub memory: Memory,
    pub patience: Patience,
    /// Nobody will take the result.
    pub orphan: bool,
}

pub(super) enum Work {
    Join,
    Collective(Running),
    Receive(Receive),
    /// A send whose data is still in the caller's memory.
    Send {
        offer: u64,
    },
    /// A wait for a world rank to leave the group.
    Watch {
        peer: u32,
    },
    /// A shrink whose barrier has failed here, and may have ended on other ranks.
    Agreement,
    /// The close of one group, which waits until what it sent is delivered.
    Close,
    Leave,
}

impl Node {
    /// The result of a request, once it has one. That spends the request.
    pub fn poll_request(&mut self, id: RequestId) -> Option<Result<Outcome>> {
        if !self.requests.has_ended(id) {
            return None;
        }
        let (Request { memory, .. }, result) = self.requests.remove(id);
        Some(result?.map(|outcome| Outcome { buffer: memory.buffer, ..outcome }))
    }

    /// The requests that have ended since this was last asked.
    pub fn drain_ended(&mut self) -> impl Iterator<Item = RequestId> {
        self.requests.drain_ended()
    }

    /// Says whether a thread waits for the request. A receive's timeout runs only while one does,
    /// and that of any other call from the first wait on. Meanwhile, a peer that waits for this rank
    /// is told whom this rank waits for in turn.
    pub fn set_blocking(&mut self, id: RequestId, blocking: bool) {
        if !self.requests.is_pending(id) {
            return;
        }
        // A rank that only watches another is not held up by it.
        let is_watch = matches!(self.requests[id].work, Work::Watch { .. });
        self.requests.set_blocking(id, blocking && !is_watch);
        match self.requests[id].work {
            Work::Receive(_) if blocking => self.start_clock(id),
            Work::Receive(_) => self.requests[id].patience.stop(self.now),
            _ => self.note_poll(id),
        }
    }

    /// Says that the caller has looked at the request, with no wait. That starts the timeout of any
    /// call but a receive, for which it only has the sender's link watched.
    pub fn note_poll(&mut self, id: RequestId) {
        if !self.requests.is_pending(id) {
            return;
        }
        match self.requests[id].work {
            Work::Receive(_) => {
                self.requests[id].patience.note_poll(self.now);
                self.schedule_check(id);
            }
            Work::Collective(_) => self.attend_to_collective(id),
            _ => self.start_clock(id),
        }
    }

    /// Gives up on a request, and stops using any memory that it was lent. A receive leaves its
    /// message for the next one. A send or a collective counts as made, and goes on unseen.
    ///
    /// It fails, and changes nothing, if the call cannot go on without the caller's memory. The
    /// caller can then wait for it, or [`abandon`](Self::abandon) it.
    pub fn try_abandon(&mut self, id: RequestId) -> Result<()> {
        let Some(request) = self.requests.get(id) else { return Ok(()) };
        match request.work {
            Work::Receive(_) => self.withdraw_receive(id),
            _ if self.requests.has_ended(id) => self.discard(id),
            Work::Watch { .. } => drop(self.requests.remove(id)),
            Work::Send { offer } => {
                self.buffer_offer(offer)?;
                self.discard(id);
            }
            Work::Join => {
                self.requests[id].orphan = true;
                self.abort(GroupId::WORLD, "it gave up the join");
            }
            Work::Collective(_) | Work::Agreement | Work::Close | Work::Leave => {
                self.requests[id].memory.buffer.detach(&mut self.headroom)?;
                self.requests[id].orphan = true;
                self.stop_waiting(id);
            }
        }
        Ok(())
    }

    /// Like [`try_abandon`](Self::try_abandon), but a call that cannot go on aborts its group.
    pub fn abandon(&mut self, id: RequestId) {
        if let Err(why) = self.try_abandon(id) {
            self.break_off(id, &why);
        }
    }

    /// Ends the wait of a blocking call, which then has no effect that the caller can see, and
    /// returns `reason`. A collective stays open, for the caller to make again. A send that its
    /// receiver has been told of cannot be taken back, so it is buffered and succeeds.
    pub fn interrupt(&mut self, id: RequestId, reason: Error) -> Result<Outcome> {
        if let Some(result) = self.poll_request(id) {
            return result;
        }
        match self.requests.get(id).map(|request| &request.work) {
            Some(Work::Collective(_)) => self.suspend_collective(id),
            Some(&Work::Send { offer }) if self.offers[offer].is_held_back() => {
                self.requests[id].orphan = true;
                self.drop_offer(offer, Ok(()));
            }
            Some(Work::Send { .. }) => {
                let buffered = self.try_abandon(id).inspect_err(|why| self.break_off(id, why));
                return buffered.map(|()| Outcome::default());
            }
            _ => self.abandon(id),
        }
        Err(reason)
    }

    /// The requests that have not ended.
    pub fn waits(&self) -> Vec<Wait> {
        let wait = |request: &Request| Wait {
            call: self.describe(request),
            waited: self.now - request.patience.started,
            ranks: match (&request.work, &self.join) {
                (Work::Join, Some(join)) => join.missing(),
                _ => self.awaited(request).into_iter().collect(),
            },
        };
        self.requests.pending().into_iter().map(|id| wait(&self.requests[id])).collect()
    }

    pub(super) fn add_request(&mut self, group: GroupId, work: Work, buffer: Buffer) -> RequestId {
        // Other ranks' joins and closes depend on ours, whether or not anyone waits for it here.
        let starts_now = matches!(work, Work::Join | Work::Close | Work::Leave);
        let (serial, patience) = (self.next_serial(), Patience::new(self.now, self.timeout));
        let memory = Memory { buffer, scratch: Vec::new() };
        let id =
            self.requests.insert(Request { serial, group, work, memory, patience, orphan: false });
        if starts_now {
            self.start_clock(id);
        }
        id
    }

    pub(super) fn start_clock(&mut self, id: RequestId) {
        self.requests[id].patience.start(self.now);
        self.schedule_check(id);
    }

    pub(super) fn schedule_check(&mut self, id: RequestId) {
        if let Some(time) = self.requests[id].patience.next_check(self.now) {
            self.requests.check_by(id, time);
        }
    }

    /// The caller no longer waits for a call that goes on.
    pub(super) fn stop_waiting(&mut self, id: RequestId) {
        self.requests.set_blocking(id, false);
        if let Work::Collective(_) = self.requests[id].work {
            self.stop_collective_clock(id);
        }
    }

    /// Ends a call that peers count on, and whose memory the caller takes back.
    pub(super) fn break_off(&mut self, id: RequestId, why: &Error) {
        let request = &mut self.requests[id];
        request.orphan = true;
        let (group, serial) = (request.group, request.serial);
        self.abort(group, &format!("it gave up a call that cannot go on alone: {}", why.summary));
        // The abort did nothing if the send has outlived its group.
        if let Some(&Request { work: Work::Send { offer }, .. }) =
            self.requests.get(id).filter(|request| request.serial == serial)
        {
            self.drop_offer(offer, Err(why.clone()));
        }
    }

    /// Gives a request its result. Whatever else refers to it must be gone.
    pub(super) fn end_request(&mut self, id: RequestId, result: Result<Outcome>) {
        self.requests.end(id, result);
        if self.requests[id].orphan {
            self.discard(id);
        }
    }

    /// The world ranks that a request waits to hear from.
    pub(super) fn awaited(&self, request: &Request) -> Vec<u32> {
        let mut ranks = match &request.work {
            Work::Join => Vec::new(),
            Work::Collective(running) => running.awaited(),
            Work::Receive(receive) => receive.awaited().into_iter().collect(),
            Work::Send { offer } => vec![self.offers[*offer].peer],
            Work::Watch { peer } => vec![*peer],
            Work::Agreement => self.agreements.awaited(request.group),
            Work::Close => self.undelivered(Some(request.group)).iter().collect(),
            Work::Leave => self.unflushed_peers().iter().collect(),
        };
        ranks.retain(|&rank| rank != self.me.id.rank);
        ranks
    }

    pub(super) fn describe(&self, request: &Request) -> String {
        let call = match &request.work {
            Work::Join => "join".into(),
            Work::Collective(running) => running.to_string(),
            Work::Receive(receive) => format!("recv with tag {}", receive.tag),
            Work::Send { .. } => "send".into(),
            Work::Watch { .. } => "watch".into(),
            Work::Agreement => "shrink".into(),
            Work::Close | Work::Leave => "close".into(),
        };
        match self.members(request.group) {
            Ok(members) if request.group != GroupId::WORLD => {
                format!("{call} in a subgroup of {} ranks", members.size())
            }
            _ => call,
        }
    }

    /// Drops a request that has ended, and closes any group that it made.
    fn discard(&mut self, id: RequestId) {
        if let (_, Some(Ok(Outcome { group: Some((group, _)), .. }))) = self.requests.remove(id) {
            self.release(group);
        }
    }
}
