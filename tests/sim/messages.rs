//! Messages between two ranks.

use fastrand::Rng;
use rankwire_proto::Cause;
use rankwire_proto::group::Buffer;
use rankwire_proto::group::limits::CREDIT_WINDOW;
use rankwire_tests::sim::{Scenario, Script, Step, lend, pattern};

use crate::{MS, SECOND, blocks, failure, seeds};

const LARGE: usize = 300_000;

#[test]
fn order_holds_by_sender_and_tag_when_all_dial_at_once() {
    const TAGS: [i32; 3] = [i32::MIN, -1, i32::MAX];
    for seed in seeds(60) {
        let message = |from: u32, tag: i32, number: u64| {
            let mut rng =
                Rng::with_seed(seed ^ number << 32 ^ u64::from(from + tag as u32 % 5) << 40);
            let len = [0, 1, 500, 9_000, 140_000][rng.usize(..5).min(rng.usize(..5))];
            pattern([from.into(), tag as u64, number], len)
        };
        let run = Scenario::any_layout(seed, 5).run(async |world| {
            for (number, tag) in (0..4).flat_map(|number| TAGS.map(|tag| (number, tag))) {
                for to in 0..world.size() {
                    world.send(to, tag, message(world.rank(), tag, number)).await?;
                }
            }
            for tag in TAGS.into_iter().rev() {
                let mut next = vec![0; world.size() as usize];
                for turn in 0..4 * world.size() {
                    let named = (turn < world.size()).then_some(turn);
                    let (from, got) = world.receive(named, tag).await?;
                    assert!(got == message(from, tag, next[from as usize]));
                    next[from as usize] += 1;
                }
            }
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn a_message_too_long_for_the_buffer_can_still_be_received() {
    for (seed, len, from) in [(0, 100, 0), (1, LARGE, 0), (2, 100, 1), (3, LARGE, 1)] {
        let run = Scenario::new(seed, 0..2).run(async |world| {
            if world.rank() == from {
                world.send(1, 0, pattern([0; 3], len)).await?;
                world.send(1, 0, vec![1]).await?;
            }
            if world.rank() == 1 {
                let into = |room| {
                    world.call(move |node, id| node.receive(id, None, 0, Some(lend(vec![0; room]))))
                };
                let error = failure(into(len - 1).await, Cause::InvalidArgument);
                assert_eq!(error.evidence.length, Some(len as u64));
                let got = into(len + 1).await?;
                assert!(got.buffer.bytes()[..got.len] == pattern([0; 3], len));
                assert_eq!(into(1).await?.buffer.bytes(), [1]);
            }
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn unclaimed_messages_past_the_credit_block_nothing_and_keep_their_order() {
    for (seed, len) in [(0, 0), (1, 1000), (2, 100_000)] {
        let count = 3 * CREDIT_WINDOW as u64 / (len as u64 + 128);
        let run = Scenario::new(seed, 0..2).run(async |world| {
            for number in (0..count).filter(|_| world.rank() == 0) {
                world.send(1, 7, pattern([number; 3], len)).await?;
            }
            Step::Shift(1, 10).play(&world, 0).await?;
            Step::Allgather(LARGE).play(&world.subset(&[1, 0])?, 0).await?;
            for number in (0..count).filter(|_| world.rank() == 1) {
                assert!(world.receive(Some(0), 7).await?.1 == pattern([number; 3], len));
            }
            world.barrier().await?;
            // The credit has come back, so this is pushed.
            let offer = world.node().send(world.id, 1 - world.rank(), 8, lend(vec![0; len]))?;
            assert_eq!(offer, None);
            world.barrier().await
        });
        run.assert_ok();
    }
}

#[test]
fn a_withdrawn_receive_leaves_its_message_for_the_next() {
    for seed in seeds(100) {
        let len = [10, LARGE, 1_200_000][seed as usize % 3];
        let run = Scenario::new(seed, 0..2).run(async |world| {
            let mut rng = Rng::with_seed(seed);
            if world.rank() == 0 {
                world.send(1, 0, pattern([1; 3], len)).await?;
                return world.send(1, 0, vec![2]).await;
            }
            for _ in 0..3 {
                let request = world.node().receive(world.id, None, 0, Some(lend(vec![0; len])))?;
                world.sleep(MS.mul_f32(rng.f32())).await;
                world.node().abandon(request);
            }
            assert!(world.receive(Some(0), 0).await?.1 == pattern([1; 3], len));
            assert_eq!(world.receive(Some(0), 0).await?.1, [2]);
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn a_sender_may_close_long_before_its_messages_are_claimed() {
    for seed in seeds(60) {
        let len = [10, LARGE][seed as usize % 2];
        let run = Scenario::new(seed, blocks(3, 2)).run(async |world| {
            if world.rank() != 3 {
                return world.send(3, 0, pattern([world.rank().into(); 3], len)).await;
            }
            world.sleep(5 * SECOND).await;
            for from in [0, 1, 2, 4, 5] {
                assert!(world.receive(Some(from), 0).await?.1 == pattern([from.into(); 3], len));
            }
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn calls_that_need_a_leaver_fail_and_the_rest_go_on() {
    for seed in seeds(100) {
        let run = Scenario::new(seed, blocks(3, 2)).run(async |world| {
            // The leaver hands over while others may be dialling it.
            if world.rank() == 5 {
                world.sleep(MS.mul_f32(Rng::with_seed(seed).f32())).await;
                return Ok(());
            }
            world.send(5, 1, vec![0]).await.ok();
            let error = failure(world.receive(Some(5), 0).await, Cause::PeerExited);
            assert!(error.summary.contains("has left") && world.now() < SECOND, "{error}");
            failure(world.node().send(world.id, 5, 0, Buffer::default()), Cause::PeerExited);
            world.subset(&[0, 1, 2, 3, 4])?.barrier().await?;
            assert_eq!(world.node().failure(world.id), None);
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn a_rank_behind_a_firewall_dials_those_that_cannot_dial_it() {
    let mut scenario = Scenario::calm(0..4);
    scenario.launches[3].unreachable = true;
    let script = Script(vec![Step::Gather(3, 10), Step::Barrier]);
    scenario.run(async |world| script.play(&world).await).assert_ok();
}

#[test]
fn a_receive_from_anyone_starves_no_sender() {
    let run = Scenario::new(0, 0..3).run(async |world| {
        for _ in 0..3 {
            world.send(0, 0, Vec::new()).await?;
        }
        world.sleep(SECOND).await;
        for turn in (0..9).filter(|_| world.rank() == 0) {
            assert_eq!(world.receive(None, 0).await?.0, turn % 3);
        }
        Ok(())
    });
    run.assert_ok();
}
