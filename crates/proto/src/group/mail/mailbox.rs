//! One group's unclaimed messages and posted receives, matched in order by sender and tag.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::group::RequestId;

/// In place of the sender, for a receive from anyone.
pub(super) const ANYONE: u32 = u32::MAX;

/// A tag, a sender and a serial number.
pub(super) type Key = (i32, u32, u64);

#[derive(Default)]
pub(in crate::group) struct Mailbox {
    pub(super) messages: BTreeMap<Key, Body>,
    pub(super) posted: BTreeMap<Key, RequestId>,
    /// Where a receive from anyone starts to look, so that no sender starves.
    pub(super) turn: u32,
}

pub(super) enum Body {
    /// Its bytes were pushed, and hold this much of the sender's credit.
    Here(Bytes, usize),
    /// Its bytes are still with the sender.
    Offered {
        offer: u64,
        len: usize,
        /// The stream on which they are being fetched, if they are.
        fetch: Option<u64>,
    },
    /// It was offered, and its bytes were fetched before any receive claimed it.
    Fetched(Bytes),
}

impl Body {
    pub(super) fn len(&self) -> usize {
        match self {
            Body::Here(bytes, _) | Body::Fetched(bytes) => bytes.len(),
            Body::Offered { len, .. } => *len,
        }
    }
}

impl Mailbox {
    pub(in crate::group) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// Takes out the message that a receive gets next.
    pub(super) fn take_message(&mut self, tag: i32, from: u32) -> Option<(Key, Body)> {
        let first = |from, to| first(&self.messages, tag, from, to);
        let key = match from {
            ANYONE => first(self.turn, ANYONE).or_else(|| first(0, ANYONE)),
            _ => first(from, from),
        };
        self.messages.remove_entry(&key?)
    }

    /// Takes out the oldest receive that a message matches.
    pub(super) fn take_receive(&mut self, (tag, from, _): Key) -> Option<RequestId> {
        let keys = [from, ANYONE].map(|from| first(&self.posted, tag, from, from));
        self.posted.remove(&keys.into_iter().flatten().min_by_key(|key| key.2)?)
    }

    /// The messages that follow one, from the same sender and with the same tag.
    pub(super) fn following(
        &self,
        key @ (tag, from, _): Key,
    ) -> impl Iterator<Item = (&Key, &Body)> {
        self.messages.range(key..=(tag, from, u64::MAX))
    }
}

fn first<T>(map: &BTreeMap<Key, T>, tag: i32, from: u32, to: u32) -> Option<Key> {
    map.range((tag, from, 0)..=(tag, to, u64::MAX)).next().map(|(&key, _)| key)
}
