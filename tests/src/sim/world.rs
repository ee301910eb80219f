//! The loop over events, and the faults.

use std::net::{IpAddr, Ipv4Addr};
use std::pin::Pin;
use std::time::{Duration, Instant};

use rankwire_proto::error::Party;
use rankwire_proto::group::PeerId;
use rankwire_proto::handshake::Credentials;
use rankwire_proto::{JobKey, Result};

use super::driver::Driver;
use super::network::{Event, Network};
use super::process::{Life, Process};
use super::sockets::Kernel;
use super::{Ending, Fault, Group, Root, Run, Scenario};

/// A job that has not ended after this many times its timeout has hung.
const PATIENCE: u32 = 10;

pub(super) type Program<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

pub(super) struct World<'a> {
    job: Job<'a>,
    network: Network,
    /// The launches, and then the root.
    processes: Vec<Process<'a>>,
    /// How many launches may still run.
    live: usize,
    resets: Vec<[usize; 2]>,
    now: Duration,
}

/// What all processes have in common.
pub(super) struct Job<'a> {
    pub scenario: &'a Scenario,
    pub program: &'a dyn Fn(Group) -> Program<'a>,
    pub credentials: Credentials,
    /// Virtual time 0.
    pub epoch: Instant,
    /// The process that the root lives and dies with.
    pub root_owner: Option<usize>,
}

impl Job<'_> {
    pub(super) fn id(&self, process: usize) -> PeerId {
        let root = self.root_owner.map_or(PeerId::ROOT.rank, |_| 0);
        let rank = self.scenario.launches.get(process).map_or(root, |launch| launch.rank);
        PeerId { rank, nonce: (process as u32 + 1).wrapping_mul(0x9e37_79b9) }
    }

    pub(super) fn host(&self, process: usize) -> u32 {
        let launches = &self.scenario.launches;
        launches
            .get(process)
            .or(self.root_owner.map(|owner| &launches[owner]))
            .map_or(0, |it| it.host)
    }

    pub(super) fn ip(&self, process: usize) -> IpAddr {
        Ipv4Addr::from((10 << 24) + self.host(process) + 1).into()
    }

    /// A process's id is its number.
    pub(super) fn party(&self, process: usize) -> Party {
        let rank = self.scenario.launches.get(process).map(|launch| launch.rank);
        Party { rank, pid: Some(process as u32), ..Party::default() }
    }
}

impl<'a> World<'a> {
    pub(super) fn new(scenario: &'a Scenario, program: &'a dyn Fn(Group) -> Program<'a>) -> Self {
        let launches = &scenario.launches;
        let rank_zero = launches.iter().position(|launch| launch.rank == 0);
        let root_owner = rank_zero.filter(|_| scenario.root == Root::InRankZero);
        let root_host = root_owner.map_or(0, |owner| launches[owner].host);
        let hosts = launches.iter().map(|launch| launch.host).chain([root_host]).collect();
        let mut network = Network::new(scenario, hosts);
        let root_start = match scenario.root {
            Root::InRankZero => root_owner.map(|owner| launches[owner].start),
            Root::Apart => Some(Duration::ZERO),
            Root::Nowhere => None,
        };
        root_start.into_iter().for_each(|at| network.schedule(at, Event::Turn(launches.len())));
        for (index, launch) in launches.iter().enumerate() {
            network.schedule(launch.start, Event::Turn(index));
        }
        for (index, &(at, _)) in scenario.faults.iter().enumerate() {
            network.schedule(at, Event::Fault(index));
        }
        let credentials = Credentials::keyed(JobKey::from_identity("a simulated job"));
        Self {
            job: Job { scenario, program, credentials, epoch: Instant::now(), root_owner },
            network,
            processes: (0..=launches.len()).map(|_| Process::new()).collect(),
            live: launches.len(),
            resets: Vec::new(),
            now: Duration::ZERO,
        }
    }

