//! What the other ranks say and do when one ends.

use std::os::unix::process::ExitStatusExt;

use rankwire_tests::{Host, Job, Lab, RunningJob, Signal};

use super::job;

/// Each rank's command waits for a file on its host, and then does what the file says.
const OBEY: &str =
    "echo ready; until [ -s /run/order$RANK ]; do sleep 0.05; done; . /run/order$RANK";

fn start(job: &Job) -> RunningJob {
    let running = job.spawn();
    running.iter().for_each(|rank| drop(rank.wait_for_line("ready")));
    running
}

fn order(host: &Host, rank: usize, script: &str) {
    host.write(&format!("/run/order{rank}"), script);
}

#[test]
#[ignore = "needs root"]
fn a_failed_command_is_named_with_how_it_ended_and_the_others_are_ended() {
    for (script, how) in
        [("exit 7", "sh exited with status 7"), ("kill -ABRT $$", "sh was killed by SIGABRT")]
    {
        let hosts = Lab::new().cluster(2);
        let running = start(&job(&hosts, 2, "node0", "--grace 0.1", OBEY));
        order(&hosts[1], 3, &format!("ulimit -c 0; {script}"));
        for rank in &running.wait()[..3] {
            assert!(rank.stderr.contains("rank 3 (node1, pid "), "{rank:?}");
            assert!(rank.stderr.contains(how), "{rank:?}");
            assert_eq!(rank.status.signal(), Some(Signal::SIGTERM as i32), "{rank:?}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_command_that_ignores_sigterm_is_killed_and_one_that_obeys_has_still_failed() {
    let hosts = Lab::new().cluster(1);
    let traps = "case $RANK in 0) trap '' TERM;; 1) trap 'exit 0' TERM;; esac";
    let running = start(&job(&hosts, 3, "node0", "--grace 0", &format!("{traps}; {OBEY}")));
    order(&hosts[0], 2, "exit 3");
    let statuses: Vec<_> =
        running.wait().iter().map(|r| (r.status.signal(), r.status.code())).collect();
    assert_eq!(statuses, [(Some(9), None), (None, Some(1)), (None, Some(3))]);
}

#[test]
#[ignore = "needs root"]
fn with_no_grace_a_killed_wrapper_is_named_and_the_command_goes_on() {
    let hosts = Lab::new().cluster(2);
    let mut running = start(&job(&hosts, 1, "node0", "--grace none", OBEY));
    running[0].signal(Signal::SIGKILL);
    let line = running[1].wait_for_line("[peer-exited]");
    assert!(line.contains("rank 0 (node0"), "{line}");
    order(&hosts[1], 1, "exit 0");
    running.remove(1).wait().assert_ok();
}

#[test]
#[ignore = "needs root"]
fn ranks_that_finish_first_disturb_nobody_and_a_later_failure_still_reaches_all() {
    let hosts = Lab::new().cluster(6);
    // The timeout is for the start, and passes while the commands run.
    let mut running = start(&job(&hosts, 1, "node0", "--grace 0 --timeout 4", OBEY));
    // Rank 0 is likely the hub of the join's tree, and the rest break the ring in two places.
    for rank in [4, 2, 1, 0] {
        order(&hosts[rank], rank, "exit 0");
        running.remove(rank).wait().assert_ok();
    }
    order(&hosts[5], 5, "sleep 5; exit 7");
    let ranks = running.wait();
    assert_eq!(ranks[1].status.code(), Some(7), "{ranks:?}");
    let lines: Vec<_> = ranks[0].stderr.lines().collect();
    assert!(matches!(lines[..], [line] if line.contains("rank 5 (node5")), "{ranks:?}");
}

#[test]
#[ignore = "needs root"]
fn a_failure_reaches_all_after_the_first_rank_of_every_host_has_finished() {
    let hosts = Lab::new().cluster(3);
    let mut running = start(&job(&hosts, 3, "node0", "--grace 0", OBEY));
    for rank in [6, 3, 0] {
        order(&hosts[rank / 3], rank, "exit 0");
        running.remove(rank).wait().assert_ok();
    }
    order(&hosts[2], 8, "exit 7");
    for rank in &running.wait()[..5] {
        assert!(rank.stderr.contains("rank 8 (node2"), "{rank:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_host_that_goes_silent_is_named_on_all_the_others() {
    let hosts = Lab::new().cluster(4);
    let job = job(&hosts, 3, "node0", "--grace 0", OBEY).env("RANKWIRE_LINK_TIMEOUT", "2");
    let running = start(&job);
    hosts[0].nic("eth0").cut();
    for rank in &running.wait()[3..] {
        assert!(
            rank.stderr.contains("[link-lost]") && rank.stderr.contains("rank 0 (node0"),
            "{rank:?}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_never_comes_is_named_and_no_command_starts() {
    let mut job = job(&Lab::new().cluster(3), 1, "node0", "--timeout 3", "echo started");
    job.ranks.pop();
    for rank in job.run() {
        assert_eq!((rank.status.code(), &*rank.stdout), (Some(1), ""), "{rank:?}");
        assert!(
            rank.stderr.contains("[missing-ranks]") && rank.stderr.contains("rank 2"),
            "{rank:?}"
        );
    }
}
