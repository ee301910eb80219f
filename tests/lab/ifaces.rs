//! `rankwire ifaces`, and the kernel's tables under it.

use std::net::TcpStream;
use std::time::Duration;

use rankwire::iface::{self, Neighbour};
use rankwire_tests::{Host, Lab, Outcome, Program, built, rankwire};

fn selected(outcome: &Outcome) -> Vec<String> {
    let json = outcome.assert_ok().json();
    let show = |c: &serde_json::Value| format!("{} {}", c["name"], c["address"]).replace('"', "");
    json["selected"].as_array().unwrap().iter().map(show).collect()
}

fn ifaces(host: &Host, value: &str) -> Outcome {
    host.rankwire("ifaces").env("NCCL_SOCKET_IFNAME", value).run()
}

fn server() -> Host {
    let lab = Lab::new();
    let (host, switch) = (lab.host("gpu-1"), lab.switch());
    host.add_bridge("docker0", &["172.17.0.1/16"]);
    host.add_nic("eno1", &switch, &["10.1.0.1/24"]).unplug();
    host.add_nic("eno2", &switch, &[]);
    host.add_nic("eno3", &switch, &["10.3.0.1/24"]);
    host.add_nic("eth1", &switch, &["10.5.0.1/24"]);
    host.add_nic("eth0", &switch, &["10.0.0.1/24", "fe80::1/64"]);
    host.ip("link set eno3 down\naddress add 10.7.0.1/24 dev eth1 label eth1:7");
    host.route("default via 10.0.0.254");
    host
}

#[test]
#[ignore = "needs root"]
fn it_picks_real_nics_and_says_why_not_the_rest() {
    let host = server();
    for value in ["", "^docker0"] {
        assert_eq!(selected(&ifaces(&host, value)), ["eth0 10.0.0.1", "eth1 10.5.0.1"]);
    }
    assert_eq!(selected(&ifaces(&host, "eth1:7")), ["eth1 10.7.0.1"]);
    assert_eq!(selected(&host.rankwire("ifaces --peer 10.7.0.9:1").run())[0], "eth1 10.7.0.1");

    let table = host.program(built::command()).arg("ifaces").run();
    let rows = [
        ("docker0", "container"),
        ("eno1", "no carrier"),
        ("eno2", "no address"),
        ("eno3", "down"),
    ];
    for (name, reason) in rows {
        let has_row = table.stdout.lines().any(|row| row.contains(name) && row.contains(reason));
        assert!(has_row && table.stdout.is_ascii() && !table.stdout.contains('\x1b'), "{table:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_value_that_selects_nothing_fails_at_once_and_says_which_way() {
    let host = server();
    for (value, why) in [
        ("ib0", "absent"),
        ("eno1", "eno1 has no carrier"),
        ("eno2", "eno2 has no address"),
        ("eno3", "eno3 is down"),
    ] {
        let outcome = ifaces(&host, value);
        outcome
            .assert_cause("no-interface")
            .assert_mentions(why)
            .assert_mentions("eth0 (10.0.0.1/24)");
        outcome.assert_mentions(&format!("NCCL_SOCKET_IFNAME=\"{value}\" (from the environment)"));
        assert!(outcome.elapsed < Duration::from_secs(1), "{outcome:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_users_file_beats_the_systems() {
    let host = server();
    host.write("/etc/nccl.conf", "# site\nNCCL_SOCKET_IFNAME=ib\n");
    ifaces(&host, "").assert_cause("no-interface").assert_mentions("/etc/nccl.conf:2");
    host.write("/run/home/.nccl.conf", "NCCL_SOCKET_IFNAME=eth1\n");
    assert_eq!(selected(&ifaces(&host, "")), ["eth1 10.5.0.1"]);
    assert_eq!(selected(&ifaces(&host, "eth0")), ["eth0 10.0.0.1"]);
}

#[test]
#[ignore = "needs root"]
fn an_rdma_device_stands_for_its_interface() {
    let host = server();
    host.sh("mount -t tmpfs none /sys/class && mkdir /sys/class/infiniband && cd /sys/class/infiniband &&
             mkdir -p mlx5_0/device/net/eth1 rxe0/ports/1/gid_attrs/ndevs &&
             echo eth0 > rxe0/ports/1/gid_attrs/ndevs/0");
    assert_eq!(selected(&ifaces(&host, "mlx5_0,mlx5_1")), ["eth1 10.5.0.1"]);
    assert_eq!(selected(&ifaces(&host, "rxe0")), ["eth0 10.0.0.1"]);
}

#[test]
#[ignore = "needs root"]
fn a_route_through_an_interface_is_never_invented() {
    let host = server();
    host.ip("address add fd01::1/64 dev eth0 nodad");
    host.run(|| {
        let [eth0, eth1] = ["eth0", "eth1"].map(|name| iface::interface_index(name).unwrap());
        let (far, v6) = ("10.99.0.1".parse().unwrap(), "fd01::9".parse().unwrap());
        let route = iface::route(far).unwrap().to_string();
        assert_eq!(route, "10.99.0.1 via 10.0.0.254 dev eth0 src 10.0.0.1");
        for peer in [far, v6] {
            assert_eq!(iface::route_through(peer, eth0).unwrap().interface, eth0);
            assert!(iface::route_through(peer, eth1).is_err());
        }
        let absent = "10.5.0.9:1".parse().unwrap();
        TcpStream::connect_timeout(&absent, Duration::from_millis(10)).unwrap_err();
        assert_eq!(iface::neighbour(absent.ip(), eth1).unwrap(), Some(Neighbour::Incomplete));
        assert_eq!(iface::neighbour(absent.ip(), eth0).unwrap(), None);
    });
}

#[test]
fn exit_statuses_tell_usage_from_failure() {
    assert_eq!(Program::new(built::command()).arg("ifacez").run().status.code(), Some(2));
    rankwire("ifaces --peer 192.0.2.300")
        .run()
        .assert_cause("bad-setting")
        .assert_mentions("--peer");
    rankwire("ifaces").env("RANKWIRE_LOG", "rankwire=loud").run().assert_cause("bad-setting");
}

#[test]
fn a_value_cannot_drive_the_terminal() {
    let command = Program::new(built::command()).arg("ifaces");
    let outcome =
        command.env("RANKWIRE_IFNAME", "a\x1b[2J\nerror: b").env("CLICOLOR_FORCE", "1").run();
    assert!(outcome.stderr.contains(r"a\u{1b}[2J\nerror: b"), "{outcome:?}");
}

#[test]
#[ignore = "needs root"]
fn an_altname_names_its_interface() {
    let host = server();
    host.ip("link property add dev eth1 altname enp94s0f1np1");
    for value in ["enp94s0f1np1", "=enp94s0f1np1"] {
        assert_eq!(selected(&ifaces(&host, value)), ["eth1 10.5.0.1"], "{value}");
    }
    assert_eq!(selected(&ifaces(&host, "^enp94s0f1np1")), ["eth0 10.0.0.1"]);
    ifaces(&host, "enp94").assert_cause("no-interface");
}

#[test]
#[ignore = "needs root"]
fn an_invisible_character_is_dropped_around_a_name_and_shown_inside_one() {
    let host = server();
    for value in ["eth1\u{200b}", "\u{feff}eth1", "wlan0,\u{200b}eth1", "=\u{2060}eth1"] {
        assert_eq!(selected(&ifaces(&host, value)), ["eth1 10.5.0.1"], "{value:?}");
    }
    ifaces(&host, "eth\u{200b}1").assert_cause("no-interface").assert_mentions(r"eth\u{200b}1");
}
