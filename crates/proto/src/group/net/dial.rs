//! The search for a route to one peer, and the verdict on a peer whose link has ended.
//!
//! The socket layer retries a dial until it is closed, or until NCCL_SOCKET_RETRY_CNT is used up.
//! This decides what a dial that keeps
//! failing means: it asks the tree about the peer, and then relays, waits on, or gives the peer up.

use std::time::{Duration, Instant};

use super::io::{Io, NetEvent, Owner};
use super::route::{next_hop, relay_hop};
use crate::clock::tick;
use crate::group::fault::{Ending, PathFault};
use crate::group::ids::{LinkId, PeerId};
use crate::group::machine::{Action, DialState, RootFacts, Segments, Target};
use crate::group::timer::NetTimer;
use crate::group::timer::timeouts::*;
use crate::group::wire::{Answer, Contact, RouteMessage};
use crate::judge::{ListenerReport, Outcome, PathEvidence};
use crate::{Cause, Error, SocketType};

pub(super) struct Dial {
    peer: PeerId,
    socket_type: SocketType,
    is_local: bool,
    reason: Reason,
    timer: NetTimer,
    /// `None` if there is nothing to dial, so that only the peer can make a link.
    link: Option<LinkId>,
    segments: Segments,
    /// The driver has held it back, for the peer's own dial.
    is_held: bool,
    started: Instant,
    seen: Option<Box<DialState>>,
    refused_since: Option<Instant>,
    tree: TreeView,
}

/// Why a route is wanted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reason {
    FirstUse,
    /// The channel's last link has ended.
    Broken(Break),
    /// Its link is still open, and carries nothing.
    Silent,
    /// A rank that relayed for it has gone.
    RelayLost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Break {
    pub ending: Ending,
    pub in_tree: bool,
    pub was_mid_frame: bool,
    pub was_unheard: bool,
}

/// What the tree has been asked about the peer, and has said.
#[derive(Default)]
struct TreeView {
    /// `None` until it has answered.
    is_alive: Option<bool>,
    has_been_asked: bool,
    /// When to tell the peer next that we cannot dial it.
    next_complaint: Option<Instant>,
    /// When it first answered a complaint, and what its listener last saw.
    listening: Option<(Instant, ListenerReport)>,
    moved_to: Option<u16>,
}

pub(super) enum Verdict {
    Wait,
    /// The peer lives and cannot be dialled, so use this hop.
    Relay(PeerId),
    /// It is not there, and may have left in good order.
    Gone(Error),
    Dead(Error),
    /// Nothing more will be tried.
    Failed(Error),
}

/// What the attempts so far add up to.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Silent,
    /// A listener has taken the connection, and has not replied.
    Mute,
    /// The peer's kernel, or something in its place, says that nobody listens.
    Refused,
    /// Something that is not the peer has taken the connection.
    Usurped,
    /// Any other error.
    Blocked,
    NothingToTry,
}

impl Dial {
    /// Starts to dial `peer`, if it can be dialled.
    pub(super) fn start(
        io: &mut Io,
        (peer, is_local): (PeerId, bool),
        socket_type: SocketType,
        reason: Reason,
        segments: Segments,
    ) -> Self {
        let mut dial = Self {
            peer,
            socket_type,
            is_local,
            reason,
            timer: NetTimer::Dial(peer),
            link: None,
            segments,
            is_held: false,
            started: io.now(),
            seen: None,
            refused_since: None,
            tree: TreeView::default(),
        };
        let target = dial.target(io, reason == Reason::FirstUse);
        if socket_type != SocketType::BOOTSTRAP {
            let ticket = io.add_link(Owner::Connect);
            dial.timer = NetTimer::Connect(ticket);
            if let Some(target) = target {
                io.act(Action::Dial(ticket, Box::new(target)));
                dial.link = Some(ticket);
            }
        } else if let Some(target) = target {
            dial.link = Some(io.dial(Owner::Channel(peer), target));
        }
        io.trace(format_args!("seeks a {socket_type} route to {peer} ({reason:?})"));
        io.outages += usize::from(matches!(reason, Reason::Broken(_)));
        let is_urgent = dial.link.is_none() || matches!(reason, Reason::Broken(_));
        let first_check = if is_urgent { Duration::ZERO } else { dial.check_gap(io) };
        io.timers.set_after(dial.timer, first_check);
        dial
    }

    pub(super) fn peer(&self) -> PeerId {
        self.peer
    }

