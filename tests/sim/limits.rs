//! Each stated limit holds, and past it comes a quick refusal or back-pressure.

use std::time::Instant;

use rankwire_proto::Cause;
use rankwire_proto::group::limits::*;
use rankwire_proto::group::{Buffer, Collective, Contact, Node, Setup};
use rankwire_tests::sim::{Scenario, lend};

use crate::{SECOND, failure};

fn setup(nranks: u32) -> Setup {
    Setup { me: Contact::default(), nranks, timeout: None, agreed: Vec::new(), ..Setup::default() }
}

#[test]
fn ranks_settings_and_addresses() {
    setup(MAX_RANKS).check().unwrap();
    failure(setup(MAX_RANKS + 1).check(), Cause::LimitExceeded);
    failure(setup(0).check(), Cause::InvalidArgument);

    let agreeing = |len| vec![("A".into(), "x".repeat(len))];
    failure(Setup { agreed: agreeing(MAX_SETTINGS), ..setup(1) }.check(), Cause::LimitExceeded);
    let mut scenario = Scenario::new(0, (0..80).map(|rank| rank / 40));
    scenario.launches.iter_mut().for_each(|launch| launch.agreed = agreeing(MAX_SETTINGS - 9));
    scenario.run(async |world| world.barrier().await).assert_ok();

    let me = Contact { addresses: vec![[10, 0, 0, 1].into(); 99], ..Contact::default() };
    let (node, _) = Node::new(Setup { me, ..setup(1) }, Instant::now()).unwrap();
    assert_eq!(node.contact().addresses.len(), MAX_ADDRESSES);
}

#[test]
fn requests_in_flight() {
    let run = Scenario::calm([0]).run(async |world| {
        let receive = || world.node().receive(world.id, None, 0, None);
        let requests: Vec<_> = (0..MAX_REQUESTS).map(|_| receive().unwrap()).collect();
        failure(receive(), Cause::LimitExceeded);
        failure(world.barrier().await, Cause::LimitExceeded);
        world.node().abandon(requests[0]);
        world.barrier().await
    });
    run.assert_ok();
}

#[test]
fn open_groups() {
    let run = Scenario::calm([0]).run(async |world| {
        let mut last = world.clone();
        for _ in 1..MAX_GROUPS {
            last = world.split(Some(0), 0).await?.unwrap();
        }
        failure(world.split(Some(0), 0).await, Cause::LimitExceeded);
        failure(world.subset(&[0]), Cause::LimitExceeded);
        failure(world.shrink(&[]).await, Cause::LimitExceeded);
        last.close().await?;
        world.split(Some(0), 0).await.map(drop)
    });
    run.assert_ok();
    assert!(run.endings[0].gone_at < Some(SECOND));
}

#[test]
fn a_sender_that_outruns_its_receiver_is_held_back() {
    let run = Scenario::calm(0..2).run(async |world| {
        let message = |number: usize| (number as u32).to_le_bytes().to_vec();
        let count = CREDIT_WINDOW / (128 + 4) + MAX_UNCLAIMED;
        if world.rank() == 1 {
            world.sleep(5 * SECOND).await;
            for number in 0..count + 1000 {
                assert_eq!(world.receive(Some(0), 0).await?.1, message(number));
            }
            assert!(world.now() < 6 * SECOND, "a backlog takes no round trip for each message");
            return Ok(());
        }
        for number in 0..count + 1000 {
            world.send(1, 0, message(number)).await?;
            assert_eq!(world.now() > 5 * SECOND, number >= count, "message {number}");
        }
        Ok(())
    });
    run.assert_ok();
}

/// Zeroed memory that is never touched takes none.
#[test]
fn buffered_bytes() {
    let run = Scenario::calm(0..2).run(async |world| {
        if world.rank() == 1 {
            world.sleep(5 * SECOND).await;
            return world.receive(Some(0), 1).await.map(drop);
        }
        for to in [0, 1] {
            let sent = world.node().send(world.id, to, 0, Buffer::zeroed(MAX_BUFFERED)?)?;
            assert!(sent.is_none_or(|request| world.node().poll_request(request).is_some()));
        }
        failure(world.send(0, 0, vec![0]).await, Cause::LimitExceeded);
        world.send(1, 1, vec![0; 200_000]).await?;
        assert!(world.now() > 5 * SECOND, "a send past the limit waits for its receiver");
        Ok(())
    });
    run.assert_ok();
}

#[test]
fn bad_arguments_fail_one_call() {
    let run = Scenario::calm(0..3).run(async |world| {
        let invalid = |result| drop(failure::<()>(result, Cause::InvalidArgument));
        let collective =
            async |collective, len| world.collective(collective, vec![0; len]).await.map(drop);
        invalid(collective(Collective::Broadcast(3), 1).await);
        invalid(collective(Collective::Allgather, 4).await);
        invalid(collective(Collective::Alltoall, 4).await);
        invalid(collective(Collective::AllgatherV(&[1, 1]), 2).await);
        invalid(collective(Collective::AllgatherV(&[usize::MAX, 2, 1]), 2).await);
        invalid(world.node().send(world.id, 3, 0, lend(Vec::new())).map(drop));
        invalid(world.receive(Some(u32::MAX), 0).await.map(drop));
        for list in [&[][..], &[0, 1, 2, 3], &[0, 1, 2, 0]] {
            invalid(world.subset(list).map(drop));
        }
        invalid(world.shrink(&[world.rank()]).await.map(drop));
        invalid(world.shrink(&[3]).await.map(drop));
        world.barrier().await
    });
    run.assert_ok();
}
