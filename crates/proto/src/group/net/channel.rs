//! The ordered stream of frames between two ranks. It outlives any socket.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::dial::{Break, Dial, Reason, Verdict};
use super::io::{Io, NetEvent};
use super::link::Link;
use super::liveness::{Checks, Health, Liveness};
use super::route::{expects_trouble, relay_hop};
use super::stream::{Receiver, Sender};
use crate::error::Party;
use crate::group::fault::{Ending, PathFault};
use crate::group::ids::{LinkId, PeerId};
use crate::group::limits::RELAY_WINDOW;
use crate::group::machine::{Action, Segments};
use crate::group::timer::NetTimer;
use crate::group::timer::timeouts::*;
use crate::group::wire::{ChannelMessage, Envelope, MAX_CARRIED, Preamble, Violation};
use crate::judge::{LinkSample, SMALL_SEGMENT};
use crate::{Cause, Error, SocketType};

/// With this much unacknowledged, an acknowledgement joins the next write.
const ACK_ALONG: usize = 4 << 10;
/// With this much, it gets a write of its own.
const ACK_ALONE: usize = RELAY_WINDOW / 4;
/// The segment size that fits the smallest MTU of IPv6, and so nearly any tunnel.
const TUNNEL_SEGMENT: u16 = 1200;
/// After this many samples that show no progress, a link gets a rival.
const DOUBTS_BEFORE_REDIAL: u32 = 2;
/// After this many, a link that loses only large packets is reset, so that the peer dials instead.
const DOUBTS_BEFORE_RESET: u32 = 5;
/// A peer that takes this many links in a quick row, and ends each, will never keep one.
const MAX_QUICK_BREAKS: u8 = 32;
/// The kernel takes 1024.
const MAX_SLICES: usize = 512;
const FEW_SLICES: usize = 8;

pub(super) struct Channel {
    peer: PeerId,
    is_local: bool,
    in_tree: bool,
    state: State,
    route: Route,
    /// A second link, from two dials that crossed. Each rank sends on its first and reads both.
    spare: Option<Link>,
    dial: Option<Box<Dial>>,
    sender: Sender,
    receiver: Receiver,
    /// The offset up to which the peer's kernel is known to have our bytes.
    delivered: u64,
    checks: Checks,
    segments: Segments,
    /// It is relayed again only once the tree has shown that it leads to the peer.
    has_lost_relay: bool,
    /// When its link last broke, and how many breaks had come in a quick row before that.
    last_break: Option<(Instant, u8)>,
    is_queued: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Open,
    /// We have said goodbye, and read on until the peer hangs up.
    Leaving,
    /// Nothing more is sent or heeded. A peer that dials again is given the rest, and the `Hangup`.
    Closed {
        peer_has_left: bool,
    },
}

enum Route {
    /// A dial is looking for one, or will when there is something to send.
    None,
    Direct(Link, Option<Box<Liveness>>),
    Relayed(Relay),
}

struct Relay {
    hop: PeerId,
    owes_ack: bool,
    wants_ack: bool,
    /// How long to wait before the next probe. It doubles, as a stopped peer's relay keeps them all.
    probe_gap: Duration,
}

/// Where a channel's output goes.
pub(super) enum Outlet {
    Link(LinkId),
    Hop(PeerId),
}

impl Channel {
    pub(super) fn new(peer: PeerId, is_local: bool) -> Self {
        Self {
            peer,
            is_local,
            in_tree: false,
            state: State::Open,
            route: Route::None,
            spare: None,
            dial: None,
            sender: Sender::new(!is_local),
            receiver: Receiver::default(),
            delivered: 0,
            checks: Checks::default(),
            segments: None,
            has_lost_relay: false,
            last_break: None,
            is_queued: false,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed { .. })
    }

    pub(super) fn peer_has_left(&self) -> bool {
        self.state == State::Closed { peer_has_left: true }
    }

    pub(super) fn is_local(&self) -> bool {
        self.is_local
    }

    pub(super) fn is_in_tree(&self) -> bool {
        self.in_tree
    }

    pub(super) fn join_tree(&mut self) {
        self.in_tree = true;
    }

