//! Reduces many failed pairs to the few hosts that explain them.
//!
//! A host is blamed only on evidence that its peers are well. A failure that either of two hosts
//! could have caused stays a pair.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// For each dialler and target that were tried, whether they connected.
pub(super) type Connects = BTreeMap<[usize; 2], bool>;

/// Who explains the failures on one rail.
#[derive(Debug)]
pub(super) struct Blame {
    /// In ascending order.
    pub(super) hosts: Vec<usize>,
    /// The failed pairs that include none of `hosts`, each with its lower host first.
    pub(super) pairs: BTreeSet<[usize; 2]>,
}

impl Blame {
    pub(super) fn of(count: usize, connects: &Connects) -> Self {
        let failed = connects.iter().filter(|&(&[from, to], &connects)| from != to && !connects);
        let pairs = failed.map(|(&pair, _)| sorted(pair)).collect();
        let mut blame = Self { hosts: Vec::new(), pairs };
        if blame.pairs.is_empty() {
            return blame;
        }
        blame.add(shut_in_one_direction(count, connects));
        if let Some(cut_off) = blame.cut_off(count, connects) {
            blame.add(cut_off);
            while let Some(hosts) = blame.in_most_pairs(count) {
                blame.add(hosts);
            }
        }
        blame.hosts.sort_unstable();
        blame
    }

    fn add(&mut self, hosts: BTreeSet<usize>) {
        self.pairs.retain(|pair| !pair.iter().any(|host| hosts.contains(host)));
        self.hosts.extend(hosts);
    }

    /// The hosts of every island that cannot reach the largest one, as behind a failed uplink.
    /// `None` if the largest islands are equals, so that either side may be at fault.
    fn cut_off(&self, count: usize, connects: &Connects) -> Option<BTreeSet<usize>> {
        let blamed: BTreeSet<_> = self.hosts.iter().copied().collect();
        let mut working = vec![Vec::new(); count];
        for &[from, to] in connects.keys() {
            let is_blamed = blamed.contains(&from) || blamed.contains(&to);
            if !is_blamed && !self.pairs.contains(&sorted([from, to])) {
                working[from].push(to);
                working[to].push(from);
            }
        }
        let island_of = islands(&working);
        let mut sizes = vec![0usize; count];
        for &island in &island_of {
            sizes[island] += 1;
        }
        let mut by_size: Vec<_> = (0..count).collect();
        by_size.sort_by_key(|&island| Reverse(sizes[island]));
        let mainland = match by_size[..] {
            [first, second, ..] if sizes[first] > sizes[second] => first,
            [first, ..] if sizes[first] > 1 => return None,
            _ => return Some(BTreeSet::new()),
        };
        let ends = self.pairs.iter().map(|pair| pair.map(|host| island_of[host]));
        let mut apart: BTreeSet<_> =
            ends.filter(|ends| ends.contains(&mainland)).flatten().collect();
        apart.remove(&mainland);
        Some((0..count).filter(|&host| apart.contains(&island_of[host])).collect())
    }

    /// The hosts that are in the most failed pairs, if each fails with two peers that are in fewer.
    fn in_most_pairs(&self, count: usize) -> Option<BTreeSet<usize>> {
        let mut failures = vec![0usize; count];
        for &host in self.pairs.iter().flatten() {
            failures[host] += 1;
        }
        let most = failures.iter().copied().max()?;
        let mut with_lesser = vec![0usize; count];
        for &[one, other] in &self.pairs {
            match [failures[one] == most, failures[other] == most] {
                [true, false] => with_lesser[one] += 1,
                [false, true] => with_lesser[other] += 1,
                _ => {}
            }
        }
        let hosts: BTreeSet<_> = (0..count).filter(|&host| with_lesser[host] >= 2).collect();
        (!hosts.is_empty()).then_some(hosts)
    }
}

/// The hosts that nobody reaches although their diallers reach others, and the hosts that reach
/// nobody although others reach their targets.
fn shut_in_one_direction(count: usize, connects: &Connects) -> BTreeSet<usize> {
    let dials = || connects.iter().filter(|([from, to], _)| from != to);
    // For each host, whether it has ever connected as a dialler and as a target.
    let mut has_worked = vec![[false; 2]; count];
    for (&[from, to], &connects) in dials() {
        has_worked[from][0] |= connects;
        has_worked[to][1] |= connects;
    }
    let (mut failures, mut has_witness) = (vec![[0usize; 2]; count], vec![[false; 2]; count]);
    for (pair, _) in dials() {
        for (end, other_end) in [(0, 1), (1, 0)] {
            if !has_worked[pair[end]][end] {
                failures[pair[end]][end] += 1;
                has_witness[pair[end]][end] |= has_worked[pair[other_end]][other_end];
            }
        }
    }
    let is_shut = |host: usize, end: usize| failures[host][end] >= 2 && has_witness[host][end];
    (0..count).filter(|&host| is_shut(host, 0) || is_shut(host, 1)).collect()
}

/// For each host, the lowest host that it is connected to by any path.
fn islands(neighbours: &[Vec<usize>]) -> Vec<usize> {
    let mut island_of = vec![usize::MAX; neighbours.len()];
    for first in 0..neighbours.len() {
        let mut to_visit = vec![first];
        while let Some(host) = to_visit.pop() {
            if island_of[host] == usize::MAX {
                island_of[host] = first;
                to_visit.extend(&neighbours[host]);
            }
        }
    }
    island_of
}

fn sorted([one, other]: [usize; 2]) -> [usize; 2] {
    [one.min(other), one.max(other)]
}
