//! Descriptors or ports run out.

use super::*;

#[test]
#[ignore = "needs root"]
fn every_descriptor_limit_ends_in_success_or_names_the_limit() {
    // What fails at a limit depends on who is first, so each is tried, and the last is ample.
    let (least, ample) = (5, 40);
    let try_limits = |victim| {
        let cluster = Cluster::new(2);
        for limit in least..=ample {
            let under = format!("prlimit --nofile={limit}:{limit}");
            let job = cluster.check(1, "--timeout 6");
            let job = job.map(|rank, it| if rank == victim { it.under(&under) } else { it });
            let mut running = job.spawn();
            let rank = running.remove(victim).wait();
            if limit == ample {
                rank.assert_ok();
            } else if limit == least || !rank.status.success() {
                rank.assert_cause("fds-exhausted").assert_mentions(&format!("limit of {limit}"));
            }
        }
    };
    scope(|scope| {
        scope.spawn(|| try_limits(0));
        try_limits(1);
    });
}

#[test]
#[ignore = "needs root"]
fn a_leader_with_too_few_descriptors_for_its_host_says_so_on_every_rank_and_does_not_spin() {
    let cluster = Cluster::new(1);
    let job = cluster.check(16, "--timeout 3").map(|rank, program| match rank {
        0 => program.under("prlimit --nofile=22:22 --cpu=1"),
        _ => program,
    });
    let leader = start_linked(&job, 0);
    let others = Job { ranks: job.ranks[1..].to_vec() }.run();
    for rank in others.iter().chain([&leader.wait()]) {
        assert_fails(rank, "fds-exhausted", "0", &["limit of 22", "rank 0 (node0"]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_runs_out_of_descriptors_after_the_join_tells_its_caller() {
    let cluster = Cluster::new(2);
    let (ranks, peer) = cluster.join_with_process(&cluster.config(3.0));
    cluster.hosts[1].sh(&format!("prlimit --pid {} --nofile=3:3", peer.pid()));
    let error = ranks[0].connect(1).unwrap_err();
    assert_error(&error, Cause::FdsExhausted, "1", &["rank 1 is alive", "limit of 3"]);
}

#[test]
#[ignore = "needs root"]
fn the_ports_to_dial_from_run_out() {
    Cluster::each(2, |cluster| {
        // Its listener takes the only one.
        cluster.hosts[1].sysctl("net.ipv4.ip_local_port_range", "40000 40000");
        let ranks = cluster.check(1, "--timeout 1.5").run();
        assert_fails(&ranks[0], "missing-ranks", "1", &[]);
        let error = assert_fails(&ranks[1], "ports-exhausted", "", &["40000-40000"]);
        assert!(error.evidence.attempts.unwrap() < 100);
    });
}

#[test]
#[ignore = "needs root"]
fn the_port_range_is_too_small_for_a_hosts_ranks() {
    let job = Cluster::new(1).check(3, "--timeout 3").env("RANKWIRE_PORT_RANGE", "40000-40001");
    let first = [start_linked(&job, 0), start_linked(&job, 1)];
    assert_fails(&job.ranks[2].run(), "ports-exhausted", "", &["40000-40001"]);
    first.into_iter().for_each(|rank| _ = assert_fails(&rank.wait(), "missing-ranks", "2", &[]));
}
