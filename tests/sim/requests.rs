//! Calls that do not block, and waits that are cut short.

use fastrand::Rng;
use rankwire_proto::group::{Buffer, Collective, Outcome, RequestId};
use rankwire_proto::{Cause, Error, Result};
use rankwire_tests::sim::{Group, Scenario, Step, lend, pattern};

use crate::{MS, SECOND, assert_all_fail, blocks, failure, seeds};

/// An allgather's buffer, before and after.
fn blocks_of(group: &Group, number: u64, len: usize) -> (Vec<u8>, Vec<u8>) {
    let all = pattern([number; 3], len * group.size() as usize);
    let own = group.rank() as usize * len..(group.rank() as usize + 1) * len;
    let mut given = vec![0; all.len()];
    given[own.clone()].copy_from_slice(&all[own]);
    (given, all)
}

fn cancel(group: &Group, request: RequestId) -> Result<Outcome> {
    group.node().interrupt(request, Error::new(Cause::Cancelled, "cancelled"))
}

#[test]
fn many_requests_in_several_groups_end_in_any_order() {
    for seed in seeds(60) {
        let run = Scenario::any_layout(seed, 7).run(async |world| {
            let (me, size) = (world.rank(), world.size());
            let groups = [world.clone(), world.split(Some(me as i32 % 2), 0).await?.unwrap()];
            let mut expected = Vec::new();
            for number in 0..8 {
                let len = [3, 40_000, 0, 150_000][(number + seed) as usize / 2 % 4];
                let group = &groups[number as usize % 2];
                let (given, all) = blocks_of(group, number, len);
                let mut node = world.node();
                expected
                    .push((node.collective(group.id, Collective::Allgather, lend(given))?, all));
                let (next, last, message) =
                    ((me + 1) % size, (me + size - 1) % size, pattern([number; 3], len));
                expected.push((node.receive(world.id, Some(last), 0, None)?, message.clone()));
                let sent = node.send(world.id, next, 0, lend(message))?;
                expected.extend(sent.map(|request| (request, Vec::new())));
            }
            Rng::with_seed(seed + u64::from(me)).shuffle(&mut expected);
            for (request, bytes) in expected {
                assert!(world.wait(request).await?.buffer.bytes() == bytes);
            }
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn a_cancelled_collective_can_be_made_again() {
    for seed in seeds(100) {
        let run = Scenario::any_layout(seed, 6).run(async |world| {
            let mut rng = Rng::with_seed(seed << 8 | u64::from(world.rank()));
            for (number, len) in [(0, 8), (1, 100_000)] {
                let (given, all) = blocks_of(&world, number, len);
                let got = loop {
                    let request = world.node().collective(
                        world.id,
                        Collective::Allgather,
                        lend(given.clone()),
                    )?;
                    world.sleep(MS.mul_f32(rng.f32())).await;
                    match cancel(&world, request) {
                        Ok(outcome) => break outcome.buffer,
                        cancelled => failure(cancelled, Cause::Cancelled),
                    };
                    world.sleep(MS.mul_f32(rng.f32())).await;
                };
                assert!(got.bytes() == all);
            }
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn a_cancelled_split_or_shrink_can_be_made_again() {
    for seed in seeds(20) {
        let run = Scenario::new(seed, blocks(2, 2)).run(async |world| {
            // At 0, it is made again before the others have come, and at 1 after it has ended.
            let pause = SECOND * (seed % 2) as u32;
            for shrinks in [false, true, true] {
                let start = |node: &mut rankwire_proto::group::Node, id| match shrinks {
                    true => node.shrink(id, &[]),
                    false => node.split(id, Some(0), 0),
                };
                if world.rank() == 1 {
                    let request = start(&mut world.node(), world.id)?;
                    failure(cancel(&world, request), Cause::Cancelled);
                }
                world.sleep(if world.rank() == 1 { pause } else { 20 * MS }).await;
                let made = world.made(world.call(start).await?).unwrap();
                Step::Allgather(4).play(&made, 0).await?;
            }
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn another_call_in_place_of_a_cancelled_one_fails_the_group() {
    let run = Scenario::new(0, blocks(2, 2)).run(async |world| {
        if world.rank() == 1 {
            let request =
                world.node().collective(world.id, Collective::Allgather, lend(vec![1; 4]))?;
            failure(cancel(&world, request), Cause::Cancelled);
        }
        world.sleep(20 * MS * u32::from(world.rank() != 1)).await;
        world.allgather(vec![2; 4]).await.map(drop)
    });
    assert_all_fail(&run, Cause::CallMismatch, "1", SECOND);
}

#[test]
fn an_abandoned_call_still_counts() {
    for seed in seeds(30) {
        let run = Scenario::new(seed, blocks(2, 2)).run(async |world| {
            let (given, all) = blocks_of(&world, 0, [8, 100_000][seed as usize % 2]);
            let request = world.node().collective(world.id, Collective::Allgather, lend(given))?;
            if world.rank() == seed as u32 % 4 {
                world.node().abandon(request);
                let send =
                    world.node().send(world.id, world.rank() ^ 2, 0, lend(vec![5; 3 << 20]))?;
                cancel(&world, send.unwrap())?;
            } else {
                assert!(world.wait(request).await?.buffer.bytes() == all);
            }
            if world.rank() ^ 2 == seed as u32 % 4 {
                assert!(world.receive(None, 0).await?.1 == vec![5; 3 << 20]);
            }
            world.barrier().await
        });
        run.assert_ok();
    }
}

#[test]
fn closing_a_group_ends_its_requests() {
    let run = Scenario::new(0, 0..2).run(async |world| {
        let part = world.split(Some(0), 0).await?.unwrap();
        let receive = part.node().receive(part.id, None, 0, None)?;
        let id = part.id;
        part.close().await?;
        failure(world.wait(receive).await, Cause::InvalidArgument);
        let late = world.node().collective(id, Collective::Barrier, Buffer::default());
        failure(late, Cause::InvalidArgument);
        world.barrier().await
    });
    run.assert_ok();
}
