use crate::*;

#[test]
fn messages_of_any_size_come_back_whole() {
    for socket in SOCKETS {
        let (_service, rig) = Rig::start(socket);
        let (client, handle) = rig.open();
        assert_eq!(client.call(Request::init(b"its own")).unwrap().bytes, b"its own");
        let messages = [0, 1, 8 << 10, 32 << 10, 100_003, 5 << 20, 2]
            .map(|len| (0..len).map(|i| (i % 251) as u8).collect::<Vec<_>>());
        for op in [ECHO, SLOW] {
            let start = |bytes| client.start(Request::new(handle, op, bytes)).unwrap();
            let pending: Vec<_> = messages.iter().map(|bytes| start(bytes)).collect();
            for (pending, bytes) in pending.into_iter().zip(&messages).rev() {
                assert!(pending.wait().unwrap().bytes == *bytes);
            }
        }
    }
}

#[test]
fn any_number_of_calls_is_in_flight_from_several_threads() {
    let (_service, rig) = Rig::start(Socket::Unix);
    let (client, handle) = rig.open();
    let thread = |thread: u32| {
        let numbers = (0..20_000).map(|i| (4 * i + thread).to_le_bytes());
        let queue = |bytes: [u8; 4]| (client.queue(Request::new(handle, ECHO, &bytes)), bytes);
        for (pending, bytes) in numbers.map(queue).collect::<Vec<_>>() {
            assert_eq!(pending.unwrap().wait().unwrap().bytes, bytes);
        }
        (0..500).for_each(|_| assert_echoes(&client, handle));
    };
    std::thread::scope(|scope| (0..4).for_each(|i| drop(scope.spawn(move || thread(i)))));
}

#[test]
fn another_thread_answers_in_any_order() {
    let (_service, rig) = Rig::start(Socket::Tcp);
    let (client, handle) = rig.open();
    let [mut first, second, third] = [0; 3].map(|_| client.start(bare(handle, DEFER)).unwrap());
    let [to_first, to_second, to_third] = [0; 3].map(|_| rig.responder());
    drop(to_third);
    to_second.fail("no such buffer");
    assert_fails(third.wait(), Cause::RemoteError, "without an answer");
    assert_fails(second.wait(), Cause::RemoteError, "no such buffer");
    assert!(first.poll().unwrap().is_none());
    to_first.reply("late");
    assert_eq!(first.wait_for(SOON).unwrap().unwrap().bytes, b"late");
    assert_fails(first.poll(), Cause::InvalidArgument, "is over");
}

#[test]
fn an_error_or_a_panic_fails_one_call() {
    let (_service, rig) = Rig::start(Socket::Tcp);
    let (client, handle) = rig.open();
    let error = client.call(bare(handle, FAIL)).unwrap_err();
    assert_eq!(error.evidence.notes, ["on mlx5_0"]);
    assert_fails(Err::<(), _>(error), Cause::RemoteError, r"out of \u{1b}[2Jqueue pairs");
    assert_fails(client.call(bare(handle, PANIC)), Cause::RemoteError, "panicked: a bug");
    client.post(bare(handle, FAIL)).unwrap();
    assert_echoes(&client, handle);
    assert_fails(client.call(Request::init(&[PANIC.0 as u8])), Cause::RemoteError, "init to");
    assert_eq!(*rig.release().reason(), Reason::InitFailed);
}

#[test]
fn a_stale_or_foreign_handle_never_reaches_the_handler() {
    let (_service, rig) = Rig::start(Socket::Unix);
    let ((client, stale), (other, foreign)) = (rig.open(), rig.open());
    let closing = client.start(Request::close(stale)).unwrap();
    drop(rig.release());
    closing.wait().unwrap();
    for request in
        [stale, foreign, Handle(0)].map(|it| [bare(it, ECHO), Request::close(it)]).concat()
    {
        assert_fails(client.call(request), Cause::InvalidArgument, "handle");
    }
    assert_eq!(rig.calls.load(SeqCst), 2);
    assert_echoes(&other, foreign);
}

#[test]
fn a_call_follows_an_init_without_waiting_for_its_handle() {
    let (_service, rig) = Rig::start(Socket::Tcp);
    let (client, first) = rig.open();
    client.post(Request::init(&[])).unwrap();
    let second = client.call(bare(Handle::LATEST, ECHO)).unwrap().handle;
    assert!(second != first && second != Handle::LATEST);
    assert_echoes(&client, second);
    client.post(Request::init(&[PANIC.0 as u8])).unwrap();
    assert_fails(client.call(bare(Handle::LATEST, ECHO)), Cause::InvalidArgument, "not open");
}

