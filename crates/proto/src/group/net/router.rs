//! The table of channels, and what passes through this rank on its way to another.

use std::collections::VecDeque;

use bytes::Bytes;
use zerocopy::FromBytes;

use super::channel::{Channel, Outlet};
use super::io::{Io, NetEvent};
use super::route::{next_hop, relay_hop};
use super::stream::Sender;
use crate::Error;
use crate::group::ids::{GroupId, LinkId, Map, PeerId, Set};
use crate::group::limits::{MAX_BUFFERED, MAX_RANKS};
use crate::group::wire::*;

/// How many processes that are not in the table get a channel, on which to be told so.
const MAX_STRAYS: usize = 1024;

#[derive(Default)]
pub(super) struct Router {
    /// A closed channel stays, since its peer may dial again and resume where it was.
    channels: Map<PeerId, Box<Channel>>,
    /// Those that may have something to write.
    queued: VecDeque<PeerId>,
    /// The ranks that have said that they cannot dial us.
    complainers: Set<u32>,
    has_forwarded: bool,
    /// Bytes of our own have gone to a relay, since this was last taken.
    has_relayed: bool,
}

/// A routed message that was for this rank, and needs more than its channels.
pub(super) enum Arrived {
    /// This rank cannot dial us.
    Complaint(u32),
    Answer(PeerId, Answer),
}

impl Router {
    pub(super) fn get(&self, peer: PeerId) -> Option<&Channel> {
        self.channels.get(&peer).map(Box::as_ref)
    }

    pub(super) fn get_mut(&mut self, peer: PeerId) -> Option<&mut Channel> {
        self.channels.get_mut(&peer).map(Box::as_mut)
    }

    /// Like `get_mut`, for a change that may give the channel something to write.
    pub(super) fn touch(&mut self, peer: PeerId) -> Option<&mut Channel> {
        let channel = self.channels.get_mut(&peer)?;
        if channel.set_queued(true) {
            self.queued.push_back(peer);
        }
        Some(channel)
    }

    pub(super) fn live(&self) -> impl Iterator<Item = (PeerId, &Channel)> {
        self.channels
            .iter()
            .map(|(&peer, channel)| (peer, &**channel))
            .filter(|it| !it.1.is_closed())
    }

    pub(super) fn has_links(&self) -> bool {
        self.channels.values().any(|channel| matches!(channel.outlet(), Some(Outlet::Link(_))))
    }

    pub(super) fn has_forwarded(&self) -> bool {
        self.has_forwarded
    }

    pub(super) fn take_has_relayed(&mut self) -> bool {
        std::mem::take(&mut self.has_relayed)
    }

    pub(super) fn sender(&mut self, io: &mut Io, peer: PeerId) -> Option<&mut Sender> {
        let channel = self.open(io, peer, None).filter(|channel| channel.is_open())?;
        channel.ensure_route(io);
        Some(channel.sender())
    }

    pub(super) fn accept(&mut self, io: &mut Io, link: LinkId, peer: PeerId, is_local: bool) {
        match self.open(io, peer, Some(is_local)) {
            Some(channel) if channel.is_local() == is_local => channel.accept_link(io, link),
            _ => io.close(link),
        }
    }

    pub(super) fn close(&mut self, io: &mut Io, peer: PeerId, why: Option<&Error>) {
        if let Some(channel) = self.open(io, peer, None) {
            channel.close(io, why, false);
        }
        self.reroute_around(io, peer, why);
    }

    pub(super) fn forget(&mut self, io: &mut Io, peer: PeerId) {
        if let Some(mut channel) = self.channels.remove(&peer) {
            channel.disconnect(io);
        }
    }

    /// The tree says that `peer` has left. A channel that still has a route will say so itself.
    pub(super) fn note_left(&mut self, io: &mut Io, peer: PeerId) {
        let Some(channel) = self.open(io, peer, None) else { return };
        if !channel.is_closed() && !matches!(channel.outlet(), Some(Outlet::Link(_))) {
            channel.close(io, None, true);
            io.events.push_back(NetEvent::Left(peer));
        }
    }

