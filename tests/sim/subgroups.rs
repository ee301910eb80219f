//! Groups made from groups. Scripts cover splits and subsets while all goes well.

use fastrand::Rng;
use rankwire_proto::Cause;
use rankwire_tests::sim::{Fault, Scenario, Script, Step};

use crate::{MS, SECOND, blocks, failure, seeds};

#[test]
fn survivors_shrink_away_any_dead_rank() {
    for seed in seeds(120) {
        let mut rng = Rng::with_seed(seed);
        let (hosts, each) = if seed % 50 == 0 { (40, 2) } else { (rng.u32(1..5), rng.u32(2..4)) };
        let victim = rng.u32(..hosts * each);
        let script = Script::random(&mut rng, 4, hosts * each - 1, &[0, 100, 70_000]);
        let dies_at = 30 * MS + MS.mul_f32(rng.f32());
        let len = [8, 30_000][rng.usize(..2)];
        let scenario = Scenario::new(seed, blocks(hosts, each));
        let run =
            scenario.with_fault(dies_at, Fault::Kill(victim as usize, 0)).run(async |world| {
                world.sleep((29 * MS).saturating_sub(world.now())).await;
                let error = loop {
                    if let Err(error) = Step::Allgather(len).play(&world, 0).await {
                        break error;
                    }
                };
                let dead: Vec<u32> = error.ranks.iter().collect();
                assert_eq!(dead, [victim], "{error}");
                let rest = world.shrink(&dead).await?;
                assert_eq!(rest.rank(), world.rank() - u32::from(world.rank() > victim));
                world.close().await?;
                script.play(&rest).await
            });
        run.assert_ok();
    }
}

#[test]
fn survivors_shrink_again_and_again_when_a_whole_host_dies() {
    for seed in seeds(100) {
        let host = seed as usize % 3;
        let mut scenario = Scenario::new(seed, blocks(3, 3));
        scenario.faults = (0..3).map(|rank| (50 * MS, Fault::Kill(3 * host + rank, 0))).collect();
        // Ranks may first hear of different deaths, so they must learn the list some other way.
        let dead: Vec<u32> = (0..3).map(|rank| 3 * host as u32 + rank).collect();
        let run = scenario.run(async |world| {
            world.sleep(100 * MS).await;
            failure(world.barrier().await, Cause::PeerExited);
            let with_dead = failure(world.shrink(&dead[..2]).await, Cause::PeerExited);
            assert!(with_dead.ranks.contains(dead[2]), "{with_dead}");
            Step::Alltoall(8).play(&world.shrink(&dead).await?, 0).await
        });
        run.assert_ok();
    }
}

#[test]
fn survivors_shrink_away_a_stopped_rank_or_a_lost_host() {
    for seed in seeds(60) {
        let (rank, host) = (seed as u32 % 6, seed as u32 % 3);
        let (fault, excluded) = match seed % 5 {
            0 | 1 => (Fault::Stop(rank as usize, None), vec![rank]),
            _ => (Fault::Cut(host, None), vec![2 * host, 2 * host + 1]),
        };
        let run = Scenario::new(seed, blocks(3, 2)).with_fault(50 * MS, fault).run(async |world| {
            world.sleep(100 * MS).await;
            assert!(world.barrier().await.is_err());
            if !excluded.contains(&world.rank()) {
                Step::Allgather(8).play(&world.shrink(&excluded).await?, 0).await?;
            }
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn a_death_fails_only_the_groups_that_hold_the_rank() {
    for seed in seeds(100) {
        let victim = seed as u32 % 8;
        let scenario = Scenario::new(seed, blocks(4, 2));
        let run =
            scenario.with_fault(50 * MS, Fault::Kill(victim as usize, 0)).run(async |world| {
                let half = world.split(Some(world.rank() as i32 % 2), 0).await?.unwrap();
                world.sleep(100 * MS).await;
                // A rank that computes can see it with no call.
                assert!(world.node().failure(world.id).is_some());
                if world.rank() % 2 != victim % 2 {
                    return Step::Alltoall(8).play(&half, 0).await;
                }
                assert!(failure(half.barrier().await, Cause::PeerExited).ranks.contains(victim));
                Ok(())
            });
        run.assert_ok();
    }
}

#[test]
fn an_abort_fails_one_group_and_a_subgroup_outlives_its_parent() {
    for seed in seeds(50) {
        let run = Scenario::new(seed, blocks(3, 2)).run(async |world| {
            let doomed = world.split(Some(0), 0).await?.unwrap();
            let kept = world.split(Some(0), -(world.rank() as i32)).await?.unwrap();
            if world.rank() == seed as u32 % 6 {
                doomed.node().abort(doomed.id, "a reason");
            }
            let error = failure(doomed.barrier().await, Cause::Aborted);
            assert!(error.summary.contains("a reason") && world.now() < SECOND);
            world.barrier().await?;
            world.close().await?;
            Step::Shift(1, 200_000).play(&kept, 0).await?;
            Step::Allgather(20_000).play(&kept, 1).await
        });
        run.assert_ok();
    }
}

#[test]
fn hundreds_of_splits_share_their_connections() {
    let run = Scenario::new(0, blocks(4, 2)).run(async |world| {
        for round in 0..300 {
            let part = world.split(Some(world.rank() as i32 % (1 + round % 3)), 0).await?.unwrap();
            part.barrier().await?;
        }
        Ok(())
    });
    run.assert_ok();
    // One for each peer, the root and the host's name, and a few that both ends dialled.
    assert!(run.endings.iter().all(|ending| ending.connections <= 12), "{run}");
}
