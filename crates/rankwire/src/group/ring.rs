//! Noticing a group's failure while its ranks compute.
//!
//! Each rank watches the next one that is still there. That ring notices a host that goes silent, and
//! still carries a failure to everyone when ranks that the join's tree ran through have finished.

use super::Group;
use crate::Result;

const TAG: i32 = i32::MIN;

impl Group {
    /// Opens the links that [`watch_ring`](Self::watch_ring) starts with, since a host that went
    /// silent before it had one would never be missed. Every rank calls it. It uses the tag `i32::MIN`.
    pub fn open_ring(&self) -> Result<()> {
        self.send(self.rank_after(1), TAG, &[])?;
        self.recv(self.rank_after(self.size() - 1), TAG, &mut []).map(drop)
    }

    /// Returns once all other ranks have closed the group. It fails as soon as the group fails or
    /// this rank closes it, and has no deadline.
    pub fn watch_ring(&self) -> Result<()> {
        (1..self.size()).try_for_each(|steps| self.iwatch(self.rank_after(steps))?.wait())
    }

    fn rank_after(&self, steps: u32) -> u32 {
        (self.rank() + steps) % self.size()
    }
}
