//! Whole jobs that meet a fault: each must survive it, or name its cause on every rank.

mod calls;
mod capture;
mod causes_page;
mod closing;
mod deaths;
mod join;
mod liveness;
mod memory;
mod recovery;
mod resources;
mod root_path;
mod status;
mod suspension;

use std::net::{IpAddr, SocketAddr};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rankwire::{Cause, Config, Error, Group, RankSet, Request, SocketType};
use rankwire_tests::{
    Host, JOB_KEY, Job, Lab, Outcome, Process, Program, RunningJob, built, wait_until,
};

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

    /// Every rank, in this process. The first host tops the tree, and the first rank of each host
    /// leads it.
    fn join(&self, per_host: usize, config: &Config) -> Vec<Member> {
        self.join_first(self.hosts.len() * per_host, per_host, config, || ())
    }

    /// One rank a host, of which the last is a `check` that has made its first barrier.
    fn join_with_process(&self, config: &Config) -> (Vec<Member>, Process) {
        let (last, mut process) = (self.hosts.len() - 1, None);
        let start_last = || process = Some(self.check(1, "").ranks[last].spawn());
        let ranks = self.join_first(last, 1, config, start_last);
        barrier(&ranks);
        (ranks, process.unwrap())
    }

    fn join_first(
        &self,
        count: usize,
        per_host: usize,
        config: &Config,
        start_rest: impl FnOnce(),
    ) -> Vec<Member> {
        let nranks = (self.hosts.len() * per_host) as u32;
        let start = |rank: usize| {
            let host = &self.hosts[rank / per_host];
            let request = host.run(|| Group::ijoin(config, rank as u32, nranks)).unwrap();
            if rank == 0 {
                wait_until("rank 0 has reached its root", || self.root_has_a_link());
            }
            (host, request)
        };
        let requests: Vec<_> = (0..count).map(start).collect();
        start_rest();
        let finish = |(host, mut request): (&Host, Request<Group>)| Member {
            host: host.clone(),
            group: host.run(move || request.wait()).unwrap(),
        };
        requests.into_iter().map(finish).collect()
    }

    fn root_has_a_link(&self) -> bool {
        let table = if self.is_ipv6 { "tcp6" } else { "tcp" };
        let established = format!(":{ROOT_PORT:04X} 01 ");
        self.hosts[0].read(&format!("/proc/thread-self/net/{table}")).contains(&established)
    }
}

/// A rank in this process. Any call may open sockets, so each is made inside its host.
struct Member {
    host: Host,
    group: Group,
}

impl Member {
    fn run<T: Send>(&self, call: impl FnOnce(&Group) -> T + Send) -> T {
        self.host.run(|| call(&self.group))
    }

    fn send(&self, to: u32, bytes: &[u8]) -> Result<(), Error> {
        self.run(|group| group.send(to, 0, bytes))
    }

    fn recv(&self, from: u32) -> Result<Vec<u8>, Error> {
        self.run(|group| Ok(group.recv_vec(from, 0)?.1))
    }

    fn listener_of(&self, rank: u32) -> SocketAddr {
        self.group.party(rank).unwrap().address.unwrap()
    }

    /// Returns the address that the connection was made to. It panics if that is relayed.
    fn connect(&self, to: u32) -> Result<SocketAddr, Error> {
        self.run(|group| Ok(group.connect(to, SocketType::PROXY)?.peer_addr().unwrap()))
    }

    /// Makes a connection that must be relayed, and returns the finding that says why.
    fn connect_by_relay(&self, to: u32) -> Error {
        self.run(|group| {
            assert_eq!(group.connect(to, SocketType::PROXY).unwrap().peer_addr(), None);
            group.findings().pop().unwrap()
        })
    }

    /// Waits, with no call that blocks, until the group has failed.
    fn failure(&self) -> Error {
        self.run(|group| {
            wait_until("the failure is known", || group.check().is_err());
            group.check().unwrap_err()
        })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.run(Group::close);
    }
}

/// Makes a call on every rank at once.
fn on_all<T: Send>(ranks: &[Member], call: impl Fn(&Group) -> T + Sync) -> Vec<T> {
    scope(|scope| {
        let threads: Vec<_> = ranks.iter().map(|rank| scope.spawn(|| rank.run(&call))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn barrier(ranks: &[Member]) {
    on_all(ranks, Group::barrier).into_iter().for_each(Result::unwrap);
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

/// Asserts that every process has succeeded, and that one has a finding of this cause with these texts.
#[track_caller]
fn assert_survives(outcomes: &[Outcome], cause: &str, texts: &[&str]) {
    let findings: Vec<_> = outcomes.iter().flat_map(|it| it.assert_ok().findings(cause)).collect();
    let has_texts = |finding: &String| texts.iter().all(|text| finding.contains(text));
    assert!(findings.iter().any(has_texts), "expected {cause} with {texts:?} in {findings:?}");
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
