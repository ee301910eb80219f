//! Whatever goes wrong, and whenever, every rank ends with the right bytes or a true cause.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use fastrand::Rng;
use rankwire_proto::error::Phase;
use rankwire_proto::group::Collective;
use rankwire_proto::{Cause, Result};
use rankwire_tests::sim::{Ending, Excuse, Fault, Group, Run, Scenario, Step, Trial, Verdict};

use crate::{MS, SECOND, assert_all_fail, blocks, failure, seeds};

/// Calls for a second.
async fn keep_calling(world: Group) -> Result<()> {
    for _ in 0..10 {
        world.barrier().await?;
        world.sleep(100 * MS).await;
    }
    Ok(())
}

#[track_caller]
fn assert_true_causes(seeds: &[u64]) {
    for &seed in seeds {
        let trial = Trial::new(seed);
        let run = trial.run();
        assert_eq!(trial.judge(&run), None, "{run}");
    }
}

/// The trial passes, and still meets the case for which it was picked.
#[track_caller]
fn assert_needs(seed: u64, excuse: Excuse) {
    let (run, verdicts) = judge_aloud(&Trial::new(seed));
    assert!(!verdicts.iter().any(Verdict::is_untrue), "{run}");
    assert!(verdicts.contains(&Verdict::Excused(excuse)), "{verdicts:?} in {run}");
}

/// Like `assert_true_causes`, for a trial with another network and other moments for its faults.
#[track_caller]
fn assert_true_variant(seed: u64, network: u64, faults: &[(Duration, Fault)]) {
    let mut trial = Trial::new(seed);
    (trial.scenario.seed, trial.scenario.faults) = (seed ^ network << 32, faults.to_vec());
    let run = trial.run();
    assert_eq!(trial.judge(&run), None, "{run}");
}

/// How many of 10,000 runs may need each excuse: a little over what docs/testing.md has measured.
fn ceiling(excuse: Excuse) -> u64 {
    match excuse {
        Excuse::OtherSide => 1250,
        Excuse::OwnError => 75,
        Excuse::SparedSubgroup => 35,
        Excuse::Rejected
        | Excuse::NoRelay
        | Excuse::BrokenLink
        | Excuse::FullSocket
        | Excuse::TreeGap
        | Excuse::TreeBlocked => 8,
        Excuse::Latecomer => 40,
        Excuse::SecondClaimant => 160,
        Excuse::BehindFault => 130,
        Excuse::JoinedApart => 115,
        Excuse::UnknownSender => 50,
    }
}

/// Runs a trial, and prints it if an error is untrue. Returns the verdicts that it got.
pub(crate) fn judge_aloud(trial: &Trial) -> (Run, BTreeSet<Verdict>) {
    let run = trial.run();
    let verdicts = trial.verdicts(&run);
    if let Some((process, verdict)) = verdicts.iter().find(|(_, verdict)| verdict.is_untrue()) {
        eprintln!("process {process} is {verdict:?} in {trial:?}: {run}");
    }
    (run, verdicts.into_iter().map(|(_, verdict)| verdict).collect())
}

/// A trial such as the `faults` fuzzer makes, with no coverage to guide it.
fn random_variant(seed: u64) -> Trial {
    let mut rng = Rng::with_seed(seed);
    let moments = [rng.u16(..), rng.u16(..)].map(Some);
    Trial::new(rng.u32(..).into()).vary(rng.u16(..), moments)
}

#[test]
fn a_rank_whose_link_is_reset_is_not_taken_for_dead() {
    for seed in [70_091_588, 70_251_848] {
        assert!(!judge_aloud(&random_variant(seed)).1.iter().any(Verdict::is_untrue));
    }
}

/// Rank 6's host is cut off for 3 s as it attaches.
#[test]
fn an_outage_as_a_leader_attaches_is_not_taken_for_its_exit() {
    assert_true_causes(&[70_288_618]);
}

