//! Connections of the caller's to ranks that cannot be dialled. At each end the caller gets one of a
//! pair of sockets, and a channel carries what is written to the other.

use std::collections::VecDeque;
use std::io::IoSlice;

use super::io::{Io, Owner};
use crate::SocketType;
use crate::codec::Outbox;
use crate::group::ids::{LinkId, Map, PeerId};
use crate::group::limits::{MAX_REQUESTS, RELAY_WINDOW};
use crate::group::machine::Action;
use crate::group::wire::{MAX_CARRIED, TunnelMessage, Violation};

#[derive(Default)]
pub(super) struct Tunnels {
    by_link: Map<LinkId, Tunnel>,
    links: Map<(PeerId, u64), LinkId>,
    opened: u64,
    messages: VecDeque<(PeerId, TunnelMessage)>,
    writable: VecDeque<LinkId>,
}

struct Tunnel {
    peer: PeerId,
    /// Odd if the higher rank opened it, so that the two ends never pick the same.
    number: u64,
    /// What has come from the peer, and waits for the caller to read.
    inbox: Outbox,
    /// What the caller has read of that, since the peer was last given credit.
    consumed: usize,
    /// What we have sent, less the credit that has come back.
    in_flight: usize,
    has_caller_ended: bool,
    has_peer_ended: bool,
}

impl Tunnels {
    /// Opens a connection to `peer`, in place of the dial `ticket`.
    pub(super) fn open(
        &mut self,
        io: &mut Io,
        peer: PeerId,
        socket_type: SocketType,
        ticket: LinkId,
    ) {
        self.opened += 1;
        let number = 2 * self.opened + u64::from(io.directory.rank() > peer.rank);
        self.add(io, (peer, number), socket_type, Some(ticket));
        self.messages.push_back((peer, TunnelMessage::Open(number, socket_type)));
    }

    pub(super) fn poll_message(&mut self) -> Option<(PeerId, TunnelMessage)> {
        self.messages.pop_front()
    }

    pub(super) fn poll_writable(&mut self) -> Option<LinkId> {
        self.writable.pop_front()
    }

    pub(super) fn is_paused(&self, link: LinkId) -> bool {
        self.by_link.get(&link).is_some_and(|tunnel| tunnel.in_flight >= RELAY_WINDOW)
    }

    /// The peers for which a caller may have written more than has been read.
    pub(super) fn owed(&self) -> impl Iterator<Item = PeerId> {
        self.by_link.values().filter(|it| it.in_flight >= RELAY_WINDOW).map(|tunnel| tunnel.peer)
    }

    /// Notes that `len` bytes of the caller's are sent. Returns to whom, and under which number.
    pub(super) fn note_sent(&mut self, link: LinkId, len: usize) -> Option<(PeerId, u64)> {
        let tunnel = self.by_link.get_mut(&link)?;
        tunnel.in_flight += len;
        Some((tunnel.peer, tunnel.number))
    }

    pub(super) fn handle_data(
        &mut self,
        from: PeerId,
        number: u64,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let Some((link, tunnel)) = self.find(from, number) else { return Ok(()) };
        // The sender looks at its window between two reads, so it may be one read over.
        if tunnel.inbox.len() + bytes.len() > RELAY_WINDOW + 2 * MAX_CARRIED {
            return Err(Violation("more than a connection's credit allows"));
        }
        tunnel.inbox.push_header(bytes, Vec::new());
        self.writable.push_back(link);
        Ok(())
    }

