//! The state machines of a group: a rank's [`Node`], and the root's [`Matchmaker`].
//!
//! A driver owns the sockets and the clock. After any input to a [`Machine`], it
//!
//! 1. carries out each [`Machine::poll_action`], and only then
//! 2. calls [`Machine::transmit`] for each [`Machine::poll_writable`],
//!
//! and repeats both until neither has more. The handshake is the driver's job: a machine sees a
//! link only once both ends are proven.

mod buffer;
mod collective;
mod delivery;
mod failure;
mod join;
mod leave;
pub mod limits;
mod link;
mod mail;
mod members;
mod node;
mod request;
mod shrink;
mod stall;
mod subgroup;
mod table;
#[cfg(test)]
mod tests;
mod wire;

use std::io::IoSlice;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::buffer::{Buffer, Lent};
pub use self::collective::Collective;
pub use self::join::Matchmaker;
pub use self::members::{Hosts, Members};
pub use self::node::{Node, Setup};
pub use self::request::{Outcome, RequestId, Wait};
pub use self::table::Table;
pub use self::wire::{Answer, Contact, PeerId};
use crate::Error;

// Keys come from proven peers, and a fixed seed keeps runs of the simulator repeatable.
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
type Set<K> = std::collections::HashSet<K, foldhash::fast::FixedState>;

/// Names a group among those of one join. Every member derives the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupId(u64);

impl GroupId {
    /// The id as a number.
    pub fn number(self) -> u64 {
        self.0
    }

    /// The group of everyone who joined.
    pub const WORLD: GroupId = GroupId(0);
}

/// A connection, or a dial. The number is small, and is used again after [`Action::Close`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId(pub usize);

/// Whom to dial.
#[derive(Clone, Debug)]
pub enum Target {
    /// The root of the join.
    Root,
    /// A rank on this host, at its Unix socket.
    Local(Contact),
    /// A rank on another host.
    Remote(Contact),
}

/// Something that a machine needs its driver to do.
#[derive(Debug)]
pub enum Action {
    /// Dial until told to close. Report to [`Node::handle_connect`] and [`Node::handle_trouble`],
    /// or give up with [`Machine::handle_end`].
    Dial(LinkId, Box<Target>),
    /// Drop the dial or the connection.
    Close(LinkId),
    /// Close the root's listener, or the host's Unix name, which the next join may want at once.
    StopListening,
    /// A call has waited this long on the link. If the peer's kernel is silent, report that to
    /// [`Node::handle_trouble`] or, past the link timeout, to [`Machine::handle_end`].
    CheckLink(LinkId, Duration),
    /// A close waits for the peer's host to have the link's bytes. Reply with
    /// [`Machine::handle_unacknowledged`].
    CheckDelivery(LinkId),
    /// The group has failed, which ends the driver's own waits on it.
    Failed(GroupId),
    /// This rank cannot dial us, or the root if `None`. Reply with [`Node::answer`].
    Asked(Option<u32>),
    /// The answer about a rank that we cannot dial.
    Answered(u32, Box<Answer>),
    /// A wait is long, though still within its deadline.
    Warn(Error),
}

/// The side of a state machine that faces its links. Input for a closed link is ignored.
pub trait Machine {
    /// A caller has passed the handshake.
    fn handle_accept(&mut self, caller: PeerId) -> LinkId;

    /// Bytes have arrived. If they are part of `owner`, payloads are kept with no copy.
    fn handle_bytes(&mut self, link: LinkId, bytes: &[u8], owner: Option<&Bytes>);

    /// If the link's next bytes are many and bound for a caller's buffer, has `read` put them
    /// there, and returns how many it read.
    fn read_in_place(
        &mut self,
        _link: LinkId,
        _read: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Option<usize> {
        None
    }

    /// The peer's host has all that was written to the link, but for the last `len` bytes at most.
    /// Say so when asked, and before the link's end.
    fn handle_unacknowledged(&mut self, _link: LinkId, _len: u64) {}

    /// The link has ended: by the peer closing it, or else with `error`.
    fn handle_end(&mut self, link: LinkId, error: Option<Error>);

    /// The next thing for the driver to do.
    fn poll_action(&mut self) -> Option<Action>;

    /// A link that has gained something to write.
    fn poll_writable(&mut self) -> Option<LinkId>;

    /// Offers the link's bytes to `write`, which returns how many it took, until it takes none.
    /// In that case, call this again once the link has room.
    fn transmit(&mut self, link: LinkId, write: &mut dyn FnMut(&[IoSlice]) -> usize);
}
