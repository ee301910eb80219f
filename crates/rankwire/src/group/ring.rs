//! Noticing a group's failure while its ranks compute.
//!
//! The ranks stand in a ring, host after host, and each watches the next one that is still there.
//! That notices a host that goes silent, and still carries a failure to everyone when ranks that the
//! join's tree ran through have finished.
//!
//! While a host's first rank is there, it stands for the whole host. The host's other ranks watch
//! it, and it watches the next host, so a job's start needs only one new link a host.

use super::Group;
use crate::Result;

const TAG: i32 = i32::MIN;

impl Group {
    /// Opens the links between hosts that [`watch_ring`](Self::watch_ring) starts with, since a host
    /// that went silent before it had one would never be missed. Every rank calls it. It uses the
    /// tag `i32::MIN`.
    pub fn open_ring(&self) -> Result<()> {
        let (host, hosts) = (self.host_index(), self.host_count());
        if self.local_rank() != 0 || hosts == 1 {
            return Ok(());
        }
        let next = self.host_ranks((host + 1) % hosts)?[0];
        let previous = self.host_ranks((host + hosts - 1) % hosts)?[0];
        self.send(next, TAG, &[])?;
        self.recv(previous, TAG, &mut []).map(drop)
    }

    /// Returns once all other ranks have closed the group. It fails as soon as the group fails or
    /// this rank closes it, and has no deadline.
    pub fn watch_ring(&self) -> Result<()> {
        let watch = |ranks: &[u32]| ranks.iter().try_for_each(|&rank| self.iwatch(rank)?.wait());
        let (local, place) = (self.local_ranks(), self.local_rank() as usize);
        if place > 0 {
            watch(&local[..1])?;
            watch(&local[place + 1..])?;
        }
        for steps in 1..self.host_count() {
            watch(self.host_ranks((self.host_index() + steps) % self.host_count())?)?;
        }
        watch(if place > 0 { &local[1..place] } else { &local[1..] })
    }
}
