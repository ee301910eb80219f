//! Links that are reset, and hosts that cannot dial each other.

use std::collections::BTreeMap;

use rankwire_tests::sim::{Trial, Verdict};

use crate::faults::judge_aloud;
use crate::seeds;

#[test]
fn with_resets_alone_every_job_succeeds_on_any_network() {
    let has_failed = |&seed: &u64| {
        let trial = Trial::with_resets(seed);
        let run = trial.run();
        let has_failed = run.endings.iter().any(|ending| ending.error.is_some());
        if has_failed {
            eprintln!("{trial:?} has failed: {run}");
        }
        has_failed
    };
    let failed: Vec<u64> = seeds(3000).filter(has_failed).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn a_relay_that_leaves_or_dies_gives_the_right_bytes_or_a_true_cause() {
    let (mut untrue, mut runs_with) = (Vec::new(), BTreeMap::<Verdict, u64>::new());
    for seed in seeds(3000) {
        let (_, verdicts) = judge_aloud(&Trial::with_lost_relay(seed));
        if verdicts.iter().any(Verdict::is_untrue) {
            untrue.push(seed);
        }
        for verdict in verdicts {
            *runs_with.entry(verdict).or_default() += 1;
        }
    }
    println!("runs with each verdict: {runs_with:?}");
    assert!(untrue.is_empty(), "these seeds end with an untrue cause: {untrue:?}");
}
