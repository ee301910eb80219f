//! Whole frames that wait to be written to one link.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes};
use zerocopy::IntoBytes;

use crate::Result;
use crate::group::GroupId;
use crate::group::wire::{Control, HEADER_LEN, Header, Kind, encode};
use crate::memory::{self, Headroom};

/// Below this, a copy costs less than sharing does.
const WORTH_SHARING: usize = 2 << 10;
/// An idle link keeps a buffer no larger than this.
const KEPT_CAPACITY: usize = 4 << 10;
const MAX_SLICES: usize = 16;

/// The bytes waiting are those of `sealed`, and then those of `tail`.
#[derive(Default)]
pub(in crate::group) struct Outbox {
    sealed: VecDeque<Bytes>,
    tail: Vec<u8>,
    /// How many bytes have ever been queued. Offsets in the stream of frames count these alone,
    /// and not the large payloads that pass between them.
    queued: u64,
    unwritten: usize,
}

impl Outbox {
    pub(in crate::group) fn is_empty(&self) -> bool {
        self.sealed.is_empty() && self.tail.is_empty()
    }

    /// The offset at which the last frame ends.
    pub(in crate::group) fn end(&self) -> u64 {
        self.queued
    }

    /// The offset up to which frames have been written.
    pub(in crate::group) fn written(&self) -> u64 {
        self.queued.saturating_sub(self.unwritten as u64)
    }

    /// Makes room for a frame whose size the caller has chosen.
    pub(in crate::group) fn reserve(&mut self, len: usize, headroom: &mut Headroom) -> Result<()> {
        if !self.is_empty() {
            headroom.claim(2 * (HEADER_LEN + len))?;
        }
        memory::reserve(&mut self.tail, HEADER_LEN + len)
    }

    pub(in crate::group) fn push(&mut self, header: Header, payload: &[u8]) {
        self.count(payload.len());
        self.tail.reserve(HEADER_LEN + payload.len());
        self.tail.extend_from_slice(header.with_len(payload.len()).as_bytes());
        self.tail.extend_from_slice(payload);
    }

    /// Like `push`, for a payload that goes to many links.
    pub(in crate::group) fn push_shared(&mut self, header: Header, payload: &Bytes) {
        if payload.len() < WORTH_SHARING {
            return self.push(header, payload);
        }
        self.count(payload.len());
        self.tail.extend_from_slice(header.with_len(payload.len()).as_bytes());
        self.seal();
        self.sealed.push_back(payload.clone());
    }

    pub(in crate::group) fn push_control(&mut self, control: &Control) {
        let start = self.tail.len();
        self.tail.resize(start + HEADER_LEN, 0);
        encode(control, &mut self.tail);
        let (header, payload) = self.tail[start..].split_at_mut(HEADER_LEN);
        let filled = Header::new(Kind::Control, GroupId::WORLD, 0).with_len(payload.len());
        header.copy_from_slice(filled.as_bytes());
        self.count(filled.len());
    }

    /// Puts the rest of a frame that is partly written before all else.
    pub(in crate::group) fn push_front(&mut self, rest: Bytes) {
        self.unwritten += rest.len();
        self.sealed.push_front(rest);
    }

    /// Offers the bytes to `write` until it takes none. Returns whether all are written.
    pub(in crate::group) fn flush(&mut self, write: &mut dyn FnMut(&[IoSlice]) -> usize) -> bool {
        while !self.is_empty() {
            let mut slices = [IoSlice::new(&[]); MAX_SLICES];
            let parts = self.sealed.iter().map(|part| &part[..]).chain([&self.tail[..]]);
            let parts = parts.filter(|part| !part.is_empty());
            let count = slices.iter_mut().zip(parts).map(|(s, p)| *s = IoSlice::new(p)).count();
            match write(&slices[..count]) {
                0 => return false,
                written => self.advance(written),
            }
        }
        true
    }

    /// Takes the next bytes with no copy.
    pub(in crate::group) fn pop(&mut self) -> Option<Bytes> {
        self.seal();
        self.sealed.pop_front().inspect(|bytes| self.unwritten -= bytes.len())
    }

    fn count(&mut self, payload_len: usize) {
        self.queued += (HEADER_LEN + payload_len) as u64;
        self.unwritten += HEADER_LEN + payload_len;
    }

    fn advance(&mut self, mut written: usize) {
        self.unwritten -= written;
        while let Some(front) = self.sealed.front_mut() {
            if written < front.len() {
                return front.advance(written);
            }
            written -= front.len();
            self.sealed.pop_front();
        }
        if written < self.tail.len() {
            self.seal();
            self.sealed[0].advance(written);
        } else if self.tail.capacity() > KEPT_CAPACITY {
            self.tail = Vec::new();
        } else {
            self.tail.clear();
        }
    }

    fn seal(&mut self) {
        if !self.tail.is_empty() {
            self.sealed.push_back(std::mem::take(&mut self.tail).into());
        }
    }
}
