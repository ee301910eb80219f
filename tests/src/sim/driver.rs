//! One turn of a process: it reads its sockets, drives its state machine, and writes.

use std::io::IoSlice;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rankwire_proto::group::{Action, Answer, LinkId, Machine, Node};
use rankwire_proto::judge::ListenerReport;
use rankwire_proto::{Cause, Error};

use super::dial::{Dial, Stage};
use super::network::{Address, Event, Network, Segment, SocketId};
use super::process::{Brain, Life, Process};
use super::world::Job;

/// How many segments a process reads before it writes, as one wait for events would give.
const BATCH: usize = 256;
/// The most that one write takes, so that links share a NIC.
const MAX_WRITE: usize = 256 << 10;
/// A link that is silent for this long is reported.
const SILENCE: Duration = Duration::from_secs(2);
const RECHECK: Duration = Duration::from_secs(1);

pub(super) struct Driver<'t, 'a> {
    pub job: &'t Job<'a>,
    pub network: &'t mut Network,
    pub process: &'t mut Process<'a>,
    pub index: usize,
    /// The process's own clock, which its work moves on.
    pub now: Duration,
}

impl Driver<'_, '_> {
    pub(super) fn take_turn(&mut self) {
        if matches!(self.process.life, Life::Unborn) {
            self.start();
        }
        self.set_time();
        if self.job.scenario.pipes.ragged {
            let salt = self.network.rng.u64(..) | 1;
            let inbox = self.process.inbox.make_contiguous();
            inbox.sort_by_key(|(id, _)| (*id as u64 + 1).wrapping_mul(salt));
        }
        for _ in 0..BATCH {
            let Some((id, segment)) = self.process.inbox.pop_front() else { break };
            self.handle_segment(id, segment);
            self.note_knowledge();
        }
        if self.process.inbox.is_empty() && self.process.rank().is_some() {
            self.set_time();
            self.tend_dials();
            self.recheck_links();
            self.with_node(Node::handle_timeout);
        }
        self.flush();
        while self.process.writes_left > 0 && self.advance_life() {
            self.flush();
        }
        match self.process.writes_left {
            0 => self.die(),
            _ => self.set_timer(),
        }
    }

    fn set_time(&mut self) {
        if let Some(rank) = self.process.rank() {
            rank.node.borrow_mut().set_time(self.job.epoch + self.now);
        }
    }

    fn note_knowledge(&mut self) {
        let can_tell = |node: &Node| node.knows_world_failed() && !node.has_said_goodbye();
        let now = self.process.rank().is_some_and(|rank| can_tell(&rank.node.borrow()));
        self.process.ending.could_tell |= now;
    }

    fn set_timer(&mut self) {
        let node = self.process.rank().and_then(|rank| rank.node.borrow().poll_timeout());
        let dials = self.process.dials.iter().map(Dial::deadline);
        let checks = dials.chain(self.process.troubled.values().copied());
        let next =
            checks.chain(node.map(|at| at - self.job.epoch)).chain(self.life_deadline()).min();
        if let Some(next) = next.map(|next| next.max(self.now + Duration::from_nanos(1)))
            && self.process.timer.is_none_or(|set| next < set)
        {
            self.process.timer = Some(next);
            self.network.schedule(next, Event::Timer(self.index));
        }
    }

    fn handle_segment(&mut self, id: SocketId, segment: Segment) {
        match (segment, self.process.sockets.get(&id)) {
            (Segment::Open(address), _) => self.accept(id, address),
            (_, None) => {}
            (Segment::Opened, _) => self.say_hello(id),
            (Segment::Bytes(bytes), _) => self.read(id, &bytes),
            (Segment::Room, Some(&Stage::Open(link))) => self.transmit(link),
            (Segment::Room, _) => {}
            (Segment::End, Some(&Stage::Open(link))) => self.end(link, None),
            (Segment::Reset, Some(&Stage::Open(link))) => {
                let mut error = Error::new(Cause::PeerExited, "the connection was reset");
                error.evidence.errno = Some(nix::errno::Errno::ECONNRESET as i32);
                self.end(link, Some(error));
            }
            (Segment::End | Segment::Reset, _) => self.lose_attempt(id),
        }
    }

    fn report_delivery(&mut self, link: LinkId) {
        let Some(&Some(id)) = self.process.links.get(link.0) else { return };
        let len = self.network.unacknowledged(id);
        self.brain().with(|machine| machine.handle_unacknowledged(link, len));
    }

    fn end(&mut self, link: LinkId, error: Option<Error>) {
        self.report_delivery(link);
        self.brain().with(|machine| machine.handle_end(link, error));
    }

    fn read(&mut self, id: SocketId, owner: &Bytes) {
        self.charge(owner.len());
        self.network.note_read(id, owner.len(), self.now);
        let started = self.job.scenario.costs.real_time.then(Instant::now);
        let mut rest = &owner[..];
        while !rest.is_empty() {
            let piece = &rest[..self.shorten(rest.len())];
            let len = match self.process.sockets.get(&id) {
                Some(&Stage::Open(link)) => {
                    let copies = self.job.scenario.pipes.ragged && self.network.rng.bool();
                    self.brain()
                        .with(|machine| feed(machine, link, piece, (!copies).then_some(owner)))
                }
                _ => self.shake_hands(id, piece),
            };
            rest = &rest[len..];
        }
        self.now += started.map_or(Duration::ZERO, |started| started.elapsed());
    }

