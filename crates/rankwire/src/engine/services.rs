//! Connections between ranks that are not the group's own, such as those to a proxy.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rankwire_proto::clock::{AwakeClock, tick};
use rankwire_proto::group::{GroupId, PeerId};
use rankwire_proto::{Error, Result, SocketType};
use rankwire_proxy::Alarm;
use rankwire_socket::Connection;
use slab::Slab;

use super::core::Core;
use super::dials::Purpose;

/// How many connections may wait for a service that has not started. More are closed.
const MAX_UNCLAIMED: usize = 1 << 20;

/// Takes each accepted connection of one type, with the caller's world rank.
pub(crate) type Sink = Box<dyn FnMut(Connection, u32) + Send>;

pub(super) struct Services {
    sinks: Vec<(SocketType, Sink)>,
    unclaimed: Vec<Connection>,
    tickets: Slab<Ticket>,
    /// When each dial that is still going on gives up, on `clock`.
    deadlines: BTreeSet<(Instant, usize)>,
    clock: AwakeClock,
    timeout: Option<Duration>,
    /// For each group that has proxy clients, and has not failed.
    alarms: HashMap<GroupId, Alarm>,
    /// How many private socket types each group has given out. `among` gives one group many handles.
    private_types: HashMap<GroupId, u32>,
    /// Whether a dial has ended or a group has failed, since this was last taken.
    pub has_news: bool,
}

enum Ticket {
    Dialling {
        deadline: Option<Instant>,
        /// Its owner is waiting, and will send the proof with its first message.
        is_awaited: bool,
    },
    Ended(Box<Result<Connection>>),
}

impl Services {
    pub(super) fn new(now: Instant, timeout: Option<Duration>) -> Self {
        Self {
            sinks: Vec::new(),
            unclaimed: Vec::new(),
            tickets: Slab::new(),
            deadlines: BTreeSet::new(),
            clock: AwakeClock::new(now),
            timeout,
            alarms: HashMap::default(),
            private_types: HashMap::default(),
            has_news: false,
        }
    }

    pub(super) fn set_time(&mut self, now: Instant) {
        let next_timer = self.next_timer();
        self.clock.advance(now, || next_timer);
    }

    pub(super) fn accept(&mut self, mut connection: Connection) {
        if connection.deregister().is_err() {
            return;
        }
        let rank = PeerId::from(connection.peer_id()).rank;
        match self.sinks.iter_mut().find(|(kind, _)| *kind == connection.socket_type()) {
            Some((_, sink)) => sink(connection, rank),
            None if self.unclaimed.len() < MAX_UNCLAIMED => self.unclaimed.push(connection),
            None => {}
        }
    }

    pub(super) fn is_awaited(&self, ticket: usize) -> bool {
        matches!(self.tickets[ticket], Ticket::Dialling { is_awaited: true, .. })
    }

    pub(super) fn connected(&mut self, ticket: usize, result: Result<Connection>) {
        let result = result.and_then(|mut connection| {
            if !self.is_awaited(ticket) {
                connection.flush()?;
            }
            connection.deregister()?;
            Ok(connection)
        });
        self.stop_clock(ticket);
        self.tickets[ticket] = Ticket::Ended(Box::new(result));
        self.has_news = true;
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.next_timer().map(|time| self.clock.to_real(time))
    }

    fn next_timer(&self) -> Option<Instant> {
        let &(first, _) = self.deadlines.first()?;
        Some(first.min(self.clock.now() + tick(self.timeout)))
    }

    fn stop_clock(&mut self, ticket: usize) {
        if let Some(&Ticket::Dialling { deadline: Some(deadline), .. }) = self.tickets.get(ticket) {
            self.deadlines.remove(&(deadline, ticket));
        }
    }
}

impl Core {
    /// Has connections of one type go to `sink` or, with `None`, wait. A sink that is refused or
    /// displaced is left in `sink`, to drop once the lock is free: it may own a group or a request.
    pub(crate) fn swap_sink(&mut self, kind: SocketType, sink: &mut Option<Sink>) -> Result<()> {
        check_type(kind)?;
        let services = &mut self.services;
        if sink.is_none() {
            *sink =
                services.sinks.extract_if(.., |(taken, _)| *taken == kind).next().map(|it| it.1);
            return Ok(());
        }
        if services.sinks.iter().any(|(taken, _)| *taken == kind) {
            return Err(Error::invalid(format!("this rank already takes {kind} connections")));
        }
        services.sinks.extend(sink.take().map(|sink| (kind, sink)));
        std::mem::take(&mut services.unclaimed)
            .into_iter()
            .for_each(|early| services.accept(early));
        Ok(())
    }

