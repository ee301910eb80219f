//! A close that succeeds has delivered everything that its group sent.

use std::cell::Cell;

use fastrand::Rng;
use rankwire_proto::Cause;
use rankwire_tests::sim::{Fault, Scenario, pattern};

use crate::{MS, SECOND, blocks, failure, seeds};

/// The sender's host is cut off the moment that its close returns, so nothing can be delivered later.
#[test]
fn a_close_waits_whatever_other_groups_do() {
    for seed in seeds(200) {
        let mut rng = Rng::with_seed(seed);
        let (from, to, len) = (rng.u32(..6), rng.u32(1..6), [1, 100_000, 400_000][rng.usize(..3)]);
        let to = (from + to) % 6;
        let outage = match rng.bool() {
            true => Fault::Stop(to as usize, Some(3 * SECOND)),
            false => Fault::Cut(to / 2, Some(3 * SECOND)),
        };
        let (aborts_other, other_first, closed_at) = (rng.bool(), rng.bool(), Cell::new(SECOND));
        let has_arrived = Cell::new(0);
        let scenario = Scenario::new(seed, blocks(3, 2)).with_fault(SECOND, outage);
        let program = async |world: rankwire_tests::sim::Group| {
            let part = world.split(Some(0), 0).await?.unwrap();
            let other = world.split(Some(0), 0).await?.unwrap();
            world.sleep(2 * SECOND - world.now()).await;
            if world.rank() == from {
                part.send(to, 0, pattern([seed; 3], len)).await?;
                other.send(to, 0, vec![1]).await?;
                if aborts_other {
                    other.node().abort(other.id, "unrelated");
                }
                if other_first {
                    other.close().await?;
                }
                part.close().await?;
                closed_at.set(world.now());
                world.sleep(40 * SECOND).await;
            } else if world.rank() == to {
                // Long after the close, which must not have waited for this.
                world.sleep(30 * SECOND).await;
                assert!(part.receive(Some(from), 0).await?.1 == pattern([seed; 3], len));
                has_arrived.set(has_arrived.get() + 1);
            } else {
                world.sleep(40 * SECOND).await;
            }
            Ok(())
        };
        scenario.run(program).assert_ok();
        let cut = Fault::Cut(from / 2, None);
        let run = scenario.with_fault(closed_at.get(), cut).run(program);
        assert!(has_arrived.replace(0) == 2, "{run}");
    }
}

#[test]
fn a_close_fails_if_the_link_is_lost_first() {
    for (is_last, is_known) in [(false, false), (true, false), (false, true), (true, true)] {
        let run = Scenario::calm(0..2).with_fault(SECOND, Fault::Cut(1, None)).run(async |world| {
            let part = world.split(Some(0), 0).await?.unwrap();
            world.sleep(2 * SECOND).await;
            if world.rank() == 1 {
                return Ok(());
            }
            part.send(1, 0, vec![7]).await?;
            if is_known {
                failure(part.barrier().await, Cause::LinkLost);
            }
            if is_last { Ok(()) } else { part.close().await }
        });
        let error = run.endings[0].error.as_ref().expect("the message has not arrived");
        assert!(
            error.cause == Cause::LinkLost && error.to_string().contains("rank 1 has not taken"),
            "{error}"
        );
    }
}

#[test]
fn a_stopped_peers_host_takes_what_a_close_waits_for() {
    let run = Scenario::calm(0..2).with_fault(SECOND, Fault::Stop(1, None)).run(async |world| {
        let part = world.split(Some(0), 0).await?.unwrap();
        world.sleep(2 * SECOND).await;
        part.send(1, 0, vec![7]).await?;
        part.close().await?;
        assert!(world.now() < 3 * SECOND);
        Ok(())
    });
    run.assert_ok();
}

#[test]
fn a_failed_group_that_has_delivered_everything_closes_cleanly() {
    for seed in seeds(20) {
        let run = Scenario::new(seed, blocks(2, 2)).with_fault(SECOND, Fault::Kill(3, 0)).run(
            async |world| {
                world.send((world.rank() + 1) % 4, 0, vec![7]).await?;
                world.barrier().await?;
                world.sleep(2 * SECOND).await;
                failure(world.barrier().await, Cause::PeerExited);
                world.close().await
            },
        );
        run.assert_ok();
    }
}

/// The two share no group with the rank that sees the death, so only the tree's answer tells of it.
#[test]
fn a_close_fails_if_its_receiver_was_killed_before_the_first_dial() {
    // Whoever aborts the world has given up only what it sent there.
    for (aborter, len) in [(0, 1), (1, 1), (0, 200_000), (1, 200_000)] {
        let run = Scenario::calm(0..3).with_fault(SECOND, Fault::Kill(2, 0)).run(async |world| {
            let pair = world.split((world.rank() > 0).then_some(0), 0).await?;
            world.sleep(100 * MS).await;
            if world.rank() == aborter {
                world.node().abort(world.id, "the pair goes on alone");
            }
            world.sleep(2 * SECOND).await;
            let Some(pair) = pair else {
                world.sleep(SECOND).await;
                return Ok(());
            };
            pair.send(1, 0, vec![7; len]).await?;
            let Err(error) = pair.close().await else { panic!("{len} bytes were lost unseen") };
            assert!(error.to_string().contains("rank 2"), "{error}");
            Ok(())
        });
        run.assert_ok();
    }
}

/// Bursts that use up their credit, so that even empty messages are offered and must be fetched.
#[test]
fn a_close_that_succeeds_has_handed_over_every_message_of_a_burst() {
    for seed in seeds(100) {
        let mut rng = Rng::with_seed(seed);
        let sizes = [0, 0, 1, 1_000, 1_100, 130_000, 130_000, 140_000];
        let lens: Vec<usize> =
            (0..rng.u8(1..80)).map(|_| sizes[rng.usize(..sizes.len())]).collect();
        let (to, head_start) = (rng.u32(1..4), rng.u32(..3_000) * MS / 1_000);
        let (taken_early, has_closed) = (rng.usize(..lens.len()), Cell::new(false));
        let run = Scenario::new(seed, blocks(2, 2)).run(async |world| {
            let part = world.split(Some(0), 0).await?.unwrap();
            if world.rank() == 0 {
                for (number, &len) in (0..).zip(&lens) {
                    part.send(to, 0, pattern([number; 3], len)).await?;
                }
                part.close().await?;
                has_closed.set(true);
            } else if world.rank() == to {
                world.sleep(head_start).await;
                for (number, &len) in (0..).zip(&lens) {
                    if number == taken_early as u64 {
                        world.sleep(5 * SECOND).await;
                        assert!(has_closed.get());
                    }
                    assert!(part.receive(Some(0), 0).await?.1 == pattern([number; 3], len));
                }
            }
            Ok(())
        });
        run.assert_ok();
    }
}
