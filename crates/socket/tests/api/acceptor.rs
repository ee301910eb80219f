//! Listeners with a thread of their own.

use std::os::fd::AsFd;
use std::sync::Barrier;

use nix::poll::{PollFd, PollFlags, poll};

use super::*;

fn acceptor(options: &ListenOptions) -> (Acceptor, Target) {
    let (listener, target) = tcp_listener(options);
    (Acceptor::new(listener, vec![loopback().ip()]).unwrap(), target)
}

fn is_readable(acceptor: &Acceptor, millis: u16) -> bool {
    poll(&mut [PollFd::new(acceptor.as_fd(), PollFlags::POLLIN)], millis).unwrap() == 1
}

#[test]
fn every_rank_of_a_ring_connects_and_sends_before_any_accepts() {
    const RANKS: usize = 5;
    let (mut listen, mut dial) = options();
    if cfg!(feature = "tls") {
        listen.credentials = listen.credentials.encrypted().unwrap();
        dial.credentials = listen.credentials.clone();
    }
    let ring = [(); RANKS].map(|()| acceptor(&listen));
    let all_connected = Barrier::new(RANKS);
    let rank = |rank: usize| {
        let target = ring[(rank + 1) % RANKS].1.clone();
        let next = Dial::new([target], &dial).connect(&soon());
        all_connected.wait();
        let mut next = next.unwrap();
        next.send(&[rank as u8], &soon()).unwrap();
        let mut from = [0];
        ring[rank].0.accept(&soon()).unwrap().recv(&mut from, &soon()).unwrap();
        assert_eq!(usize::from(from[0]), (rank + RANKS - 1) % RANKS);
    };
    std::thread::scope(|scope| {
        for number in 0..RANKS {
            scope.spawn(move || rank(number));
        }
    });
}

#[test]
fn a_dial_to_a_plain_listener_that_is_not_accepting_says_so() {
    let (listen, dial) = options();
    let (_listener, target) = tcp_listener(&listen);
    let error = Dial::new([target], &dial).connect(&within(200)).unwrap_err();
    assert!(error.likely.as_ref().unwrap().starts_with("its owner is not accepting"), "{error}");
}

#[test]
fn its_descriptor_is_readable_only_while_an_accept_would_not_wait() {
    let (listen, dial) = options();
    let (acceptor, target) = acceptor(&listen);
    assert!(!is_readable(&acceptor, 0));
    let _dialled = Dial::new([target.clone()], &dial).connect(&soon()).unwrap();
    assert!(is_readable(&acceptor, 20_000));
    assert!(acceptor.progress(&Deadline::now()).unwrap().is_some());
    assert!(!is_readable(&acceptor, 0));

    let other_type = DialOptions { socket_type: SocketType::RAS, ..dial };
    Dial::new([target], &other_type).connect(&soon()).unwrap_err();
    assert_eq!(acceptor.accept(&soon()).unwrap_err().cause, Cause::WrongType);
    assert!(!is_readable(&acceptor, 0));
}

#[test]
fn an_accept_ends_at_its_deadline_by_its_flag_or_with_the_listener() {
    let (acceptor, _) = acceptor(&options().0);
    assert_says(&acceptor.accept(&within(20)).unwrap_err(), Cause::NoAnswer, "no caller");
    let cancel = Cancel::new();
    std::thread::scope(|scope| {
        let cancelled = scope.spawn(|| acceptor.accept(&soon().or_cancel(&cancel)));
        let closed = scope.spawn(|| acceptor.accept(&soon()));
        cancel.set();
        assert_eq!(cancelled.join().unwrap().unwrap_err().cause, Cause::Cancelled);
        acceptor.take_listener().unwrap();
        assert_says(&closed.join().unwrap().unwrap_err(), Cause::InvalidArgument, "closed");
    });
}

#[test]
fn callers_past_the_limit_wait_until_one_is_accepted() {
    let (listen, dial) = options();
    let (acceptor, target) = acceptor(&listen);
    let dial = || Dial::new([target.clone()], &dial);
    for _ in 0..256 {
        dial().connect(&soon()).unwrap();
    }
    // The last proof may still be on its way, in which case one more caller gets in.
    let mut late = dial();
    if late.progress(&within(200)).unwrap().is_some() {
        late = dial();
        assert!(late.progress(&within(200)).unwrap().is_none());
        acceptor.accept(&soon()).unwrap();
    }
    acceptor.accept(&soon()).unwrap();
    late.connect(&soon()).unwrap();
}

#[test]
fn the_listener_comes_back_with_its_callers_and_a_drop_frees_the_port() {
    let (listen, dial) = options();
    let (first, target) = acceptor(&listen);
    let address = first.address().unwrap();
    let _dialled = Dial::new([target], &dial).connect(&soon()).unwrap();
    let mut listener = first.take_listener().unwrap();
    listener.accept(&soon()).unwrap();
    drop(Acceptor::new(listener, Vec::new()).unwrap());
    Listener::bind(&Bind::at(address), &listen).unwrap();
}