    /// A socket type that is `group`'s alone, and the same at each rank's n-th call.
    pub(crate) fn next_private_type(&mut self, group: GroupId) -> SocketType {
        let given = self.services.private_types.entry(group).or_default();
        let nth = std::mem::replace(given, given.wrapping_add(1));
        SocketType((group.number() as u32).wrapping_add(nth) | 1 << 31)
    }

    /// Starts to dial a world rank, and returns the ticket for the connection.
    pub(crate) fn connect(&mut self, rank: u32, kind: SocketType) -> Result<usize> {
        check_type(kind)?;
        let target = self
            .node
            .target(rank)
            .ok_or_else(|| Error::invalid(format!("there is no rank {rank}")))?;
        let services = &mut self.services;
        let deadline =
            services.timeout.and_then(|timeout| services.clock.now().checked_add(timeout));
        let ticket = services.tickets.insert(Ticket::Dialling { deadline, is_awaited: false });
        services.deadlines.extend(deadline.map(|deadline| (deadline, ticket)));
        self.start_dial(Purpose::Service(ticket), target, kind);
        Ok(ticket)
    }

    /// While this is set, the ticket's connection comes unflushed.
    pub(crate) fn set_awaited(&mut self, ticket: usize, awaited: bool) {
        if let Some(Ticket::Dialling { is_awaited, .. }) = self.services.tickets.get_mut(ticket) {
            *is_awaited = awaited;
        }
    }

    /// The connection, once its dial has ended. That spends the ticket.
    pub(crate) fn take_connection(&mut self, ticket: usize) -> Option<Result<Connection>> {
        let Ticket::Ended(_) = self.services.tickets.get(ticket)? else { return None };
        let Ticket::Ended(result) = self.services.tickets.remove(ticket) else { return None };
        Some(*result)
    }

    pub(crate) fn drop_ticket(&mut self, ticket: usize) {
        self.dials.remove(Purpose::Service(ticket));
        self.services.stop_clock(ticket);
        self.services.tickets.try_remove(ticket);
    }

    /// What is raised when `group` fails.
    pub(crate) fn alarm(&mut self, group: GroupId) -> Alarm {
        let alarm = self.services.alarms.entry(group).or_default().clone();
        if self.node.failure(group).is_some() {
            self.raise_alarm(group);
        }
        alarm
    }

    pub(crate) fn drop_alarm(&mut self, group: GroupId) {
        self.services.alarms.remove(&group);
    }

    /// Ends the waits of a failed group's proxy clients and dials.
    pub(super) fn raise_alarm(&mut self, group: GroupId) {
        self.services.has_news = true;
        if let (Some(alarm), Some(failure)) =
            (self.services.alarms.remove(&group), self.node.failure(group))
        {
            alarm.raise(failure.clone());
        }
    }

    pub(crate) fn ticket_diagnosis(&self, ticket: usize) -> Option<Error> {
        self.dial_diagnosis(Purpose::Service(ticket))
    }

    pub(super) fn expire_tickets(&mut self) {
        let now = self.services.clock.now();
        let due = self.services.deadlines.iter().take_while(|&&(deadline, _)| deadline <= now);
        for ticket in due.map(|&(_, ticket)| ticket).collect::<Vec<_>>() {
            self.give_up_dial(Purpose::Service(ticket));
        }
    }

    /// Drops the connections that wait for a sink. Returns the sinks, to drop once the lock is free.
    pub(super) fn close_services(&mut self) -> Vec<(SocketType, Sink)> {
        self.services.unclaimed = Vec::new();
        std::mem::take(&mut self.services.sinks)
    }
}

fn check_type(kind: SocketType) -> Result<()> {
    match kind {
        SocketType::BOOTSTRAP => Err(Error::invalid("bootstrap connections are the group's own")),
        super::liveness::SIDE => Err(Error::invalid(format!("{kind} is reserved"))),
        _ => Ok(()),
    }
}
