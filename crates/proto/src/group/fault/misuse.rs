//! Calls that cannot be made. They fail alone, and the group stays usable.

use crate::{Error, SocketType};

pub(crate) enum Misuse {
    NoSuchRank { rank: u32, size: u32 },
    NoSuchRoot { root: u32, size: u32 },
    Closed,
    ClosedInFlight,
    UnevenBlocks { len: usize, size: u32 },
    SizeCount { count: usize, size: u32 },
    SizeTotal { total: usize, len: usize, size: u32 },
    ListedTwice(u32),
    NotListed(u32),
    ExcludedFromShrink(u32),
    ReservedType(SocketType),
}

impl From<Misuse> for Error {
    fn from(misuse: Misuse) -> Error {
        Error::invalid(match misuse {
            Misuse::NoSuchRank { rank, size } => {
                format!("there is no rank {rank} among {size} ranks")
            }
            Misuse::NoSuchRoot { root, size } => {
                format!("there is no root {root} among {size} ranks")
            }
            Misuse::Closed => "the group is closed".into(),
            Misuse::ClosedInFlight => "the group was closed while this call was in flight".into(),
            Misuse::UnevenBlocks { len, size } => {
                format!("{len} bytes are not {size} equal blocks")
            }
            Misuse::SizeCount { count, size } => format!("{count} sizes do not fit {size} ranks"),
            Misuse::SizeTotal { total, len, size } => format!(
                "{size} sizes that add up to {total} bytes do not fit {size} ranks \
                 and a buffer of {len} bytes"
            ),
            Misuse::ListedTwice(rank) => format!("the list has rank {rank} twice"),
            Misuse::NotListed(rank) => format!("the list of ranks lacks this one, {rank}"),
            Misuse::ExcludedFromShrink(rank) => {
                format!("rank {rank} is left out, so it must not call shrink")
            }
            Misuse::ReservedType(socket_type) => {
                format!("{socket_type} connections are the group's own")
            }
        })
    }
}