    /// Passes a relayed frame on. If it is for us, returns its sender and the bytes that are new.
    pub(super) fn handle_envelope(
        &mut self,
        io: &mut Io,
        hop: PeerId,
        payload: Payload,
    ) -> Result<Option<(PeerId, Bytes)>, Violation> {
        let (envelope, _) =
            Envelope::read_from_prefix(&payload).or(Err(Violation("a malformed relayed frame")))?;
        let (origin, target) = (PeerId::from(envelope.from.get()), PeerId::from(envelope.to.get()));
        if target != io.directory.me().id {
            self.forward(io, hop, (origin, target), &payload, envelope.wants_ack != 0);
            return Ok(None);
        }
        if origin == PeerId::ROOT || origin == hop || target == PeerId::ROOT {
            return Err(Violation("a relayed frame that no relay would send"));
        }
        let is_cycle = self
            .get(hop)
            .is_some_and(|it| matches!(it.outlet(), Some(Outlet::Hop(via)) if via != PeerId::ROOT));
        let channel = self.open(io, origin, Some(false));
        let Some(channel) = channel.filter(|channel| !channel.is_local() && !is_cycle) else {
            return Ok(None);
        };
        let bytes = payload.keep().slice(size_of::<Envelope>()..);
        Ok(Some((origin, channel.read_envelope(io, hop, &envelope, bytes)?)))
    }

    /// Passes a message on toward the rank that it is for, or takes it if that is this one.
    pub(super) fn route(&mut self, io: &mut Io, message: RouteMessage) -> Option<Arrived> {
        let me = io.directory.me().id;
        match message {
            RouteMessage::Ask { origin, target, cannot_dial } if target == me.rank => {
                return self.handle_ask(io, origin, cannot_dial);
            }
            RouteMessage::Ask { origin, target, cannot_dial } => {
                // Relayed frames are likely to follow.
                self.has_forwarded |= cannot_dial;
                let peer = io.directory.peer_id(target)?;
                // The asker takes `Left` to mean that the rank wants nothing more, so that a close
                // may succeed. Of a rank that has died, the asker's own dial says more.
                let answer = match self.has_left(peer) {
                    true => Answer::Left,
                    false if self.pass(io, peer, message) => return None,
                    false => Answer::Unknown,
                };
                io.routed.push_back(RouteMessage::Answer { origin, target, answer });
            }
            RouteMessage::Answer { origin, target, answer } if origin == me.rank => {
                return Some(Arrived::Answer(io.directory.peer_id(target)?, answer));
            }
            RouteMessage::Answer { origin, .. } => {
                _ = self.pass(io, io.directory.peer_id(origin)?, message)
            }
            RouteMessage::Unroutable { origin, target, has_left } if origin == me => {
                if has_left && !io.is_joining() {
                    return Some(Arrived::Answer(target, Answer::Left));
                }
                self.touch(target)?.handle_unroutable(io, None);
                self.reroute_around(io, target, None);
            }
            RouteMessage::Unroutable { origin, .. } => _ = self.pass(io, origin, message),
            RouteMessage::Lost(peer, error) => {
                let channel = self.touch(peer)?;
                if matches!(channel.outlet(), Some(Outlet::Hop(PeerId::ROOT))) {
                    channel.handle_unroutable(io, Some(&error));
                    self.reroute_around(io, peer, Some(&error));
                }
            }
        }
        None
    }

    /// The next link with something to write. A relayed channel's output goes to its hop instead.
    pub(super) fn poll_writable(&mut self, io: &mut Io) -> Option<LinkId> {
        while let Some(peer) = self.queued.pop_front() {
            let Some(channel) = self.channels.get_mut(&peer) else { continue };
            channel.set_queued(false);
            match channel.outlet() {
                Some(Outlet::Link(link)) if channel.wants_to_write() => return Some(link),
                Some(Outlet::Hop(hop)) => {
                    while let Some(payload) = self.get_mut(peer).and_then(|it| it.next_envelope(io))
                    {
                        self.has_relayed = true;
                        if !self.push_envelope(io, hop, &payload) {
                            self.get_mut(peer)?.handle_unroutable(io, None);
                        }
                    }
                }
                _ => {}
            }
        }
        None
    }

