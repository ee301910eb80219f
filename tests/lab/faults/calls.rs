//! Ranks that have joined, and then do not make the same calls or cannot reach each other.

use super::*;

#[test]
#[ignore = "needs root"]
fn different_collectives_or_sizes_show_both_calls_and_mix_no_bytes() {
    Cluster::each(2, |cluster| {
        let ranks = cluster.join(2, &cluster.config(20.0));
        let call = |group: &Group| match group.rank() {
            3 => group.barrier(),
            _ => group.allgather(&mut [0; 32]),
        };
        for error in on_all(&ranks, call).into_iter().map(Result::unwrap_err) {
            assert_error(&error, Cause::CallMismatch, "2-3", &["barrier", "allgather"]);
        }
        drop(ranks);

        let ranks = cluster.join(2, &cluster.config(20.0));
        on_all(&ranks, |group| {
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
        let ranks = cluster.join(2, &cluster.config(3.0));
        let start = Instant::now();
        for result in on_all(&ranks[..5], Group::barrier) {
            let texts = ["barrier", "for rank 5 (node2", "running, and not in this call"];
            assert_error(&result.unwrap_err(), Cause::PeerStalled, "5", &texts);
        }
        assert!((seconds(3.0)..seconds(3.0) + SOON).contains(&start.elapsed()));
    });
}

#[test]
#[ignore = "needs root"]
fn an_abort_needs_nothing_from_a_stopped_peer_and_carries_its_reason() {
    Cluster::each(3, |cluster| {
        let (ranks, stopped) = cluster.join_with_process(&cluster.config(30.0));
        stopped.signal(Signal::SIGSTOP);

        let start = Instant::now();
        scope(|scope| {
            scope.spawn(|| {
                sleep(seconds(0.3));
                ranks[1].run(|group| group.abort("the loss is NaN"));
            });
            for result in on_all(&ranks, |group| group.recv_vec(2, 7)) {
                assert_error(&result.unwrap_err(), Cause::Aborted, "1", &["the loss is NaN"]);
            }
        });
        drop(ranks);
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
            let ranks = cluster.join(2, &cluster.config(3.0));
            for host in &cluster.hosts {
                host.filter("input", &format!("iifname eth0 tcp flags syn {verdict}"));
            }
            let address = ranks[1].listener_of(3).to_string();
            let texts = ["rank 1 (node0", &address, "rank 3 is alive", "accept queue is empty"];
            assert_error(&ranks[1].connect_by_relay(3), cause, "3", &texts);
            ranks[1].send(3, b"hello").unwrap();
            assert_eq!(ranks[3].recv(1).unwrap(), b"hello");
        });
    }
}

#[test]
#[ignore = "needs root"]
fn those_that_wait_for_a_rank_that_is_stuck_in_a_dial_get_the_dials_cause() {
    let cluster = Cluster::new(2);
    // The wait ends before the dial turns to a relay.
    let ranks = cluster.join(2, &cluster.config(0.8));
    cluster.hosts[1].filter("input", "iifname eth0 tcp flags == syn reject");
    let errors = on_all(&ranks, |group| match group.rank() {
        1 => {
            sleep(seconds(0.3));
            group.connect(3, SocketType::PROXY).unwrap_err()
        }
        _ => group.barrier().unwrap_err(),
    });
    errors.iter().for_each(|error| assert_error(error, Cause::Rejected, "3", &["rank 1 (node0"]));
}

#[test]
#[ignore = "needs root"]
fn a_firewall_that_admits_one_direction_is_a_finding() {
    Cluster::each(2, |cluster| {
        let ranks = cluster.join(2, &cluster.config(20.0));
        cluster.hosts[1].filter("input", "iifname eth0 tcp flags == syn drop");
        ranks[1].send(3, b"hello").unwrap();
        // Rank 3 makes no call meanwhile, which would open the link from its side.
        wait_until("the message has gone", || !ranks[1].run(Group::findings).is_empty());
        assert_eq!(ranks[3].recv(1).unwrap(), b"hello");
        assert_error(&ranks[1].run(Group::findings)[0], Cause::NoAnswer, "3", &["another way"]);
    });
}
