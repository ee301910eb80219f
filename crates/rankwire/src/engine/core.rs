//! A rank's state machine together with its sockets. Nothing here sleeps.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rankwire_proto::group::{
    Action, Contact, GroupId, LinkId, Machine, Node, PeerId, RequestId, Setup, Target,
};
use rankwire_proto::{Error, Result, SocketType};
use rankwire_socket::{Connection, Event, Events, Poller, random_bytes};

use super::desk::Desk;
use super::dials::{Dials, Purpose};
use super::election::Election;
use super::journal::Journal;
use super::listeners::Listeners;
use super::liveness::Liveness;
use super::services::Services;
use super::venue::Venue;
use crate::Link;
use crate::wires::Wires;

/// How long a dial gives way to one in the other direction. The proof that it waits for is one hop
/// away, unless the caller is starved or stopped.
const GIVE_WAY: Duration = Duration::from_secs(1);

pub(crate) struct Core {
    pub node: Node,
    pub(super) venue: Venue,
    pub(super) poller: Poller,
    pub(super) now: Instant,
    pub(super) started: Instant,
    pub(super) wires: Wires,
    pub(super) listeners: Listeners,
    pub(super) dials: Dials,
    /// Dials that wait, each until a time, because their peer's dial to us is nearly through.
    held_dials: VecDeque<(Instant, LinkId, Box<Target>)>,
    pub(super) election: Option<Election>,
    pub(super) services: Services,
    pub(super) liveness: Liveness,
    pub(super) desk: Desk,
    pub(super) journal: Journal,
}

/// What an event is for.
#[derive(Clone, Copy)]
pub(super) enum Key {
    /// The link's connection, or its dial.
    Link(LinkId),
    Listener(usize),
    Service(usize),
    Election,
    Waker,
    /// Our side connection for a link that is in doubt.
    Side(LinkId),
    SideCaller(usize),
    Desk,
}

impl Core {
    /// Opens a rank's listeners, and returns the request for its join.
    pub(super) fn new(venue: Venue, rank: u32, nranks: u32) -> Result<(Self, RequestId)> {
        let id = PeerId { rank, nonce: u32::from_le_bytes(random_bytes()) };
        let poller = Poller::new()?;
        let listeners = Listeners::open(&venue, id, &poller)?;
        let (port, device_port) = listeners.ports();
        let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        let me = Contact {
            id,
            host,
            pid: std::process::id(),
            addresses: venue.own_addresses(),
            port,
            device_port,
        };
        let (timeout, agreed) = (venue.settings.timeout(), venue.settings.agreed().to_vec());
        let now = Instant::now();
        let (node, join) = Node::new(Setup { me, nranks, timeout, agreed }, now)?;
        let core = Self {
            node,
            venue,
            poller,
            now,
            started: now,
            wires: Wires::default(),
            listeners,
            dials: Dials::default(),
            held_dials: VecDeque::new(),
            election: Some(Election::new(now)),
            services: Services::new(now, timeout),
            liveness: Liveness::default(),
            desk: Desk::Unopened { nranks },
            journal: Journal::default(),
        };
        Ok((core, join))
    }

    pub(super) fn read_clock(&mut self) {
        self.now = Instant::now();
        self.node.set_time(self.now);
        self.services.set_time(self.now);
    }

