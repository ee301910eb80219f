//! The receives that are posted.

use rankwire_proto::{Cause, Error, Result};

use super::{Header, LINE, SLOTS, slot_of};

/// How many gaps chunks that come early may add to the one that each receive starts with.
const EXTRA_GAPS: usize = 96;

/// Hands out the parts of posted buffers that chunks belong in, and knows when a message is whole.
#[derive(Debug)]
pub struct Inbox<'a> {
    slots: [Option<Incoming>; SLOTS],
    /// Every part of a posted buffer that no chunk has claimed.
    gaps: Vec<Gap<'a>>,
    /// The number that the next receive gets.
    next: u32,
}

#[derive(Debug)]
struct Incoming {
    /// Known from the first chunk on.
    len: Option<usize>,
    filled: usize,
}

#[derive(Debug)]
struct Gap<'a> {
    message: u32,
    offset: usize,
    bytes: &'a mut [u8],
}

impl Default for Inbox<'_> {
    fn default() -> Self {
        Self::starting_at(0)
    }
}

impl<'a> Inbox<'a> {
    /// An inbox whose first message has this number.
    pub fn starting_at(number: u32) -> Self {
        let gaps = Vec::with_capacity(SLOTS + EXTRA_GAPS);
        Self { slots: Default::default(), gaps, next: number }
    }

    /// Takes the buffer for the next message and gives its slot, if that is free.
    pub fn post(&mut self, buffer: &'a mut [u8]) -> Option<usize> {
        let slot = slot_of(self.next);
        if self.slots[slot].is_some() {
            return None;
        }
        self.slots[slot] = Some(Incoming { len: None, filled: 0 });
        self.gaps.push(Gap { message: self.next, offset: 0, bytes: buffer });
        self.next = self.next.wrapping_add(1);
        Some(slot)
    }

    /// The place for the chunk that follows `header`. With `None` it must wait: for its receive to
    /// be posted, or for earlier chunks.
    pub fn claim(&mut self, header: &Header) -> Result<Option<&'a mut [u8]>> {
        let message = header.message.get();
        if message.wrapping_sub(self.next).cast_signed() >= 0 {
            return Ok(None);
        }
        let [message_len, offset, len] =
            [header.message_len, header.offset, header.len].map(|field| field.get() as usize);
        let is_inside = offset <= message_len && len <= message_len - offset;
        if !is_inside || offset % LINE != 0 || len == 0 && message_len > 0 {
            return Err(malformed(header));
        }
        let holds_start = |gap: &Gap| {
            gap.message == message
                && (gap.offset == offset || (gap.offset..gap.end()).contains(&offset))
        };
        let incoming = self.slots[slot_of(message)].as_mut().ok_or_else(|| malformed(header))?;
        match incoming.len {
            Some(known) if known == message_len => {}
            Some(_) => return Err(malformed(header)),
            None => {
                let whole = self.gaps.iter_mut().find(|gap| gap.message == message);
                whole.ok_or_else(|| malformed(header))?.shrink_to(message_len)?;
                incoming.len = Some(message_len);
            }
        }
        let at = self.gaps.iter().position(holds_start);
        let at = at.filter(|&at| offset + len <= self.gaps[at].end());
        let at = at.ok_or_else(|| malformed(header))?;

        // The oldest chunk that is missing starts a gap, so it never has to wait here.
        let splits = self.gaps[at].offset < offset && offset + len < self.gaps[at].end();
        if splits && self.gaps.len() >= EXTRA_GAPS {
            return Ok(None);
        }
        let gap = self.gaps.swap_remove(at);
        let (before, rest) = gap.bytes.split_at_mut(offset - gap.offset);
        let (place, after) = rest.split_at_mut(len);
        for (offset, bytes) in [(gap.offset, before), (offset + len, after)] {
            if !bytes.is_empty() {
                self.gaps.push(Gap { message, offset, bytes });
            }
        }
        Ok(Some(place))
    }

    /// Notes that the place that `header` claimed is full.
    pub fn filled(&mut self, header: &Header) {
        // An empty message is whole, and may have been taken, from its claim on.
        if header.len > 0 {
            let incoming = self.slots[slot_of(header.message.get())].as_mut();
            incoming.expect("the place was claimed here").filled += header.len.get() as usize;
        }
    }

    /// Frees `slot` and gives its message's length, if all of it has come.
    pub fn take(&mut self, slot: usize) -> Option<usize> {
        self.slots[slot].take_if(|incoming| incoming.len == Some(incoming.filled))?.len
    }
}

impl Gap<'_> {
    fn end(&self) -> usize {
        self.offset + self.bytes.len()
    }

    /// Gives up the end of a buffer that is longer than its message, so that nothing can land there.
    fn shrink_to(&mut self, message_len: usize) -> Result<()> {
        if message_len > self.bytes.len() {
            return Err(too_long(message_len, self.bytes.len()));
        }
        self.bytes = &mut std::mem::take(&mut self.bytes)[..message_len];
        Ok(())
    }
}

fn too_long(message_len: usize, room: usize) -> Error {
    let summary = format!("a message of {message_len} bytes came for a receive of {room}");
    let mut error = Error::new(Cause::CallMismatch, summary)
        .with_likely(
            "the ranks made different calls, or differ in NCCL_PROTO, NCCL_ALGO or NCCL_BUFFSIZE",
        )
        .with_advice(
            "compare the sizes that the ranks pass; `rankwire check` compares their settings",
        );
    error.evidence.length = Some(message_len as u64);
    error
}

fn malformed(header: &Header) -> Error {
    let Header { message, message_len, offset, len } = header;
    Error::new(Cause::NotAPeer, "a chunk came that belongs to no message")
        .with_note(format!(
            "it claims {len} bytes at {offset} of message {message}, which is to have {message_len}"
        ))
        .with_likely("bytes were altered on their way, by a faulty NIC, cable or switch")
        .with_advice("look at the error counters (`ethtool -S`) on both hosts")
}
