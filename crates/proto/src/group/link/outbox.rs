//! Whole frames that wait to be written to one link.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes};
use zerocopy::IntoBytes;

use crate::group::GroupId;
use crate::group::wire::{Control, HEADER_LEN, Header, Kind, encode};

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
    last_group: Option<GroupId>,
}

impl Outbox {
    pub(in crate::group) fn is_empty(&self) -> bool {
        self.sealed.is_empty() && self.tail.is_empty()
    }

    /// The group of the last frame of data, until that has been written.
    pub(in crate::group) fn last_group(&self) -> Option<GroupId> {
        self.last_group
    }

    pub(in crate::group) fn push(&mut self, header: Header, payload: &[u8]) {
        self.last_group = Some(header.group());
        self.tail.reserve(HEADER_LEN + payload.len());
        self.tail.extend_from_slice(header.with_len(payload.len()).as_bytes());
        self.tail.extend_from_slice(payload);
    }

    /// Like `push`, for a payload that goes to many links.
    pub(in crate::group) fn push_shared(&mut self, header: Header, payload: &Bytes) {
        if payload.len() < WORTH_SHARING {
            return self.push(header, payload);
        }
        self.last_group = Some(header.group());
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
    }

    /// Puts the rest of a frame that is partly written before all else.
    pub(in crate::group) fn push_front(&mut self, rest: Bytes) {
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
        self.last_group = None;
        true
    }

    /// Takes the next bytes with no copy.
    pub(in crate::group) fn pop(&mut self) -> Option<Bytes> {
        self.seal();
        self.sealed.pop_front()
    }

    fn advance(&mut self, mut written: usize) {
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
