//! A call's arguments: checking them, and what they say about its buffer.

use std::ops::Range;

use super::Collective;
use crate::group::limits::MAX_MESSAGE;
use crate::group::subgroup::digest;
use crate::group::wire::{Call, CallKind};
use crate::{Cause, Error, Result};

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
        let summary = format!("a buffer of {len} bytes is over the limit of {MAX_MESSAGE}");
        return Err(Error::new(Cause::LimitExceeded, summary));
    }
    let even = |kind| {
        let (block, size) = (len / size as usize, size as usize);
        if block * size != len {
            return Err(Error::invalid(format!("{len} bytes are not {size} equal blocks")));
        }
        Ok((Call { kind, root: 0, size: block as u64 }, Layout::Even { block, size }))
    };
    match collective {
        Collective::Barrier => Ok((Call::default(), Layout::Even { block: 0, size: 0 })),
        Collective::Allgather => even(CallKind::Allgather),
        Collective::Alltoall => even(CallKind::Alltoall),
        Collective::Broadcast(root) if root >= size => {
            Err(Error::invalid(format!("there is no root {root} among {size} ranks")))
        }
        Collective::Broadcast(root) => {
            let call = Call { kind: CallKind::Broadcast, root, size: len as u64 };
            Ok((call, Layout::Single { root, len }))
        }
        Collective::AllgatherV(sizes) => {
            if sizes.len() != size as usize {
                let summary = format!("{} sizes do not fit {size} ranks", sizes.len());
                return Err(Error::invalid(summary));
            }
            let mut starts = vec![0usize];
            sizes
                .iter()
                .for_each(|&size| starts.push(starts[starts.len() - 1].saturating_add(size)));
            let (count, total) = (sizes.len(), starts[sizes.len()]);
            if total != len {
                return Err(Error::invalid(format!(
                    "{count} sizes that add up to {total} bytes do not fit {size} ranks \
                     and a buffer of {len} bytes"
                )));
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