/// Rank 3 aborts the world during a split, and leaves.
#[test]
fn a_receive_from_anyone_does_not_wait_for_a_rank_that_failed_in_the_split() {
    assert_true_causes(&[70_241_138]);
}

/// The job fills up and the root goes, but the top is stopped before any rank has joined.
#[test]
fn a_second_claimant_to_a_job_that_never_starts_is_told_that_it_may_be_one() {
    assert_needs(70_325_716, Excuse::SecondClaimant);
    let error = Trial::new(70_325_716).run().endings[2].error.clone().unwrap();
    assert!(error.to_string().contains("another process as this rank"), "{error}");
}

#[test]
fn the_same_faults_on_other_networks_and_at_other_moments() {
    let is_untrue =
        |&seed: &u64| judge_aloud(&random_variant(seed)).1.iter().any(Verdict::is_untrue);
    let untrue: Vec<u64> = seeds(1000).filter(is_untrue).collect();
    assert!(untrue.is_empty(), "these seeds end with an untrue cause: {untrue:?}");
}

#[test]
fn one_or_two_faults_at_random_moments() {
    let all = seeds(10_000);
    let count = all.end - all.start;
    let mut untrue = Vec::new();
    let mut seen = HashMap::<_, u32>::new();
    let mut runs_with = BTreeMap::<_, u64>::new();
    for seed in all {
        let (run, verdicts) = judge_aloud(&Trial::new(seed));
        if verdicts.iter().any(Verdict::is_untrue) {
            untrue.push(seed);
        }
        for verdict in verdicts {
            *runs_with.entry(verdict).or_default() += 1;
        }
        if let Some(error) = run.survivors().find_map(|(_, ending)| ending.error.as_ref()) {
            *seen.entry((error.cause, error.phase)).or_default() += 1;
        }
    }
    println!("runs with each verdict, of {count}: {runs_with:?}");
    assert!(untrue.is_empty(), "these seeds end with an untrue cause: {untrue:?}");
    if count < 10_000 {
        return;
    }
    for (verdict, runs) in runs_with {
        if let Verdict::Excused(excuse) = verdict {
            assert!(runs * 10_000 <= ceiling(excuse) * count, "{runs} runs need {excuse:?}");
        }
    }
    // The faults must land everywhere, or the runs prove little.
    let (join, call, dial) = (Some(Phase::Join), Some(Phase::Call), Some(Phase::Dial));
    let expected: [(Cause, &[_]); _] = [
        (Cause::PeerExited, &[join, call]),
        (Cause::PeerStalled, &[join, call]),
        (Cause::Aborted, &[join, call]),
        (Cause::MissingRanks, &[join]),
        (Cause::DuplicateRank, &[join]),
        (Cause::SizeMismatch, &[join]),
        (Cause::SettingsMismatch, &[join]),
        (Cause::CallMismatch, &[call]),
        (Cause::LinkLost, &[join, call]),
        (Cause::NoAnswer, &[dial]),
    ];
    for (cause, phases) in expected {
        let often = |phase: &Option<Phase>| seen.get(&(cause, *phase)) >= Some(&20);
        assert!(phases.iter().all(often), "{cause} is rare in {seen:?}");
    }
}

/// Without encryption, the bytes that a call gives may then be wrong.
#[test]
fn a_flipped_bit_never_hangs_or_panics() {
    let mut caught = 0;
    for seed in seeds(1000) {
        let scenario = Scenario::any_layout(seed, 6);
        let garble = Fault::Garble(seed as usize % scenario.launches.len(), seed as usize / 6 % 24);
        let run = scenario.with_fault(Duration::ZERO, garble).run(async |world| {
            let size = world.size();
            for len in [8, 140_000 / size as usize] {
                world.allgather(vec![0; len * size as usize]).await?;
                world.collective(Collective::Broadcast(0), vec![0; len]).await?;
                world.send((world.rank() + 1) % size, 0, vec![0; len * size as usize + 9]).await?;
                world.receive(None, 0).await?;
            }
            let part = world.split(Some(world.rank() as i32 % 2), 0).await?;
            let Some(part) = part else { return Ok(()) };
            part.collective(Collective::Alltoall, vec![0; part.size() as usize]).await.map(drop)
        });
        let noticed =
            |ending: &Ending| ending.error.as_ref().is_some_and(|e| e.cause == Cause::NotAPeer);
        caught += usize::from(run.endings.iter().any(noticed));
    }
    assert!(caught > 0);
}

