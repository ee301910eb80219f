use std::time::Duration;

use rankwire::socket::Deadline;
use rankwire::{Cause, Group, SocketType, UniqueId};

use crate::{config, each_rank, job};

fn world_ranks(group: &Group) -> Vec<u8> {
    let mut all = vec![group.world_rank(group.rank()).unwrap() as u8; group.size() as usize];
    group.allgather(&mut all).unwrap();
    all
}

#[test]
fn a_split_orders_by_key_and_outlives_its_parent() {
    let seen = job(5, |group| {
        let me = group.rank() as i32;
        let part = group.split((me < 4).then_some(me % 2), -me).unwrap();
        group.close().unwrap();
        part.map(|part| world_ranks(&part))
    });
    let (even, odd) = (Some(vec![2, 0]), Some(vec![3, 1]));
    assert_eq!(seen, [even.clone(), odd.clone(), even, odd, None]);
}

#[test]
fn only_the_listed_ranks_call() {
    job(4, |group| {
        for _ in (0..3).filter(|_| group.rank() != 2) {
            assert_eq!(world_ranks(&group.among(&[3, 0, 1]).unwrap()), [3, 0, 1]);
        }
        assert_eq!(world_ranks(&group.on_this_host().unwrap()), [0, 1, 2, 3]);
    });
}

#[test]
fn a_failed_group_shrinks() {
    job(4, |group| {
        if group.rank() == 0 {
            return group.abort("it is leaving");
        }
        assert_eq!(group.barrier().unwrap_err().cause, Cause::Aborted);
        assert_eq!(world_ranks(&group.shrink(&[0]).unwrap()), [1, 2, 3]);
    });
}

#[test]
fn a_group_grows_and_keeps_its_numbers() {
    let [first, second] = [(); 2].map(|()| UniqueId::new(&config()).unwrap());
    each_rank(5, |rank| {
        let grown = match rank {
            0..3 => Group::init(&config(), &first, rank, 3)
                .unwrap()
                .grow((rank == 1).then_some(&second), 5),
            _ => Group::init(&config(), &second, rank, 5),
        };
        assert_eq!(world_ranks(&grown.unwrap()), [0, 1, 2, 3, 4]);
    });
}

#[test]
fn ranks_open_typed_connections_to_each_other() {
    job(2, |group| {
        let deadline = Deadline::after(Duration::from_secs(20));
        let mut ours = group.connect(1 - group.rank(), SocketType::NET_IB).unwrap();
        ours.send(&[group.rank() as u8], &deadline).unwrap();
        let (sender, accepted) = std::sync::mpsc::channel();
        group
            .accept_with(SocketType::NET_IB, move |connection, from| {
                sender.send((connection, from)).unwrap()
            })
            .unwrap();
        let (mut theirs, from) = accepted.recv().unwrap();
        let mut byte = [9];
        theirs.recv(&mut byte, &deadline).unwrap();
        assert_eq!([from, byte[0].into()], [1 - group.rank(); 2]);
    });
}
