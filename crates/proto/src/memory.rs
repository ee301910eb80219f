//! Allocations whose size a caller or a peer chooses.
//!
//! Rust's own collections abort the process when memory runs out, and the process is not ours. These
//! give `limit-exceeded` instead.

use crate::{Cause, Error, Result};

/// What a store of many items leaves free, for the small allocations that cannot fail gracefully.
const HEADROOM: usize = 8 << 20;
/// How much such a store may grow between two looks at what is free.
const PROBE_EVERY: usize = 256 << 10;

/// Stops something that grows item by item before it has taken the last of the process's memory.
#[derive(Debug, Default)]
pub struct Headroom {
    unprobed: usize,
}

impl Headroom {
    /// Whether `len` more bytes can be kept, with some to spare. Call it before allocating them.
    pub fn claim(&mut self, len: usize) -> Result<()> {
        self.unprobed = self.unprobed.saturating_add(len).min(PROBE_EVERY);
        if self.unprobed == PROBE_EVERY {
            probe(len.saturating_add(HEADROOM)).map_err(|_| exhausted(len))?;
            self.unprobed = 0;
        }
        Ok(())
    }
}

/// Whether `len` bytes are free, for a collection that has no fallible way to grow.
pub fn probe(len: usize) -> Result<()> {
    let mut room = Vec::<u8>::new();
    reserve(&mut room, len)?;
    // Or the compiler would remove the allocation.
    std::hint::black_box(room);
    Ok(())
}

/// `len` zeros.
pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    zerocopy::FromZeros::new_vec_zeroed(len).map_err(|_| exhausted(len))
}

/// A copy of `items`.
pub fn copy_of<T: Clone>(items: &[T]) -> Result<Vec<T>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(items.len()).map_err(|_| exhausted(size_of_val(items)))?;
    copy.extend_from_slice(items);
    Ok(copy)
}

/// Makes room for `more` items, so that adding them allocates nothing.
pub fn reserve<T>(items: &mut Vec<T>, more: usize) -> Result<()> {
    items.try_reserve(more).map_err(|_| exhausted(more.saturating_mul(size_of::<T>())))
}

/// The error of an allocation of `len` bytes that has failed.
pub fn exhausted(len: usize) -> Error {
    Error::new(Cause::LimitExceeded, format!("cannot allocate {len} bytes"))
        .with_likely("the process is at its limit of memory, such as `ulimit -v`")
}