/// Seeds past the first 10,000 that once ended in an echo, or blamed a healthy rank.
#[test]
fn rare_races() {
    assert_true_causes(&[
        19_636, 31_639, 49_596, 65_350, 96_535, 103_147, 115_373, 148_864, 187_768, 228_214,
        588_629, 605_564, 689_356, 58_608_455,
    ]);
}

/// A check-in passes its leader's word to the root; a follower dies at the join's deadline; a second
/// rank 0 loses the root; and a reset meets an outage.
#[test]
fn rare_races_in_the_join() {
    assert_true_causes(&[1_004_411, 1_018_986, 1_008_875, 1_014_711, 1_021_546]);
}

#[test]
fn a_send_to_a_rank_that_failed_in_the_split_names_the_first_cause() {
    assert_true_causes(&[70_049_681]);
}

#[test]
fn a_rank_that_has_closed_the_world_passes_its_failure_on() {
    assert_true_causes(&[263_369, 322_469, 406_511, 428_766, 438_559, 487_631]);
}

#[test]
fn no_answer_overtakes_a_death_that_is_in_doubt() {
    assert_true_causes(&[425_358]);
}

#[test]
fn a_closing_rank_has_left_the_groups_that_it_never_made() {
    assert_true_causes(&[214_849, 444_831]);
}

#[test]
fn a_rank_that_dies_as_it_closes_is_named_by_those_that_it_had_told() {
    assert_true_causes(&[80_181, 2_857_456]);
}

#[test]
fn a_peer_that_hangs_up_after_our_goodbye_has_not_died() {
    assert_true_causes(&[506_503, 506_534, 537_506, 547_076, 577_033, 617_921, 703_008]);
}

#[test]
fn a_rank_that_is_out_of_reach_is_not_said_to_have_left() {
    assert_true_causes(&[553_250]);
}

#[test]
fn a_rank_that_is_only_late_makes_the_right_call() {
    assert_true_causes(&[664_700, 692_866]);
}

#[test]
fn a_second_claimant_that_nobody_noticed_is_told_that_it_may_be_one() {
    let seeds = [296_357, 328_792, 341_076, 382_268, 591_327];
    assert_true_causes(&seeds);
    let mut told = 0;
    for seed in seeds {
        let run = Trial::new(seed).run();
        let left_out = run.endings.iter().find(|ending| ending.joined_at.is_none()).unwrap();
        let error = left_out.error.as_ref().unwrap();
        // With some seeds the two claimants never meet, and each tops a join of its own. With others
        // they meet in time to be named.
        if !matches!(error.cause, Cause::MissingRanks | Cause::DuplicateRank) {
            assert!(error.to_string().contains("another process as"), "{error}");
            told += 1;
        }
    }
    assert!(told > 0);
}

#[test]
fn a_rank_that_said_goodbye_first_leaves_a_gap() {
    assert_needs(547_186, Excuse::TreeGap);
}

#[test]
fn a_link_that_the_peer_never_saw_waits_for_the_tree() {
    assert_true_causes(&[714_288, 1_055_559, 1_116_241, 1_229_782]);
}

#[test]
fn an_outage_that_has_healed_is_not_blamed_for_a_stopped_parent() {
    assert_true_causes(&[2_792_394]);
}

#[test]
fn a_tree_that_is_blocked_for_good_brings_no_cause() {
    assert_needs(2_548_380, Excuse::TreeBlocked);
}

#[test]
fn a_firewall_and_a_lost_root_give_true_causes() {
    assert_true_causes(&[124_240]);
}

