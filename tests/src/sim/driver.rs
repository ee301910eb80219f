//! One turn of a process: it reads its sockets, drives its state machine, and writes.
//!
//! Like the real driver, it does what the machine asks and reports what the kernel shows. It has no
//! policy of its own.

use std::io::IoSlice;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use nix::errno::Errno;
use rankwire_proto::error::Party;
use rankwire_proto::group::{Action, Claim, GroupId, LinkId, Machine, Node, Report, Target};
use rankwire_proto::judge::{ListenerReport, judge_broken_link};

use super::group::Shared;
use super::network::{Address, Event, Segment, SocketId};
use super::process::{Brain, Life, Process};
use super::sockets::{Kernel, Step};

/// How many segments a process reads before it writes, as one wait for events would give.
const BATCH: usize = 256;
/// The most that one write takes, so that links share a NIC.
const MAX_WRITE: usize = 256 << 10;

pub(super) struct Driver<'t, 'a> {
    pub kernel: Kernel<'t, 'a>,
    pub process: &'t mut Process<'a>,
}

impl Driver<'_, '_> {
    pub(super) fn take_turn(&mut self) {
        let (process, at) = (self.kernel.process, self.kernel.now);
        let _span = tracing::debug_span!("", process, ?at).entered();
        if matches!(self.process.life, Life::Unborn) {
            self.process.start(&mut self.kernel);
        }
        self.set_time();
        if self.kernel.job.scenario.pipes.ragged {
            let salt = self.kernel.network.rng.u64(..) | 1;
            let inbox = self.process.inbox.make_contiguous();
            inbox.sort_by_key(|(id, _)| (*id as u64 + 1).wrapping_mul(salt));
        }
        for _ in 0..BATCH {
            let Some((id, segment)) = self.process.inbox.pop_front() else { break };
            self.handle_segment(id, segment);
            self.carry_out_actions();
        }
        if self.process.inbox.is_empty()
            && let Some(brain) = self.process.brain.clone()
        {
            self.set_time();
            self.process.sockets.retry_dials(&mut self.kernel);
            while brain.with(|machine| machine.handle_timeout()) {
                self.carry_out_actions();
            }
        }
        self.flush();
        while self.process.writes_left > 0 && self.process.advance(&mut self.kernel) {
            self.flush();
        }
        match self.process.writes_left {
            0 => self.process.die(&mut self.kernel),
            _ => self.set_timer(),
        }
    }

    pub(super) fn set_time(&mut self) {
        if let Some(brain) = &self.process.brain {
            brain.with(|machine| machine.set_time(self.kernel.job.epoch + self.kernel.now));
        }
    }

    fn set_timer(&mut self) {
        let machine = self.process.brain.as_ref().and_then(|it| it.with(|it| it.poll_timeout()));
        let machine = machine.map(|at| at - self.kernel.job.epoch);
        let next = [machine, self.process.sockets.deadline(), self.process.alarm()];
        let soonest = self.kernel.now + Duration::from_nanos(1);
        if let Some(next) = next.into_iter().flatten().min().map(|next| next.max(soonest))
            && self.process.timer.is_none_or(|set| next < set)
        {
            self.process.timer = Some(next);
            self.kernel.network.schedule(next, Event::Timer(self.kernel.process));
        }
    }

    fn handle_segment(&mut self, id: SocketId, segment: Segment) {
        let Self { kernel, process } = self;
        match (segment, process.sockets.link_of(id)) {
            (Segment::Open(address), _) => process.sockets.accept(kernel, id, address),
            _ if !process.sockets.has(id) => {}
            (Segment::Opened, _) => {
                let hello = process.sockets.greet(kernel, id);
                self.write(id, hello);
            }
            (Segment::Bytes(bytes), _) => self.read(id, &bytes),
            (Segment::Room, Some(link)) => self.transmit(link),
            (Segment::Room, None) => {}
            (end @ (Segment::End | Segment::Reset), Some(link)) => {
                let reset = || judge_broken_link(Errno::ECONNRESET as i32, Party::default());
                self.report_delivery(link);
                self.report(Report::Ended(link, matches!(end, Segment::Reset).then(reset)));
            }
            (Segment::End | Segment::Reset, None) => {
                if let Some(link) = process.sockets.lose_attempt(kernel, id) {
                    self.report_dial(link);
                }
                self.report_callers();
            }
        }
    }

    fn read(&mut self, id: SocketId, owner: &Bytes) {
        let scenario = self.kernel.job.scenario;
        self.charge(owner.len());
        self.kernel.network.note_read(id, owner.len(), self.kernel.now);
        let started = scenario.costs.real_time.then(Instant::now);
        let mut rest = &owner[..];
        while !rest.is_empty() {
            let piece = &rest[..self.shorten(rest.len())];
            let len = match self.process.sockets.link_of(id) {
                Some(link) => {
                    let copies = scenario.pipes.ragged && self.kernel.network.rng.bool();
                    let owner = (!copies).then_some(owner);
                    self.brain().with(|machine| feed(machine, link, piece, owner))
                }
                None => self.shake_hands(id, piece),
            };
            rest = &rest[len..];
        }
        self.kernel.now += started.map_or(Duration::ZERO, |started| started.elapsed());
    }

