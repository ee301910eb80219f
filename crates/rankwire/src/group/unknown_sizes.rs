//! The allgather for ranks that do not know how much the others have. It is two collectives, the
//! first of which shares the sizes. The second starts when the request is tested or waited for
//! after the first has ended.

use rankwire_proto::group::{Buffer, Collective};
use rankwire_proto::{Cause, Error, Result, memory};

use super::Group;
use super::messages::whole_message;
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
    /// collectives, so it cannot be made again after a cancel, which aborts the group.
    pub fn allgather_each(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let blocks = self.iallgather_each(memory::copy_of(own)?)?.wait().inspect_err(|error| {
            if error.cause == Cause::Cancelled {
                self.abort("it cancelled a collective that cannot be made again");
            }
        });
        blocks?.iter().map(memory::copy_of).collect()
    }

    /// Starts [`allgather_each`](Self::allgather_each). Make no other collective until it has ended.
    pub fn iallgather_each<B>(&self, own: B) -> Result<Request<Blocks>>
    where
        B: AsRef<[u8]> + Send + 'static,
    {
        let (rank, engine, group) = (self.rank() as usize, self.engine.clone(), self.id);
        let mut sizes = vec![Size::default(); self.size() as usize];
        sizes[rank] = pack(own.as_ref().len());
        Ok(self.iallgather(sizes.into_flattened())?.then(move |sizes| {
            let sizes: Vec<usize> = sizes.as_chunks().0.iter().copied().map(unpack).collect();
            let sum = |sizes: &[usize]| sizes.iter().copied().fold(0, usize::saturating_add);
            // The other ranks are already in the second collective, and would wait for this one.
            let abort = |why: &Error| {
                if let Ok(mut locked) = engine.lock() {
                    locked.node.abort(group, &why.summary);
                }
            };
            let (mut all, own) = (Buffer::zeroed(sum(&sizes)).inspect_err(abort)?, own.as_ref());
            all.bytes_mut()[sum(&sizes[..rank])..][..own.len()].copy_from_slice(own);
            let started =
                engine.lock()?.node.collective(group, Collective::AllgatherV(&sizes), all);
            let request = Request::of_node(&engine, Some(started.inspect_err(abort)?));
            Ok(request.map(|outcome| Ok(Blocks { all: whole_message(outcome).1, sizes })))
        }))
    }
}

fn pack(len: usize) -> Size {
    (len as u64).to_le_bytes()
}

fn unpack(size: Size) -> usize {
    usize::try_from(u64::from_le_bytes(size)).unwrap_or(usize::MAX)
}