    pub(super) fn socket_type(&self) -> SocketType {
        self.socket_type
    }

    pub(super) fn timer(&self) -> NetTimer {
        self.timer
    }

    pub(super) fn link(&self) -> Option<LinkId> {
        self.link
    }

    pub(super) fn reason(&self) -> Reason {
        self.reason
    }

    pub(super) fn age(&self, io: &Io) -> Duration {
        io.now() - self.started
    }

    pub(super) fn is_failing(&self, io: &Io) -> bool {
        let is_path =
            matches!(self.status(), Status::Silent | Status::Blocked | Status::NothingToTry);
        is_path && !self.is_local && self.age(io) >= self.failing_after(io)
    }

    /// The peer that could stand in for the dial. A caller's connection can ride any channel, even
    /// one that goes straight to its peer.
    pub(super) fn relay(&self, io: &Io) -> Option<PeerId> {
        match self.socket_type {
            _ if self.is_local => None,
            SocketType::BOOTSTRAP => relay_hop(&io.directory, self.peer),
            _ => next_hop(&io.directory, self.peer),
        }
    }

    /// Ends the search. Its link, if it has one, is the caller's to keep or to close.
    pub(super) fn stop(&self, io: &mut Io) {
        io.timers.stop(self.timer);
        io.outages -= usize::from(matches!(self.reason, Reason::Broken(_)));
    }

    /// Notes where the dial has connected, and reports a port that had to be given up for it.
    pub(super) fn note_connected(&self, io: &mut Io, address: Option<std::net::SocketAddr>) {
        let Some(address) = address.filter(|_| self.peer != PeerId::ROOT) else { return };
        io.hosts.reached_at.insert(io.host_of(self.peer), address.ip());
        if self.tree.moved_to == Some(address.port())
            && let Some(trouble) = self.trouble(io)
        {
            io.hosts.moved_ports.insert(self.peer.rank, address.port());
            io.report(PathFault::PortMoved { peer: self.peer, port: address.port(), trouble });
        }
    }

    pub(super) fn hold(&mut self, io: &mut Io) -> Verdict {
        self.is_held = true;
        io.timers.set_after(self.timer, GIVE_WAY);
        Verdict::Wait
    }

    pub(super) fn handle_timer(&mut self, io: &mut Io) -> Verdict {
        let is_over = self.seen.as_ref().is_some_and(|seen| seen.is_over);
        let Some(link) = self.link.filter(|_| !is_over) else { return self.decide(io) };
        if std::mem::take(&mut self.is_held) {
            self.started = io.now();
            if let Some(target) = self.target(io, false) {
                io.act(Action::Dial(link, Box::new(target)));
            }
        } else {
            io.act(Action::InspectDial(link));
        }
        io.timers.set_after(self.timer, self.check_gap(io));
        Verdict::Wait
    }

    pub(super) fn handle_state(&mut self, io: &mut Io, state: Box<DialState>) -> Verdict {
        self.seen = Some(state);
        match self.status() {
            Status::Refused | Status::Usurped => _ = self.refused_since.get_or_insert(io.now()),
            _ => self.refused_since = None,
        }
        self.decide(io)
    }

    pub(super) fn handle_answer(&mut self, io: &mut Io, answer: &Answer) -> Verdict {
        self.tree.is_alive = Some(matches!(answer, Answer::Alive | Answer::Listening { .. }));
        if let Answer::Listening { report, moved_to } = *answer {
            let first = self.tree.listening.map_or(io.now(), |(first, _)| first);
            if self.tree.listening.replace((first, report)).is_none() {
                self.tree.next_complaint = Some(first + DETOUR);
            }
            self.tree.moved_to = moved_to;
            if let (Some(link), Some(port), Some(mut target)) =
                (self.link, moved_to, self.target(io, false))
                && let Target::Rank { contact, .. } = &mut target
            {
                contact.port = port;
                io.act(Action::AddTarget(link, Box::new(target)));
            }
        }
        self.decide(io)
    }

    /// What is wrong so far, unless the dial is young or its peer only slow.
    pub(super) fn trouble(&self, io: &Io) -> Option<Error> {
        let is_young = self.status() == Status::Mute && self.age(io) < self.failing_after(io);
        // A Unix socket has no path, and the verdict on its peer is about to come.
        let is_pending = self.is_local && self.reason != Reason::FirstUse;
        if is_young || is_pending || self.seen.is_none() && self.link.is_some() {
            return None;
        }
        Some(self.diagnosis(io))
    }