#[test]
fn any_killed_rank_of_256_is_named_by_all_at_once() {
    for seed in seeds(12) {
        // The first seeds kill the top, a leader and a leaf.
        let victim = [0, 8, 255].get(seed as usize).copied().unwrap_or(seed as usize * 37 % 256);
        let scenario = match seed {
            0..3 => Scenario::calm(blocks(32, 8)),
            _ => Scenario::new(seed, blocks(32, 8)),
        };
        let run = scenario.with_fault(150 * MS, Fault::Kill(victim, 0)).run(keep_calling);
        assert_all_fail(&run, Cause::PeerExited, &victim.to_string(), 250 * MS);
    }
}

#[test]
fn a_stopped_rank_is_named_at_the_deadline_and_in_warnings_before() {
    for seed in seeds(40) {
        let victim = seed as usize % 12;
        let scenario = Scenario::new(seed, blocks(4, 3));
        let run = scenario.with_fault(50 * MS, Fault::Stop(victim, None)).run(keep_calling);
        assert_all_fail(&run, Cause::PeerStalled, &victim.to_string(), 22 * SECOND);
        for (_, ending) in run.survivors() {
            let named: Vec<_> = ending.warnings.iter().map(|w| w.ranks.to_string()).collect();
            assert_eq!(named, [victim.to_string()], "{run}");
        }
    }
}

#[test]
fn a_host_that_drops_off_is_a_lost_link_on_both_sides() {
    for seed in seeds(40) {
        let scenario = Scenario::new(seed, blocks(4, 3));
        let run = scenario.with_fault(50 * MS, Fault::Cut(seed as u32 % 4, None)).run(keep_calling);
        for ending in &run.endings {
            assert_eq!(ending.error.as_ref().map(|e| e.cause), Some(Cause::LinkLost), "{run}");
            assert!((8 * SECOND..10 * SECOND).contains(&ending.finished_at.unwrap()), "{run}");
        }
    }
}

#[test]
fn a_stopped_rank_whose_link_is_reset_is_still_only_stalled() {
    let scenario = Scenario::calm(0..2)
        .with_fault(50 * MS, Fault::Stop(1, None))
        .with_fault(60 * MS, Fault::Reset(0));
    let run = scenario.run(keep_calling);
    assert_all_fail(&run, Cause::PeerStalled, "1", 22 * SECOND);
    assert!(run.endings[0].finished_at > Some(20 * SECOND), "{run}");
}

#[test]
fn a_long_outage_harms_nothing_while_no_call_waits() {
    let scenario =
        Scenario::new(1, blocks(3, 2)).with_fault(SECOND, Fault::Cut(1, Some(30 * SECOND)));
    let run = scenario.run(async |world| {
        world.sleep(28 * SECOND).await;
        world.barrier().await
    });
    run.assert_ok();
}

#[test]
fn a_stop_during_close_is_named_by_those_that_it_holds_up() {
    let scenario = Scenario::new(1, 0..3).with_fault(10 * MS, Fault::Stop(2, None));
    let run = scenario.run(async |world| {
        world.sleep(20 * MS).await;
        world.send(2, 0, vec![0; 200_000]).await
    });
    assert_all_fail(&run, Cause::PeerStalled, "2", SECOND);
    assert_eq!(run.endings[0].error.as_ref().unwrap().phase, Some(Phase::Close));
}

#[test]
fn a_stall_behind_a_receive_from_anyone_names_the_idle_rank() {
    for seed in seeds(20) {
        let run = Scenario::new(seed, blocks(3, 2)).run(async |world| {
            world.sleep(30 * SECOND * u32::from(world.rank() == 3)).await;
            Step::Gather(4, 8).play(&world, 0).await?;
            world.barrier().await
        });
        assert_all_fail(&run, Cause::PeerStalled, "3", 31 * SECOND);
    }
}

