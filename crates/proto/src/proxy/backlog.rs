//! Keeps a pile of small messages from taking the last of the process's memory.

use super::Refusal;
use crate::memory::Headroom;

/// Up to this many calls and bytes, a socket's needs are small enough to take for granted.
const FEW_CALLS: usize = 64;
const FEW_BYTES: usize = 256 << 10;
/// What a message may cost besides its bytes.
const OVERHEAD: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Backlog(Headroom);

impl Backlog {
    /// Whether a message of `len` bytes may join the `calls` and `bytes` that are kept already.
    #[inline]
    pub(super) fn admit(&mut self, calls: usize, bytes: usize, len: usize) -> Result<(), Refusal> {
        if calls < FEW_CALLS && bytes < FEW_BYTES {
            return Ok(());
        }
        self.0.claim(len + OVERHEAD).map_err(|_| Refusal::of_memory(len))
    }
}
