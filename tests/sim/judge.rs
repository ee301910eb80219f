//! The judge itself, and the rare kinds of untrue error that it has found.

use std::time::Duration;

use fastrand::Rng;
use rankwire_proto::{Cause, Result};
use rankwire_tests::sim::{Excuse, Fault, Flaw, Group, Pipes, Run, Scenario, Trial, Verdict};

use crate::{MS, SECOND, blocks, failure, seeds};

fn verdicts(scenario: &Scenario, run: &Run) -> Vec<(usize, Verdict)> {
    let nranks = scenario.launches.len() as u32;
    Trial { scenario: scenario.clone(), slips: Vec::new(), nranks, ..Trial::new(0) }.verdicts(run)
}

#[track_caller]
fn assert_no_flaw(scenario: &Scenario, run: &Run) {
    let verdicts = verdicts(scenario, run);
    let is_fair = verdicts.iter().all(|(_, verdict)| !verdict.is_untrue());
    assert!(is_fair, "{verdicts:?} after {:?} in {run}", scenario.faults);
}

async fn late_barrier(world: Group) -> Result<()> {
    world.sleep(100 * MS).await;
    world.barrier().await
}

#[test]
fn an_error_that_names_a_healthy_rank_is_rejected_whatever_its_words() {
    let scenario = Scenario::calm(blocks(2, 2))
        .with_fault(50 * MS, Fault::Kill(3, 0))
        .with_fault(SECOND, Fault::Stop(1, Some(SECOND)));
    let mut run = scenario.run(late_barrier);
    assert_eq!(verdicts(&scenario, &run), [0, 1, 2].map(|process| (process, Verdict::True)));

    // Rank 0 has failed too by then, but it had a link on which to tell rank 1 why.
    let ending = &mut run.endings[1];
    let mut echo = ending.error.take().unwrap().with_note("its join may also have ended");
    echo.ranks = [0].into_iter().collect();
    echo.local.pid = Some(1);
    (ending.error, ending.failed_at) = (Some(echo), Some(SECOND));
    assert_eq!(verdicts(&scenario, &run)[1], (1, Verdict::Untrue(Flaw::Echo)));

    run.endings[1].failed_at = Some(60 * MS);
    assert_eq!(verdicts(&scenario, &run)[1], (1, Verdict::Untrue(Flaw::HealthyRank)));
}

#[test]
fn a_gap_in_the_tree_excuses_an_echo_only_if_it_lies_between_the_two() {
    // Rank 0 tops the tree and leads rank 1. Rank 2 leads ranks 3 and 4.
    let scenario = Scenario::calm([0, 0, 1, 1, 1, 2]).with_fault(50 * MS, Fault::Kill(5, 0));
    let real = scenario.run(late_barrier);
    for (gap, verdict) in [(2, Verdict::Excused(Excuse::TreeGap)), (1, Verdict::Untrue(Flaw::Echo))]
    {
        let mut run = real.clone();
        let echo = run.endings[3].error.as_mut().unwrap();
        (echo.ranks, echo.local.pid) = ([4].into_iter().collect(), Some(3));
        run.endings[3].failed_at = Some(SECOND);
        run.endings[gap].could_tell = false;
        assert_eq!(verdicts(&scenario, &run)[3], (3, verdict), "{run}");
    }
}

#[test]
fn an_outage_that_holds_up_a_closing_ranks_first_message_is_not_its_fault() {
    for seed in seeds(100) {
        let mut rng = Rng::with_seed(seed);
        let at = 50 * MS + Duration::from_micros(rng.u64(..600));
        let length = rng.bool().then_some(3 * SECOND);
        // The receiver's host, or the sender's, may be the only one that is cut off.
        let scenario = Scenario::new(seed, 0..3).with_fault(at, Fault::Cut(rng.u32(1..3), length));
        let run = scenario.run(async |world| {
            world.sleep(50 * MS - world.now()).await;
            match world.rank() {
                0 => world.sleep(30 * SECOND).await,
                1 => world.send(2, 0, vec![7]).await?,
                _ => drop(world.receive(Some(1), 0).await?),
            }
            Ok(())
        });
        assert_no_flaw(&scenario, &run);
        if length.is_some() {
            run.assert_ok();
        }
    }
}

