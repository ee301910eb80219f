//! Tagged messages between two ranks.

use rankwire_proto::Result;
use rankwire_proto::group::{Buffer, Outcome};

use super::{Group, OwnedBuffer};
use crate::Request;
use crate::request::lend;
use crate::sys::Slice;

/// Who sent a message, and how long it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The sender's rank.
    pub from: u32,
    /// The message's length in bytes.
    pub len: usize,
}

impl Group {
    /// Sends a message to `peer`, which may be this rank. It returns once the message is buffered,
    /// and waits for the receiver while there is no room for that.
    /// Messages from one rank with one tag arrive in order.
    pub fn send(&self, peer: u32, tag: i32, data: &[u8]) -> Result<()> {
        self.call(Slice::Shared(data), |node, data| node.send(self.id, peer, tag, data)).map(drop)
    }

    /// Receives the next message with `tag` from `peer`, or with `None` from anyone.
    ///
    /// If the message is longer than `buffer`, this fails with `invalid-argument`, the error's
    /// `evidence.length` says how long it is, and it can still be received.
    pub fn recv(
        &self,
        peer: impl Into<Option<u32>>,
        tag: i32,
        buffer: &mut [u8],
    ) -> Result<Envelope> {
        let peer = peer.into();
        let received = self.call(Slice::Exclusive(buffer), |node, buffer| {
            node.receive(self.id, peer, tag, Some(buffer)).map(Some)
        });
        received.map(|(from, len)| Envelope { from, len })
    }

    /// Like [`recv`](Self::recv), into a new buffer that fits. Returns the sender and the message.
    pub fn recv_vec(&self, peer: impl Into<Option<u32>>, tag: i32) -> Result<(u32, Vec<u8>)> {
        let peer = peer.into();
        self.open()?
            .call(|node| node.receive(self.id, peer, tag, None).map(Some))
            .map(whole_message)
    }

    /// Starts [`send`](Self::send).
    pub fn isend<B: AsRef<[u8]> + Send + 'static>(
        &self,
        peer: u32,
        tag: i32,
        data: B,
    ) -> Result<Request<B>> {
        let (buffer, take_back) = lend(data, |_| &mut []);
        Ok(self.start(|node| node.send(self.id, peer, tag, buffer))?.map(take_back))
    }

    /// Starts [`recv`](Self::recv).
    pub fn irecv<B: OwnedBuffer>(
        &self,
        peer: impl Into<Option<u32>>,
        tag: i32,
        buffer: B,
    ) -> Result<Request<(Envelope, B)>> {
        let (peer, (buffer, take_back)) = (peer.into(), lend(buffer, B::as_mut));
        let request =
            self.start(|node| node.receive(self.id, peer, tag, Some(buffer)).map(Some))?;
        Ok(request.map(|outcome| {
            Ok((Envelope { from: outcome.from, len: outcome.len }, take_back(outcome)?))
        }))
    }

    /// Starts [`recv_vec`](Self::recv_vec).
    pub fn irecv_vec(
        &self,
        peer: impl Into<Option<u32>>,
        tag: i32,
    ) -> Result<Request<(u32, Vec<u8>)>> {
        let peer = peer.into();
        let request = self.start(|node| node.receive(self.id, peer, tag, None).map(Some))?;
        Ok(request.map(|outcome| Ok(whole_message(outcome))))
    }

    /// Starts a request that ends when `peer` has closed the group, and fails when the group does.
    /// It has no deadline. Until it ends, a silent link to that peer is noticed as in any wait.
    pub fn iwatch(&self, peer: u32) -> Result<Request<()>> {
        Ok(self.start(|node| node.watch(self.id, peer).map(Some))?.map(|_| Ok(())))
    }
}

pub(super) fn whole_message(outcome: Outcome) -> (u32, Vec<u8>) {
    match outcome.buffer {
        Buffer::Owned(message) => (outcome.from, message),
        Buffer::Lent(message) => (outcome.from, message.bytes().to_vec()),
    }
}
