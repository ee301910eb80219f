//! The small numbers that name things, and the maps that are keyed by them.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

// Keys come from proven peers, and a fixed seed keeps runs of the simulator repeatable.
pub(super) type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
pub(super) type Set<K> = std::collections::HashSet<K, foldhash::fast::FixedState>;

/// Names a group among those of one join. Every member derives the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupId(u64);

/// A rank in one join. The nonce tells it from the same rank of another join, and a retry from a
/// second process that claims the rank.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct PeerId {
    /// The rank that it joins as.
    pub rank: u32,
    /// Drawn at random for each join.
    pub nonce: u32,
}

/// A socket, or a dial. The number is small, and is used again once the driver has been told to
/// close it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId(pub usize);

/// A request of one node. It is spent once it has been polled to its end, or withdrawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(usize);

/// How a group was made. It keeps ids apart that come from the same numbers by different calls.
pub(super) enum Origin {
    Split,
    Subset,
    Shrink,
}

impl GroupId {
    /// The group of everyone who joined.
    pub const WORLD: GroupId = GroupId(0);

    /// The id as a number.
    pub fn number(self) -> u64 {
        self.0
    }

    pub(super) fn from_number(number: u64) -> Self {
        Self(number)
    }

    /// The id of a group that is made from this one.
    pub(super) fn derive(self, origin: Origin, numbers: impl IntoIterator<Item = u64>) -> Self {
        Self(digest([self.0, origin as u64].into_iter().chain(numbers)))
    }
}

impl PeerId {
    /// Stands for the root, whichever id it answers as. Its rank is the one that a root answers as
    /// when it is not in a rank's process.
    pub const ROOT: PeerId = PeerId { rank: u32::MAX - 1, nonce: 0 };
}

impl RequestId {
    pub(super) fn from_index(index: usize) -> Self {
        Self(index)
    }

    pub(super) fn index(self) -> usize {
        self.0
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::ROOT { f.write_str("the root") } else { write!(f, "rank {}", self.rank) }
    }
}

impl From<PeerId> for u64 {
    fn from(id: PeerId) -> u64 {
        u64::from(id.nonce) << 32 | u64::from(id.rank)
    }
}

impl From<u64> for PeerId {
    fn from(id: u64) -> PeerId {
        PeerId { rank: id as u32, nonce: (id >> 32) as u32 }
    }
}

/// A hash that every rank computes alike.
pub(super) fn digest(numbers: impl IntoIterator<Item = u64>) -> u64 {
    let mut hash = Sha256::new();
    for number in numbers {
        hash.update(number.to_le_bytes());
    }
    hash.finalize().iter().take(8).fold(0, |digest, &byte| digest << 8 | u64::from(byte))
}
