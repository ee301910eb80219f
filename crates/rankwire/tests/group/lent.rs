//! A call that ends early gives its buffer back for good.
//!
//! The sockets read and write a caller's memory in place. Each test here frees that memory the moment
//! that its call returns or unwinds, while the peer goes on. `tests/run sanitizer` runs them under
//! AddressSanitizer, which reports any later use.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{scope, sleep};
use std::time::Duration;

use rankwire::{Cancel, Cause, Config, Group, Result, SocketType, UniqueId};

use crate::{config, each_rank, pattern};

/// Far more than a socket holds, so a transfer takes many turns.
const LARGE: usize = 4 << 20;
/// When a call is cut short: before its transfer, and at several points within it.
const MOMENTS_US: [u64; 4] = [0, 300, 1500, 6000];

#[derive(Clone, Copy, Debug)]
enum Call {
    Send,
    Recv,
    Allgather,
    Broadcast(u32),
    Alltoall,
}

const CALLS: [Call; 6] = [
    Call::Send,
    Call::Recv,
    Call::Allgather,
    Call::Broadcast(0),
    Call::Broadcast(1),
    Call::Alltoall,
];

impl Call {
    /// Makes rank 0's call, or its counterpart on rank 1, on a buffer that is freed at once if it fails.
    fn make(self, group: &Group) -> Result<Vec<u8>> {
        let mut buffer = pattern(group.rank(), LARGE);
        let peer = 1 - group.rank();
        match (self, group.rank()) {
            (Call::Send, 0) | (Call::Recv, 1) => group.send(peer, 0, &buffer),
            (Call::Send | Call::Recv, _) => group.recv(peer, 0, &mut buffer).map(drop),
            (Call::Allgather, _) => group.allgather(&mut buffer),
            (Call::Broadcast(root), _) => group.broadcast(root, &mut buffer),
            (Call::Alltoall, _) => group.alltoall(&mut buffer),
        }?;
        Ok(buffer)
    }

    /// What rank 1's buffer holds after the call.
    fn result_on_rank_1(self) -> Vec<u8> {
        let [theirs, ours] = [0, 1].map(|rank| pattern(rank, LARGE));
        match self {
            Call::Send | Call::Broadcast(0) => theirs,
            Call::Recv | Call::Broadcast(_) => ours,
            Call::Allgather => [&theirs[..LARGE / 2], &ours[LARGE / 2..]].concat(),
            Call::Alltoall => [&theirs[LARGE / 2..], &ours[LARGE / 2..]].concat(),
        }
    }
}

/// Two ranks, of which only rank 0 has `first`.
fn pair(first: &Config) -> [Group; 2] {
    let configs = [first, &config()];
    let id = UniqueId::new(&config()).unwrap();
    each_rank(2, |rank| Group::init(configs[rank as usize], &id, rank, 2).unwrap())
        .try_into()
        .unwrap()
}

/// Makes `call` on both ranks, and runs `disturb` meanwhile.
fn race(
    call: Call,
    ranks: &[Group; 2],
    moment_us: u64,
    disturb: impl FnOnce() + Send,
    then: impl FnOnce(Result<Vec<u8>>),
) -> Result<Vec<u8>> {
    scope(|scope| {
        let peer = scope.spawn(|| call.make(&ranks[1]));
        let disturber = scope.spawn(|| {
            sleep(Duration::from_micros(moment_us));
            disturb();
        });
        let result = call.make(&ranks[0]);
        disturber.join().unwrap();
        then(result);
        peer.join().unwrap()
    })
}

#[test]
fn a_cancelled_call_goes_on_without_its_buffer() {
    let cancel = Cancel::new();
    let ranks = pair(&config().cancel(cancel.clone()));
    for call in [Call::Send, Call::Recv, Call::Allgather, Call::Broadcast(0), Call::Broadcast(1)] {
        for moment in MOMENTS_US {
            let repeat_if_cancelled = |result: Result<_>| {
                cancel.clear();
                if let Err(error) = result {
                    assert_eq!(error.cause, Cause::Cancelled, "{error}");
                    call.make(&ranks[0]).unwrap();
                }
            };
            let result = race(call, &ranks, moment, || cancel.set(), repeat_if_cancelled);
            assert!(result.unwrap() == call.result_on_rank_1(), "{call:?} at {moment} us");
        }
    }
    // This one cannot be made again, so cancelling it aborts the group.
    match race(Call::Alltoall, &ranks, MOMENTS_US[2], || cancel.set(), drop) {
        Ok(bytes) => assert!(bytes == Call::Alltoall.result_on_rank_1()),
        Err(error) => assert_eq!(error.cause, Cause::Aborted, "{error}"),
    }
}

#[test]
fn a_call_whose_group_is_aborted_or_closed_lets_go() {
    for call in CALLS {
        for moment in MOMENTS_US {
            let ranks = pair(&config());
            let _ = race(call, &ranks, moment, || ranks[0].abort("enough"), drop);
            assert_eq!(ranks[1].barrier().unwrap_err().cause, Cause::Aborted);

            let ranks = pair(&config());
            let _ = race(call, &ranks, moment, || drop(ranks[0].close()), drop);
            assert!(ranks[1].barrier().is_err());
        }
    }
}

#[test]
fn a_call_that_has_timed_out_is_not_reached_by_a_late_peer() {
    scope(|scope| {
        for call in [Call::Recv, Call::Allgather, Call::Broadcast(1), Call::Alltoall] {
            scope.spawn(move || {
                let ranks = pair(&config().timeout(Some(Duration::from_secs(1))));
                assert_eq!(call.make(&ranks[0]).unwrap_err().cause, Cause::PeerStalled);
                let _ = call.make(&ranks[1]);
            });
        }
    });
}

#[test]
fn a_request_that_is_dropped_or_abandoned_goes_on_without_its_buffer() {
    fn give_up<T>(mut request: rankwire::Request<T>, moment_us: u64, abandons: bool) -> bool {
        let has_ended = request.wait_timeout(Duration::from_micros(moment_us)).unwrap().is_some();
        if abandons {
            request.abandon();
        }
        has_ended
    }

    let [first, second] = &pair(&config());
    for (turn, moment) in MOMENTS_US.into_iter().enumerate() {
        let abandons = turn % 2 == 1;
        scope(|scope| {
            scope.spawn(|| {
                for call in [Call::Send, Call::Allgather, Call::Recv] {
                    assert!(call.make(second).unwrap() == call.result_on_rank_1(), "{call:?}");
                }
            });
            give_up(first.isend(1, 0, pattern(0, LARGE)).unwrap(), moment, abandons);
            give_up(first.iallgather(pattern(0, LARGE)).unwrap(), moment, abandons);
            if !give_up(first.irecv(1, 0, vec![0; LARGE]).unwrap(), moment, abandons) {
                assert!(Call::Recv.make(first).unwrap() == pattern(1, LARGE));
            }
        });
    }
}

/// The sink runs on whichever thread drives the sockets: the caller's own, or the standby thread.
#[test]
fn a_panic_under_a_call_leaves_its_buffer_alone() {
    for call in CALLS {
        let [first, second] = &pair(&config());
        first.accept_with(SocketType::RAS, |_, _| panic!("the sink's own bug")).unwrap();
        scope(|scope| {
            scope.spawn(|| {
                sleep(Duration::from_millis(20));
                let _connection = second.connect(0, SocketType::RAS);
                let _ = call.make(second);
            });
            let _ =
                catch_unwind(AssertUnwindSafe(|| call.make(first).and_then(|_| first.barrier())));
            assert_eq!(first.barrier().unwrap_err().cause, Cause::System);
        });
    }
}
