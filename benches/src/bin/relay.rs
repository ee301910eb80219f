//! What relaying costs a job whose hosts can reach only the root's port. Needs root.
//!
//! The ranks are threads on the lab's hosts, so the times leave out what starting processes takes.
#![allow(clippy::unwrap_used, reason = "a benchmark may panic")]

use std::sync::Barrier;
use std::thread::scope;
use std::time::{Duration, Instant};

use rankwire::{Config, Group, Result};
use rankwire_benches::{Cell, Report, Table, median, ratio};
use rankwire_tests::{Host, JOB_KEY, Lab};

const HOSTS: usize = 8;
const PER_HOST: usize = 8;
const RANKS: usize = HOSTS * PER_HOST;
const ROOT_PORT: u16 = 29400;
const ROUNDS: usize = 5;
const WARM_UP_CALLS: u32 = 20;
const CALLS: u32 = 200;
const BLOCK: usize = 64;

/// The times of one rank, or of a job's slowest.
#[derive(Clone, Copy, Default)]
struct Times {
    join: Duration,
    allgather: Duration,
}

fn main() {
    let [open, closed] = [(); 2].map(|()| Lab::new().cluster(HOSTS));
    for host in &closed {
        host.filter(
            "input",
            &format!("iifname eth0 tcp flags == syn tcp dport != {ROOT_PORT} drop"),
        );
    }
    let rounds = [(); ROUNDS].map(|()| [run_job(&open), run_job(&closed)]);
    let medians = |of: fn(Times) -> Duration| {
        [0, 1].map(|network| median(rounds.iter().map(|round| of(round[network]))))
    };

    let title = format!("{HOSTS} hosts x {PER_HOST} ranks, with only the root's port open");
    let mut table =
        Table::new(title, ["work", "open network", "one port", "ratio", "added, of 2 s"]);
    let [direct, relayed] = medians(|times| times.join);
    let added = ratio(relayed.saturating_sub(direct), Duration::from_secs(2));
    let cost = Cell::Ratio(ratio(relayed, direct));
    table.row(["join".into(), direct.into(), relayed.into(), cost, Cell::AtMost(added, 1.0)]);
    let [direct, relayed] = medians(|times| times.allgather);
    let cost = Cell::AtMost(ratio(relayed, direct), 2.0);
    table.row(["allgather, 64 B".into(), direct.into(), relayed.into(), cost, Cell::Empty]);
    Report::new("relay").add(table);
}

fn run_job(hosts: &[Host]) -> Times {
    let gate = &Barrier::new(RANKS);
    scope(|scope| {
        let start =
            |rank: usize| scope.spawn(move || hosts[rank / PER_HOST].run(|| run_rank(rank, gate)));
        let ranks: Vec<_> = (0..RANKS).map(start).collect();
        let mut slowest = Times::default();
        for rank in ranks {
            let times = rank.join().unwrap().unwrap_or_else(|error| panic!("{error}"));
            slowest.join = slowest.join.max(times.join);
            slowest.allgather = slowest.allgather.max(times.allgather);
        }
        slowest
    })
}

fn run_rank(rank: usize, gate: &Barrier) -> Result<Times> {
    let config = Config::isolated([("RANKWIRE_TIMEOUT", "20")]);
    let config = config.root(&format!("10.0.0.1:{ROOT_PORT}")).job_key(JOB_KEY);
    gate.wait();
    let started = Instant::now();
    let group = Group::join(&config, rank as u32, RANKS as u32)?;
    let join = started.elapsed();

    let mut blocks = vec![rank as u8; RANKS * BLOCK];
    (0..WARM_UP_CALLS).try_for_each(|_| group.allgather(&mut blocks))?;
    let started = Instant::now();
    (0..CALLS).try_for_each(|_| group.allgather(&mut blocks))?;
    let allgather = started.elapsed() / CALLS;
    assert!(blocks.iter().enumerate().all(|(at, &byte)| usize::from(byte) == at / BLOCK));
    group.barrier()?;
    group.close()?;
    Ok(Times { join, allgather })
}
