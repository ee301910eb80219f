//! Under `ulimit -v`, a group's calls give `limit-exceeded` or wait, and the process lives.

use std::sync::Barrier;

use rankwire::{Cancel, UniqueId};
use rankwire_tests::in_own_process;
use rustix::process::{Resource, Rlimit, setrlimit};

use super::*;

/// More than the process has left, once it is limited.
const LARGE: usize = 160 << 20;
const LEFT: u64 = 96 << 20;

/// Runs two ranks, each with a buffer of [`LARGE`] bytes, in a process that cannot copy one.
fn limited(rank: impl Fn(&Group, Vec<u8>, &Cancel) + Sync) {
    in_own_process(4096, || {
        let config =
            Config::isolated::<&str, &str>([]).interfaces("lo").timeout(Some(seconds(30.0)));
        let (id, ready) = (UniqueId::new(&config).unwrap(), Barrier::new(2));
        let run = |number: u32| {
            let cancel = Cancel::new();
            let group =
                Group::init(&config.clone().cancel(cancel.clone()), &id, number, 2).unwrap();
            let buffer = vec![number as u8 + 1; LARGE];
            if ready.wait().is_leader() {
                let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
                let pages: u64 = statm.split(' ').next().unwrap().parse().unwrap();
                let limit = Some(pages * 4096 + LEFT);
                setrlimit(Resource::As, Rlimit { current: limit, maximum: limit }).unwrap();
            }
            ready.wait();
            rank(&group, buffer, &cancel);
        };
        scope(|scope| [0, 1].map(|number| scope.spawn(move || run(number))).len());
    });
}

fn be_late() {
    sleep(seconds(1.0));
}

#[test]
fn a_send_that_cannot_be_buffered_waits() {
    limited(|group, mut buffer, _| {
        if group.rank() == 0 {
            return group.send(1, 0, &buffer).unwrap();
        }
        be_late();
        assert_eq!(group.recv_vec(0, 0).unwrap_err().cause, Cause::LimitExceeded);
        group.recv(0, 0, &mut buffer).unwrap();
        assert_eq!(buffer[LARGE - 1], 1);
    });
}

#[test]
fn many_buffered_sends_stop_short_of_the_limit() {
    limited(|group, mut buffer, _| {
        for len in [3_000, 200_000] {
            if group.rank() == 1 {
                sleep(seconds(3.0));
            }
            for number in 0..LARGE / len {
                let message = &mut buffer[..len];
                if group.rank() == 0 {
                    message[0] = number as u8;
                    group.send(1, 0, message).unwrap();
                } else {
                    group.recv(0, 0, message).unwrap();
                    assert_eq!(message[0], number as u8);
                }
            }
        }
    });
}

#[test]
fn dropping_a_call_that_cannot_be_copied_waits_for_it() {
    limited(|group, mut buffer, _| {
        if group.rank() == 0 {
            drop(group.iallgather(buffer).unwrap());
        } else {
            be_late();
            group.allgather(&mut buffer).unwrap();
            assert_eq!((buffer[0], buffer[LARGE - 1]), (1, 2));
        }
        group.barrier().unwrap();
    });
}

#[test]
fn cancelling_a_call_that_cannot_be_copied_aborts_its_group() {
    limited(|group, mut buffer, cancel| {
        let [first, second] = [(); 2].map(|()| group.split(0, 0).unwrap().unwrap());
        if group.rank() == 0 {
            cancel.set();
            assert_eq!(first.allgather(&mut buffer).unwrap_err().cause, Cause::Cancelled);
            assert_eq!(second.send(1, 0, &buffer).unwrap_err().cause, Cause::LimitExceeded);
            cancel.clear();
        }
        group.barrier().unwrap();
        for part in [first, second] {
            assert_error(&part.check().unwrap_err(), Cause::Aborted, "0", &["cannot allocate"]);
        }
    });
}

#[test]
fn what_cannot_wait_is_refused() {
    limited(|group, buffer, _| {
        let refused = |error: Error| assert_eq!(error.cause, Cause::LimitExceeded, "{error}");
        refused(group.send(group.rank(), 0, &buffer).unwrap_err());
        refused(group.allgather_each(&buffer).unwrap_err());
        group.barrier().unwrap();
        if group.rank() == 0 {
            refused(loop {
                if let Err(error) = group.send(0, 0, &buffer[..1000]) {
                    break error;
                }
            });
        }
        group.barrier().unwrap();
    });
}
