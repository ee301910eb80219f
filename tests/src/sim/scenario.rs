//! What is simulated: the processes, the network between them, and what goes wrong.

use std::time::Duration;

use fastrand::Rng;
use rankwire_proto::Result;

use super::world::World;
use super::{Group, Run};

/// A job to simulate. Processes are numbered by their place in `launches`.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// Decides every delay, short read and order of events.
    pub seed: u64,
    /// The processes.
    pub launches: Vec<Launch>,
    /// Where the root runs.
    pub root: Root,
    /// How long the join, and each call, may wait.
    pub timeout: Duration,
    /// How long a call waits on a silent link.
    pub link_timeout: Duration,
    /// How the network carries bytes.
    pub pipes: Pipes,
    /// The ways on which no connection to a rank can be opened. Every host can dial the root.
    pub blocks: Vec<Block>,
    /// What a process is charged for its work.
    pub costs: Costs,
    /// What goes wrong, and when.
    pub faults: Vec<(Duration, Fault)>,
}

/// One process.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The rank that it claims.
    pub rank: u32,
    /// The size that it expects.
    pub nranks: u32,
    /// Its host, counted from 0.
    pub host: u32,
    /// When it calls `init`.
    pub start: Duration,
    /// Its settings that must agree.
    pub agreed: Vec<(String, String)>,
    /// A firewall drops what other hosts send to its listener.
    pub unreachable: bool,
    /// A rule on its host captures its first port, and refuses what other hosts send there.
    pub is_captured: bool,
    /// After a failed call it exits, having flushed once, and does not close.
    pub exits_on_error: bool,
}

/// A firewall's rule against new connections from one host to the ranks of another.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The host that dials.
    pub from: u32,
    /// The host that listens.
    pub to: u32,
    /// It answers with a reset. Otherwise it is silent.
    pub rejects: bool,
}

/// Where the root runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    /// In the `init` of the first process that claims rank 0.
    InRankZero,
    /// In a process of its own on host 0, which made a unique id.
    Apart,
    /// There is none, because all ranks share a host.
    Nowhere,
}

/// How the network carries bytes.
#[derive(Clone, Copy, Debug)]
pub struct Pipes {
    /// From one host to another.
    pub hop: Duration,
    /// From one process of a host to another.
    pub local_hop: Duration,
    /// What a host's NIC carries in each direction, first come first served.
    pub bytes_per_second: u64,
    /// Each segment is held up by at most this much more.
    pub jitter: Duration,
    /// How many bytes a writer may be ahead of its reader.
    pub window: usize,
    /// Reads and writes are cut short at random, and sockets are served in any order. Otherwise
    /// the address table is passed on whole, and with no copy.
    pub ragged: bool,
}

/// The processor time that a process is charged. Each process has a core to itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// For each write, and for each read.
    pub message: Duration,
    /// For each MiB written or read.
    pub mebibyte: Duration,
    /// For each connection, at each end, on top of the handshake's messages.
    pub connection: Duration,
    /// Also charges the real time that a state machine takes over its input. That varies, so runs
    /// no longer repeat exactly.
    pub real_time: bool,
}

/// Something that goes wrong while a job runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A process dies, after this many more writes.
    Kill(usize, usize),
    /// The process that made the unique id dies.
    KillRoot,
    /// A process stops, for a while or for good.
    Stop(usize, Option<Duration>),
    /// A host drops off the network, for a while or for good.
    Cut(u32, Option<Duration>),
    /// Something on the path resets one of a process's connections to other hosts, at one end or
    /// at both.
    Reset(usize),
    /// For this long, every packet between a host and the others is answered with a reset.
    ResetBurst(u32, Duration),
    /// A bit is flipped in a process's next write, after this many more.
    Garble(usize, usize),
    /// Another thread of a process aborts the group of all ranks.
    Abort(usize),
}

impl Pipes {
    /// 100 µs a hop and 10 Gbit/s a host, with nothing left to chance.
    pub const CLUSTER: Pipes = Pipes {
        hop: Duration::from_micros(100),
        local_hop: Duration::from_micros(10),
        bytes_per_second: 1_250_000_000,
        jitter: Duration::ZERO,
        window: 1 << 20,
        ragged: false,
    };
}

impl Scenario {
    /// Rank `r` runs on the `r`th of `hosts`. The seed picks the order of arrival, the place of the
    /// root, and how rough the network is.
    pub fn new(seed: u64, hosts: impl IntoIterator<Item = u32>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut scenario = Self::calm(hosts);
        let spread = [1, 300, 3_000][rng.usize(..3)];
        for launch in &mut scenario.launches {
            launch.start = Duration::from_micros(rng.u64(..spread));
            launch.exits_on_error = rng.bool();
        }
        let pipes = Pipes {
            jitter: Duration::from_micros([0, 50, 1_000][rng.usize(..3)]),
            window: [16 << 10, 200 << 10, 4 << 20][rng.usize(..3)],
            ragged: true,
            ..Pipes::CLUSTER
        };
        let costs = Costs { message: Duration::from_micros(rng.u64(..10)), ..Costs::default() };
        let one_host = scenario.launches.windows(2).all(|pair| pair[0].host == pair[1].host);
        let root =
            [Root::InRankZero, Root::Apart, Root::Nowhere][rng.usize(..2 + usize::from(one_host))];
        Self { seed, pipes, costs, root, ..scenario }
    }

    /// All ranks start at once, on a [`Pipes::CLUSTER`] network.
    pub fn calm(hosts: impl IntoIterator<Item = u32>) -> Self {
        let hosts: Vec<u32> = hosts.into_iter().collect();
        let launch = |(rank, &host)| Launch {
            rank,
            nranks: hosts.len() as u32,
            host,
            start: Duration::ZERO,
            agreed: Vec::new(),
            unreachable: false,
            is_captured: false,
            exits_on_error: false,
        };
        Self {
            seed: 0,
            launches: (0..).zip(&hosts).map(launch).collect(),
            root: Root::InRankZero,
            timeout: Duration::from_secs(20),
            link_timeout: Duration::from_secs(8),
            pipes: Pipes::CLUSTER,
            blocks: Vec::new(),
            costs: Costs::default(),
            faults: Vec::new(),
        }
    }

    /// Like `new`, with up to `most` ranks on hosts that the seed picks: in blocks, scattered or at
    /// random.
    pub fn any_layout(seed: u64, most: u32) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let nranks = rng.u32(1..=most);
        let (hosts, placement) = (rng.u32(1..=nranks), rng.u8(..3));
        let host_of = |rank| match placement {
            0 => rank * hosts / nranks,
            1 => rank % hosts,
            _ => rng.u32(..hosts),
        };
        Self::new(seed, (0..nranks).map(host_of))
    }

    /// Adds a fault.
    #[must_use]
    pub fn with_fault(mut self, at: Duration, fault: Fault) -> Self {
        self.faults.push((at, fault));
        self
    }

    /// Runs `program` on each rank that joins, and closes after it. Panics, with the seed and the
    /// state of every process, if the job hangs. `SIM_LOG=debug` prints each step.
    pub fn run(&self, program: impl AsyncFn(Group) -> Result<()>) -> Run {
        let _log = std::env::var("SIM_LOG").ok().map(|level| {
            let level: tracing::Level = level.parse().expect("SIM_LOG is debug or trace");
            let log = tracing_subscriber::fmt().without_time().with_max_level(level);
            tracing::subscriber::set_default(log.with_test_writer().finish())
        });
        World::new(self, &|world| Box::pin(program(world))).run()
    }
}
