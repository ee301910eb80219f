//! The selector on made-up hosts.

use rankwire_iface::{Address, Family, Host, Interface, Kind, Needs, Reason, Route, Selector};

/// Each line is a name, then addresses and the words `down`, `unplugged`, `bridge`, `tunnel`,
/// `default`, `in=INDEX` and `rdma=DEVICE`.
fn host(lines: &[&str]) -> Host {
    let mut host = Host::default();
    for (line, index) in lines.iter().zip(1..) {
        let mut words = line.split(' ');
        let name = words.next().unwrap_or_default().to_owned();
        let kind = if name == "lo" { Kind::Loopback } else { Kind::Ethernet };
        let mut it = Interface { index, name, kind, up: true, carrier: true, ..Default::default() };
        for word in words {
            match word.split_once(['=', '/']).unwrap_or((word, "")) {
                ("down", _) => it.up = false,
                ("unplugged", _) => it.carrier = false,
                ("bridge", _) => it.kind = Kind::Bridge,
                ("tunnel", _) => it.kind = Kind::Tunnel,
                ("default", _) => host.default_route = Some(index),
                ("in", master) => it.master = master.parse().ok(),
                ("rdma", device) => it.rdma_devices.push(device.into()),
                (ip, bits) => it.addresses.push(Address::new(parse(ip), parse(bits))),
            }
        }
        host.interfaces.push(it);
    }
    host
}

fn parse<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().expect(text)
}

fn server() -> Host {
    host(&[
        "lo 127.0.0.1/8 ::1/128",
        "docker0 bridge 172.17.0.1/16",
        "eth10 10.0.10.2/24",
        "eth1 10.0.1.2/24 192.0.2.7/24 rdma=mlx5_1",
        "eth0 fe80::2/64 2001:db8::2/64 10.0.0.2/24 rdma=mlx5_0",
        "eno1 10.1.0.2/24",
        "ens8 10.8.0.2/24",
        "ens9 10.9.0.2/24",
        "tailscale0 tunnel 100.64.0.2/32",
        "eth2 down 10.0.2.2/24",
        "eth3 unplugged 10.0.3.2/24",
        "eth4",
    ])
}

fn names(value: &str, host: &Host, needs: Needs) -> String {
    let selection = parse::<Selector>(value).select(host, &needs);
    assert_eq!(selection.selected.len() + selection.skipped.len(), host.interfaces.len());
    selection.selected.iter().map(|c| c.name.as_str()).collect::<Vec<_>>().join(" ")
}

fn towards(peer: &str, interface: u32, source: &str) -> Needs {
    let (destination, source) = (parse(peer), Some(parse(source)));
    let route = Route { destination, interface, source, gateway: None, local: false };
    Needs { route: Some(route), family: None }
}

#[test]
fn values_as_people_type_them() {
    let automatic = "eth10 eth1 eth0 eno1 ens8 ens9 tailscale0";
    for (values, expected) in [
        (&["", " ", "\"\"", "^docker0", "^=docker0", "^docker,lo", "^lo,^docker"][..], automatic),
        (&["eth", "eth*", "=eth*"], "eth10 eth1 eth0"),
        (&["eno1,eth0", "eno1, eth0", "eno1 eth0", "eno1,absent,eth0,"], "eno1 eth0"),
        (&["eth1"], "eth1 eth10"),
        (&["=eth0,eth1", "=eth0,=eth1", "= eth0, eth1", "mlx5_0,mlx5_1"], "eth0 eth1"),
        (&["eth0,", "\"eth0\"", "“eth0”", "'eth0'", "eth0@if12", "eth0@if12:", "eth0\r"], "eth0"),
        (&["2001:db8::/32", "[2001:db8::2]", "10.0.0.2", "mlx5_0:1", "e?h0"], "eth0"),
        (&["eno1,ens,^ens9", "en*,^10.9.0.0/16"], "eno1 ens8"),
        (&["^eth,en"], "tailscale0"),
        (&["^eth,en,tail"], "docker0"),
        (&["^=eth1,^en,^tail"], "eth10 eth0"),
        (&["lo"], "lo"),
        (&["lo,docker,tailscale0"], "tailscale0 docker0 lo"),
        (&["eth2", "wlan0", "=eth"], ""),
    ] {
        for value in values {
            assert_eq!(names(value, &server(), Needs::default()), expected, "{value:?}");
        }
    }
}

