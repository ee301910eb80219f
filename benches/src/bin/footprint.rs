//! What a rank costs in memory and descriptors, in a job of 4,096 real processes.

use std::io::{BufRead, BufReader, Read, pipe};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, fs};

use rankwire::{Config, Group, Result};
use rankwire_benches::{Cell, Report, Table};
use rankwire_tests::Lab;

const NRANKS: usize = 4096;
const HOSTS: [usize; 2] = [128, 1];
const MOST_KIB: f64 = 1024.0;

/// What a process holds: anonymous memory in KiB, and descriptors.
type Usage = [u64; 2];

fn main() -> Result<()> {
    if let Some(rank) = env::args().nth(1).and_then(|rank| rank.parse().ok()) {
        return run_rank(rank);
    }
    let headers = ["hosts", "join", "median KiB", "most KiB", "of 1 MiB", "median fds", "most fds"];
    let mut table = Table::new(format!("{NRANKS} processes: what a join adds to each"), headers);
    for hosts in HOSTS {
        let (join, usages) = run_job(hosts);
        let [memory, fds] = [0, 1].map(|column| {
            let mut values: Vec<u64> = usages.iter().map(|usage| usage[column]).collect();
            values.sort_unstable();
            [values[NRANKS / 2], values[NRANKS - 1]]
        });
        let share = Cell::AtMost(memory[1] as f64 / MOST_KIB, 1.0);
        let cells = [Cell::Count(hosts as u64), join.into()].into_iter();
        table.row(cells.chain(memory.map(Cell::Count)).chain([share]).chain(fds.map(Cell::Count)));
    }
    Report::new("footprint").add(table);
    Ok(())
}

/// The time from the start signal until every rank has joined, and what each rank then holds.
fn run_job(count: usize) -> (Duration, Vec<Usage>) {
    let lab = Lab::new();
    let hosts = lab.cluster(count);
    let (gate, start) = pipe().expect("a pipe");
    let (reports, report) = pipe().expect("a pipe");
    let spawn = |rank: usize| {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("footprint").arg(rank.to_string()).env_clear();
        command.stdin(gate.try_clone()?).stdout(report.try_clone()?).spawn()
    };
    let ranks: Vec<Child> = (0..NRANKS)
        .map(|rank| hosts[rank * count / NRANKS].run(|| spawn(rank)).expect("a process"))
        .collect();
    drop(report);

    let mut lines = BufReader::new(reports).lines().map(|line| line.expect("a line"));
    assert_eq!(lines.by_ref().take(NRANKS).count(), NRANKS, "a rank did not start");
    let started = Instant::now();
    drop(start);
    let (mut joined, mut usages) = (Duration::ZERO, Vec::new());
    for line in lines {
        match serde_json::from_str(&line).expect("a rank's report") {
            None => joined = started.elapsed(),
            Some(usage) => usages.push(usage),
        }
    }
    for mut rank in ranks {
        assert!(rank.wait().expect("a child").success(), "a rank failed");
    }
    (joined, usages)
}

fn run_rank(rank: u32) -> Result<()> {
    println!("ready");
    let _ = std::io::stdin().read(&mut [0]);
    let before = usage();
    let config = Config::new().root("10.0.0.1:29500").job_key("footprint");
    let group = Group::join(&config, rank, NRANKS as u32)?;
    println!("null");
    group.barrier()?;
    let after = usage();
    println!("{:?}", [0, 1].map(|column| after[column] - before[column]));
    group.barrier()?;
    group.close()
}

fn usage() -> Usage {
    let status = fs::read_to_string("/proc/self/status").expect("procfs");
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
    let kib = line.and_then(|line| line.split_whitespace().next()?.parse().ok());
    [kib.expect("RssAnon"), fs::read_dir("/proc/self/fd").expect("procfs").count() as u64]
}
