//! The calls that wait for keys. A write costs only as much as the waits that it ends.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use rankwire_proto::memory::Headroom;
use rankwire_proxy::Responder;

use super::table::no_memory;
use super::wire::Command;
use crate::Result;

/// The most that listing a wait under one key costs, besides two copies of the key: three
/// allocations, on each of which `malloc` may spend a page when it is near its limit.
const KEY_COST: usize = 12 << 10;

/// What a wait needs of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    Presence,
    /// The key's counter has reached this.
    Count(i64),
    /// An item in the key's queue.
    Item,
}

/// A connection's handle, and the tag that its client gave the call.
pub(super) type Name = (u64, u64);

pub(super) struct Wait {
    pub name: Name,
    pub call_id: u64,
    pub command: Command,
    pub request: Vec<u8>,
    pub responder: Responder,
}

struct Entry {
    wait: Wait,
    need: Need,
    keys: Vec<Box<[u8]>>,
    unmet: usize,
}

/// Waits are numbered as they come, so a queue serves the oldest first.
#[derive(Default)]
pub(super) struct Waits {
    last_number: u64,
    entries: HashMap<u64, Entry>,
    by_key: HashMap<Box<[u8]>, BTreeSet<(Need, u64)>>,
    by_name: BTreeMap<Name, u64>,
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

    pub(super) fn insert(&mut self, wait: Wait, need: Need, mut keys: Vec<Box<[u8]>>) {
        self.remove(wait.name);
        self.last_number += 1;
        let number = self.last_number;
        keys.retain(|key| self.by_key.entry(key.clone()).or_default().insert((need, number)));
        self.by_name.insert(wait.name, number);
        self.entries.insert(number, Entry { wait, need, unmet: keys.len(), keys });
    }

    pub(super) fn remove(&mut self, name: Name) -> Option<Wait> {
        let number = self.by_name.remove(&name)?;
        let entry = self.entries.remove(&number)?;
        entry.keys.iter().for_each(|key| self.unlist(key, (entry.need, number)));
        Some(entry.wait)
    }

    /// The waits of one connection.
    pub(super) fn of(&self, handle: u64) -> impl Iterator<Item = &Wait> {
        let numbers = self.by_name.range((handle, 0)..=(handle, u64::MAX));
        numbers.filter_map(|(_, number)| Some(&self.entries.get(number)?.wait))
    }

    pub(super) fn any_for(&self, key: &[u8]) -> bool {
        self.by_key.contains_key(key)
    }

    /// Notes that `key` meets the needs from `least` to `most`, until that completes a wait.
    pub(super) fn meet(&mut self, key: &[u8], least: Need, most: Need) -> Option<Wait> {
        loop {
            let listed = *self.by_key.get(key)?.range((least, 0)..=(most, u64::MAX)).next()?;
            self.unlist(key, listed);
            let entry = self.entries.get_mut(&listed.1)?;
            entry.unmet -= 1;
            if entry.unmet == 0 {
                let name = entry.wait.name;
                return self.remove(name);
            }
        }
    }

    fn unlist(&mut self, key: &[u8], listed: (Need, u64)) {
        if let Some(waits) = self.by_key.get_mut(key)
            && waits.remove(&listed)
            && waits.is_empty()
        {
            self.by_key.remove(key);
        }
    }
}