    pub(super) fn handle_message(&mut self, io: &mut Io, from: PeerId, message: TunnelMessage) {
        match message {
            TunnelMessage::Open(number, socket_type) => {
                let is_refused = socket_type == SocketType::BOOTSTRAP
                    || self.by_link.len() >= MAX_REQUESTS
                    || self.links.contains_key(&(from, number));
                match is_refused {
                    true => self.messages.push_back((from, TunnelMessage::Reset(number))),
                    false => self.add(io, (from, number), socket_type, None),
                }
            }
            TunnelMessage::Credit(number, len) => {
                if let Some((link, tunnel)) = self.find(from, number) {
                    tunnel.in_flight = tunnel.in_flight.saturating_sub(len as usize);
                    io.act(Action::Resume(link));
                }
            }
            TunnelMessage::End(number) | TunnelMessage::Reset(number) => {
                if let Some((link, tunnel)) = self.find(from, number) {
                    tunnel.has_peer_ended = true;
                    tunnel.has_caller_ended |= matches!(message, TunnelMessage::Reset(_));
                    self.writable.push_back(link);
                }
            }
        }
    }

    /// The caller has shut down its writes or, if `is_broken`, has dropped its socket unread.
    pub(super) fn handle_end(&mut self, io: &mut Io, link: LinkId, is_broken: bool) {
        let Some(tunnel) = self.by_link.get_mut(&link) else { return };
        tunnel.has_caller_ended = true;
        if is_broken {
            self.messages.push_back((tunnel.peer, TunnelMessage::Reset(tunnel.number)));
            return self.remove(io, link);
        }
        self.messages.push_back((tunnel.peer, TunnelMessage::End(tunnel.number)));
        self.writable.push_back(link);
    }

    /// Ends the connections of a channel that has closed, once the caller has what had come.
    pub(super) fn handle_channel_end(&mut self, peer: PeerId) {
        for (&link, tunnel) in self.by_link.iter_mut().filter(|(_, tunnel)| tunnel.peer == peer) {
            tunnel.has_peer_ended = true;
            tunnel.has_caller_ended = true;
            self.writable.push_back(link);
        }
    }

    pub(super) fn transmit(
        &mut self,
        io: &mut Io,
        link: LinkId,
        write: &mut dyn FnMut(&[IoSlice]) -> usize,
    ) {
        let Some(tunnel) = self.by_link.get_mut(&link) else { return };
        while !tunnel.inbox.is_empty() {
            let slices: Vec<_> = tunnel.inbox.front().1.map(IoSlice::new).collect();
            let written = write(&slices);
            if written == 0 {
                break;
            }
            tunnel.inbox.consume(written);
            tunnel.consumed += written;
        }
        if tunnel.consumed >= RELAY_WINDOW / 4 {
            let credit = std::mem::take(&mut tunnel.consumed) as u32;
            self.messages.push_back((tunnel.peer, TunnelMessage::Credit(tunnel.number, credit)));
        }
        match (tunnel.has_peer_ended && tunnel.inbox.is_empty(), tunnel.has_caller_ended) {
            (true, true) => self.remove(io, link),
            (true, false) => io.act(Action::Shutdown(link)),
            (false, _) => {}
        }
    }

    fn add(
        &mut self,
        io: &mut Io,
        key: (PeerId, u64),
        socket_type: SocketType,
        ticket: Option<LinkId>,
    ) {
        let ((peer, number), link) = (key, io.add_link(Owner::Tunnel));
        let tunnel = Tunnel {
            peer,
            number,
            inbox: Outbox::default(),
            consumed: 0,
            in_flight: 0,
            has_caller_ended: false,
            has_peer_ended: false,
        };
        self.by_link.insert(link, tunnel);
        self.links.insert(key, link);
        io.act(Action::Pair { link, peer, socket_type, ticket });
    }

    fn find(&mut self, peer: PeerId, number: u64) -> Option<(LinkId, &mut Tunnel)> {
        let link = *self.links.get(&(peer, number))?;
        Some((link, self.by_link.get_mut(&link)?))
    }

    fn remove(&mut self, io: &mut Io, link: LinkId) {
        if let Some(tunnel) = self.by_link.remove(&link) {
            self.links.remove(&(tunnel.peer, tunnel.number));
            io.close(link);
        }
    }
}
