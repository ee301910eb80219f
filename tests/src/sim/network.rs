//! The kernels and wires of a simulation: sockets, listeners, NICs, and the queue of events.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;

use super::{Pipes, Scenario};

/// The two ends of a connection differ in the lowest bit.
pub(super) type SocketId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Address {
    Root,
    /// The Unix name that a host's ranks race for.
    Name(u32),
    Process(usize),
}

#[derive(Debug)]
pub(super) enum Segment {
    Open(Address),
    Opened,
    Bytes(Bytes),
    /// The reader has made room.
    Room,
    End,
    Reset,
}

pub(super) enum Event {
    /// A segment is at the NIC of this socket's host.
    Reach(SocketId, Segment),
    Arrive(SocketId, Segment),
    Turn(usize),
    Timer(usize),
    /// The scenario's fault of this number begins, or ends.
    Fault(usize),
    Heal(usize),
}

pub(super) struct Network {
    pub rng: Rng,
    pub nics: Vec<Nic>,
    pipes: Pipes,
    queue: BinaryHeap<Due>,
    scheduled: u64,
    sockets: Vec<Socket>,
    /// What waits for a cut to heal.
    held: Vec<(SocketId, Segment)>,
    root: Option<usize>,
    listening: Vec<bool>,
    hosts: Vec<u32>,
    unreachable: Vec<bool>,
}

#[derive(Clone, Default)]
pub(super) struct Nic {
    pub sent: u64,
    pub received: u64,
    pub cut_at: Option<Duration>,
    sending_until: Duration,
    receiving_until: Duration,
    name_holder: Option<usize>,
}

#[derive(Default)]
struct Socket {
    owner: usize,
    host: u32,
    open: bool,
    blocked: bool,
    /// What it has written and its peer has not read.
    unread: usize,
    /// What it has written and its peer's host has not got.
    on_the_way: usize,
    /// When its last segment gets there. Later ones must not pass it.
    last_due: Duration,
}

struct Due(Duration, u64, Event);

impl Network {
    /// `hosts` has the host of each process, and last that of the root.
    pub(super) fn new(scenario: &Scenario, hosts: Vec<u32>) -> Self {
        let count = hosts.iter().max().map_or(0, |&last| last as usize + 1);
        Self {
            rng: Rng::with_seed(scenario.seed),
            nics: vec![Nic::default(); count],
            pipes: scenario.pipes,
            queue: BinaryHeap::new(),
            scheduled: 0,
            sockets: Vec::new(),
            held: Vec::new(),
            root: None,
            listening: vec![false; hosts.len()],
            hosts,
            unreachable: scenario.launches.iter().map(|launch| launch.unreachable).collect(),
        }
    }

    pub(super) fn schedule(&mut self, at: Duration, event: Event) {
        self.scheduled += 1;
        self.queue.push(Due(at, self.scheduled, event));
    }

    pub(super) fn next_event(&mut self) -> Option<(Duration, Event)> {
        self.queue.pop().map(|Due(at, _, event)| (at, event))
    }

    pub(super) fn listener(&self, address: Address) -> Option<usize> {
        match address {
            Address::Root => self.root,
            Address::Name(host) => self.nics[host as usize].name_holder,
            Address::Process(process) => self.listening[process].then_some(process),
        }
    }

    pub(super) fn set_listener(&mut self, address: Address, process: Option<usize>) {
        match address {
            Address::Root => self.root = process,
            Address::Name(host) => self.nics[host as usize].name_holder = process,
            Address::Process(own) => self.listening[own] = process.is_some(),
        }
    }

    pub(super) fn connect(&mut self, owner: usize, to: Address, now: Duration) -> SocketId {
        let host = match to {
            Address::Root => self.hosts[self.hosts.len() - 1],
            Address::Name(host) => host,
            Address::Process(process) => self.hosts[process],
        };
        let id = self.sockets.len();
        self.sockets.push(Socket {
            owner,
            host: self.hosts[owner],
            open: true,
            ..Socket::default()
        });
        self.sockets.push(Socket { host, ..Socket::default() });
        self.send(id, Segment::Open(to), now);
        id
    }

    /// The process at the other end.
    pub(super) fn peer(&self, id: SocketId) -> usize {
        self.sockets[id ^ 1].owner
    }

    pub(super) fn is_remote(&self, id: SocketId) -> bool {
        self.sockets[id].host != self.sockets[id ^ 1].host
    }

    /// Since when the path to the other end has been cut.
    pub(super) fn cut_at(&self, id: SocketId) -> Option<Duration> {
        let cuts = [id, id ^ 1].map(|end| self.nics[self.sockets[end].host as usize].cut_at);
        cuts.into_iter().flatten().min().filter(|_| self.is_remote(id))
    }