    /// The best that can be said, however little has been seen.
    pub(super) fn diagnosis(&self, io: &Io) -> Error {
        let dial = io.error(PathFault::Dial {
            peer: self.peer,
            socket_type: self.socket_type,
            elapsed: self.age(io),
            state: self.seen.as_deref(),
            listener: self.tree.listening.map(|(_, report)| report),
            moved_to: self.tree.moved_to,
        });
        match self.reason {
            Reason::FirstUse | Reason::Silent => dial,
            Reason::RelayLost => dial.with_note("the rank that relayed between the two has gone"),
            // The path works, and the peer is stopped.
            Reason::Broken(_) if dial.cause == Cause::PeerStalled => dial,
            // The wait that asks has ended just before the verdict was due.
            Reason::Broken(Break { ending: ending @ Ending::Closed, was_unheard, .. })
                if self.status() == Status::Refused =>
            {
                io.error(PathFault::Exited { peer: self.peer, ending, was_unheard })
            }
            Reason::Broken(Break { ending, .. }) => {
                io.error(PathFault::NotResumed { peer: self.peer, ending, dial: Some(dial) })
            }
        }
    }

    fn decide(&mut self, io: &mut Io) -> Verdict {
        let mut next_check = io.now() + self.check_gap(io);
        let mut is_due = |time: Instant, now: Instant| {
            if time > now {
                next_check = next_check.min(time);
            }
            time <= now
        };
        let now = io.now();
        self.try_root_at_home(io);
        if self.is_denied() {
            return Verdict::Failed(self.diagnosis(io));
        }
        if self.gone_at(io).is_some_and(|time| is_due(time, now)) {
            return self.verdict_on_peer(io);
        }
        let is_failing = is_due(self.started + self.failing_after(io), now);
        if is_failing && is_due(self.tree.next_complaint.unwrap_or(now), now) {
            self.tree.next_complaint = Some(now + DIAL_CHECK);
            self.ask(io, true);
        } else if !self.tree.has_been_asked && self.suspects_exit() {
            self.ask(io, false);
        }
        // A peer that has no descriptor for the connection has none for a relayed one either.
        let is_starved = self.tree.listening.is_some_and(|(_, report)| report.starved_at.is_some());
        let hop =
            self.relay(io).filter(|_| !is_starved || self.socket_type == SocketType::BOOTSTRAP);
        let has_no_hope = self.status() == Status::NothingToTry && self.tree.is_alive == Some(true);
        let verdict = match (hop, self.tree.listening) {
            (Some(hop), _) if has_no_hope => Verdict::Relay(hop),
            (Some(hop), Some((first, _)))
                if self.tree.is_alive == Some(true) && is_due(first + 2 * DETOUR, now) =>
            {
                Verdict::Relay(hop)
            }
            _ if self.has_failed(io, hop.is_some()) => Verdict::Failed(self.diagnosis(io)),
            _ => Verdict::Wait,
        };
        io.timers.set(self.timer, next_check);
        verdict
    }

    /// On the root's own host, its address may lead elsewhere or nowhere, as behind NAT. So a dial
    /// that keeps failing there also tries the addresses that mean this host.
    fn try_root_at_home(&self, io: &mut Io) {
        let (Some(link), Some(seen)) = (self.link, &self.seen) else { return };
        let Some(RootFacts { starter: Some(_), is_here, .. }) = &seen.root else { return };
        let cause = seen.evidence.cause();
        // A reset from our own link is another host's, where a second rank 0 may be about to start.
        let is_next_door = cause == Some(Cause::Refused)
            && seen.evidence.paths.iter().all(|it| it.gateway.is_none());
        let is_here = is_here.unwrap_or_else(|| io.directory.has_rank_zero_here());
        if is_here && !is_next_door && self.age(io) >= DIAL_CHECK {
            let is_unresolved = cause == Some(Cause::NameUnresolved);
            io.act(Action::AddTarget(link, Box::new(Target::RootAtHome { is_unresolved })));
        }
    }

