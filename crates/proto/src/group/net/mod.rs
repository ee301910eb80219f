//! The network layer: a channel to each peer, and the links and relays that carry them.
//!
//! The layers above send to a peer, and hear when it has left or is lost. They never see a socket.
//!
//! | Part | Its job |
//! |---|---|
//! | `channel` | one peer's route, and how it changes |
//! | `stream` | the offsets and acknowledgements that let it change with no byte lost |
//! | `dial` | what a failing dial means, and the verdict on a peer whose link has ended |
//! | `liveness` | samples of a link that has gone silent |
//! | `router` | the table of channels, and passing frames on for other ranks |
//! | `connects`, `tunnel` | the caller's own connections, direct and relayed |
//! | `listener` | moving to another port when callers cannot reach ours |

mod channel;
mod connects;
mod dial;
mod io;
mod link;
mod listener;
mod liveness;
mod route;
mod router;
mod stream;
mod tunnel;

use std::borrow::Cow;
use std::fmt;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;

use self::channel::{Channel, Outlet};
use self::connects::Connects;
use self::dial::{Dial, Verdict};
use self::io::Io;
pub(super) use self::io::{NetEvent, Owner, Patience};
use self::listener::Listener;
pub(super) use self::liveness::Checks;
use self::router::{Arrived, Router};
pub(super) use self::stream::Sender;
use self::tunnel::Tunnels;
use super::buffer::{BufferId, Buffers};
use super::directory::{Directory, Table};
use super::fault::PathFault;
use super::ids::{GroupId, LinkId, PeerId};
use super::machine::{Action, Report, Target};
use super::timer::timeouts::KEEPALIVE;
use super::timer::{NetTimer, Timers};
use super::wire::*;
use crate::codec::{Decoded, FrameHeader};
use crate::{Error, SocketType, memory};

pub(super) struct Net {
    io: Io,
    router: Router,
    connects: Connects,
    tunnels: Tunnels,
    listener: Listener,
    /// Relayed bytes that have yet to be decoded. The last came inside the one before it.
    relayed: Vec<(PeerId, Bytes)>,
}

/// The bytes of one read that have yet to be decoded.
#[derive(Default)]
pub(super) struct Input<'a> {
    peer: PeerId,
    bytes: &'a [u8],
    owner: Option<&'a Bytes>,
}

/// What the layers above may know of one channel.
#[derive(Clone, Copy)]
pub(super) struct Peer<'a>(&'a Channel);

impl Net {
    pub(super) fn new(directory: Directory, patience: Patience, now: Instant) -> Self {
        Self {
            io: Io::new(directory, patience, now),
            router: Router::default(),
            connects: Connects::default(),
            tunnels: Tunnels::default(),
            listener: Listener::default(),
            relayed: Vec::new(),
        }
    }

    pub(super) fn directory(&self) -> &Directory {
        &self.io.directory
    }

    pub(super) fn directory_mut(&mut self) -> &mut Directory {
        &mut self.io.directory
    }

    pub(super) fn timers(&self) -> &Timers {
        &self.io.timers
    }

    pub(super) fn timers_mut(&mut self) -> &mut Timers {
        &mut self.io.timers
    }

    pub(super) fn buffers_mut(&mut self) -> &mut Buffers {
        &mut self.io.buffers
    }

    pub(super) fn patience(&self) -> Patience {
        self.io.patience
    }

    pub(super) fn act(&mut self, action: Action) {
        self.io.act(action);
    }

    pub(super) fn trace(&self, step: fmt::Arguments) {
        self.io.trace(step);
    }

    pub(super) fn note_world_failed(&mut self) {
        self.io.world_has_failed = true;
    }

    // Sending.

    /// Where to queue something for `peer`, unless its channel has ended. It is dialled on first use.
    pub(super) fn sender(&mut self, peer: PeerId) -> Option<&mut Sender> {
        self.router.sender(&mut self.io, peer)
    }

    pub(super) fn send(&mut self, peer: PeerId, message: impl Into<Control>) {
        if let Some(sender) = self.sender(peer) {
            sender.push_control(&message.into());
        }
    }

