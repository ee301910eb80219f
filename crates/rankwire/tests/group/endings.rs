use std::sync::Barrier;
use std::thread::sleep;
use std::time::Duration;

use rankwire::{Cancel, Cause, Error, Group, UniqueId};

use crate::{config, each_rank, job, job_with, pattern};

const MOMENT: Duration = Duration::from_millis(50);

#[test]
fn an_abort_reaches_every_rank_and_later_calls() {
    job(4, |group| {
        if group.rank() == 2 {
            sleep(MOMENT);
            group.abort("bad\nnews");
        }
        for error in [group.barrier().unwrap_err(), group.check().unwrap_err()] {
            assert_eq!((error.cause, error.ranks.to_string()), (Cause::Aborted, "2".into()));
            assert!(error.to_string().contains(r"bad\nnews"));
        }
    });
}

/// The failure that rank 0 gets when rank 1 fails their group with `error`.
fn passed_on(error: Error) -> Error {
    let mut seen = job(2, |group| {
        if group.rank() == 1 {
            sleep(MOMENT);
            group.fail(error.clone());
        }
        group.barrier().unwrap_err()
    });
    seen.swap_remove(0)
}

#[test]
fn a_ranks_own_error_reaches_the_others_whole_and_says_whose_it_is() {
    let error =
        passed_on(Error::new(Cause::FdsExhausted, "cannot open it").with_note("limit of 9"));
    assert_eq!((error.cause, error.ranks.to_string()), (Cause::FdsExhausted, "1".into()));
    assert!(error.summary.starts_with("rank 1 (") && error.summary.ends_with(": cannot open it"));
    assert_eq!(error.evidence.notes, ["limit of 9"]);
}

#[test]
fn an_error_that_the_others_cannot_take_becomes_an_abort() {
    let huge = Error::new(Cause::System, "no luck").with_note("x".repeat(8 << 20));
    let of_one_call =
        [Cause::Cancelled, Cause::InvalidArgument, Cause::LimitExceeded, Cause::RemoteError];
    let errors = of_one_call.map(|cause| Error::new(cause, "no luck"));
    for error in errors.into_iter().chain([huge]).map(passed_on) {
        assert_eq!((error.cause, error.ranks.to_string()), (Cause::Aborted, "1".into()));
        assert!(error.summary.ends_with(": no luck"), "{error}");
    }
}

#[test]
fn a_rank_that_closes_early_still_delivers() {
    job(3, |group| match group.rank() {
        0 => (1..3).for_each(|peer| group.send(peer, 0, &pattern(peer, 3_000_000)).unwrap()),
        me => {
            sleep(MOMENT);
            assert!(group.recv_vec(0, 0).unwrap().1 == pattern(me, 3_000_000));
            let error = group.recv_vec(0, 0).unwrap_err();
            assert_eq!((error.cause, error.peer.rank), (Cause::PeerExited, Some(0)));
        }
    });
}

#[test]
fn a_stall_names_the_rank_that_never_called() {
    let over = Barrier::new(4);
    job_with(&config().timeout(Some(Duration::from_secs(1))), 4, |group| {
        let result = match group.rank() {
            3 => None,
            2 => Some(group.recv(3, 0, &mut []).map(drop)),
            _ => Some(group.barrier()),
        };
        over.wait();
        for error in result.into_iter().map(Result::unwrap_err) {
            assert_eq!((error.cause, error.ranks.to_string()), (Cause::PeerStalled, "3".into()));
        }
    });
}

#[test]
fn a_cancelled_call_is_made_again() {
    let (id, step) = (UniqueId::new(&config()).unwrap(), Barrier::new(2));
    each_rank(2, |rank| {
        let cancel = Cancel::new();
        let group = Group::init(&config().cancel(cancel.clone()), &id, rank, 2).unwrap();
        let mut all = [rank as u8 + 1; 2];
        if rank == 0 {
            std::thread::scope(|scope| {
                scope.spawn(|| (sleep(MOMENT), cancel.set()));
                assert_eq!(group.allgather(&mut all).unwrap_err().cause, Cause::Cancelled);
            });
            assert_eq!(group.recv(1, 0, &mut []).unwrap_err().cause, Cause::Cancelled);
            cancel.clear();
        }
        step.wait();
        group.allgather(&mut all).unwrap();
        assert_eq!(all, [1, 2]);
        group.barrier().unwrap();
    });
}

#[test]
fn a_cancelled_shrink_or_grow_is_made_again() {
    let [first, second] = [(); 2].map(|()| UniqueId::new(&config()).unwrap());
    let step = Barrier::new(2);
    each_rank(2, |rank| {
        let cancel = Cancel::new();
        let config = config().timeout(Some(Duration::from_secs(5))).cancel(cancel.clone());
        let group = Group::init(&config, &first, rank, 2).unwrap();
        let calls: [&dyn Fn() -> rankwire::Result<Group>; 2] =
            [&|| group.shrink(&[]), &|| group.grow(Some(&second), 2)];
        let results = calls.map(|call| {
            if rank == 0 {
                cancel.set();
                assert_eq!(call().unwrap_err().cause, Cause::Cancelled);
                cancel.clear();
            }
            step.wait();
            call()?.barrier()
        });
        assert_eq!(results, [Ok(()), Ok(())]);
    });
}

#[test]
fn a_cancelled_allgather_each_cannot_be_taken_for_the_next() {
    let (id, step) = (UniqueId::new(&config()).unwrap(), Barrier::new(2));
    each_rank(2, |rank| {
        let cancel = Cancel::new();
        let group = Group::init(&config().cancel(cancel.clone()), &id, rank, 2).unwrap();
        if rank == 0 {
            cancel.set();
            assert_eq!(group.allgather_each(b"a").unwrap_err().cause, Cause::Cancelled);
            cancel.clear();
        }
        step.wait();
        assert_eq!(group.allgather_each(b"a").unwrap_err().cause, Cause::Aborted);
    });
}

#[test]
fn cancel_ends_a_join() {
    let cancel = Cancel::new();
    let config = config().cancel(cancel.clone());
    let id = UniqueId::new(&config).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| (sleep(MOMENT), cancel.set()));
        assert_eq!(Group::init(&config, &id, 0, 2).unwrap_err().cause, Cause::Cancelled);
    });
}
