//! Ranks that come early or leave early, and jobs that follow each other at one address.

use std::sync::Barrier;

use super::*;

#[test]
#[ignore = "needs root"]
fn ranks_may_start_long_before_the_root() {
    let hosts = Lab::new().cluster(2);
    let job = check(&hosts, 2, "");
    // Rank 1 then leads the host of a root that is not there yet.
    let early = start(&job, (1..4).rev());
    thread::sleep(Duration::from_secs(3));
    assert_all_ok(start(&job, [0]).into_iter().chain(early));
}

#[test]
#[ignore = "needs root"]
fn a_job_is_killed_and_restarted_on_its_port_fifty_times() {
    let hosts = Lab::new().cluster(2);
    let job = check(&hosts, 2, "--bytes 8 --hold 60");
    for round in 0..50 {
        let running = job.spawn();
        // Every other job dies at some point of its start, and the rest once they run.
        match round % 2 {
            0 => thread::sleep(Duration::from_millis(round / 2)),
            _ => running.iter().for_each(|rank| _ = rank.wait_for_line("holding")),
        }
        running.iter().for_each(|rank| rank.signal(Signal::SIGKILL));
        for rank in running.wait() {
            assert!(!rank.stdout.contains("port-in-use"), "{rank:?}");
        }
    }
    check(&hosts, 2, "").run_ok();
}

#[test]
#[ignore = "needs root"]
fn groups_are_made_back_to_back_at_one_address() {
    on_hosts(&Lab::new().cluster(3), 2, |rank| {
        let mut kept = Vec::new();
        for round in 0..60 {
            let group = Group::join(&at_root(), rank, 6).unwrap();
            // Without a call in between, a fast rank is in the next join while others are in this.
            match round % 3 {
                0 => group.close().unwrap(),
                1 => exchange(&group, round, 100),
                _ => kept.push((round, group)),
            }
        }
        kept.iter().for_each(|(round, group)| exchange(group, *round, 100));
    });
}

#[test]
#[ignore = "needs root"]
fn rank_zero_leaves_straight_after_its_last_call_while_the_others_are_slow() {
    let hosts = Lab::new().cluster(3);
    for len in [0, 8, 3 << 20] {
        let (sent, joined) = (pattern([0; 3], len), Barrier::new(6));
        on_hosts(&hosts, 2, |rank| {
            let group = Group::join(&at_root(), rank, 6).unwrap();
            joined.wait();
            let mut barrier = group.ibarrier().unwrap();
            if rank == 0 {
                barrier.wait().unwrap();
                group.broadcast(0, &mut sent.clone()).unwrap();
                return group.close().unwrap();
            }
            thread::sleep(Duration::from_millis(40) * rank);
            barrier.wait().unwrap();
            let mut got = vec![0; len];
            group.broadcast(0, &mut got).unwrap();
            assert!(got == sent);
            group.close().unwrap();
        });
    }
}
