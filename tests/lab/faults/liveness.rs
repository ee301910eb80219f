//! A dead process, a lost link and a stopped process are told apart, and no healthy rank is failed.

use super::*;

const LINK_TIMEOUT: &str = "RANKWIRE_LINK_TIMEOUT";

#[test]
#[ignore = "needs root"]
fn a_host_that_drops_off_is_lost_on_both_sides_at_the_link_timeout() {
    Cluster::each(2, |cluster| {
        let running = holding(&cluster.check(2, "--hold 30").env(LINK_TIMEOUT, "2"));
        let start = Instant::now();
        cluster.hosts[1].nic("eth0").cut();
        for rank in running.wait() {
            for text in ["node0", "node1", "got no answer", "on eth0", "a new connection"] {
                rank.assert_cause("link-lost").assert_mentions(text);
            }
            println!("{}", rank.message());
            assert!((seconds(1.8)..seconds(3.0) + SOON).contains(&(rank.ended - start)));
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_close_says_at_the_link_timeout_that_its_last_message_was_not_taken() {
    let cluster = Cluster::new(2);
    let ranks = cluster.join(1, &cluster.config(60.0).link_timeout(Some(seconds(2.0))));
    barrier(&ranks);
    cluster.hosts[1].nic("eth0").cut();
    ranks[0].send(1, b"last words").unwrap();
    let start = Instant::now();
    let error = ranks[0].run(Group::close).unwrap_err();
    assert_error(&error, Cause::LinkLost, "1", &["has not taken the last bytes"]);
    assert!(start.elapsed() < seconds(5.0) + SOON);
    ranks[1].run(|group| group.abort("the test is over"));
}

#[test]
#[ignore = "needs root"]
fn a_deadline_before_the_link_timeout_still_blames_the_link() {
    let cluster = Cluster::new(2);
    let running = holding(&cluster.check(2, "--hold 30 --timeout 3"));
    cluster.hosts[1].nic("eth0").unplug();
    for rank in running.wait() {
        println!("{}", rank.assert_cause("link-lost").assert_mentions("barrier").message());
    }
}

#[test]
#[ignore = "needs root"]
fn a_host_that_drops_off_during_the_join_is_lost_too() {
    let cluster = Cluster::new(2);
    let job = cluster.check(2, "").env(LINK_TIMEOUT, "2");
    let ranks = [start_linked(&job, 0), start_linked(&job, 2)];
    ranks[0].wait_for_line("has a link to rank 2");
    cluster.hosts[1].nic("eth0").cut();
    for (rank, lost) in ranks.into_iter().zip(["2", "0"]) {
        assert_fails(&rank.wait(), "link-lost", lost, &["got no answer"]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_stopped_leader_is_stalled_and_never_lost() {
    Cluster::each(2, |cluster| {
        let job = cluster.check(2, "--hold 30 --timeout 3").env(LINK_TIMEOUT, "1");
        let mut ranks: Vec<_> = (0..4).map(|rank| start_linked(&job, rank)).collect();
        ranks.iter().for_each(|rank| drop(rank.wait_for_line("holding")));
        let stopped = ranks.remove(2);
        stopped.signal(Signal::SIGSTOP);
        for rank in ranks {
            assert_fails(&rank.wait(), "peer-stalled", "2", &["SIGSTOP"]);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_may_be_stopped_for_ten_seconds_and_the_warnings_name_it() {
    let cluster = Cluster::new(2);
    let running = holding(&cluster.check(2, "--hold 2").env(LINK_TIMEOUT, "2"));
    running[3].signal(Signal::SIGSTOP);
    for rank in &running[..3] {
        assert!(rank.wait_for_line("still waiting").contains("for rank 3 (node1"));
    }
    running[3].signal(Signal::SIGCONT);
    running.wait().iter().for_each(|rank| _ = rank.assert_ok());
}

#[test]
#[ignore = "needs root"]
fn a_rank_may_be_ten_seconds_late_and_the_warnings_name_it() {
    let job = Cluster::new(2).check(2, "");
    let early = Job { ranks: job.ranks[..3].to_vec() }.spawn();
    for rank in early.iter() {
        assert!(rank.wait_for_line("still waiting").contains("rank 3 of 4 has not joined"));
    }
    job.ranks[3].run().assert_ok();
    early.wait().iter().for_each(|rank| _ = rank.assert_ok());
}

#[test]
#[ignore = "needs root"]
fn the_network_may_be_out_for_ten_seconds_during_a_call() {
    Cluster::each(2, |cluster| {
        let running = holding(&cluster.check(2, "--hold 2"));
        cluster.hosts[1].nic("eth0").cut();
        sleep(seconds(10.0));
        cluster.hosts[1].nic("eth0").restore();
        let ranks = running.wait();
        let findings = ranks.iter().flat_map(|rank| rank.assert_ok().findings("link-lost"));
        assert!(findings.collect::<String>().contains("has come back"), "{ranks:?}");
    });
}

#[test]
#[ignore = "needs root"]
fn an_outage_may_outlast_the_link_timeout_while_no_call_waits() {
    Cluster::each(2, |cluster| {
        let ranks = cluster.join(1, &cluster.config(30.0).link_timeout(Some(seconds(1.0))));
        cluster.hosts[1].nic("eth0").cut();
        ranks[0].send(1, b"sent into the outage").unwrap();
        // The retransmission at 3 s is lost, and the next comes only after 6 s.
        sleep(seconds(3.6));
        cluster.hosts[1].nic("eth0").restore();
        barrier(&ranks);
        assert_eq!(ranks[1].recv(0).unwrap(), b"sent into the outage");
    });
}

#[test]
#[ignore = "needs root"]
fn idle_links_outlive_a_firewall_that_forgets() {
    Cluster::each(2, |cluster| {
        cluster.hosts[0].filter("input", "ct state new tcp flags != syn drop");
        cluster.hosts[0].filter("output", "ct state new tcp flags != syn drop");
        cluster.hosts[0].sysctl("net.netfilter.nf_conntrack_tcp_timeout_established", "2");
        let ranks = cluster.join(1, &cluster.config(3.0).link_timeout(Some(seconds(4.0))));
        sleep(seconds(4.0));
        barrier(&ranks);
    });
}

/// Loses large packets as they reach `host`.
fn black_hole(host: &Host) {
    host.filter("input", "iifname eth0 meta length gt 1300 drop");
}

#[test]
#[ignore = "needs root"]
fn large_packets_vanish_in_one_direction_or_both() {
    let test = |holes: &[usize]| {
        Cluster::each(2, |cluster| {
            let encrypt = if cluster.is_ipv6 { "1" } else { "0" };
            let job = cluster.check(2, "--timeout 30").env("RANKWIRE_ENCRYPT", encrypt);
            holes.iter().for_each(|&host| black_hole(&cluster.hosts[host]));
            let texts = ["the MTU in use is 1500", "node0", "node1"];
            assert_survives(&job.run(), "mtu-black-hole", &texts);
        });
    };
    scope(|scope| {
        for holes in [&[0][..], &[1], &[0, 1]] {
            scope.spawn(move || test(holes));
        }
    });
}

#[test]
#[ignore = "needs root"]
fn the_advice_for_a_black_hole_works() {
    let cluster = Cluster::new(2);
    for host in &cluster.hosts {
        black_hole(host.sysctl("net.ipv4.tcp_mtu_probing", "1"));
    }
    cluster.check(1, "").run_ok();
}

#[test]
#[ignore = "needs root"]
fn a_sender_that_waits_for_nothing_still_gets_its_bytes_past_a_black_hole() {
    let cluster = Cluster::new(2);
    black_hole(&cluster.hosts[1]);
    let ranks = cluster.join(1, &cluster.config(5.0));
    ranks[0].send(1, &[0; 5000]).unwrap();
    assert_eq!(ranks[1].recv(0).unwrap(), [0; 5000]);
    let finding = &ranks[0].run(Group::findings)[0];
    assert_error(finding, Cause::MtuBlackHole, "1", &["the MTU in use is 1500"]);
}

#[test]
#[ignore = "needs root"]
fn a_black_hole_that_swallows_a_check_in_is_survived() {
    let cluster = Cluster::new(2);
    black_hole(&cluster.hosts[0]);
    let job = cluster.check(1, "--timeout 5").env("NCCL_ALGO", "Ring,".repeat(400));
    let ranks = [start_linked(&job, 0), job.ranks[1].spawn()];
    assert_survives(&ranks.map(|it| it.wait()), "mtu-black-hole", &["the MTU in use is 1500"]);
}