    /// The channel to `peer`, which is made if there is none. `is_local` is known of a caller.
    fn open(&mut self, io: &mut Io, peer: PeerId, is_local: Option<bool>) -> Option<&mut Channel> {
        if !self.channels.contains_key(&peer) {
            let ranks = if io.is_joining() { MAX_RANKS } else { io.directory.nranks() };
            let is_listed = io.directory.holds(peer);
            if peer == io.directory.me().id
                || !is_listed && self.channels.len() > ranks as usize + MAX_STRAYS
            {
                return None;
            }
            let is_local = match is_local {
                Some(is_local) if !is_listed => is_local,
                _ => is_listed && io.directory.is_on_this_host(peer.rank),
            };
            self.channels.insert(peer, Box::new(Channel::new(peer, is_local)));
            io.events.push_back(NetEvent::Opened(peer));
        }
        self.touch(peer)
    }

    fn has_left(&self, peer: PeerId) -> bool {
        self.get(peer).is_some_and(Channel::peer_has_left)
    }

    fn handle_ask(&mut self, io: &mut Io, origin: u32, cannot_dial: bool) -> Option<Arrived> {
        let peer = io.directory.peer_id(origin)?;
        match self.touch(peer) {
            // The asker has no link to us. If we think that we have one, a write shows otherwise.
            Some(channel) if !channel.is_new() => channel.ping(),
            _ => {}
        }
        if !cannot_dial {
            let target = io.directory.rank();
            io.routed.push_back(RouteMessage::Answer { origin, target, answer: Answer::Alive });
            return None;
        }
        // A firewall or NAT may let a dial through the other way. A new port gets its turn first,
        // which shows whether the old one is captured.
        if !self.complainers.insert(origin) {
            self.sender(io, peer);
        }
        Some(Arrived::Complaint(origin))
    }

    /// Queues a message on the next hop toward `target`. Returns whether there is one.
    fn pass(&mut self, io: &mut Io, target: PeerId, message: RouteMessage) -> bool {
        let sender = next_hop(&io.directory, target).and_then(|hop| self.sender(io, hop));
        sender.map(|sender| sender.push_control(&message.into())).is_some()
    }

    fn forward(
        &mut self,
        io: &mut Io,
        from: PeerId,
        (origin, target): (PeerId, PeerId),
        payload: &[u8],
        is_probe: bool,
    ) {
        self.has_forwarded = true;
        let is_root = io.directory.me().id == PeerId::ROOT;
        let hop = next_hop(&io.directory, target).filter(|&hop| hop != from);
        let hop =
            hop.filter(
                |&hop| if is_root { self.get(hop).is_some() } else { io.directory.holds(target) },
            );
        if let Some(hop) = hop.filter(|&hop| self.push_envelope(io, hop, payload)) {
            if let Some(channel) = self.get_mut(hop).filter(|_| is_probe) {
                channel.sample(io, std::time::Duration::ZERO);
            }
            return;
        }
        // A leader that says goodbye to the root has only attached elsewhere.
        let has_left = !is_root && self.has_left(target);
        if let Some(sender) = self.sender(io, from) {
            sender.push_control(&RouteMessage::Unroutable { origin, target, has_left }.into());
        }
    }

    fn push_envelope(&mut self, io: &mut Io, hop: PeerId, payload: &[u8]) -> bool {
        let has_link = matches!(self.get(hop).and_then(Channel::outlet), Some(Outlet::Link(_)));
        let has_lost_root = self.get(PeerId::ROOT).is_some_and(Channel::is_closed);
        if !has_link && has_lost_root && relay_hop(&io.directory, hop) == Some(PeerId::ROOT) {
            return false;
        }
        let Some(sender) = self.sender(io, hop).filter(|it| it.unsent_len() < MAX_BUFFERED) else {
            return false;
        };
        sender.push(Header::new(Kind::Relay, GroupId::WORLD, 0), &[payload]);
        true
    }

    /// Tells the channels that `hop` has relayed for that it has gone.
    fn reroute_around(&mut self, io: &mut Io, hop: PeerId, why: Option<&Error>) {
        // Only the root and leaders relay.
        if hop != PeerId::ROOT && (io.is_joining() || io.host_of(hop) != hop.rank) {
            return;
        }
        let is_behind =
            |channel: &Channel| matches!(channel.outlet(), Some(Outlet::Hop(via)) if via == hop);
        let behind = self.channels.iter().filter(|(_, channel)| is_behind(channel));
        for peer in behind.map(|(&peer, _)| peer).collect::<Vec<_>>() {
            if let Some(channel) = self.touch(peer) {
                channel.handle_unroutable(io, why);
            }
            if hop == PeerId::ROOT {
                self.reroute_around(io, peer, why);
            }
        }
    }
}