#[test]
fn values_with_no_one_meaning_are_refused() {
    for value in ["^", "eth0,=", "eth,^eth1,eth2", "192.0.2.300", "192.168.", "10.0.0.0/33", "$IF"]
    {
        assert!(value.parse::<Selector>().is_err(), "{value}");
    }
}

#[test]
fn the_address_is_the_one_that_matches() {
    let best = |value: &str, needs: Needs| {
        let selection = parse::<Selector>(value).select(&server(), &needs);
        let best = &selection.selected[0];
        (best.address.to_string(), best.alternate.map(|ip| ip.to_string()))
    };
    let v6 = Needs { family: Some(Family::V6), route: None };
    assert_eq!(best("192.0.2.0/24", Needs::default()), ("192.0.2.7".into(), None));
    assert_eq!(best("eth0", Needs::default()), ("10.0.0.2".into(), Some("2001:db8::2".into())));
    assert_eq!(best("eth0", v6), ("2001:db8::2".into(), None));
    assert_eq!(best("", towards("192.0.2.1", 4, "192.0.2.7")).0, "192.0.2.7");
    assert_eq!(best("eth0", towards("2001:db9::1", 6, "2001:db9::2")).0, "2001:db8::2");
}

#[test]
fn each_interface_passed_over_has_its_reason() {
    let needs = Needs { family: Some(Family::V6), route: None };
    let selection = parse::<Selector>("eth,^eth10").select(&server(), &needs);
    let reason = |name| &selection.skipped.iter().find(|s| s.name == name).unwrap().reason;
    assert_eq!(reason("lo"), &Reason::NotNamed);
    assert_eq!(reason("eth10"), &Reason::Excluded("eth10".into()));
    assert_eq!(reason("eth1"), &Reason::NoAddressOf(Family::V6));
    assert_eq!(reason("eth2"), &Reason::Down);
    assert_eq!(reason("eth3"), &Reason::NoCarrier);
    assert_eq!(reason("eth4"), &Reason::NoAddress);
}

#[test]
fn the_automatic_order_goes_by_what_an_address_is() {
    let host = host(&[
        "lo 127.0.0.1/8",
        "idrac 169.254.0.2/24",
        "mybridge bridge 172.18.0.1/16",
        "br-0123456789ab bridge 172.19.0.1/16",
        "br0 bridge 10.2.0.2/24",
        "eth0 in=5",
        "eth1 default 10.1.0.2/24",
        "ib0 10.3.0.2/24",
    ]);
    assert_eq!(names("", &host, Needs::default()), "ib0 eth1 br0 mybridge idrac");
}

#[test]
fn the_route_decides_among_equals_only() {
    let first = |value, needs| names(value, &server(), needs).split(' ').next().map(str::to_owned);
    assert_eq!(first("", towards("172.17.0.9", 2, "172.17.0.1")).unwrap(), "docker0");
    assert_eq!(first("eth0,eno1", towards("10.1.0.9", 6, "10.1.0.2")).unwrap(), "eno1");
    assert_eq!(first("eth1", towards("10.0.10.9", 3, "10.0.10.2")).unwrap(), "eth1");
    assert_eq!(first("^eno1", towards("10.1.0.9", 6, "10.1.0.2")).unwrap(), "eth10");
}

fn shortlist(lines: &[String], value: &str, limit: usize) -> Vec<String> {
    let host = host(&lines.iter().map(String::as_str).collect::<Vec<_>>());
    let selector: Selector = parse(value);
    let addresses = selector.shortlist(&host, &selector.select(&host, &Needs::default()), limit);
    addresses.iter().map(ToString::to_string).collect()
}

#[test]
fn a_shortlist_keeps_some_of_each_kind() {
    let rails = |name, net| (0..20).map(move |n| format!("{name}{n} {net}.{n}.0.1/24"));
    let mut lines: Vec<_> = rails("ib", 10).chain(rails("ens", 11)).collect();
    let others = ["lo 127.0.0.1/8", "tun0 tunnel 100.64.0.1/32", "eth0 default 192.0.2.1/24"];
    lines.extend(others.map(String::from));
    assert_eq!(
        shortlist(&lines, "", 7),
        ["10.0.0.1", "192.0.2.1", "11.0.0.1", "10.1.0.1", "11.1.0.1", "100.64.0.1", "10.2.0.1"]
    );
    assert_eq!(shortlist(&lines, "ib,eth", 4), ["10.0.0.1", "10.1.0.1", "10.2.0.1", "192.0.2.1"]);
    assert_eq!(shortlist(&lines, "tun,eth", 1), ["100.64.0.1"]);
}