    /// Like `send`, with no dial. Returns the offset at which the message ends, if it is queued.
    pub(super) fn send_if_open(&mut self, peer: PeerId, control: &Control) -> Option<u64> {
        let channel = self.router.touch(peer).filter(|channel| channel.is_open())?;
        channel.sender().push_control(control);
        Some(channel.end())
    }

    /// Stops all use of a buffer on the channel to `peer`.
    pub(super) fn release(&mut self, peer: PeerId, buffer: BufferId) {
        if let Some(channel) = self.router.touch(peer) {
            channel.sender().release(buffer, &self.io.buffers);
        }
    }

    // Channels.

    pub(super) fn peer(&self, peer: PeerId) -> Option<Peer<'_>> {
        self.router.get(peer).map(Peer)
    }

    /// The channels that have not closed.
    pub(super) fn peers(&self) -> impl Iterator<Item = (PeerId, Peer<'_>)> {
        self.router.live().map(|(peer, channel)| (peer, Peer(channel)))
    }

    /// Makes the channel to `peer` an edge of the join's tree, and dials it if need be.
    pub(super) fn join_tree(&mut self, peer: PeerId) {
        self.sender(peer);
        self.with_channel(peer, |channel, _| channel.join_tree());
    }

    /// During the join: has the root carry the channel to `peer`, unless that has a route by now.
    pub(super) fn relay_via_root(&mut self, peer: PeerId) {
        self.with_channel(peer, |channel, io| {
            if channel.is_open() && channel.outlet().is_none() {
                channel.start_relay(io, PeerId::ROOT);
                channel.report_relay(io);
            }
        });
    }

    /// Writes to `peer` now and then. Only a leader can dial the root, and only while the root
    /// listens, so both must notice a reset that only one of them was sent.
    pub(super) fn keep_alive(&mut self, peer: PeerId) {
        self.io.timers.set_after(NetTimer::Keepalive(peer), KEEPALIVE);
    }

    /// Whether any channel has lost its link, and has yet to get another.
    pub(super) fn has_outage(&self) -> bool {
        self.io.outages > 0
    }

    pub(super) fn set_table(&mut self, table: Table) {
        self.io.directory.set_table(table);
    }

    pub(super) fn say_goodbye(&mut self, peer: PeerId) {
        self.with_channel(peer, Channel::say_goodbye);
    }

    /// Ends the channel to `peer` for good. If that still runs, it hears `why`.
    pub(super) fn close(&mut self, peer: PeerId, why: Option<&Error>) {
        self.router.close(&mut self.io, peer, why);
        self.tunnels.handle_channel_end(peer);
    }

    /// Drops a channel that has never had a route, so that it can be opened afresh.
    pub(super) fn forget(&mut self, peer: PeerId) {
        self.router.forget(&mut self.io, peer);
    }

    /// A call has `waited` for `peer`. Has every link on our side of the way there checked.
    pub(super) fn watch(&mut self, mut peer: PeerId, waited: Duration) {
        while let Some(channel) = self.router.touch(peer) {
            if channel.is_open() {
                channel.ensure_route(&mut self.io);
            }
            channel.watch(&mut self.io, waited);
            let Some(Outlet::Hop(hop)) = channel.outlet() else { return };
            peer = hop;
        }
    }

    /// The next rank on the way that relayed frames for `peer` take.
    pub(super) fn next_hop(&self, peer: PeerId) -> Option<PeerId> {
        route::next_hop(&self.io.directory, peer)
    }

    /// Has the driver say how much of the channel the peer's host has.
    pub(super) fn check_delivery(&mut self, peer: PeerId) {
        let channel = self.router.get(peer).filter(|channel| !channel.is_local());
        if let Some(Outlet::Link(link)) = channel.and_then(Channel::outlet) {
            self.io.act(Action::CheckDelivery(link));
        }
    }

    /// What is wrong with the route to `peer`, though it may yet heal.
    pub(super) fn trouble(&self, peer: PeerId) -> Option<Error> {
        let channel = self.router.get(peer)?;
        match channel.outlet() {
            Some(Outlet::Hop(hop)) => self.trouble(hop),
            _ => channel.trouble(&self.io),
        }
    }

    pub(super) fn troubles(&self) -> impl Iterator<Item = Error> {
        let channels = self.router.live().filter_map(|(_, channel)| channel.trouble(&self.io));
        channels.chain(self.connects.troubles(&self.io))
    }

    /// The peers that have yet to be written something that they must get.
    pub(super) fn owed(&self) -> impl Iterator<Item = PeerId> {
        let channels = self.router.live().filter(|(_, channel)| channel.owes_output());
        channels.map(|(peer, _)| peer).chain(self.tunnels.owed())
    }

    /// Whether other ranks may have no way to each other but through this one.
    pub(super) fn is_relay(&self) -> bool {
        self.router.has_forwarded() || self.io.directory.table().is_some_and(Table::has_relays)
    }

    /// Whether any channel, even a closed one, still has a socket.
    pub(super) fn has_links(&self) -> bool {
        self.router.has_links()
    }

    // The caller's own connections, and the election's dial.

    /// Starts a dial, which ends in [`NetEvent::Dialled`]. Close its ticket with `close_link`.
    pub(super) fn connect(&mut self, peer: PeerId, socket_type: SocketType) -> LinkId {
        self.connects.start(&mut self.io, peer, socket_type)
    }

    pub(super) fn connect_diagnosis(&self, ticket: LinkId) -> Option<Error> {
        self.connects.diagnosis(&self.io, ticket)
    }

    pub(super) fn connect_trouble(&self, ticket: LinkId) -> Option<Error> {
        self.connects.trouble(&self.io, ticket)
    }

    pub(super) fn dial_host_name(&mut self, number: u32) -> LinkId {
        self.io.dial(Owner::Election, Target::HostName(number))
    }

    pub(super) fn close_link(&mut self, link: LinkId) {
        self.connects.cancel(&mut self.io, link);
    }

    pub(super) fn owner(&self, link: LinkId) -> Option<Owner> {
        self.io.owner(link)
    }

    /// Makes the election's link that of the channel to this host's leader.
    pub(super) fn adopt(&mut self, link: LinkId, leader: PeerId) {
        self.io.set_owner(link, Owner::Channel(leader));
        self.router.accept(&mut self.io, link, leader, true);
    }

    /// The root says that a leader cannot dial us. A [`NetEvent::ListenerSeen`] follows.
    pub(super) fn inspect_listener(&mut self) {
        self.listener.handle_complaint(&mut self.io, None);
    }

    /// Takes what the tree, or the root, says of a rank that we dial.
    pub(super) fn handle_answer(&mut self, peer: PeerId, answer: &Answer) {
        if let Answer::Left = answer {
            return self.handle_departure(peer);
        }
        self.step_dial(peer, |dial, io| dial.handle_answer(io, answer));
        for ticket in self.connects.tickets_to(peer.rank) {
            let input = |dial: &mut Dial, io: &mut Io| dial.handle_answer(io, answer);
            self.connects.step(&mut self.io, &mut self.tunnels, ticket, input);
        }
    }

    // Input from the driver.

    pub(super) fn handle_accept(&mut self, caller: PeerId, address: Option<SocketAddr>) -> LinkId {
        let link = self.io.add_link(Owner::Channel(caller));
        self.router.accept(&mut self.io, link, caller, address.is_none());
        link
    }

    /// Takes in what a link has read. Pass the result to `next_frame` until that gives no more.
    pub(super) fn read<'a>(
        &mut self,
        link: LinkId,
        bytes: &'a [u8],
        owner: Option<&'a Bytes>,
    ) -> Input<'a> {
        match self.io.owner(link) {
            Some(Owner::Channel(peer)) => {
                match self.router.touch(peer).map(|it| it.read(&mut self.io, link, bytes)) {
                    Some(Ok(bytes)) => return Input { peer, bytes, owner },
                    Some(Err(violation)) => {
                        self.io.events.push_back(NetEvent::Violation(peer, violation));
                    }
                    None => {}
                }
            }
            Some(Owner::Tunnel) => self.send_through_tunnel(link, bytes),
            _ => {}
        }
        Input::default()
    }

    pub(super) fn next_frame<'a>(&mut self, input: &mut Input<'a>) -> Option<(PeerId, Frame<'a>)> {
        while let Some((peer, bytes)) = self.relayed.pop() {
            let mut inner = Input { peer, bytes: &bytes, owner: Some(&bytes) };
            if let Some(frame) = self.decode(&mut inner).map(Frame::into_owned) {
                self.relayed.push((peer, bytes.slice(bytes.len() - inner.bytes.len()..)));
                return Some((peer, frame));
            }
        }
        self.decode(input).map(|frame| (input.peer, frame))
    }

    /// Handles a frame of this layer. Any other comes back.
    pub(super) fn handle_frame<'a>(
        &mut self,
        from: PeerId,
        frame: Frame<'a>,
    ) -> Result<Option<Frame<'a>>, Violation> {
        match frame {
            Frame::Control(Control::Channel(message)) => {
                if let Some(channel) = self.router.touch(from) {
                    channel.handle_message(&mut self.io, message)?;
                }
            }
            Frame::Control(Control::Route(message)) => self.route(message),
            Frame::Control(Control::Tunnel(message)) if !self.io.is_joining() => {
                self.tunnels.handle_message(&mut self.io, from, message);
            }
            Frame::Data(header, payload) if header.kind() == Kind::Tunnel => {
                self.tunnels.handle_data(from, header.number(), &payload)?;
            }
            Frame::Data(header, payload) if header.kind() == Kind::Relay => {
                self.relayed.extend(self.router.handle_envelope(&mut self.io, from, payload)?);
            }
            frame => return Ok(Some(frame)),
        }
        Ok(None)
    }

    /// The chunk that is arriving on a link, and how much of it is still to come.
    pub(super) fn open_chunk(&mut self, link: LinkId) -> Option<(PeerId, Header, usize)> {
        let Owner::Channel(peer) = self.io.owner(link)? else { return None };
        let channel = self.router.get_mut(peer)?;
        let (header, left) = channel.receiver().decoder.open_frame()?;
        (header.kind().is_chunk() && channel.is_in_step(link)).then_some((peer, header, left))
    }

    /// Notes that `len` bytes of the open chunk were read straight into place.
    pub(super) fn note_read_in_place(&mut self, link: LinkId, peer: PeerId, len: usize) {
        self.with_channel(peer, |channel, _| {
            channel.note_read_in_place(link, len);
            channel.ack_if_due();
        });
    }

    pub(super) fn is_paused(&self, link: LinkId) -> bool {
        self.io.owner(link) == Some(Owner::Tunnel) && self.tunnels.is_paused(link)
    }

    pub(super) fn handle_report(&mut self, report: Report) {
        let Self { io, connects, tunnels, listener, .. } = self;
        match report {
            Report::Connected { link, peer, party, .. } => match io.owner(link) {
                Some(Owner::Channel(known)) => {
                    if known == PeerId::ROOT {
                        io.directory.set_root(Some(peer));
                    }
                    self.with_channel(known, |channel, io| {
                        channel.connect_link(io, link, party.address)
                    });
                }
                _ => {
                    if let Some(dial) = connects.end(io, link, Ok(())) {
                        dial.note_connected(io, party.address);
                    }
                }
            },
            Report::Crossing(link) => self.step_dial_on(link, |dial, io| dial.hold(io)),
            Report::Dialling(link, state) => {
                self.step_dial_on(link, |dial, io| dial.handle_state(io, state))
            }
            Report::Sample(link, seen) => {
                self.with_channel_on(link, |channel, io| channel.handle_sample(io, link, *seen));
            }
            Report::Unacknowledged(link, len) => {
                self.with_channel_on(link, |channel, _| channel.note_unacknowledged(link, len));
            }
            Report::Ended(link, error) => match (io.owner(link), error) {
                (Some(Owner::Tunnel), error) => tunnels.handle_end(io, link, error.is_some()),
                (Some(Owner::Connect), Some(error)) => drop(connects.end(io, link, Err(error))),
                (_, error) => {
                    self.with_channel_on(link, |it, io| it.handle_link_end(io, link, error))
                }
            },
            Report::Listener(report) => listener.handle_report(io, report),
            Report::Port(port) => listener.handle_port(io, port),
            Report::Finding(finding) => io.act(Action::Finding(finding)),
            Report::HostName(_) | Report::PendingCallers(_) | Report::Starved(_) => {}
        }
    }

    pub(super) fn handle_timer(&mut self, timer: NetTimer) {
        match timer {
            NetTimer::Dial(peer) => self.step_dial(peer, Dial::handle_timer),
            NetTimer::Connect(ticket) => {
                self.connects.step(&mut self.io, &mut self.tunnels, ticket, Dial::handle_timer);
            }
            NetTimer::Liveness(peer) => {
                self.with_channel(peer, |it, io| it.sample(io, Duration::ZERO))
            }
            NetTimer::RelayProbe(peer) => self.with_channel(peer, Channel::probe_relay),
            NetTimer::Keepalive(peer) => {
                if let Some(channel) = self.router.touch(peer).filter(|channel| channel.is_open()) {
                    channel.ping();
                    self.keep_alive(peer);
                }
            }
        }
    }

    // Output.

    pub(super) fn poll_event(&mut self) -> Option<NetEvent> {
        while let Some(message) = self.io.routed.pop_front() {
            self.route(message);
        }
        self.io.events.pop_front()
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.io.poll_action()
    }

    pub(super) fn poll_writable(&mut self) -> Option<LinkId> {
        while let Some((peer, message)) = self.tunnels.poll_message() {
            if let Some(sender) = self.sender(peer) {
                sender.push_control(&message.into());
                sender.mark_needed();
            }
        }
        self.router.poll_writable(&mut self.io).or_else(|| self.tunnels.poll_writable())
    }

    pub(super) fn take_has_relayed(&mut self) -> bool {
        self.router.take_has_relayed()
    }

    pub(super) fn transmit(&mut self, link: LinkId, write: &mut dyn FnMut(&[IoSlice]) -> usize) {
        match self.io.owner(link) {
            Some(Owner::Channel(peer)) => {
                if let Some(channel) = self.router.get_mut(peer) {
                    channel.transmit(&mut self.io, link, write);
                }
            }
            Some(Owner::Tunnel) => self.tunnels.transmit(&mut self.io, link, write),
            _ => {}
        }
    }

    pub(super) fn take_output(&mut self, link: LinkId) -> Option<Bytes> {
        let Owner::Channel(peer) = self.io.owner(link)? else { return None };
        self.router.get_mut(peer)?.take_output(link)
    }

    fn decode<'a>(&mut self, input: &mut Input<'a>) -> Option<Frame<'a>> {
        if input.bytes.is_empty() {
            return None;
        }
        let peer = input.peer;
        self.try_decode(input).unwrap_or_else(|violation| {
            input.bytes = &[];
            self.io.events.push_back(NetEvent::Violation(peer, violation));
            None
        })
    }

    fn try_decode<'a>(&mut self, input: &mut Input<'a>) -> Result<Option<Frame<'a>>, Violation> {
        let channel = self.router.get_mut(input.peer).filter(|channel| !channel.is_closed());
        let Some(channel) = channel else { return Ok(None) };
        let (directory, awaits_table) =
            (&self.io.directory, self.io.is_joining() && channel.is_in_tree());
        let decoder = &mut channel.receiver().decoder;
        let decoded = decoder.decode(&mut input.bytes)?;
        let header = match &decoded {
            Some(Decoded::Frame(header, _)) => Some(*header),
            _ => decoder.open_frame().map(|(header, _)| header),
        };
        // It is refused at its header, before anything is held for it.
        let longest = if awaits_table { Table::max_len(directory.nranks()) } else { 0 };
        if header.is_some_and(|it| it.kind() == Kind::Table && it.payload_len() > longest) {
            return Err(Violation("a table that the job has no use for"));
        }
        channel.ack_if_due();
        Ok(match decoded {
            None => None,
            Some(Decoded::Frame(header, payload)) if header.kind() == Kind::Control => {
                Some(Frame::Control(Control::parse(&payload, directory.nranks())?))
            }
            Some(Decoded::Frame(header, payload)) => Some(Frame::Data(
                header,
                match (payload, input.owner) {
                    (Cow::Owned(whole), _) => Payload::Shared(whole.into()),
                    (Cow::Borrowed(bytes), Some(owner)) => Payload::Shared(owner.slice_ref(bytes)),
                    (Cow::Borrowed(bytes), None) => Payload::Borrowed(bytes),
                },
            )),
            Some(Decoded::Part { header, bytes, .. }) => {
                Some(Frame::Data(header, Payload::Borrowed(bytes)))
            }
            Some(Decoded::NoRoom(header)) => {
                input.bytes = &[];
                let error = memory::exhausted(header.payload_len());
                self.io.events.push_back(NetEvent::NoMemory(input.peer, error));
                None
            }
        })
    }

    fn route(&mut self, message: RouteMessage) {
        match self.router.route(&mut self.io, message) {
            Some(Arrived::Complaint(origin)) => {
                self.listener.handle_complaint(&mut self.io, Some(origin))
            }
            Some(Arrived::Answer(peer, answer)) => self.handle_answer(peer, &answer),
            None => {}
        }
    }

    /// The tree has seen `peer` say goodbye, which it does only after it has told its other peers.
    fn handle_departure(&mut self, peer: PeerId) {
        for ticket in self.connects.tickets_to(peer.rank) {
            let gone = PathFault::Gone { peer, dial: self.connect_diagnosis(ticket) };
            let error = self.io.error(gone);
            self.connects.end(&mut self.io, ticket, Err(error));
        }
        self.router.note_left(&mut self.io, peer);
    }

    fn send_through_tunnel(&mut self, link: LinkId, bytes: &[u8]) {
        let Some((peer, number)) = self.tunnels.note_sent(link, bytes.len()) else { return };
        // The message that opens it must go first.
        while let Some((peer, message)) = self.tunnels.poll_message() {
            self.send(peer, message);
        }
        let Some(sender) = self.sender(peer) else { return };
        for part in bytes.chunks(MAX_CARRIED) {
            sender.push(Header::new(Kind::Tunnel, GroupId::WORLD, number), &[part]);
        }
        sender.mark_needed();
    }

    fn with_channel(&mut self, peer: PeerId, work: impl FnOnce(&mut Channel, &mut Io)) {
        if let Some(channel) = self.router.touch(peer) {
            work(channel, &mut self.io);
        }
    }

    fn with_channel_on(&mut self, link: LinkId, work: impl FnOnce(&mut Channel, &mut Io)) {
        if let Some(Owner::Channel(peer)) = self.io.owner(link) {
            self.with_channel(peer, work);
        }
    }

    fn step_dial(&mut self, peer: PeerId, input: impl FnOnce(&mut Dial, &mut Io) -> Verdict) {
        self.with_channel(peer, |channel, io| {
            if let Some(verdict) = channel.dial_mut().map(|dial| input(dial, io)) {
                channel.apply(io, verdict);
            }
        });
    }

    fn step_dial_on(&mut self, link: LinkId, input: impl FnOnce(&mut Dial, &mut Io) -> Verdict) {
        match self.io.owner(link) {
            Some(Owner::Channel(peer)) => self.step_dial(peer, input),
            _ => self.connects.step(&mut self.io, &mut self.tunnels, link, input),
        }
    }
}

impl Peer<'_> {
    pub(super) fn is_open(self) -> bool {
        self.0.is_open()
    }

    pub(super) fn is_closed(self) -> bool {
        self.0.is_closed()
    }

    pub(super) fn is_local(self) -> bool {
        self.0.is_local()
    }

    pub(super) fn is_in_tree(self) -> bool {
        self.0.is_in_tree()
    }

    /// Whether it has a route, or has had one.
    pub(super) fn is_established(self) -> bool {
        !self.0.is_new()
    }

    /// Whether anything has come on it.
    pub(super) fn was_heard(self) -> bool {
        self.0.was_heard()
    }

    /// The peer that relays for it, if any does.
    pub(super) fn relay(self) -> Option<PeerId> {
        if let Some(Outlet::Hop(hop)) = self.0.outlet() { Some(hop) } else { None }
    }

    /// The offset up to which the peer's host is known to have our bytes.
    pub(super) fn delivered(self) -> u64 {
        self.0.delivered()
    }

    /// Whether the peer's host has all that we have queued.
    pub(super) fn has_delivered_all(self) -> bool {
        self.0.delivered() >= self.0.end()
    }
}
