//! The keys, values and queues of a store, within its limits.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use foldhash::HashMap;

use super::wire::{CallKey, DONE, FIRST_FIELD, Packet};
use super::{MAX_KEY, MAX_TOTAL, MAX_VALUE};
use crate::memory::{self, Headroom};
use crate::{Cause, Error, Result};

/// What an entry costs besides its bytes.
const OVERHEAD: usize = 96;
/// The least that an item claims of the process's memory. Near its limit, `malloc` may spend whole
/// pages on each.
pub(super) const SMALLEST_CLAIM: usize = 2 << 10;

/// As in PyTorch, a value and a queue with the same key have nothing to do with each other.
pub(super) struct Table {
    /// Each value is kept as the reply to a get, which all who ask then share.
    values: HashMap<Box<[u8]>, Bytes>,
    /// An empty queue is removed.
    queues: HashMap<Box<[u8]>, VecDeque<Vec<u8>>>,
    /// Items that are on their way to a caller, who may yet give the call up, each with its key.
    lent: BTreeMap<CallKey, (Box<[u8]>, Vec<u8>)>,
    quota: Quota,
}

/// How many more bytes fit, in the store and in its process.
struct Quota {
    left: u64,
    headroom: Headroom,
}

impl Table {
    pub(super) fn new(capacity: u64) -> Self {
        Self {
            values: HashMap::default(),
            queues: HashMap::default(),
            lent: BTreeMap::new(),
            quota: Quota { left: capacity, headroom: Headroom::default() },
        }
    }

    pub(super) fn has(&self, key: &[u8]) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key)
    }

    pub(super) fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.values.get(key).map(|reply| &reply[FIRST_FIELD..])
    }

    pub(super) fn reply(&self, key: &[u8]) -> Option<Bytes> {
        self.values.get(key).cloned()
    }

    pub(super) fn keys(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        self.values.keys().map(|key| &**key)
    }

    pub(super) fn set(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        check_entry(key, value.len())?;
        self.set_reply(key, Packet::encode(DONE, 0, [value].into_iter())?.into_boxed_slice().into())
    }

    /// Sets a key to the value that `reply` gives.
    pub(super) fn set_reply(&mut self, key: &[u8], reply: Bytes) -> Result<()> {
        let value = &reply[FIRST_FIELD..];
        check_entry(key, value.len())?;
        if let Some(old) = self.values.get_mut(key) {
            self.quota.change(old.len() - FIRST_FIELD, value.len())?;
            *old = reply;
        } else {
            self.values.try_reserve(1).map_err(|_| no_memory())?;
            self.quota.change(0, cost(key, value))?;
            self.values.insert(key.into(), reply);
        }
        Ok(())
    }

    pub(super) fn append(&mut self, key: &[u8], more: &[u8]) -> Result<()> {
        let Some(reply) = self.values.get_mut(key) else { return self.set(key, more) };
        check_entry(key, reply.len() - FIRST_FIELD + more.len())?;
        // A value that is on its way to a client must stay as it is.
        if !reply.is_unique() {
            *reply = memory::copy_of(reply).map_err(|_| no_memory())?.into();
        }
        self.quota.change(0, more.len())?;
        let mut longer = std::mem::take(reply).into();
        let extended = Packet::extend(&mut longer, more);
        *reply = longer.into();
        extended.map_err(|_| no_memory()).inspect_err(|_| self.quota.free(more.len()))
    }

    pub(super) fn add(&mut self, key: &[u8], amount: i64) -> Result<i64> {
        let count = self.counter(key).ok_or_else(|| {
            Error::invalid(format!("the value of {} is not a decimal number", quoted(key)))
        })?;
        let sum = count.wrapping_add(amount);
        self.set(key, sum.to_string().as_bytes()).map(|()| sum)
    }

    /// The number that a value starts with, as PyTorch reads it. A missing key counts as 0.
    pub(super) fn counter(&self, key: &[u8]) -> Option<i64> {
        let text = self.get(key).unwrap_or(b"0").trim_ascii_start();
        let sign = usize::from(matches!(text.first(), Some(b'+' | b'-')));
        let digits = text[sign..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        str::from_utf8(&text[..sign + digits]).ok()?.parse().ok()
    }

    pub(super) fn delete(&mut self, key: &[u8]) -> bool {
        let Some(reply) = self.values.remove(key) else { return false };
        self.quota.free(cost(key, &reply[FIRST_FIELD..]));
        true
    }

    pub(super) fn push(&mut self, key: &[u8], item: &[u8]) -> Result<()> {
        check_entry(key, item.len())?;
        let copy = memory::copy_of(item).map_err(|_| no_memory())?;
        let has_room = match self.queues.get_mut(key) {
            // Putting a lent item back cannot fail, so its place is kept too.
            Some(queue) => queue.try_reserve(1 + self.lent.len()),
            None => self.queues.try_reserve(1),
        };
        has_room.map_err(|_| no_memory())?;
        self.quota.change(0, cost(key, item))?;
        self.queues.entry(key.into()).or_default().push_back(copy);
        Ok(())
    }

    /// Lends the first item to `call`, until it is kept or put back.
    pub(super) fn pop(&mut self, key: &[u8], call: CallKey) -> Option<&[u8]> {
        self.keep(call);
        let queue = self.queues.get_mut(key)?;
        let item = queue.pop_front()?;
        if queue.is_empty() {
            self.queues.remove(key);
        }
        Some(&self.lent.entry(call).or_insert((key.into(), item)).1)
    }

    pub(super) fn keep(&mut self, call: CallKey) {
        if let Some((key, item)) = self.lent.remove(&call) {
            self.quota.free(cost(&key, &item));
        }
    }

    /// Keeps every item lent to a client that has gone. It may have used them, and no item may be
    /// handed out twice.
    pub(super) fn keep_all(&mut self, client: u64) {
        for (_, (key, item)) in self.lent.extract_if(CallKey::all_of(client), |_, _| true) {
            self.quota.free(cost(&key, &item));
        }
    }

    /// Returns a lent item to the front of its queue, and gives the key.
    pub(super) fn put_back(&mut self, call: CallKey) -> Option<Box<[u8]>> {
        let (key, item) = self.lent.remove(&call)?;
        self.queues.entry(key.clone()).or_default().push_front(item);
        Some(key)
    }

    pub(super) fn queue_len(&self, key: &[u8]) -> usize {
        self.queues.get(key).map_or(0, VecDeque::len)
    }
}