    pub(super) fn outlet(&self) -> Option<Outlet> {
        match &self.route {
            Route::None => None,
            Route::Direct(link, _) => Some(Outlet::Link(link.id())),
            Route::Relayed(relay) => Some(Outlet::Hop(relay.hop)),
        }
    }

    /// Whether it has never had a route.
    pub(super) fn is_new(&self) -> bool {
        self.outlet().is_none()
            && self.dial.as_ref().is_none_or(|it| it.reason() == Reason::FirstUse)
    }

    pub(super) fn was_heard(&self) -> bool {
        self.receiver.received() > 0
    }

    pub(super) fn sender(&mut self) -> &mut Sender {
        &mut self.sender
    }

    pub(super) fn receiver(&mut self) -> &mut Receiver {
        &mut self.receiver
    }

    pub(super) fn dial_mut(&mut self) -> Option<&mut Dial> {
        self.dial.as_deref_mut()
    }

    /// Notes that it may have something to write. Returns whether that is news.
    pub(super) fn set_queued(&mut self, is_queued: bool) -> bool {
        std::mem::replace(&mut self.is_queued, is_queued) != is_queued
    }

    /// The offset up to which the peer's host is known to have our bytes.
    pub(super) fn delivered(&self) -> u64 {
        self.delivered.max(self.sender.acknowledged())
    }

    pub(super) fn end(&self) -> u64 {
        self.sender.end()
    }

    /// Whether it has yet to write something that its peer must get.
    pub(super) fn owes_output(&self) -> bool {
        !self.is_closed() && self.sender.is_needed_past(self.sender.sent())
    }

    /// What is wrong with the route, though it may yet heal.
    pub(super) fn trouble(&self, io: &Io) -> Option<Error> {
        match &self.route {
            Route::None => self.dial.as_ref()?.trouble(io),
            Route::Direct(_, liveness) => {
                Some(self.explain(io, liveness.as_ref()?.trouble()?.clone()))
            }
            Route::Relayed(_) => None,
        }
    }

    /// Looks for a route, unless it has one or is looking.
    pub(super) fn ensure_route(&mut self, io: &mut Io) {
        if !matches!(self.route, Route::None) || self.dial.is_some() {
            return;
        }
        if self.has_lost_relay {
            return self.start_dial(io, Reason::RelayLost);
        }
        self.start_dial(io, Reason::FirstUse);
        let has_no_dial = self.dial.as_ref().is_some_and(|dial| dial.link().is_none());
        if !self.is_local
            && (has_no_dial || expects_trouble(&io.directory, self.peer))
            && let Some(hop) = relay_hop(&io.directory, self.peer)
        {
            self.start_relay(io, hop);
        }
    }

    /// Takes a link that the peer has dialled.
    pub(super) fn accept_link(&mut self, io: &mut Io, id: LinkId) {
        if !self.is_local {
            // The peer dials only when it has given up the links that it has sent on.
            if let Some(spare) = self.spare.take_if(|spare| spare.has_received()) {
                io.close(spare.id());
            }
            if matches!(&self.route, Route::Direct(link, _) if link.has_received()) {
                self.drop_route(io);
                self.report_resumed(io, Ending::Dropped);
            }
        }
        let link = Link::new(id, self.is_local);
        if matches!(self.route, Route::Direct(..)) {
            if let Some(older) = self.spare.replace(link) {
                io.close(older.id());
            }
            return;
        }
        match self.stop_dial(io, None) {
            Some(dial) if dial.reason() == Reason::FirstUse => self.report_detour(io, &dial),
            Some(dial) => self.report_recovery(io, &dial),
            None => {}
        }
        self.use_link(io, link);
    }

    /// Our dial has connected.
    pub(super) fn connect_link(&mut self, io: &mut Io, id: LinkId, address: Option<SocketAddr>) {
        let Some(dial) = self.stop_dial(io, Some(id)) else { return };
        dial.note_connected(io, address);
        self.report_recovery(io, &dial);
        self.drop_route(io);
        self.use_link(io, Link::new(id, self.is_local));
    }

