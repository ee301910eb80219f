//! Random calls that every rank draws alike, with every byte checked.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use rankwire::{Group, Result};
use rankwire_tests::sim::pattern;

/// Mostly small, and else either side of where the protocol changes its ways.
const SIZES: [usize; 12] = [0, 1, 8, 8, 64, 64, 500, 3000, 20_000, 70_000, 140_000, 1_200_000];

/// What all threads have done so far.
#[derive(Default)]
pub(crate) struct Tally {
    pub calls: AtomicU64,
    pub bytes: AtomicU64,
    pub wrong_bytes: AtomicU64,
}

impl Tally {
    fn check(&self, got: &[u8], expected: &[u8]) {
        self.bytes.fetch_add(expected.len() as u64, Relaxed);
        if got != expected {
            let right = got.iter().zip(expected).filter(|(a, b)| a == b).count();
            self.wrong_bytes.fetch_add((got.len().max(expected.len()) - right) as u64, Relaxed);
        }
    }
}

/// Makes the call that `seed` stands for. Every rank of `group` must pass the same one.
pub(crate) fn call(group: &Group, seed: u64, tally: &Tally) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let (me, size) = (group.rank(), group.size());
    let (other, len, tag) = (rng.u32(..size), SIZES[rng.usize(..SIZES.len())], rng.i32(..));
    let data = |from: u32, to: u32, len| pattern([seed, from.into(), to.into()], len);
    let block = len.div_ceil(size as usize);
    let blocks = |of: &dyn Fn(u32) -> Vec<u8>| Vec::from_iter((0..size).map(of)).concat();
    let (next, previous) = ((me + other) % size, (me + size - other) % size);
    tally.calls.fetch_add(1, Relaxed);
    match rng.u8(..9) {
        0 => group.barrier()?,
        1 => {
            let mut got = data(me, 0, len);
            group.broadcast(other, &mut got)?;
            tally.check(&got, &data(other, 0, len));
        }
        2 => {
            let mut all = blocks(&|rank| data(rank, u32::from(rank != me), block));
            group.allgather(&mut all)?;
            tally.check(&all, &blocks(&|rank| data(rank, 0, block)));
        }
        3 => {
            let own = |rank: u32| data(rank, 0, block * (rank as usize % 3));
            tally.check(&group.allgather_each(&own(me))?.concat(), &blocks(&own));
        }
        4 => {
            let mut request = group.ialltoall(blocks(&|to| data(me, to, block)))?;
            group.barrier()?;
            tally.check(&request.wait()?, &blocks(&|from| data(from, me, block)));
        }
        5 => {
            group.send(next, tag, &data(me, next, len))?;
            tally.check(&group.recv_vec(previous, tag)?.1, &data(previous, me, len));
        }
        6 => {
            // A receive that is dropped must leave its message for the next.
            drop(group.irecv(previous, tag, vec![0; len])?);
            let mut receive = group.irecv(previous, tag, vec![0; len])?;
            group.isend(next, tag, data(me, next, len))?.wait()?;
            tally.check(&receive.wait()?.1, &data(previous, me, len));
        }
        7 => {
            group.send(other, tag, &data(me, 0, block))?;
            for _ in (0..size).filter(|_| me == other) {
                let (from, got) = group.recv_vec(None, tag)?;
                tally.check(&got, &data(from, 0, block));
            }
        }
        _ => {
            let colour = Rng::with_seed(seed ^ u64::from(me)).i32(0..2);
            let part =
                group.split(colour, -(me as i32))?.expect("a rank with a colour has a group");
            call(&part, rng.u64(..), tally)?;
            part.close()?;
        }
    }
    Ok(())
}
