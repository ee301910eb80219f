//! Jobs with one or two faults, all drawn from a seed.

use std::time::Duration;

use fastrand::Rng;
use rankwire_proto::Result;

use super::{Block, Fault, Group, Launch, Root, Run, Scenario, Script, Step};

/// Longer than a link may be silent unnoticed, and shorter than any timeout.
const A_WHILE: Duration = Duration::from_secs(3);

/// Shorter than the time for which refusals must last before they count as a death.
const LONGEST_BURST: Duration = Duration::from_millis(300);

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
        let (mut trial, mut rng) = Self::faultless(seed);
        (0..rng.u8(1..=2)).for_each(|_| trial.add_fault(&mut rng));
        trial
    }

    /// A job whose links are reset, and whose firewalls drop what some hosts send to others. No rank
    /// leaves before all have made their calls, so it must succeed.
    pub fn with_resets(seed: u64) -> Self {
        let mut trial = Self::on_hard_network(seed);
        trial.script.0.push(Step::Barrier);
        for block in &mut trial.scenario.blocks {
            block.rejects = false;
        }
        for launch in &mut trial.scenario.launches {
            launch.is_captured = false;
        }
        trial
    }

    /// A job whose links are reset, and whose hosts all reach the root and, at random, each other.
    pub fn on_hard_network(seed: u64) -> Self {
        let (mut trial, mut rng) = Self::faultless(seed);
        let Scenario { launches, blocks, faults, .. } = &mut trial.scenario;
        let hosts = launches.iter().map(|launch| launch.host + 1).max().unwrap_or(0);
        let share = [0.0, 0.2, 0.6, 1.0][rng.usize(..4)];
        for (from, to) in (0..hosts).flat_map(|from| (0..hosts).map(move |to| (from, to))) {
            if rng.f32() < share {
                blocks.push(Block { from, to, rejects: rng.bool() });
            }
        }
        for launch in launches.iter_mut() {
            launch.is_captured = rng.u8(..16) == 0;
        }
        for _ in 0..rng.u8(..5) {
            let (at, index) = (any_moment(&mut rng), rng.usize(..launches.len()));
            let burst = Fault::ResetBurst(launches[index].host, LONGEST_BURST.mul_f32(rng.f32()));
            let has_burst = faults.iter().any(|(_, it)| matches!(it, Fault::ResetBurst(..)));
            faults.push((
                at,
                if !has_burst && rng.u8(..4) == 0 { burst } else { Fault::Reset(index) },
            ));
        }
        trial
    }

    /// Like `on_hard_network`, and a rank dies or leaves early. The first of a host is the likeliest,
    /// since leaders are the relays.
    pub fn with_lost_relay(seed: u64) -> Self {
        let (mut trial, mut rng) = (Self::on_hard_network(seed), Rng::with_seed(seed ^ 0xdead));
        let launches = &trial.scenario.launches;
        let mut index = rng.usize(..launches.len());
        if rng.u8(..4) > 0 {
            let neighbours =
                (0..launches.len()).filter(|&it| launches[it].host == launches[index].host);
            index = neighbours.min_by_key(|&it| launches[it].start).unwrap_or(index);
        }
        let Launch { rank, start, .. } = launches[index];
        match rng.u8(..3) {
            0 => trial.scenario.faults.push((any_moment(&mut rng), Fault::Kill(index, 0))),
            1 => trial.scenario.faults.push((start, Fault::Kill(index, rng.usize(1..60)))),
            _ => trial.slips.push((rank, rng.usize(..trial.script.0.len()), Slip::LeavesEarly)),
        }
        trial
    }

    /// This trial with other delays. Each fault with one of `moments` is moved to it.
    #[must_use]
    pub fn vary(mut self, network: u16, moments: [Option<u16>; 2]) -> Self {
        self.scenario.seed ^= u64::from(network) << 32;
        for ((at, fault), moment) in self.scenario.faults.iter_mut().zip(moments) {
            match (fault, moment) {
                (Fault::Kill(_, writes @ 1..), Some(moment)) => {
                    *writes = usize::from(moment % 64) + 1;
                }
                (_, Some(moment)) => *at = Duration::from_nanos(u64::from(moment) * 200),
                (_, None) => {}
            }
        }
        self
    }

    /// Runs the job. Panics on a hang or a wrong byte.
    pub fn run(&self) -> Run {
        self.scenario.run(async |world| self.play(&world).await)
    }

    fn faultless(seed: u64) -> (Self, Rng) {
        let mut rng = Rng::with_seed(seed.rotate_left(32) ^ 0x5eed);
        let most = if rng.u8(..64) == 0 { 100 } else { 10 };
        let scenario = Scenario::any_layout(seed, most);
        let nranks = scenario.launches.len() as u32;
        let sizes: &[usize] = if rng.u8(..6) == 0 { &[0, 100, 70_000, 140_000] } else { &[0, 100] };
        let script = Script::random(&mut rng, 5, nranks, sizes);
        (Self { scenario, script, slips: Vec::new(), nranks }, rng)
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

/// A moment at which a job is likely to be busy: at its start, or as one of its detours ends.
fn any_moment(rng: &mut Rng) -> Duration {
    let start = [0, 0, 0, 400, 700, 1_000, 1_300, 1_600][rng.usize(..8)];
    let spread = [2_000, 12_000, 300_000][rng.usize(..3)];
    Duration::from_millis(start) + Duration::from_micros(rng.u64(..spread))
}
