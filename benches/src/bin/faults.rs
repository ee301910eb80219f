//! How soon failures are reported, and what a waiting rank costs. Needs root, for the lab.
#![allow(clippy::unwrap_used, reason = "a benchmark may panic")]

use std::thread::{scope, sleep};
use std::time::{Duration, Instant, SystemTime};

use nix::sys::signal::Signal;
use rankwire::{Cause, Config, Group};
use rankwire_benches::{Cell, Report, Table, median, ratio, time};
use rankwire_tests::{Host, JOB_KEY, Job, Lab, Process, Program};

const HOSTS: usize = 32;
const PER_HOST: usize = 8;
const ROUNDS: usize = 3;
const ROOT: &str = "10.0.0.1:29500";
const WATCHED: Duration = Duration::from_secs(4);

fn main() {
    if let Ok(place) = std::env::var("FAULTS_RANK") {
        let (rank, nranks) = place.split_once('/').unwrap();
        return be_rank(rank.parse().unwrap(), nranks.parse().unwrap());
    }
    let hosts = Lab::new().cluster(HOSTS);
    let mut report = Report::new("faults");
    report.add(deaths(&hosts));
    report.add(aborts(&hosts[..4]));
    report.add(waiting(&hosts[..4]));
}

/// Waits in a barrier that the last rank never makes, and prints when and how that ends.
fn be_rank(rank: u32, nranks: u32) {
    let group = Group::join(&Config::new().root(ROOT), rank, nranks).unwrap();
    group.barrier().unwrap();
    println!("waiting");
    let result =
        if rank + 1 == nranks { group.recv_vec(None, 0).map(drop) } else { group.barrier() };
    let (error, at) = (result.unwrap_err(), wall_clock());
    println!("failed {} {} {}", at.as_micros(), error.cause, error.ranks);
}

fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

fn job(hosts: &[Host], per_host: usize) -> Job {
    let program = Program::new(std::env::current_exe().unwrap());
    Job::new(hosts, per_host, |rank, nranks| {
        program.clone().env("FAULTS_RANK", format!("{rank}/{nranks}"))
    })
}

/// Starts each host's first rank before the others, so that it leads the host.
fn start(job: &Job, per_host: usize) -> Vec<Process> {
    let mut ranks: Vec<Option<Process>> = job.ranks.iter().map(|_| None).collect();
    for leaders in [true, false] {
        for rank in (0..ranks.len()).filter(|rank| rank.is_multiple_of(per_host) == leaders) {
            ranks[rank] = Some(job.ranks[rank].spawn());
        }
        sleep(Duration::from_millis(200));
    }
    ranks.into_iter().flatten().collect()
}

fn await_all(ranks: &[Process]) {
    ranks.iter().for_each(|rank| drop(rank.wait_for_line("waiting")));
}

fn deaths(hosts: &[Host]) -> Table {
    let title =
        format!("From SIGKILL until the other ranks name it: {HOSTS} hosts x {PER_HOST} ranks");
    let mut table = Table::new(title, ["killed", "median rank", "last rank", "of 1 s"]);
    for (name, victim) in
        [("a leaf", 20 * PER_HOST + 3), ("a host's leader", 20 * PER_HOST), ("the root", 0)]
    {
        let rounds = [(); ROUNDS].map(|()| kill(hosts, victim));
        let last = *rounds.iter().flatten().max().unwrap();
        let share = Cell::AtMost(ratio(last, Duration::from_secs(1)), 1.0);
        table.row([name.into(), median(rounds.concat()).into(), last.into(), share]);
    }
    table
}

fn kill(hosts: &[Host], victim: usize) -> Vec<Duration> {
    let mut ranks = start(&job(hosts, PER_HOST), PER_HOST);
    await_all(&ranks);
    let (process, killed) = (ranks.remove(victim), wall_clock());
    process.signal(Signal::SIGKILL);
    let delay = |rank: Process| {
        let outcome = rank.wait();
        let words: Vec<_> = outcome.stdout.split_whitespace().collect();
        assert_eq!(words[3..], ["peer-exited", &victim.to_string()], "{outcome:?}");
        Duration::from_micros(words[2].parse().unwrap()) - killed
    };
    ranks.into_iter().map(delay).collect()
}

