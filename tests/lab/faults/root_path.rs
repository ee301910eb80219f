//! Ranks that cannot reach the root say why, and the others say who is missing.

use std::net::TcpListener;

use super::*;

/// Runs two ranks on each of two hosts, of which the second cannot reach the first.
#[track_caller]
fn assert_cut_off(cluster: &Cluster, timeout: f64, cause: &str, text: &str) -> Error {
    let ranks = cluster.check(2, &format!("--timeout {timeout}")).run();
    for rank in &ranks[..2] {
        assert_fails(rank, "missing-ranks", "2-3", &["ranks 0-1 joined"]);
    }
    let texts = [text, &cluster.root().to_string(), "--root", "node1"];
    let [_, error] = [2, 3].map(|rank| assert_fails(&ranks[rank], cause, "", &texts));
    assert!(ranks[2..].iter().any(|rank| rank.elapsed >= seconds(timeout)));
    error
}

#[test]
#[ignore = "needs root"]
fn no_route() {
    Cluster::each(2, |cluster| {
        cluster.hosts[1].route(&format!("unreachable {}", cluster.ip(0)));
        let error = assert_cut_off(&cluster, 1.5, "no-route", "EHOSTUNREACH");
        assert_eq!(error.evidence.errno, Some(nix::libc::EHOSTUNREACH));
    });
}

#[test]
#[ignore = "needs root"]
fn nobody_at_the_address() {
    Cluster::each(2, |cluster| {
        cluster.hosts[0].nic("eth0").cut();
        assert_cut_off(&cluster, 1.5, "host-absent", if cluster.is_ipv6 { "NDP" } else { "ARP" });
    });
}

#[test]
#[ignore = "needs root"]
fn a_reject_names_its_sender() {
    Cluster::each(2, |cluster| {
        let rule = format!("iifname eth0 tcp dport {ROOT_PORT} reject with icmpx admin-prohibited");
        cluster.hosts[0].filter("input", &rule);
        let error = assert_cut_off(&cluster, 1.5, "rejected", "administratively prohibited");
        assert_eq!(error.evidence.icmp.unwrap().sender, Some(cluster.ip(0)));
    });
}

#[test]
#[ignore = "needs root"]
fn a_silent_drop() {
    Cluster::each(2, |cluster| {
        cluster.hosts[0].filter("input", &format!("iifname eth0 tcp dport {ROOT_PORT} drop"));
        let error = assert_cut_off(&cluster, 1.5, "no-answer", "nothing received");
        assert_eq!(error.local.interface.as_deref(), Some("eth0"));
    });
}

#[test]
#[ignore = "needs root"]
fn a_root_that_never_starts() {
    Cluster::each(2, |cluster| {
        let mut job = cluster.check(2, "--timeout 1");
        drop(job.ranks.remove(0));
        for rank in job.run() {
            let error = assert_fails(&rank, "refused", "", &["ECONNREFUSED", "rank 0"]);
            assert_eq!(error.peer.address, Some(cluster.root()));
        }
    });
}

#[test]
#[ignore = "needs root"]
fn the_roots_address_is_not_rank_zeros_host() {
    let cluster = Cluster::new(2);
    let ranks = Job::check(&cluster.hosts, 1, "--root 10.0.0.2:29500 --timeout 1.5").run();
    assert_fails(&ranks[0], "refused", "", &["10.0.0.2 is not an address of rank 0's host"]);
    assert_fails(&ranks[1], "refused", "", &["runs on another host"]);
}

#[test]
#[ignore = "needs root"]
fn a_name_that_never_resolves() {
    let cluster = Cluster::new(2);
    for rank in Job::check(&cluster.hosts, 2, "--root nowhere.invalid:29500 --timeout 1").run() {
        assert_fails(&rank, "name-unresolved", "", &["nowhere.invalid:29500", "--root"]);
    }
}

#[test]
#[ignore = "needs root"]
fn another_program_holds_the_port() {
    Cluster::each(2, |cluster| {
        let _holder = cluster.hosts[0].run(|| TcpListener::bind(cluster.root())).unwrap();
        let ranks = cluster.check(2, "--timeout 2").run();
        assert_fails(&ranks[0], "port-in-use", "", &[&format!("pid {}", std::process::id())]);
        for rank in &ranks[1..] {
            assert_fails(rank, "not-a-peer", "", &["no reply came", "another program"]);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn another_jobs_root_is_there_and_is_not_disturbed() {
    Cluster::each(2, |cluster| {
        let ours = cluster.check(1, "");
        let first = start_linked(&ours, 0);
        let other = cluster.check(1, "--timeout 1").env("RANKWIRE_JOB_KEY", "another job").run();
        assert_fails(&other[0], "port-in-use", "", &[&format!("pid {}", first.pid())]);
        assert_fails(&other[1], "wrong-job", "", &["key"]);
        ours.ranks[1].run().assert_ok();
        assert!(!first.wait().assert_ok().findings("wrong-job").is_empty());
    });
}
