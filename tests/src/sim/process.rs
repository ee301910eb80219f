//! A simulated process, from `init` to its exit. The root counts as one.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rankwire_proto::group::{
    Contact, GroupId, LinkId, Machine, Matchmaker, Node, PeerId, RequestId, Setup,
};
use rankwire_proto::{Error, Result};

use super::dial::{Dial, Stage};
use super::driver::Driver;
use super::group::Shared;
use super::network::{Address, Segment, SocketId};
use super::world::{Job, Program};
use super::{Ending, Group, Root};

/// How long a root in rank 0's `init` stays to repeat its verdict.
const ROOT_LINGER: Duration = Duration::from_millis(500);
/// How long a process that is going waits for handshakes that it has answered.
const HANDSHAKE_LINGER: Duration = Duration::from_millis(100);

pub(super) struct Process<'a> {
    pub life: Life<'a>,
    pub brain: Option<Brain>,
    pub ending: Ending,
    pub inbox: VecDeque<(SocketId, Segment)>,
    pub sockets: BTreeMap<SocketId, Stage>,
    /// By `LinkId`.
    pub links: Vec<Option<SocketId>>,
    pub dials: Vec<Dial>,
    /// The links that were last found silent, each with when it is checked again.
    pub troubled: BTreeMap<LinkId, Duration>,
    pub busy_until: Duration,
    pub timer: Option<Duration>,
    pub turn_due: bool,
    /// How many faults hold it stopped.
    pub stops: u8,
    /// It dies when this gets to 0.
    pub writes_left: usize,
    /// How many more writes go out whole.
    pub clean_writes: Option<usize>,
    pub wants_abort: bool,
}

#[derive(Clone)]
pub(super) enum Brain {
    Rank(Rc<Shared>),
    Root(Rc<RefCell<Matchmaker>>),
}

pub(super) enum Life<'a> {
    Unborn,
    Joining(RequestId),
    Running(Program<'a>),
    Leaving(RequestId),
    /// The root, and when it stops repeating its verdict.
    Matching(Option<Duration>),
    /// It no longer listens, and goes once its handshakes are over, or at this time.
    Going(Duration),
    Gone,
}

impl Process<'_> {
    pub(super) fn new() -> Self {
        Self {
            life: Life::Unborn,
            brain: None,
            ending: Ending::default(),
            inbox: VecDeque::new(),
            sockets: BTreeMap::new(),
            links: Vec::new(),
            dials: Vec::new(),
            troubled: BTreeMap::new(),
            busy_until: Duration::ZERO,
            timer: None,
            // Its start.
            turn_due: true,
            stops: 0,
            writes_left: usize::MAX,
            clean_writes: None,
            wants_abort: false,
        }
    }

    pub(super) fn is_live(&self) -> bool {
        !self.ending.struck && !matches!(self.life, Life::Gone)
    }

    pub(super) fn rank(&self) -> Option<&Rc<Shared>> {
        if let Some(Brain::Rank(rank)) = &self.brain { Some(rank) } else { None }
    }

    pub(super) fn open_sockets(&self) -> impl Iterator<Item = SocketId> {
        self.links.iter().flatten().copied()
    }
}

impl Brain {
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut dyn Machine) -> T) -> T {
        match self {
            Brain::Rank(rank) => work(&mut *rank.node.borrow_mut()),
            Brain::Root(root) => work(&mut *root.borrow_mut()),
        }
    }
}

impl Job<'_> {
    pub(super) fn id(&self, index: usize) -> PeerId {
        let root = self.root_owner.map_or(Matchmaker::NO_RANK, |_| 0);
        let rank = self.scenario.launches.get(index).map_or(root, |launch| launch.rank);
        PeerId { rank, nonce: (index as u32 + 1).wrapping_mul(0x9e37_79b9) }
    }

    /// Its process id is its number.
    fn contact(&self, index: usize) -> Contact {
        let host = self.scenario.launches[index].host;
        Contact {
            id: self.id(index),
            host: format!("node{host}"),
            pid: index as u32,
            addresses: vec![Ipv4Addr::from((10 << 24) + host + 1).into()],
            port: 40_000 + (index % 20_000) as u16,
            device_port: 0,
        }
    }
}

impl Driver<'_, '_> {
    pub(super) fn start(&mut self) {
        let scenario = self.job.scenario;
        self.process.ending.started_at = Some(self.now);
        let Some(launch) = scenario.launches.get(self.index) else {
            let matchmaker = Matchmaker::new(scenario.root == Root::InRankZero);
            self.process.brain = Some(Brain::Root(Rc::new(matchmaker.into())));
            self.process.life = Life::Matching(None);
            return self.network.set_listener(Address::Root, Some(self.index));
        };
        let setup = Setup {
            me: self.job.contact(self.index),
            nranks: launch.nranks,
            timeout: Some(scenario.timeout),
            agreed: launch.agreed.clone(),
        };
        let (node, join) = match Node::new(setup, self.job.epoch + self.now) {
            Ok(started) => started,
            Err(error) => return self.finish(Err(error)),
        };
        let (alarm, last_used, lacked) = Default::default();
        let shared = Shared { node: node.into(), now: self.now.into(), alarm, last_used, lacked };
        self.process.brain = Some(Brain::Rank(Rc::new(shared)));
        self.process.life = Life::Joining(join);
        self.network.set_listener(Address::Process(self.index), Some(self.index));
        self.hold_election();
    }

