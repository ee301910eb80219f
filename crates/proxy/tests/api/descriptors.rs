//! Each test passes one end of a pair. The other end sees the close of its last copy.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use crate::*;

/// Fails unless every copy of the descriptor that `lend` is given gets closed.
#[track_caller]
fn assert_no_leak<T>(lend: impl FnOnce(UnixStream) -> T) -> T {
    let (mut kept, lent) = UnixStream::pair().unwrap();
    let outcome = lend(lent);
    kept.set_read_timeout(Some(SOON)).unwrap();
    assert_eq!(kept.read(&mut [0]).expect("a copy is still open"), 0);
    outcome
}

#[test]
fn descriptors_go_both_ways_and_stay_with_their_own_calls() {
    let (_service, rig) = Rig::start(Socket::Unix);
    let (client, handle) = rig.open();
    let start = |i: usize| {
        let ((kept, lent), bytes) = (UnixStream::pair().unwrap(), vec![0; i * i * 50]);
        let fds = vec![lent.as_fd(); i % 3 * MAX_FDS / 2];
        let request = Request::new(handle, [ECHO, SLOW][i % 2], &bytes).with_fds(&fds);
        (client.queue(request).unwrap(), kept, fds.len())
    };
    for (pending, mut kept, count) in (0..40).map(start).collect::<Vec<_>>() {
        let fds = pending.wait().unwrap().fds;
        fds.into_iter().for_each(|fd| UnixStream::from(fd).write_all(b"x").unwrap());
        kept.set_read_timeout(Some(SOON)).unwrap();
        assert_eq!(kept.read_to_end(&mut Vec::new()).unwrap(), count);
    }
}

#[test]
fn a_call_that_does_not_get_through_leaks_none() {
    let (_service, rig) = Rig::start(Socket::Unix);
    let (client, handle) = rig.open();
    let requests = [FAIL, PANIC, POLL, DEFER].map(|op| bare(handle, op).with_timeout(MOMENT));
    for request in requests.into_iter().chain([bare(Handle(1), ECHO)]) {
        assert_no_leak(|fd| client.call(request.with_fds(&[fd.as_fd()])).unwrap_err());
    }
    let too_many =
        |fd: UnixStream| client.call(bare(handle, ECHO).with_fds(&[fd.as_fd(); MAX_FDS + 1]));
    assert_fails(assert_no_leak(too_many), Cause::LimitExceeded, "descriptors");
    assert_no_leak(|fd| rig.responder().reply(Message::default().with_fd(fd)));
    assert_no_leak(|fd| {
        drop(client.start(bare(handle, ECHO).with_fds(&[fd.as_fd()])).unwrap());
        assert_echoes(&client, handle);
    });
}

#[test]
fn a_client_or_a_service_that_goes_away_leaks_none() {
    let (service, rig) = Rig::start(Socket::Unix);
    assert_no_leak(|fd| {
        let (client, handle) = rig.open();
        for op in [POLL, BIG, BIG, ECHO] {
            client.post(bare(handle, op).with_fds(&[fd.as_fd()])).unwrap();
        }
    });
    let (client, handle) = rig.open();
    let _pending = client.start(bare(handle, DEFER)).unwrap();
    let responder = rig.responder();
    assert_no_leak(|fd| {
        client.post(bare(handle, POLL).with_fds(&[fd.as_fd()])).unwrap();
        service.abort("done");
        responder.reply(Message::default().with_fd(fd));
    });
}

#[test]
fn tcp_refuses_them_in_both_directions() {
    let (_service, rig) = Rig::start(Socket::Tcp);
    let (client, handle) = rig.open();
    let sent = assert_no_leak(|fd| client.call(bare(handle, ECHO).with_fds(&[fd.as_fd()])));
    assert_fails(sent, Cause::InvalidArgument, "on one host");
    let pending = client.start(bare(handle, DEFER)).unwrap();
    assert_no_leak(|fd| rig.responder().reply(Message::default().with_fd(fd)));
    assert_fails(pending.wait(), Cause::RemoteError, "on one host");
    assert_echoes(&client, handle);
}
