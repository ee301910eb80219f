//! Moves bytes between a state machine's links and their connections.

use std::collections::VecDeque;

use rankwire_proto::Error;
use rankwire_proto::group::{LinkId, Machine, Report};
use rankwire_socket::{Connection, Event, Received};

/// Only the part that is ever read into becomes resident.
const SCRATCH_LEN: usize = 64 << 10;
/// A link gives way after this many bytes, so that no transfer delays an abort or another link.
const TURN_LEN: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct Connections {
    by_link: Vec<Option<Open>>,
    /// Links with more to read or write than any event will announce.
    unfinished: VecDeque<LinkId>,
    /// Dialled links that owe their proof, which leaves with the first frame if there is one.
    unproven: Vec<LinkId>,
    scratch: Vec<u8>,
}

struct Open {
    connection: Connection,
    /// Why a write failed. What the peer sent before is read first, as it may say more.
    broken: Option<Error>,
    /// The machine has been told of the end.
    has_ended: bool,
}

impl Connections {
    /// Takes over a connection that is registered under its link's key.
    pub(super) fn insert(
        &mut self,
        link: LinkId,
        connection: Connection,
        machine: &mut impl Machine,
    ) {
        if self.by_link.len() <= link.0 {
            self.by_link.resize_with(link.0 + 1, || None);
        }
        let owes_proof = connection.deadline().is_some();
        self.by_link[link.0] = Some(Open { connection, broken: None, has_ended: false });
        if owes_proof {
            self.unproven.push(link);
        } else {
            self.read(link, machine);
        }
    }

    pub(super) fn remove(&mut self, link: LinkId) -> Option<Connection> {
        Some(self.by_link.get_mut(link.0)?.take()?.connection)
    }

    pub(super) fn get(&mut self, link: LinkId) -> Option<&mut Connection> {
        Some(&mut self.by_link.get_mut(link.0)?.as_mut()?.connection)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.by_link.iter().flatten().map(|open| &open.connection)
    }

    /// Returns whether the link has a connection.
    pub(super) fn handle_event(
        &mut self,
        link: LinkId,
        event: &Event,
        machine: &mut impl Machine,
    ) -> bool {
        let Some(connection) = self.get(link) else { return false };
        let was_blocked = !connection.is_writable();
        connection.handle_event(event);
        self.read(link, machine);
        if was_blocked {
            self.unfinished.push_back(link);
        }
        true
    }

    /// Has a link read and written again with no event.
    pub(super) fn come_back_to(&mut self, link: LinkId) {
        if !self.unfinished.contains(&link) {
            self.unfinished.push_back(link);
        }
    }

    /// Whether the driver must come back without sleeping.
    pub(super) fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Gives each link that has more to do one turn. The machine's actions must be carried out.
    pub(super) fn resume(&mut self, machine: &mut impl Machine) {
        for _ in 0..self.unfinished.len() {
            let Some(link) = self.unfinished.pop_front() else { return };
            self.write(link, machine);
            self.read(link, machine);
        }
    }

    /// Writes to one link that has something. Returns whether there was one.
    pub(super) fn write_next(&mut self, machine: &mut impl Machine) -> bool {
        let Some(link) = machine.poll_writable().or_else(|| self.unproven.pop()) else {
            return false;
        };
        self.write(link, machine);
        true
    }

    fn write(&mut self, link: LinkId, machine: &mut impl Machine) {
        let Some(Some(open)) = self.by_link.get_mut(link.0) else { return };
        let (mut written, mut result) = (0, Ok(()));
        machine.transmit(link, &mut |slices| {
            if written >= TURN_LEN || open.broken.is_some() {
                return 0;
            }
            let len = open.connection.write_vectored(slices).unwrap_or_else(|error| {
                result = Err(error);
                0
            });
            written += len;
            len
        });
        if let Err(error) = result.and_then(|()| open.connection.flush())
            && open.broken.is_none()
        {
            open.broken = Some(error);
            open.has_ended = false;
            open.connection.assume_ready();
            self.come_back_to(link);
        } else if written >= TURN_LEN {
            self.come_back_to(link);
        }
    }

    fn read(&mut self, link: LinkId, machine: &mut impl Machine) {
        let Some(Some(open)) = self.by_link.get_mut(link.0) else { return };
        let mut total = 0;
        while !open.has_ended
            && (open.connection.is_readable() || open.broken.is_some())
            && !machine.is_paused(link)
        {
            if total >= TURN_LEN {
                return self.come_back_to(link);
            }
            let mut in_place = None;
            machine.read_in_place(link, &mut |place| match in_place
                .insert(open.connection.read(place))
            {
                Ok(Received::Bytes(len)) => *len,
                _ => 0,
            });
            let received = in_place.unwrap_or_else(|| {
                self.scratch.clear();
                self.scratch.reserve_exact(SCRATCH_LEN);
                let received = open.connection.read_buf(&mut self.scratch);
                if !self.scratch.is_empty() {
                    machine.handle_bytes(link, &self.scratch, None);
                }
                received
            });
            match received {
                Ok(Received::Bytes(len)) => total += len,
                Ok(Received::Blocked) if open.broken.is_none() => return,
                end => {
                    open.has_ended = true;
                    if !open.connection.is_unix() {
                        machine
                            .handle_report(Report::Unacknowledged(link, open.connection.unsent()));
                    }
                    machine.handle_report(Report::Ended(link, open.broken.clone().or(end.err())));
                }
            }
        }
    }
}