    pub(super) fn handle_link_end(&mut self, io: &mut Io, id: LinkId, error: Option<Error>) {
        io.close(id);
        if self.dial.as_ref().is_some_and(|dial| dial.link() == Some(id)) {
            let error =
                error.unwrap_or_else(|| io.error(PathFault::Gone { peer: self.peer, dial: None }));
            return self.apply(io, Verdict::Failed(error));
        }
        let was_spare = self.spare.take_if(|spare| spare.id() == id).is_some();
        if !was_spare {
            self.leave_route(io);
        }
        if !matches!(self.route, Route::None) {
            return;
        }
        match self.spare.take() {
            // The peer has gone. What it last sent is on the other socket, whose end will follow.
            Some(spare) if self.is_local => return self.spare = Some(spare),
            Some(spare) => return self.use_link(io, spare),
            None => {}
        }
        let ending = match error {
            None => Ending::Closed,
            Some(error) if error.cause == Cause::PeerExited => Ending::Reset(error.evidence.errno),
            Some(error) if error.cause == Cause::LinkLost => Ending::Dropped,
            // TLS has found altered bytes, or this host has a fault.
            Some(error) => return self.lose(io, error),
        };
        self.handle_break(io, ending);
    }

    /// Acts on what the search for a route has come to.
    pub(super) fn apply(&mut self, io: &mut Io, verdict: Verdict) {
        let is_relayed = matches!(self.route, Route::Relayed(_));
        match verdict {
            Verdict::Wait if !is_relayed => {}
            Verdict::Relay(hop) if !is_relayed => {
                self.start_relay(io, hop);
                self.report_relay(io);
            }
            Verdict::Wait | Verdict::Relay(_) => self.tend_dial_behind_relay(io, false),
            Verdict::Failed(_) if is_relayed => self.tend_dial_behind_relay(io, true),
            Verdict::Failed(_) if matches!(self.route, Route::Direct(..)) => {
                _ = self.stop_dial(io, None)
            }
            // The peer may yet dial us.
            Verdict::Failed(_) if self.is_dispensable() => _ = self.stop_dial(io, None),
            Verdict::Failed(error) | Verdict::Dead(error) => self.lose(io, error),
            Verdict::Gone(error) => {
                self.close(io, None, false);
                io.events.push_back(NetEvent::Gone(self.peer, error));
            }
        }
    }

    /// Has `hop` carry the channel. A dial goes on for a while, and takes over if it connects.
    pub(super) fn start_relay(&mut self, io: &mut Io, hop: PeerId) {
        io.trace(format_args!("relays to {} by way of {hop}", self.peer));
        let was_new = self.is_new();
        self.drop_route(io);
        self.sender.rewind();
        let relay = Relay { hop, owes_ack: false, wants_ack: false, probe_gap: RELAY_PROBE };
        self.route = Route::Relayed(relay);
        if was_new && io.is_joining() {
            io.events.push_back(NetEvent::Connected(self.peer));
        }
    }

    /// Says once for each host that it is reached by a relay, and why.
    pub(super) fn report_relay(&mut self, io: &mut Io) {
        if let (Route::Relayed(Relay { hop, .. }), Some(dial)) = (&self.route, &self.dial)
            && io.hosts.relayed.insert(io.host_of(self.peer))
        {
            io.report(PathFault::Relayed {
                peer: self.peer,
                hop: *hop,
                trouble: dial.diagnosis(io),
            });
        }
    }

    /// The relayed route no longer leads to the peer.
    pub(super) fn handle_unroutable(&mut self, io: &mut Io, why: Option<&Error>) {
        if !matches!(self.route, Route::Relayed(_)) {
            return;
        }
        self.has_lost_relay = true;
        self.leave_route(io);
        self.stop_dial(io, None);
        match why {
            _ if self.state != State::Open => self.close(io, None, false),
            Some(why) if self.in_tree => self.lose(io, why.clone()),
            _ if self.is_dispensable() => {}
            _ => self.start_dial(io, Reason::RelayLost),
        }
    }