    /// When `advance` is needed though no event comes.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let unfinished = self.wires.has_unfinished().then_some(self.now);
        let election = self.election.as_ref().map(Election::deadline);
        let sockets = [self.listeners.deadline(), self.dials.deadline(), self.services.deadline()];
        let held = self.held_dials.front().map(|held| held.0);
        let watches = [self.liveness_deadline(), self.desk.deadline()];
        let own = [self.node.poll_timeout(), unfinished, election, held];
        own.into_iter().chain(sockets).chain(watches).flatten().min()
    }

    /// Acts on `events` and on whatever is due.
    pub(super) fn advance(&mut self, events: &Events) {
        self.read_clock();
        self.open_desk_if_due();
        events.iter().for_each(|event| self.handle_event(&event));
        if self.deadline().is_some_and(|due| due <= self.now) {
            self.carry_out_actions();
            self.wires.resume(&mut self.node);
            self.advance_election(None);
            self.advance_due_listeners();
            while let Some((_, link, target)) =
                self.held_dials.pop_front_if(|held| held.0 <= self.now)
            {
                self.start_dial(Purpose::Link(link), *target, SocketType::BOOTSTRAP);
            }
            self.advance_due_dials();
            self.expire_tickets();
            self.check_due_links();
            self.advance_desk(None);
            if self.node.poll_timeout().is_some_and(|due| due <= self.now) {
                self.refresh_diagnoses();
                self.node.handle_timeout();
            }
        }
        self.pump();
    }

    /// Does what the node asks for, and writes what it has queued.
    pub(super) fn pump(&mut self) {
        loop {
            self.carry_out_actions();
            let Some(link) = self.node.poll_writable() else { return };
            self.wires.write(link, &mut self.node);
        }
    }

    /// Whether the host at the other end of `link` may not know that we have closed a group.
    pub(super) fn is_leave_on_its_way(&mut self, link: LinkId) -> bool {
        self.wires.report_delivery(link, &mut self.node);
        let peer = self.wires.get(link).map(|connection| PeerId::from(connection.peer_id()));
        peer.is_some_and(|peer| self.node.is_leave_on_its_way(peer.rank))
    }

    pub(crate) fn findings(&self) -> Vec<Error> {
        self.journal.findings().to_vec()
    }

    pub(crate) fn links(&self) -> Vec<Link> {
        self.wires.connections().map(Link::of).collect()
    }

    /// For an error that names its parties already, and so reads the same on every rank.
    pub(super) fn fail_join(&mut self, error: Error) {
        self.node.fail(GroupId::WORLD, error);
    }

    pub(super) fn add_wire(&mut self, link: LinkId, connection: Connection) {
        let me = self.node.contact().id.rank;
        self.journal.note(|| format!("rank {me} has a link to {}", Link::of(&connection)));
        if !connection.is_unix() {
            self.watch_join();
        }
        self.wires.insert(link, connection, &mut self.node);
    }

    /// Closes every socket.
    pub(super) fn close(&mut self) {
        (self.wires, self.listeners, self.dials, self.election) = Default::default();
        self.held_dials.clear();
        (self.liveness, self.desk) = Default::default();
    }

    fn handle_event(&mut self, event: &Event) {
        match Key::from(event.key()) {
            Key::Link(link) if self.wires.get(link).is_some() => {
                self.wires.handle_event(link, event, &mut self.node);
            }
            Key::Link(link) => drop(self.advance_dial(Purpose::Link(link), Some(event))),
            Key::Service(ticket) => drop(self.advance_dial(Purpose::Service(ticket), Some(event))),
            Key::Listener(index) => self.advance_listener(index, Some(event)),
            Key::Election => self.advance_election(Some(event)),
            Key::Side(link) => self.advance_side(link, Some(event)),
            Key::SideCaller(index) => self.read_side(index, Some(event)),
            Key::Desk => self.advance_desk(Some(event)),
            Key::Waker => {}
        }
        // A dial that the node has dropped must not go on to connect.
        self.carry_out_actions();
    }

    fn carry_out_actions(&mut self) {
        while let Some(action) = self.node.poll_action() {
            match action {
                Action::Dial(link, target) if self.is_calling_us(&target) => {
                    self.held_dials.push_back((self.now + GIVE_WAY, link, target));
                }
                Action::Dial(link, target) => {
                    self.start_dial(Purpose::Link(link), *target, SocketType::BOOTSTRAP)
                }
                Action::Close(link) => {
                    self.wires.remove(link);
                    self.held_dials.retain(|held| held.1 != link);
                    self.liveness.forget(link);
                    self.cancel_dial(link);
                }
                Action::StopListening => self.listeners.close_host_name(self.now),
                Action::CheckLink(link, waited) => self.check_link(link, waited),
                Action::CheckDelivery(link) => self.wires.report_delivery(link, &mut self.node),
                Action::Failed(group) => self.raise_alarm(group),
                Action::Asked(asker) => self.handle_asked(asker),
                Action::Answered(rank, answer) => self.handle_answer(rank, &answer),
                Action::Warn(warning) => self.journal.long_wait(warning, self.now),
            }
        }
    }
}

impl From<Key> for u64 {
    fn from(key: Key) -> u64 {
        let (kind, index) = match key {
            Key::Link(link) => (0, link.0),
            Key::Listener(index) => (1, index),
            Key::Service(ticket) => (2, ticket),
            Key::Election => (3, 0),
            Key::Waker => (4, 0),
            Key::Side(link) => (5, link.0),
            Key::SideCaller(index) => (6, index),
            Key::Desk => (7, 0),
        };
        kind << 32 | index as u64
    }
}

impl From<u64> for Key {
    fn from(key: u64) -> Key {
        let index = key as u32 as usize;
        match key >> 32 {
            0 => Key::Link(LinkId(index)),
            1 => Key::Listener(index),
            2 => Key::Service(index),
            3 => Key::Election,
            5 => Key::Side(LinkId(index)),
            6 => Key::SideCaller(index),
            7 => Key::Desk,
            _ => Key::Waker,
        }
    }
}

impl From<Purpose> for Key {
    fn from(purpose: Purpose) -> Key {
        match purpose {
            Purpose::Link(link) => Key::Link(link),
            Purpose::Service(ticket) => Key::Service(ticket),
        }
    }
}
