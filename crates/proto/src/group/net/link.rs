//! One open socket of a channel, and the preamble that says where in the channel it starts.

use zerocopy::{FromBytes, IntoBytes};

use super::stream::{Receiver, Sender};
use crate::group::ids::LinkId;
use crate::group::wire::Preamble;

const PREAMBLE_LEN: usize = size_of::<Preamble>();

/// A Unix socket has no preambles, as its channel never moves: each direction starts at offset 0.
pub(super) struct Link {
    id: LinkId,
    /// Our preamble, and how much of it is still to be written.
    outgoing: ([u8; PREAMBLE_LEN], usize),
    /// The peer's, and how much of it is still to come.
    incoming: ([u8; PREAMBLE_LEN], usize),
    /// The channel's offset of the next byte to come.
    offset: u64,
    has_received: bool,
}

impl Link {
    pub(super) fn new(id: LinkId, is_local: bool) -> Self {
        let awaited = if is_local { 0 } else { PREAMBLE_LEN };
        let empty = [0; PREAMBLE_LEN];
        Self {
            id,
            outgoing: (empty, 0),
            incoming: (empty, awaited),
            offset: 0,
            has_received: false,
        }
    }

    pub(super) fn id(&self) -> LinkId {
        self.id
    }

    /// Whether the peer has sent on it.
    pub(super) fn has_received(&self) -> bool {
        self.has_received
    }

    /// Makes this the TCP link that `sender` writes to.
    pub(super) fn start_sending(&mut self, sender: &mut Sender, receiver: &mut Receiver) {
        sender.rewind();
        let preamble =
            Preamble { offset: sender.sent().into(), received: receiver.report().into() };
        self.outgoing.0.copy_from_slice(preamble.as_bytes());
        self.outgoing.1 = PREAMBLE_LEN;
    }

    /// The preamble waits for the first frame, unless the link resumes a channel that was in use.
    pub(super) fn must_send_preamble(&self) -> bool {
        self.outgoing.1 > 0 && self.outgoing.0 != [0; PREAMBLE_LEN]
    }

    pub(super) fn unsent_preamble(&self) -> &[u8] {
        &self.outgoing.0[PREAMBLE_LEN - self.outgoing.1..]
    }

    /// Notes a write that began with the unsent preamble. Returns how many bytes followed that.
    pub(super) fn note_written(&mut self, len: usize) -> usize {
        let own = len.min(self.outgoing.1);
        self.outgoing.1 -= own;
        len - own
    }

    /// Takes the peer's preamble off the front of `bytes`. Once that is whole, returns how many of
    /// our bytes it says that the peer has.
    pub(super) fn read_preamble(&mut self, bytes: &mut &[u8]) -> Option<u64> {
        self.has_received |= !bytes.is_empty();
        let (preamble, awaited) = &mut self.incoming;
        let part = bytes.split_off(..bytes.len().min(*awaited)).filter(|part| !part.is_empty())?;
        preamble[PREAMBLE_LEN - *awaited..][..part.len()].copy_from_slice(part);
        *awaited -= part.len();
        if *awaited > 0 {
            return None;
        }
        let Preamble { offset, received } = Preamble::read_from_bytes(preamble).ok()?;
        self.offset = offset.get();
        Some(received.get())
    }

    /// The channel's offset of the next byte to come, once the preamble has said.
    pub(super) fn offset(&self) -> Option<u64> {
        (self.incoming.1 == 0).then_some(self.offset)
    }

    pub(super) fn note_read(&mut self, len: usize) {
        self.offset = self.offset.saturating_add(len as u64);
    }
}
