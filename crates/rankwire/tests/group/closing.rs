use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use rankwire::{Cancel, Cause, Group, SocketType, UniqueId};

use crate::{config, each_rank, job, job_with, pattern};

const MOMENT: Duration = Duration::from_millis(50);
/// A message this long waits at its sender.
const LONG: usize = 200_000;

#[test]
fn close_reports_a_buffered_send_that_a_failure_took() {
    for closes_first in [false, true] {
        let step = Barrier::new(2);
        job(2, |group| {
            if group.rank() == 1 {
                step.wait();
                sleep(MOMENT);
                return group.abort("it never receives");
            }
            group.send(1, 0, &pattern(0, LONG)).unwrap();
            step.wait();
            while !closes_first && group.check().is_ok() {
                sleep(MOMENT);
            }
            let error = group.close().unwrap_err();
            assert_eq!(error.cause, Cause::Aborted);
            assert!(error.to_string().contains("to rank 1"), "{error}");
        });
    }
}

#[test]
fn a_rank_that_aborts_is_not_told_of_its_own_lost_sends() {
    let step = Barrier::new(2);
    job(2, |group| {
        if group.rank() == 0 {
            group.send(1, 0, &pattern(0, LONG)).unwrap();
            group.abort("it has changed its mind");
            group.close().unwrap();
        }
        step.wait();
    });
}

#[test]
fn a_close_under_the_cancel_flag_is_no_crash() {
    for owes in [false, true] {
        let (id, step) = (UniqueId::new(&config()).unwrap(), Barrier::new(2));
        each_rank(2, |rank| {
            let cancel = Cancel::new();
            let group = Group::init(&config().cancel(cancel.clone()), &id, rank, 2).unwrap();
            let pair = group.split(0, 0).unwrap().unwrap();
            if rank == 0 {
                if owes {
                    group.send(1, 0, &pattern(0, LONG)).unwrap();
                }
                pair.close().unwrap();
                cancel.set();
                let cause = group.close().err().map(|error| error.cause);
                step.wait();
                assert_eq!(cause, owes.then_some(Cause::Cancelled));
            } else {
                step.wait();
                let error = group.recv_vec(0, 0).unwrap_err();
                assert!(!error.to_string().contains("no goodbye"), "{error}");
                group.check().unwrap();
            }
        });
    }
}

#[test]
fn closing_a_list_of_ranks_ends_its_calls() {
    let step = Barrier::new(2);
    job_with(&config().timeout(Some(Duration::from_secs(5))), 2, |group| {
        let causes = (group.rank() == 0).then(|| {
            let list = group.among(&[0, 1]).unwrap();
            let mut receive = list.irecv_vec(1, 0).unwrap();
            list.close().unwrap();
            let received = receive.wait().unwrap_err().cause;

            let list = group.among(&[1, 0]).unwrap();
            let mut barrier = list.ibarrier().unwrap();
            list.close().unwrap();
            [received, barrier.wait().unwrap_err().cause]
        });
        step.wait();
        assert!(causes.is_none_or(|it| it == [Cause::InvalidArgument, Cause::Aborted]));
        group.among(&[0, 1]).unwrap().barrier().unwrap();
    });
}

#[test]
fn a_rank_that_is_leaving_makes_no_group() {
    let step = Barrier::new(2);
    job(2, |group| {
        let mut split = group.isplit(0, 0).unwrap();
        group.barrier().unwrap();
        if group.rank() == 1 {
            step.wait();
            return drop(group.recv_vec(0, 0).unwrap());
        }
        group.send(1, 0, &pattern(0, LONG)).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| group.close().unwrap());
            while group.check().is_ok() {
                sleep(MOMENT);
            }
            sleep(10 * MOMENT);
            let made = split.wait();
            step.wait();
            assert_eq!(made.unwrap_err().cause, Cause::InvalidArgument);
        });
    });
}

#[test]
fn a_sink_may_own_what_needs_the_group_to_be_dropped() {
    job(1, |group| {
        let sink = || {
            let request = group.irecv_vec(0, 0).unwrap();
            move |_, _| panic!("nobody dials while {request:?} waits")
        };
        group.accept_with(SocketType::NET_IB, sink()).unwrap();
        group.accept_with(SocketType::NET_IB, sink()).unwrap_err();
        group.stop_accepting(SocketType::NET_IB).unwrap();
        group.accept_with(SocketType::NET_IB, sink()).unwrap();
        group.close().unwrap();
    });
}

#[test]
fn closing_a_subgroup_does_not_wait_for_a_later_receive() {
    job(2, |group| {
        let pair = group.split(0, 0).unwrap().unwrap();
        if group.rank() == 0 {
            pair.send(1, 0, &pattern(0, LONG)).unwrap();
            pair.close().unwrap();
        }
        group.barrier().unwrap();
        if group.rank() == 1 {
            assert_eq!(pair.recv_vec(0, 0).unwrap().1, pattern(0, LONG));
        }
    });
}
