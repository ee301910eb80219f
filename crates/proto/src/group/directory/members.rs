//! Who is in a group, which of them share a host, and the tree that joins them.

use std::sync::OnceLock;

use super::table::{Table, toward};
use crate::group::ids::Map;
use crate::group::limits::FAN_OUT;

/// The members of a group. A "rank" here is a place in the group, and a "world rank" is the rank
/// that the same process joined as.
pub struct Members {
    table: Table,
    rank: u32,
    /// `None` for the group that the join made.
    subset: Option<Subset>,
    /// Costs a pass over the members, which small collectives on the world never need.
    hosts: OnceLock<Hosts>,
}

struct Subset {
    world_ranks: Vec<u32>,
    /// The ranks, in the order of their world ranks.
    by_world_rank: Vec<u32>,
}

/// The ranks of a group by host. Hosts are numbered in the order of their lowest ranks.
pub struct Hosts {
    host_of: Vec<u32>,
    /// The ranks of host 0 in ascending order, then those of host 1, and so on.
    ranks: Vec<u32>,
    /// Where each host's ranks start in `ranks`, and where the last one's end.
    starts: Vec<usize>,
}

impl Members {
    pub(crate) fn world(table: Table, rank: u32) -> Self {
        Self { table, rank, subset: None, hosts: OnceLock::new() }
    }

    /// The group of these ranks of `self`, in this order. They must differ, and include ours.
    pub(crate) fn subset(&self, ranks: &[u32]) -> Self {
        let world_ranks: Vec<u32> = ranks.iter().map(|&rank| self.world_rank(rank)).collect();
        let mut by_world_rank: Vec<u32> = (0..ranks.len() as u32).collect();
        by_world_rank.sort_unstable_by_key(|&rank| world_ranks[rank as usize]);
        Self {
            table: self.table.clone(),
            rank: ranks.iter().take_while(|&&rank| rank != self.rank).count() as u32,
            subset: Some(Subset { world_ranks, by_world_rank }),
            hosts: OnceLock::new(),
        }
    }

    /// This process's rank.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.subset.as_ref().map_or(self.table.nranks(), |s| s.world_ranks.len() as u32)
    }

    /// The world rank of `rank`, which must be less than `size`.
    pub fn world_rank(&self, rank: u32) -> u32 {
        self.subset.as_ref().map_or(rank, |subset| subset.world_ranks[rank as usize])
    }

    /// The rank in this group of the process that joined as `world_rank`.
    pub fn rank_of(&self, world_rank: u32) -> Option<u32> {
        let Some(Subset { world_ranks, by_world_rank }) = &self.subset else {
            return (world_rank < self.table.nranks()).then_some(world_rank);
        };
        let at = by_world_rank.binary_search_by_key(&world_rank, |&r| world_ranks[r as usize]);
        at.ok().map(|at| by_world_rank[at])
    }

    /// The table of the join, which goes by world rank.
    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Which ranks share a host.
    pub fn hosts(&self) -> &Hosts {
        let leaders = || (0..self.size()).map(|rank| self.table.leader(self.world_rank(rank)));
        self.hosts.get_or_init(|| Hosts::new(leaders()))
    }

    /// The world ranks next to us in a subgroup's tree. The world's are the links of its join.
    pub(crate) fn subgroup_neighbours(&self) -> Vec<u32> {
        let neighbours = self.hosts().neighbours(self.rank, FAN_OUT);
        neighbours.into_iter().map(|rank| self.world_rank(rank)).collect()
    }

    /// The world rank of our neighbour on the tree's way to `rank`, unless that is us.
    pub(crate) fn toward(&self, rank: u32) -> Option<u32> {
        match self.subset {
            None => self.table.toward(self.rank, rank),
            Some(_) => self.hosts().toward(self.rank, rank, FAN_OUT).map(|r| self.world_rank(r)),
        }
    }
}

impl Hosts {
    /// Groups ranks 0, 1, 2 and so on by the label that each has.
    pub(crate) fn new(labels: impl Iterator<Item = u32>) -> Self {
        let mut numbers = Map::default();
        let number = |label| {
            let next = numbers.len() as u32;
            *numbers.entry(label).or_insert(next)
        };
        let host_of: Vec<u32> = labels.map(number).collect();
        let mut ranks: Vec<u32> = (0..host_of.len() as u32).collect();
        ranks.sort_by_key(|&rank| host_of[rank as usize]);
        let start = |host| ranks.partition_point(|&rank| (host_of[rank as usize] as usize) < host);
        let starts = (0..=numbers.len()).map(start).collect();
        Self { host_of, ranks, starts }
    }

    /// How many hosts there are.
    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    /// The host of `rank`, which must be in the group.
    pub fn host_of(&self, rank: u32) -> usize {
        self.host_of[rank as usize] as usize
    }

    /// The ranks of `host`, which must be less than `count`, in ascending order.
    pub fn ranks(&self, host: usize) -> &[u32] {
        &self.ranks[self.starts[host]..self.starts[host + 1]]
    }

    /// The place of `rank` among its host's ranks.
    pub fn local_rank(&self, rank: u32) -> usize {
        self.ranks(self.host_of(rank)).partition_point(|&other| other < rank)
    }

    pub(crate) fn leader(&self, host: usize) -> u32 {
        self.ranks[self.starts[host]]
    }

    /// The neighbours of `rank` where leaders form a tree of `fan_out`, and the rest hang under
    /// their leaders. Those on other hosts come first, as their data has further to go.
    pub(crate) fn neighbours(&self, rank: u32, fan_out: usize) -> Vec<u32> {
        let host = self.host_of(rank);
        let mut neighbours = Vec::from_iter(self.parent(rank, fan_out));
        if self.leader(host) == rank {
            let children = (host * fan_out + 1..self.count()).take(fan_out);
            neighbours.extend(children.map(|child| self.leader(child)));
            neighbours.extend(&self.ranks(host)[1..]);
        }
        neighbours
    }

    pub(crate) fn toward(&self, from: u32, to: u32, fan_out: usize) -> Option<u32> {
        toward(from, to, |rank| self.parent(rank, fan_out))
    }

    fn parent(&self, rank: u32, fan_out: usize) -> Option<u32> {
        let host = self.host_of(rank);
        if self.leader(host) != rank {
            return Some(self.leader(host));
        }
        host.checked_sub(1).map(|before| self.leader(before / fan_out))
    }
}
