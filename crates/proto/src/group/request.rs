//! Calls in flight, from their start until the caller has taken the result.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use slab::Slab;

use super::buffer::{Buffer, Memory};
use super::collective::Running;
use super::limits::MAX_REQUESTS;
use super::mail::Receive;
use super::stall::Patience;
use super::{GroupId, Members, Node};
use crate::{Cause, Error, RankSet, Result};

/// A request of one node. It is spent once it has been polled to its end, or withdrawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(usize);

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

#[derive(Default)]
pub(super) struct Requests {
    slots: Slab<Request>,
    pending: usize,
    /// No request needs attention before this.
    next_check: Option<Instant>,
    any_ended: bool,
}

pub(super) struct Request {
    pub group: GroupId,
    pub work: Work,
    pub memory: Memory,
    pub patience: Patience,
    /// A thread waits for it, so this rank is not free to do anything else.
    pub blocking: bool,
    /// Nobody will take the result.
    pub orphan: bool,
    pub result: Option<Result<Outcome>>,
}

pub(super) enum Work {
    Join,
    Collective(Running),
    Receive(Receive),
    /// A send whose data is still in the caller's memory.
    Send {
        offer: u64,
    },
    Leave,
}

impl Requests {
    pub(super) fn pending(&self) -> impl Iterator<Item = (RequestId, &Request)> {
        let pending = self.slots.iter().filter(|(_, request)| request.result.is_none());
        pending.map(|(id, request)| (RequestId(id), request))
    }

    pub(super) fn select(&self, wanted: impl Fn(&Request) -> bool) -> Vec<RequestId> {
        self.pending().filter(|(_, request)| wanted(request)).map(|(id, _)| id).collect()
    }

    pub(super) fn is_pending(&self, id: RequestId) -> bool {
        self.slots.get(id.0).is_some_and(|request| request.result.is_none())
    }

    pub(super) fn check_by(&mut self, time: Option<Instant>) {
        self.next_check = [self.next_check, time].into_iter().flatten().min();
    }

    pub(super) fn next_check(&self) -> Option<Instant> {
        self.next_check.filter(|_| self.pending > 0)
    }

    pub(super) fn clear_next_check(&mut self) {
        self.next_check = None;
    }

    pub(super) fn remove(&mut self, id: RequestId) -> Request {
        let request = self.slots.remove(id.0);
        self.pending -= usize::from(request.result.is_none());
        request
    }
}

impl Index<RequestId> for Requests {
    type Output = Request;

    fn index(&self, id: RequestId) -> &Request {
        &self.slots[id.0]
    }
}

impl IndexMut<RequestId> for Requests {
    fn index_mut(&mut self, id: RequestId) -> &mut Request {
        &mut self.slots[id.0]
    }
}

impl Node {
    /// The result of a request, once it has one. That spends the request.
    pub fn poll_request(&mut self, id: RequestId) -> Option<Result<Outcome>> {
        self.requests.slots.get(id.0)?.result.as_ref()?;
        let Request { result, memory, .. } = self.requests.remove(id);
        Some(result?.map(|outcome| Outcome { buffer: memory.buffer, ..outcome }))
    }

    /// Whether any request has ended since this was last asked.
    pub fn take_any_ended(&mut self) -> bool {
        std::mem::take(&mut self.requests.any_ended)
    }

    /// Says whether a thread waits for the request. If one does, a peer that waits for this rank
    /// is told whom this rank waits for in turn.
    pub fn set_blocking(&mut self, id: RequestId, blocking: bool) {
        if let Some(request) = self.requests.slots.get_mut(id.0) {
            request.blocking = blocking;
        }
    }

