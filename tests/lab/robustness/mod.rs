//! Whole jobs among strangers, signals, forks and restarts, at their limits, and with the wrong key.

mod admission;
mod encryption;
mod limits;
mod process;
mod restarts;
mod strangers;

use std::thread;
use std::time::Duration;

use rankwire::{Cause, Config, Error, Group, UniqueId};
use rankwire_tests::sim::pattern;
use rankwire_tests::{Host, JOB_KEY, Job, Lab, Process, Signal, Strangers};

const ROOT: &str = "10.0.0.1:29500";
const ROOT_IP: [u8; 4] = [10, 0, 0, 1];
/// The root, the name that a host's ranks meet at, and the rank's Unix name, TCP port and status.
const RANK_ZEROS_LISTENERS: usize = 5;

fn patient() -> Config {
    Config::isolated::<&str, &str>([]).timeout(Some(Duration::from_secs(30)))
}

/// For ranks that meet at [`ROOT`].
fn at_root() -> Config {
    patient().root(ROOT).job_key(JOB_KEY)
}

/// `rankwire check` at [`ROOT`], with more words.
fn check(hosts: &[Host], per_host: usize, words: &str) -> Job {
    Job::check(hosts, per_host, &format!("--root {ROOT} {words}")).env("RANKWIRE_LOG", "info")
}

fn start(job: &Job, ranks: impl IntoIterator<Item = usize>) -> Vec<Process> {
    ranks.into_iter().map(|rank| job.ranks[rank].spawn()).collect()
}

fn assert_all_ok(ranks: impl IntoIterator<Item = Process>) {
    ranks.into_iter().for_each(|rank| _ = rank.wait().assert_ok());
}

/// Runs `rank` on a thread for each of `nranks`.
fn each_rank<T: Send>(nranks: u32, rank: impl Fn(u32) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let rank = &rank;
        let threads: Vec<_> = (0..nranks).map(|number| scope.spawn(move || rank(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// As [`each_rank`], with the first `per_host` on the first host, and so on.
fn on_hosts<T: Send>(hosts: &[Host], per_host: u32, rank: impl Fn(u32) -> T + Sync) -> Vec<T> {
    let nranks = hosts.len() as u32 * per_host;
    each_rank(nranks, |number| hosts[(number / per_host) as usize].run(|| rank(number)))
}

/// A job of threads on this machine's loopback.
fn local_job<T: Send>(nranks: u32, rank: impl Fn(Group) -> T + Sync) -> Vec<T> {
    let config = patient().interfaces("lo");
    let id = UniqueId::new(&config).unwrap();
    each_rank(nranks, |number| rank(Group::init(&config, &id, number, nranks).unwrap()))
}

/// An allgather of `len` bytes a rank that depend on `round`, with every byte checked.
fn exchange(group: &Group, round: u64, len: usize) {
    let block = |rank: u32| pattern([round, rank.into(), 0], len);
    let mut all = vec![0; len * group.size() as usize];
    all[group.rank() as usize * len..][..len].copy_from_slice(&block(group.rank()));
    group.allgather(&mut all).unwrap();
    assert!(all.chunks(len).zip(0..).all(|(got, rank)| got == block(rank)), "wrong bytes");
}

#[track_caller]
fn assert_says(error: &Error, cause: Cause, text: &str) {
    assert!(error.cause == cause && error.to_string().contains(text), "{error}");
}
