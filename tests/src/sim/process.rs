//! A simulated process, from `init` to its exit. The root counts as one.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rankwire_proto::group::{self, Contact, GroupId, Machine, Node, RequestId, RootSetup, Setup};
use rankwire_proto::{Error, Result};

use super::group::Shared;
use super::network::{Address, Segment, SocketId};
use super::sockets::{Kernel, Sockets};
use super::world::Program;
use super::{Ending, Group, Root};

pub(super) struct Process<'a> {
    pub life: Life<'a>,
    pub brain: Option<Brain>,
    pub ending: Ending,
    pub inbox: VecDeque<(SocketId, Segment)>,
    pub sockets: Sockets,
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
    /// The world's failure, until a root in this process has been told of it.
    pub root_news: Option<Error>,
}

#[derive(Clone)]
pub(super) enum Brain {
    Rank(Rc<Shared>),
    Root(Rc<RefCell<group::Root>>),
}

pub(super) enum Life<'a> {
    Unborn,
    Joining(RequestId),
    Running(Program<'a>),
    Leaving(RequestId),
    /// It exits once it has flushed.
    Exiting,
    /// It is the root.
    Matching,
    Gone,
}

impl<'a> Process<'a> {
    pub(super) fn new() -> Self {
        Self {
            life: Life::Unborn,
            brain: None,
            ending: Ending::default(),
            inbox: VecDeque::new(),
            sockets: Sockets::default(),
            busy_until: Duration::ZERO,
            timer: None,
            // Its start.
            turn_due: true,
            stops: 0,
            writes_left: usize::MAX,
            clean_writes: None,
            wants_abort: false,
            root_news: None,
        }
    }

    pub(super) fn is_live(&self) -> bool {
        !self.ending.struck && !matches!(self.life, Life::Gone)
    }

    pub(super) fn rank(&self) -> Option<&Rc<Shared>> {
        if let Some(Brain::Rank(rank)) = &self.brain { Some(rank) } else { None }
    }

    pub(super) fn root(&self) -> Option<&RefCell<group::Root>> {
        if let Some(Brain::Root(root)) = &self.brain { Some(root) } else { None }
    }

    /// When its program next needs a turn.
    pub(super) fn alarm(&self) -> Option<Duration> {
        self.rank().and_then(|rank| rank.alarm.get())
    }

    pub(super) fn start(&mut self, kernel: &mut Kernel<'_, 'a>) {
        let (job, index) = (kernel.job, kernel.process);
        let (scenario, now) = (job.scenario, job.epoch + kernel.now);
        let timeout = Some(scenario.timeout);
        self.ending.started_at = Some(kernel.now);
        let Some(launch) = scenario.launches.get(index) else {
            let setup = RootSetup { is_fixed: scenario.root == Root::InRankZero, timeout };
            self.brain = Some(Brain::Root(Rc::new(group::Root::new(setup, now).into())));
            self.life = Life::Matching;
            self.sockets.listen(kernel, Address::Root);
            return;
        };
        let me = Contact {
            id: job.id(index),
            host: format!("node{}", launch.host),
            pid: index as u32,
            addresses: vec![job.ip(index)],
            port: self.sockets.open_port(kernel),
            device_port: 0,
        };
        let setup = Setup {
            me,
            nranks: launch.nranks,
            has_root: scenario.root != Root::Nowhere,
            timeout,
            link_timeout: scenario.link_timeout,
            agreed: launch.agreed.clone(),
        };
        let (node, join) = match Node::new(setup, now) {
            Ok(started) => started,
            Err(error) => return self.finish(kernel, Err(error)),
        };
        let (alarm, last_used, lacked) = Default::default();
        let shared = Shared { node: node.into(), now: kernel.now.into(), alarm, last_used, lacked };
        self.brain = Some(Brain::Rank(Rc::new(shared)));
        self.life = Life::Joining(join);
    }

