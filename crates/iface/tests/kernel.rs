//! What every Linux host has. The network lab covers the rest.

use std::net::{IpAddr, Ipv4Addr};

use rankwire_iface::{Host, Kind, interface_index, interface_name, neighbour, route};

const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

#[test]
fn the_snapshot_has_loopback() {
    let host = Host::read().unwrap();
    let lo = host.interface_of(LOCALHOST).unwrap();
    assert_eq!((lo.kind, lo.up, lo.carrier), (Kind::Loopback, true, true));
    assert_eq!(interface_name(lo.index).as_ref(), Some(&lo.name));
    assert_eq!(interface_index(&lo.name), Some(lo.index));
    assert_eq!(neighbour([127, 9, 9, 9].into(), lo.index).unwrap(), None);
}

#[test]
fn the_route_to_loopback_is_local() {
    assert_eq!(route(LOCALHOST).unwrap().to_string(), "local 127.0.0.1 dev lo src 127.0.0.1");
}