#[test]
fn ranks_that_wait_for_each_other_are_told_of_the_deadlock() {
    let run = Scenario::new(1, 0..3).run(async |world| {
        let stalled =
            failure(world.receive(Some((world.rank() + 1) % 3), 0).await, Cause::PeerStalled);
        assert!(stalled.to_string().contains("deadlock"), "{stalled}");
        Ok(())
    });
    run.assert_ok();
}

#[test]
fn a_rank_that_exits_over_a_subgroup_leaves_its_reason_with_the_rest() {
    let run = Scenario::calm(0..3).run(async |world| {
        if world.rank() == 1 {
            let pair = world.subset(&[1, 2])?;
            pair.node().abort(pair.id, "out of memory");
        } else {
            let error = failure(world.barrier().await, Cause::PeerExited);
            assert!(error.to_string().contains("out of memory"), "{error}");
        }
        Ok(())
    });
    run.assert_ok();
}

#[test]
fn a_failed_group_does_not_cut_short_what_a_healthy_one_has_sent() {
    for seed in seeds(10) {
        let stop = Fault::Stop(3, Some(2 * SECOND));
        let run = Scenario::new(seed, blocks(3, 2)).with_fault(SECOND, stop).run(async |world| {
            world.node().abort(world.id, "it starts afresh");
            let healthy = world.shrink(&[]).await?;
            world.sleep(2 * SECOND - world.now()).await;
            if world.rank() != 3 {
                return healthy.send(3, 0, vec![7; 100]).await;
            }
            for from in [0, 1, 2, 4, 5] {
                assert_eq!(healthy.receive(Some(from), 0).await?.1, [7; 100]);
            }
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn a_rank_that_was_stopped_does_not_blame_itself() {
    // In some of these it wakes while its peer still remembers having had no answer from it.
    for stopped in (1_000..1_600).step_by(50) {
        let stop = Fault::Stop(0, Some(stopped * MS));
        let run = Scenario::new(1, 0..3).with_fault(9_950 * MS, stop).run(async |world| {
            world.receive(Some([1, 0, 1][world.rank() as usize]), 0).await.map(drop)
        });
        let warning = run.endings[0].warnings.first().expect("a warning");
        assert!(!warning.ranks.contains(0), "{warning}");
    }
}

#[test]
fn a_closing_rank_that_drops_a_message_tells_its_receiver_why() {
    let mut trial = Trial::new(0xe0_1314);
    trial.scenario.seed ^= 0x8809 << 32;
    let run = trial.run();
    assert_eq!(trial.judge(&run), None, "{run}");
}

#[test]
fn a_close_that_finds_its_receiver_gone_reports_why_it_went() {
    assert_true_variant(
        0xa4c47c15,
        0xea58,
        &[(Duration::from_micros(8_397), Fault::Stop(1, None))],
    );
}

#[test]
fn a_kill_among_the_last_writes_counts_as_one() {
    assert_true_variant(0x797acb8c, 0xb4f, &[(Duration::ZERO, Fault::Kill(0, 19))]);
}

/// This does without the judge, which takes a rank's word for what it had heard.
#[test]
fn a_failure_passes_through_a_rank_that_is_closing() {
    for (fault, cause) in
        [(Fault::Kill(2, 0), Cause::PeerExited), (Fault::Abort(2), Cause::Aborted)]
    {
        let run = Scenario::calm(0..4).with_fault(50 * MS, fault).run(async |world| {
            match world.rank() {
                // The top of the tree, whose close waits for rank 3.
                0 => world.send(3, 0, vec![0; 200_000]).await,
                rank => {
                    world.sleep(SECOND).await;
                    world.receive(Some(if rank == 1 { 3 } else { 1 }), 0).await.map(drop)
                }
            }
        });
        for ending in [&run.endings[1], &run.endings[3]] {
            let named = ending.error.as_ref().map(|error| (error.cause, error.ranks.to_string()));
            assert_eq!(named, Some((cause, "2".into())), "{run}");
        }
    }
}