    /// Lets the caller's side of the process go on. Returns whether it did anything.
    pub(super) fn advance(&mut self, kernel: &mut Kernel<'_, 'a>) -> bool {
        let is_over = self.root().is_some_and(|root| root.borrow().is_over());
        if is_over || matches!(self.life, Life::Exiting) {
            self.exit(kernel);
        }
        let Some(rank) = self.rank().cloned() else { return false };
        if std::mem::take(&mut self.wants_abort) {
            rank.node.borrow_mut().abort(GroupId::WORLD, "a fault");
            return true;
        }
        let is_alarmed = rank.alarm.get().is_some_and(|at| at <= kernel.now);
        if rank.node.borrow_mut().drain_ended().count() == 0 && !is_alarmed {
            return false;
        }
        self.poll_own_request(kernel, &rank);
        rank.now.set(kernel.now);
        rank.alarm.set(rank.alarm.get().filter(|_| !is_alarmed));
        if let Life::Running(program) = &mut self.life
            && let Poll::Ready(result) =
                program.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        {
            self.finish(kernel, result);
        }
        true
    }

    pub(super) fn die(&mut self, kernel: &mut Kernel) {
        self.ending.struck = true;
        self.exit(kernel);
    }

    pub(super) fn exit(&mut self, kernel: &mut Kernel) {
        let network = &*kernel.network;
        let blocked = self.sockets.open_sockets().filter(|&id| network.is_blocked(id));
        let unflushed = blocked.map(|id| network.peer(id)).collect();
        let ending = Ending { gone_at: Some(kernel.now), unflushed, ..self.ending.clone() };
        let gone = Process {
            life: Life::Gone,
            ending,
            root_news: self.root_news.take(),
            ..Process::new()
        };
        let old = std::mem::replace(self, gone);
        old.sockets.close_all(kernel);
        for (unaccepted, _) in old.inbox {
            kernel.network.close(unaccepted, kernel.now);
        }
    }

    /// Moves on if the join, or the leave, has ended.
    fn poll_own_request(&mut self, kernel: &mut Kernel<'_, 'a>, rank: &Rc<Shared>) {
        let (Life::Joining(request) | Life::Leaving(request)) = self.life else { return };
        let Some(result) = rank.node.borrow_mut().poll_request(request) else { return };
        match (&self.life, result) {
            (Life::Joining(_), Ok(outcome)) => {
                let (id, members) = outcome.group.expect("a join makes a group");
                self.note_joined(kernel);
                let world = Group { shared: rank.clone(), id, members };
                self.life = Life::Running((kernel.job.program)(world));
            }
            (Life::Joining(_), Err(error)) => self.finish(kernel, Err(error)),
            (_, result) => {
                if let (Err(error), None) = (result, &self.ending.error) {
                    self.note_error(kernel, error);
                }
                self.life = Life::Exiting;
            }
        }
    }

    fn note_joined(&mut self, kernel: &Kernel) {
        let (network, ranks) = (&*kernel.network, kernel.job.scenario.launches.len());
        let links = self.sockets.open_sockets().filter(|&id| network.peer(id) < ranks);
        self.ending.remote_links = links.filter(|&id| network.is_remote(id)).count();
        self.ending.joined_at = Some(kernel.now);
    }

    fn note_error(&mut self, kernel: &Kernel, error: Error) {
        self.ending.error = Some(error);
        self.ending.failed_at = Some(kernel.now);
    }

    fn finish(&mut self, kernel: &mut Kernel, result: Result<()>) {
        let has_joined = self.ending.joined_at.is_some();
        let exits = result.is_err() && kernel.job.scenario.launches[kernel.process].exits_on_error;
        self.ending.finished_at = Some(kernel.now);
        if let Err(error) = result {
            self.note_error(kernel, error);
        }
        let Some(rank) = self.rank().cloned() else { return self.exit(kernel) };
        let ending = &mut self.ending;
        ending.lacked = rank.lacked.take();
        ending.world_failure = rank.node.borrow().failure(GroupId::WORLD).cloned();
        if let (Some((group, members)), Some(_)) = (rank.last_used.take(), &ending.error) {
            ending.last_group = (0..members.size()).map(|it| members.world_rank(it)).collect();
            ending.in_subgroup = group != GroupId::WORLD;
        }
        ending.closed = !(has_joined && exits);
        self.life = match ending.closed {
            true => Life::Leaving(rank.node.borrow_mut().leave()),
            false => Life::Exiting,
        };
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
