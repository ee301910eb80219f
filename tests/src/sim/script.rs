//! Programs drawn from a seed, which check every byte that they get.

use std::time::Duration;

use fastrand::Rng;
use rankwire_proto::Result;
use rankwire_proto::group::{Buffer, Collective};

use super::{Group, lend};

/// The calls that every rank makes, in order.
#[derive(Clone, Debug)]
pub struct Script(pub Vec<Step>);

/// A call. Ranks in it are taken modulo the size of the group, so it fits any.
#[derive(Clone, Debug)]
pub enum Step {
    /// Ranks compute for different times, of at most this.
    Compute(Duration),
    /// A barrier.
    Barrier,
    /// A broadcast from this rank, of this many bytes.
    Broadcast(u32, usize),
    /// An allgather of this many bytes a rank.
    Allgather(usize),
    /// An allgather of up to this many bytes a rank.
    AllgatherV(usize),
    /// An alltoall of this many bytes a pair.
    Alltoall(usize),
    /// Each rank sends this many bytes to the rank this far on, and receives in turn.
    Shift(u32, usize),
    /// Each rank sends this many bytes to this rank, which receives from anyone.
    Gather(u32, usize),
    /// A split into this many colours, with these steps in each part.
    Split(u32, Script),
    /// These steps on every so many ranks, last first.
    Subset(u32, Script),
}

