//! The state machines of a group: a rank's [`Node`], and the [`Root`]. Each is driven as a [`Machine`].
//!
//! The modules are listed from the bottom up, and each uses only those before it.
//! docs/architecture.md says what each is for.

// Plain data.
mod ids;
pub mod limits;

mod buffer;
mod timer;
mod wire;

mod directory;
mod machine;

mod fault;

// The records, and the context through which components reach them.
mod membership;
mod net;
mod request;

mod context;

// The components.
mod collective;
mod election;
mod mail;

mod delivery;
mod join;
mod subgroup;

mod shrink;

// What acts on all of those.
mod calls;

mod failure;
mod leave;

mod stall;

// The machines.
mod rank;
mod root;

#[cfg(test)]
mod tests;

pub use self::buffer::{Buffer, Lent};
pub use self::collective::Collective;
pub use self::directory::{Hosts, Members, Table};
pub use self::ids::{GroupId, LinkId, PeerId, RequestId};
pub use self::machine::{Action, Claim, DialState, Machine, Report, RootFacts, Segments, Target};
pub use self::rank::{Node, Setup};
pub use self::request::{Outcome, Wait};
pub use self::root::{Root, RootSetup};
pub use self::wire::Contact;
