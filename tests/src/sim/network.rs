//! The kernels and wires of a simulation: sockets, listeners, NICs, and the queue of events.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use rankwire_proto::judge::LinkSample;

use super::{Block, Pipes, Scenario};

/// How long a connection is idle before its kernel probes the other end.
const KEEPALIVE: Duration = Duration::from_secs(2);

/// The two ends of a connection differ in the lowest bit.
pub(super) type SocketId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Address {
    Root,
    /// The Unix name that a host's ranks race for.
    Name(u32),
    /// A port of a process.
    Port(usize, u16),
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
    listeners: BTreeMap<Address, usize>,
    hosts: Vec<u32>,
    /// For each launch, whether a firewall hides it, and whether its first port is captured.
    troubles: Vec<(bool, bool)>,
    blocks: Vec<Block>,
}

#[derive(Clone, Default)]
pub(super) struct Nic {
    pub sent: u64,
    pub received: u64,
    pub cut_at: Option<Duration>,
    /// Until when its packets are answered with resets.
    pub resets_until: Duration,
    sending_until: Duration,
    receiving_until: Duration,
}

#[derive(Default)]
struct Socket {
    owner: usize,
    host: u32,
    open: bool,
    /// Bytes on their way to it were lost for good, so it takes no later ones.
    is_severed: bool,
    blocked: bool,
    written: u64,
    /// What it has written and its peer has not read.
    unread: usize,
    /// What it has written and its peer's host has not got.
    on_the_way: usize,
    /// When its last segment gets there. Later ones must not pass it.
    last_due: Duration,
}

enum Filter {
    Drops,
    Rejects,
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
            listeners: BTreeMap::new(),
            hosts,
            troubles: scenario.launches.iter().map(|it| (it.unreachable, it.is_captured)).collect(),
            blocks: scenario.blocks.clone(),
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
        self.listeners.get(&address).copied()
    }

    pub(super) fn set_listener(&mut self, address: Address, process: Option<usize>) {
        match process {
            Some(process) => self.listeners.insert(address, process),
            None => self.listeners.remove(&address),
        };
    }

    pub(super) fn connect(&mut self, owner: usize, to: Address, now: Duration) -> SocketId {
        let host = match to {
            Address::Root => self.hosts[self.hosts.len() - 1],
            Address::Name(host) => host,
            Address::Port(process, _) => self.hosts[process],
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

    /// What `TCP_INFO` would show.
    pub(super) fn sample(&self, id: SocketId, now: Duration) -> LinkSample {
        let (socket, last_heard) = (&self.sockets[id], self.cut_at(id).unwrap_or(now));
        let (is_cut, has_bytes) = (self.cut_at(id).is_some(), socket.on_the_way > 0);
        LinkSample {
            segments_in: last_heard.as_millis() as u32,
            heard_ago: now.saturating_sub(last_heard),
            bytes_acked: socket.written - socket.on_the_way as u64,
            bytes_in_flight: socket.on_the_way as u64,
            retransmits: (is_cut && has_bytes).into(),
            probes: (is_cut && !has_bytes).into(),
            window_shut: socket.blocked && !has_bytes,
            ..LinkSample::default()
        }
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
        socket.written += len as u64;
        socket.unread += len;
        socket.on_the_way += len;
        socket.last_due = socket.last_due.max(due);
        let due = socket.last_due;
        self.schedule(due, event);
    }

    /// A TCP socket that is closed with bytes unread resets its connection.
    pub(super) fn close(&mut self, id: SocketId, now: Duration) {
        let writer = &self.sockets[id ^ 1];
        if self.is_remote(id) && writer.unread > writer.on_the_way {
            self.reset(id, now);
        } else if std::mem::take(&mut self.sockets[id].open) {
            self.send(id, Segment::End, now);
        }
    }

    pub(super) fn reset(&mut self, id: SocketId, now: Duration) {
        if std::mem::take(&mut self.sockets[id].open) {
            self.send(id, Segment::Reset, now);
        }
    }

    /// Something on the path resets one end. The other learns of it at its next write, or keepalive.
    pub(super) fn reset_one_end(&mut self, id: SocketId, now: Duration) {
        self.schedule(now, Event::Arrive(id, Segment::Reset));
        self.schedule(now + KEEPALIVE, Event::Reach(id ^ 1, Segment::Reset));
    }

    pub(super) fn reach(&mut self, id: SocketId, segment: Segment, now: Duration) {
        let is_reset = matches!(segment, Segment::Reset);
        if self.cut_at(id).is_some() {
            // Nobody sends a reset again.
            return self.held.extend((!is_reset).then_some((id, segment)));
        }
        let ends = [id, id ^ 1];
        let is_in_burst =
            |end: SocketId| now < self.nics[self.sockets[end].host as usize].resets_until;
        if !is_reset && ends.into_iter().any(is_in_burst) {
            self.sockets[id].is_severed = true;
            return self.reset_one_end(id ^ 1, now);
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
            Segment::Open(address) => match (self.filter(id, address), self.listener(address)) {
                (Some(Filter::Drops), _) => {}
                (Some(Filter::Rejects), _) | (None, None) => self.send(id, Segment::Reset, now),
                (None, Some(owner)) => {
                    (self.sockets[id].owner, self.sockets[id].open) = (owner, true);
                    self.send(id, Segment::Opened, now);
                }
            },
            Segment::Reset => {
                let socket = &mut self.sockets[id];
                return std::mem::take(&mut socket.open).then_some(socket.owner);
            }
            _ if self.sockets[id].is_severed => {
                self.send(id, Segment::Reset, now);
                return None;
            }
            Segment::Bytes(ref bytes) if self.sockets[id].open => {
                self.sockets[id ^ 1].on_the_way -= bytes.len();
            }
            Segment::Bytes(_) if self.is_remote(id) => self.send(id, Segment::Reset, now),
            _ => {}
        }
        self.sockets[id].open.then_some(self.sockets[id].owner)
    }

    /// What a firewall does with a new connection to `address`, whose far end is `id`.
    fn filter(&self, id: SocketId, address: Address) -> Option<Filter> {
        let (Address::Port(process, port), true) = (address, self.is_remote(id)) else {
            return None;
        };
        let hosts = (self.sockets[id ^ 1].host, self.sockets[id].host);
        let block = self.blocks.iter().find(|block| (block.from, block.to) == hosts);
        match (block, self.troubles[process]) {
            (Some(Block { rejects: true, .. }), _) => Some(Filter::Rejects),
            (Some(_), _) | (_, (true, _)) => Some(Filter::Drops),
            (_, (_, true)) if port == Address::FIRST_PORT => Some(Filter::Rejects),
            _ => None,
        }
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
