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
