//! A long job in the lab: random calls from several threads of every rank, among signals and
//! strangers. It fails on any error or wrong byte, and if descriptors, threads or memory pile up.

mod calls;

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use fastrand::Rng;
use rankwire::{Config, Group, Result};
use rankwire_benches::{Cell, Report, Table};
use rankwire_tests::{Host, JOB_KEY, Lab, Strangers, Usage, rain_signals};

use self::calls::{Tally, call};

const HOSTS: usize = 3;
const RANKS_PER_HOST: usize = 2;
const NRANKS: usize = HOSTS * RANKS_PER_HOST;
const THREADS_PER_RANK: u64 = 3;
/// The job pauses this many times, so that what it holds can be compared.
const STRETCHES: u32 = 10;
const CALLS_BETWEEN_CLOCKS: usize = 5;
/// Queues and tables grow to their high-water marks, and each rank remembers the groups that it closed.
const HEAP_SLACK: usize = 8 << 20;

#[derive(Parser)]
struct Args {
    /// How long to run
    #[arg(long, default_value_t = 10.0)]
    seconds: f64,
    /// Decides the calls
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() {
    let Args { seconds, seed } = Args::parse();
    let (hosts, tally, mut rng) =
        (Lab::new().cluster(HOSTS), Tally::default(), Rng::with_seed(seed));
    let headers = ["time", "calls", "MiB checked", "wrong bytes", "signals", "strangers"];
    let held = ["heap KiB", "resident KiB", "descriptors", "threads"];
    let mut table = Table::new("Soak, with totals so far", headers.into_iter().chain(held));

    let (before, started) = (Usage::now(), Instant::now());
    let worlds = [false, true].map(|encrypt| join(&hosts, encrypt));
    let (mut signals, mut strangers, mut usages) = (0, 0, Vec::new());
    for _ in 0..STRETCHES {
        let until = Instant::now() + Duration::from_secs_f64(seconds) / STRETCHES;
        let seed = rng.u64(..);
        let (callers, showers) = rain_signals(|| run(&hosts, &worlds, seed, until, &tally));
        (signals, strangers) = (signals + showers, strangers + callers);
        // By then the listeners have seen the strangers go.
        thread::sleep(Duration::from_millis(100));
        let usage = Usage::now();
        let Usage { heap, resident, descriptors, threads } = usage;
        let [calls, bytes, wrong] =
            [&tally.calls, &tally.bytes, &tally.wrong_bytes].map(|n| n.load(Relaxed) as usize);
        let counts = [calls, bytes >> 20, wrong, signals, strangers];
        let counts = counts.into_iter().chain([heap >> 10, resident >> 10, descriptors, threads]);
        table.row(
            [started.elapsed().into()].into_iter().chain(counts.map(|n| Cell::Count(n as u64))),
        );
        usages.push(usage);
    }
    Report::new("soak").add(table);

    drop(worlds);
    let (first, last, after) = (usages[0], usages[usages.len() - 1], Usage::now());
    assert_eq!(tally.wrong_bytes.load(Relaxed), 0, "wrong bytes");
    assert!(last.heap <= first.heap + HEAP_SLACK, "the heap grows");
    assert_eq!((after.descriptors, after.threads), (before.descriptors, before.threads));
}

/// Every rank of one job.
fn join(hosts: &[Host], encrypt: bool) -> Vec<Group> {
    let config = Config::isolated::<&str, &str>([]).root("10.0.0.1:29500").job_key(JOB_KEY);
    let config = config.encrypt(encrypt).timeout(Some(Duration::from_secs(120)));
    let start = |rank: usize| {
        let config = config.clone();
        hosts[rank / RANKS_PER_HOST].spawn(move || Group::join(&config, rank as u32, NRANKS as u32))
    };
    let threads: Vec<_> = (0..NRANKS).map(start).collect();
    threads.into_iter().map(|thread| thread.join().expect("no panic").expect("a join")).collect()
}

/// One stretch. Gives how many strangers called.
fn run(hosts: &[Host], worlds: &[Vec<Group>], seed: u64, until: Instant, tally: &Tally) -> usize {
    thread::scope(|scope| {
        for (rank, world) in worlds.iter().flat_map(|world| world.iter().enumerate()) {
            // A rank's sockets are made by whichever thread calls, so each must be on its host.
            let host = &hosts[rank / RANKS_PER_HOST];
            let work = move || work(world, seed, until, tally).expect("a call");
            scope.spawn(move || host.run(work));
        }
        let mut callers = 0;
        for at in (0..HOSTS).cycle().take_while(|_| Instant::now() < until) {
            let strangers = Strangers::at(&hosts[at], [10, 0, 0, 1 + at as u8], 1);
            let held = [strangers.stay_silent(20), strangers.send_garbage(5)];
            callers += strangers.come_and_go() + held.iter().map(Vec::len).sum::<usize>();
            thread::sleep(Duration::from_secs(1).min(until - Instant::now()));
        }
        callers
    })
}

/// Each thread has a group of its own, over the links that all share.
fn work(world: &Group, seed: u64, until: Instant, tally: &Tally) -> Result<()> {
    thread::scope(|scope| {
        for lane in 0..THREADS_PER_RANK {
            let group = world.split(0, 0)?.expect("a rank with a colour has a group");
            let (mut rng, mut is_over) = (Rng::with_seed(seed ^ lane), [0]);
            scope.spawn(move || {
                while is_over == [0] {
                    (0..CALLS_BETWEEN_CLOCKS)
                        .try_for_each(|_| call(&group, rng.u64(..), tally))
                        .expect("a call");
                    is_over = [u8::from(Instant::now() >= until)];
                    group.broadcast(0, &mut is_over).expect("a broadcast");
                }
            });
        }
        Ok(())
    })
}