    /// Gives up on a request, and stops using any memory that it was lent. A receive leaves its
    /// message for the next one. A send or a collective counts as made, and goes on unseen.
    pub fn abandon(&mut self, id: RequestId) {
        let Some(request) = self.requests.slots.get_mut(id.0) else { return };
        match (&request.work, &request.result) {
            (Work::Receive(_), _) => self.withdraw_receive(id),
            (_, Some(_)) => {
                let result = self.requests.remove(id).result;
                self.discard(result);
            }
            (&Work::Send { offer }, None) => {
                request.orphan = true;
                self.buffer_offer(offer);
            }
            (Work::Join, None) => {
                request.orphan = true;
                self.abort(GroupId::WORLD, "it gave up the join");
            }
            (Work::Collective(_) | Work::Leave, None) => {
                request.orphan = true;
                request.memory.buffer.detach();
            }
        }
    }

    /// Ends the wait of a blocking call, which then has no effect that the caller can see, and
    /// returns `reason`. A collective stays open, for the caller to make again. A send cannot be
    /// taken back, so it is buffered and succeeds.
    pub fn interrupt(&mut self, id: RequestId, reason: Error) -> Result<Outcome> {
        if let Some(result) = self.poll_request(id) {
            return result;
        }
        match self.requests.slots.get(id.0).map(|request| &request.work) {
            Some(Work::Collective(_)) => self.suspend_collective(id),
            Some(Work::Send { .. }) => {
                self.abandon(id);
                return Ok(Outcome::default());
            }
            _ => self.abandon(id),
        }
        Err(reason)
    }

    /// The requests that have not ended.
    pub fn waits(&self) -> Vec<Wait> {
        let wait = |(_, request): (RequestId, &Request)| Wait {
            call: self.describe(request),
            waited: self.now - request.patience.started,
            ranks: match (&request.work, &self.join) {
                (Work::Join, Some(join)) => join.missing(),
                _ => self.awaited(request).into_iter().collect(),
            },
        };
        self.requests.pending().map(wait).collect()
    }

    pub(super) fn add_request(&mut self, group: GroupId, work: Work, buffer: Buffer) -> RequestId {
        let patience = Patience::new(self.now, self.timeout);
        if self.requests.pending == 0 {
            self.requests.next_check = None;
        }
        self.requests.check_by(patience.next_check());
        self.requests.pending += 1;
        RequestId(self.requests.slots.insert(Request {
            group,
            work,
            memory: Memory { buffer, scratch: Vec::new() },
            patience,
            blocking: false,
            orphan: false,
            result: None,
        }))
    }

    pub(super) fn check_room_for_request(&self) -> Result<()> {
        if self.requests.slots.len() < MAX_REQUESTS {
            return Ok(());
        }
        let summary = format!("{MAX_REQUESTS} requests are in flight, which is the limit");
        Err(Error::new(Cause::LimitExceeded, summary))
    }

    /// Gives a request its result. Whatever else refers to it must be gone.
    pub(super) fn end_request(&mut self, id: RequestId, result: Result<Outcome>) {
        self.inquiries.forget(id);
        if self.requests[id].orphan {
            self.requests.remove(id);
            return self.discard(Some(result));
        }
        self.requests[id].result = Some(result);
        self.requests.pending -= 1;
        self.requests.any_ended = true;
    }

    /// The world ranks that a request waits to hear from.
    pub(super) fn awaited(&self, request: &Request) -> Vec<u32> {
        let mut ranks = match &request.work {
            Work::Join => Vec::new(),
            Work::Collective(running) => running.awaited(),
            Work::Receive(receive) => receive.awaited().into_iter().collect(),
            Work::Send { offer } => vec![self.offers[*offer].peer],
            Work::Leave => self.unflushed_peers(),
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
            Work::Leave => "close".into(),
        };
        match self.members(request.group) {
            Ok(members) if request.group != GroupId::WORLD => {
                format!("{call} in a subgroup of {} ranks", members.size())
            }
            _ => call,
        }
    }

    fn discard(&mut self, result: Option<Result<Outcome>>) {
        if let Some(Ok(Outcome { group: Some((group, _)), .. })) = result {
            self.release(group);
        }
    }
}
