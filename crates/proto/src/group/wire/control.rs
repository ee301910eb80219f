//! The rare messages, which are encoded with postcard. Their order here is part of the wire format.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Call, Violation};
use crate::error::Party;
use crate::group::GroupId;
use crate::judge::ListenerReport;
use crate::{Error, RankSet};

/// A rank in one join. The nonce tells it from the same rank of another join, and a retry from a
/// second process that claims the rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PeerId {
    /// The rank that it joins as.
    pub rank: u32,
    /// Drawn at random for each join.
    pub nonce: u32,
}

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

/// What the tree says of a rank that cannot be dialled.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// It is alive.
    Listening {
        /// What its listener sees.
        report: ListenerReport,
        /// Another port that it has opened, in case the first is captured.
        moved_to: Option<u16>,
    },
    /// It has closed its groups.
    Left,
    /// The tree no longer reaches it.
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
pub(in crate::group) enum Control {
    // Between a host's leader and the root.
    Register(Contact),
    /// The receiver tops the tree. With `await_close`, it releases nobody until the root is gone.
    Top {
        await_close: bool,
    },
    Attach(Contact),
    Attached,
    Unreachable(Error),
    Done,

    // On the tree, during the join.
    Overdue,
    Warning(Error),

    // Messages that wait at the sender until they are claimed.
    Offer {
        group: GroupId,
        tag: i32,
        offer: u64,
        len: u64,
    },
    Pull {
        offer: u64,
        stream: u64,
    },
    Taken {
        offer: u64,
    },
    Credit(u32),

    // Finding out why a wait is long.
    /// Asks for a `Leave` if the receiver has closed the group, or can no longer make it.
    Watch {
        group: GroupId,
        ancestors: Vec<GroupId>,
    },
    Inquire(Question),
    /// Shows that the sender runs, while the real answer may take longer.
    Heard,
    Reply(Question, Box<Blame>),
    /// Needs no answer: the acknowledgement from the peer's kernel is the point.
    Ping,
    Ask {
        origin: u32,
        target: u32,
    },
    Answer {
        origin: u32,
        target: u32,
        answer: Answer,
    },

    // Ending.
    Fail {
        group: GroupId,
        error: Error,
        dead: Option<u32>,
    },
    /// A group that the receiver is not in has failed, so the sender may soon exit.
    Aside(String),
    Leave(GroupId),
    /// Both ranks dialled at once, and the sender sends on the other connection.
    Spare,
    Goodbye,

    // Before the top says that ranks are missing.
    /// Asks a leader, which is this far below the top, whether it and those under it still run.
    RollCall {
        level: u8,
    },
    /// The answer, which names one that does not.
    Present(Option<Error>),

    /// A `Watch` for a receive from anyone, which goes on along the group's tree.
    WatchAll {
        group: GroupId,
        ancestors: Vec<GroupId>,
    },

    // While the sender closes a group.
    /// Asks the receiver to say that it has read the link's frames up to this offset.
    Confirm(u64),
    Confirmed(u64),
    /// Asks the receiver to fetch the messages that it has been offered in the group.
    Collect(GroupId),

    // Shrinking a group whose ranks die.
    /// The members that the sender knows to be gone, each in the `ranks` of an error.
    Losses {
        group: GroupId,
        errors: Vec<Error>,
    },
    /// The barrier of the shrink to this group has failed at the sender. Did the shrink succeed?
    Undecided {
        group: GroupId,
        error: Error,
        /// The sender decides for everyone, and needs an answer at once.
        is_poll: bool,
    },
    Decided {
        group: GroupId,
        succeeded: bool,
    },
}

/// Asks a peer who, on its side, holds up a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(in crate::group) struct Question {
    pub topic: Topic,
    /// How many more times it may be passed from one waiting call to another.
    pub depth: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(in crate::group) enum Topic {
    /// Who has not made this call? `call` is the asker's own, if it has made it.
    Call { group: GroupId, number: u64, call: Option<Call> },
    /// Why have you not sent, or claimed, a message?
    Message,
    /// Who, on your side of this group's tree, may owe a message to a receive from anyone?
    Anyone(GroupId),
}

/// Who holds up a wait.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(in crate::group) struct Blame {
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

impl Contact {
    /// This rank, as errors name it.
    pub fn party(&self) -> Party {
        let address = self.addresses.first().filter(|_| self.port != 0);
        Party {
            rank: Some(self.id.rank),
            host: Some(self.host.clone()),
            pid: Some(self.pid),
            address: address.map(|&ip| SocketAddr::new(ip, self.port)),
            interface: None,
        }
    }
}

impl Control {
    pub(in crate::group) fn parse(bytes: &[u8]) -> Result<Self, Violation> {
        postcard::from_bytes(bytes).or(Err(Violation("a malformed control message")))
    }

    /// Drops the ranks that the job does not have. A few bytes can name billions, and callers list
    /// them.
    pub(in crate::group) fn within(mut self, nranks: u32) -> Self {
        let sets = match &mut self {
            Self::Fail { error, .. } | Self::Undecided { error, .. } => vec![&mut error.ranks],
            Self::Losses { errors, .. } => errors.iter_mut().map(|it| &mut it.ranks).collect(),
            Self::Reply(_, blame) => {
                let Blame { idle, silent, waiting, left, trouble } = &mut **blame;
                let named = trouble.as_mut().map(|trouble| &mut trouble.ranks);
                [idle, silent, waiting, left].into_iter().chain(named).collect()
            }
            _ => Vec::new(),
        };
        sets.into_iter().for_each(|set| set.retain_below(nranks));
        self
    }
}

impl Blame {
    /// Whether the chain of waits has been followed to something that explains it.
    pub(in crate::group) fn has_culprit(&self) -> bool {
        !self.idle.is_empty() || !self.silent.is_empty() || self.trouble.is_some()
    }

    pub(in crate::group) fn merge(&mut self, other: Blame) {
        self.idle.merge(&other.idle);
        self.silent.merge(&other.silent);
        self.waiting.merge(&other.waiting);
        self.left.merge(&other.left);
        self.trouble = self.trouble.take().or(other.trouble);
    }
}
