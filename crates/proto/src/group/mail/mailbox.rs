//! One group's unclaimed messages and posted receives, matched in order by sender and tag.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::group::ids::RequestId;

/// In place of the sender, for a receive from anyone.
pub(super) const ANYONE: u32 = u32::MAX;

/// A tag, a sender and a serial number.
pub(super) type Key = (i32, u32, u64);

#[derive(Default)]
pub(super) struct Mailbox {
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
        &mut self,
        key @ (tag, from, _): Key,
    ) -> impl Iterator<Item = (&Key, &mut Body)> {
        self.messages.range_mut(key..=(tag, from, u64::MAX))
    }
}

fn first<T>(map: &BTreeMap<Key, T>, tag: i32, from: u32, to: u32) -> Option<Key> {
    map.range((tag, from, 0)..=(tag, to, u64::MAX)).next().map(|(&key, _)| key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receive_from_anyone_takes_senders_in_turn_and_each_in_order() {
        let mut mailbox = Mailbox::default();
        for key in [(0, 1, 1), (0, 1, 2), (0, 5, 3), (9, 3, 4)] {
            mailbox.messages.insert(key, Body::Fetched(Bytes::new()));
        }
        let mut next = || {
            let ((_, from, serial), _) = mailbox.take_message(0, ANYONE)?;
            mailbox.turn = from + 1;
            Some(serial)
        };
        assert_eq!([next(), next(), next(), next()], [Some(1), Some(3), Some(2), None]);
    }

    #[test]
    fn a_message_goes_to_the_oldest_receive_that_matches() {
        let mut mailbox = Mailbox::default();
        for key in [(0, 2, 1), (0, ANYONE, 2), (0, 1, 3)] {
            mailbox.posted.insert(key, RequestId::from_index(key.2 as usize));
        }
        let mut next = || mailbox.take_receive((0, 1, 0)).map(RequestId::index);
        assert_eq!([next(), next(), next()], [Some(2), Some(3), None]);
    }
}
