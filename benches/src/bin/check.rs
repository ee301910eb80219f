//! How long `rankwire check` takes, what it costs a host, and whether load makes it blame anyone.
//! Needs root.
//!
//! `check healthy [RUNS]` makes only the runs under load, and `check times` only the rest.
#![allow(clippy::unwrap_used, reason = "a benchmark may panic")]

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use rankwire_benches::{Cell, Report, Table, median, ratio};
use rankwire_tests::{Host, Job, Lab, Outcome, built};

const ROUNDS: usize = 3;
/// The command's default.
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() {
    built::command();
    let arguments: Vec<_> = env::args().skip(1).collect();
    let only = arguments.first().map(String::as_str);
    let mut report = Report::new("check");
    if only != Some("healthy") {
        report.add(times());
        report.add(work());
    }
    if only != Some("times") {
        report.add(under_load(arguments.get(1).map_or(100, |runs| runs.parse().unwrap())));
    }
}

fn cluster(count: usize, rails: u8) -> Vec<Host> {
    let lab = Lab::new();
    let hosts = lab.cluster(count);
    for rail in 0..rails {
        lab.add_rail(&hosts, rail);
    }
    hosts
}

/// Rank 0's outcome, and the time from the first rank's start to the last one's end.
fn check(hosts: &[Host], words: &str) -> (Outcome, Duration) {
    let job = Job::preflight(hosts, 1, &format!("--root 10.0.0.1:29500 {words}"));
    let started = Instant::now();
    let mut ranks = job.spawn().wait_within(TIMEOUT * 3);
    let elapsed = ranks.iter().map(|rank| rank.ended).max().unwrap() - started;
    (ranks.swap_remove(0), elapsed)
}

fn times() -> Table {
    let title = "From the first rank's start to the last rank's end, with one rank a host";
    let mut table = Table::new(title, ["cluster", "median", "allowed", "of that"]);
    let mut add = |name: &str, hosts: &[Host], words: &str, bad: &[&str], allowed: Duration| {
        let time = median((0..ROUNDS).map(|_| {
            let (first, time) = check(hosts, words);
            assert_eq!(first.json()["bad_hosts"], serde_json::json!(bad), "{first:?}");
            assert_eq!(first.status.success(), bad.is_empty(), "{first:?}");
            time
        }));
        table.row([
            name.into(),
            time.into(),
            allowed.into(),
            Cell::AtMost(ratio(time, allowed), 1.0),
        ]);
    };
    let hosts = cluster(128, 2);
    add("128 hosts, 2 rails", &hosts, "", &[], Duration::from_secs(5));
    hosts[40].nic("ib1").cut();
    hosts[90].filter("input", "iifname ib1 tcp flags == syn drop");
    add("the same, with two bad hosts", &hosts, "", &["node40", "node90"], TIMEOUT);

    let hosts = cluster(16, 2);
    add("16 hosts, 2 rails, --thorough", &hosts, "--thorough", &[], Duration::from_secs(30));
    hosts[5].nic("ib1").throttle("10mbit");
    add("the same, with a slow host", &hosts, "--thorough", &["node5"], Duration::from_secs(30));
    table
}

/// The kernel's own count, so it includes the group's links and the proxy's.
fn work() -> Table {
    let title = "TCP connections that a host opens during a check, with one rail";
    let mut table = Table::new(title, ["hosts", "median host", "busiest host"]);
    for count in [16, 32, 64, 128, 256] {
        let hosts = cluster(count, 0);
        check(&hosts, "--bytes 8").0.assert_ok();
        let mut opened: Vec<_> = hosts.iter().map(connections_opened).collect();
        opened.sort_unstable();
        table.row([count, opened[count / 2], opened[count - 1]].map(|n| Cell::Count(n as u64)));
    }
    table
}

fn connections_opened(host: &Host) -> usize {
    let counters = host.read("/proc/thread-self/net/snmp");
    let mut rows =
        counters.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    let mut columns = rows.next().unwrap().zip(rows.next().unwrap());
    columns.find(|(name, _)| *name == "ActiveOpens").unwrap().1.parse().unwrap()
}

fn under_load(runs: usize) -> Table {
    let spinners = 2 * thread::available_parallelism().unwrap().get();
    let title =
        format!("A healthy cluster of 8 hosts and 2 rails, beside {spinners} spinning threads");
    let mut table = Table::new(title, ["options", "runs", "median", "runs that failed or blamed"]);
    let hosts = cluster(8, 2);
    for host in &hosts {
        // The search of 28,000 ports would take most of the time, and 1,000 are as easily misjudged.
        host.sysctl("net.ipv4.ip_local_port_range", "40000 41000");
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..spinners {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        let measure = || {
            for words in ["--strict", "--strict --thorough"] {
                let outcomes: Vec<_> = (0..runs).map(|_| check(&hosts, words)).collect();
                let failed = outcomes.iter().filter(|(first, _)| !first.status.success());
                let failed = failed.inspect(|(first, _)| eprintln!("{}", first.message())).count();
                let time = median(outcomes.iter().map(|(_, time)| *time));
                table.row([
                    words.into(),
                    Cell::Count(runs as u64),
                    time.into(),
                    Cell::Count(failed as u64),
                ]);
            }
        };
        // The spinners must stop even if a run panics.
        let measured = std::panic::catch_unwind(std::panic::AssertUnwindSafe(measure));
        is_over.store(true, Ordering::Relaxed);
        measured.unwrap();
    });
    table
}
