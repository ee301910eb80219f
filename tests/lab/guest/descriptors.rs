//! A process that has closed its standard descriptors.

use std::fs;
use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rankwire::socket::Tuning;
use rankwire::store::Store;
use rankwire::{Cancel, Group, UniqueId};

use super::*;

/// Runs `test` in a child with descriptors 0 to 2 closed. They must be closed at its end too.
fn without_stdio(test: impl FnOnce()) {
    in_own_process(MEBIBYTES, || {
        assert_succeeds(sys::fork(|| {
            (0..3).for_each(|fd| nix::unistd::close(fd).unwrap());
            test();
            assert_stdio_is_closed();
        }));
    });
}

fn assert_stdio_is_closed() {
    let is_closed = |fd| fs::read_link(format!("/proc/self/fd/{fd}")).is_err();
    rankwire_tests::wait_until("0 to 2 are closed", || (0..3).all(is_closed));
}

#[test]
fn no_socket_poller_or_waker_takes_a_standard_descriptor() {
    without_stdio(|| {
        let config = local().cancel(Cancel::new());
        let id = UniqueId::new(&config).unwrap();
        let mut joins = [0, 1].map(|rank| Group::iinit(&config, &id, rank, 2).unwrap());
        let groups = joins.each_mut().map(|join| join.wait().unwrap());
        let stores = groups.each_ref().map(|group| Store::open(group).unwrap());
        assert_eq!(stores[1].add("n", 1), Ok(1));
        let _pair = connected();
        assert_stdio_is_closed();
    });
}

#[test]
fn no_descriptor_that_is_passed_or_adopted_stays_a_standard_one() {
    without_stdio(|| {
        let (near, far) = UnixStream::pair().unwrap();
        assert_eq!(near.as_raw_fd(), 0);
        let [mut near, mut far] =
            [near, far].map(|end| Connection::adopt(end.into(), TYPE, &Tuning::default()).unwrap());
        let (listener, mut bytes, mut fds) = (connected().0, Vec::new(), Vec::new());
        near.write_with_fds(&[IoSlice::new(b"!")], &[listener.as_fd(); 4]).unwrap();
        far.read_with_fds(&mut bytes, &mut fds).unwrap();
        assert_eq!(fds.len(), 4);
        assert_stdio_is_closed();
    });
}

/// Moving a descriptor after it has been opened would leave a moment in which a write gets through.
#[test]
fn what_another_thread_prints_meanwhile_goes_nowhere() {
    without_stdio(|| {
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            let printer = scope.spawn(|| {
                let mut tries = (0..).take_while(|_: &u64| !is_over.load(Relaxed));
                let print = || nix::unistd::write(std::io::stdin(), b"printed!");
                tries.all(|_| print() == Err(nix::Error::EBADF))
            });
            let rounds = std::panic::catch_unwind(|| (0..100).for_each(|_| drop(connected())));
            is_over.store(true, Relaxed);
            assert!(rounds.is_ok() && printer.join().unwrap());
        });
    });
}
