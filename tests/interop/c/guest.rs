//! The log, forks and memory limits, with a C program as the host. A call that blocks is a hang.

use std::os::unix::process::ExitStatusExt;

use rankwire_tests::{Lab, Outcome};

use super::{C99, Installed, SHARED};

fn run<const N: usize>(tests: [&str; N]) -> [Outcome; N] {
    let (installed, lab) = (Installed::get(), Lab::new());
    let name = format!("guest-{}", tests[0]);
    let program = installed.build(&name, C99, "tests/c/guest/main.c", SHARED);
    let program = lab.cluster(1)[0].program(program);
    tests.map(|test| program.clone().arg(test).run())
}

#[test]
#[ignore = "needs root"]
fn the_log_holds_up_no_call_and_raises_no_sigpipe() {
    for outcome in run(["full-pipe", "closed-pipe", "stuck-sink"]) {
        outcome.assert_ok();
    }
}

#[test]
#[ignore = "needs root"]
fn what_is_logged_just_before_the_end_is_not_lost() {
    let [killed, exited] = run(["warning-then-kill", "notes-then-exit"]);
    assert!(
        killed.status.signal() == Some(9) && killed.stderr.contains(" WARN RANKWIRE_KEY"),
        "{killed:?}"
    );
    assert!(exited.assert_ok().stdout.contains("rank 1"), "{exited:?}");
}

#[test]
#[ignore = "needs root"]
fn a_forked_child_inherits_no_held_lock() {
    run(["forks"])[0].assert_ok();
}

#[test]
#[ignore = "needs root"]
fn a_polled_dial_outlasts_a_suspension_and_still_times_out() {
    run(["polled-dial"])[0].assert_ok();
}

#[test]
#[ignore = "needs root"]
fn a_call_with_no_memory_fails_alone() {
    run(["no-memory"])[0].assert_ok();
}
