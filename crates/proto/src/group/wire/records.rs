//! The records that frames and links carry.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Call;
use crate::error::Party;
use crate::group::ids::{GroupId, PeerId};
use crate::judge::ListenerReport;
use crate::{Error, RankSet};

/// Who a rank is, and where it listens.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    /// The id that its listeners answer to.
    pub id: PeerId,
    /// Its host's name, which is only a label.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// Its addresses, best first. A rank that does not lead its host may leave them to its leader.
    pub addresses: Vec<IpAddr>,
    /// The port of its listener, or 0 if it has only a Unix socket.
    pub port: u16,
    /// The port of its listener that is bound to the named device, or 0 if there is none.
    pub device_port: u16,
}

/// Where a host hangs in the tree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub leader: u32,
    /// The leader that `leader` attached to.
    pub parent: Option<u32>,
    /// It could not dial that parent, so the root relays between the two.
    pub via_root: bool,
}

/// One rank's check-in. A leader's always comes before those of its host.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Arrival {
    pub contact: Contact,
    pub place: Place,
    pub nranks: u32,
    pub agreed: Vec<(String, String)>,
}

/// The first bytes that a rank sends on a TCP link. Its channel's bytes follow.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Preamble {
    /// Where in the channel those bytes start. The receiver skips those that it has.
    pub offset: U64,
    /// How many bytes the sender has received on the channel.
    pub received: U64,
}

/// The start of a relayed frame's payload.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Envelope {
    pub from: U64,
    pub to: U64,
    pub position: Preamble,
    /// Not 0 if the sender wants to hear at once how much has been received.
    pub wants_ack: u8,
}

/// What the tree says of a rank that has been asked after.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Alive,
    /// It is alive, and has heard that it cannot be dialled.
    Listening {
        report: ListenerReport,
        /// Another port that it has opened, in case the first is captured.
        moved_to: Option<u16>,
    },
    /// It has closed its groups.
    Left,
    /// The tree no longer reaches it.
    Unknown,
}

/// Asks a peer who, on its side, holds up a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Question {
    pub topic: Topic,
    /// How many more times it may be passed from one waiting call to another.
    pub depth: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Topic {
    /// Who has not made this call? `call` is the asker's own, if it has made it.
    Call { group: GroupId, number: u64, call: Option<Call> },
    /// Why have you not sent, or claimed, a message?
    Message,
    /// Who, on your side of this group's tree, may owe a message to a receive from anyone?
    Anyone(GroupId),
    /// Who, on the way of relayed frames to this rank, does not answer?
    Route(u32),
}

/// Who holds up a wait.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Blame {
    /// Ranks that run, and wait for nobody.
    pub idle: RankSet,
    /// Ranks that do not answer.
    pub silent: RankSet,
    /// Ranks that are themselves waiting, in some other call.
    pub waiting: RankSet,
    /// Ranks that have closed the group.
    pub left: RankSet,
    /// A fault of the network on the way, or a stall that has already failed a call there.
    pub trouble: Option<Error>,
}

impl Contact {
    /// This rank, as errors name it.
    pub fn party(&self) -> Party {
        let address = match self.addresses.first() {
            Some(&ip) if self.port != 0 => Some(SocketAddr::new(ip, self.port)),
            _ => None,
        };
        Party {
            rank: Some(self.id.rank),
            host: Some(self.host.clone()),
            pid: Some(self.pid),
            address,
            interface: None,
        }
    }

    /// Whether another host has anything to dial.
    pub(crate) fn is_dialable(&self) -> bool {
        self.port != 0 && self.addresses.iter().any(|ip| !ip.is_loopback())
    }
}

impl Blame {
    /// Whether the chain of waits has been followed to something that explains it.
    pub(crate) fn has_culprit(&self) -> bool {
        !self.idle.is_empty() || !self.silent.is_empty() || self.trouble.is_some()
    }

    pub(crate) fn merge(&mut self, other: Blame) {
        self.idle.merge(&other.idle);
        self.silent.merge(&other.silent);
        self.waiting.merge(&other.waiting);
        self.left.merge(&other.left);
        self.trouble = self.trouble.take().or(other.trouble);
    }
}