    /// When the peer counts as gone, if things stay as they are.
    fn gone_at(&self, io: &Io) -> Option<Instant> {
        let status = self.status();
        if self.tree.is_alive == Some(true) && !(self.is_local && self.link.is_none()) {
            return None;
        }
        let refused_for_long = match self.refused_since {
            Some(since) if self.is_local => Some(since),
            _ if self.is_behind_firewall(io) => None,
            since => since.map(|since| since + RESET_AND_REFUSED),
        };
        let broken = match self.reason {
            Reason::Broken(broken) => broken,
            // A root listens only while it knows that a link has ended.
            Reason::Silent => return refused_for_long.filter(|_| self.peer != PeerId::ROOT),

            Reason::FirstUse | Reason::RelayLost => {
                // Another peer's disconnect is still unexplained, and may be the real cause.
                let wait = if io.outages > 0 { DIAL_CHECK } else { Duration::ZERO };
                return refused_for_long
                    .filter(|_| self.tree.is_alive.is_some())
                    .map(|at| at + wait);
            }
        };
        let await_cause = match broken {
            Break { in_tree: true, was_mid_frame: false, .. } => Duration::ZERO,
            Break { in_tree: true, .. } => AWAIT_CAUSE / 2,
            _ if io.is_joining() => Duration::ZERO,
            // The peer may have failed and gone before it read our proof, with no link to say why on.
            Break { was_unheard: true, .. }
                if self.tree.is_alive.is_none() && !io.world_has_failed =>
            {
                io.patience.timeout.map_or(AWAIT_TREE, |timeout| AWAIT_TREE.min(timeout / 2))
            }
            _ => AWAIT_CAUSE,
        };
        let is_root = io.directory.me().id == PeerId::ROOT;
        let gone_at = match (broken.ending, status) {
            _ if self.is_local => self.started,
            (_, Status::Mute) => return None,
            (Ending::Closed, Status::Refused) if refused_for_long.is_some() => {
                self.started + CLOSED_AND_REFUSED
            }
            (_, Status::Refused | Status::Usurped) if refused_for_long.is_some() => {
                refused_for_long?
            }
            (Ending::Closed, _) => self.started + AWAIT_REDIAL,
            (Ending::Reset(_) | Ending::Dropped, _) if is_root => self.started + AWAIT_LATE_REDIAL,
            (Ending::Reset(_) | Ending::Dropped, _) => return None,
        };
        Some(gone_at.max(self.started + await_cause))
    }

    /// Whether dials to the peer's host have failed while it lived, so that a refusal says nothing.
    fn is_behind_firewall(&self, io: &Io) -> bool {
        if self.peer == PeerId::ROOT || io.hosts.reached_at.contains_key(&io.host_of(self.peer)) {
            return false;
        }
        let host = io.host_of(self.peer);
        self.reason == Reason::RelayLost
            || io.hosts.relayed.contains(&host)
            || io.directory.table().is_some_and(|table| table.is_on_root(host))
    }

    fn verdict_on_peer(&self, io: &Io) -> Verdict {
        let peer = self.peer;
        let (ending, was_unheard) = match self.reason {
            // The root dials nobody, so after a reset it cannot tell a death from a lost path.
            Reason::Broken(Break { ending: Ending::Reset(_) | Ending::Dropped, .. })
                if io.directory.me().id == PeerId::ROOT =>
            {
                return Verdict::Dead(self.diagnosis(io));
            }
            Reason::Broken(broken) => (broken.ending, broken.was_unheard),
            Reason::Silent => (Ending::Dropped, false),
            Reason::FirstUse | Reason::RelayLost => {
                let dial = Some(self.diagnosis(io));
                return Verdict::Gone(io.error(PathFault::Gone { peer, dial }));
            }
        };
        Verdict::Dead(io.error(PathFault::Exited { peer, ending, was_unheard }))
    }

    /// Whether a first dial has nothing left to try, and no relay can stand in.
    fn has_failed(&self, io: &Io, may_relay: bool) -> bool {
        // During the join the root finds another way, unless it is the root that we cannot dial.
        let awaits_help = match io.is_joining() {
            true => self.peer != PeerId::ROOT,
            false => may_relay && self.tree.is_alive.is_none(),
        };
        let is_first = matches!(self.reason, Reason::FirstUse | Reason::RelayLost);
        is_first && self.status() == Status::NothingToTry && !awaits_help
    }

    /// Whether the peer itself has refused us, for a reason that no other route would change.
    fn is_denied(&self) -> bool {
        self.seen.as_ref().is_some_and(|seen| {
            let cause = seen.evidence.cause();
            seen.is_over
                && matches!(
                    cause,
                    Some(Cause::WrongType | Cause::WrongVersion | Cause::SettingsMismatch)
                )
        })
    }

