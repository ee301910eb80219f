//! The fixed header that starts every frame.

use std::fmt;

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use super::Violation;
use crate::group::GroupId;
use crate::group::limits::{CHUNK, EAGER, MAX_RANKS, SMALL_COLLECTIVE};

pub(in crate::group) const HEADER_LEN: usize = size_of::<Header>();

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(u8)]
pub(in crate::group) enum Kind {
    /// One encoded `Control`.
    Control = 1,
    /// Encoded `Arrival`s, on their way to the top.
    CheckIns = 2,
    /// The address table, on its way down.
    Table = 3,
    /// A whole message. `number` is its tag.
    Message = 4,
    /// Part of a claimed message. `number` is the stream that the receiver named.
    MessageChunk = 5,
    /// What the sender's side of the tree gave to call `number`.
    Share = 6,
    /// The whole result of call `number`.
    Result = 7,
    /// The next bytes that the schedule of call `number` moves between these two ranks.
    CallChunk = 8,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    TryFromBytes,
    IntoBytes,
    Immutable,
    Unaligned,
)]
#[repr(u8)]
pub(in crate::group) enum CallKind {
    #[default]
    Barrier = 0,
    Broadcast = 1,
    Allgather = 2,
    AllgatherV = 3,
    Alltoall = 4,
    Split = 5,
}

/// A collective and those of its arguments that all ranks must agree on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(in crate::group) struct Call {
    pub kind: CallKind,
    pub root: u32,
    /// Bytes, or a digest of the sizes where they differ by rank.
    pub size: u64,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(in crate::group) struct Header {
    pub kind: Kind,
    call: CallKind,
    len: U32,
    group: U64,
    number: U64,
    root: U32,
    size: U64,
}

impl Kind {
    /// Whether the payload goes straight to a caller's buffer, and is never held whole.
    pub(in crate::group) fn is_chunk(self) -> bool {
        matches!(self, Kind::MessageChunk | Kind::CallChunk)
    }

    fn max_len(self) -> usize {
        match self {
            // An error may name every other rank.
            Kind::Control => 4 * MAX_RANKS as usize + (1 << 20),
            Kind::Table => 128 * MAX_RANKS as usize,
            Kind::Message => EAGER,
            // At worst, each byte of a share is a run of its own.
            Kind::Share => 9 * SMALL_COLLECTIVE,
            Kind::Result => SMALL_COLLECTIVE,
            Kind::CheckIns | Kind::MessageChunk | Kind::CallChunk => CHUNK,
        }
    }
}

impl Header {
    pub(in crate::group) fn new(kind: Kind, group: GroupId, number: u64) -> Self {
        Self {
            kind,
            call: CallKind::default(),
            len: 0.into(),
            group: group.0.into(),
            number: number.into(),
            root: 0.into(),
            size: 0.into(),
        }
    }

    pub(in crate::group) fn with_call(self, call: Call) -> Self {
        Self { call: call.kind, root: call.root.into(), size: call.size.into(), ..self }
    }

    pub(in crate::group) fn with_len(self, len: usize) -> Self {
        debug_assert!(len <= self.kind.max_len());
        Self { len: (len as u32).into(), ..self }
    }

    pub(in crate::group) fn parse(bytes: &[u8]) -> Result<Self, Violation> {
        let header = Self::try_read_from_bytes(bytes).or(Err(Violation("an unknown frame")))?;
        if header.len() > header.kind.max_len() {
            return Err(Violation("a frame that is too long"));
        }
        Ok(header)
    }

    pub(in crate::group) fn len(&self) -> usize {
        self.len.get() as usize
    }

    pub(in crate::group) fn group(&self) -> GroupId {
        GroupId(self.group.get())
    }

    pub(in crate::group) fn number(&self) -> u64 {
        self.number.get()
    }

    pub(in crate::group) fn call(&self) -> Call {
        Call { kind: self.call, root: self.root.get(), size: self.size.get() }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, root, size } = self;
        match kind {
            CallKind::Barrier => f.write_str("barrier"),
            CallKind::Broadcast => write!(f, "broadcast of {size} bytes from rank {root}"),
            CallKind::Allgather => write!(f, "allgather of {size} bytes a rank"),
            CallKind::AllgatherV => write!(f, "allgatherv with sizes that hash to {size:016x}"),
            CallKind::Alltoall => write!(f, "alltoall of {size} bytes a pair"),
            CallKind::Split => f.write_str("split"),
        }
    }
}
