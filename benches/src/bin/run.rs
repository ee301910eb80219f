//! What `rankwire run` adds to a job's start, and how soon it names a killed rank. Needs root.
//!
//! The ranks wait at a gate and write to one log, so the times leave out what it takes this program
//! to start 256 processes.
#![allow(clippy::unwrap_used, reason = "a benchmark may panic")]

use std::io::{BufRead, BufReader, Lines, PipeReader, Write, pipe};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rankwire_benches::{Cell, Report, Table, median, ratio, time};
use rankwire_tests::{Host, Job, Lab, Program, RunningJob, built};

const HOSTS: usize = 32;
const PER_HOST: usize = 8;
const RANKS: usize = HOSTS * PER_HOST;
const ROUNDS: usize = 3;

type Log = Lines<BufReader<PipeReader>>;

/// A job whose ranks write to one log, as they do under a launcher.
struct Launch {
    ranks: RunningJob,
    log: Log,
    /// From the word to go until the last command had started.
    start: Duration,
    /// Each command's first line, with its rank and its pid.
    lines: Vec<String>,
}

fn main() {
    built::command();
    let lab = Lab::new();
    let hosts = lab.cluster(HOSTS);
    let mut report = Report::new("run");
    let title =
        format!("From the launch until the last command runs: {HOSTS} hosts x {PER_HOST} ranks");
    let mut starts = Table::new(title, ["network", "bare", "under run", "added", "of 0.5 s"]);
    add_start(&mut starts, "healthy", &hosts);
    report.add(deaths(&hosts));
    for (host, last) in hosts.iter().zip(1..) {
        host.add_nic("ib0", lab.cluster_switch(), &[&format!("10.9.0.{last}/24")]).cut();
    }
    add_start(&mut starts, "ib0 is dead", &hosts);
    report.add(starts);
}

fn add_start(table: &mut Table, network: &str, hosts: &[Host]) {
    let rounds =
        [(); ROUNDS].map(|()| [false, true].map(|wrapped| Launch::new(hosts, wrapped).start));
    let [bare, wrapped] = [0, 1].map(|at| median(rounds.iter().map(|round| round[at])));
    let added = wrapped.saturating_sub(bare);
    let share = Cell::AtMost(ratio(added, Duration::from_millis(500)), 1.0);
    table.row([network.into(), bare.into(), wrapped.into(), added.into(), share]);
}

fn deaths(hosts: &[Host]) -> Table {
    let title = "From SIGKILL until the last of the other ranks has named it";
    let mut table = Table::new(title, ["killed", "median round", "worst round", "of 1 s"]);
    let leaf = 20 * PER_HOST + 3;
    for (name, victim, wrapper) in [
        ("a command", leaf, false),
        ("rank 0's command", 0, false),
        ("a wrapper", leaf, true),
        ("rank 0's wrapper", 0, true),
    ] {
        let rounds = [(); ROUNDS].map(|()| Launch::new(hosts, true).kill(victim, wrapper));
        let worst = *rounds.iter().max().unwrap();
        let share = Cell::AtMost(ratio(worst, Duration::from_secs(1)), 1.0);
        table.row([name.into(), median(rounds).into(), worst.into(), share]);
    }
    table
}

impl Launch {
    fn new(hosts: &[Host], wrapped: bool) -> Self {
        let ((log, log_end), (gate_end, mut gate)) = (pipe().unwrap(), pipe().unwrap());
        let path = |fd: &dyn AsRawFd| format!("/proc/{}/fd/{}", std::process::id(), fd.as_raw_fd());
        let (to_log, from_gate) = (path(&log_end), path(&gate_end));
        let wait = format!("exec >{to_log} 2>&1; echo waiting; read go <{from_gate}; exec \"$@\"");
        let job = Job::new(hosts, PER_HOST, |rank, nranks| {
            let mut program = Program::new("sh").args(["-c", &wait, "sh"]).idle_stdin();
            if wrapped {
                program = program.arg(built::command()).words("run --root 10.0.0.1 --timeout 30");
                program = program.words(&format!("--rank {rank} --nranks {nranks} --"));
            }
            program.args(["sh", "-c", &format!("echo started {rank} $$; read end")])
        });
        let (ranks, mut log) = (job.spawn(), BufReader::new(log).lines());
        read_lines(&mut log, RANKS, "waiting");
        // The log now ends if the ranks do.
        drop(log_end);

        let launched = Instant::now();
        gate.write_all(&[b'\n'; RANKS]).unwrap();
        let lines = read_lines(&mut log, RANKS, "started ");
        Self { start: launched.elapsed(), ranks, log, lines }
    }

    /// Kills `victim`'s wrapper or its command. Returns how long the other ranks take to name it.
    fn kill(mut self, victim: usize, wrapper: bool) -> Duration {
        let prefix = format!("started {victim} ");
        let command = self.lines.iter().find_map(|line| line.strip_prefix(&prefix)).unwrap();
        let pid = if wrapper { self.ranks[victim].pid() } else { command.parse().unwrap() };
        time(|| {
            kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL).unwrap();
            let lines = read_lines(&mut self.log, RANKS - 1, "ends its command in");
            let name = format!("rankwire: rank {victim} (");
            assert!(lines.iter().all(|line| line.starts_with(&name)), "{lines:?}");
        })
    }
}

/// The next `count` lines that hold `text`.
fn read_lines(log: &mut Log, count: usize, text: &str) -> Vec<String> {
    let lines =
        log.map(Result::unwrap).inspect(|line| assert!(!line.starts_with("error"), "{line}"));
    let lines: Vec<_> = lines.filter(|line| line.contains(text)).take(count).collect();
    assert_eq!(lines.len(), count, "the ranks have ended");
    lines
}