    pub(super) fn run(mut self) -> Run {
        let limit = self.job.scenario.timeout * PATIENCE;
        while self.live > 0 {
            let next = self.network.next_event().filter(|(at, _)| *at < limit);
            let Some((at, event)) = next else { panic!("the job hangs") };
            self.now = at;
            self.handle(event);
        }
        self.report()
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Reach(socket, segment) => self.network.reach(socket, segment, self.now),
            Event::Arrive(socket, segment) => {
                if let Some(owner) = self.network.arrive(socket, &segment, self.now) {
                    self.processes[owner].inbox.push_back((socket, segment));
                    self.wake(owner);
                }
            }
            Event::Timer(index) => {
                if self.processes[index].timer.take_if(|at| *at == self.now).is_some() {
                    self.wake(index);
                }
            }
            Event::Turn(index) => {
                let process = &mut self.processes[index];
                process.turn_due = process.stops > 0;
                if process.stops == 0 {
                    self.drive(index, &|driver| driver.take_turn());
                }
            }
            Event::Fault(number) => self.strike(number),
            Event::Heal(number) => self.heal(number),
        }
    }

    fn wake(&mut self, index: usize) {
        let process = &mut self.processes[index];
        if !std::mem::replace(&mut process.turn_due, true) {
            self.network.schedule(process.busy_until.max(self.now), Event::Turn(index));
        }
    }

    fn drive(&mut self, index: usize, work: &dyn Fn(&mut Driver<'_, 'a>)) {
        let root = self.root();
        let process = &mut self.processes[index];
        if matches!(process.life, Life::Gone) {
            return;
        }
        let was_live = process.is_live();
        let now = self.now.max(process.busy_until);
        let kernel = Kernel { job: &self.job, network: &mut self.network, process: index, now };
        let mut driver = Driver { kernel, process };
        work(&mut driver);
        let busy_until = driver.kernel.now;
        process.busy_until = busy_until;
        self.live -= usize::from(index != root && was_live && !process.is_live());
        if !process.inbox.is_empty() {
            self.wake(index);
        }
        if Some(index) == self.job.root_owner {
            self.follow_owner(index);
        }
    }

    /// Tells the root what has become of the rank whose process it is in.
    fn follow_owner(&mut self, owner: usize) {
        let (root, Process { ending, life, root_news, .. }) =
            (self.root(), &mut self.processes[owner]);
        let (is_gone, news) = (matches!(life, Life::Gone), root_news.take());
        let Ending { struck, closed, world_failure, .. } =
            if is_gone { ending.clone() } else { Ending::default() };
        if struck {
            return self.kill(root);
        }
        if news.is_none() && !is_gone {
            return;
        }
        self.drive(root, &|driver| {
            driver.set_time();
            let Some(root) = driver.process.root() else { return };
            if let Some(failure) = &news {
                root.borrow_mut().fail(failure.clone());
            }
            if closed {
                root.borrow_mut().handle_owner_left(0, world_failure.as_ref());
            }
            driver.take_turn();
        });
        if is_gone && !closed {
            self.drive(root, &|driver| driver.process.exit(&mut driver.kernel));
        }
    }

    fn kill(&mut self, index: usize) {
        self.drive(index, &|driver| driver.process.die(&mut driver.kernel));
    }

    fn strike(&mut self, number: usize) {
        let fault = self.job.scenario.faults[number].1;
        if let Fault::Stop(_, Some(time)) | Fault::Cut(_, Some(time)) = fault {
            self.network.schedule(self.now + time, Event::Heal(number));
        }
        match fault {
            Fault::Kill(index, 0) => self.kill(index),
            Fault::Kill(index, writes) => self.processes[index].writes_left = writes,
            Fault::Garble(index, writes) => self.processes[index].clean_writes = Some(writes),
            Fault::KillRoot => self.kill(self.root()),
            Fault::Stop(index, time) => {
                self.threads(index).for_each(|thread| self.processes[thread].stops += 1);
                self.drive(index, &|driver| driver.process.ending.struck |= time.is_none());
            }
            Fault::Cut(host, _) => {
                self.network.nics[host as usize].cut_at.get_or_insert(self.now);
            }
            Fault::Reset(index) => {
                let sockets = self.processes[index].sockets.open_sockets();
                let remote: Vec<_> = sockets.filter(|&id| self.network.is_remote(id)).collect();
                let Some(socket) = self.network.rng.choice(remote) else { return };
                self.resets.push([index, self.network.peer(socket)]);
                let ends: &[_] =
                    if self.network.rng.bool() { &[socket] } else { &[socket, socket ^ 1] };
                for &end in ends {
                    self.network.reset_one_end(end, self.now);
                }
            }
            Fault::ResetBurst(host, time) => {
                self.network.nics[host as usize].resets_until = self.now + time;
            }
            Fault::Abort(index) => {
                self.processes[index].wants_abort = true;
                self.wake(index);
            }
        }
    }

    fn heal(&mut self, number: usize) {
        match self.job.scenario.faults[number].1 {
            Fault::Cut(host, _) => self.network.heal(host, self.now),
            Fault::Stop(index, _) => {
                let launch = &self.job.scenario.launches[index];
                for thread in self.threads(index) {
                    let stops = &mut self.processes[thread].stops;
                    // It may have been killed since.
                    *stops = stops.saturating_sub(1);
                    self.network.schedule(self.now.max(launch.start), Event::Turn(thread));
                }
            }
            _ => {}
        }
    }

    /// A process, and the root if it is in there.
    fn threads(&self, index: usize) -> impl Iterator<Item = usize> + use<> {
        let root = (self.job.root_owner == Some(index)).then(|| self.root());
        std::iter::once(index).chain(root)
    }

    fn root(&self) -> usize {
        self.processes.len() - 1
    }

    fn report(&self) -> Run {
        let (launches, root) = self.processes.split_at(self.root());
        let loads = self.network.nics.iter().map(|nic| nic.sent.max(nic.received));
        Run {
            seed: self.job.scenario.seed,
            endings: launches.iter().map(|process| process.ending.clone()).collect(),
            root: root[0].ending.clone(),
            resets: self.resets.clone(),
            busiest_nic: loads.max().unwrap_or(0),
        }
    }
}

impl Drop for World<'_> {
    /// Dumps the state, whether the simulator, a program or a state machine panicked.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        eprintln!("at {:?} of {:?}\n{}", self.now, self.job.scenario, self.report());
        for (index, process) in self.processes.iter().enumerate() {
            if let Some(node) = process.rank().and_then(|rank| rank.node.try_borrow().ok()) {
                eprintln!("process {index} waits in {:?}", node.waits());
            }
        }
    }
}
