//! Calls in flight, from their start until the caller has taken the result.

mod clock;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use slab::Slab;

pub(super) use self::clock::{Due, WaitClock};
use super::buffer::{Buffer, BufferId};
use super::directory::Members;
use super::ids::{GroupId, LinkId, RequestId, Set};
use super::limits::{Limit, MAX_REQUESTS};
use super::wire::Call;
use crate::{RankSet, Result, memory};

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
    /// The dial that has given the driver a connection. The caller must close it.
    pub ticket: Option<LinkId>,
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

/// What a request is for. Ranks here are world ranks.
#[derive(Clone, Copy, Debug)]
pub(super) enum Work {
    Join,
    Collective {
        number: u64,
        call: Call,
    },
    /// `from` is `None` for a receive from anyone, until it has claimed a message.
    Receive {
        tag: i32,
        from: Option<u32>,
        claim: Claim,
    },
    /// A send whose data is still in the caller's memory.
    Send {
        peer: u32,
        offer: u64,
    },
    /// A wait for a rank to leave the group.
    Watch {
        peer: u32,
    },
    Connect {
        peer: u32,
        ticket: LinkId,
    },
    /// A shrink whose barrier has failed here, and may have ended on other ranks.
    Agreement,
    /// The close of one group, which waits until what it sent is delivered.
    Close,
    Leave,
}

/// How far a receive has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Claim {
    /// With `grows`, its buffer is made to fit the message.
    Posted { grows: bool },
    /// It has the message of this serial number, or is pulling it on this stream.
    Claimed { serial: u64, stream: Option<u64> },
}

/// The requests of one rank, indexed so that no operation has to look at them all.
#[derive(Default)]
pub(super) struct Requests {
    slots: Slab<Request>,
    pending: BTreeSet<(GroupId, RequestId)>,
    /// Those that a thread waits for, so that this rank is not free to do anything else.
    blocking: Set<RequestId>,
    /// Those that have ended since the driver last asked.
    ended: Vec<RequestId>,
    count: u64,
}

struct Request {
    /// Tells it from a later request with the same id.
    serial: u64,
    group: GroupId,
    work: Work,
    buffer: Option<BufferId>,
    clock: WaitClock,
    /// Nobody will take the result.
    is_orphan: bool,
    result: Option<Result<Outcome>>,
}

impl Outcome {
    pub(super) fn of_group(id: GroupId, members: Arc<Members>) -> Self {
        Self { group: Some((id, members)), ..Self::default() }
    }
}

impl Requests {
    /// Whether `insert` may be called.
    pub(super) fn check_room(&self) -> Result<()> {
        let len = self.slots.len();
        if len >= MAX_REQUESTS {
            return Err(Limit::Requests.into());
        }
        if len == self.slots.capacity() {
            // The slab is about to double, and the indexes grow with it.
            memory::probe(4 * len * size_of::<Request>())?;
        }
        Ok(())
    }

    pub(super) fn insert(
        &mut self,
        group: GroupId,
        work: Work,
        buffer: Option<BufferId>,
        clock: WaitClock,
    ) -> RequestId {
        self.count += 1;
        let request = Request {
            serial: self.count,
            group,
            work,
            buffer,
            clock,
            is_orphan: false,
            result: None,
        };
        let id = RequestId::from_index(self.slots.insert(request));
        self.pending.insert((group, id));
        id
    }

    pub(super) fn end(&mut self, id: RequestId, result: Result<Outcome>) {
        debug_assert!(self.is_pending(id), "a request ends once");
        self.unindex(id);
        self.slots[id.index()].result = Some(result);
        self.ended.push(id);
    }

    pub(super) fn remove(&mut self, id: RequestId) -> Option<Result<Outcome>> {
        if self.is_pending(id) {
            self.unindex(id);
        }
        self.slots.remove(id.index()).result
    }

    pub(super) fn is_pending(&self, id: RequestId) -> bool {
        self.slots.get(id.index()).is_some_and(|request| request.result.is_none())
    }

    pub(super) fn has_ended(&self, id: RequestId) -> bool {
        self.slots.get(id.index()).is_some_and(|request| request.result.is_some())
    }

    pub(super) fn exists(&self, id: RequestId) -> bool {
        self.slots.contains(id.index())
    }

    pub(super) fn serial(&self, id: RequestId) -> u64 {
        self.slots[id.index()].serial
    }

    pub(super) fn group(&self, id: RequestId) -> GroupId {
        self.slots[id.index()].group
    }

    pub(super) fn work(&self, id: RequestId) -> Work {
        self.slots[id.index()].work
    }

    pub(super) fn set_work(&mut self, id: RequestId, work: Work) {
        self.slots[id.index()].work = work;
    }

    pub(super) fn buffer(&self, id: RequestId) -> Option<BufferId> {
        self.slots[id.index()].buffer
    }

    pub(super) fn clock(&self, id: RequestId) -> &WaitClock {
        &self.slots[id.index()].clock
    }

    pub(super) fn clock_mut(&mut self, id: RequestId) -> &mut WaitClock {
        &mut self.slots[id.index()].clock
    }

    pub(super) fn is_orphan(&self, id: RequestId) -> bool {
        self.slots[id.index()].is_orphan
    }

    pub(super) fn orphan(&mut self, id: RequestId) {
        self.slots[id.index()].is_orphan = true;
    }

    pub(super) fn pending(&self) -> Vec<RequestId> {
        self.pending.iter().map(|&(_, id)| id).collect()
    }

    pub(super) fn pending_in(&self, group: GroupId) -> Vec<RequestId> {
        let [first, last] = [0, usize::MAX].map(|index| (group, RequestId::from_index(index)));
        self.pending.range(first..=last).map(|&(_, id)| id).collect()
    }

    pub(super) fn drain_ended(&mut self) -> impl Iterator<Item = RequestId> {
        self.ended.drain(..)
    }

    pub(super) fn set_blocking(&mut self, id: RequestId, is_blocking: bool) {
        if is_blocking {
            self.blocking.insert(id);
        } else {
            self.blocking.remove(&id);
        }
    }

    pub(super) fn is_blocking(&self, id: RequestId) -> bool {
        self.blocking.contains(&id)
    }

    /// The oldest request that a thread waits for.
    pub(super) fn oldest_blocking(&self) -> Option<RequestId> {
        self.blocking.iter().copied().min_by_key(|&id| self.serial(id))
    }

    fn unindex(&mut self, id: RequestId) {
        self.pending.remove(&(self.group(id), id));
        self.blocking.remove(&id);
    }
}
