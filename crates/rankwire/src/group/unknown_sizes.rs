//! Collectives for ranks that do not know how much the others have. Each is two collectives, the
//! first of which shares the sizes. The second starts when the request is tested or waited for
//! after the first has ended, so make no other collective on the group until the request has ended.

use rankwire_proto::Result;
use rankwire_proto::group::{Buffer, Collective, Outcome};

use super::Group;
use crate::Request;

type Size = [u8; size_of::<u64>()];

/// What each rank gave to [`Group::iallgather_each`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocks {
    all: Vec<u8>,
    sizes: Vec<usize>,
}

impl Blocks {
    /// Each rank's block, in the order of ranks.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        let mut rest = &self.all[..];
        self.sizes.iter().map(move |&size| rest.split_off(..size).unwrap_or_default())
    }
}

impl Group {
    /// Every rank's `own`, by rank, for when ranks do not know each other's sizes. It makes two
    /// collectives.
    pub fn allgather_each(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(self.iallgather_each(own.to_vec())?.wait()?.iter().map(<[u8]>::to_vec).collect())
    }

    /// `root`'s `data`, for when the others do not know its size. What they pass is ignored. It
    /// makes two collectives.
    pub fn broadcast_vec(&self, root: u32, data: Vec<u8>) -> Result<Vec<u8>> {
        self.ibroadcast_vec(root, data)?.wait()
    }

    /// Starts [`allgather_each`](Self::allgather_each). Make no other collective until it has ended.
    pub fn iallgather_each<B>(&self, own: B) -> Result<Request<Blocks>>
    where
        B: AsRef<[u8]> + Send + 'static,
    {
        let (rank, second) = (self.rank() as usize, self.later_collective());
        let mut sizes = vec![Size::default(); self.size() as usize];
        sizes[rank] = pack(own.as_ref().len());
        Ok(self.iallgather(sizes.into_flattened())?.then(move |sizes| {
            let sizes: Vec<usize> = sizes.as_chunks().0.iter().copied().map(unpack).collect();
            let sum = |sizes: &[usize]| sizes.iter().copied().fold(0, usize::saturating_add);
            let (mut all, own) = (Buffer::zeroed(sum(&sizes))?, own.as_ref());
            all.bytes_mut()[sum(&sizes[..rank])..][..own.len()].copy_from_slice(own);
            let request = second(Collective::AllgatherV(&sizes), all)?;
            Ok(request.map(|all| Ok(Blocks { all, sizes })))
        }))
    }

    /// Starts [`broadcast_vec`](Self::broadcast_vec). Make no other collective until it has ended.
    pub fn ibroadcast_vec(&self, root: u32, data: Vec<u8>) -> Result<Request<Vec<u8>>> {
        let (is_root, second) = (self.rank() == root, self.later_collective());
        Ok(self.ibroadcast(root, pack(data.len()))?.then(move |size| {
            let data = if is_root { Buffer::Owned(data) } else { Buffer::zeroed(unpack(size))? };
            second(Collective::Broadcast(root), data)
        }))
    }

    /// What starts a collective on this group, for a request that cannot borrow the group.
    fn later_collective(
        &self,
    ) -> impl FnOnce(Collective, Buffer) -> Result<Request<Vec<u8>>> + Send + use<> {
        let (engine, group) = (self.engine.clone(), self.id);
        move |collective, buffer| {
            let id = engine.lock()?.node.collective(group, collective, buffer)?;
            let request = Request::of_node(&engine, Some(id));
            Ok(request.map(|outcome: Outcome| Ok(super::messages::whole_message(outcome).1)))
        }
    }
}

fn pack(len: usize) -> Size {
    (len as u64).to_le_bytes()
}

fn unpack(size: Size) -> usize {
    usize::try_from(u64::from_le_bytes(size)).unwrap_or(usize::MAX)
}
