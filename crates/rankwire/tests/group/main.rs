//! Groups whose ranks are threads of this process, on real Unix sockets and loopback.
#![allow(clippy::unwrap_used, reason = "in a test, a panic is the report")]

mod arguments;
mod calls;
mod closing;
mod endings;
mod lent;
mod proxy;
mod served_store;
mod store;
mod subgroups;
mod threads;

use std::time::Duration;

use rankwire::{Config, Group, UniqueId};

fn config() -> Config {
    Config::isolated::<&str, &str>([]).interfaces("lo").timeout(Some(Duration::from_secs(20)))
}

/// Runs `rank` on a thread for each of `nranks`, and returns what each gave.
fn each_rank<T: Send>(nranks: u32, rank: impl Fn(u32) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let rank = &rank;
        let threads: Vec<_> = (0..nranks).map(|number| scope.spawn(move || rank(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn job_with<T: Send>(config: &Config, nranks: u32, rank: impl Fn(Group) -> T + Sync) -> Vec<T> {
    let id = UniqueId::new(config).unwrap();
    each_rank(nranks, |number| rank(Group::init(config, &id, number, nranks).unwrap()))
}

fn job<T: Send>(nranks: u32, rank: impl Fn(Group) -> T + Sync) -> Vec<T> {
    job_with(&config(), nranks, rank)
}

/// Bytes that differ by seed and by place.
fn pattern(seed: u32, len: usize) -> Vec<u8> {
    // A prime period, so that no chunk or block repeats another.
    let period: Vec<u8> = (0..251).map(|i| (i * 7 + seed * 37 + 1) as u8).collect();
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}
