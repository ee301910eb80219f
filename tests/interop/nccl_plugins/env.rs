//! The env plugin.

use rankwire_tests::peers::{self, NcclInit};
use rankwire_tests::{Host, Lab, built};

use super::add_rdma_port;

/// Hosts that reach each other on `eth1` and `eth2`, and on nothing that the kernel lists before them.
fn hosts() -> [Host; 2] {
    let lab = Lab::new();
    let switches = [lab.switch(), lab.switch()];
    [1, 2].map(|n| {
        let host = lab.host(&format!("node{n}"));
        host.add_nic("ib0", &lab.switch(), &[&format!("10.9.0.{n}/24")]);
        host.add_bridge("cni0", &["10.244.0.1/24"]);
        host.add_nic("eth1", &switches[0], &[&format!("10.1.0.{n}/24")]);
        host.add_nic("eth2", &switches[1], &[&format!("10.2.0.{n}/24")]);
        host
    })
}

/// The NICs that NCCL's own selector finds for its first question, and for its second.
fn answers(host: &Host, variables: &[(&str, &str)]) -> Vec<String> {
    let mut nccl = peers::nccl("survey").on(host).stdin("\n\n");
    for (name, value) in variables {
        nccl = nccl.env(name, value);
    }
    let outcome = nccl.env("NCCL_ENV_PLUGIN", built::nccl_plugin()).run();
    let names = |answer: &str| {
        let mut names: Vec<_> = answer.lines().filter_map(|line| line.split(' ').next()).collect();
        names.sort_unstable();
        names.join(" ")
    };
    outcome.assert_ok().stdout.split_terminator("--\n").map(names).collect()
}

#[test]
#[ignore = "needs root and NCCL"]
fn a_job_starts_beside_a_dead_infiniband_port_and_uses_both_other_nics() {
    let nccl = NcclInit::new();
    let job = nccl.job(&hosts(), "").env("NCCL_ENV_PLUGIN", built::nccl_plugin());
    for rank in job.env("MASTER_ADDR", "10.2.0.1").env("NCCL_DEBUG", "INFO").run_ok() {
        let line = |text| rank.stdout.lines().find(|line| line.contains(text)).unwrap_or_default();
        assert!(line("Bootstrap: Using").contains("eth2"), "{rank:?}");
        let for_data = line("NET/Socket : Using");
        assert!(for_data.contains("eth1") && for_data.contains("eth2"), "{rank:?}");
    }
}

#[test]
#[ignore = "needs root and NCCL"]
fn nccl_gets_the_selectors_choice_for_every_form_of_value() {
    let [host, _] = hosts();
    for (name, value, expected) in [
        ("NCCL_SOCKET_IFNAME", "", ["ib0", "ib0"]),
        ("NCCL_SOCKET_IFNAME", "eth2, eth1", ["eth2", "eth1 eth2"]),
        ("NCCL_SOCKET_IFNAME", "“eth*”", ["eth1", "eth1 eth2"]),
        ("NCCL_SOCKET_IFNAME", "^ib,^eth1", ["eth2", "eth2"]),
        ("NCCL_SOCKET_IFNAME", "10.2.0.0/24", ["eth2", "eth2"]),
        ("RANKWIRE_IFNAME", "eth2@if7", ["eth2", "eth2"]),
        ("NCCL_COMM_ID", "10.2.0.2:7000", ["eth1 eth2", "eth1 eth2"]),
    ] {
        assert_eq!(answers(&host, &[(name, value)]), expected, "{name}={value}");
    }
    host.write("/etc/nccl.conf", "NCCL_SOCKET_IFNAME=\"eth2\"  # the fast one\n");
    assert_eq!(answers(&host, &[]), ["eth2", "eth2"]);
    add_rdma_port(&host);
    assert_eq!(answers(&host, &[("NCCL_SOCKET_IFNAME", "eth2,eth1")]), ["eth2", "eth2"]);
}

#[test]
#[ignore = "needs root and NCCL"]
fn other_variables_pass_through() {
    let hosts = Lab::new().cluster(1);
    hosts[0].ip("address add fd00::1/64 dev eth0 nodad");
    let nccl = peers::nccl("ifaces").on(&hosts[0]).env("NCCL_ENV_PLUGIN", built::nccl_plugin());
    assert_eq!(nccl.run().assert_ok().stdout, "eth0 10.0.0.1\n");
    let outcome = nccl.env("NCCL_SOCKET_FAMILY", "AF_INET6").run();
    assert_eq!(outcome.assert_ok().stdout, "eth0 fd00::1\n");
}

#[test]
#[ignore = "needs root and NCCL"]
fn a_value_that_selects_nothing_stops_nccl_with_the_cause() {
    let nccl = NcclInit::new();
    let job = nccl.job(&Lab::new().cluster(1), "").env("NCCL_ENV_PLUGIN", built::nccl_plugin());
    let rank = job.env("NCCL_SOCKET_IFNAME", "bond0").run().remove(0);
    let says_why = rank.stderr.contains("\"bond0\"") && rank.stderr.contains("[no-interface]");
    assert!(!rank.status.success() && says_why, "{rank:?}");
}
