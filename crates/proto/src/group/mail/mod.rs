//! Tagged messages between two ranks.
//!
//! A small message is pushed while the sender has credit. Any other is offered, and stays with the
//! sender until a receive pulls it. Receivers therefore always read, hold a bounded amount, and an
//! unclaimed message is in nobody's way.

mod accounts;
mod fetches;
mod incoming;
mod mailbox;
mod outgoing;

pub(super) use self::incoming::Incoming;
pub(super) use self::outgoing::Outgoing;
