//! Survivors of any deaths all reach `shrink` promptly, and agree on what comes of it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use rankwire_proto::{Cause, Result};
use rankwire_tests::sim::{Fault, Group, Scenario, Step};

use crate::{MS, SECOND, blocks, failure, seeds};

/// The loop of docs/recovery.md.
async fn recover(group: &Group) -> Result<Group> {
    let mut dead = Vec::new();
    loop {
        match group.shrink(&dead).await {
            Err(error) if error.cause == Cause::PeerExited => {
                let named = |rank: &u32| error.ranks.contains(group.members.world_rank(*rank));
                dead.extend((0..group.size()).filter(named));
            }
            result => return result,
        }
    }
}

/// Calls on the group, on a split of it, and on a list of its ranks.
async fn work(group: &Group, step: u64) -> Result<()> {
    let part = group.split(Some(group.rank() as i32 % 2), 0).await?.expect("it has a colour");
    work_in(part, Step::Gather(step as u32, 8)).await?;
    let list: Vec<u32> =
        (0..group.size()).filter(|rank| u64::from(*rank) % 3 != step % 3).collect();
    if list.contains(&group.rank()) {
        work_in(group.subset(&list)?, Step::Allgather(8)).await?;
    }
    group.barrier().await
}

async fn work_in(part: Group, step: Step) -> Result<()> {
    let result = step.play(&part, 0).await;
    if let Err(error) = &result {
        part.node().fail_with_own(part.id, error.clone());
    }
    result.and(part.close().await)
}

#[test]
fn survivors_agree_on_every_shrink_under_random_kills() {
    let mut agreed_on_a_failed_group = 0;
    for seed in seeds(1500) {
        let mut rng = Rng::with_seed(seed);
        let (hosts, each) = (rng.u32(1..5), rng.u32(2..4));
        let mut scenario = Scenario::new(seed, blocks(hosts, each));
        let (mut at, mut victim) = (30 * MS, rng.u32(..hosts * each));
        for _ in 0..rng.u32(1..=4.min(hosts * each - 1)) {
            at += Duration::from_micros(rng.u64(..[300, 2_000, 400_000][rng.clone().usize(..3)]));
            let writes = [0, rng.usize(..8)][rng.usize(..2)];
            scenario.faults.push((at, Fault::Kill(victim as usize, writes)));
            // Often the next rank, as when a host's ranks die one after another.
            victim = (victim + [1, rng.u32(..hosts * each)][rng.usize(..2)]) % (hosts * each);
        }
        let histories = RefCell::new(BTreeMap::new());
        let run = scenario.run(async |world| {
            let (mut group, mut history) = (world.clone(), Vec::new());
            world.sleep((29 * MS).saturating_sub(world.now())).await;
            for step in 0.. {
                // Rank 0 says when to stop, once the last kill is long past.
                let is_over = vec![u8::from(group.now() > at + 2 * SECOND); group.size() as usize];
                let stepped = async {
                    let is_over = group.allgather(is_over).await?[0] == 1;
                    work(&group, step - history.last().map_or(0, |&(_, _, since)| since)).await?;
                    Ok::<_, rankwire_proto::Error>(is_over)
                };
                match stepped.await {
                    Ok(true) => break,
                    Ok(false) => {
                        group.sleep(if group.now() < 35 * MS { MS / 10 } else { 50 * MS }).await
                    }
                    Err(error) => {
                        assert_eq!(error.cause, Cause::PeerExited, "{error}");
                        group.node().fail_with_own(group.id, error);
                        let smaller = recover(&group).await?;
                        let has_failed = smaller.node().failure(smaller.id).is_some();
                        history.push((smaller.id, has_failed, step + 1));
                        let _ = std::mem::replace(&mut group, smaller).close().await;
                    }
                }
            }
            histories.borrow_mut().insert(world.rank(), (history, group.size()));
            Ok(())
        });
        run.assert_ok();
        let histories = histories.into_inner();
        let ids = |rank: &u32| Vec::from_iter(histories[rank].0.iter().map(|made| made.0));
        let Some(first) = histories.keys().next() else { continue };
        assert!(histories.keys().all(|rank| ids(rank) == ids(first)), "{histories:?} in {run}");
        assert!(run.survivors().all(|(_, it)| it.finished_at < Some(at + 6 * SECOND)), "{run}");
        agreed_on_a_failed_group +=
            histories.values().filter(|it| it.0.iter().any(|made| made.1)).count();
    }
    // Otherwise no kill has landed inside a shrink, and the runs prove little.
    assert!(agreed_on_a_failed_group > 0 || seeds(1500).count() < 1500);
}

#[test]
fn nobody_waits_for_a_rank_that_can_no_longer_make_a_subgroup() {
    for (seed, from_anyone) in seeds(20).map(|seed| (seed, seed % 2 == 0)) {
        let run =
            Scenario::new(seed, 0..4).with_fault(SECOND, Fault::Kill(3, 0)).run(async |world| {
                match world.rank() {
                    1 => {
                        world.sleep(2 * SECOND).await;
                        failure(world.subset(&[0, 1, 2]), Cause::PeerExited);
                    }
                    3 => world.sleep(2 * SECOND).await,
                    _ => {
                        // A list of a list, so that rank 1 has not even heard of its parent.
                        let part = world.subset(&[0, 1, 2])?.subset(&[2, 1, 0])?;
                        let waited = match from_anyone {
                            true => part.receive(None, 0).await.map(drop),
                            false => part.barrier().await,
                        };
                        assert_eq!(failure(waited, Cause::PeerExited).ranks.to_string(), "3");
                    }
                }
                recover(&world).await?.barrier().await?;
                assert!(world.now() < 4 * SECOND);
                Ok(())
            });
        run.assert_ok();
    }
}

#[test]
fn no_receive_from_anyone_waits_for_a_rank_that_left_without_making_the_subgroup() {
    for seed in seeds(20) {
        let leaver = seed as u32 % 4;
        let run = Scenario::new(seed, 0..4).run(async |world| {
            if world.rank() == leaver {
                world.sleep(100 * MS).await;
                world.node().abort(world.id, "it gives up");
                return Ok(());
            }
            let part = world.subset(&[0, 1, 2, 3])?;
            let error = failure(part.receive(None, 0).await, Cause::Aborted);
            assert!(error.ranks.contains(leaver) && world.now() < 3 * SECOND, "{error}");
            Ok(())
        });
        run.assert_ok();
    }
}
