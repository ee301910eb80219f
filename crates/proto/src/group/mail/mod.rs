//! Tagged messages between two ranks.
//!
//! A small message is pushed while the sender has credit. Any other is offered, and stays with the
//! sender until a receive pulls it. Receivers therefore always read, hold a bounded amount, and an
//! unclaimed message is in nobody's way.

mod fetch;
mod mailbox;
mod receive;
mod send;

pub(super) use self::fetch::Fetches;
pub(super) use self::mailbox::Mailbox;
pub(super) use self::receive::Receive;
pub(super) use self::send::Offers;
use super::{GroupId, Node};
use crate::{Error, Result};

/// The accounts that we keep with one peer.
#[derive(Default)]
pub(super) struct Credit {
    /// What our pushed messages cost, less the credit that has come back.
    spent: usize,
    /// The same for its messages to us.
    held: usize,
    /// The part of `held` that we have consumed.
    owed: usize,
    /// Our offers that it has been told of, and has not taken.
    offered: usize,
    /// Its offers that we have not taken.
    unclaimed: usize,
}

/// Empty messages take room too.
fn cost(len: usize) -> usize {
    len + 128
}

impl Node {
    fn credit(&mut self, rank: u32) -> &mut Credit {
        &mut self.peers.entry(rank).or_default().credit
    }

    /// The world rank of a peer that the caller named.
    pub(super) fn world_rank(&self, group: GroupId, peer: u32) -> Result<u32> {
        let members = self.usable(group)?;
        if peer >= members.size() {
            return Err(Error::invalid(format!(
                "there is no rank {peer} among {}",
                members.size()
            )));
        }
        Ok(members.world_rank(peer))
    }
}
