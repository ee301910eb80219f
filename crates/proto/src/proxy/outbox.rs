//! Frames that wait for the socket.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

use super::{Header, weight};

/// A shorter payload is copied, so that many frames go out as one piece.
pub const SHARE_FROM: usize = 8 << 10;
/// A backlog is kept in pieces of about this size, so that it never needs one large allocation.
const PIECE: usize = 64 << 10;
/// The most memory that an empty outbox keeps.
const KEEP: usize = 1 << 10;

/// The bytes and descriptors that are still to be sent, in order.
#[derive(Debug)]
pub struct Outbox<F> {
    /// Each piece, with the descriptors that go with its first byte.
    sealed: VecDeque<(Bytes, Vec<F>)>,
    sealed_weight: usize,
    /// What follows the sealed pieces, and can still grow.
    tail: Vec<u8>,
}

impl<F> Default for Outbox<F> {
    fn default() -> Self {
        Self { sealed: VecDeque::new(), sealed_weight: 0, tail: Vec::new() }
    }
}

impl<F> Outbox<F> {
    /// Whether everything has been sent.
    pub fn is_empty(&self) -> bool {
        self.weight() == 0
    }

    /// The bytes that wait, with each descriptor counted as many.
    pub fn weight(&self) -> usize {
        self.sealed_weight + self.tail.len()
    }

    /// What one write may carry: descriptors, and the pieces up to the next that has its own.
    pub fn front(&self) -> (&[F], impl Iterator<Item = &[u8]>) {
        let fds = self.sealed.front().map_or(&[][..], |(_, fds)| fds);
        let sealed = self.sealed.iter().map(|(bytes, fds)| (&bytes[..], fds.is_empty()));
        let pieces = sealed.chain([(&self.tail[..], true)]).enumerate();
        (fds, pieces.map_while(|(i, (bytes, is_plain))| (i == 0 || is_plain).then_some(bytes)))
    }

    /// Takes note that a write of the [`front`](Self::front) has taken `sent` bytes.
    pub fn consume(&mut self, mut sent: usize) {
        while sent > 0 {
            let Some((bytes, fds)) = self.sealed.front_mut() else {
                if sent < self.tail.len() {
                    self.seal(Vec::new());
                    continue;
                }
                self.tail.clear();
                return self.tail.shrink_to(KEEP);
            };
            let part = sent.min(bytes.len());
            self.sealed_weight -= weight(part, std::mem::take(fds).len());
            bytes.advance(part);
            sent -= part;
            if bytes.is_empty() {
                self.sealed.pop_front();
            }
            if self.sealed.is_empty() {
                self.sealed.shrink_to(4);
            }
        }
    }

    /// Adds a frame, whose size has been checked.
    pub(super) fn push(&mut self, header: Header, payload: &[u8], fds: Vec<F>) {
        self.push_header(header, payload.len(), fds);
        self.tail.extend_from_slice(payload);
    }

    /// Like [`push`](Self::push), with no copy of a long payload.
    pub(super) fn push_shared(&mut self, header: Header, payload: Bytes, fds: Vec<F>) {
        if payload.len() < SHARE_FROM {
            return self.push(header, &payload, fds);
        }
        self.push_header(header, payload.len(), fds);
        self.seal(Vec::new());
        self.sealed_weight += payload.len();
        self.sealed.push_back((payload, Vec::new()));
    }

    fn push_header(&mut self, header: Header, len: usize, fds: Vec<F>) {
        let header = Header { len: len as u32, fds: fds.len() as u8, ..header }.encode();
        if self.tail.len() >= PIECE {
            self.seal(Vec::new());
        }
        if fds.is_empty() {
            return self.tail.extend_from_slice(&header);
        }
        self.seal(Vec::new());
        self.tail.extend_from_slice(&header);
        self.seal(fds);
    }

    fn seal(&mut self, fds: Vec<F>) {
        if !self.tail.is_empty() {
            self.sealed_weight += weight(self.tail.len(), fds.len());
            self.sealed.push_back((std::mem::take(&mut self.tail).into(), fds));
        }
    }
}