#[test]
fn a_recycled_buffer_holds_the_next_reply_of_its_size_and_nothing_of_the_last() {
    let (_service, rig) = Rig::start(Socket::Unix);
    let (client, handle) = rig.open();
    let echo = |bytes: &[u8]| client.call(Request::new(handle, ECHO, bytes)).unwrap().bytes;
    let used = echo(&[1; 300_000]);
    let place = used.as_ptr();
    client.recycle(used);
    let (short, next) = (echo(&[2; 100_000]), echo(&[3; 200_000]));
    assert!(short == [2; 100_000] && next == [3; 200_000]);
    assert_eq!((next.as_ptr(), next.capacity()), (place, 300_000));
}

#[test]
fn a_call_ends_at_its_deadline_and_is_polled_without_spinning() {
    let (_service, rig) = Rig::start(Socket::Tcp);
    let ((client, handle), started) = (rig.open(), Instant::now());
    let request = bare(handle, POLL).with_timeout(Duration::from_millis(300)).named("map");
    assert_fails(client.call(request), Cause::PeerStalled, "map to the proxy of 127.0.0.1");
    rig.withdrawals.recv_timeout(SOON).unwrap();
    let polls = rig.calls.load(SeqCst);
    assert!((3..50 + started.elapsed().as_millis() as usize / 20).contains(&polls), "{polls}");
    std::thread::sleep(MOMENT);
    assert_eq!(rig.calls.load(SeqCst), polls);
    assert_echoes(&client, handle);
}

#[test]
fn a_withdrawn_call_is_cancelled_unless_it_has_been_answered() {
    let (_service, rig) = Rig::start(Socket::Unix);
    let (client, handle) = rig.open();
    let [mut kept, mut lost] = [0; 2].map(|_| client.start(bare(handle, DEFER)).unwrap());
    rig.responder().reply("in time");
    kept.withdraw();
    lost.withdraw();
    assert_eq!(kept.wait().unwrap().bytes, b"in time");
    assert_fails(lost.wait(), Cause::Cancelled, "withdrawn");
}

#[test]
fn the_cancel_flag_ends_waits_and_leaves_their_calls() {
    let ((_service, rig), cancel) = (Rig::start(Socket::Unix), Cancel::new());
    let options = ClientOptions { cancel: Some(cancel.clone()), ..ClientOptions::default() };
    let (client, handle) = rig.open_with(options);
    let mut calls = [0; 2].map(|_| client.start(bare(handle, DEFER)).unwrap());
    std::thread::scope(|scope| {
        for call in &mut calls {
            scope.spawn(|| assert_fails(call.wait_for(SOON), Cause::Cancelled, "flag"));
        }
        std::thread::sleep(MOMENT);
        cancel.set();
    });
    cancel.clear();
    for call in calls {
        rig.responder().reply("done");
        assert_eq!(call.wait().unwrap().bytes, b"done");
    }
}

#[test]
fn one_thread_drives_both_ends() {
    for socket in SOCKETS {
        let (mut service, rig) = Rig::unspawned(socket);
        let client =
            Client::dial(rig.dial(), ClientOptions { timeout: SOON, ..Default::default() });
        let mut init = client.unwrap().start(Request::init(&[SLOW.0 as u8])).unwrap();
        while init.poll().unwrap().is_none() {
            assert!(service.progress(Some(Duration::from_millis(1))).unwrap());
        }
        drop(rig.releases);
        service.stop(SOON).unwrap();
        assert!(!service.progress(None).unwrap());
    }
}

#[test]
fn a_failed_dial_is_the_failure_of_its_calls() {
    let (service, rig) = Rig::start(Socket::Tcp);
    drop(service);
    let options = ClientOptions { timeout: 4 * MOMENT, ..ClientOptions::default() };
    let client = Client::dial(rig.dial(), options).unwrap();
    assert_fails(client.call(Request::init(b"").with_timeout(MOMENT)), Cause::Refused, "init");
    assert!(client.failure().is_none());
    assert_fails(client.call(Request::init(b"")), Cause::Refused, "127.0.0.1");
    assert_eq!(client.failure().unwrap().cause, Cause::Refused);
}