    fn suspects_exit(&self) -> bool {
        self.refused_since.is_some() || matches!(self.reason, Reason::Broken(_))
    }

    /// From what age on the dial counts as failing.
    fn failing_after(&self, io: &Io) -> Duration {
        match self.status() {
            Status::NothingToTry => Duration::ZERO,
            Status::Mute => io.patience.timeout.map_or(SLOW_PEER, |it| SLOW_PEER.min(it / 3)),
            Status::Silent => DIAL_CHECK,
            Status::Refused | Status::Usurped | Status::Blocked => RESET_BURST,
        }
    }

    fn check_gap(&self, io: &Io) -> Duration {
        match self.reason {
            Reason::Broken(_) if self.age(io) < DIAL_CHECK => QUICK_DIAL_CHECK,
            // A short timeout must still end with a diagnosis.
            _ => DIAL_CHECK.min(tick(io.patience.timeout)),
        }
    }

    fn ask(&mut self, io: &mut Io, cannot_dial: bool) {
        self.tree.has_been_asked = true;
        if !io.is_joining() && self.peer != PeerId::ROOT {
            let (origin, target) = (io.directory.rank(), self.peer.rank);
            let cannot_dial = cannot_dial && !self.is_local;
            io.routed.push_back(RouteMessage::Ask { origin, target, cannot_dial });
        } else if cannot_dial && self.reason == Reason::FirstUse {
            io.events.push_back(NetEvent::Unreachable(self.peer, self.diagnosis(io)));
        }
    }

    fn status(&self) -> Status {
        let Some(seen) = &self.seen else {
            return if self.link.is_some() { Status::Silent } else { Status::NothingToTry };
        };
        let was_hung_up_on = seen.evidence.paths.iter().any(|path| {
            matches!(path.outcome, Some(Outcome::Closed | Outcome::Foreign(_) | Outcome::Echo))
        });
        // The first address is the one that has worked, and the others may be silent for good.
        let is_refused = seen.evidence.cause() == Some(Cause::Refused)
            || seen.evidence.paths.first().is_some_and(PathEvidence::is_refused);
        let is_still_refused = seen.evidence.paths.iter().any(PathEvidence::is_refused);
        match seen.evidence.cause() {
            _ if seen.is_over => Status::NothingToTry,
            _ if is_refused && is_still_refused && !seen.awaits_reply => Status::Refused,
            // A proxy takes each connection, and hangs up when it cannot reach the peer.
            _ if was_hung_up_on => Status::Usurped,
            _ if seen.awaits_reply => Status::Mute,
            Some(Cause::WrongJob) => Status::Usurped,
            Some(Cause::NoAnswer | Cause::HostAbsent | Cause::Refused) | None => Status::Silent,
            Some(_) => Status::Blocked,
        }
    }

    fn target(&self, io: &Io, gives_way: bool) -> Option<Target> {
        let Self { is_local, socket_type, segments, .. } = *self;
        if self.peer == PeerId::ROOT {
            return Some(Target::Root(io.directory.root(), segments));
        }
        // The root dials nobody, and a Unix socket ends only with its process.
        if io.directory.me().id == PeerId::ROOT || is_local && self.reason != Reason::FirstUse {
            return None;
        }
        let mut contact = io.directory.contact(self.peer)?;
        if !is_local {
            let is_given_up = io.has_given_up_dialling(self.peer);
            if !contact.is_dialable() || is_given_up && self.reason == Reason::FirstUse {
                return None;
            }
            choose_addresses(io, &mut contact);
        }
        let gives_way = gives_way && socket_type == SocketType::BOOTSTRAP;
        Some(Target::Rank { contact, is_local, socket_type, gives_way, segments })
    }
}

/// Puts what has worked first, and leaves out the addresses that would lead back to this host.
fn choose_addresses(io: &Io, contact: &mut Contact) {
    contact.port = io.hosts.moved_ports.get(&contact.id.rank).copied().unwrap_or(contact.port);
    if contact.addresses.len() < 2 {
        return;
    }
    let own = io.directory.own_addresses();
    if contact.addresses.iter().any(|ip| !own.contains(ip)) {
        contact.addresses.retain(|ip| !own.contains(ip));
    }
    let worked = io.hosts.reached_at.get(&io.host_of(contact.id));
    contact.addresses.sort_by_key(|ip| Some(ip) != worked);
}