fn aborts(hosts: &[Host]) -> Table {
    let title =
        "From abort until the call has returned and the group is closed, with all peers stopped";
    let mut table = Table::new(title, ["call", "call returns", "closed", "of 100 ms"]);
    type Call = fn(&Group) -> rankwire::Result<()>;
    let calls: [(&str, Call); 3] = [
        ("barrier", Group::barrier),
        ("recv", |group| group.recv_vec(1, 0).map(drop)),
        ("send of 256 MiB", |group| {
            group.send(1, 0, &vec![0; 256 << 20]).and_then(|()| group.barrier())
        }),
    ];
    for (name, call) in calls {
        let rounds = [(); ROUNDS].map(|()| abort(hosts, call));
        let [returned, closed] =
            [0, 1].map(|at| rounds.iter().map(|round| round[at]).max().unwrap());
        let share = Cell::AtMost(ratio(closed, Duration::from_millis(100)), 1.0);
        table.row([name.into(), returned.into(), closed.into(), share]);
    }
    table
}

fn abort(hosts: &[Host], call: fn(&Group) -> rankwire::Result<()>) -> [Duration; 2] {
    let peers = Job { ranks: job(hosts, 1).ranks.split_off(1) }.spawn();
    let config = Config::new().root(ROOT).job_key(JOB_KEY);
    hosts[0].run(move || {
        let group = Group::join(&config, 0, hosts.len() as u32).unwrap();
        group.barrier().unwrap();
        await_all(&peers);
        peers.iter().for_each(|peer| peer.signal(Signal::SIGSTOP));
        let returned = scope(|scope| {
            let caller = scope.spawn(|| (call(&group).unwrap_err(), Instant::now()));
            sleep(Duration::from_millis(700));
            let aborted = Instant::now();
            group.abort("a benchmark");
            let (error, ended) = caller.join().unwrap();
            assert_eq!(error.cause, Cause::Aborted);
            ended - aborted
        });
        [returned, returned + time(|| group.close())]
    })
}

fn waiting(hosts: &[Host]) -> Table {
    let title = format!("CPU time of the busiest rank over {WATCHED:?} of waiting");
    let mut table = Table::new(title, ["waiting", "CPU time", "of 1% of a core"]);
    let mut add = |name: &str, ranks: &[Process]| {
        sleep(Duration::from_secs(1));
        let before: Vec<_> = ranks.iter().map(cpu_time).collect();
        sleep(WATCHED);
        let most =
            ranks.iter().zip(before).map(|(rank, before)| cpu_time(rank).saturating_sub(before));
        let most = most.max().unwrap();
        table.row([name.into(), most.into(), Cell::AtMost(100.0 * ratio(most, WATCHED), 1.0)]);
    };
    let mut job = job(hosts, PER_HOST);
    let ranks = start(&job, PER_HOST);
    await_all(&ranks);
    add("in a barrier", &ranks);
    hosts[1].nic("eth0").cut();
    add("in a barrier, with a host cut off", &ranks);
    hosts[1].nic("eth0").restore();
    drop(ranks);

    job.ranks.pop();
    add("for a missing rank", &job.spawn());
    job.ranks = job.ranks.split_off(1);
    add("for the root to start", &job.spawn());
    table
}

fn cpu_time(process: &Process) -> Duration {
    assert!(process.is_running(), "{}", process.stderr());
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap();
    let nanoseconds = threads.filter_map(|thread| {
        let stat = std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        stat.split(' ').next()?.parse::<u64>().ok()
    });
    Duration::from_nanos(nanoseconds.reduce(|a, b| a + b).expect("the kernel has schedstat"))
}