#[test]
fn a_receive_from_anyone_does_not_blame_an_outage_that_has_healed() {
    // Rank 1 sees the outage on its link to rank 2, and then fills that link once rank 2 is stopped.
    let mut scenario = Scenario::calm(0..3)
        .with_fault(SECOND, Fault::Cut(2, Some(3 * SECOND)))
        .with_fault(5 * SECOND, Fault::Stop(2, None));
    scenario.pipes = Pipes { window: 16 << 10, ragged: true, ..Pipes::CLUSTER };
    let run = scenario.run(async |world| {
        if world.rank() == 1 {
            world.send(2, 0, vec![7]).await?;
            world.receive(Some(2), 0).await?;
        } else if world.rank() == 2 {
            world.sleep(2 * SECOND).await;
            world.send(1, 0, vec![7]).await?;
        }
        world.sleep(6 * SECOND - world.now()).await;
        if world.rank() == 1 {
            world.send(2, 0, vec![7; 100_000]).await?;
            world.sleep(30 * SECOND).await;
            return Ok(());
        }
        let stalled = failure(world.receive(None, 0).await, Cause::PeerStalled);
        assert!(stalled.ranks.contains(2), "{stalled}");
        Ok(())
    });
    assert!(run.endings[0].finished_at > Some(26 * SECOND), "{run}");
}

#[test]
fn a_reset_of_a_crossed_dial_that_carries_a_last_message_ends_the_wait_for_it() {
    let mut never_admitted = 0;
    for seed in seeds(300) {
        let at = 50 * MS + Duration::from_micros(Rng::with_seed(seed).u64(300..700));
        let scenario = Scenario::new(seed, 0..3).with_fault(at, Fault::Reset(1));
        let run = scenario.run(async |world| {
            world.sleep(50 * MS - world.now()).await;
            match world.rank() {
                0 => world.sleep(30 * SECOND).await,
                1 => world.send(2, 0, vec![7]).await?,
                _ => {
                    world.send(1, 0, vec![7]).await?;
                    world.receive(Some(1), 0).await?;
                }
            }
            Ok(())
        });
        assert_no_flaw(&scenario, &run);
        assert!(run.endings[2].finished_at < Some(6 * SECOND), "{run}");
        let links = |of: usize, to| run.endings[of].linked.iter().filter(|&&it| it == to).count();
        never_admitted += usize::from(links(1, 2) == 2 && links(2, 1) == 1);
    }
    assert!(never_admitted > 0 || seeds(300).count() < 300, "no reset came at the right moment");
}

/// Rank 0 waits for rank 1, which waits in a subgroup for rank 2, which waits there for rank 3.
#[test]
fn a_stall_is_traced_through_a_subgroup_that_times_out_as_it_is_asked() {
    for lag in (0..600).step_by(20).map(Duration::from_micros) {
        let run = Scenario::calm(0..4).run(async |world| {
            let start = [SECOND + lag, 2 * SECOND, SECOND, 30 * SECOND][world.rank() as usize];
            world.sleep(start - world.now()).await;
            let waited = match world.rank() {
                0 => world.receive(Some(1), 0).await.map(drop),
                3 => return Ok(()),
                _ => world.subset(&[2, 1, 3])?.barrier().await,
            };
            let stalled = failure(waited, Cause::PeerStalled);
            assert_eq!(stalled.ranks.to_string(), "3", "{stalled}");
            world.sleep(SECOND).await;
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn a_send_in_a_subgroup_names_the_death_over_which_its_receiver_left() {
    let scenario = Scenario::calm(0..3).with_fault(50 * MS, Fault::Kill(2, 0));
    let run = scenario.run(async |world| {
        let part = world.split(Some(world.rank() as i32 / 2), 0).await?.unwrap();
        if world.rank() == 1 {
            world.sleep(SECOND).await;
            return part.send(0, 0, vec![7]).await;
        }
        late_barrier(world).await
    });
    assert_eq!(verdicts(&scenario, &run), [(0, Verdict::True), (1, Verdict::True)], "{run}");
}
