//! The rare messages, by the component that handles them. They are encoded with postcard, so their
//! order here is part of the wire format.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Answer, Blame, Contact, Question, Violation};
use crate::group::ids::{GroupId, PeerId};
use crate::{Error, SocketType};

macro_rules! controls {
    ($($variant:ident($message:ident),)+) => {
        #[derive(Debug, Serialize, Deserialize)]
        pub(crate) enum Control {
            $($variant($message),)+
        }

        $(impl From<$message> for Control {
            fn from(message: $message) -> Self {
                Self::$variant(message)
            }
        })+
    };
}

controls! {
    Channel(ChannelMessage),
    Route(RouteMessage),
    Tunnel(TunnelMessage),
    Root(RootMessage),
    Join(JoinMessage),
    Mail(MailMessage),
    Stall(StallMessage),
    Group(GroupMessage),
    Shrink(ShrinkMessage),
}

/// About the channel that carries it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ChannelMessage {
    /// The sender has received this many bytes, so the receiver need keep them no longer.
    Ack(u64),
    AckRequest,
    /// Needs no answer: the acknowledgement from the peer's kernel is the point.
    Ping,
    /// The sender is leaving. It waits for a `Hangup`.
    Goodbye,
    /// The sender takes nothing more: it has had our goodbye, or has given us up for this reason.
    Hangup(Option<Error>),
}

/// Passed from hop to hop, as relayed frames are.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum RouteMessage {
    /// Is `target` alive? With `cannot_dial`, it also looks for another way to be reached.
    Ask {
        origin: u32,
        target: u32,
        cannot_dial: bool,
    },
    Answer {
        origin: u32,
        target: u32,
        answer: Answer,
    },
    /// A relayed frame could go no further.
    Unroutable {
        origin: PeerId,
        target: PeerId,
        has_left: bool,
    },
    /// From the root: it has lost a leader that it relayed for.
    Lost(PeerId, Error),
}

/// About a connection of the caller's that a channel carries.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum TunnelMessage {
    Open(u64, SocketType),
    /// The receiver may send this many more bytes.
    Credit(u64, u32),
    /// The sender's side has shut down its writes.
    End(u64),
    /// The sender's side takes nothing more.
    Reset(u64),
}

/// Between a host's leader and the root. A leader that has attached directly says goodbye.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum RootMessage {
    /// A leader, and the address at which it has reached the root.
    Register(Contact, Option<IpAddr>),
    /// The leader's packets come from this address, which it has not advertised.
    SeenAt(IpAddr),
    /// The receiver tops the tree. With `await_close`, it releases nobody until `Closed`.
    Top {
        await_close: bool,
    },
    Attach(Contact),
    /// A leader cannot dial its parent. The root passes that on to the top.
    Unreachable(Error),
    /// Asks the top what its listener sees.
    AskTop,
    TopAnswers(Answer),
    /// Attach to this parent by way of the root.
    Relay(Contact),
    /// The sender does so.
    Relaying,
    /// Every rank is in.
    Done,
    /// The root no longer listens.
    Closed,
}

/// On the tree, during the join.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum JoinMessage {
    /// The sender, or a rank below it, is at its deadline.
    Overdue,
    /// Shows that the sender runs, while the verdict may take longer.
    Heard,
    Warning(Error),
    /// Asks a leader, which is this far below the top, whether it and those under it still run.
    RollCall {
        level: u8,
    },
    /// The answer, which names one that does not.
    Present(Option<Error>),
}

/// About messages that wait at the sender until they are claimed.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum MailMessage {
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
    /// The sender is closing the group, so the receiver should fetch what it has been offered.
    Collect(GroupId),
}

/// For finding out why a wait is long.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum StallMessage {
    /// Asks for a `Leave` if the receiver has closed the group, or can no longer make it.
    Watch {
        group: GroupId,
        ancestors: Vec<GroupId>,
    },
    /// A `Watch` for a receive from anyone, which goes on along the group's tree.
    WatchAll {
        group: GroupId,
        ancestors: Vec<GroupId>,
    },
    Inquire(Question),
    /// Shows that the sender runs, while the real answer may take longer.
    Heard,
    Reply(Question, Box<Blame>),
}

/// How a group ends.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum GroupMessage {
    /// `dead` is the rank whose loss is the cause, if that is so.
    Fail {
        group: GroupId,
        error: Error,
        dead: Option<u32>,
    },
    /// A group that the receiver is not in has failed, so the sender may soon exit.
    Aside(String),
    Leave(GroupId),
}

/// For shrinking a group whose ranks die.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ShrinkMessage {
    /// The members that the sender knows to be gone, each in the `ranks` of an error.
    Losses {
        group: GroupId,
        errors: Vec<Error>,
    },
    /// The barrier of the shrink to this group has failed at the sender. Did the shrink succeed?
    /// With `is_poll`, the sender decides for everyone, and needs an answer at once.
    Undecided {
        group: GroupId,
        error: Error,
        is_poll: bool,
    },
    Decided {
        group: GroupId,
        succeeded: bool,
    },
}

impl Control {
    /// Ranks from `nranks` on are dropped from it: a few bytes can name billions, and callers list
    /// them.
    pub(crate) fn parse(bytes: &[u8], nranks: u32) -> Result<Self, Violation> {
        let mut control =
            postcard::from_bytes(bytes).or(Err(Violation("a malformed control message")))?;
        let errors = match &mut control {
            Self::Group(GroupMessage::Fail { error, .. })
            | Self::Shrink(ShrinkMessage::Undecided { error, .. })
            | Self::Channel(ChannelMessage::Hangup(Some(error)))
            | Self::Route(RouteMessage::Lost(_, error))
            | Self::Root(RootMessage::Unreachable(error))
            | Self::Join(JoinMessage::Warning(error) | JoinMessage::Present(Some(error))) => {
                std::slice::from_mut(error)
            }
            Self::Shrink(ShrinkMessage::Losses { errors, .. }) => errors,
            Self::Stall(StallMessage::Reply(_, blame)) => {
                let Blame { idle, silent, waiting, left, trouble } = &mut **blame;
                for ranks in [idle, silent, waiting, left] {
                    ranks.retain_below(nranks);
                }
                trouble.as_mut_slice()
            }
            _ => &mut [],
        };
        for error in errors {
            error.ranks.retain_below(nranks);
        }
        Ok(control)
    }
}
