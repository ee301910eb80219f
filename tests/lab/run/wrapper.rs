//! The command behaves under `rankwire run` as it does without.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::killpg;
use nix::unistd::Pid;
use rankwire_tests::{Host, Lab, Process, Program, Signal, built, wait_until};

use super::wrapped;

const ONE_RANK: &str = "--rank 0 --nranks 1";
/// Starts a child, and an orphan in a session of its own. Prints their pids and its own.
const FAMILY: &str = "sleep 600 & child=$!; orphan=$(setsid sleep 600 >/dev/null & echo $!)
                      echo $$ $child $orphan pids";

fn host() -> Host {
    Lab::new().cluster(1).remove(0)
}

/// It leads a process group of its own.
fn one_rank(host: &Host, script: &str) -> Program {
    wrapped(ONE_RANK, script).under("setsid").on(host)
}

fn signal_group(process: &Process, signal: Signal) {
    killpg(Pid::from_raw(process.pid().cast_signed()), signal).unwrap();
}

fn pids(process: &Process) -> Vec<u32> {
    process.wait_for_line("pids").split(' ').filter_map(|word| word.parse().ok()).collect()
}

/// `None` for a process that has ended.
fn state(pid: u32) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit(") ").next()?.chars().next().filter(|&state| state != 'Z')
}

#[test]
#[ignore = "needs root"]
fn input_output_descriptors_and_status_are_the_commands() {
    let host = host();
    let outcome = one_rank(&host, "cat; echo said >&2; exit 42").stdin("input").run();
    assert_eq!((outcome.status.code(), &*outcome.stdout), (Some(42), "input"));
    assert!(outcome.stderr.ends_with("\nsaid\n"), "{outcome:?}");

    // A launcher's descriptor gets through, and none of ours. Nor does a mask or an ignored signal.
    let look = ["ls /proc/self/fd", "grep -E ^Sig(Blk|Ign) /proc/self/status"];
    for (look, ranks) in look.into_iter().flat_map(|look| [(look, ONE_RANK), (look, "")]) {
        let launcher = host.program("bash").args(["-c", "trap '' HUP CHLD; exec \"$@\" 7<&0", "-"]);
        let run = launcher.clone().arg(built::command()).arg("run").words(ranks).words(look);
        assert_eq!(run.run().assert_ok().stdout, launcher.words(look).run().stdout);
    }
}

#[test]
#[ignore = "needs root"]
fn it_dies_of_the_commands_signal_and_has_a_shells_status_for_no_command() {
    let host = host();
    for signal in [Signal::SIGSEGV as i32, Signal::SIGKILL as i32, Signal::SIGPIPE as i32, 40] {
        let outcome = one_rank(&host, &format!("ulimit -c 0; kill -{signal} $$")).run();
        assert_eq!(outcome.status.signal(), Some(signal), "{outcome:?}");
    }
    for ranks in [ONE_RANK, ""] {
        for (program, status) in [("no-such-program", 127), ("/etc/hosts", 126)] {
            let outcome = host.program(built::command()).arg("run").words(ranks).arg(program).run();
            assert_eq!(outcome.status.code(), Some(status), "{outcome:?}");
            assert!(outcome.stderr.contains(&format!("{program} could not be started")));
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_signal_reaches_the_command_once_whether_sent_to_us_or_to_our_group() {
    let script = "trap 'echo USR1' USR1; trap 'echo USR2' USR2; trap 'exit 5' TERM; echo ready
                  (trap '' USR1 USR2; echo asleep; exec sleep 600) & while :; do wait; done";
    let host = host();
    let process = one_rank(&host, script).spawn();
    process.wait_for_line("asleep");
    process.signal(Signal::SIGUSR1);
    process.wait_for_line("USR1");
    // Stopped, the wrapper could pass its copy on only after the command has handled the group's.
    process.signal(Signal::SIGSTOP);
    signal_group(&process, Signal::SIGUSR2);
    process.wait_for_line("USR2");
    process.signal(Signal::SIGCONT);
    process.signal(Signal::SIGTERM);
    let outcome = process.wait();
    assert_eq!((outcome.status.code(), &*outcome.stdout), (Some(5), "ready\nasleep\nUSR1\nUSR2\n"));
}

#[test]
#[ignore = "needs root"]
fn nothing_is_left_however_it_is_killed() {
    let host = host();
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        for kill in [Process::signal, signal_group] {
            let process = one_rank(&host, &format!("{FAMILY}; wait")).spawn();
            let pids = pids(&process);
            assert!(pids.len() == 3 && pids.iter().all(|&pid| state(pid).is_some()));
            kill(&process, signal);
            assert_eq!(process.wait().status.signal(), Some(signal as i32));
            wait_until("all have ended", || pids.iter().all(|&pid| state(pid).is_none()));
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_command_that_ends_by_itself_may_leave_a_daemon() {
    let host = host();
    let process = one_rank(&host, FAMILY).spawn();
    let daemon = pids(&process)[2];
    process.wait().assert_ok();
    assert!(state(daemon).is_some());
}

#[test]
#[ignore = "needs root and Python"]
fn a_shell_on_a_terminal_can_suspend_resume_and_interrupt_it() {
    const TYPIST: &str = r#"
import os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execvpe("bash", ["bash", "--norc", "-i"], {**os.environ, "PS1": "prompt>"})
def type_until(keys, text):
    os.write(terminal, keys.encode())
    seen = b""
    while text.encode() not in seen:
        seen += os.read(terminal, 4096)
    print(seen, flush=True)
command = "echo rea''dy; while read line; do echo got-$line; done"
type_until(f"{sys.argv[1]} run --rank 0 --nranks 1 -- sh -c '{command}'\n", "ready")
type_until("one\n", "got-one")
type_until("\x1a", "Stopped")
type_until("bg; wait; echo wai''ted\n", "waited")
type_until("fg\n", "done")
type_until("two\n", "got-two")
type_until("\x03", "prompt>")
type_until("echo status-$?\n", "status-130")
"#;
    host().program("python3").args(["-c", TYPIST]).arg(built::command()).run().assert_ok();
}
