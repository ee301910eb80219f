//! Every host reaches the root, and the addresses that hosts know themselves by lead nowhere.

use rankwire_tests::{Host, Lab};

use super::forwarder::Forwarder;
use super::{findings, jobs, routed_pair};

/// Drops every new connection from the network, except to `open`.
fn close_ports(host: &Host, open: Option<u16>) {
    let except = open.map(|port| format!("tcp dport != {port}")).unwrap_or_default();
    host.filter("input", &format!("iifname eth0 tcp flags == syn {except} drop"));
}

/// Each TCP listener's address.
fn listeners(host: &Host) -> Vec<String> {
    let lines = host.sh("ss -Hltn");
    lines.lines().map(|line| line.split_whitespace().nth(3).unwrap().to_owned()).collect()
}

#[test]
#[ignore = "needs root"]
fn public_addresses_by_one_to_one_nat() {
    let (hosts, router) = routed_pair(&Lab::new());
    for n in [1, 2] {
        let private = format!("10.{n}.0.1");
        router.nat("prerouting", &format!("ip daddr 203.0.113.{n} dnat ip to {private}"));
        router.nat("postrouting", &format!("ip saddr {private} snat ip to 203.0.113.{n}"));
    }
    router.filter("forward", "ct status & dnat == 0 drop");
    for job in jobs(&hosts, 2, "--root 203.0.113.1") {
        job.run_ok();
    }
}

#[test]
#[ignore = "needs root"]
fn only_the_roots_port_is_open() {
    let hosts = Lab::new().cluster(3);
    for host in &hosts {
        close_ports(host, Some(29400));
    }
    for job in jobs(&hosts, 2, "--root 10.0.0.1:29400") {
        let ranks = job.run_ok();
        assert!(!findings(&ranks).is_empty(), "relaying is a finding: {ranks:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn one_port_through_a_tunnel_opens_no_other() {
    let hosts = Lab::new().cluster(2);
    close_ports(&hosts[0], Some(22));
    close_ports(&hosts[1], None);
    let _server = Forwarder::tunnel(&hosts[0], "10.0.0.1:22", "127.0.0.1:29400");
    let _client = Forwarder::tunnel(&hosts[1], "127.0.0.1:29400", "10.0.0.1:22");
    for job in jobs(&hosts, 1, "--root 127.0.0.1:29400 --hold 1") {
        let running = job.spawn();
        let mut exposed = Vec::new();
        while running.iter().any(|rank| rank.is_running()) {
            exposed.extend(hosts.iter().flat_map(listeners));
            exposed.retain(|at| !at.starts_with("127.0.0.1:") && at != "10.0.0.1:22");
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        assert!(exposed.is_empty(), "{exposed:?}");
        for rank in running.wait() {
            rank.assert_ok();
        }
    }
}