    fn shake_hands(&mut self, id: SocketId, bytes: &[u8]) -> usize {
        let (len, step) = self.process.sockets.shake_hands(&mut self.kernel, id, bytes);
        let (job, peer) = (self.kernel.job, self.kernel.network.peer(id));
        let link = match step {
            None => return len,
            Some(Step::Write(reply)) => {
                self.write(id, reply);
                self.report_callers();
                return len;
            }
            Some(Step::Accepted(caller)) => {
                let is_tcp = self.kernel.network.is_remote(id) || self.process.rank().is_none();
                let from = is_tcp.then(|| (job.ip(peer), 0).into());
                self.brain().with(|machine| machine.handle_accept(caller, from))
            }
            Some(Step::Connected(link, address, proof)) => {
                self.write(id, proof);
                let party = Party { address: address.to_socket_addr(), ..job.party(peer) };
                let own = || Ok(vec![job.ip(self.kernel.process)]);
                let addresses = (address == Address::Root).then(own);
                self.report(Report::Connected { link, peer: job.id(peer), party, addresses });
                link
            }
        };
        self.process.sockets.open(id, link);
        self.process.ending.connections += 1;
        self.process.ending.linked.push(peer);
        self.report_callers();
        len
    }

    /// Carries out actions and writes, in the order that [`Machine`] asks for.
    fn flush(&mut self) {
        let Some(brain) = self.process.brain.clone() else { return };
        self.carry_out_actions();
        while let Some(link) = brain.with(|machine| machine.poll_writable()) {
            self.transmit(link);
            self.carry_out_actions();
        }
        self.carry_out_actions();
    }

    fn carry_out_actions(&mut self) {
        let Some(brain) = self.process.brain.clone() else { return };
        let can_tell = |node: &Node| node.knows_world_failed() && !node.has_said_goodbye();
        let could_tell = self.process.rank().is_some_and(|rank| can_tell(&rank.node.borrow()));
        self.process.ending.could_tell |= could_tell;
        while let Some(action) = brain.with(|machine| machine.poll_action()) {
            // A process that dies half way through its turn does no more.
            if self.process.writes_left > 0 {
                self.carry_out(action);
            }
        }
    }

    fn carry_out(&mut self, action: Action) {
        tracing::trace!("{action:?}");
        let Self { kernel, process } = self;
        let sockets = &mut process.sockets;
        match action {
            Action::BindHostName(_) => {
                let name = Address::Name(kernel.job.host(kernel.process));
                process.ending.parent = kernel.network.listener(name);
                let has_won = sockets.listen(kernel, name);
                let claim = if has_won { Claim::Won { has_rival: false } } else { Claim::Taken };
                self.report(Report::HostName(Ok(claim)));
            }
            Action::Dial(link, target) | Action::AddTarget(link, target) => {
                self.dial(link, &target)
            }
            Action::InspectDial(link) => self.report_dial(link),
            Action::SampleLink(link) => {
                if let Some(id) = sockets.socket_of(link) {
                    let sample = kernel.network.sample(id, kernel.now);
                    let seen = (sample, Party::default(), Party::default());
                    self.report(Report::Sample(link, Box::new(seen)));
                }
            }
            Action::CheckDelivery(link) => self.report_delivery(link),
            Action::Close(link) => sockets.close(kernel, link),
            Action::Reset(link) => {
                if let Some(id) = sockets.socket_of(link) {
                    kernel.network.reset(id, kernel.now);
                }
                sockets.close(kernel, link);
            }
            Action::InspectListener(_) => {
                let is_captured = kernel.job.scenario.launches[kernel.process].is_captured;
                let (port, reaches_itself) = (Address::FIRST_PORT, Some(!is_captured));
                let report = ListenerReport { port, reaches_itself, ..ListenerReport::default() };
                self.report(Report::Listener(report));
            }
            Action::OpenPort => {
                let port = sockets.open_port(kernel);
                self.report(Report::Port(Some(port)));
            }
            Action::StopListening => {
                process.ending.stopped_listening = true;
                sockets.close_listeners(kernel, |address| !matches!(address, Address::Port(..)));
            }
            Action::ListenAgain => _ = sockets.listen(kernel, Address::Root),
            Action::CloseListeners => sockets.close_listeners(kernel, |_| true),
            Action::Failed(GroupId::WORLD) => {
                let failure =
                    |rank: &Rc<Shared>| rank.node.borrow().failure(GroupId::WORLD).cloned();
                process.root_news = process.rank().and_then(failure);
            }
            Action::CheckDescriptors | Action::Failed(_) => {}
            Action::Finding(finding) => process.ending.findings.push(finding),
            Action::LongWait(warning) | Action::Warn(warning) => {
                process.ending.warnings.push(warning);
            }
            Action::Pair { .. } | Action::Resume(_) | Action::Shutdown(_) => {
                unreachable!("no simulated program opens a connection of its own")
            }
        }
    }

