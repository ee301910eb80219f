//! Does on real sockets what a state machine asks, and reports what the kernel shows. A rank and the
//! root use the same driver. It has no timeout of its own, and builds no diagnosis.

mod connections;

use std::time::{Duration, Instant};

use rankwire_proto::group::{Action, LinkId, Machine, PeerId, Report};
use rankwire_proto::{Result, SocketType, log};
use rankwire_socket::{Connection, Event, Listener, Poller, Strangers};
use slab::Slab;

use self::connections::Connections;

/// How long a listener that the join has closed waits to hang up on a crowd of strangers, so that
/// the work does not delay the ranks' release.
pub(crate) const AFTER_THE_JOIN: Duration = Duration::from_millis(50);

pub(crate) struct Driver {
    /// Whose sockets these are, for the log.
    me: PeerId,
    poller: Poller,
    connections: Connections,
    listeners: Slab<Listener>,
    /// The listeners that the next join will want, in the order to close them.
    join_listeners: Vec<usize>,
    /// Those that were at one of them, and when to hang up on them.
    strangers: Option<(Instant, Strangers)>,
    /// Accepted connections that are not the machine's own.
    others: Vec<Connection>,
    has_pending_callers: bool,
}

/// What an event is for.
#[derive(Clone, Copy)]
pub(crate) enum Key {
    /// A link's connection, or its dial.
    Link(LinkId),
    Listener(usize),
    Status,
    Other,
}

impl Driver {
    pub(crate) fn new(me: PeerId, poller: Poller) -> Self {
        Self {
            me,
            poller,
            connections: Connections::default(),
            listeners: Slab::new(),
            join_listeners: Vec::new(),
            strangers: None,
            others: Vec::new(),
            has_pending_callers: false,
        }
    }

    pub(crate) fn poller(&self) -> &Poller {
        &self.poller
    }

