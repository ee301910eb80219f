//! Every pair of hosts has a path, and the job must find it among addresses that lead nowhere.

use rankwire_tests::{Host, Lab, Process, Program, wait_until};

use super::{cable, findings, hosts, jobs, resolve};
use crate::addresses::{join_by_id, paths};

/// Asserts that the job has nothing to work around, and links its hosts by exactly these NICs.
///
/// The first host to register is the one that the others dial. The root's host has the least to go
/// by, so one run lets it register first.
fn assert_direct(hosts: &[Host], root: &str, expected: &[&str]) {
    for job in jobs(hosts, 1, &format!("--root {root}")) {
        for has_head_start in [true, false] {
            let mut running = vec![job.ranks[0].spawn()];
            if has_head_start {
                wait_until("rank 0 has dialled its root", || {
                    !hosts[0].sh("ss -Htn state established").is_empty()
                });
            }
            running.extend(job.ranks[1..].iter().map(Program::spawn));
            let ranks: Vec<_> = running.into_iter().map(Process::wait).collect();
            for rank in &ranks {
                rank.assert_ok();
            }
            assert!(findings(&ranks).is_empty(), "{ranks:?}");
            assert_eq!(paths(&ranks), expected);
        }
    }
}

const ON_ETH0: &[&str] = &["eth0 10.0.0.1", "eth0 10.0.0.2"];

/// Two hosts whose InfiniBand ports have addresses and carry nothing. The root's own host maps its
/// name to loopback, and so learns nothing from dialling the root.
fn dead_rails(lab: &Lab, rails: usize) -> Vec<Host> {
    let hosts = lab.cluster(2);
    for (host, last) in hosts.iter().zip(1..) {
        let nowhere = lab.switch();
        host.route("default dev eth0");
        for rail in 0..rails {
            host.add_nic(&format!("ibs{rail}"), &nowhere, &[&format!("172.16.{rail}.{last}/24")]);
        }
    }
    resolve(&hosts[0], "node0", "127.0.1.1");
    hosts
}

#[test]
#[ignore = "needs root"]
fn eight_dead_rails() {
    let hosts = dead_rails(&Lab::new(), 8);
    assert_direct(&hosts, "node0", ON_ETH0);
    join_by_id(&hosts);
}

#[test]
#[ignore = "needs root"]
fn more_dead_rails_than_a_host_may_advertise() {
    let hosts = dead_rails(&Lab::new(), 20);
    assert_direct(&hosts, "node0", ON_ETH0);
    for job in jobs(&hosts, 2, "--root node0") {
        job.env("NCCL_SOCKET_IFNAME", "^docker0").run_ok();
    }
}

#[test]
#[ignore = "needs root"]
fn the_roots_name_means_another_nic_at_home() {
    let lab = Lab::new();
    let hosts = hosts::<2>(&lab);
    hosts[0].add_nic("eno1", &lab.switch(), &["203.0.113.1/24"]);
    cable(&lab, [(&hosts[0], "ib0", "192.0.2.1/24"), (&hosts[1], "ib0", "192.0.2.2/24")]);
    resolve(&hosts[0], "node0", "203.0.113.1");
    resolve(&hosts[1], "node0", "192.0.2.1");
    assert_direct(&hosts, "node0", &["ib0 192.0.2.1", "ib0 192.0.2.2"]);
}

#[test]
#[ignore = "needs root"]
fn the_address_that_reached_the_root_beats_an_untried_one_that_ranks_higher() {
    let lab = Lab::new();
    let hosts = lab.cluster(2);
    cable(&lab, [(&hosts[0], "ib0", "192.0.2.1/24"), (&hosts[1], "ib0", "192.0.2.2/24")]);
    // A rank's dial to ib0 would only cost time, so it is counted. The survey's probes use other ports.
    hosts[0].write("/etc/nccl.conf", "RANKWIRE_PORT_RANGE=20000-20099\n");
    hosts[0].filter("input", "iifname ib0 tcp dport 20000-20099 counter drop");
    resolve(&hosts[0], "node0", "127.0.1.1");
    assert_direct(&hosts, "node0:29400", ON_ETH0);
    assert!(hosts[0].sh("nft list ruleset").contains("counter packets 0 "));
}

/// As under kube-proxy's IPVS mode, for pods on their hosts' network.
#[test]
#[ignore = "needs root"]
fn a_services_address_is_local_on_every_node() {
    let hosts = Lab::new().cluster(2);
    for host in &hosts {
        host.route("default dev eth0");
        host.ip("link add kube-ipvs0 type bridge\naddress add 10.96.7.7/32 dev kube-ipvs0");
        host.nat("output", "ip daddr 10.96.7.7 tcp dport 29400 dnat ip to 10.0.0.1");
        host.nat("postrouting", "ip saddr 10.96.7.7 oifname eth0 masquerade");
        resolve(host, "master", "10.96.7.7");
    }
    for root in ["master:29400", "10.96.7.7:29400"] {
        assert_direct(&hosts, root, ON_ETH0);
    }
}

#[test]
#[ignore = "needs root"]
fn three_hosts_cabled_in_a_triangle() {
    let lab = Lab::new();
    let hosts = hosts::<3>(&lab);
    for net in 0..3 {
        let [near, far] = [1, 2].map(|last| format!("10.0.{net}.{last}/24"));
        cable(&lab, [(&hosts[net], "p0", &near), (&hosts[(net + 1) % 3], "p1", &far)]);
    }
    for (host, root) in hosts.iter().zip(["127.0.1.1", "10.0.0.1", "10.0.2.2"]) {
        resolve(host, "node0", root);
    }
    let every_nic =
        ["p0 10.0.0.1", "p0 10.0.1.1", "p0 10.0.2.1", "p1 10.0.0.2", "p1 10.0.1.2", "p1 10.0.2.2"];
    assert_direct(&hosts, "node0", &every_nic);
}