    fn dial(&mut self, link: LinkId, target: &Target) {
        let Self { kernel, process } = self;
        let address = match target {
            Target::HostName(_) => Address::Name(kernel.job.host(kernel.process)),
            Target::Root(..) | Target::RootAtHome { .. } => Address::Root,
            Target::Rank { contact, gives_way, .. } => {
                // A garbled contact leads to some other process.
                let peer = contact.pid as usize % kernel.job.scenario.launches.len();
                let is_from_peer = |id| kernel.network.peer(id) == peer;
                if *gives_way && process.sockets.callers().any(is_from_peer) {
                    return self.report(Report::Crossing(link));
                }
                if matches!(process.life, Life::Joining(_)) {
                    process.ending.parent = Some(peer);
                }
                Address::Port(peer, contact.port)
            }
        };
        process.sockets.dial(kernel, link, address);
    }

    fn report(&self, report: Report) {
        tracing::trace!("{report:?}");
        self.brain().with(|machine| machine.handle_report(report));
    }

    fn report_dial(&self, link: LinkId) {
        if let Some(state) = self.process.sockets.inspect_dial(&self.kernel, link) {
            self.report(Report::Dialling(link, state));
        }
    }

    fn report_delivery(&self, link: LinkId) {
        if let Some(id) = self.process.sockets.socket_of(link) {
            self.report(Report::Unacknowledged(link, self.kernel.network.unacknowledged(id)));
        }
    }

    fn report_callers(&self) {
        self.report(Report::PendingCallers(self.process.sockets.callers().next().is_some()));
    }

    fn transmit(&mut self, link: LinkId) {
        let Some(id) = self.process.sockets.socket_of(link) else { return };
        let brain = self.brain();
        if let (Brain::Rank(rank), false) = (&brain, self.kernel.job.scenario.pipes.ragged) {
            while let Some(bytes) = rank.node.borrow_mut().take_output(link) {
                self.write(id, bytes);
            }
        }
        brain.with(|machine| machine.transmit(link, &mut |slices| self.write_some(id, slices)));
    }

    fn write_some(&mut self, id: SocketId, slices: &[IoSlice]) -> usize {
        let offered: usize = slices.iter().map(|slice| slice.len()).sum();
        assert!(offered > 0, "a write of nothing looks like a full socket");
        let room = self.kernel.network.room(id);
        let len = self.shorten(offered.min(room).min(MAX_WRITE));
        let mut bytes = Vec::with_capacity(len);
        for slice in slices {
            bytes.extend_from_slice(&slice[..slice.len().min(len - bytes.len())]);
        }
        if len > 0 {
            if self.process.clean_writes == Some(0) {
                let rng = &mut self.kernel.network.rng;
                bytes[rng.usize(..len.min(100))] ^= 1 << rng.u8(..8);
            }
            self.process.clean_writes =
                self.process.clean_writes.and_then(|left| left.checked_sub(1));
            self.write(id, bytes.into());
        }
        len
    }

    fn write(&mut self, id: SocketId, bytes: Bytes) {
        let Some(left) = self.process.writes_left.checked_sub(1) else { return };
        self.process.writes_left = left;
        self.charge(bytes.len());
        self.kernel.network.send(id, Segment::Bytes(bytes), self.kernel.now);
    }

    fn charge(&mut self, len: usize) {
        let costs = self.kernel.job.scenario.costs;
        self.kernel.now += costs.message + costs.mebibyte.mul_f64(len as f64 / f64::from(1 << 20));
    }

    /// Often cuts a read or a write short, with a liking for the first bytes.
    fn shorten(&mut self, len: usize) -> usize {
        let rng = &mut self.kernel.network.rng;
        match rng.u8(..8) {
            _ if len == 0 || !self.kernel.job.scenario.pipes.ragged => len,
            0 => rng.usize(1..=len),
            1 => rng.usize(1..=len.min(48)),
            _ => len,
        }
    }

    fn brain(&self) -> Brain {
        self.process.brain.clone().expect("a process with sockets has a state machine")
    }
}

/// Gives a machine the front of `bytes`. Returns how many it took.
fn feed(machine: &mut dyn Machine, link: LinkId, bytes: &[u8], owner: Option<&Bytes>) -> usize {
    let mut read = |place: &mut [u8]| {
        let len = place.len().min(bytes.len());
        place[..len].copy_from_slice(&bytes[..len]);
        len
    };
    machine.read_in_place(link, &mut read).unwrap_or_else(|| {
        machine.handle_bytes(link, bytes, owner);
        bytes.len()
    })
}
