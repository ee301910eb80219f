//! A call's arguments: checking them, and what they say about its buffer.

use std::ops::Range;

use super::Collective;
use crate::Result;
use crate::group::fault::Misuse;
use crate::group::ids::digest;
use crate::group::limits::{Limit, MAX_MESSAGE};
use crate::group::wire::{Call, CallKind};

/// Which part of the buffer each rank gives.
pub(super) enum Layout {
    Even {
        block: usize,
        size: usize,
    },
    /// Where each block starts, and where the last one ends.
    Uneven(Vec<usize>),
    Single {
        root: u32,
        len: usize,
    },
}

/// Checks a call's arguments against a buffer of `len` bytes and a group of `size` ranks.
pub(super) fn describe(collective: Collective, len: usize, size: u32) -> Result<(Call, Layout)> {
    if len as u64 > MAX_MESSAGE {
        return Err(Limit::Collective(len).into());
    }
    let even = |kind| {
        let block = len / size as usize;
        if block * size as usize != len {
            return Err(Misuse::UnevenBlocks { len, size }.into());
        }
        Ok((
            Call { kind, root: 0, size: block as u64 },
            Layout::Even { block, size: size as usize },
        ))
    };
    match collective {
        Collective::Barrier => Ok((Call::default(), Layout::Even { block: 0, size: 0 })),
        Collective::Allgather => even(CallKind::Allgather),
        Collective::Alltoall => even(CallKind::Alltoall),
        Collective::Broadcast(root) if root >= size => {
            Err(Misuse::NoSuchRoot { root, size }.into())
        }
        Collective::Broadcast(root) => {
            let call = Call { kind: CallKind::Broadcast, root, size: len as u64 };
            Ok((call, Layout::Single { root, len }))
        }
        Collective::AllgatherV(sizes) => {
            if sizes.len() != size as usize {
                return Err(Misuse::SizeCount { count: sizes.len(), size }.into());
            }
            let (mut starts, mut total) = (vec![0], 0usize);
            for &size in sizes {
                total = total.saturating_add(size);
                starts.push(total);
            }
            if total != len {
                return Err(Misuse::SizeTotal { total, len, size }.into());
            }
            let size = digest(sizes.iter().map(|&size| size as u64));
            Ok((Call { kind: CallKind::AllgatherV, root: 0, size }, Layout::Uneven(starts)))
        }
    }
}

impl Layout {
    pub(super) fn total(&self) -> usize {
        match self {
            Layout::Even { block, size } => block * size,
            Layout::Uneven(starts) => starts[starts.len() - 1],
            Layout::Single { len, .. } => *len,
        }
    }

    pub(super) fn block(&self, rank: u32) -> Range<usize> {
        let index = rank as usize;
        match self {
            Layout::Even { block, .. } => index * block..(index + 1) * block,
            Layout::Uneven(starts) => starts[index]..starts[index + 1],
            Layout::Single { root, len } => 0..if rank == *root { *len } else { 0 },
        }
    }
}
