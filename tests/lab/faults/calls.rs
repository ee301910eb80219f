//! Ranks that have joined, and then do not make the same calls or cannot reach each other.

use rankwire::SocketType;

use super::*;

#[test]
#[ignore = "needs root"]
fn different_collectives_or_sizes_show_both_calls_and_mix_no_bytes() {
    Cluster::each(2, |cluster| {
        let groups = cluster.join(2, &cluster.config(20.0));
        let call = |group: &Group| match group.rank() {
            3 => group.barrier(),
            _ => group.allgather(&mut [0; 32]),
        };
        for error in cluster.on_all(&groups, call).into_iter().map(Result::unwrap_err) {
            assert_error(&error, Cause::CallMismatch, "2-3", &["barrier", "allgather"]);
        }
        drop(groups);

        let groups = cluster.join(2, &cluster.config(20.0));
        cluster.on_all(&groups, |group| {
            let mut all = vec![group.rank() as u8; if group.rank() < 2 { 32 } else { 400 }];
            let error = group.allgather(&mut all).unwrap_err();
            assert_error(&error, Cause::CallMismatch, "0,2", &["8 bytes", "100 bytes"]);
            // Only ranks that made the same call may have got through.
            assert!(all.iter().all(|&byte| u32::from(byte) / 2 == group.rank() / 2));
        });
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_never_calls_is_named_and_not_those_that_wait_for_it() {
    Cluster::each(3, |cluster| {
        let groups = cluster.join(2, &cluster.config(2.0));
        let start = Instant::now();
        for result in cluster.on_all(&groups[..5], Group::barrier) {
            let texts = ["barrier", "for rank 5 (node2", "running, and not in this call"];
            assert_error(&result.unwrap_err(), Cause::PeerStalled, "5", &texts);
        }
        assert!((seconds(2.0)..seconds(2.0) + SOON).contains(&start.elapsed()));
    });
}

#[test]
#[ignore = "needs root"]
fn an_abort_needs_nothing_from_a_stopped_peer_and_carries_its_reason() {
    Cluster::each(3, |cluster| {
        let config = cluster.config(30.0);
        let start = |host: usize| cluster.hosts[host].run(|| Group::ijoin(&config, host as u32, 3));
        let first = start(0).unwrap();
        wait_until("rank 0 tops the tree", || cluster.links_to_root() > 0);
        let requests = [first, start(1).unwrap()];
        let stopped = cluster.check(1, "").ranks[2].spawn();
        let groups = requests.map(|mut request| request.wait().unwrap());
        cluster.on_all(&groups, Group::barrier).into_iter().for_each(Result::unwrap);
        stopped.signal(Signal::SIGSTOP);

        let start = Instant::now();
        scope(|scope| {
            scope.spawn(|| {
                sleep(seconds(0.3));
                groups[1].abort("the loss is NaN");
            });
            for result in cluster.on_all(&groups, |group| group.recv_vec(2, 7)) {
                assert_error(&result.unwrap_err(), Cause::Aborted, "1", &["the loss is NaN"]);
            }
        });
        drop(groups);
        assert!(start.elapsed() < SOON);
        stopped.signal(Signal::SIGCONT);
        assert_fails(&stopped.wait(), "aborted", "1", &["the loss is NaN"]);
    });
}

#[test]
#[ignore = "needs root"]
fn an_unreachable_listener_is_explained_with_what_it_sees() {
    for (verdict, cause) in [("drop", Cause::NoAnswer), ("reject", Cause::Rejected)] {
        Cluster::each(2, |cluster| {
            let groups = cluster.join(2, &cluster.config(2.0));
            for host in &cluster.hosts {
                host.filter("input", &format!("iifname eth0 tcp flags syn {verdict}"));
            }
            let address = groups[1].party(3).unwrap().address.unwrap().to_string();
            let texts = ["rank 1 (node0", &address, "rank 3 is alive", "accept queue is empty"];
            let results = cluster.on_all(&groups, |group| match group.rank() {
                1 => scope(|scope| {
                    let proxy = scope.spawn(|| group.connect(3, SocketType::PROXY).unwrap_err());
                    sleep(seconds(0.5));
                    let result = group.send(3, 0, b"hello").and_then(|()| group.recv_vec(3, 0));
                    assert_error(&proxy.join().unwrap(), cause, "3", &texts);
                    result.map(drop)
                }),
                _ => {
                    wait_until("the failure has spread", || group.check().is_err());
                    group.check()
                }
            });
            results.into_iter().for_each(|it| assert_error(&it.unwrap_err(), cause, "3", &texts));
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_firewall_that_admits_one_direction_is_a_finding() {
    Cluster::each(2, |cluster| {
        let groups = cluster.join(2, &cluster.config(20.0));
        cluster.hosts[1].filter("input", "iifname eth0 tcp flags == syn drop");
        cluster.hosts[0].run(|| groups[1].send(3, 0, b"hello")).unwrap();
        cluster.hosts[1].run(|| {
            wait_until("the message has come", || !groups[1].findings().is_empty());
            assert_eq!(groups[3].recv_vec(1, 0).unwrap().1, b"hello");
        });
        assert_error(&groups[1].findings()[0], Cause::NoAnswer, "3", &["another way"]);
    });
}
