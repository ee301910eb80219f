use crate::*;

#[test]
fn a_close_waits_for_earlier_calls_and_then_for_the_release() {
    let (_service, rig) = Rig::start(Socket::Tcp);
    let (client, handle) = rig.open();
    let call = client.start(bare(handle, DEFER)).unwrap();
    let mut close = client.start(Request::close(handle)).unwrap();
    assert_fails(client.call(bare(handle, ECHO)), Cause::InvalidArgument, "not open");
    assert!(rig.releases.try_recv().is_err());
    rig.responder().reply("");
    call.wait().unwrap();
    let release = rig.release();
    assert_eq!(
        (release.reason(), release.handle(), release.peer().id),
        (&Reason::Closed, handle, 7)
    );
    assert!(close.wait_for(MOMENT).unwrap().is_none());
    drop(release);
    close.wait().unwrap();
}

#[test]
fn each_connection_of_a_client_that_leaves_is_released_once() {
    for socket in SOCKETS {
        let (service, rig) = Rig::start(socket);
        let (client, first) = rig.open();
        let second = client.call(Request::init(b"")).unwrap().handle;
        client.post(bare(second, POLL)).unwrap();
        drop(client);
        let released = [0; 2].map(|_| rig.release()).map(|it| (it.handle(), it.reason().clone()));
        assert!([first, second].iter().all(|it| released.contains(&(*it, Reason::ClientLeft))));
        service.stop(SOON).unwrap();
        assert!(rig.releases.recv().is_err());
    }
}

#[test]
fn an_init_that_nobody_waits_for_leaves_no_connection() {
    let (_service, rig) = Rig::start(Socket::Unix);
    let (client, handle) = rig.open();
    for (op, reason) in [(DEFER, Reason::InitFailed), (ECHO, Reason::Closed)] {
        drop(client.start(Request::init(&[op.0 as u8])).unwrap());
        assert_echoes(&client, handle);
        assert_eq!(*rig.release().reason(), reason);
    }
}

#[test]
fn a_stop_finishes_what_is_in_flight_and_refuses_the_rest() {
    for socket in SOCKETS {
        let (service, rig) = Rig::start(socket);
        let (client, handle) = rig.open();
        let calls = [DEFER, SLOW, BIG].map(|op| client.start(bare(handle, op)).unwrap());
        service.control().stop();
        let refusal =
            std::iter::repeat_with(|| client.call(bare(handle, ECHO))).find(Result::is_err);
        assert_fails(refusal.unwrap(), Cause::PeerExited, "is stopping");
        rig.responder().reply("");
        calls.into_iter().for_each(|call| drop(call.wait().unwrap()));
        let release = rig.release();
        assert_eq!(*release.reason(), Reason::Stopped);
        std::thread::sleep(MOMENT);
        assert!(!service.control().has_ended());
        drop(release);
        service.stop(SOON).unwrap();
        assert_fails(client.call(bare(handle, ECHO)), Cause::PeerExited, "has stopped");
    }
}

#[test]
fn a_stop_that_cannot_finish_aborts() {
    let (service, rig) = Rig::start(Socket::Unix);
    let (client, handle) = rig.open();
    let call = client.start(bare(handle, POLL)).unwrap();
    assert_fails(service.stop(MOMENT), Cause::PeerStalled, "did not stop");
    assert_fails(call.wait(), Cause::Aborted, "did not stop");
}

#[test]
fn an_abort_needs_nothing_from_peers_or_from_a_blocked_handler() {
    let (service, rig) = Rig::start(Socket::Tcp);
    let ((deaf, full), (client, handle)) = (rig.open(), rig.open());
    let _unread = [0; 30].map(|_| deaf.start(bare(full, BIG)).unwrap());
    let call = client.start(bare(handle, DEFER)).unwrap();
    let _responder = rig.responder();
    service.abort("the job is over");
    assert_fails(call.wait(), Cause::Aborted, "the job is over");
    let releases = [0; 2].map(|_| rig.release());
    assert!(releases.iter().all(|it| *it.reason() == Reason::Aborted("the job is over".into())));

    let (service, rig) = Rig::start(Socket::Unix);
    let (client, handle) = rig.open();
    client.post(bare(handle, BLOCK)).unwrap();
    while rig.calls.load(SeqCst) < 2 {
        std::thread::sleep(Duration::from_millis(1));
    }
    assert!(!service.abort("now"));
    assert_eq!(rig.release().handle(), handle);
}

#[test]
fn an_alarm_or_a_clients_abort_ends_every_wait() {
    let (_service, rig) = Rig::start(Socket::Tcp);
    let enders: [fn(&Client, &Alarm, Error); 2] =
        [|client, _, error| client.abort(error), |_, alarm, error| alarm.raise(error)];
    for end in enders {
        let alarm = Alarm::default();
        let (client, handle) =
            rig.open_with(ClientOptions { alarm: Some(alarm.clone()), ..Default::default() });
        let call = || assert_fails(client.call(bare(handle, POLL)), Cause::Aborted, "enough");
        std::thread::scope(|scope| {
            (0..3).for_each(|_| drop(scope.spawn(call)));
            std::thread::sleep(MOMENT);
            end(&client, &alarm, Error::new(Cause::Aborted, "enough"));
        });
        call();
    }
}