    /// Lets the caller's side of the process go on. Returns whether it did anything.
    pub(super) fn advance_life(&mut self) -> bool {
        let rank = match (self.process.brain.clone(), &self.process.life) {
            (_, &Life::Going(until)) => {
                let greeted = |stage: &Stage| matches!(stage, Stage::Answering(..));
                if self.now >= until || !self.process.sockets.values().any(greeted) {
                    self.exit();
                }
                return false;
            }
            (Some(Brain::Rank(rank)), _) => rank,
            (Some(Brain::Root(root)), _) => return self.advance_root(&root.borrow()),
            (None, _) => return false,
        };
        let mut node = rank.node.borrow_mut();
        if std::mem::take(&mut self.process.wants_abort) {
            node.abort(GroupId::WORLD, "a fault");
            return true;
        }
        let alarm = rank.alarm.get().is_some_and(|at| at <= self.now);
        if node.drain_ended().count() == 0 && !alarm {
            return false;
        }
        match self.process.life {
            Life::Joining(request) => match node.poll_request(request) {
                Some(Ok(outcome)) => {
                    let (id, members) = outcome.group.expect("a join makes a group");
                    self.note_joined();
                    let world = Group { shared: rank.clone(), id, members };
                    self.process.life = Life::Running((self.job.program)(world));
                }
                Some(Err(error)) => {
                    drop(node);
                    self.finish(Err(error));
                    return true;
                }
                None => {}
            },
            Life::Leaving(request) => {
                if let Some(result) = node.poll_request(request) {
                    if let (Err(error), None) = (result, &self.process.ending.error) {
                        self.note_error(error);
                    }
                    self.go();
                }
            }
            _ => {}
        }
        drop(node);
        rank.now.set(self.now);
        rank.alarm.set(rank.alarm.get().filter(|_| !alarm));
        if let Life::Running(program) = &mut self.process.life
            && let Poll::Ready(result) =
                program.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            self.finish(result);
        }
        true
    }

    /// When the life next needs a turn.
    pub(super) fn life_deadline(&self) -> Option<Duration> {
        match self.process.life {
            Life::Matching(until) => until,
            Life::Going(until) => Some(until),
            _ => self.process.rank().and_then(|rank| rank.alarm.get()),
        }
    }

    fn note_joined(&mut self) {
        let with_rank = |id: &SocketId| self.network.peer(*id) < self.job.scenario.launches.len();
        let links = self.process.open_sockets().filter(with_rank);
        self.process.ending.remote_links = links.filter(|&id| self.network.is_remote(id)).count();
        self.process.ending.joined_at = Some(self.now);
    }

    fn note_error(&mut self, error: Error) {
        self.process.ending.error = Some(error);
        self.process.ending.failed_at = Some(self.now);
    }

    fn finish(&mut self, result: Result<()>) {
        let exits = result.is_err() && self.job.scenario.launches[self.index].exits_on_error;
        self.process.ending.finished_at = Some(self.now);
        if let Err(error) = result {
            self.note_error(error);
        }
        if let Some(rank) = self.process.rank().cloned() {
            let ending = &mut self.process.ending;
            ending.lacked = rank.lacked.take();
            ending.world_failed = rank.node.borrow().failure(GroupId::WORLD).is_some();
            if let (Some((group, members)), Some(_)) = (rank.last_used.take(), &ending.error) {
                ending.last_group = (0..members.size()).map(|it| members.world_rank(it)).collect();
                ending.in_subgroup = group != GroupId::WORLD;
            }
        }
        match (self.process.rank(), &self.process.life) {
            (Some(_), Life::Running(_)) if exits => {
                self.flush();
                // A kill may land among its last writes.
                if self.process.writes_left == 0 { self.die() } else { self.exit() }
            }
            (Some(rank), Life::Running(_)) => {
                let request = rank.node.borrow_mut().leave();
                self.process.ending.closed = true;
                self.process.life = Life::Leaving(request);
            }
            (Some(_), _) => self.go(),
            (None, _) => self.exit(),
        }
    }

    fn advance_root(&mut self, root: &Matchmaker) -> bool {
        let linger = self.job.root_owner.map_or(self.job.scenario.timeout, |_| ROOT_LINGER);
        let Life::Matching(until) = &mut self.process.life else { return false };
        *until = until.or(root.verdict().map(|_| self.now + linger));
        let over = root.is_done() || until.is_some_and(|until| self.now >= until);
        if over {
            self.go();
        }
        over
    }

    /// Rank 0's `init` has failed, and the root is in there.
    pub(super) fn fail_root(&mut self, verdict: Error) {
        if let Some(Brain::Root(root)) = &self.process.brain {
            root.borrow_mut().fail(verdict);
            self.take_turn();
        }
    }

    fn go(&mut self) {
        self.addresses().for_each(|address| self.stop_listening(address));
        self.process.life = Life::Going(self.now + HANDSHAKE_LINGER);
    }

    pub(super) fn die(&mut self) {
        self.process.ending.struck = true;
        self.exit();
    }

    fn exit(&mut self) {
        self.addresses().for_each(|address| self.stop_listening(address));
        let blocked = self.process.open_sockets().filter(|&id| self.network.is_blocked(id));
        let unflushed = blocked.map(|id| self.network.peer(id)).collect();
        let ending = Ending { gone_at: Some(self.now), unflushed, ..self.process.ending.clone() };
        let old =
            std::mem::replace(self.process, Process { life: Life::Gone, ending, ..Process::new() });
        let unaccepted = old.inbox.into_iter().map(|(id, _)| id);
        for id in old.sockets.into_keys().chain(unaccepted) {
            self.network.close(id, self.now);
        }
    }

    /// Where the process may listen. The first is the one that the next join wants.
    pub(super) fn addresses(&self) -> impl Iterator<Item = Address> + use<> {
        let launch = self.job.scenario.launches.get(self.index);
        let shared = launch.map_or(Address::Root, |launch| Address::Name(launch.host));
        [shared, Address::Process(self.index)].into_iter()
    }
}
