//! The fixed header that starts every frame.

use std::fmt;

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use super::Violation;
use crate::codec::FrameHeader;
use crate::group::ids::GroupId;
use crate::group::limits::{CHUNK, EAGER, MAX_RANKS, SMALL_COLLECTIVE};

/// The most of a channel's bytes, or of a relayed connection's, that one frame carries.
pub(crate) const MAX_CARRIED: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(u8)]
pub(crate) enum Kind {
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
    /// An [`Envelope`](super::Envelope), and bytes of the channel between the ranks that it names.
    Relay = 9,
    /// The next bytes of relayed connection `number`.
    Tunnel = 10,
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
pub(crate) enum CallKind {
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
pub(crate) struct Call {
    pub kind: CallKind,
    pub root: u32,
    /// Bytes, or a digest of the sizes where they differ by rank.
    pub size: u64,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Header {
    kind: Kind,
    call: CallKind,
    len: U32,
    group: U64,
    number: U64,
    root: U32,
    size: U64,
}

impl Kind {
    /// Whether the payload goes straight to a caller's buffer, and is never held whole.
    pub(crate) fn is_chunk(self) -> bool {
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
            Kind::Relay => size_of::<super::Envelope>() + MAX_CARRIED,
            Kind::Tunnel => MAX_CARRIED,
            Kind::CheckIns | Kind::MessageChunk | Kind::CallChunk => CHUNK,
        }
    }
}

impl Header {
    pub(crate) fn new(kind: Kind, group: GroupId, number: u64) -> Self {
        Self {
            kind,
            call: CallKind::default(),
            len: 0.into(),
            group: group.number().into(),
            number: number.into(),
            root: 0.into(),
            size: 0.into(),
        }
    }

    pub(crate) fn with_call(self, call: Call) -> Self {
        Self { call: call.kind, root: call.root.into(), size: call.size.into(), ..self }
    }

    pub(crate) fn with_len(self, len: usize) -> Self {
        debug_assert!(len <= self.kind.max_len());
        Self { len: (len as u32).into(), ..self }
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn group(&self) -> GroupId {
        GroupId::from_number(self.group.get())
    }

    pub(crate) fn number(&self) -> u64 {
        self.number.get()
    }

    pub(crate) fn call(&self) -> Call {
        Call { kind: self.call, root: self.root.get(), size: self.size.get() }
    }
}

impl FrameHeader for Header {
    const LEN: usize = size_of::<Self>();
    type Error = Violation;

    fn parse(bytes: &[u8]) -> Result<Self, Violation> {
        let header = Self::try_read_from_bytes(bytes).or(Err(Violation("an unknown frame")))?;
        if header.payload_len() > header.kind.max_len() {
            return Err(Violation("a frame that is too long"));
        }
        Ok(header)
    }

    fn payload_len(&self) -> usize {
        self.len.get() as usize
    }

    fn is_streamed(&self) -> bool {
        self.kind.is_chunk()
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