impl Quota {
    fn change(&mut self, freed: usize, taken: usize) -> Result<()> {
        let left = (self.left + freed as u64).checked_sub(taken as u64).ok_or_else(|| {
            Error::new(Cause::LimitExceeded, format!("a store holds at most {MAX_TOTAL} bytes"))
        })?;
        if taken > freed {
            self.headroom.claim((taken - freed).max(SMALLEST_CLAIM)).map_err(|_| no_memory())?;
        }
        self.left = left;
        Ok(())
    }

    fn free(&mut self, bytes: usize) {
        self.left += bytes as u64;
    }
}

pub(super) fn no_memory() -> Error {
    Error::new(Cause::LimitExceeded, "the process that serves the store has no memory left")
}

fn cost(key: &[u8], value: &[u8]) -> usize {
    OVERHEAD + key.len() + value.len()
}

/// Fails with `limit-exceeded` if a key or its value is too long.
pub fn check_entry(key: &[u8], value_len: usize) -> Result<()> {
    let summary = if key.len() > MAX_KEY {
        format!("a key has at most {MAX_KEY} bytes, and {} has {}", quoted(key), key.len())
    } else if value_len > MAX_VALUE {
        format!("a value has at most {MAX_VALUE} bytes, and {} would have {value_len}", quoted(key))
    } else {
        return Ok(());
    };
    Err(Error::new(Cause::LimitExceeded, summary))
}

/// A key as messages show it.
pub(super) fn quoted(key: &[u8]) -> String {
    const SHOWN: usize = 200;
    let shown = String::from_utf8_lossy(&key[..key.len().min(SHOWN)]);
    format!("\"{shown}{}\"", if key.len() > SHOWN { "…" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_refuses_and_keeps_what_it_has() {
        let mut table = Table::new(2 * (OVERHEAD as u64 + 2));
        table.set(b"a", b"1").unwrap();
        table.push(b"q", b"2").unwrap();
        let refusals = [table.set(b"a", b"12"), table.append(b"a", b"2"), table.push(b"q", b"")];
        assert!(refusals.into_iter().all(|it| it.unwrap_err().cause == Cause::LimitExceeded));
        assert_eq!((table.add(b"a", 8), table.get(b"a")), (Ok(9), Some(&b"9"[..])));
        assert!(
            table.delete(b"a")
                && table.pop(b"q", CallKey { client: 1, tag: 1 }).is_some()
                && !table.has(b"q")
        );
        table.keep_all(1);
        assert_eq!(table.quota.left, 2 * (OVERHEAD as u64 + 2));
    }
}
