//! Picks the network interface and address for a job, and says why.
//!
//! [`Host::read`] takes a snapshot of this host's interfaces. A [`Selector`], parsed from a value
//! such as `NCCL_SOCKET_IFNAME`'s, is then a pure function of that snapshot. [`Target`] parses the
//! address of a peer, and [`route`] and [`neighbour`] ask the kernel how it would be reached.
//! Nothing here runs a program, sends a packet or looks up the local host's name.
//!
//! ```
//! use rankwire_iface::{Needs, Selector};
//!
//! let selector: Selector = "^docker,virbr".parse()?;
//! let selection = selector.select(&selector.read_host()?, &Needs::default());
//! for candidate in &selection.selected {
//!     println!("{} {}", candidate.name, candidate.address);
//! }
//! for skipped in &selection.skipped {
//!     println!("not {}: {}", skipped.name, skipped.reason);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod host;
mod kernel;
mod select;
mod target;
mod typed;

pub use host::{Address, Family, Host, Interface, Kind, is_link_local};
pub use kernel::{
    Neighbour, Route, interface_index, interface_name, nccl_rdma_port, neighbour, route,
    route_from, route_through,
};
pub use select::{Candidate, Needs, Reason, Selection, Selector, Skipped};
pub use target::{Node, Target};
pub use typed::ParseError;

// Shared with rankwire's other crates, and no part of the API.
#[doc(hidden)]
pub use self::{kernel::drops_replies, typed::unquote};
