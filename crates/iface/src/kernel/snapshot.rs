//! Reads this host's links and addresses.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::netlink::{self, Netlink, Request, attributes, text, u8_at, u16_at, u32_at};
use super::route::lookup;
use crate::{Address, Host, Interface, Kind};

/// The sizes of `ifinfomsg` and `ifaddrmsg`.
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
/// Pods come and go during a dump on a busy node. After this many tries the last one will do.
const DUMP_TRIES: usize = 3;
/// Documentation addresses, which only a default route covers. They are looked up, never sent to.
const FAR_AWAY: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(203, 0, 113, 254)),
    IpAddr::V6(Ipv6Addr::new(0x3fff, 0xfff, 0, 0, 0, 0, 0, 1)),
];

impl Host {
    /// The interfaces of the calling thread's network namespace.
    pub fn read() -> io::Result<Self> {
        let mut netlink = Netlink::open()?;
        let mut host = Self::default();
        for _ in 0..DUMP_TRIES {
            if host.read_links(&mut netlink)? & host.read_addresses(&mut netlink)? {
                break;
            }
        }
        let route = FAR_AWAY.iter().find_map(|&far| lookup(&mut netlink, far, None, None).ok());
        host.default_route = route.map(|route| route.interface);
        Ok(host)
    }

    fn read_links(&mut self, netlink: &mut Netlink) -> io::Result<bool> {
        let request = Request::dump(libc::RTM_GETLINK, &[0; LINK_HEADER])
            .with(libc::IFLA_EXT_MASK, &libc::RTEXT_FILTER_SKIP_STATS.to_ne_bytes());
        self.interfaces.clear();
        let consistent = netlink.ask(request, |body| self.interfaces.push(parse_link(body)))?;
        // Older kernels dump in the order of a hash table.
        self.interfaces.sort_unstable_by_key(|interface| interface.index);
        self.interfaces.dedup_by_key(|interface| interface.index);
        Ok(consistent)
    }

    fn read_addresses(&mut self, netlink: &mut Netlink) -> io::Result<bool> {
        netlink.ask(Request::dump(libc::RTM_GETADDR, &[0; ADDRESS_HEADER]), |body| {
            if let Some(at) = self.position(u32_at(body, 4)) {
                let interface = &mut self.interfaces[at];
                interface.addresses.extend(parse_address(body, &interface.name));
            }
        })
    }
}

fn parse_link(body: &[u8]) -> Interface {
    let flags = u32_at(body, 8) as i32;
    let mut interface = Interface {
        index: u32_at(body, 4),
        up: flags & libc::IFF_UP != 0,
        // IFF_RUNNING says the same, but lags by up to a second.
        carrier: flags & (libc::IFF_LOWER_UP | libc::IFF_DORMANT) == libc::IFF_LOWER_UP,
        ..Interface::default()
    };
    let mut driver: &[u8] = &[];
    for (kind, value) in attributes(body, LINK_HEADER) {
        match kind {
            libc::IFLA_IFNAME => interface.name = String::from_utf8_lossy(text(value)).into_owned(),
            libc::IFLA_PROP_LIST => {
                let names = attributes(value, 0).filter(|(kind, _)| *kind == libc::IFLA_ALT_IFNAME);
                let names = names.map(|(_, name)| String::from_utf8_lossy(text(name)).into_owned());
                interface.altnames = names.collect();
            }
            libc::IFLA_MTU => interface.mtu = u32_at(value, 0),
            libc::IFLA_MASTER => interface.master = Some(u32_at(value, 0)),
            libc::IFLA_LINKINFO => {
                let found = attributes(value, 0).find(|(kind, _)| *kind == libc::IFLA_INFO_KIND);
                driver = found.map_or(driver, |(_, name)| text(name));
            }
            _ => {}
        }
    }
    interface.kind = match (u16_at(body, 2), driver) {
        (libc::ARPHRD_LOOPBACK, _) => Kind::Loopback,
        (libc::ARPHRD_INFINIBAND, _) => Kind::InfiniBand,
        (_, b"veth" | b"netkit") => Kind::Veth,
        (_, b"bridge") => Kind::Bridge,
        (_, b"tun" | b"vxlan" | b"geneve" | b"dummy") => Kind::Tunnel,
        (libc::ARPHRD_ETHER, _) => Kind::Ethernet,
        _ => Kind::Tunnel,
    };
    interface
}

fn parse_address(body: &[u8], interface: &str) -> Option<Address> {
    let (mut local, mut address, mut label) = (None, None, None);
    for (kind, value) in attributes(body, ADDRESS_HEADER) {
        match kind {
            libc::IFA_LOCAL => local = netlink::ip(value),
            libc::IFA_ADDRESS => address = netlink::ip(value),
            libc::IFA_LABEL if text(value) != interface.as_bytes() => {
                label = Some(String::from_utf8_lossy(text(value)).into_owned());
            }
            _ => {}
        }
    }
    // On a point-to-point link IFA_ADDRESS is the far end.
    let ip = local.or(address)?;
    let has = |flag: u32| u32::from(u8_at(body, 2)) & flag != 0;
    Some(Address {
        ip,
        prefix_len: u8_at(body, 1),
        label,
        tentative: has(libc::IFA_F_TENTATIVE) && !has(libc::IFA_F_OPTIMISTIC),
        fleeting: has(libc::IFA_F_DEPRECATED) || (ip.is_ipv6() && has(libc::IFA_F_TEMPORARY)),
    })
}
