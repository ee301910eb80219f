//! Whole jobs that meet a fault: each must survive it, or name its cause on every rank.

mod calls;
mod capture;
mod causes_page;
mod deaths;
mod join;
mod liveness;
mod resources;
mod root_path;
mod status;

use std::net::{IpAddr, SocketAddr};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rankwire::{Cause, Config, Error, Group, RankSet};
use rankwire_tests::{Host, JOB_KEY, Job, Lab, Outcome, Process, RunningJob, built, wait_until};

const ROOT_PORT: u16 = 29500;
/// What "at once" may take on a machine that runs other tests too. A benchmark has the real figures.
const SOON: Duration = Duration::from_secs(5);

/// Hosts of one address family on one switch.
struct Cluster {
    hosts: Vec<Host>,
    is_ipv6: bool,
}

impl Cluster {
    fn new(hosts: usize) -> Cluster {
        Cluster::of(Lab::new().cluster(hosts), false)
    }

    fn of(hosts: Vec<Host>, is_ipv6: bool) -> Cluster {
        // Before any clock starts.
        built::command();
        Cluster { hosts, is_ipv6 }
    }

    /// Runs `test` for IPv4 and for IPv6, side by side.
    fn each(hosts: usize, test: impl Fn(Cluster) + Sync) {
        scope(|scope| {
            scope.spawn(|| test(Cluster::of(Lab::new().cluster_v6(hosts), true)));
            test(Cluster::new(hosts));
        });
    }

    fn ip(&self, host: usize) -> IpAddr {
        let prefix = if self.is_ipv6 { "fd00::" } else { "10.0.0." };
        format!("{prefix}{}", host + 1).parse().unwrap()
    }

    /// The family, as nftables calls it.
    fn family(&self) -> &'static str {
        if self.is_ipv6 { "ip6" } else { "ip" }
    }

    fn root(&self) -> SocketAddr {
        (self.ip(0), ROOT_PORT).into()
    }

    fn check(&self, per_host: usize, words: &str) -> Job {
        Job::check(&self.hosts, per_host, &format!("--root {} {words}", self.root()))
            .env("RANKWIRE_LOG", "info")
    }

    fn config(&self, timeout: f64) -> Config {
        Config::isolated([("RANKWIRE_JOB_KEY", JOB_KEY)])
            .root(&self.root().to_string())
            .timeout(Some(Duration::from_secs_f64(timeout)))
    }

    /// Every rank's group, in this process. The first host tops the tree, and the first rank of
    /// each host leads it.
    fn join(&self, per_host: usize, config: &Config) -> Vec<Group> {
        let nranks = self.hosts.len() * per_host;
        let start = |rank: usize| {
            let request = self.hosts[rank / per_host]
                .run(|| Group::ijoin(config, rank as u32, nranks as u32));
            if rank == 0 {
                wait_until("rank 0 has reached its root", || self.links_to_root() > 0);
            }
            request.unwrap()
        };
        let requests: Vec<_> = (0..nranks).map(start).collect();
        requests.into_iter().map(|mut request| request.wait().unwrap()).collect()
    }

    /// Makes a call on every rank at once, each from its own host.
    fn on_all<T: Send>(&self, groups: &[Group], call: impl Fn(&Group) -> T + Sync) -> Vec<T> {
        let (per_host, call) = (groups[0].size() as usize / self.hosts.len(), &call);
        scope(|scope| {
            let start = |group| {
                let host = &self.hosts[Group::rank(group) as usize / per_host];
                scope.spawn(move || host.run(|| call(group)))
            };
            let threads: Vec<_> = groups.iter().map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    fn links_to_root(&self) -> usize {
        self.hosts[0]
            .sh(&format!("ss -Htn state established 'sport = {ROOT_PORT}'"))
            .lines()
            .count()
    }
}

/// Starts a check with `--hold`, and returns once every rank is in its barriers.
fn holding(job: &Job) -> RunningJob {
    let running = job.spawn();
    running.iter().for_each(|rank| drop(rank.wait_for_line("holding")));
    running
}

/// Starts one rank, and returns once it has a link to its host's leader or to the root.
fn start_linked(job: &Job, rank: usize) -> Process {
    let process = job.ranks[rank].spawn();
    process.wait_for_line("has a link to");
    process
}

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// Asserts a process's cause, the ranks that it names, and pieces of its message.
#[track_caller]
fn assert_fails(outcome: &Outcome, cause: &str, ranks: &str, texts: &[&str]) -> Error {
    outcome.assert_cause(cause);
    let error: Error = serde_json::from_value(outcome.json()["diagnosis"].take()).unwrap();
    assert_error(&error, error.cause, ranks, texts);
    error
}

#[track_caller]
fn assert_error(error: &Error, cause: Cause, ranks: &str, texts: &[&str]) {
    let message = error.to_string();
    println!("{message}");
    assert_eq!((error.cause, RankSet::to_string(&error.ranks).as_str()), (cause, ranks), "{error}");
    for text in texts {
        assert!(message.contains(text), "expected {text:?} in {message}");
    }
    assert!(error.likely.is_some() || error.advice.is_some() || cause == Cause::Aborted, "{error}");
}
