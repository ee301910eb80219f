//! Each rank watches the next one that is still there.
//!
//! That ring notices a host that goes silent. It also carries a failure to everyone when ranks that
//! the join's tree ran through have finished.

use rankwire::{Group, Result};

const TAG: i32 = 0;

/// Opens the ring's links. A host that went silent before it had a link would never be missed.
pub(super) fn open(group: &Group) -> Result<()> {
    group.send(after(group, 1), TAG, &[])?;
    group.recv(after(group, group.size() - 1), TAG, &mut []).map(drop)
}

/// Returns when the group has failed or is closed, or when all other ranks have left it.
pub(super) fn watch(group: &Group) {
    for step in 1..group.size() {
        if group.iwatch(after(group, step)).and_then(|mut watch| watch.wait()).is_err() {
            return;
        }
    }
}

fn after(group: &Group, steps: u32) -> u32 {
    (group.rank() + steps) % group.size()
}
