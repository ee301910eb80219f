//! What this host's tables say about an address or a port. Whatever cannot be read is left out.

use std::fs;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use rankwire_iface::{self as iface, Host};
use rankwire_proto::judge::Neighbour;

use crate::sparing_stdio;

/// How packets to an address leave this host.
#[derive(Debug, Default)]
pub(crate) struct Route {
    pub(crate) interface: Option<String>,
    pub(crate) source: Option<IpAddr>,
    pub(crate) gateway: Option<IpAddr>,
    pub(crate) is_local: bool,
    index: Option<u32>,
}

impl Route {
    /// The state of the next hop towards `destination`.
    pub(crate) fn neighbour(&self, destination: IpAddr) -> Option<Neighbour> {
        Some(match iface::neighbour(self.gateway.unwrap_or(destination), self.index?).ok()?? {
            iface::Neighbour::Incomplete => Neighbour::Incomplete,
            iface::Neighbour::Failed => Neighbour::Failed,
            _ => Neighbour::Known,
        })
    }
}

/// The route that a socket takes if it is bound to `source` and `device`.
pub(crate) fn route(to: SocketAddr, source: Option<IpAddr>, device: Option<&str>) -> Route {
    let zone = match to {
        SocketAddr::V6(to) => Some(to.scope_id()).filter(|zone| *zone != 0),
        SocketAddr::V4(_) => None,
    };
    let link = device.and_then(iface::interface_index).or(zone);
    let source = source.filter(|source| source.is_ipv6() == to.is_ipv6());
    let found = match (link, source) {
        (Some(link), _) => iface::route_through(to.ip(), link),
        (None, Some(source)) => iface::route_from(to.ip(), source),
        (None, None) => iface::route(to.ip()),
    };
    let found = found.ok();
    let index = link.or(found.map(|route| route.interface));
    Route {
        interface: index.and_then(iface::interface_name),
        source: found.and_then(|route| source.or(route.source)),
        gateway: found.and_then(|route| route.gateway),
        is_local: found.is_some_and(|route| route.local),
        index,
    }
}

/// The links on which a link-local peer could be, likeliest first.
pub(crate) fn ipv6_links() -> Vec<u32> {
    let links = |host: Host| host.link_local_links().iter().map(|link| link.index).collect();
    Host::read().map(links).unwrap_or_default()
}

/// The link that has this address of ours.
pub(crate) fn link_of(ip: Ipv6Addr) -> Option<u32> {
    Some(Host::read().ok()?.interface_of(ip.into())?.index)
}

/// An address of this host that can be bound or dialled: a link-local one gets its zone.
pub(crate) fn own_address(ip: IpAddr, port: u16) -> SocketAddr {
    match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            std::net::SocketAddrV6::new(ip, port, 0, link_of(ip).unwrap_or(0)).into()
        }
        ip => (ip, port).into(),
    }
}

/// The ports that the kernel chooses from, such as `32768-60999`.
pub(crate) fn ephemeral_ports() -> String {
    match sparing_stdio(|| fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")) {
        Ok(range) => range.split_whitespace().collect::<Vec<_>>().join("-"),
        Err(_) => "net.ipv4.ip_local_port_range".into(),
    }
}

/// A socket that has a local TCP port.
pub(crate) struct PortHolder {
    pub(crate) listens: bool,
    uid: String,
    inode: String,
}

impl PortHolder {
    /// The holder of `port`: its listener, if it has one.
    pub(crate) fn find(port: u16) -> Option<Self> {
        const LISTEN: &str = "0A";
        let read = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}"));
        let tables = ["tcp", "tcp6"].map(|name| read(name).unwrap_or_default());
        let suffix = format!(":{port:04X}");
        let holders = tables.iter().flat_map(|table| table.lines()).filter_map(|line| {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [_, local, _, state, _, _, _, uid, _, inode, ..] if local.ends_with(&suffix) => {
                    Some(Self { listens: state == LISTEN, uid: uid.into(), inode: inode.into() })
                }
                _ => None,
            }
        });
        holders.min_by_key(|holder| !holder.listens)
    }

    /// Names the process, if we may look at its descriptors, and otherwise the user.
    pub(crate) fn owner(&self) -> String {
        let wanted = format!("socket:[{}]", self.inode);
        let holds = |process: &fs::DirEntry| {
            let mut fds = fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten();
            fds.any(|fd| fs::read_link(fd.path()).is_ok_and(|to| to.as_os_str() == wanted.as_str()))
        };
        let is_process = |entry: &fs::DirEntry| {
            entry.file_name().to_str().is_some_and(|name| name.parse::<u32>().is_ok())
        };
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        match processes.filter(is_process).find(holds) {
            Some(process) => {
                let name = fs::read_to_string(process.path().join("comm")).unwrap_or_default();
                format!("{} (pid {})", name.trim_end(), process.file_name().display())
            }
            None => format!("a process of uid {} that is not visible from here", self.uid),
        }
    }
}
