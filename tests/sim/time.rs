//! Time counts against a peer only while this rank really waits.

use rankwire_proto::Cause;
use rankwire_proto::group::{Buffer, Collective};
use rankwire_tests::sim::{Fault, Scenario};

use crate::{MS, SECOND, assert_all_fail, blocks, failure, seeds};

#[test]
fn a_posted_receive_has_no_deadline_until_a_call_blocks_on_it() {
    let run = Scenario::calm(0..2).run(async |world| {
        if world.rank() == 1 {
            world.sleep(75 * SECOND).await;
            return world.send(0, 0, vec![7]).await;
        }
        let receive = world.node().receive(world.id, Some(1), 0, None)?;
        world.sleep(30 * SECOND).await;
        for _ in 0..30 {
            world.node().note_poll(receive);
            world.sleep(SECOND).await;
        }
        assert_eq!(world.wait(receive).await?.buffer.bytes(), [7]);
        Ok(())
    });
    run.assert_ok();
    assert_eq!(run.endings[0].warnings.len(), 1, "only the last 15 s were a wait");
}

#[test]
fn a_collectives_clock_starts_when_it_is_first_waited_for_or_polled() {
    for polls in [false, true] {
        let run = Scenario::calm(0..2).run(async |world| {
            if world.rank() == 1 {
                world.sleep(100 * SECOND).await;
                return Ok(());
            }
            let start =
                || world.node().collective(world.id, Collective::Barrier, Buffer::default());
            let (_first, second) = (start()?, start()?);
            world.sleep(50 * SECOND).await;
            if polls {
                world.node().note_poll(second);
                world.sleep(15 * SECOND).await;
            }
            failure(world.wait(second).await, Cause::PeerStalled);
            assert!((70 * SECOND..71 * SECOND).contains(&world.now()), "{:?}", world.now());
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn a_job_that_is_suspended_past_its_timeout_goes_on() {
    for seed in seeds(20) {
        // In the join, and in a call.
        let at = [SECOND, 12 * SECOND][seed as usize % 2];
        let mut scenario = Scenario::new(seed, blocks(2, 2));
        scenario.faults = (0..4).map(|rank| (at, Fault::Stop(rank, Some(60 * SECOND)))).collect();
        scenario.launches[3].start = [65 * SECOND, MS][seed as usize % 2];
        let run = scenario.run(async |world| {
            if world.rank() == 2 {
                world.sleep((75 * SECOND).saturating_sub(world.now())).await;
            }
            world.barrier().await
        });
        run.assert_ok();
    }
}

#[test]
fn a_receive_from_anyone_notices_any_host_that_drops_off() {
    for seed in seeds(30) {
        let (receiver, host) = (seed as u32 % 6, 3 + seed as u32 % 2);
        let scenario =
            Scenario::new(seed, blocks(5, 2)).with_fault(50 * MS, Fault::Cut(host, None));
        let run = scenario.run(async |world| {
            if world.rank() == receiver {
                let lost = failure(world.receive(None, 0).await, Cause::LinkLost);
                assert!(world.now() < 12 * SECOND, "{lost}");
            } else {
                world.sleep(15 * SECOND).await;
            }
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn a_receive_from_anyone_ends_when_everyone_has_left() {
    for seed in seeds(30) {
        let receiver = seed as u32 % 6;
        let run = Scenario::new(seed, blocks(3, 2)).run(async |world| {
            if world.rank() == receiver {
                let left = failure(world.receive(None, 0).await, Cause::PeerExited);
                assert!(world.now() < 5 * SECOND, "{left}");
            }
            Ok(())
        });
        run.assert_ok();
    }
}

#[test]
fn a_polled_receive_notices_a_lost_link() {
    let run = Scenario::calm(0..2).with_fault(50 * MS, Fault::Cut(1, None)).run(async |world| {
        let receive = world.node().receive(world.id, Some(1 - world.rank()), 0, None)?;
        loop {
            world.node().note_poll(receive);
            world.sleep(100 * MS).await;
            if let Some(result) = world.node().poll_request(receive) {
                return result.map(drop);
            }
        }
    });
    assert!(run.endings.iter().all(|it| it.error.as_ref().unwrap().cause == Cause::LinkLost));
}

#[test]
fn many_long_waits_give_one_warning() {
    let run = Scenario::calm(0..2).run(async |world| {
        if world.rank() == 1 {
            world.sleep(30 * SECOND).await;
            return world.barrier().await;
        }
        for tag in 0..5000 {
            let receive = world.node().receive(world.id, Some(1), tag, None)?;
            world.node().set_blocking(receive, true);
        }
        world.barrier().await
    });
    assert_all_fail(&run, Cause::PeerStalled, "1", 31 * SECOND);
    assert_eq!(run.endings[0].warnings.len(), 1);
}

#[test]
fn a_watch_has_no_deadline_and_ends_when_its_peer_leaves() {
    let run = Scenario::calm(0..3).run(async |world| {
        match world.rank() {
            1 => drop(world.call(|node, id| node.watch(id, 2)).await?),
            _ => world.sleep(100 * SECOND).await,
        }
        assert!((100 * SECOND..101 * SECOND).contains(&world.now()));
        Ok(())
    });
    run.assert_ok();
    assert_eq!(run.endings[1].warnings, []);
}
