//! Jobs with one or two faults, all drawn from a seed.

use std::time::Duration;

use fastrand::Rng;
use rankwire_proto::Result;

use super::{Fault, Group, Launch, Root, Run, Scenario, Script, Step};

/// Longer than a link may be silent unnoticed, and shorter than any timeout.
const A_WHILE: Duration = Duration::from_secs(3);

/// A job in which things go wrong. [`Trial::judge`] says whether its errors are true.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The job, with the faults of its launch, its processes and its network.
    pub scenario: Scenario,
    /// What each rank is meant to call.
    pub script: Script,
    /// The mistakes of programs: a rank, the step before which it errs, and how.
    pub slips: Vec<(u32, usize, Slip)>,
    /// How many ranks the job is meant to have.
    pub nranks: u32,
}

/// A mistake in one rank's program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slip {
    /// It makes another collective than the rest do.
    Mismatch,
    /// It computes for longer than the timeout.
    NeverCalls,
    /// It closes the group.
    LeavesEarly,
}

impl Trial {
    /// The trial of this seed.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed.rotate_left(32) ^ 0x5eed);
        let most = if rng.u8(..64) == 0 { 100 } else { 10 };
        let scenario = Scenario::any_layout(seed, most);
        let nranks = scenario.launches.len() as u32;
        let sizes: &[usize] = if rng.u8(..6) == 0 { &[0, 100, 70_000, 140_000] } else { &[0, 100] };
        let script = Script::random(&mut rng, 5, nranks, sizes);
        let mut trial = Self { scenario, script, slips: Vec::new(), nranks };
        (0..rng.u8(1..=2)).for_each(|_| trial.add_fault(&mut rng));
        trial
    }

    /// The trial of `seed` on another network. Each fault with one of `moments` is moved to it.
    pub fn variant(seed: u32, network: u16, moments: [Option<u16>; 2]) -> Self {
        let mut trial = Self::new(seed.into());
        trial.scenario.seed ^= u64::from(network) << 32;
        for ((at, fault), moment) in trial.scenario.faults.iter_mut().zip(moments) {
            match (fault, moment) {
                (Fault::Kill(_, writes @ 1..), Some(moment)) => {
                    *writes = usize::from(moment % 64) + 1;
                }
                (_, Some(moment)) => *at = Duration::from_nanos(u64::from(moment) * 200),
                (_, None) => {}
            }
        }
        trial
    }

    /// Runs the job. Panics on a hang or a wrong byte.
    pub fn run(&self) -> Run {
        self.scenario.run(async |world| self.play(&world).await)
    }

    fn add_fault(&mut self, rng: &mut Rng) {
        let Scenario { launches, faults, root, .. } = &mut self.scenario;
        let (index, other) = (rng.usize(..launches.len()), rng.usize(..launches.len()));
        let Launch { rank, host, start, .. } = launches[index];
        // Joins take about a millisecond, and scripts a few more.
        let at = Duration::from_micros(rng.u64(..[1_000, 4_000, 12_000][rng.clone().usize(..3)]));
        let time = rng.bool().then_some(A_WHILE);
        let step = rng.usize(..self.script.0.len());
        let can_slip = self.slips.iter().all(|slip| slip.0 != rank);
        match rng.u8(..22) {
            0..=2 => faults.push((at, Fault::Kill(index, 0))),
            3..=5 => faults.push((start, Fault::Kill(index, rng.usize(1..40)))),
            6 if *root == Root::Apart => faults.push((at / 4, Fault::KillRoot)),
            6..=8 => faults.push((at, Fault::Stop(index, time))),
            9..=11 => faults.push((at, Fault::Cut(host, time))),
            12 => faults.push((at, Fault::Reset(index))),
            13 => faults.push((at, Fault::Abort(index))),
            14 => launches[index].unreachable = true,
            15 if rng.bool() => launches[index].rank = launches[other].rank,
            15 => launches.push(Launch {
                host: if *root == Root::Nowhere { host } else { rng.u32(..=host + 1) },
                start: at,
                ..launches[index].clone()
            }),
            16 if rng.bool() => launches[index].nranks += 1,
            16 => launches[index].agreed = vec![("NCCL_IB_DISABLE".into(), "1".into())],
            17 if faults.is_empty() && launches.len() > 1 => drop(launches.remove(index)),
            18 | 19 if can_slip => self.slips.push((rank, step, Slip::Mismatch)),
            20 if can_slip => self.slips.push((rank, step, Slip::NeverCalls)),
            21 if can_slip => self.slips.push((rank, step, Slip::LeavesEarly)),
            _ => self.add_fault(rng),
        }
    }

    async fn play(&self, world: &Group) -> Result<()> {
        for (number, step) in self.script.0.iter().enumerate() {
            let mut slips = self.slips.iter().filter(|slip| slip.1 == number);
            let own = slips.clone().find(|slip| slip.0 == world.rank()).map(|slip| slip.2);
            match own {
                Some(Slip::NeverCalls) => world.sleep(self.scenario.timeout * 3).await,
                Some(Slip::LeavesEarly) => return Ok(()),
                _ => {}
            }
            if slips.any(|slip| slip.2 == Slip::Mismatch) {
                self.disputed_call(own == Some(Slip::Mismatch)).play(world, 100).await?;
            }
            step.play(world, number as u64).await?;
        }
        Ok(())
    }

    /// One of two calls that differ, in kind, size or root.
    fn disputed_call(&self, odd: bool) -> Step {
        let mut calls = [
            Step::Barrier,
            Step::Allgather(8),
            Step::Allgather(9),
            Step::Allgather(70_000 / self.nranks as usize),
            Step::Alltoall(8),
            Step::Broadcast(0, 8),
            Step::Broadcast(0, 9),
            Step::Broadcast(1, 8),
        ];
        Rng::with_seed(self.scenario.seed).shuffle(&mut calls);
        calls[usize::from(odd)].clone()
    }
}
