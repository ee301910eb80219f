//! Routes and neighbours: how the kernel would reach an address. No packet is sent.

use std::fmt;
use std::io;
use std::net::IpAddr;

use super::netlink::{self, Netlink, Request, attributes, family_of, u8_at, u16_at, u32_at};

/// The size of both `rtmsg` and `ndmsg`.
const FIXED_HEADER: usize = 12;
const RTM_F_FIB_MATCH: u32 = 0x2000;

/// The kernel's answer to "how do I reach this address?".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The address asked about.
    pub destination: IpAddr,
    /// The index of the interface that packets leave by.
    pub interface: u32,
    /// The source address that a socket would get.
    pub source: Option<IpAddr>,
    /// The next hop, unless the destination is on the link.
    pub gateway: Option<IpAddr>,
    /// Whether the destination is this host itself.
    pub local: bool,
}

/// What ARP or NDP knows of an address on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Neighbour {
    /// It has been asked for, with no answer yet.
    Incomplete,
    /// It was asked for and never answered.
    Failed,
    /// It answered once, but not lately.
    Stale,
    /// It answered lately, or needs no resolving.
    Reachable,
}

/// The route that a plain connect to `destination` takes. Where there is none, the error is the one
/// that `connect` gives.
pub fn route(destination: IpAddr) -> io::Result<Route> {
    lookup(&mut Netlink::open()?, destination, None, None)
}

/// The route that a socket bound to the address `source` takes, which policy rules can change.
pub fn route_from(destination: IpAddr, source: IpAddr) -> io::Result<Route> {
    lookup(&mut Netlink::open()?, destination, Some(source.to_canonical()), None)
}

/// The route that a socket bound to the device `interface` takes. It fails unless the routing
/// table really has one, whereas such a socket would assume that the destination is on the link.
pub fn route_through(destination: IpAddr, interface: u32) -> io::Result<Route> {
    let route = lookup(&mut Netlink::open()?, destination, None, Some(interface))?;
    // A multipath entry names no single interface.
    if route.interface != interface && route.interface != 0 && !route.local {
        return Err(io::Error::from_raw_os_error(libc::ENETUNREACH));
    }
    Ok(Route { interface, ..route })
}

/// Whether strict reverse-path filtering drops what `peer` sends to `source` through `interface`,
/// because the route back uses another one. Only IPv4 has that filter.
pub fn drops_replies(peer: IpAddr, source: Option<IpAddr>, interface: &str) -> bool {
    let mode = |scope: &str| {
        let text = std::fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/rp_filter"));
        text.ok()?.trim().parse::<u8>().ok()
    };
    let is_routed_elsewhere = || {
        let route =
            lookup(&mut Netlink::open().ok()?, peer, source.filter(IpAddr::is_ipv4), None).ok()?;
        Some(!route.local && Some(route.interface) != super::interface_index(interface))
    };
    peer.is_ipv4()
        && is_routed_elsewhere() == Some(true)
        && mode("all").max(mode(interface)) == Some(1)
}

/// The state of `ip` on the link with index `interface`, if the kernel has an entry for it.
pub fn neighbour(ip: IpAddr, interface: u32) -> io::Result<Option<Neighbour>> {
    let ip = ip.to_canonical();
    let mut fixed = [0; FIXED_HEADER];
    fixed[0] = family_of(ip);
    let request =
        Request::dump(libc::RTM_GETNEIGH, &fixed).with(libc::NDA_IFINDEX, &interface.to_ne_bytes());
    let mut state = None;
    Netlink::open()?.ask(request, |body| {
        let is_ip = |(kind, value)| kind == libc::NDA_DST && netlink::ip(value) == Some(ip);
        if u32_at(body, 4) == interface && attributes(body, FIXED_HEADER).any(is_ip) {
            state = match u16_at(body, 8) {
                libc::NUD_NONE => None,
                libc::NUD_INCOMPLETE => Some(Neighbour::Incomplete),
                libc::NUD_FAILED => Some(Neighbour::Failed),
                libc::NUD_STALE | libc::NUD_DELAY | libc::NUD_PROBE => Some(Neighbour::Stale),
                _ => Some(Neighbour::Reachable),
            };
        }
    })?;
    Ok(state)
}

pub(super) fn lookup(
    netlink: &mut Netlink,
    destination: IpAddr,
    source: Option<IpAddr>,
    through: Option<u32>,
) -> io::Result<Route> {
    let destination = destination.to_canonical();
    let bits = if destination.is_ipv4() { 32 } else { 128 };
    let mut fixed = [0; FIXED_HEADER];
    fixed[..3].copy_from_slice(&[family_of(destination), bits, source.map_or(0, |_| bits)]);
    fixed[8..].copy_from_slice(&through.map_or(0, |_| RTM_F_FIB_MATCH).to_ne_bytes());
    let mut request = Request::get(libc::RTM_GETROUTE, &fixed).with_ip(libc::RTA_DST, destination);
    if let Some(source) = source {
        request = request.with_ip(libc::RTA_SRC, source);
    }
    if let Some(interface) = through {
        request = request.with(libc::RTA_OIF, &interface.to_ne_bytes());
    }

    let mut route = Route { destination, interface: 0, source, gateway: None, local: false };
    netlink.ask(request, |body| {
        route.local = u8_at(body, 7) == libc::RTN_LOCAL;
        for (kind, value) in attributes(body, FIXED_HEADER) {
            match kind {
                libc::RTA_OIF => route.interface = u32_at(value, 0),
                libc::RTA_PREFSRC => route.source = source.or(netlink::ip(value)),
                libc::RTA_GATEWAY => route.gateway = netlink::ip(value),
                _ => {}
            }
        }
    })?;
    Ok(route)
}

impl fmt::Display for Route {
    /// Reads like `ip route get`: `192.0.2.7 via 10.0.0.1 dev eth0 src 10.0.0.2`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.local { "local " } else { "" }, self.destination)?;
        if let Some(gateway) = self.gateway {
            write!(f, " via {gateway}")?;
        }
        if let Some(name) = super::interface_name(self.interface) {
            write!(f, " dev {name}")?;
        }
        if let Some(source) = self.source {
            write!(f, " src {source}")?;
        }
        Ok(())
    }
}
