//! The memory that a call works on, and lists of places in it.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut, Range};

use slab::Slab;

use super::limits::{Limit, MAX_BUFFERED};
use crate::Result;
use crate::memory::{Headroom, copy_of, zeroed};

/// A caller's memory, which stays valid until its request is finished or withdrawn.
pub trait Lent: Send {
    /// The memory.
    fn bytes(&self) -> &[u8];
    /// The memory, to write to. Never called on the data of a send.
    fn bytes_mut(&mut self) -> &mut [u8];
}

/// The data of a call.
pub enum Buffer {
    /// Memory that the request owns, and gives back when it ends.
    Owned(Vec<u8>),
    /// Memory that the sockets read and write in place.
    Lent(Box<dyn Lent>),
}

/// A call's buffer followed by scratch space, as one range of offsets.
pub(super) struct Memory {
    buffer: Buffer,
    scratch: Vec<u8>,
}

/// The memory of all calls in flight. Channels read and write it in place, by its id.
#[derive(Default)]
pub(super) struct Buffers(Slab<Memory>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct BufferId(usize);

/// Places in a [`Memory`], used up from the front. None is empty.
#[derive(Clone, Debug, Default)]
pub(super) struct Spans {
    ranges: VecDeque<Range<usize>>,
    len: usize,
}

impl Buffer {
    /// An owned buffer of zeros.
    pub fn zeroed(len: usize) -> Result<Self> {
        zeroed(len).map(Buffer::Owned)
    }

    /// The data.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Buffer::Owned(bytes) => bytes,
            Buffer::Lent(lent) => lent.bytes(),
        }
    }

    /// The data, to write to.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Buffer::Owned(bytes) => bytes,
            Buffer::Lent(lent) => lent.bytes_mut(),
        }
    }

    /// Stops using the caller's memory, by copying it. The rank does nothing else meanwhile, so
    /// the size of the copy is limited.
    pub(super) fn detach(&mut self, headroom: &mut Headroom) -> Result<()> {
        let Buffer::Lent(lent) = self else { return Ok(()) };
        let len = lent.bytes().len();
        if len > MAX_BUFFERED {
            return Err(Limit::Copy(len).into());
        }
        headroom.claim(len)?;
        *self = Buffer::Owned(copy_of(lent.bytes())?);
        Ok(())
    }

    /// The data, with no tie to the caller's memory.
    pub(super) fn into_owned(self) -> Result<Vec<u8>> {
        match self {
            Buffer::Owned(bytes) => Ok(bytes),
            Buffer::Lent(lent) => copy_of(lent.bytes()),
        }
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Buffer::Owned(Vec::new())
    }
}

impl Buffers {
    pub(super) fn insert(&mut self, buffer: Buffer, scratch: Vec<u8>) -> BufferId {
        BufferId(self.0.insert(Memory { buffer, scratch }))
    }

    /// No channel may still refer to it.
    pub(super) fn remove(&mut self, id: BufferId) -> Buffer {
        self.0.remove(id.0).buffer
    }
}

impl Index<BufferId> for Buffers {
    type Output = Memory;

    fn index(&self, id: BufferId) -> &Memory {
        &self.0[id.0]
    }
}

impl IndexMut<BufferId> for Buffers {
    fn index_mut(&mut self, id: BufferId) -> &mut Memory {
        &mut self.0[id.0]
    }
}

impl Memory {
    pub(super) fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub(super) fn buffer_mut(&mut self) -> &mut Buffer {
        &mut self.buffer
    }

    /// The bytes at `range`, cut short where the buffer ends and the scratch space starts.
    pub(super) fn get(&self, range: Range<usize>) -> &[u8] {
        let buffer = self.buffer.bytes();
        match range.start.checked_sub(buffer.len()) {
            Some(start) => &self.scratch[start..start + range.len()],
            None => &buffer[range.start..range.end.min(buffer.len())],
        }
    }

    pub(super) fn get_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        let buffer = self.buffer.bytes_mut();
        let len = buffer.len();
        match range.start.checked_sub(len) {
            Some(start) => &mut self.scratch[start..start + range.len()],
            None => &mut buffer[range.start..range.end.min(len)],
        }
    }

    /// The bytes that `spans` cover, in pieces.
    pub(super) fn gather<'a>(&'a self, spans: &'a Spans) -> impl Iterator<Item = &'a [u8]> {
        let mut ranges = spans.ranges();
        let mut range = 0..0;
        std::iter::from_fn(move || {
            if range.is_empty() {
                range = ranges.next()?;
            }
            let piece = self.get(range.clone());
            range.start += piece.len();
            Some(piece)
        })
    }

    /// Copies between places of equal length in all: those on one side are in the buffer, and those
    /// on the other in the scratch space.
    pub(super) fn copy_across(&mut self, mut from: Spans, mut to: Spans) {
        let buffer = self.buffer.bytes_mut();
        let base = buffer.len();
        while let Some((source, target)) = from.front(usize::MAX).zip(to.front(usize::MAX)) {
            let len = source.len().min(target.len());
            match source.start.checked_sub(base) {
                Some(start) => {
                    buffer[target.start..][..len].copy_from_slice(&self.scratch[start..][..len])
                }
                None => self.scratch[target.start - base..][..len]
                    .copy_from_slice(&buffer[source.start..][..len]),
            }
            from.advance(len);
            to.advance(len);
        }
    }

    /// Writes `bytes` to the front of `spans`, which must cover that many, and uses those up.
    pub(super) fn scatter(&mut self, spans: &mut Spans, mut bytes: &[u8]) {
        while let Some(range) = spans.front(bytes.len()) {
            let place = self.get_mut(range);
            let (piece, rest) = bytes.split_at(place.len());
            place.copy_from_slice(piece);
            spans.advance(piece.len());
            bytes = rest;
        }
    }
}

impl Spans {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn push(&mut self, range: Range<usize>) {
        self.len += range.len();
        match self.ranges.back_mut() {
            _ if range.is_empty() => {}
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.ranges.push_back(range),
        }
    }

    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        self.ranges.iter().cloned()
    }

    /// The first place, cut to `most` bytes, unless that leaves nothing.
    pub(super) fn front(&self, most: usize) -> Option<Range<usize>> {
        let first = self.ranges.front()?;
        (most > 0).then(|| first.start..first.start + first.len().min(most))
    }

    /// Moves the places of the first `len` bytes to the end of `other`.
    pub(super) fn move_front(&mut self, mut len: usize, other: &mut Spans) {
        while let Some(range) = self.front(len) {
            len -= range.len();
            self.advance(range.len());
            other.push(range);
        }
    }

    pub(super) fn advance(&mut self, mut len: usize) {
        self.len -= len;
        while let Some(first) = self.ranges.front_mut() {
            if len < first.len() {
                first.start += len;
                return;
            }
            len -= first.len();
            self.ranges.pop_front();
        }
    }
}

impl FromIterator<Range<usize>> for Spans {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let mut spans = Self::default();
        for range in ranges {
            spans.push(range);
        }
        spans
    }
}

impl From<Range<usize>> for Spans {
    fn from(range: Range<usize>) -> Self {
        std::iter::once(range).collect()
    }
}
