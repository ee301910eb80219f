//! Links that are reset, and hosts that cannot dial each other.

use std::collections::BTreeMap;

use rankwire_proto::Cause;
use rankwire_tests::sim::{Fault, Root, Scenario, Trial, Verdict, lend};

use crate::faults::judge_aloud;
use crate::{MS, SECOND, assert_all_fail, blocks, seeds};

/// Only the root can be dialled.
fn one_port(hosts: u32, each: u32) -> Scenario {
    let mut scenario = Scenario::calm(blocks(hosts, each));
    for launch in &mut scenario.launches {
        launch.unreachable = true;
    }
    scenario
}

#[test]
fn a_stopped_receiver_neither_fills_its_relay_nor_delays_another_pair() {
    let scenario = one_port(4, 1).with_fault(2 * SECOND + MS, Fault::Stop(2, None));
    let run = scenario.run(async |world| {
        world.sleep(2 * SECOND - world.now()).await;
        match world.rank() {
            1 => {
                world.node().send(world.id, 2, 0, lend(vec![7; 64 << 20]))?;
                world.sleep(SECOND).await;
                world.send(3, 0, vec![7; 200_000]).await?;
                world.sleep(SECOND).await;
                world.node().abort(world.id, "the test is over");
            }
            2 => drop(world.receive(Some(1), 0).await?),
            3 => {
                world.receive(Some(1), 0).await?;
                assert!(world.now() < 3 * SECOND + 5 * MS, "it took until {:?}", world.now());
            }
            _ => {}
        }
        Ok(())
    });
    assert_eq!(run.endings[3].error, None, "{run}");
    // The relay reads all that comes, so its NIC's count bounds what it holds.
    assert!((500_000..2 << 20).contains(&run.busiest_nic), "{} bytes", run.busiest_nic);
}

#[test]
fn a_killed_rank_is_named_in_time_though_no_host_can_be_dialled() {
    for (each, root) in [(1, Root::InRankZero), (1, Root::Apart), (2, Root::InRankZero)] {
        for victim in 0..4 * each as usize {
            let scenario = Scenario { root, ..one_port(4, each) };
            let run = scenario.with_fault(2 * SECOND, Fault::Kill(victim, 0)).run(async |world| {
                loop {
                    world.barrier().await?;
                    world.sleep(10 * MS).await;
                }
            });
            let is_follower = victim % each as usize > 0;
            let limit = if is_follower { 100 * MS } else { SECOND };
            assert_all_fail(&run, Cause::PeerExited, &victim.to_string(), 2 * SECOND + limit);
        }
    }
}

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
    let failed: Vec<u64> = seeds(1000).filter(has_failed).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn a_relay_that_leaves_or_dies_gives_the_right_bytes_or_a_true_cause() {
    let (mut untrue, mut runs_with) = (Vec::new(), BTreeMap::<Verdict, u64>::new());
    for seed in seeds(1000) {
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

/// An expected failure. A burst of resets swallows the reply to a leader's new dial, and the root
/// gives the leader up before its kernel has noticed.
#[test]
fn a_reset_in_the_handshake_of_a_new_dial_can_still_lose_the_root() {
    let run = Trial::with_resets(114_745).run();
    assert_eq!(run.endings[0].error.as_ref().map(|error| error.cause), Some(Cause::LinkLost));
}

/// Expected failures: after a rank has left or died, these name one that is healthy, or none.
#[test]
fn the_loss_of_a_relay_can_still_give_an_untrue_cause() {
    for seed in [106_855, 121_183, 131_124, 138_570, 147_149, 180_485] {
        let trial = Trial::with_lost_relay(seed);
        assert!(trial.judge(&trial.run()).is_some(), "seed {seed} is mended, or has shifted");
    }
}
