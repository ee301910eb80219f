//! What a dial may try.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use rankwire_iface::Family;

use crate::failure::unix_label;

/// One way to reach a listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub(super) address: Address,
    pub(super) device: Option<String>,
    pub(super) source: Option<IpAddr>,
    pub(super) segments: Option<u16>,
    /// Of a name's addresses, only those of IPv6 (true) or of IPv4 (false).
    only_ipv6: Option<bool>,
    /// It starts together with the target before it.
    pub(super) starts_with_previous: bool,
    pub(super) is_known_to_answer: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Address {
    Tcp(SocketAddr),
    Name(String, u16),
    Unix(Vec<u8>),
}

impl Target {
    /// A TCP address. A link-local one is tried on every link of this host, its zone's first, and
    /// the unspecified one means this host.
    pub fn tcp(mut address: SocketAddr) -> Self {
        address.set_ip(match address.ip().to_canonical() {
            IpAddr::V4(ip) if ip.is_unspecified() => std::net::Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(ip) if ip.is_unspecified() => std::net::Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        });
        Self::new(Address::Tcp(address))
    }

    /// A host name. A short-lived thread resolves it, and does so again while the dial fails.
    pub fn name(host: &str, port: u16) -> Self {
        Self::new(Address::Name(host.into(), port))
    }

    /// An abstract Unix name, given without its leading NUL.
    pub fn unix(name: &[u8]) -> Self {
        Self::new(Address::Unix(name.into()))
    }

    /// Sends through this interface, whatever the routing table prefers. That does not always
    /// work, so list a plain target after it: if that wins, there is a `route-mismatch` finding.
    #[must_use]
    pub fn via(self, device: &str) -> Self {
        Self { device: Some(device.into()), ..self }
    }

    /// Says that `rankwire_iface::drops_replies` has just cleared this target's interface, which
    /// saves each attempt the same look at the routes.
    #[must_use]
    #[doc(hidden)]
    pub fn known_to_answer(self) -> Self {
        Self { is_known_to_answer: true, ..self }
    }

    /// Sends from this address, to addresses of the same family.
    #[must_use]
    pub fn with_source(self, source: IpAddr) -> Self {
        Self { source: Some(source), ..self }
    }

    /// Of a name's addresses, takes only those of IPv6 if `ipv6`, and else only those of IPv4.
    #[must_use]
    pub fn with_family(self, ipv6: bool) -> Self {
        Self { only_ipv6: Some(ipv6), ..self }
    }

    /// Keeps TCP segments to `bytes` in both directions, for a path that drops large packets.
    #[must_use]
    pub fn with_segments(self, bytes: Option<u16>) -> Self {
        Self { segments: bytes, ..self }
    }

    /// Starts together with the target before it, instead of giving that one a head start.
    #[must_use]
    pub fn abreast(self) -> Self {
        Self { starts_with_previous: true, ..self }
    }

    fn new(address: Address) -> Self {
        Self {
            address,
            device: None,
            source: None,
            segments: None,
            only_ipv6: None,
            starts_with_previous: false,
            is_known_to_answer: false,
        }
    }

    /// Takes the family that the user has set, unless this target has its own.
    pub(super) fn or_family(self, family: Option<Family>) -> Self {
        Self { only_ipv6: self.only_ipv6.or(family.map(|family| family == Family::V6)), ..self }
    }

    pub(super) fn address(&self) -> Option<SocketAddr> {
        match self.address {
            Address::Tcp(address) => Some(address),
            _ => None,
        }
    }

    pub(super) fn host(&self) -> Option<&str> {
        match &self.address {
            Address::Name(host, _) => Some(host),
            _ => None,
        }
    }

    /// This target at each of its name's `addresses` that it may use.
    pub(super) fn resolved(&self, addresses: &[SocketAddr]) -> Vec<Self> {
        let Address::Name(_, port) = self.address else { return Vec::new() };
        let usable =
            addresses.iter().filter(|a| self.only_ipv6.is_none_or(|ipv6| ipv6 == a.is_ipv6()));
        let at = |mut address: SocketAddr| {
            address.set_port(port);
            Self {
                address: Self::tcp(address).address,
                starts_with_previous: false,
                ..self.clone()
            }
        };
        usable.copied().map(at).collect()
    }

    /// This target, with a link-local address on each link that it may be on.
    pub(super) fn on_each_link(self) -> Vec<Self> {
        let address = match self.address {
            Address::Tcp(SocketAddr::V6(address)) if address.ip().is_unicast_link_local() => {
                address
            }
            _ => return vec![self],
        };
        let on = |link| {
            let address = std::net::SocketAddrV6::new(*address.ip(), address.port(), 0, link);
            Self { address: Address::Tcp(address.into()), ..self.clone() }
        };
        let mut links = if self.device.is_some() { Vec::new() } else { crate::host::ipv6_links() };
        links.sort_by_key(|link| *link != address.scope_id());
        let Some((&first, rest)) = links.split_first() else { return vec![on(0)] };
        // A zone that exists here gets a head start, in case one address is on two links.
        let hinted = first == address.scope_id();
        let rest = rest.iter().enumerate();
        let rest =
            rest.map(|(i, &link)| Self { starts_with_previous: i > 0 || !hinted, ..on(link) });
        [on(first)].into_iter().chain(rest).collect()
    }
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self::tcp(address)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.address {
            // A zone's number means nothing to a reader, and the evidence names the interface.
            Address::Tcp(address) => SocketAddr::new(address.ip(), address.port()).fmt(f),
            Address::Name(host, port) => write!(f, "{host}:{port}"),
            Address::Unix(name) => f.write_str(&unix_label(name)),
        }
    }
}
