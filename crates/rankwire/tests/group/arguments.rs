use rankwire::{Cause, Group, Result, UniqueId};

use crate::{config, job};

#[track_caller]
fn assert_invalid<T: std::fmt::Debug>(result: Result<T>, mentions: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.cause, Cause::InvalidArgument);
    assert!(error.summary.contains(mentions), "{error}");
}

#[test]
fn a_bad_join_is_refused_at_once() {
    let id = UniqueId::new(&config()).unwrap();
    assert_invalid(Group::init(&config(), &id, 2, 2), "no rank 2 among 2");
    assert_invalid(Group::init(&config(), &id, 0, 0), "no rank 0 among 0");
    assert_invalid(Group::init(&config(), &UniqueId::from_bytes([0; 128]), 0, 1), "unique id");
    assert_invalid(UniqueId::try_from(&[1; 127][..]), "not 127");
    assert_eq!(Group::init(&config(), &id, 0, u32::MAX).unwrap_err().cause, Cause::LimitExceeded);
    assert_eq!(format!("{id:?}"), "UniqueId(hidden)");
    Group::init(&config(), &id, 0, 1).unwrap();
}

#[test]
fn a_bad_call_fails_alone() {
    job(2, |group| {
        assert_invalid(group.send(2, 0, b""), "no rank 2");
        assert_invalid(group.recv(9, 0, &mut []), "no rank 9");
        assert_invalid(group.broadcast(2, &mut []), "no root 2");
        assert_invalid(group.allgather(&mut [0; 3]), "3 bytes");
        assert_invalid(group.alltoall(&mut [0; 5]), "5 bytes");
        assert_invalid(group.allgatherv(&mut [0; 3], &[1, usize::MAX]), "sizes");
        assert_invalid(group.among(&[0, 1, 1]), "twice");
        assert_invalid(group.among(&[1 - group.rank()]), "lacks");
        assert_invalid(group.shrink(&[group.rank()]), "left out");
        assert_invalid(group.grow(None, 1), "cannot grow");
        assert_invalid(group.host_ranks(1), "no host 1");
        group.barrier().unwrap();
        group.close().unwrap();
        assert_invalid(group.barrier(), "closed");
    });
}
