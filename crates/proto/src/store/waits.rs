//! The calls that wait for keys. A write costs only as much as the waits that it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use foldhash::HashMap;

use super::table::no_memory;
use super::wire::{CallKey, Command};
use crate::Result;
use crate::memory::Headroom;

/// The most that listing a wait under one key costs, besides two copies of the key: three
/// allocations, on each of which `malloc` may spend a page when it is near its limit.
const KEY_COST: usize = 12 << 10;

/// What a wait requires of each of its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Condition {
    /// The key has a value, or an item in its queue.
    Present,
    /// The key's counter has reached this.
    Count(i64),
    /// The key's queue has an item.
    Item,
    /// All other clients have left. Such a wait is listed under the empty key.
    Alone,
}

pub(super) struct Wait {
    pub call: CallKey,
    pub id: u64,
    pub command: Command,
    pub request: Vec<u8>,
}

struct Entry {
    wait: Wait,
    condition: Condition,
    keys: Vec<Box<[u8]>>,
    unmet: usize,
}

/// Waits are numbered as they come, so a queue serves the oldest first.
#[derive(Default)]
pub(super) struct Waits {
    last_number: u64,
    entries: HashMap<u64, Entry>,
    by_key: HashMap<Box<[u8]>, BTreeSet<(Condition, u64)>>,
    by_call: BTreeMap<CallKey, u64>,
    headroom: Headroom,
}

impl Waits {
    /// Copies the keys of a new wait, if there is memory to [`insert`](Self::insert) it too.
    pub(super) fn make_room<'a>(
        &mut self,
        keys: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Result<Vec<Box<[u8]>>> {
        self.entries.try_reserve(1).map_err(|_| no_memory())?;
        self.by_key.try_reserve(keys.clone().count()).map_err(|_| no_memory())?;
        let cost = keys.clone().map(|key| KEY_COST + 2 * key.len()).sum();
        self.headroom.claim(cost).map_err(|_| no_memory())?;
        Ok(keys.map(Box::from).collect())
    }

    pub(super) fn insert(&mut self, wait: Wait, condition: Condition, mut keys: Vec<Box<[u8]>>) {
        debug_assert!(!self.by_call.contains_key(&wait.call));
        self.last_number += 1;
        let number = self.last_number;
        keys.retain(|key| self.by_key.entry(key.clone()).or_default().insert((condition, number)));
        self.by_call.insert(wait.call, number);
        self.entries.insert(number, Entry { wait, condition, unmet: keys.len(), keys });
    }

    pub(super) fn remove(&mut self, call: CallKey) -> Option<Wait> {
        let number = self.by_call.remove(&call)?;
        let entry = self.entries.remove(&number)?;
        for key in &entry.keys {
            self.unlist(key, (entry.condition, number));
        }
        Some(entry.wait)
    }

    /// The waits of one client.
    pub(super) fn of(&self, client: u64) -> impl Iterator<Item = &Wait> {
        let numbers = self.by_call.range(CallKey::all_of(client));
        numbers.filter_map(|(_, number)| Some(&self.entries.get(number)?.wait))
    }

    pub(super) fn any_for(&self, key: &[u8]) -> bool {
        self.by_key.contains_key(key)
    }

    /// Notes that `key` satisfies these conditions, oldest wait first, until that completes a wait.
    pub(super) fn satisfy(&mut self, key: &[u8], met: RangeInclusive<Condition>) -> Option<Wait> {
        let range = (*met.start(), 0)..=(*met.end(), u64::MAX);
        loop {
            let listed = *self.by_key.get(key)?.range(range.clone()).next()?;
            self.unlist(key, listed);
            let entry = self.entries.get_mut(&listed.1)?;
            entry.unmet -= 1;
            if entry.unmet == 0 {
                let call = entry.wait.call;
                return self.remove(call);
            }
        }
    }

    fn unlist(&mut self, key: &[u8], listed: (Condition, u64)) {
        if let Some(waits) = self.by_key.get_mut(key)
            && waits.remove(&listed)
            && waits.is_empty()
        {
            self.by_key.remove(key);
        }
    }
}
