//! The calls that every rank of a group makes. Each works in place, on one buffer.

use rankwire_proto::Result;
use rankwire_proto::group::Collective;

use super::Group;
use crate::Request;
use crate::request::lend;
use crate::sys::Slice;

/// A buffer that a [`Request`] can own, such as a `Vec<u8>`, a `Box<[u8]>` or an array.
pub trait OwnedBuffer: AsRef<[u8]> + AsMut<[u8]> + Send + 'static {}

impl<B: AsRef<[u8]> + AsMut<[u8]> + Send + 'static> OwnedBuffer for B {}

impl Group {
    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.collective(Collective::Barrier, &mut [])
    }

    /// Copies `root`'s `data` to every rank. The root may return before the others have called.
    pub fn broadcast(&self, root: u32, data: &mut [u8]) -> Result<()> {
        self.collective(Collective::Broadcast(root), data)
    }

    /// `all` has an equal block for each rank. Each rank fills its own, and gets the others.
    pub fn allgather(&self, all: &mut [u8]) -> Result<()> {
        self.collective(Collective::Allgather, all)
    }

    /// An allgather whose blocks have these `sizes`, which every rank passes alike.
    pub fn allgatherv(&self, all: &mut [u8], sizes: &[usize]) -> Result<()> {
        self.collective(Collective::AllgatherV(sizes), all)
    }

    /// `data` has an equal block for each rank. Block `j` goes to rank `j`, and is replaced by the
    /// block that rank `j` had for this one.
    pub fn alltoall(&self, data: &mut [u8]) -> Result<()> {
        self.collective(Collective::Alltoall, data)
    }

    /// Starts [`barrier`](Self::barrier).
    pub fn ibarrier(&self) -> Result<Request<()>> {
        Ok(self.start_collective(Collective::Barrier, [])?.map(|_| Ok(())))
    }

    /// Starts [`broadcast`](Self::broadcast).
    pub fn ibroadcast<B: OwnedBuffer>(&self, root: u32, data: B) -> Result<Request<B>> {
        self.start_collective(Collective::Broadcast(root), data)
    }

    /// Starts [`allgather`](Self::allgather).
    pub fn iallgather<B: OwnedBuffer>(&self, all: B) -> Result<Request<B>> {
        self.start_collective(Collective::Allgather, all)
    }

    /// Starts [`allgatherv`](Self::allgatherv).
    pub fn iallgatherv<B: OwnedBuffer>(&self, all: B, sizes: &[usize]) -> Result<Request<B>> {
        self.start_collective(Collective::AllgatherV(sizes), all)
    }

    /// Starts [`alltoall`](Self::alltoall).
    pub fn ialltoall<B: OwnedBuffer>(&self, data: B) -> Result<Request<B>> {
        self.start_collective(Collective::Alltoall, data)
    }

    fn collective(&self, collective: Collective, data: &mut [u8]) -> Result<()> {
        self.call(Slice::Exclusive(data), |node, buffer| {
            node.collective(self.id, collective, buffer).map(Some)
        })
        .map(drop)
    }

    fn start_collective<B: OwnedBuffer>(
        &self,
        collective: Collective,
        data: B,
    ) -> Result<Request<B>> {
        let (buffer, take_back) = lend(data, B::as_mut);
        Ok(self
            .start(|node| node.collective(self.id, collective, buffer).map(Some))?
            .map(take_back))
    }
}
