//! A rank that is killed is named by all the others.

use super::*;

/// Starts ranks in order, two a host, so that even ones lead and rank 0 tops the tree.
fn start_in_order(job: &Job, count: usize) -> Vec<Process> {
    (0..count).map(|rank| start_linked(job, rank)).collect()
}

#[track_caller]
fn kill(mut ranks: Vec<Process>, victim: usize, when: &str) {
    let process = ranks.remove(victim);
    process.signal(Signal::SIGKILL);
    let killed = Instant::now();
    let name = format!("rank {victim} (node{}, pid {}", victim / 2, process.pid());
    for rank in ranks.into_iter().map(Process::wait) {
        assert_fails(&rank, "peer-exited", &victim.to_string(), &[&name, when, "no goodbye"]);
        assert!(rank.ended.saturating_duration_since(killed) < SOON);
    }
}

#[test]
#[ignore = "needs root"]
fn the_root_a_leader_or_a_leaf_dies_during_the_join() {
    Cluster::each(3, |cluster| {
        for victim in [0, 2, 3] {
            let ranks = start_in_order(&cluster.check(2, ""), 5);
            sleep(seconds(0.2));
            kill(ranks, victim, "during the join");
        }
    });
}

#[test]
#[ignore = "needs root"]
fn the_root_a_leader_or_a_leaf_dies_after_the_join() {
    Cluster::each(3, |cluster| {
        for victim in [0, 2, 3] {
            let ranks = start_in_order(&cluster.check(2, "--hold 30"), 6);
            ranks.iter().for_each(|rank| drop(rank.wait_for_line("holding")));
            kill(ranks, victim, "without closing the group");
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_computes_learns_of_a_death_and_later_calls_repeat_it() {
    let cluster = Cluster::new(3);
    let (ranks, victim) = cluster.join_with_process(&cluster.config(30.0));
    victim.signal(Signal::SIGKILL);
    for rank in &ranks {
        let first = rank.failure();
        assert_error(&first, Cause::PeerExited, "2", &[]);
        assert_eq!(rank.run(Group::barrier), Err(first.clone()));
        assert_eq!(rank.send(0, b"late"), Err(first));
    }
}
