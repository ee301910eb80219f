//! A snapshot of a host's interfaces, as plain data.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

/// A host's interfaces at one moment. [`Host::read`] gives this host's; tests can make their own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    /// In the order of their indexes.
    pub interfaces: Vec<Interface>,
    /// The index of the interface that the default route uses.
    pub default_route: Option<u32>,
}

/// One network interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    /// The kernel's index, which is also the zone of its link-local addresses.
    pub index: u32,
    /// Its name.
    pub name: String,
    /// Its other names, which `ip link` lists as `altname`.
    pub altnames: Vec<String>,
    /// What the kernel says that it is.
    pub kind: Kind,
    /// Whether it is administratively up.
    pub up: bool,
    /// Whether its link is up.
    pub carrier: bool,
    /// Its MTU in bytes.
    pub mtu: u32,
    /// The index of the bond or bridge that it is a port of.
    pub master: Option<u32>,
    /// Its addresses, primary first.
    pub addresses: Vec<Address>,
    /// The RDMA devices that it is behind. Empty until [`Host::read_rdma_devices`].
    pub rdma_devices: Vec<String>,
}

/// The sorts of interface that rank differently.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A NIC, or a bond or VLAN on top of NICs.
    #[default]
    Ethernet,
    /// IP over InfiniBand.
    InfiniBand,
    /// One end of a virtual cable: a container's NIC, or the host's end of it.
    Veth,
    /// A software bridge.
    Bridge,
    /// A VPN, an overlay or a dummy device.
    Tunnel,
    /// The loopback device.
    Loopback,
}

/// One address of an interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// The address.
    pub ip: IpAddr,
    /// The length of its subnet's prefix.
    pub prefix_len: u8,
    /// An IPv4 alias such as `eth0:1`.
    pub label: Option<String>,
    /// It cannot be bound, because duplicate address detection is under way or has failed.
    pub tentative: bool,
    /// It is deprecated or temporary, so it may not last as long as a job.
    pub fleeting: bool,
}

/// An address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

/// Whether `ip` is in fe80::/10 or 169.254.0.0/16, and so means something on one link only.
pub fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

impl Host {
    /// The interface with this index.
    pub fn interface(&self, index: u32) -> Option<&Interface> {
        self.position(index).map(|at| &self.interfaces[at])
    }

    /// The interface that holds `ip`.
    pub fn interface_of(&self, ip: IpAddr) -> Option<&Interface> {
        let ip = ip.to_canonical();
        self.interfaces.iter().find(|interface| interface.addresses.iter().any(|a| a.ip == ip))
    }

    /// The links on which an fe80:: peer could be: those with a carrier and an fe80:: address of
    /// their own. Real NICs come before the plumbing of containers.
    pub fn link_local_links(&self) -> Vec<&Interface> {
        let usable = |a: &Address| a.ip.is_ipv6() && is_link_local(a.ip) && !a.tentative;
        let mut links: Vec<_> = self
            .interfaces
            .iter()
            .filter(|i| i.carrier && i.addresses.iter().any(usable))
            .collect();
        let roles = crate::select::Roles::of(self);
        links.sort_by_cached_key(|interface| roles.role(interface));
        links
    }

    pub(crate) fn position(&self, index: u32) -> Option<usize> {
        self.interfaces.binary_search_by_key(&index, |interface| interface.index).ok()
    }
}

impl fmt::Display for Interface {
    /// Reads like `eth0 (192.0.2.7/24)` or `eth1 (down)`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let best = self.addresses.iter().min_by_key(|address| is_link_local(address.ip));
        match best {
            _ if !self.up => write!(f, "{} (down)", self.name),
            _ if !self.carrier => write!(f, "{} (no carrier)", self.name),
            Some(address) => write!(f, "{} ({}/{})", self.name, address.ip, address.prefix_len),
            None => write!(f, "{} (no address)", self.name),
        }
    }
}

impl Address {
    /// A lasting, usable address.
    pub fn new(ip: IpAddr, prefix_len: u8) -> Self {
        Self { ip, prefix_len, label: None, tentative: false, fleeting: false }
    }

    /// Whether `peer` is on this address's subnet.
    pub fn shares_subnet(&self, peer: IpAddr) -> bool {
        IpNet::new(self.ip, self.prefix_len).is_ok_and(|subnet| subnet.contains(&peer))
    }
}

impl Family {
    /// The family of `ip`.
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}
