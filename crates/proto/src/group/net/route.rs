//! The way from one rank to another that cannot be dialled.
//!
//! Relayed frames follow the join's tree, each hop inside that hop's own channel. Leaders that are
//! attached by way of the root skip the tree between them, since the root reaches them all.

use crate::group::directory::Directory;
use crate::group::ids::PeerId;

/// The peer on whose channel something for `target` goes next. That may be `target` itself.
pub(super) fn next_hop(directory: &Directory, target: PeerId) -> Option<PeerId> {
    if directory.me().id == PeerId::ROOT {
        return Some(target);
    }
    let (table, me) = (directory.table()?, directory.rank());
    let leader = table.leader(target.rank);
    let is_beside_us = leader != me && table.is_on_root(me) && table.is_on_root(leader);
    table.peer_id(if is_beside_us { leader } else { table.toward(me, target.rank)? })
}

/// The peer that can relay our own channel to `target`, if any can.
pub(super) fn relay_hop(directory: &Directory, target: PeerId) -> Option<PeerId> {
    let (table, hop) = (directory.table()?, next_hop(directory, target)?);
    if target == PeerId::ROOT {
        return None;
    }
    if hop != target {
        return Some(hop);
    }
    (table.is_on_root(directory.rank()) && table.is_on_root(target.rank)).then_some(PeerId::ROOT)
}

/// Whether the join has shown that one of the two hosts is hard to reach. A channel then starts out
/// relayed, and moves over if its dial gets through.
pub(super) fn expects_trouble(directory: &Directory, target: PeerId) -> bool {
    directory.table().is_some_and(|table| {
        [directory.rank(), target.rank].into_iter().any(|rank| table.is_on_root(table.leader(rank)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::directory::{Table, TableBuilder};
    use crate::group::wire::{Contact, Place};

    fn id(rank: u32) -> PeerId {
        PeerId { rank, nonce: 7 }
    }

    /// Two ranks a host. Leaders 2 and 4 are under the top by way of the root, and 6 directly.
    fn directory(me: u32) -> Directory {
        let contact = |rank| Contact { id: id(rank), ..Contact::default() };
        let mut table = TableBuilder::new(8);
        for rank in 0..8 {
            let leader = rank / 2 * 2;
            let (parent, via_root) = ((leader > 0).then_some(0), [2, 4].contains(&leader));
            table.add(&contact(rank), Place { leader, parent, via_root });
        }
        let mut directory = Directory::new(contact(me), 8);
        directory.set_table(Table::parse(table.finish(), 8).unwrap());
        directory
    }

    #[test]
    fn frames_follow_the_tree_and_skip_the_top_between_leaders_on_the_root() {
        let path = |from, to| -> Vec<u32> {
            let next = |&rank: &u32| {
                (rank != to).then(|| next_hop(&directory(rank), id(to)).unwrap().rank)
            };
            std::iter::successors(Some(from), next).collect()
        };
        assert_eq!(path(3, 5), [3, 2, 4, 5]);
        assert_eq!(path(7, 3), [7, 6, 0, 2, 3]);
    }

    #[test]
    fn only_the_root_can_relay_an_edge_of_the_tree() {
        assert_eq!(relay_hop(&directory(2), id(0)), Some(PeerId::ROOT));
        assert_eq!(relay_hop(&directory(6), id(0)), None);
        assert_eq!(relay_hop(&directory(6), id(1)), Some(id(0)));
    }
}
