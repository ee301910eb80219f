//! Asks the kernel about interfaces, routes and neighbours.

mod netlink;
mod rdma;
mod rdma_port;
mod route;
mod snapshot;
mod sys;

use nix::net::if_::{if_indextoname, if_nametoindex};

pub use self::rdma_port::nccl_rdma_port;
pub use self::route::{
    Neighbour, Route, drops_replies, neighbour, route, route_from, route_through,
};

/// The name of this host's interface with that index.
pub fn interface_name(index: u32) -> Option<String> {
    let name = if_indextoname(index).ok()?;
    Some(name.to_string_lossy().into_owned()).filter(|name| !name.is_empty())
}

/// The index of this host's interface with that name.
pub fn interface_index(name: &str) -> Option<u32> {
    if_nametoindex(name).ok()
}
