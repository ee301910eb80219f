//! The stated limits of a group. docs/limits.md says what happens past each.

use crate::{Cause, Error};

/// The most ranks in a job.
pub const MAX_RANKS: u32 = 1 << 22;
/// The longest message, and the largest buffer of a collective.
pub const MAX_MESSAGE: u64 = 1 << 36;
/// The most requests that one rank has in flight.
pub const MAX_REQUESTS: usize = 1 << 16;
/// The most groups that one rank holds open from one join.
pub const MAX_GROUPS: usize = 1 << 16;
/// The most messages that wait at the sender for one peer to claim them.
pub const MAX_UNCLAIMED: usize = 1 << 16;
/// The most bytes of unclaimed messages that a sender keeps. Past it, `send` waits.
pub const MAX_BUFFERED: usize = 1 << 30;
/// The most bytes that one peer may push at us before we claim any.
pub const CREDIT_WINDOW: usize = 1 << 20;
/// The most bytes of names and values in the settings that must agree.
pub const MAX_SETTINGS: usize = 32 << 10;
/// The most addresses that a host advertises.
pub const MAX_ADDRESSES: usize = 16;
/// The most bytes in flight between two ranks by way of relays, in each direction. That is all that
/// a relay holds for the pair, however slow the receiver. A relayed connection has as much again.
pub const RELAY_WINDOW: usize = 256 << 10;

/// Messages up to this size are pushed while there is credit. Larger ones wait to be claimed.
pub(super) const EAGER: usize = 128 << 10;
/// Collectives up to this size ride the tree. Above it, copying the whole result to every child
/// costs a NIC more than the extra steps of a schedule do.
pub(super) const SMALL_COLLECTIVE: usize = 64 << 10;
/// Large payloads are cut this small, so that control frames can pass them.
pub(super) const CHUNK: usize = 1 << 20;
/// How many broadcasts a root may run ahead of its slowest receiver.
pub(super) const RUN_AHEAD_CALLS: usize = 256;
/// How many bytes of broadcasts a root may run ahead of its slowest receiver.
pub(super) const RUN_AHEAD_BYTES: usize = 1 << 20;
/// The most bytes held for calls that this rank has not made yet, over all groups.
pub(super) const MAX_EARLY: usize = 1 << 30;

/// How many hosts hang under one host. With a hop costing about 20 times what a message costs
/// its sender, a wider or a narrower tree is slower.
pub(super) const FAN_OUT: usize = 32;
/// How many may hang there when others cannot be reached. With the parent, that is 64 links.
pub(super) const MAX_FAN_OUT: usize = 63;

/// A limit that a caller has reached.
pub(super) enum Limit {
    Ranks(u32),
    Settings,
    Requests,
    Groups,
    Message(usize),
    Collective(usize),
    Copy(usize),
    UnclaimedBy(u32),
    UnclaimedBySelf,
}

impl From<Limit> for Error {
    fn from(limit: Limit) -> Error {
        let summary = match limit {
            Limit::Ranks(nranks) => {
                format!("{nranks} ranks are more than the limit of {MAX_RANKS}")
            }
            Limit::Settings => format!("the settings that must agree exceed {MAX_SETTINGS} bytes"),
            Limit::Requests => format!("{MAX_REQUESTS} requests are in flight, which is the limit"),
            Limit::Groups => format!("{MAX_GROUPS} groups are open, which is the limit"),
            Limit::Message(len) => {
                format!("a message of {len} bytes is over the limit of {MAX_MESSAGE}")
            }
            Limit::Collective(len) => {
                format!("a buffer of {len} bytes is over the limit of {MAX_MESSAGE}")
            }
            Limit::Copy(len) => {
                format!("{len} bytes are over the limit of {MAX_BUFFERED} for a copy")
            }
            Limit::UnclaimedBy(rank) => {
                format!("rank {rank} has {MAX_UNCLAIMED} messages unclaimed")
            }
            Limit::UnclaimedBySelf => {
                format!("over {MAX_BUFFERED} bytes sent to this same rank are unclaimed")
            }
        };
        Error::new(Cause::LimitExceeded, summary)
    }
}
