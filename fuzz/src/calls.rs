//! The calls of a group, each with the bytes that it is given and the bytes that it must end with.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use arbitrary::Arbitrary;
use rankwire_proto::Result;
use rankwire_proto::group::{Buffer, Collective, GroupId, Members, Node, RequestId};
use rankwire_tests::sim::{lend, pattern};

/// A number of bytes: mostly a few, and else about where the protocol changes its ways.
#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
pub struct Size(u8);

/// A call that all ranks of a group must make alike.
#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
pub enum Shared {
    Barrier,
    Broadcast(u8, Size),
    Allgather(Size),
    AllgatherV(Size),
    Alltoall(Size),
    /// Each bit is a rank's colour.
    Split(u8),
}

impl Size {
    pub(crate) const LARGEST: usize = 131_073;

    pub(crate) fn bytes(self) -> usize {
        match self.0 {
            0xf1 => 17_000,
            0xf2 => 65_537,
            0xf3 => Self::LARGEST,
            small => usize::from(small % 32),
        }
    }
}

impl Shared {
    /// Starts call `number` of a group. Gives what its buffer must hold if it succeeds.
    pub(crate) fn start(
        self,
        node: &mut Node,
        (group, members): (GroupId, &Members),
        number: usize,
    ) -> Result<(RequestId, Option<Vec<u8>>)> {
        let (me, ranks) = (members.rank(), 0..members.size());
        let block = |from: u32, to: u32, len| data((group, number, from, to), len);
        let gather = |lens: &[usize]| {
            let all: Vec<_> = ranks.clone().zip(lens).map(|(r, &len)| block(r, 0, len)).collect();
            let mut given: Vec<_> = lens.iter().map(|&len| vec![0xee; len]).collect();
            given[me as usize].clone_from(&all[me as usize]);
            (given.concat(), all.concat())
        };
        let lens: Vec<usize>;
        let (collective, (given, expected)) = match self {
            Self::Barrier => (Collective::Barrier, Default::default()),
            Self::Broadcast(root, size) => {
                let root = u32::from(root) % members.size();
                let sent = block(root, 0, size.bytes());
                let given = if me == root { sent.clone() } else { vec![0xee; sent.len()] };
                (Collective::Broadcast(root), (given, sent))
            }
            Self::Allgather(size) => {
                (Collective::Allgather, gather(&vec![size.bytes(); ranks.len()]))
            }
            Self::AllgatherV(size) => {
                lens = (0..ranks.len()).map(|rank| size.bytes() * (rank % 3)).collect();
                (Collective::AllgatherV(&lens), gather(&lens))
            }
            Self::Alltoall(size) => {
                let row: Vec<_> = ranks.clone().map(|to| block(me, to, size.bytes())).collect();
                let column: Vec<_> = ranks.clone().map(|r| block(r, me, size.bytes())).collect();
                (Collective::Alltoall, (row.concat(), column.concat()))
            }
            Self::Split(colours) => {
                let colour = i32::from(colours >> me & 1);
                return Ok((node.split(group, Some(colour), -(me as i32))?, None));
            }
        };
        let buffer = if me % 2 == 0 { lend(given) } else { Buffer::Owned(given) };
        Ok((node.collective(group, collective, buffer)?, Some(expected)))
    }
}

/// Bytes that differ with `key`.
pub(crate) fn data(key: impl Hash, len: usize) -> Vec<u8> {
    pattern([BuildHasherDefault::<DefaultHasher>::new().hash_one(key), 0, 0], len)
}