    pub(super) fn heal(&mut self, host: u32, now: Duration) {
        self.nics[host as usize].cut_at = None;
        for (id, segment) in std::mem::take(&mut self.held) {
            self.reach(id, segment, now);
        }
    }

    /// How much the socket takes just now. If nothing, a [`Segment::Room`] follows.
    pub(super) fn room(&mut self, id: SocketId) -> usize {
        let socket = &mut self.sockets[id];
        socket.blocked = socket.unread >= self.pipes.window;
        self.pipes.window.saturating_sub(socket.unread)
    }

    pub(super) fn is_blocked(&self, id: SocketId) -> bool {
        self.sockets[id].blocked
    }

    /// Acknowledgements take no time here.
    pub(super) fn unacknowledged(&self, id: SocketId) -> u64 {
        if self.is_remote(id) { self.sockets[id].on_the_way as u64 } else { 0 }
    }

    pub(super) fn note_read(&mut self, id: SocketId, len: usize, now: Duration) {
        let writer = &mut self.sockets[id ^ 1];
        writer.unread -= len;
        if writer.blocked && writer.unread <= self.pipes.window / 2 {
            self.send(id, Segment::Room, now);
        }
    }

    pub(super) fn send(&mut self, id: SocketId, segment: Segment, now: Duration) {
        let (len, remote) = (segment.len(), self.is_remote(id));
        let jitter = self.pipes.jitter.mul_f32(self.rng.f32().powi(4));
        let (due, event) = if remote {
            let wire_time = self.wire_time(len);
            let nic = &mut self.nics[self.sockets[id].host as usize];
            let start = nic.sending_until.max(now);
            (nic.sending_until, nic.sent) = (start + wire_time, nic.sent + len as u64);
            (start + self.pipes.hop + jitter, Event::Reach(id ^ 1, segment))
        } else {
            (now + self.pipes.local_hop + jitter / 8, Event::Arrive(id ^ 1, segment))
        };
        let socket = &mut self.sockets[id];
        socket.unread += len;
        socket.on_the_way += len;
        socket.last_due = socket.last_due.max(due);
        let due = socket.last_due;
        self.schedule(due, event);
    }

    pub(super) fn close(&mut self, id: SocketId, now: Duration) {
        if std::mem::take(&mut self.sockets[id].open) {
            self.send(id, Segment::End, now);
        }
    }

    pub(super) fn reach(&mut self, id: SocketId, segment: Segment, now: Duration) {
        if self.cut_at(id).is_some() {
            return self.held.push((id, segment));
        }
        let wire_time = self.wire_time(segment.len());
        let nic = &mut self.nics[self.sockets[id].host as usize];
        nic.receiving_until = nic.receiving_until.max(now) + wire_time;
        nic.received += segment.len() as u64;
        let due = nic.receiving_until;
        self.schedule(due, Event::Arrive(id, segment));
    }

    /// The kernel's part in a segment's arrival. Returns the process that gets it.
    pub(super) fn arrive(
        &mut self,
        id: SocketId,
        segment: &Segment,
        now: Duration,
    ) -> Option<usize> {
        match *segment {
            Segment::Open(Address::Process(to)) if self.unreachable[to] && self.is_remote(id) => {}
            Segment::Open(address) => match self.listener(address) {
                Some(owner) => {
                    (self.sockets[id].owner, self.sockets[id].open) = (owner, true);
                    self.send(id, Segment::Opened, now);
                }
                None => self.send(id, Segment::Reset, now),
            },
            Segment::Reset => {
                let socket = &mut self.sockets[id];
                return std::mem::take(&mut socket.open).then_some(socket.owner);
            }
            Segment::Bytes(ref bytes) if self.sockets[id].open => {
                self.sockets[id ^ 1].on_the_way -= bytes.len();
            }
            _ => {}
        }
        self.sockets[id].open.then_some(self.sockets[id].owner)
    }

    fn wire_time(&self, len: usize) -> Duration {
        Duration::from_nanos(len as u64 * 1_000_000_000 / self.pipes.bytes_per_second)
    }
}

impl Segment {
    fn len(&self) -> usize {
        if let Segment::Bytes(bytes) = self { bytes.len() } else { 0 }
    }
}

impl Ord for Due {
    /// The heap gives its greatest first.
    fn cmp(&self, other: &Self) -> Ordering {
        (other.0, other.1).cmp(&(self.0, self.1))
    }
}

impl PartialOrd for Due {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Due {
    fn eq(&self, other: &Self) -> bool {
        self.1 == other.1
    }
}

impl Eq for Due {}