    pub(crate) fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.connections.iter()
    }

    /// Adds a listener, and returns its number.
    pub(crate) fn listen(&mut self, mut listener: Listener) -> Result<usize> {
        listener.register(&self.poller, Key::Listener(self.listeners.vacant_key()).into())?;
        Ok(self.listeners.insert(listener))
    }

    /// Adds a listener that [`Action::StopListening`] closes, before those added earlier.
    pub(crate) fn listen_for_join(&mut self, listener: Listener) -> Result<usize> {
        let index = self.listen(listener)?;
        self.join_listeners.push(index);
        Ok(index)
    }

    pub(crate) fn listener(&mut self, index: usize) -> Option<&mut Listener> {
        self.listeners.get_mut(index)
    }

    pub(crate) fn take_other_connection(&mut self) -> Option<Connection> {
        (!self.others.is_empty()).then(|| self.others.remove(0))
    }

    pub(crate) fn has_strangers(&self) -> bool {
        self.strangers.is_some()
    }

    /// Makes a connection that is registered under its link's key carry that link.
    pub(crate) fn add_link(
        &mut self,
        link: LinkId,
        connection: Connection,
        machine: &mut impl Machine,
    ) {
        if self.me != PeerId::ROOT && !connection.is_relayed() {
            log::info!(target: "rankwire", "{} has a link to {}", self.me, crate::Link::of(&connection));
        }
        self.connections.insert(link, connection, machine);
    }

    /// Like `add_link`, for a connection that is not registered yet.
    pub(crate) fn register_link(
        &mut self,
        link: LinkId,
        mut connection: Connection,
        machine: &mut impl Machine,
    ) {
        match connection.register(&self.poller, Key::Link(link).into()) {
            Ok(()) => self.add_link(link, connection, machine),
            Err(error) => machine.handle_report(Report::Ended(link, Some(error))),
        }
    }

    /// When `advance` is needed though no event comes.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        let listeners = self.listeners.iter().filter_map(|(_, listener)| listener.deadline());
        let strangers = self.strangers.as_ref().map(|(until, _)| *until);
        listeners.chain(strangers).chain(self.connections.has_unfinished().then_some(now)).min()
    }

    /// Returns the event's key if it is for none of the driver's sockets.
    pub(crate) fn handle_event(
        &mut self,
        event: &Event,
        now: Instant,
        machine: &mut impl Machine,
    ) -> Option<Key> {
        match Key::from(event.key()) {
            Key::Link(link) if self.connections.handle_event(link, event, machine) => None,
            Key::Listener(index) => {
                self.advance_listener(index, Some(event), now, machine);
                None
            }
            key => Some(key),
        }
    }

    /// Does what is due on the sockets.
    pub(crate) fn advance(&mut self, now: Instant, machine: &mut impl Machine) {
        self.connections.resume(machine);
        let is_due =
            |(_, listener): &(usize, &Listener)| listener.deadline().is_some_and(|due| due <= now);
        for index in
            self.listeners.iter().filter(is_due).map(|(index, _)| index).collect::<Vec<_>>()
        {
            self.advance_listener(index, None, now, machine);
        }
        self.strangers.take_if(|(until, _)| *until <= now);
    }

    pub(crate) fn advance_listener(
        &mut self,
        index: usize,
        event: Option<&Event>,
        now: Instant,
        machine: &mut impl Machine,
    ) {
        let Some(listener) = self.listeners.get_mut(index) else { return };
        listener.advance(event, now);
        while let Some(connection) = self.listeners[index].take_connection() {
            if connection.socket_type() == SocketType::BOOTSTRAP {
                let link =
                    machine.handle_accept(connection.peer_id().into(), connection.peer_addr());
                self.register_link(link, connection, machine);
            } else {
                self.others.push(connection);
            }
        }
        while let Some(finding) = self.listeners[index].take_finding() {
            machine.handle_report(Report::Finding(finding));
        }
        self.report_pending_callers(machine);
    }

    /// Carries out an action on a link or a listener. Any other comes back, as does a close.
    pub(crate) fn carry_out(
        &mut self,
        action: Action,
        now: Instant,
        machine: &mut impl Machine,
    ) -> Option<Action> {
        match action {
            Action::Close(link) => {
                return self.connections.remove(link).is_none().then_some(action);
            }
            Action::Reset(link) => self.connections.remove(link)?.reset(),
            Action::Resume(link) => self.connections.come_back_to(link),
            // If it fails, the next read or write says why.
            Action::Shutdown(link) => _ = self.connections.get(link)?.shutdown_write(),
            Action::SampleLink(link) => {
                let connection = self.connections.get(link)?;
                let (sample, (ours, theirs)) = (connection.sample()?, connection.ends());
                machine.handle_report(Report::Sample(link, Box::new((sample, ours, theirs))));
            }
            Action::CheckDelivery(link) => {
                machine.handle_report(Report::Unacknowledged(
                    link,
                    self.connections.get(link)?.unsent(),
                ));
            }
            Action::StopListening => {
                while let Some(index) = self.join_listeners.pop() {
                    let strangers = self.listeners.remove(index).close();
                    self.strangers = strangers.map(|strangers| (now + AFTER_THE_JOIN, strangers));
                }
                self.report_pending_callers(machine);
            }
            Action::CloseListeners => {
                self.join_listeners.clear();
                self.listeners.clear();
            }
            action => return Some(action),
        }
        None
    }

    /// Writes to one link that has something. Returns whether there was one.
    pub(crate) fn write_next(&mut self, machine: &mut impl Machine) -> bool {
        self.connections.write_next(machine)
    }

    /// Closes every socket.
    pub(crate) fn close(&mut self) {
        *self = Self::new(self.me, self.poller.clone());
    }

    fn report_pending_callers(&mut self, machine: &mut impl Machine) {
        let are_pending = self.listeners.iter().any(|(_, listener)| listener.has_pending());
        if std::mem::replace(&mut self.has_pending_callers, are_pending) != are_pending {
            machine.handle_report(Report::PendingCallers(are_pending));
        }
    }
}

impl From<Key> for u64 {
    fn from(key: Key) -> u64 {
        let (kind, index) = match key {
            Key::Link(link) => (0, link.0),
            Key::Listener(index) => (1, index),
            Key::Status => (2, 0),
            Key::Other => (3, 0),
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
            2 => Key::Status,
            _ => Key::Other,
        }
    }
}
