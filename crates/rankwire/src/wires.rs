//! Moves bytes between a state machine's links and their connections.

use std::collections::VecDeque;

use rankwire_proto::group::{LinkId, Machine};
use rankwire_proto::{Error, Result};
use rankwire_socket::{Connection, Event, Received};

/// Only the part that is ever read into becomes resident.
const SCRATCH_LEN: usize = 64 << 10;
/// A link gives way after this many bytes, so that no transfer delays an abort or another link.
const TURN_LEN: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Wires {
    by_link: Vec<Option<Wire>>,
    /// Links with more to read or write than any event will announce.
    unfinished: VecDeque<LinkId>,
    scratch: Vec<u8>,
}

struct Wire {
    connection: Connection,
    /// Why a write failed. What the peer sent before is read first, as it may say more.
    broken: Option<Error>,
    /// The machine has been told of the end.
    ended: bool,
}

impl Wires {
    /// Takes over a connection that is registered under its link's key.
    pub(crate) fn insert(
        &mut self,
        link: LinkId,
        connection: Connection,
        machine: &mut impl Machine,
    ) {
        if self.by_link.len() <= link.0 {
            self.by_link.resize_with(link.0 + 1, || None);
        }
        self.by_link[link.0] = Some(Wire { connection, broken: None, ended: false });
        if self
            .get(link)
            .is_some_and(|connection| connection.is_readable() && connection.deadline().is_none())
        {
            self.read(link, machine);
        }
    }

    pub(crate) fn remove(&mut self, link: LinkId) {
        self.by_link.get_mut(link.0).map(Option::take);
    }

    pub(crate) fn get(&mut self, link: LinkId) -> Option<&mut Connection> {
        Some(&mut self.by_link.get_mut(link.0)?.as_mut()?.connection)
    }

    pub(crate) fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.by_link.iter().flatten().map(|wire| &wire.connection)
    }

    pub(crate) fn links(&self, wanted: impl Fn(&Connection) -> bool) -> Vec<LinkId> {
        let is_wanted = |wire: &Option<Wire>| wire.as_ref().is_some_and(|w| wanted(&w.connection));
        (0..self.by_link.len()).filter(|&link| is_wanted(&self.by_link[link])).map(LinkId).collect()
    }

    pub(crate) fn handle_event(&mut self, link: LinkId, event: &Event, machine: &mut impl Machine) {
        let Some(connection) = self.get(link) else { return };
        let was_blocked = !connection.is_writable();
        connection.handle_event(event);
        self.read(link, machine);
        if was_blocked {
            self.unfinished.push_back(link);
        }
    }

    /// Tells the machine how much of what it has written the peer's host has yet to acknowledge.
    pub(crate) fn report_delivery(&mut self, link: LinkId, machine: &mut impl Machine) {
        if let Some(connection) = self.get(link) {
            machine.handle_unacknowledged(link, unacknowledged(connection));
        }
    }

    /// Whether the driver must come back without sleeping.
    pub(crate) fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Gives each link that has more to do one turn. The machine's actions must be carried out.
    pub(crate) fn resume(&mut self, machine: &mut impl Machine) {
        for _ in 0..self.unfinished.len() {
            let Some(link) = self.unfinished.pop_front() else { return };
            self.write(link, machine);
            self.read(link, machine);
        }
    }

    pub(crate) fn write(&mut self, link: LinkId, machine: &mut impl Machine) {
        let Some(Some(wire)) = self.by_link.get_mut(link.0) else { return };
        let mut written = 0;
        let mut result: Result<()> = Ok(());
        machine.transmit(link, &mut |slices| {
            if written >= TURN_LEN || wire.broken.is_some() {
                return 0;
            }
            let len = wire.connection.write_vectored(slices).unwrap_or_else(|error| {
                result = Err(error);
                0
            });
            written += len;
            len
        });
        if let Err(error) = result.and_then(|()| wire.connection.flush())
            && wire.broken.is_none()
        {
            wire.broken = Some(error);
            wire.connection.assume_ready();
            self.unfinished.push_back(link);
        } else if written >= TURN_LEN && !self.unfinished.contains(&link) {
            self.unfinished.push_back(link);
        }
    }

    fn read(&mut self, link: LinkId, machine: &mut impl Machine) {
        let Some(Some(wire)) = self.by_link.get_mut(link.0) else { return };
        let mut total = 0;
        while !wire.ended && (wire.connection.is_readable() || wire.broken.is_some()) {
            if total >= TURN_LEN {
                if !self.unfinished.contains(&link) {
                    self.unfinished.push_back(link);
                }
                return;
            }
            let mut in_place = None;
            machine.read_in_place(link, &mut |place| match in_place
                .insert(wire.connection.read(place))
            {
                Ok(Received::Bytes(len)) => *len,
                _ => 0,
            });
            let received = in_place.unwrap_or_else(|| {
                self.scratch.clear();
                self.scratch.reserve_exact(SCRATCH_LEN);
                let received = wire.connection.read_buf(&mut self.scratch);
                if !self.scratch.is_empty() {
                    machine.handle_bytes(link, &self.scratch, None);
                }
                received
            });
            match received {
                Ok(Received::Bytes(len)) => total += len,
                Ok(Received::Blocked) if wire.broken.is_none() => return,
                end => {
                    wire.ended = true;
                    machine.handle_unacknowledged(link, unacknowledged(&wire.connection));
                    machine.handle_end(link, wire.broken.clone().or(end.err()));
                }
            }
        }
    }
}

/// A Unix socket has no wire, so what is written to it is on the peer's host.
fn unacknowledged(connection: &Connection) -> u64 {
    if connection.is_unix() { 0 } else { connection.unsent() }
}
