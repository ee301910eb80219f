//! Each limit of a group is reached and then passed, under a cap on memory and time.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use rankwire::limits::*;
use rankwire_tests::{Usage, in_own_process, sys, wait_until};

use super::*;

/// Long enough for a sender that is not held back to show it.
const MOMENT: Duration = Duration::from_millis(200);

#[track_caller]
fn assert_over<T>(result: rankwire::Result<T>, limit: impl ToString) {
    assert_says(&result.map(drop).unwrap_err(), Cause::LimitExceeded, &limit.to_string());
}

#[test]
fn ranks() {
    in_own_process(256, || {
        let config = patient().one_host().job_key(&format!("limits {}", std::process::id()));
        let join = |nranks| Group::join(&config.clone().timeout(Some(MOMENT)), 0, nranks);
        assert_says(&join(MAX_RANKS).unwrap_err(), Cause::MissingRanks, "ranks 1-4194303");
        assert_over(join(MAX_RANKS + 1), MAX_RANKS);
        assert_over(join(u32::MAX), MAX_RANKS);
    });
}

#[test]
fn settings_that_must_agree() {
    in_own_process(128, || {
        let config = |len| patient().interfaces("lo").must_agree("x", "y".repeat(len));
        let id = UniqueId::new(&config(0)).unwrap();
        assert_over(Group::init(&config(MAX_SETTINGS), &id, 0, 2), MAX_SETTINGS);
        each_rank(2, |rank| Group::init(&config(MAX_SETTINGS - 16), &id, rank, 2).unwrap());
    });
}

#[test]
fn the_length_of_a_message() {
    in_own_process(128, || {
        let too_long = sys::zeros((MAX_MESSAGE as usize + 1).try_into().unwrap());
        local_job(2, |group| {
            assert_over(group.send(0, 0, too_long), MAX_MESSAGE);
            group.barrier().unwrap();
        });
    });
}

#[test]
fn a_message_that_its_receiver_has_no_memory_for() {
    in_own_process(128, || {
        let long = sys::zeros((4 << 30).try_into().unwrap());
        local_job(2, |group| {
            if group.rank() == 0 {
                assert_says(&group.send(1, 0, long).unwrap_err(), Cause::Aborted, "no room");
            } else {
                assert_over(group.recv_vec(0, 0), long.len());
                group.abort("no room");
            }
        });
    });
}

#[test]
fn requests_in_flight() {
    in_own_process(256, || {
        local_job(1, |group| {
            let receive = |tag: usize| group.irecv_vec(0, tag as i32);
            let mut requests: Vec<_> = (0..MAX_REQUESTS).map(|tag| receive(tag).unwrap()).collect();
            assert_over(receive(0), MAX_REQUESTS);
            assert_over(group.barrier(), MAX_REQUESTS);
            requests.pop();
            group.barrier().unwrap();
        });
    });
}

#[test]
fn open_groups() {
    in_own_process(256, || {
        local_job(1, |group| {
            let mut parts: Vec<_> = (1..MAX_GROUPS).map(|_| group.split(0, 0).unwrap()).collect();
            assert_over(group.split(0, 0), MAX_GROUPS);
            parts.pop();
            group.split(0, 0).unwrap();
        });
    });
}

#[test]
fn unclaimed_messages_hold_their_sender_back() {
    const FIT: usize = CREDIT_WINDOW / (128 + 8) + MAX_UNCLAIMED;
    in_own_process(256, || {
        let sent = AtomicUsize::new(0);
        local_job(2, |group| {
            if group.rank() == 1 {
                wait_until("the limit is reached", || sent.load(Ordering::Relaxed) >= FIT);
                thread::sleep(MOMENT);
                assert_eq!(sent.load(Ordering::Relaxed), FIT);
            }
            for number in 0..FIT + 1000 {
                if group.rank() == 0 {
                    group.send(1, 0, &number.to_le_bytes()).unwrap();
                    sent.fetch_add(1, Ordering::Relaxed);
                } else {
                    assert_eq!(group.recv_vec(0, 0).unwrap().1, number.to_le_bytes());
                }
            }
        });
    });
}

#[test]
fn unclaimed_bytes_hold_their_sender_back() {
    const LEN: usize = 16 << 20;
    const FIT: usize = MAX_BUFFERED / LEN;
    in_own_process((MAX_BUFFERED >> 20) + 192, || {
        let sent = AtomicUsize::new(0);
        local_job(2, |group| {
            let mut message = vec![0; LEN];
            if group.rank() == 1 {
                wait_until("the buffer is full", || sent.load(Ordering::Relaxed) >= FIT);
                thread::sleep(MOMENT);
                assert_eq!(sent.load(Ordering::Relaxed), FIT);
            }
            for number in 0..FIT as u8 + 16 {
                if group.rank() == 0 {
                    message[LEN - 1] = number;
                    group.send(1, 0, &message).unwrap();
                    sent.fetch_add(1, Ordering::Relaxed);
                } else {
                    group.recv(0, 0, &mut message).unwrap();
                    assert_eq!(message[LEN - 1], number);
                }
            }
        });
    });
}

#[test]
fn the_root_of_broadcasts_runs_only_so_far_ahead() {
    in_own_process(128, || {
        let joined = Barrier::new(2);
        local_job(2, |group| {
            let before = Usage::now();
            joined.wait();
            if group.rank() == 1 {
                thread::sleep(MOMENT);
                assert!(Usage::now().heap < before.heap + (4 << 20));
            }
            for number in 0..4000 {
                let mut data = [if group.rank() == 0 { number as u8 } else { 0 }; 60_000];
                group.broadcast(0, &mut data).unwrap();
                assert_eq!(data[59_999], number as u8);
            }
        });
    });
}
