//! The requests of one rank, indexed so that no operation has to look at them all.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::time::Instant;

use slab::Slab;

use super::{Outcome, Request};
use crate::group::limits::MAX_REQUESTS;
use crate::group::{GroupId, Set};
use crate::{Cause, Error, Result, memory};

/// A request of one node. It is spent once it has been polled to its end, or withdrawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(usize);

#[derive(Default)]
pub(in crate::group) struct Requests {
    slots: Slab<Slot>,
    pending: BTreeSet<(GroupId, RequestId)>,
    timers: BTreeSet<(Instant, RequestId)>,
    /// Those that a thread waits for, so that this rank is not free to do anything else.
    blocking: Set<RequestId>,
    /// Those that have ended since the driver last asked.
    ended: Vec<RequestId>,
}

struct Slot {
    request: Request,
    timer: Option<Instant>,
    result: Option<Result<Outcome>>,
}

impl Requests {
    /// Whether `insert` may be called.
    pub(in crate::group) fn check_room(&self) -> Result<()> {
        let len = self.slots.len();
        if len >= MAX_REQUESTS {
            let summary = format!("{MAX_REQUESTS} requests are in flight, which is the limit");
            return Err(Error::new(Cause::LimitExceeded, summary));
        }
        if len == self.slots.capacity() {
            // The slab is about to double, and the indexes grow with it.
            memory::probe(4 * len * size_of::<Slot>())?;
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, request: Request) -> RequestId {
        let group = request.group;
        let id = RequestId(self.slots.insert(Slot { request, timer: None, result: None }));
        self.pending.insert((group, id));
        id
    }

    pub(super) fn end(&mut self, id: RequestId, result: Result<Outcome>) {
        self.unindex(id);
        self.slots[id.0].result = Some(result);
        self.ended.push(id);
    }

    pub(in crate::group) fn remove(&mut self, id: RequestId) -> (Request, Option<Result<Outcome>>) {
        if self.is_pending(id) {
            self.unindex(id);
        }
        let Slot { request, result, .. } = self.slots.remove(id.0);
        (request, result)
    }

    pub(super) fn get(&self, id: RequestId) -> Option<&Request> {
        self.slots.get(id.0).map(|slot| &slot.request)
    }

    pub(in crate::group) fn is_pending(&self, id: RequestId) -> bool {
        self.slots.get(id.0).is_some_and(|slot| slot.result.is_none())
    }

    pub(super) fn has_ended(&self, id: RequestId) -> bool {
        self.slots.get(id.0).is_some_and(|slot| slot.result.is_some())
    }

    pub(in crate::group) fn pending(&self) -> Vec<RequestId> {
        self.pending.iter().map(|&(_, id)| id).collect()
    }

    pub(in crate::group) fn pending_in(&self, group: GroupId) -> Vec<RequestId> {
        let range = (group, RequestId(0))..=(group, RequestId(usize::MAX));
        self.pending.range(range).map(|&(_, id)| id).collect()
    }

    pub(super) fn drain_ended(&mut self) -> impl Iterator<Item = RequestId> {
        self.ended.drain(..)
    }

    pub(in crate::group) fn set_blocking(&mut self, id: RequestId, blocking: bool) {
        if blocking {
            self.blocking.insert(id);
        } else {
            self.blocking.remove(&id);
        }
    }

    /// The oldest request that a thread waits for.
    pub(in crate::group) fn oldest_blocking(&self) -> Option<&Request> {
        self.blocking.iter().map(|&id| &self[id]).min_by_key(|request| request.serial)
    }

    /// Has a pending request checked at `time`, unless a check is due sooner.
    pub(in crate::group) fn check_by(&mut self, id: RequestId, time: Instant) {
        let timer = &mut self.slots[id.0].timer;
        if timer.is_some_and(|set| set <= time) {
            return;
        }
        if let Some(later) = timer.replace(time) {
            self.timers.remove(&(later, id));
        }
        self.timers.insert((time, id));
    }

    pub(in crate::group) fn next_check(&self) -> Option<Instant> {
        self.timers.first().map(|&(time, _)| time)
    }

    /// Takes the timer of a request whose check is due.
    pub(in crate::group) fn pop_due(&mut self, now: Instant) -> Option<RequestId> {
        self.next_check().filter(|&time| time <= now)?;
        let (_, id) = self.timers.pop_first()?;
        self.slots[id.0].timer = None;
        Some(id)
    }

    fn unindex(&mut self, id: RequestId) {
        let slot = &mut self.slots[id.0];
        self.pending.remove(&(slot.request.group, id));
        self.blocking.remove(&id);
        if let Some(time) = slot.timer.take() {
            self.timers.remove(&(time, id));
        }
    }
}

impl Index<RequestId> for Requests {
    type Output = Request;

    fn index(&self, id: RequestId) -> &Request {
        &self.slots[id.0].request
    }
}

impl IndexMut<RequestId> for Requests {
    fn index_mut(&mut self, id: RequestId) -> &mut Request {
        &mut self.slots[id.0].request
    }
}
