//! Sets of ranks, held and shown as ranges.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::group::limits::MAX_RANKS;

/// A message shows this many ranges, and counts the rest.
const RANGES_SHOWN: usize = 24;

/// A set of ranks. It displays as ranges, such as `0-3,7`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u32, u32)>", into = "Vec<(u32, u32)>")]
pub struct RankSet {
    /// Inclusive, sorted, and neither overlapping nor touching.
    ranges: Vec<(u32, u32)>,
}

impl RankSet {
    /// Adds one rank.
    pub fn insert(&mut self, rank: u32) {
        self.insert_range(rank..=rank);
    }

    /// Adds every rank of `range`.
    pub fn insert_range(&mut self, range: RangeInclusive<u32>) {
        let (mut first, mut last) = range.into_inner();
        if first > last {
            return;
        }
        let from = self.ranges.partition_point(|r| r.1.saturating_add(1) < first);
        let to = self.ranges.partition_point(|r| r.0 <= last.saturating_add(1));
        if from < to {
            first = first.min(self.ranges[from].0);
            last = last.max(self.ranges[to - 1].1);
        }
        self.ranges.splice(from..to, [(first, last)]);
    }

    /// Adds every rank of `other`.
    pub fn merge(&mut self, other: &RankSet) {
        other.ranges().for_each(|range| self.insert_range(range));
    }

    /// Drops the ranks from `end` up.
    pub fn retain_below(&mut self, end: u32) {
        self.ranges.retain(|range| range.0 < end);
        if let Some(last) = self.ranges.last_mut() {
            last.1 = last.1.min(end - 1);
        }
    }

    /// Whether `rank` is in the set.
    pub fn contains(&self, rank: u32) -> bool {
        let at = self.ranges.partition_point(|r| r.1 < rank);
        self.ranges.get(at).is_some_and(|r| r.0 <= rank)
    }

    /// How many ranks the set holds.
    pub fn len(&self) -> usize {
        self.ranges.iter().map(|r| (r.1 - r.0) as usize + 1).sum()
    }

    /// Whether the set holds no rank.
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// The ranks, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.ranges().flatten()
    }

    /// The runs of consecutive ranks, in ascending order.
    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<u32>> + '_ {
        self.ranges.iter().map(|r| r.0..=r.1)
    }

    /// The set as the subject of a sentence: `rank 3` or `ranks 0-3,7`.
    pub fn named(&self) -> String {
        format!("{} {self}", if self.len() == 1 { "rank" } else { "ranks" })
    }
}

impl FromIterator<u32> for RankSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> Self {
        let mut set = Self::default();
        ranks.into_iter().for_each(|rank| set.insert(rank));
        set
    }
}

impl From<Vec<(u32, u32)>> for RankSet {
    fn from(mut ranges: Vec<(u32, u32)>) -> Self {
        ranges.sort_unstable();
        let mut set = Self::default();
        ranges.into_iter().for_each(|(first, last)| set.insert_range(first..=last));
        set.retain_below(MAX_RANKS);
        set
    }
}

impl From<RankSet> for Vec<(u32, u32)> {
    fn from(set: RankSet) -> Self {
        set.ranges
    }
}

impl fmt::Display for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (i, &(first, last)) in self.ranges.iter().take(RANGES_SHOWN).enumerate() {
            write!(f, "{}{first}", if i == 0 { "" } else { "," })?;
            if last > first {
                write!(f, "-{last}")?;
            }
        }
        if self.ranges.len() > RANGES_SHOWN {
            write!(f, ",... ({} in all)", self.len())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::RankSet;

    #[test]
    fn joins_neighbours_in_any_order() {
        let set: RankSet = [7, 1, 3, 0, 2, 2, u32::MAX].into_iter().collect();
        assert_eq!(set.to_string(), "0-3,7,4294967295");
        assert_eq!(set.len(), 6);
        assert!(set.contains(3) && !set.contains(4));
    }

    #[test]
    fn mends_ranges_from_the_wire() {
        assert_eq!(RankSet::from(vec![(9, 2), (4, 6), (0, 5)]).to_string(), "0-6");
        assert_eq!(RankSet::from(vec![(0, u32::MAX)]).len(), super::MAX_RANKS as usize);
    }
}