    /// Takes in bytes from a link. Returns those that are new to the channel.
    pub(super) fn read<'a>(
        &mut self,
        io: &mut Io,
        id: LinkId,
        mut bytes: &'a [u8],
    ) -> Result<&'a [u8], Violation> {
        let is_closed = self.is_closed();
        let Some(link) = self.link_mut(id).filter(|_| !is_closed) else { return Ok(&[]) };
        let acknowledged = link.read_preamble(&mut bytes);
        let offset = link.offset();
        link.note_read(bytes.len());
        if let Some(acknowledged) = acknowledged {
            self.acknowledge(io, acknowledged)?;
        }
        let Some(offset) = offset else { return Ok(&[]) };
        let repeated = self.receiver.accept(offset, bytes.len());
        let repeated = repeated.ok_or(Violation("bytes past a gap in its stream"))?;
        Ok(&bytes[repeated..])
    }

    /// Whether the next byte on this link is the next of the channel.
    pub(super) fn is_in_step(&mut self, id: LinkId) -> bool {
        let received = self.receiver.received();
        !self.is_closed() && self.link_mut(id).is_some_and(|link| link.offset() == Some(received))
    }

    /// Notes that `len` bytes of a chunk were read from a link that is in step, straight into place.
    pub(super) fn note_read_in_place(&mut self, id: LinkId, len: usize) {
        self.receiver.accept(self.receiver.received(), len);
        self.receiver.decoder.skip(len);
        if let Some(link) = self.link_mut(id) {
            link.note_read(len);
        }
    }

    /// Takes in a relayed frame, which has come by way of `hop`. Returns the bytes that are new.
    pub(super) fn read_envelope(
        &mut self,
        io: &mut Io,
        hop: PeerId,
        envelope: &Envelope,
        bytes: Bytes,
    ) -> Result<Bytes, Violation> {
        self.acknowledge(io, envelope.position.received.get())?;
        // After a gap, the sender hears from a relay that the route is cut.
        let repeated = self.receiver.accept(envelope.position.offset.get(), bytes.len());
        let fresh = bytes.slice(repeated.unwrap_or(bytes.len())..);
        let wants_ack = envelope.wants_ack != 0;
        if matches!(self.route, Route::None) && (wants_ack || !bytes.is_empty()) {
            self.start_relay(io, hop);
        }
        match &mut self.route {
            Route::Relayed(relay) => relay.owes_ack |= wants_ack,
            // The peer may have lost the link. If so, a write shows that here too.
            _ if wants_ack || !fresh.is_empty() => self.send_ack(),
            _ => {}
        }
        Ok(if self.is_closed() { Bytes::new() } else { fresh })
    }

    /// Acknowledges what has come, if that is much.
    pub(super) fn ack_if_due(&mut self) {
        if !self.is_local && self.receiver.unreported() >= ACK_ALONE {
            self.send_ack();
        }
    }

    pub(super) fn handle_message(
        &mut self,
        io: &mut Io,
        message: ChannelMessage,
    ) -> Result<(), Violation> {
        match message {
            ChannelMessage::Ack(offset) => return self.acknowledge(io, offset),
            ChannelMessage::AckRequest => self.send_ack(),
            // The peer waits, perhaps for bytes that we have written and the path has lost.
            ChannelMessage::Ping => self.sample(io, Duration::ZERO),
            ChannelMessage::Goodbye => {
                self.close(io, None, true);
                io.events.push_back(NetEvent::Left(self.peer));
            }
            ChannelMessage::Hangup(why) => {
                let was_open = self.is_open();
                self.state = State::Closed { peer_has_left: false };
                self.delivered = self.sender.end();
                self.disconnect(io);
                if was_open {
                    let error = why.unwrap_or_else(|| {
                        io.error(PathFault::Gone { peer: self.peer, dial: None })
                    });
                    io.events.push_back(NetEvent::Gone(self.peer, error));
                }
            }
        }
        Ok(())
    }

    pub(super) fn wants_to_write(&self) -> bool {
        let Route::Direct(link, _) = &self.route else { return false };
        self.sender.has_output() || link.must_send_preamble()
    }

    /// Offers the channel's bytes to the socket of `id`, until that takes none.
    pub(super) fn transmit(
        &mut self,
        io: &mut Io,
        id: LinkId,
        write: &mut dyn FnMut(&[IoSlice]) -> usize,
    ) {
        if !self.is_local && self.sender.has_output() && self.receiver.unreported() >= ACK_ALONG {
            self.send_ack();
        }
        while self.wants_to_write()
            && let Route::Direct(link, _) = &mut self.route
            && link.id() == id
        {
            let preamble = Some(link.unsent_preamble()).filter(|bytes| !bytes.is_empty());
            let slices =
                preamble.map(IoSlice::new).into_iter().chain(self.sender.slices(&io.buffers));
            match write_slices(slices, write) {
                0 => break,
                written => self.sender.advance(link.note_written(written)),
            }
        }
        self.note_progress(io);
    }

    /// Takes the next bytes for a link with no copy, unless they are part of a large payload.
    pub(super) fn take_output(&mut self, id: LinkId) -> Option<Bytes> {
        match &self.route {
            Route::Direct(link, _) if link.id() == id && link.unsent_preamble().is_empty() => {
                self.sender.pop()
            }
            _ => None,
        }
    }

    /// The payload of the next frame for the relay, as far as the window allows.
    pub(super) fn next_envelope(&mut self, io: &mut Io) -> Option<Vec<u8>> {
        let is_closed = self.is_closed();
        let Route::Relayed(relay) = &mut self.route else { return None };
        let room = RELAY_WINDOW.saturating_sub(self.sender.in_flight()).min(MAX_CARRIED);
        let has_bytes = room > 0 && self.sender.has_output();
        if !has_bytes && !relay.owes_ack && !relay.wants_ack {
            return None;
        }
        let envelope = Envelope {
            from: u64::from(io.directory.me().id).into(),
            to: u64::from(self.peer).into(),
            position: Preamble {
                offset: self.sender.sent().into(),
                received: self.receiver.report().into(),
            },
            wants_ack: std::mem::take(&mut relay.wants_ack).into(),
        };
        relay.owes_ack = false;
        let mut payload = envelope.as_bytes().to_vec();
        let full = payload.len() + room;
        for slice in self.sender.slices(&io.buffers) {
            payload.extend_from_slice(&slice[..slice.len().min(full - payload.len())]);
            if payload.len() == full {
                break;
            }
        }
        self.sender.advance(payload.len() - size_of::<Envelope>());
        if has_bytes && !is_closed {
            io.timers.set_by(NetTimer::RelayProbe(self.peer), io.now() + relay.probe_gap);
        }
        Some(payload)
    }

    /// Asks for an acknowledgement, since a relay that has died with our bytes tells nobody.
    pub(super) fn probe_relay(&mut self, io: &mut Io) {
        if let Route::Relayed(relay) = &mut self.route
            && self.sender.in_flight() > 0
        {
            relay.wants_ack = true;
            relay.probe_gap *= 2;
            io.timers.set_after(NetTimer::RelayProbe(self.peer), relay.probe_gap);
        }
    }

    pub(super) fn note_unacknowledged(&mut self, id: LinkId, len: u64) {
        if matches!(&self.route, Route::Direct(link, _) if link.id() == id) {
            self.delivered = self.delivered.max(self.sender.sent().saturating_sub(len));
        }
    }

    /// A call has `waited` for the peer. Makes sure that a fault of the route will show.
    pub(super) fn watch(&mut self, io: &mut Io, waited: Duration) {
        if self.is_local || self.is_closed() {
            return;
        }
        let Some(waited) = self.checks.add(io.now(), waited) else { return };
        self.ping();
        self.sample(io, waited);
        if let (Route::None, Some(dial)) = (&self.route, &self.dial)
            && dial.reason() != Reason::FirstUse
            && waited.min(dial.age(io)) >= io.patience.link_timeout
            && let Some(trouble) = dial.trouble(io).filter(|it| it.cause != Cause::PeerStalled)
        {
            self.lose(io, trouble);
        }
    }

    /// Makes sure that something is on its way to the peer.
    pub(super) fn ping(&mut self) {
        if self.is_open() && !self.sender.has_output() {
            self.sender.push_control(&ChannelMessage::Ping.into());
        }
    }

    /// Has the driver sample the link, for a call that has `waited`.
    pub(super) fn sample(&mut self, io: &mut Io, waited: Duration) {
        if let (Route::Direct(link, liveness), false) = (&mut self.route, self.is_local) {
            liveness.get_or_insert_with(|| Box::new(Liveness::new(io.now()))).expect(waited);
            io.act(Action::SampleLink(link.id()));
        }
    }

    pub(super) fn handle_sample(
        &mut self,
        io: &mut Io,
        id: LinkId,
        seen: (LinkSample, Party, Party),
    ) {
        let Route::Direct(link, Some(liveness)) = &mut self.route else { return };
        if link.id() != id {
            return;
        }
        let (sample, ours, theirs) = seen;
        let ends = || {
            let Party { address, interface, .. } = ours.clone();
            let local = Party { address, interface, ..io.directory.local_party() };
            let peer = io.directory.party_of(self.peer);
            (local, Party { address: theirs.address.or(peer.address), ..peer })
        };
        let doubts = match liveness.observe(io.now(), io.patience.link_timeout, sample, ends) {
            Health::InDoubt(doubts) => doubts,
            Health::Lost(error) => {
                let error = self.explain(io, error);
                self.drop_route(io);
                return self.lose(io, error);
            }
            Health::Fine(silence) => {
                self.stop_dial(io, None);
                return self.report_silence(io, silence);
            }
        };
        io.timers.set_after(NetTimer::Liveness(self.peer), LINK_CHECK);
        let is_black_hole = liveness.trouble().is_some_and(|it| it.cause == Cause::MtuBlackHole);
        if self.is_closed() {
            return;
        }
        if doubts >= DOUBTS_BEFORE_RESET && is_black_hole && self.segments != Some(SMALL_SEGMENT) {
            self.report_black_hole(io);
            self.drop_route(io);
            self.handle_break(io, Ending::Dropped);
        } else if doubts >= DOUBTS_BEFORE_REDIAL && self.dial.is_none() {
            if sample.bytes_in_flight > SMALL_SEGMENT.into() {
                let is_first = self.segments.is_none();
                self.segments = Some(if is_first { TUNNEL_SEGMENT } else { SMALL_SEGMENT });
            }
            self.start_dial(io, Reason::Silent);
        }
    }

    /// Says goodbye. If it has never had a route, that is heard only by a peer that dials us.
    pub(super) fn say_goodbye(&mut self, io: &mut Io) {
        if self.is_open() {
            // It may wait to hear that we have its bytes.
            if self.was_heard() {
                self.ensure_route(io);
            }
            self.sender.push_control(&ChannelMessage::Goodbye.into());
            self.state = State::Leaving;
        }
        if self.is_new() {
            self.close(io, None, false);
        }
    }

    /// Ends the channel, once what it holds is written. A peer that still runs hears `why`.
    pub(super) fn close(&mut self, io: &mut Io, why: Option<&Error>, peer_has_left: bool) {
        if self.is_closed() {
            return;
        }
        io.trace(format_args!("closes its channel to {}", self.peer));
        self.state = State::Closed { peer_has_left };
        self.stop_dial(io, None);
        self.sender.drop_flows();
        self.sender.push_control(&ChannelMessage::Hangup(why.cloned()).into());
        if matches!(self.route, Route::None) {
            self.disconnect(io);
        }
    }

    fn link_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        match &mut self.route {
            Route::Direct(link, _) if link.id() == id => Some(link),
            _ => self.spare.as_mut().filter(|spare| spare.id() == id),
        }
    }

    /// Whether the channel can do without a route for now.
    fn is_dispensable(&self) -> bool {
        !self.in_tree && self.peer != PeerId::ROOT && !self.sender.is_needed_past(self.delivered())
    }

    fn send_ack(&mut self) {
        match &mut self.route {
            Route::Relayed(relay) => relay.owes_ack = true,
            _ if matches!(self.state, State::Closed { .. }) => {}
            _ => self.sender.push_control(&ChannelMessage::Ack(self.receiver.report()).into()),
        }
    }

    fn acknowledge(&mut self, io: &mut Io, offset: u64) -> Result<(), Violation> {
        if let Route::Relayed(relay) = &mut self.route
            && offset > self.sender.acknowledged()
        {
            relay.probe_gap = RELAY_PROBE;
        }
        self.sender.acknowledge(offset)?;
        self.note_progress(io);
        Ok(())
    }

    fn note_progress(&mut self, io: &mut Io) {
        while let Some((group, buffer)) = self.sender.pop_finished_flow() {
            io.events.push_back(NetEvent::Sent(self.peer, group, buffer));
        }
        if self.is_closed() && !self.sender.has_output() && matches!(self.route, Route::Direct(..))
        {
            self.disconnect(io);
        }
    }

    fn start_dial(&mut self, io: &mut Io, reason: Reason) {
        self.stop_dial(io, None);
        let peer = (self.peer, self.is_local);
        self.dial =
            Some(Box::new(Dial::start(io, peer, SocketType::BOOTSTRAP, reason, self.segments)));
    }

    /// Ends the dial, and closes its link unless that is the one to `keep`.
    fn stop_dial(&mut self, io: &mut Io, keep: Option<LinkId>) -> Option<Box<Dial>> {
        let dial = self.dial.take()?;
        dial.stop(io);
        if let Some(link) = dial.link().filter(|&link| Some(link) != keep) {
            io.close(link);
        }
        Some(dial)
    }

    fn tend_dial_behind_relay(&mut self, io: &mut Io, has_failed: bool) {
        let Some(dial) = &self.dial else { return };
        let is_over = has_failed || dial.link().is_none() || dial.age(io) >= DIAL_BEHIND_RELAY;
        if is_over || dial.age(io) >= DIAL_CHECK && dial.trouble(io).is_some() {
            self.report_relay(io);
        }
        if is_over {
            io.give_up_dialling(self.peer);
            self.stop_dial(io, None);
        }
    }

    fn use_link(&mut self, io: &mut Io, mut link: Link) {
        io.trace(format_args!("sends to {} on link {}", self.peer, link.id().0));
        if self.sender.sent() == 0 && self.receiver.received() == 0 && io.is_joining() {
            io.events.push_back(NetEvent::Connected(self.peer));
        }
        if !self.is_local {
            link.start_sending(&mut self.sender, &mut self.receiver);
        }
        self.leave_route(io);
        self.route = Route::Direct(link, None);
    }

    fn leave_route(&mut self, io: &mut Io) -> Route {
        match &self.route {
            Route::Direct(_, Some(_)) => io.timers.stop(NetTimer::Liveness(self.peer)),
            Route::Relayed(_) => io.timers.stop(NetTimer::RelayProbe(self.peer)),
            _ => {}
        }
        std::mem::replace(&mut self.route, Route::None)
    }

    /// Leaves a route that has failed. Its link is reset, since a close would queue behind lost bytes.
    fn drop_route(&mut self, io: &mut Io) {
        if let Route::Direct(link, _) = self.leave_route(io) {
            io.reset(link.id());
        }
    }

    /// Drops its dial and its links, with no word to the peer.
    pub(super) fn disconnect(&mut self, io: &mut Io) {
        self.stop_dial(io, None);
        if let Route::Direct(link, _) = self.leave_route(io) {
            io.close(link.id());
        }
        if let Some(spare) = self.spare.take() {
            io.close(spare.id());
        }
    }

    /// The last link has ended with no goodbye.
    fn handle_break(&mut self, io: &mut Io, ending: Ending) {
        io.trace(format_args!("has lost its link to {} ({ending:?})", self.peer));
        match (self.state, ending) {
            (State::Closed { .. }, _) => return,
            (State::Leaving, _) if self.is_local => return self.close(io, None, false),
            // A peer that cannot dial us resets a link whose large packets vanish.
            (_, Ending::Reset(_) | Ending::Dropped) => {
                self.segments = self.segments.or(Some(TUNNEL_SEGMENT))
            }
            (_, Ending::Closed) => {}
        }
        let recent = self.last_break.filter(|&(at, _)| io.now() - at < QUICK_DIAL_CHECK);
        let count = recent.map_or(0, |(_, count)| count.saturating_add(1));
        self.last_break = Some((io.now(), count));
        if count >= MAX_QUICK_BREAKS {
            let fault = PathFault::NotResumed { peer: self.peer, ending, dial: None };
            return self.lose(io, io.error(fault));
        }
        let was_mid_frame = self.receiver.decoder.is_mid_frame();
        let was_unheard = !self.was_heard();
        let broken = Break { ending, in_tree: self.in_tree, was_mid_frame, was_unheard };
        self.start_dial(io, Reason::Broken(broken));
    }

    /// Gives the peer up. The channel stays open until the event is handled, so that the failure
    /// is still queued for a peer that comes back.
    fn lose(&mut self, io: &mut Io, error: Error) {
        io.trace(format_args!("gives up {}: {}", self.peer, error.summary));
        self.stop_dial(io, None);
        match self.state {
            State::Open => {
                let was_unheard = !self.in_tree && self.receiver.received() == 0;
                io.events.push_back(NetEvent::Lost { peer: self.peer, error, was_unheard });
            }
            State::Leaving => {
                self.close(io, Some(&error), false);
                io.events.push_back(NetEvent::Gone(self.peer, error));
            }
            State::Closed { .. } => {}
        }
    }

    /// Adds what a new dial has met, which recovers the ICMP or ARP evidence that an established
    /// socket does not keep.
    fn explain(&self, io: &Io, trouble: Error) -> Error {
        let dial = self.dial.as_ref().and_then(|dial| dial.trouble(io));
        io.error(PathFault::Link { trouble, dial })
    }

    /// Reports a first dial that was failing when the peer's own got through.
    fn report_detour(&self, io: &mut Io, dial: &Dial) {
        if dial.age(io) >= RESET_BURST
            && matches!(self.route, Route::None)
            && let Some(trouble) = dial.trouble(io)
        {
            io.act(Action::Finding(trouble.with_note("the group has found another way")));
        }
    }

    fn report_recovery(&self, io: &mut Io, dial: &Dial) {
        match (dial.reason(), &self.route) {
            (Reason::Broken(broken), _) => self.report_resumed(io, broken.ending),
            (Reason::Silent, Route::Direct(_, Some(liveness))) => {
                let has_lost_large = liveness.sample().bytes_in_flight > SMALL_SEGMENT.into();
                if has_lost_large && dial.age(io) < PROMPT_CONNECT {
                    self.report_black_hole(io);
                } else {
                    self.report_silence(io, liveness.longest_silence());
                }
            }
            _ => {}
        }
    }

    fn report_resumed(&self, io: &mut Io, ending: Ending) {
        if self.is_open() {
            io.report(PathFault::Resumed { peer: self.peer, ending });
        }
    }

    fn report_silence(&self, io: &mut Io, silence: Duration) {
        if silence >= NOTABLE_SILENCE {
            io.report(PathFault::CameBack { peer: self.peer, silence });
        }
    }

    fn report_black_hole(&self, io: &mut Io) {
        if let Route::Direct(_, Some(liveness)) = &self.route {
            let segments = self.segments.unwrap_or(TUNNEL_SEGMENT);
            io.report(PathFault::BlackHole {
                peer: self.peer,
                sample: *liveness.sample(),
                segments,
            });
        }
    }
}

/// Most writes have a few pieces, and need no allocation.
fn write_slices<'a>(
    mut slices: impl Iterator<Item = IoSlice<'a>>,
    write: &mut dyn FnMut(&[IoSlice]) -> usize,
) -> usize {
    let mut few = [IoSlice::new(&[]); FEW_SLICES];
    let count = few.iter_mut().zip(&mut slices).map(|(place, slice)| *place = slice).count();
    if count < FEW_SLICES {
        return write(&few[..count]);
    }
    write(&few.into_iter().chain(slices).take(MAX_SLICES).collect::<Vec<_>>())
}
