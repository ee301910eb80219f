//! This host's interfaces as NCCL and Gloo see them: a name, and the first address under that name.

use std::net::{IpAddr, Ipv4Addr};

use rankwire_iface::{Address, Family, Host, Interface, Kind, Needs, Selector, is_link_local};
use rankwire_proto::survey::{Listener, Purpose};

use super::Library;

/// An interface, or an alias such as `eth0:1`, with one address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Nic {
    pub(super) name: String,
    pub(super) index: u32,
    pub(super) kind: Kind,
    pub(super) ip: IpAddr,
    pub(super) prefix_len: u8,
}

pub(super) struct Nics {
    host: Host,
    /// `NCCL_SOCKET_FAMILY`, which binds NCCL alone.
    nccl_family: Option<Family>,
    /// The indexes of the interfaces that are worth trying unasked, best first.
    automatic: Vec<u32>,
}

impl Nic {
    /// Stands for an address that we cannot know, and so never try.
    pub(super) fn unknown() -> Self {
        let ip = Ipv4Addr::UNSPECIFIED.into();
        Self { name: String::new(), index: 0, kind: Kind::default(), ip, prefix_len: 0 }
    }

    fn new(interface: &Interface, address: &Address) -> Self {
        Self {
            name: address.label.clone().unwrap_or_else(|| interface.name.clone()),
            index: interface.index,
            kind: interface.kind,
            ip: address.ip,
            prefix_len: address.prefix_len,
        }
    }

    /// A listener on this address, which has no port yet.
    pub(super) fn listener(&self, named: bool) -> Listener {
        let Self { ip, prefix_len, .. } = *self;
        let zone = if self.needs_zone() { self.index } else { 0 };
        let purpose = if named { Purpose::Named } else { Purpose::Spare };
        Listener {
            interface: self.name.clone(),
            ip,
            prefix_len,
            zone,
            port: 0,
            padding: 0,
            purpose,
        }
    }

    pub(super) fn needs_zone(&self) -> bool {
        self.ip.is_ipv6() && is_link_local(self.ip)
    }

    /// Whether NCCL may spread its traffic over both: it never mixes InfiniBand with Ethernet, and
    /// a tunnel beside a NIC would only slow it down.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let class = |nic: &Self| {
            (nic.name.starts_with("ib"), nic.kind == Kind::Tunnel, is_link_local(nic.ip))
        };
        class(self) == class(other)
    }
}

impl Nics {
    /// `own` is the address that the job knows this host by. Whatever holds it is worth trying.
    pub(super) fn new(host: Host, nccl_family: Option<Family>, own: Option<IpAddr>) -> Self {
        let mut ranked = Selector::default().select(&host, &Needs::default()).selected;
        // Most NICs that are not in use have a link-local address, and each would cost a wait.
        if !own.is_some_and(is_link_local) && ranked.iter().any(|c| !is_link_local(c.address)) {
            ranked.retain(|candidate| !is_link_local(candidate.address));
        }
        let mut automatic: Vec<_> = ranked.iter().map(|candidate| candidate.index).collect();
        let holder = own.filter(|ip| !ip.is_loopback()).and_then(|ip| host.interface_of(ip));
        automatic.extend(holder.map(|i| i.index).filter(|index| !automatic.contains(index)));
        Self { host, nccl_family, automatic }
    }

    pub(super) fn host(&self) -> &Host {
        &self.host
    }

    /// All that `library` could be given, best first.
    pub(super) fn for_library(&self, library: Library) -> Vec<Nic> {
        let family = self.nccl_family.filter(|_| library == Library::Nccl);
        let mut nics: Vec<Nic> = Vec::new();
        for interface in self.host.interfaces.iter().filter(|i| i.up && i.carrier) {
            // The order of getifaddrs, in which both libraries take the first match.
            let mut addresses: Vec<_> = interface.addresses.iter().collect();
            addresses.retain(|address| family.is_none_or(|f| f == Family::of(address.ip)));
            addresses.sort_by_key(|address| address.ip.is_ipv6());
            let first = nics.len();
            for nic in addresses.into_iter().map(|address| Nic::new(interface, address)) {
                if nics[first..].iter().all(|earlier| earlier.name != nic.name) {
                    nics.push(nic);
                }
            }
        }
        nics.sort_by_key(|nic| self.place(nic).unwrap_or(usize::MAX));
        nics
    }

    /// Those that `library` could be given when the user has said nothing.
    pub(super) fn automatic(&self, library: Library) -> Vec<Nic> {
        let mut nics = self.for_library(library);
        nics.retain(|nic| self.place(nic).is_some());
        nics
    }

    /// Where `nic` stands in the automatic choice.
    pub(super) fn place(&self, nic: &Nic) -> Option<usize> {
        self.automatic.iter().position(|&index| index == nic.index)
    }

    pub(super) fn holding(&self, ip: IpAddr) -> Option<Nic> {
        let holds = |a: &&Address| a.ip == ip || (a.ip.is_loopback() && a.shares_subnet(ip));
        self.host.interfaces.iter().find_map(|interface| {
            Some(Nic { ip, ..Nic::new(interface, interface.addresses.iter().find(holds)?) })
        })
    }

    /// Whether `selector` would take this address of this interface, if there were no other.
    pub(super) fn allows(&self, selector: &Selector, nic: &Nic) -> bool {
        let Some(mut interface) = self.host.interface(nic.index).cloned() else { return false };
        interface.addresses.retain(|address| address.ip == nic.ip);
        let alone = Host { interfaces: vec![interface], default_route: None };
        !selector.select(&alone, &Needs::default()).selected.is_empty()
    }

    pub(super) fn has_longer_name(&self, name: &str) -> bool {
        let names = self.host.interfaces.iter().flat_map(|interface| {
            interface.addresses.iter().filter_map(|a| a.label.as_ref()).chain([&interface.name])
        });
        names.into_iter().any(|other| other != name && other.starts_with(name))
    }
}
