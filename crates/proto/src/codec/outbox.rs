//! Bytes that wait for a socket.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

use crate::{Result, memory};

/// A shorter payload is copied, so that many frames go out as one piece.
pub const SHARE_FROM: usize = 4 << 10;
/// A backlog is kept in pieces of about this size, so that it never needs one large allocation.
const PIECE: usize = 64 << 10;
/// The most memory that an empty outbox keeps.
const KEEP: usize = 4 << 10;

/// What a message counts for against a limit on memory. Descriptors are scarcer than bytes.
pub fn weight(bytes: usize, fds: usize) -> usize {
    bytes + fds * (128 << 10)
}

/// The bytes that are still to be sent, in order, and any descriptors `F` that go with them.
#[derive(Debug)]
pub struct Outbox<F = ()> {
    /// Each piece, with the descriptors that go with its first byte.
    sealed: VecDeque<(Bytes, Vec<F>)>,
    sealed_len: usize,
    fd_count: usize,
    /// What follows the sealed pieces, and can still grow.
    tail: Vec<u8>,
}

impl<F> Default for Outbox<F> {
    fn default() -> Self {
        Self { sealed: VecDeque::new(), sealed_len: 0, fd_count: 0, tail: Vec::new() }
    }
}

impl<F> Outbox<F> {
    /// How many bytes wait.
    pub fn len(&self) -> usize {
        self.sealed_len + self.tail.len()
    }

    /// Whether everything has been sent.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What waits, as [`weight`] counts it.
    pub fn weight(&self) -> usize {
        weight(self.len(), self.fd_count)
    }

    /// Makes room for `len` more bytes, so that adding them cannot abort the process.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        memory::reserve(self.open_tail(), len)
    }

    /// Adds a copy of `bytes`.
    pub fn push(&mut self, bytes: &[u8]) {
        self.tail.extend_from_slice(bytes);
    }

    /// Adds `bytes`, with no copy if they are long.
    pub fn push_shared(&mut self, bytes: &Bytes) {
        if bytes.len() < SHARE_FROM {
            return self.push(bytes);
        }
        self.seal(Vec::new());
        self.sealed_len += bytes.len();
        self.sealed.push_back((bytes.clone(), Vec::new()));
    }

    /// Starts a frame. The descriptors go with the first byte of its header.
    pub fn push_header(&mut self, header: &[u8], fds: Vec<F>) {
        if fds.is_empty() {
            return self.open_tail().extend_from_slice(header);
        }
        self.seal(Vec::new());
        self.push(header);
        self.seal(fds);
    }

    /// What one write may carry: descriptors, and the pieces up to the next that has its own.
    pub fn front(&self) -> (&[F], impl Iterator<Item = &[u8]>) {
        let fds = self.sealed.front().map_or(&[][..], |(_, fds)| fds);
        let sealed = self.sealed.iter().enumerate();
        let sealed = sealed.map(|(index, (bytes, fds))| (&bytes[..], index == 0 || fds.is_empty()));
        let pieces = sealed.chain([(&self.tail[..], !self.tail.is_empty())]);
        (fds, pieces.map_while(|(bytes, goes_along)| goes_along.then_some(bytes)))
    }

    /// Drops the first `len` bytes, which a write has taken.
    pub fn consume(&mut self, len: usize) {
        self.move_front(len, None);
    }

    /// The first piece, with no copy.
    pub fn peek(&mut self) -> Option<Bytes> {
        self.seal(Vec::new());
        self.sealed.front().map(|(bytes, _)| bytes.clone())
    }

    /// Like [`consume`](Self::consume), and adds the bytes to `keep` if there is one.
    pub fn move_front(&mut self, mut len: usize, mut keep: Option<&mut Outbox>) {
        debug_assert!(len <= self.len(), "a write cannot take more than it was offered");
        while len > 0 {
            let Some((bytes, fds)) = self.sealed.front_mut() else {
                if len < self.tail.len() {
                    self.seal(Vec::new());
                    continue;
                }
                if let Some(keep) = keep {
                    keep.open_tail().extend_from_slice(&self.tail);
                }
                self.tail.clear();
                return self.tail.shrink_to(KEEP);
            };
            let part = len.min(bytes.len());
            if let Some(keep) = &mut keep {
                keep.push_shared(&bytes.slice(..part));
            }
            bytes.advance(part);
            self.fd_count -= std::mem::take(fds).len();
            self.sealed_len -= part;
            len -= part;
            if bytes.is_empty() {
                self.sealed.pop_front();
            }
            if self.sealed.is_empty() {
                self.sealed.shrink_to(4);
            }
        }
    }

    /// The tail, which is a new one if the last has reached the size of a piece.
    fn open_tail(&mut self) -> &mut Vec<u8> {
        if self.tail.len() >= PIECE {
            self.seal(Vec::new());
        }
        &mut self.tail
    }

    fn seal(&mut self, fds: Vec<F>) {
        if !self.tail.is_empty() {
            self.sealed_len += self.tail.len();
            self.fd_count += fds.len();
            self.sealed.push_back((std::mem::take(&mut self.tail).into(), fds));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn front<F>(outbox: &Outbox<F>) -> Vec<u8> {
        outbox.front().1.collect::<Vec<_>>().concat()
    }

    #[test]
    fn what_is_moved_and_what_stays_make_up_the_whole() {
        let long = Bytes::from(vec![7; SHARE_FROM]);
        for len in [0, 1, 3, 4, SHARE_FROM + 3, SHARE_FROM + 4, SHARE_FROM + 5] {
            let (mut outbox, mut kept) = (Outbox::<()>::default(), Outbox::default());
            outbox.push(b"abc");
            outbox.push_shared(&long);
            outbox.push(b"de");
            let whole = front(&outbox);
            outbox.move_front(len, Some(&mut kept));
            assert_eq!((front(&kept), front(&outbox)), (whole[..len].into(), whole[len..].into()));
        }
    }

    #[test]
    fn a_write_stops_before_the_next_descriptors() {
        let mut outbox = Outbox::default();
        outbox.push(b"a");
        outbox.push_header(b"b", vec![5]);
        outbox.push(b"c");
        assert_eq!((outbox.front().0, front(&outbox)), (&[][..], b"a".into()));
        outbox.consume(1);
        assert_eq!((outbox.front().0, front(&outbox)), (&[5][..], b"bc".into()));
    }
}
