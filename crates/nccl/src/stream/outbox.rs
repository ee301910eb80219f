//! The messages that a sender has posted.

use super::{Chunk, Header, LINE, MAX_MESSAGE_LEN, SLOTS, slot_of};

/// A shorter message is not worth holding back for a moment: its time is all latency.
const SHORTEST_GATHERED: usize = 32 << 10;

/// Cuts posted messages into chunks, oldest first, and knows when all of one has been written.
#[derive(Debug, Default)]
pub struct Outbox<'a> {
    slots: [Option<Outgoing<'a>>; SLOTS],
    /// The number that the next message gets.
    next: u32,
    /// The oldest message that is not all cut.
    cutting: u32,
    chunks_out: usize,
    uncut_len: usize,
}

#[derive(Debug)]
struct Outgoing<'a> {
    len: usize,
    /// `None` once the last chunk is cut. An empty message has one chunk too.
    uncut: Option<&'a [u8]>,
    chunks_out: usize,
}

impl<'a> Outbox<'a> {
    /// Takes a message of at most [`MAX_MESSAGE_LEN`] bytes and gives its slot, if that is free.
    pub fn post(&mut self, bytes: &'a [u8]) -> Option<usize> {
        assert!(bytes.len() <= MAX_MESSAGE_LEN);
        let slot = slot_of(self.next);
        if self.slots[slot].is_some() {
            return None;
        }
        self.slots[slot] = Some(Outgoing { len: bytes.len(), uncut: Some(bytes), chunks_out: 0 });
        self.next = self.next.wrapping_add(1);
        self.uncut_len += bytes.len();
        Some(slot)
    }

    /// Cuts the next chunk. `limit` gives the longest chunk for a message of some length.
    pub fn cut(&mut self, limit: impl FnOnce(usize) -> usize) -> Option<Chunk<'a>> {
        let number = self.cutting;
        let message = self.slots[slot_of(number)].as_mut()?;
        let uncut = message.uncut.take()?;
        let limit = limit(message.len).max(1).next_multiple_of(LINE);
        let (bytes, rest) = uncut.split_at(uncut.len().min(limit));
        if rest.is_empty() {
            self.cutting = number.wrapping_add(1);
        } else {
            message.uncut = Some(rest);
        }
        message.chunks_out += 1;
        self.chunks_out += 1;
        self.uncut_len -= bytes.len();
        let header = Header {
            message: number.into(),
            message_len: (message.len as u32).into(),
            offset: ((message.len - uncut.len()) as u32).into(),
            len: (bytes.len() as u32).into(),
        };
        Some(Chunk { header, bytes })
    }

    /// Notes that a chunk of this message has been written.
    pub fn written(&mut self, message: u32) {
        let message = self.slots[slot_of(message)].as_mut().expect("the chunk was cut here");
        message.chunks_out -= 1;
        self.chunks_out -= 1;
    }

    /// How many chunks have been cut and not yet written.
    pub fn chunks_out(&self) -> usize {
        self.chunks_out
    }

    /// Whether any byte waits to be written.
    pub fn has_backlog(&self) -> bool {
        self.chunks_out > 0 || self.cutting != self.next
    }

    /// Whether what is not yet cut would make a better write together with one more message.
    pub fn wants_more(&self, batch_limit: usize) -> bool {
        (SHORTEST_GATHERED..batch_limit).contains(&self.uncut_len)
    }

    /// Whether all of the message in `slot` has been written.
    pub fn is_done(&self, slot: usize) -> bool {
        self.slots[slot].as_ref().is_some_and(|it| it.uncut.is_none() && it.chunks_out == 0)
    }

    /// Frees `slot` and gives its message's length, if it [is done](Self::is_done).
    pub fn take(&mut self, slot: usize) -> Option<usize> {
        if self.is_done(slot) { self.slots[slot].take().map(|message| message.len) } else { None }
    }

    /// An outbox whose first message has this number, as its [`Inbox`](super::Inbox)'s must.
    pub fn starting_at(number: u32) -> Self {
        Self { next: number, cutting: number, ..Self::default() }
    }
}
