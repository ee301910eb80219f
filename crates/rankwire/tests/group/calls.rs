use rankwire::{Cause, Envelope, Group, UniqueId};

use crate::{config, each_rank, job, pattern};

const SIZES: [usize; 6] = [0, 1, 1000, 70_000, 200_000, 2_500_001];

#[test]
fn collectives_give_the_right_bytes() {
    for nranks in [1, 2, 5] {
        job(nranks, |group| {
            let me = group.rank();
            let blocks = |block: &dyn Fn(u32) -> Vec<u8>| {
                (0..nranks).map(block).collect::<Vec<_>>().concat()
            };
            for len in SIZES {
                let expected: Vec<u8> = blocks(&|rank| pattern(rank, len));
                let mut all = vec![0; expected.len()];
                all[me as usize * len..][..len].copy_from_slice(&pattern(me, len));
                group.allgather(&mut all).unwrap();
                assert!(all == expected, "allgather of {len}");

                let root = nranks - 1;
                let mut data = pattern(me, len);
                group.broadcast(root, &mut data).unwrap();
                assert!(data == pattern(root, len), "broadcast of {len}");

                let mut cells = blocks(&|to| pattern(me * 9 + to, len));
                group.alltoall(&mut cells).unwrap();
                assert!(cells == blocks(&|from| pattern(from * 9 + me, len)));

                let each = group.allgather_each(&pattern(me, len * me as usize)).unwrap();
                assert!(
                    each.into_iter().eq((0..nranks).map(|rank| pattern(rank, len * rank as usize)))
                );
                group.barrier().unwrap();
            }
            group.close().unwrap();
        });
    }
}

#[test]
fn every_rank_sends_to_all_before_it_receives() {
    job(4, |group| {
        let me = group.rank();
        for (peer, len) in (0..4).flat_map(|peer| SIZES.map(|len| (peer, len))) {
            group.send(peer, i32::MIN, &pattern(me, len)).unwrap();
        }
        for (peer, len) in (0..4).flat_map(|peer| SIZES.map(|len| (peer, len))) {
            assert!(group.recv_vec(peer, i32::MIN).unwrap() == (peer, pattern(peer, len)));
        }
    });
}

#[test]
fn a_message_that_does_not_fit_can_still_be_received() {
    job(2, |group| {
        for len in [100, 3_000_000] {
            if group.rank() == 0 {
                group.send(1, 7, &pattern(0, len)).unwrap();
                continue;
            }
            let error = group.recv(None, 7, &mut [0; 99]).unwrap_err();
            assert_eq!(
                (error.cause, error.evidence.length),
                (Cause::InvalidArgument, Some(len as u64))
            );
            assert!(error.to_string().contains(&format!("{len} bytes")));
            let mut buffer = vec![0; len + 1];
            assert_eq!(group.recv(None, 7, &mut buffer).unwrap(), Envelope { from: 0, len });
            assert!(buffer[..len] == pattern(0, len));
        }
    });
}

#[test]
fn one_thread_runs_every_rank_with_requests() {
    let id = UniqueId::new(&config()).unwrap();
    let joins: Vec<_> = (0..3).map(|rank| Group::iinit(&config(), &id, rank, 3).unwrap()).collect();
    let groups: Vec<Group> = joins.into_iter().map(|mut join| join.wait().unwrap()).collect();

    let mut receive = groups[2].irecv(0, 1, [0; 4]).unwrap();
    assert_eq!(receive.test(), Ok(None));
    groups[0].isend(2, 1, *b"ping").unwrap().wait().unwrap();
    assert_eq!(receive.wait(), Ok((Envelope { from: 0, len: 4 }, *b"ping")));
    assert_eq!(receive.wait().unwrap_err().cause, Cause::InvalidArgument);

    let gathers: Vec<_> =
        groups.iter().map(|g| g.iallgather(vec![g.rank() as u8; 3]).unwrap()).collect();
    for mut gather in gathers {
        assert_eq!(gather.wait().unwrap(), [0, 1, 2]);
    }
}

#[test]
fn a_dropped_receive_leaves_its_message() {
    job(1, |group| {
        let receive = group.irecv_vec(0, 5).unwrap();
        group.send(0, 5, b"kept").unwrap();
        drop(receive);
        assert_eq!(group.recv_vec(0, 5).unwrap().1, b"kept");
    });
}

#[test]
fn ranks_with_no_key_meet_on_this_host_again_and_again() {
    let config = config().name(&format!("again {}", std::process::id()));
    each_rank(4, |rank| {
        for round in 0..20 {
            let group = Group::join(&config, rank, 4).unwrap();
            assert_eq!((group.local_rank(), group.host_count()), (rank, 1));
            let mut all = [round; 4];
            group.allgather(&mut all).unwrap();
            assert_eq!(all, [round; 4]);
        }
    });
}
