use rankwire::Cause;

use crate::{each_rank, job, pattern};

#[test]
fn several_threads_share_one_group() {
    job(3, |group| {
        let (next, previous) = ((group.rank() + 1) % 3, (group.rank() + 2) % 3);
        let parts: Vec<_> = (0..4).map(|_| group.split(0, 0).unwrap().unwrap()).collect();
        each_rank(4, |thread| {
            for round in 0..200 {
                let message = pattern(thread + round, round as usize * 997);
                group.send(next, thread as i32, &message).unwrap();
                assert!(group.recv_vec(previous, thread as i32).unwrap().1 == message);
                parts[thread as usize].barrier().unwrap();
            }
        });
    });
}

#[test]
fn one_thread_ends_the_waits_of_the_others() {
    for (abort, cause) in [(true, Cause::Aborted), (false, Cause::InvalidArgument)] {
        job(1, |group| {
            each_rank(4, |thread| match thread {
                0 => {
                    std::thread::sleep(std::time::Duration::from_millis(50));
                    if abort { group.abort("enough") } else { group.close().unwrap() }
                }
                _ => assert_eq!(group.recv(None, 0, &mut []).unwrap_err().cause, cause),
            });
        });
    }
}

#[test]
fn idle_waiters_sleep_through_other_threads_calls() {
    const WAITERS: i32 = 16;
    const ROUND_TRIPS: u64 = 3000;
    let times_woken = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        count.unwrap().trim().parse::<u64>().unwrap()
    };
    job(2, |group| {
        let (me, group) = (group.rank(), &group);
        std::thread::scope(|scope| {
            let wait = move |tag| group.recv_vec(me, tag).map(|_| times_woken()).unwrap();
            let waiters: Vec<_> = (1..=WAITERS).map(|tag| scope.spawn(move || wait(tag))).collect();
            for _ in 0..ROUND_TRIPS {
                group.send(1 - me, 0, b"ping").unwrap();
                group.recv_vec(1 - me, 0).unwrap();
            }
            (1..=WAITERS).for_each(|tag| group.send(me, tag, b"").unwrap());
            // One of them may have driven the sockets all along.
            let woken = waiters.into_iter().map(|waiter| waiter.join().unwrap());
            assert!(woken.filter(|&times| times > ROUND_TRIPS / 10).count() <= 1);
        });
    });
}

#[test]
fn a_panic_inside_a_call_ends_the_rank_and_every_wait_on_it() {
    struct Treacherous;
    impl AsRef<[u8]> for Treacherous {
        fn as_ref(&self) -> &[u8] {
            panic!("a buffer that cannot be read")
        }
    }

    job(2, |group| {
        group.barrier().unwrap();
        if group.rank() == 1 {
            return assert_eq!(
                group.recv_vec(0, 0).unwrap_err().cause,
                rankwire::Cause::PeerExited
            );
        }
        std::thread::scope(|scope| {
            let waiters =
                [1, 2].map(|_| scope.spawn(|| group.recv(1, 0, &mut [0; 8]).unwrap_err()));
            scope.spawn(|| drop(group.isend(1, 0, Treacherous))).join().unwrap_err();
            for error in waiters.map(|waiter| waiter.join().unwrap()) {
                assert!(error.to_string().contains("panicked"), "{error}");
            }
        });
        assert_eq!(group.barrier().unwrap_err().cause, rankwire::Cause::System);
    });
}
