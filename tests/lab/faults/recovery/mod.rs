//! The recovery loop of the docs, in real processes that are killed at random on a lossy network.

mod documented;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fs, thread};

use fastrand::Rng;
use rankwire::Result;
use rankwire_tests::sim::{pattern, seeds};

use super::*;

/// The file whose coming tells the ranks to finish. It is set in a rank's process.
const STOP_FILE: &str = "TEST_STOP_FILE";
/// Pushed messages, and one that waits at its sender.
const SIZES: [usize; 4] = [0, 8, 3_000, 140_000];
/// Runs spend their time waiting for retransmissions, so many fit side by side.
const AT_ONCE: usize = 12;

#[test]
fn the_docs_show_the_loop_that_is_tested() {
    let code = include_str!("documented.rs").replace("pub(crate) ", "");
    assert!(include_str!("../../../../docs/recovery.md").contains(&code));
}

#[test]
#[ignore = "needs root"]
fn survivors_of_random_kills_agree_and_lose_no_message() {
    if let Some(stop_file) = env::var_os(STOP_FILE) {
        return rank(Path::new(&stop_file)).unwrap_or_else(|error| panic!("{error}"));
    }
    let (test, seeds) = (thread::current(), seeds(AT_ONCE as u64));
    let (next, checked) = (AtomicU64::new(seeds.start), AtomicU64::new(0));
    scope(|scope| {
        for _ in 0..AT_ONCE {
            scope.spawn(|| {
                while let Some(seed) =
                    Some(next.fetch_add(1, Ordering::Relaxed)).filter(|it| *it < seeds.end)
                {
                    checked.fetch_add(trial(seed, test.name().unwrap()), Ordering::Relaxed);
                }
            });
        }
    });
    println!("{checked:?} acknowledged batches of messages were all delivered");
}

/// Returns how many acknowledged batches it found delivered.
fn trial(seed: u64, test: &str) -> u64 {
    let (mut rng, folder) = (Rng::with_seed(seed), tempfile::tempdir().unwrap());
    let (hosts, stop_file) = (Lab::new().cluster(3), folder.path().join("stop"));
    let program = |rank: usize, _| {
        Program::new(env::current_exe().unwrap())
            .words(&format!("--include-ignored --nocapture --exact {test}"))
            .env(STOP_FILE, &stop_file)
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", "6")
    };
    let job = Job::new(&hosts, 2, program).env("RANKWIRE_JOB_KEY", JOB_KEY);
    let mut ranks: Vec<_> = job.ranks.iter().map(|rank| Some(rank.spawn())).collect();
    ranks.iter().flatten().for_each(|rank| drop(rank.wait_for_line("joined")));
    for host in &hosts {
        // Backing off without end makes a few runs last minutes. Older kernels lack the setting.
        host.sh("sysctl -qew net.ipv4.tcp_rto_max_ms=1000");
        host.filter("input", "iifname eth0 numgen random mod 100 < 20 drop");
    }
    let mut victim = rng.usize(..6);
    for _ in 0..rng.u8(1..=3) {
        sleep(Duration::from_millis(rng.u64(..[5, 300, 2_000][rng.clone().usize(..3)])));
        if let Some(rank) = ranks[victim].take() {
            rank.signal(Signal::SIGKILL);
            rank.wait();
        }
        victim = (victim + [1, rng.usize(..6)][rng.usize(..2)]) % 6;
    }
    fs::write(&stop_file, "").unwrap();

    let survivors: Vec<usize> = (0..6).filter(|&rank| ranks[rank].is_some()).collect();
    let outcomes: Vec<_> =
        ranks.into_iter().flatten().map(|it| it.wait_within(seconds(150.0))).collect();
    let lines = |outcome: &Outcome, word: &str| -> Vec<String> {
        outcome.stdout.lines().filter_map(|line| Some(line.strip_prefix(word)?.into())).collect()
    };
    let all = |word| BTreeSet::from_iter(outcomes.iter().flat_map(|outcome| lines(outcome, word)));
    for outcome in &outcomes {
        let groups = lines(outcome, "group ");
        assert_eq!(outcome.status.code(), Some(0), "seed {seed}: {outcomes:#?}");
        assert_eq!(groups, lines(&outcomes[0], "group "), "seed {seed}: {outcomes:#?}");
        assert_eq!(groups.last(), Some(&format!("{survivors:?}")), "seed {seed}: {outcomes:#?}");
    }
    let owed = &all("closed ") & &all("receiving ");
    assert!(!owed.is_empty() && owed.is_subset(&all("received ")), "seed {seed}: {outcomes:#?}");
    owed.len() as u64
}

fn rank(stop_file: &Path) -> Result<()> {
    let config = Config::new().root("10.0.0.1:29500").timeout(Some(seconds(60.0)));
    let world = Group::from_launcher(&config)?;
    let first = world.split(0, 0)?.unwrap();
    println!("\njoined");
    let (mut members, mut number) = (Vec::new(), 0);
    documented::run(first, |group| {
        let now: Vec<u32> = (0..group.size()).map(|rank| group.world_rank(rank).unwrap()).collect();
        if now != members {
            println!("group {now:?}");
            (members, number) = (now, 0);
        }
        number += 1;
        step(group, &format!("{members:?} step {number}"), stop_file.exists())
    })?;
    // The world has failed, and is closed last. The process then ends at once.
    let _ = world.close();
    Ok(())
}

/// Returns whether every rank wants to stop.
fn step(group: &Group, name: &str, wants_to_stop: bool) -> Result<bool> {
    let mut votes = vec![u8::from(wants_to_stop); group.size() as usize];
    group.allgather(&mut votes)?;
    let odd: Vec<u32> = (1..group.size()).step_by(2).collect();
    if odd.contains(&group.rank()) {
        group.among(&odd)?.barrier()?;
    }
    let pair = group.split((group.rank() % group.size().div_ceil(2)) as i32, 0)?.unwrap();
    group.barrier()?;
    if pair.size() == 2 {
        pass_messages(&pair, &format!("{name} to {}", pair.world_rank(1)?))?;
    }
    Ok(!votes.contains(&0))
}

fn pass_messages(pair: &Group, name: &str) -> Result<()> {
    let message = |len: usize| pattern([len as u64; 3], len);
    if pair.rank() == 0 {
        SIZES.iter().try_for_each(|&len| pair.send(1, 0, &message(len)))?;
        pair.close()?;
        println!("closed {name}");
    } else {
        println!("receiving {name}");
        for len in SIZES {
            assert!(pair.recv_vec(None, 0)?.1 == message(len), "wrong bytes");
        }
        println!("received {name}");
    }
    Ok(())
}