/// Bytes that differ with every one of `keys`, and do not repeat.
pub fn pattern(keys: [u64; 3], len: usize) -> Vec<u8> {
    let seed = keys.iter().fold(0, |seed: u64, key| Rng::with_seed(seed ^ key).u64(..));
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

impl Script {
    /// So many `steps` for `nranks` ranks. The buffer of each call holds about as many bytes
    /// as one of `sizes`.
    pub fn random(rng: &mut Rng, steps: usize, nranks: u32, sizes: &[usize]) -> Self {
        let step = |_| {
            let (rank, size) = (rng.u32(..nranks), sizes[rng.usize(..sizes.len())]);
            let block = size.div_ceil(nranks as usize);
            match rng.u8(..if steps > 2 { 12 } else { 10 }) {
                0 => Step::Compute(Duration::from_micros(rng.u64(..2_000))),
                1 => Step::Barrier,
                2 | 3 => Step::Broadcast(rank, size),
                4 | 5 => Step::Allgather(block),
                6 => Step::AllgatherV(2 * block),
                7 => Step::Alltoall(block),
                8 => Step::Shift(rank, size),
                9 => Step::Gather(rank, size),
                10 => Step::Split(rng.u32(1..4), Self::random(rng, steps / 2, nranks, sizes)),
                _ => Step::Subset(rng.u32(1..4), Self::random(rng, steps / 2, nranks, sizes)),
            }
        };
        Self((0..steps).map(step).collect())
    }

    /// Makes the calls. Panics on a wrong byte.
    pub async fn play(&self, group: &Group) -> Result<()> {
        for (number, step) in (0..).zip(&self.0) {
            step.play(group, number).await?;
        }
        Ok(())
    }
}

impl Step {
    /// Makes the call, with data and tags that depend on `number`. Panics on a wrong byte.
    pub async fn play(&self, group: &Group, number: u64) -> Result<()> {
        let (me, size, tag) = (group.rank(), group.size(), number as i32 - 2);
        let data = |from: u32, to: u32, len| {
            pattern([number, group.members.world_rank(from).into(), to.into()], len)
        };
        let gathered = |lens: &[usize], given: &dyn Fn(u32) -> bool| {
            let block =
                |(rank, &len)| if given(rank) { data(rank, 0, len) } else { vec![0xee; len] };
            (0..).zip(lens).map(block).collect::<Vec<_>>().concat()
        };
        let lens: Vec<usize>;
        let (collective, given, expected) = match *self {
            Step::Compute(most) => {
                group.sleep(most.mul_f32(Rng::with_seed(number ^ u64::from(me) << 8).f32())).await;
                return Ok(());
            }
            Step::Barrier => (Collective::Barrier, Vec::new(), Vec::new()),
            Step::Broadcast(root, len) => {
                let (root, sent) = (root % size, data(root % size, 0, len));
                let given = if me == root { sent.clone() } else { vec![0xee; len] };
                (Collective::Broadcast(root), given, sent)
            }
            Step::Allgather(len) => {
                lens = vec![len; size as usize];
                (Collective::Allgather, gathered(&lens, &|r| r == me), gathered(&lens, &|_| true))
            }
            Step::AllgatherV(most) => {
                let mut rng = Rng::with_seed(number);
                lens =
                    (0..size).map(|_| rng.usize(..=most) * usize::from(rng.u8(..4) > 0)).collect();
                let collective = Collective::AllgatherV(&lens);
                (collective, gathered(&lens, &|r| r == me), gathered(&lens, &|_| true))
            }
            Step::Alltoall(len) => {
                let row: Vec<_> = (0..size).map(|to| data(me, to, len)).collect();
                let column: Vec<_> = (0..size).map(|from| data(from, me, len)).collect();
                (Collective::Alltoall, row.concat(), column.concat())
            }
            Step::Shift(by, len) => {
                let (to, from) = ((me + by) % size, (me + size - by % size) % size);
                group.send(to, tag, data(me, to, len)).await?;
                let got = group.receive(Some(from), tag).await?;
                assert!(got == (from, data(from, me, len)), "wrong bytes from {self:?}");
                return Ok(());
            }
            Step::Gather(root, len) => {
                group.send(root % size, tag, data(me, 0, len)).await?;
                let mut heard = vec![false; size as usize];
                for _ in (0..size).filter(|_| me == root % size) {
                    let (from, got) = group.receive(None, tag).await.inspect_err(|_| {
                        let lacked = (0..size).filter(|&rank| !heard[rank as usize]);
                        let lacked = lacked.map(|rank| group.members.world_rank(rank));
                        group.shared.lacked.set(lacked.collect());
                    })?;
                    let again = std::mem::replace(&mut heard[from as usize], true);
                    assert!(!again && got == data(from, 0, len), "wrong bytes from {self:?}");
                }
                return Ok(());
            }
            Step::Split(colours, ref script) => {
                // The fifth rank has no colour, and keys both reverse the order and tie.
                let colour = |rank: u32| (rank != 4).then_some((rank % colours) as i32 - 1);
                let part = group.split(colour(me), -(me as i32 / 4)).await?;
                let mut ranks: Vec<u32> = (0..size).filter(|&r| colour(r) == colour(me)).collect();
                ranks.sort_by_key(|&rank| -(rank as i32 / 4));
                assert_eq!(part.is_some(), colour(me).is_some());
                let Some(part) = part else { return Ok(()) };
                return play_part(group, part, &ranks, script).await;
            }
            Step::Subset(stride, ref script) => {
                let ranks: Vec<u32> = (0..size).rev().step_by(stride as usize).collect();
                if !ranks.contains(&me) {
                    return Ok(());
                }
                let part = group.subset(&ranks)?;
                // The same list gives the same group, so an earlier step's tags may be in use.
                part.barrier().await?;
                return play_part(group, part, &ranks, script).await;
            }
        };
        let lent = (number + u64::from(me)).is_multiple_of(2);
        let buffer = if lent { lend(given) } else { Buffer::Owned(given) };
        let outcome = group.call(|node, id| node.collective(id, collective, buffer)).await?;
        assert!(outcome.buffer.bytes() == expected, "wrong bytes on rank {me} from {self:?}");
        Ok(())
    }
}

async fn play_part(whole: &Group, part: Group, ranks: &[u32], script: &Script) -> Result<()> {
    let members = (0..part.size()).map(|rank| part.members.world_rank(rank));
    assert!(members.eq(ranks.iter().map(|&rank| whole.members.world_rank(rank))));
    assert_eq!(ranks[part.rank() as usize], whole.rank());
    Box::pin(script.play(&part)).await?;
    part.close().await
}
