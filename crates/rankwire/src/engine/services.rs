//! Connections between ranks that are not the group's own, such as those to a proxy.

use foldhash::HashMap;
use rankwire_proto::group::{GroupId, LinkId, PeerId};
use rankwire_proto::{Error, Result, SocketType};
use rankwire_proxy::Alarm;
use rankwire_socket::Connection;

/// How many connections may wait for a service that has not started. More are closed.
const MAX_UNCLAIMED: usize = 1 << 20;

/// Takes each accepted connection of one type, with the caller's world rank.
pub(crate) type Sink = Box<dyn FnMut(Connection, u32) + Send>;

#[derive(Default)]
pub(crate) struct Services {
    sinks: Vec<(SocketType, Sink)>,
    unclaimed: Vec<Connection>,
    /// What dials have given, until their callers take it.
    dialled: HashMap<LinkId, Result<Connection>>,
    /// For each group that has proxy clients, and has not failed.
    alarms: HashMap<GroupId, Alarm>,
    /// How many private socket types each group has given out. `among` gives one group many handles.
    private_types: HashMap<GroupId, u32>,
}

impl Services {
    /// Has connections of one type go to `sink` or, with `None`, wait. A sink that is refused or
    /// displaced is left in `sink`, to drop once the lock is free: it may own a group or a request.
    pub(crate) fn swap_sink(&mut self, kind: SocketType, sink: &mut Option<Sink>) -> Result<()> {
        let taken = self.sinks.iter().position(|(taken, _)| *taken == kind);
        match (sink.is_some(), taken) {
            _ if kind == SocketType::BOOTSTRAP => {
                return Err(Error::invalid("bootstrap connections are the group's own"));
            }
            (true, Some(_)) => {
                return Err(Error::invalid(format!("this rank already takes {kind} connections")));
            }
            (true, None) => self.sinks.extend(sink.take().map(|sink| (kind, sink))),
            (false, taken) => *sink = taken.map(|index| self.sinks.remove(index).1),
        }
        for early in std::mem::take(&mut self.unclaimed) {
            self.accept(early);
        }
        Ok(())
    }

    /// A socket type that is `group`'s alone, and the same at each rank's n-th call.
    pub(crate) fn next_private_type(&mut self, group: GroupId) -> SocketType {
        let given = self.private_types.entry(group).or_default();
        let nth = std::mem::replace(given, given.wrapping_add(1));
        SocketType((group.number() as u32).wrapping_add(nth) | 1 << 31)
    }

    /// The connection of a dial that has ended. It may still owe its proof.
    pub(crate) fn take_dialled(&mut self, ticket: LinkId) -> Option<Result<Connection>> {
        self.dialled.remove(&ticket)
    }

    /// What is raised when `group` fails, as it has already if there is a `failure`.
    pub(crate) fn alarm(&mut self, group: GroupId, failure: Option<&Error>) -> Alarm {
        let alarm = self.alarms.entry(group).or_default().clone();
        if let Some(failure) = failure {
            self.raise_alarm(group, failure);
        }
        alarm
    }

    pub(super) fn drop_alarm(&mut self, group: GroupId) {
        self.alarms.remove(&group);
    }

    /// Ends the waits of a failed group's proxy clients.
    pub(super) fn raise_alarm(&mut self, group: GroupId, failure: &Error) {
        if let Some(alarm) = self.alarms.remove(&group) {
            alarm.raise(failure.clone());
        }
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

    /// A caller that is waiting sends the proof with its first message. For any other it goes now.
    pub(super) fn keep_dialled(
        &mut self,
        ticket: LinkId,
        connection: Result<Connection>,
        is_awaited: bool,
    ) {
        let connection = connection.and_then(|mut connection| {
            if !is_awaited {
                connection.flush()?;
            }
            connection.deregister().map(|()| connection)
        });
        self.dialled.insert(ticket, connection);
    }
}
