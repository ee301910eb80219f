use rankwire::{Cause, Group, Result};

/// Calls `step` until it returns true. When ranks die, the others go on without them.
pub(crate) fn run(mut group: Group, mut step: impl FnMut(&Group) -> Result<bool>) -> Result<()> {
    loop {
        match step(&group) {
            Ok(false) => {}
            Ok(true) => return group.close(),
            Err(error) if error.cause == Cause::PeerExited => {
                // The error may have been a subgroup's. This brings every other rank here too.
                group.fail(error);
                group = without_the_dead(&group)?;
            }
            Err(error) => return Err(error),
        }
    }
}

fn without_the_dead(group: &Group) -> Result<Group> {
    let mut dead = Vec::new();
    loop {
        match group.shrink(&dead) {
            Err(error) if error.cause == Cause::PeerExited => {
                // Errors name ranks by the number that they joined as.
                for rank in 0..group.size() {
                    if error.ranks.contains(group.world_rank(rank)?) {
                        dead.push(rank);
                    }
                }
            }
            result => return result,
        }
    }
}
