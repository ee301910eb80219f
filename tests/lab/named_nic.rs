//! Bytes use the NIC that was named, even where the routing table prefers another.

use std::thread;
use std::time::Duration;

use rankwire_tests::{Host, Job, Lab, Outcome};

use crate::addresses::paths;

const BYTES: u64 = 1 << 20;
/// ARP, the root's few messages, and connections that lost a race.
const CHATTER: u64 = 20_000;

/// Two hosts with a `slow` and a `fast` NIC. Those in `misrouted` send to the other's fast address
/// out of the slow NIC.
fn hosts(misrouted: &[usize], rp_filter: &str) -> [Host; 2] {
    let lab = Lab::new();
    let (slow, fast) = (lab.switch(), lab.switch());
    [1, 2].map(|n| {
        let (host, other) = (lab.host(&format!("node{n}")), 3 - n);
        host.add_nic("slow", &slow, &[&format!("10.1.0.{n}/24")]);
        host.add_nic("fast", &fast, &[&format!("10.10.0.{n}/24")]);
        for scope in ["all", "slow", "fast"] {
            host.sysctl(&format!("net.ipv4.conf.{scope}.rp_filter"), rp_filter);
        }
        if misrouted.contains(&n) {
            host.route(&format!("10.10.0.{other}/32 via 10.1.0.{other}"));
        }
        host
    })
}

fn job(hosts: &[Host], root: &str, timeout: u32) -> Job {
    Job::check(hosts, 1, &format!("--root {root}:29500 --bytes {BYTES} --timeout {timeout}"))
        .env("NCCL_SOCKET_IFNAME", "fast")
}

fn mismatches(ranks: &[Outcome]) -> Vec<String> {
    ranks.iter().flat_map(|rank| rank.findings("route-mismatch")).collect()
}

#[track_caller]
fn assert_carried_by(hosts: &[Host], used: &str, idle: &str) {
    for host in hosts {
        let [used, idle] = [used, idle].map(|name| host.nic(name).sent_bytes());
        assert!(used > BYTES && idle < CHATTER, "{}: {used} and {idle} bytes", host.name());
    }
}

#[test]
#[ignore = "needs root"]
fn the_named_nic_carries_both_directions_whichever_routes_are_wrong() {
    let cases =
        [(&[][..], "0"), (&[], "1"), (&[1], "0"), (&[2], "0"), (&[1, 2], "0"), (&[1, 2], "2")];
    for (misrouted, rp_filter) in cases {
        for root in ["10.10.0.1", "10.1.0.1"] {
            let hosts = hosts(misrouted, rp_filter);
            let ranks = job(&hosts, root, 10).run_ok();
            assert_carried_by(&hosts, "fast", "slow");
            assert_eq!(paths(&ranks), ["fast 10.10.0.1", "fast 10.10.0.2"], "{misrouted:?} {root}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn where_strict_filtering_forbids_that_the_job_runs_and_shows_the_route() {
    let hosts = hosts(&[1, 2], "1");
    let ranks = job(&hosts, "10.10.0.1", 10).run_ok();
    assert_carried_by(&hosts, "slow", "fast");
    let mismatches = mismatches(&ranks);
    assert!(mismatches.iter().any(|m| m.contains("fast") && m.contains("slow")), "{ranks:?}");
    assert!(paths(&ranks).iter().all(|path| path.starts_with("slow")), "{ranks:?}");
}

/// Here the fast addresses can be dialled only from the host whose route is wrong.
#[test]
#[ignore = "needs root"]
fn with_one_wrong_route_and_strict_filtering_a_job_runs_if_its_root_can_be_reached() {
    for (misrouted, root) in [(2, "10.10.0.1"), (2, "10.1.0.1"), (1, "10.1.0.1"), (2, "head")] {
        for late in [0, 1] {
            let hosts = hosts(&[misrouted], "1");
            hosts.iter().for_each(|host| _ = host.write("/etc/hosts", "10.10.0.1 head\n"));
            // The order of arrival decides who dials whom.
            let job = job(&hosts, root, 10);
            let early = job.ranks[1 - late].spawn();
            thread::sleep(Duration::from_millis(50));
            let ranks = [job.ranks[late].run(), early.wait()];
            ranks.iter().for_each(|rank| _ = rank.assert_ok());
            assert_carried_by(&hosts, "slow", "fast");
            assert!(!mismatches(&ranks).is_empty(), "{ranks:?}");
        }
    }
    let ranks = job(&hosts(&[1], "1"), "10.10.0.1", 1).run();
    assert!(!ranks[1].assert_mentions("10.10.0.1:29500").status.success());
}

#[test]
#[ignore = "needs root"]
fn two_nics_on_one_subnet_still_connect() {
    for rp_filter in ["0", "1"] {
        let lab = Lab::new();
        let switch = lab.switch();
        let hosts = [1, 2].map(|n| {
            let host = lab.host(&format!("node{n}"));
            host.add_nic("slow", &switch, &[&format!("10.0.0.{n}/16")]);
            host.add_nic("fast", &switch, &[&format!("10.0.10.{n}/16")]);
            host.sysctl("net.ipv4.conf.all.rp_filter", rp_filter);
            host
        });
        let ranks = job(&hosts, "10.0.10.1", 10).run_ok();
        let mismatches = mismatches(&ranks);
        if mismatches.is_empty() {
            assert_carried_by(&hosts, "fast", "slow");
        }
        if rp_filter == "1" {
            // ARP from the fast NIC would have the peer send there, where the filter drops it.
            assert!(hosts.iter().all(|host| host.nic("fast").sent_bytes() == 0), "{ranks:?}");
            assert!(mismatches[0].contains("rp_filter is 1"), "{ranks:?}");
        }
    }
}