    /// Carries out actions and writes, in the order that [`Machine`] asks for.
    pub(super) fn flush(&mut self) {
        let Some(brain) = self.process.brain.clone() else { return };
        self.note_knowledge();
        loop {
            if let Some(action) = brain.with(|machine| machine.poll_action()) {
                self.act(action);
            } else if let Some(link) = brain.with(|machine| machine.poll_writable()) {
                self.transmit(link);
            } else {
                return;
            }
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            // A process that dies half way through its turn does no more.
            _ if self.process.writes_left == 0 => {}
            Action::Dial(link, target) => self.dial(link, &target),
            Action::Close(link) => self.close_link(link),
            Action::StopListening => self.addresses().take(1).for_each(|a| self.stop_listening(a)),
            Action::CheckLink(link, waited) => self.check_link(link, waited),
            Action::CheckDelivery(link) => self.report_delivery(link),
            Action::Failed(_) => {}
            Action::Asked(asker) => {
                let answer =
                    Answer::Listening { report: ListenerReport::default(), moved_to: None };
                self.with_node(|node| node.answer(asker, answer));
            }
            Action::Answered(rank, answer) => self.handle_answer(rank, &answer),
            Action::Warn(warning) => self.process.ending.warnings.push(warning),
        }
    }

    fn check_link(&mut self, link: LinkId, waited: Duration) {
        let Some(&Some(id)) = self.process.links.get(link.0) else { return };
        let silent = self.network.cut_at(id).map_or(Duration::ZERO, |at| waited.min(self.now - at));
        let peer = Address::Process(self.network.peer(id));
        let lost = (silent >= SILENCE).then(|| self.path_error(Cause::LinkLost, peer));
        if silent >= self.job.scenario.link_timeout {
            self.end(link, lost);
        } else {
            if lost.is_some() {
                self.process.troubled.insert(link, self.now + RECHECK);
            }
            self.with_node(|node| node.handle_trouble(link, lost));
        }
    }

    /// Like the engine, goes on checking a silent link until it heals, though no call waits on it.
    fn recheck_links(&mut self) {
        let due = self.process.troubled.extract_if(.., |_, at| *at <= self.now);
        for (link, _) in due.collect::<Vec<_>>() {
            if self.process.links[link.0].and_then(|id| self.network.cut_at(id)).is_some() {
                self.process.troubled.insert(link, self.now + RECHECK);
            } else {
                self.with_node(|node| node.handle_trouble(link, None));
            }
        }
    }

    fn transmit(&mut self, link: LinkId) {
        let Some(&Some(id)) = self.process.links.get(link.0) else { return };
        let brain = self.brain();
        if let (Brain::Rank(rank), false) = (&brain, self.job.scenario.pipes.ragged) {
            while let Some(bytes) = rank.node.borrow_mut().take_output(link) {
                self.write(id, bytes);
            }
        }
        brain.with(|machine| machine.transmit(link, &mut |slices| self.write_some(id, slices)));
    }

    fn write_some(&mut self, id: SocketId, slices: &[IoSlice]) -> usize {
        let offered: usize = slices.iter().map(|slice| slice.len()).sum();
        assert!(offered > 0, "a write of nothing looks like a full socket");
        let room = self.network.room(id);
        let len = self.shorten(offered.min(room).min(MAX_WRITE));
        let mut bytes = Vec::with_capacity(len);
        for slice in slices {
            bytes.extend_from_slice(&slice[..slice.len().min(len - bytes.len())]);
        }
        if len > 0 {
            if self.process.clean_writes == Some(0) {
                bytes[self.network.rng.usize(..len.min(100))] ^= 1 << self.network.rng.u8(..8);
            }
            self.process.clean_writes =
                self.process.clean_writes.and_then(|left| left.checked_sub(1));
            self.write(id, bytes.into());
        }
        len
    }

    pub(super) fn write(&mut self, id: SocketId, bytes: Bytes) {
        let Some(left) = self.process.writes_left.checked_sub(1) else { return };
        self.process.writes_left = left;
        self.charge(bytes.len());
        self.network.send(id, Segment::Bytes(bytes), self.now);
    }

    fn charge(&mut self, len: usize) {
        let costs = self.job.scenario.costs;
        self.now += costs.message + costs.mebibyte.mul_f64(len as f64 / f64::from(1 << 20));
    }

    /// Often cuts a read or a write short, with a liking for the first bytes.
    fn shorten(&mut self, len: usize) -> usize {
        let rng = &mut self.network.rng;
        match rng.u8(..8) {
            _ if len == 0 || !self.job.scenario.pipes.ragged => len,
            0 => rng.usize(1..=len),
            1 => rng.usize(1..=len.min(48)),
            _ => len,
        }
    }

    pub(super) fn brain(&self) -> Brain {
        self.process.brain.clone().expect("a process with sockets has a state machine")
    }

    pub(super) fn with_node<T>(&self, work: impl FnOnce(&mut Node) -> T) -> T {
        work(&mut self.process.rank().expect("only a rank dials or waits").node.borrow_mut())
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
