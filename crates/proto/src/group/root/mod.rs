//! The root: it tells each host's leader whom to attach to, repeats a verdict to latecomers, and
//! relays between leaders that cannot dial each other.

mod placement;

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use bytes::Bytes;

use self::placement::{Place, Placement};
use super::directory::Directory;
use super::fault::{CallFault, Fault, JoinFault};
use super::ids::{GroupId, LinkId, Map, PeerId};
use super::limits::{MAX_ADDRESSES, MAX_RANKS};
use super::machine::{Action, Machine, Report};
use super::net::{Net, NetEvent, Patience};
use super::timer::Timer;
use super::timer::timeouts::{HURRY, LATECOMERS, UNUSED_ROOT};
use super::wire::*;
use crate::error::Party;
use crate::{Cause, Error};

/// What a root starts with.
#[derive(Clone, Copy, Debug)]
pub struct RootSetup {
    /// It is at a fixed address, and a rank's join owns it. No rank is released until it has stopped
    /// listening, so that the next join can use the address. Otherwise it is that of a unique id.
    pub is_fixed: bool,
    /// How long a join may wait.
    pub timeout: Option<Duration>,
}

/// The state machine of the root. It keeps a channel only to the top, to leaders on their way in,
/// and to those that it relays for. Drive it as a [`Machine`] until it [is over](Self::is_over).
pub struct Root {
    net: Net,
    is_fixed: bool,
    /// After the join, it has taken its fixed address back.
    listens_again: bool,
    phase: Phase,
    placement: Placement,
    /// Where the callers that have not registered come from.
    sources: Map<PeerId, IpAddr>,
    /// The leaders that wait to hear what the top's listener sees.
    askers: Vec<PeerId>,
}

enum Phase {
    Matching,
    /// It repeats this verdict.
    Failed(Error),
    /// The join has succeeded, and the root lasts for as long as any leader needs it.
    Relaying,
    Over,
}

impl Root {
    /// A root that nobody has called yet.
    pub fn new(setup: RootSetup, now: Instant) -> Self {
        let RootSetup { is_fixed, timeout } = setup;
        let directory =
            Directory::new(Contact { id: PeerId::ROOT, ..Contact::default() }, MAX_RANKS);
        let mut net = Net::new(directory, Patience { timeout, link_timeout: Duration::MAX }, now);
        if let (Some(timeout), false) = (timeout, is_fixed) {
            net.timers_mut().set_after(Timer::RootLifetime, timeout.max(UNUSED_ROOT));
        }
        Self {
            net,
            is_fixed,
            listens_again: false,
            phase: Phase::Matching,
            placement: Placement::default(),
            sources: Map::default(),
            askers: Vec::new(),
        }
    }

    /// Whether it has no more to do. The driver then drops its listener and its links.
    pub fn is_over(&self) -> bool {
        match self.phase {
            Phase::Relaying => self.net.peers().next().is_none() && !self.net.has_links(),
            Phase::Over => true,
            Phase::Matching | Phase::Failed(_) => false,
        }
    }

    /// Ends the join with this verdict or, after the join, passes it to the leaders that it relays for.
    pub fn fail(&mut self, verdict: Error) {
        if matches!(self.phase, Phase::Relaying) {
            self.broadcast(&fail_message(&verdict));
        }
        if !matches!(self.phase, Phase::Matching) {
            return;
        }
        self.net.trace(format_args!("the join fails: {}", verdict.summary));
        self.broadcast(&fail_message(&verdict));
        self.phase = Phase::Failed(verdict);
        if !self.is_fixed {
            let linger = self.net.patience().timeout.unwrap_or(UNUSED_ROOT);
            self.net.timers_mut().set_after(Timer::RootLifetime, linger);
        }
    }

    /// The `owner`, whose process this is, has left the job, after this `failure` if it had one. A root
    /// that relays then stays until the other ranks have left too, for at most the timeout.
    pub fn handle_owner_left(&mut self, owner: u32, failure: Option<&Error>) {
        if let (Some(failure), Phase::Matching) = (failure, &self.phase) {
            self.fail(failure.clone());
        }
        // These come long before any deadline, when other ranks may have yet to start.
        let is_early = |verdict: &Error| match verdict.cause {
            Cause::Aborted => !verdict.ranks.contains(owner),
            cause => {
                matches!(
                    cause,
                    Cause::DuplicateRank
                        | Cause::SettingsMismatch
                        | Cause::SizeMismatch
                        | Cause::PeerExited
                )
            }
        };
        let linger = match (&self.phase, failure) {
            (Phase::Relaying, None) => self.net.patience().timeout.unwrap_or(Duration::MAX),
            (Phase::Relaying, Some(_)) => LATECOMERS,
            (Phase::Failed(_), _) if !self.is_fixed => return,
            (Phase::Failed(verdict), _) if is_early(verdict) => LATECOMERS,
            _ if self.net.has_links() => HURRY,
            _ => Duration::ZERO,
        };
        self.net.timers_mut().set_after(Timer::RootLifetime, linger);
    }

    fn drain_events(&mut self) {
        while let Some(event) = self.net.poll_event() {
            match event {
                NetEvent::Opened(peer) => match &self.phase {
                    Phase::Failed(verdict) => {
                        _ = self.net.send_if_open(peer, &fail_message(verdict))
                    }
                    // This leader belongs to the next join.
                    Phase::Relaying if self.is_fixed => {
                        self.net.send_if_open(peer, &RootMessage::Closed.into());
                    }
                    Phase::Relaying => self.turn_away(peer),
                    Phase::Matching | Phase::Over => {}
                },
                NetEvent::Left(peer) | NetEvent::Gone(peer, _) => {
                    self.placement.note_attached(peer)
                }
                NetEvent::Lost { peer, error, .. } | NetEvent::NoMemory(peer, error) => {
                    self.lose(peer, error)
                }
                NetEvent::Violation(peer, violation) => {
                    self.lose(peer, self.error(CallFault::Violation(peer, violation)))
                }
                _ => {}
            }
        }
        self.listen_during_outage();
    }

    /// The next join may want a fixed address, so it is held only while a leader needs to dial it.
    fn listen_during_outage(&mut self) {
        let must_listen =
            self.is_fixed && matches!(self.phase, Phase::Relaying) && self.net.has_outage();
        if std::mem::replace(&mut self.listens_again, must_listen) != must_listen {
            self.net.act(if must_listen { Action::ListenAgain } else { Action::StopListening });
        }
    }

    fn handle_frame(&mut self, from: PeerId, frame: Frame) -> Result<(), Violation> {
        let Some(frame) = self.net.handle_frame(from, frame)? else { return Ok(()) };
        let is_top = self.placement.top() == Some(from);
        let message = match frame {
            _ if !matches!(self.phase, Phase::Matching) => return Ok(()),
            Frame::Control(Control::Root(message)) => message,
            Frame::Control(Control::Group(GroupMessage::Fail { error, .. })) => {
                self.fail(error);
                return Ok(());
            }
            _ => return Err(NOT_FOR_ROOT),
        };
        match message {
            RootMessage::Register(contact, root_address) => {
                return self.register(from, contact, root_address);
            }
            RootMessage::Unreachable(trouble) => {
                let place = self.placement.reassign(from).ok_or(NOT_FOR_ROOT)?;
                self.tell_top(RootMessage::Unreachable(trouble));
                self.assign(from, place);
            }
            RootMessage::Relaying => self.placement.note_relaying(from),
            RootMessage::TopAnswers(answer) if is_top => {
                let answer = RootMessage::TopAnswers(answer).into();
                for asker in std::mem::take(&mut self.askers) {
                    self.net.send_if_open(asker, &answer);
                }
            }
            RootMessage::Done if is_top => self.end_join(),
            _ => return Err(NOT_FOR_ROOT),
        }
        Ok(())
    }

    fn register(
        &mut self,
        from: PeerId,
        contact: Contact,
        root_address: Option<IpAddr>,
    ) -> Result<(), Violation> {
        let is_valid = contact.id == from && contact.addresses.len() <= MAX_ADDRESSES;
        if !is_valid || self.placement.has(from) || self.placement.len() >= MAX_RANKS as usize {
            return Err(NOT_FOR_ROOT);
        }
        // A join that has begun ends by its ranks' own deadlines.
        if !self.is_fixed {
            self.net.timers_mut().stop(Timer::RootLifetime);
        }
        self.net.directory_mut().add_neighbour(contact.clone());
        let (place, seen_at) =
            self.placement.register(contact, root_address, self.sources.remove(&from));
        if let Some(ip) = seen_at {
            self.net.send_if_open(from, &RootMessage::SeenAt(ip).into());
        }
        self.assign(from, place);
        Ok(())
    }

    fn assign(&mut self, leader: PeerId, place: Place) {
        let message = match place {
            Place::Top => RootMessage::Top { await_close: self.is_fixed },
            Place::Under(parent) => RootMessage::Attach(parent),
            Place::RelayedUnder(parent) => RootMessage::Relay(parent),
            Place::AskTop => {
                self.askers.push(leader);
                return self.tell_top(RootMessage::AskTop);
            }
        };
        self.net.trace(format_args!("tells {leader}: {message:?}"));
        self.net.send_if_open(leader, &message.into());
    }

    fn tell_top(&mut self, message: RootMessage) {
        if let Some(top) = self.placement.top() {
            self.net.send_if_open(top, &message.into());
        }
    }

    fn end_join(&mut self) {
        self.phase = Phase::Relaying;
        self.net.directory_mut().end_join();
        let top = self.placement.top();
        if self.is_fixed || !top.is_some_and(|top| self.placement.is_on_root(top)) {
            self.net.act(Action::StopListening);
        }
        for peer in self.net.peers().map(|(peer, _)| peer).collect::<Vec<_>>() {
            let stays = self.placement.is_on_root(peer);
            if self.is_fixed && (stays || Some(peer) == top) {
                self.net.send_if_open(peer, &RootMessage::Closed.into());
            }
            match (stays, Some(peer) == top) {
                (true, _) => self.net.keep_alive(peer),
                (false, true) => self.net.close(peer, None),
                (false, false) => self.turn_away(peer),
            }
        }
    }

    /// Every rank is in, so whoever still waits for us claims a rank that is taken. A leader that
    /// has attached takes no notice.
    fn turn_away(&mut self, peer: PeerId) {
        let first = Party { rank: Some(peer.rank), ..Party::default() };
        let error = self
            .error(JoinFault::DuplicateRank { first, second: self.net.directory().party_of(peer) });
        self.net.send_if_open(peer, &fail_message(&error));
        self.net.close(peer, None);
    }

    fn lose(&mut self, peer: PeerId, error: Error) {
        if !matches!(self.phase, Phase::Relaying) {
            self.fail(error.clone());
        }
        self.net.close(peer, Some(&error));
        if let Phase::Relaying = self.phase {
            self.broadcast(&RouteMessage::Lost(peer, error).into());
        }
    }

    fn broadcast(&mut self, control: &Control) {
        for peer in self.net.peers().map(|(peer, _)| peer).collect::<Vec<_>>() {
            self.net.send_if_open(peer, control);
        }
    }

    fn error(&self, fault: impl Fault) -> Error {
        fault.into_error(self.net.directory())
    }
}

const NOT_FOR_ROOT: Violation = Violation("what no rank sends to the root");

fn fail_message(verdict: &Error) -> Control {
    GroupMessage::Fail { group: GroupId::WORLD, error: verdict.clone(), dead: None }.into()
}

impl Machine for Root {
    fn set_time(&mut self, now: Instant) {
        self.net.timers_mut().set_time(now);
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.net.timers().next()
    }

    fn handle_timeout(&mut self) -> bool {
        match self.net.timers_mut().pop_due() {
            Some(Timer::Net(timer)) => self.net.handle_timer(timer),
            Some(_) => self.phase = Phase::Over,
            None => return false,
        }
        self.drain_events();
        true
    }

    fn handle_accept(&mut self, caller: PeerId, address: Option<SocketAddr>) -> LinkId {
        if let (Some(address), false) = (address, self.placement.has(caller)) {
            self.sources.insert(caller, address.ip());
        }
        let link = self.net.handle_accept(caller, address);
        self.drain_events();
        link
    }

    fn handle_bytes(&mut self, link: LinkId, bytes: &[u8], owner: Option<&Bytes>) {
        let mut input = self.net.read(link, bytes, owner);
        while let Some((from, frame)) = self.net.next_frame(&mut input) {
            if let Err(violation) = self.handle_frame(from, frame) {
                self.lose(from, self.error(CallFault::Violation(from, violation)));
            }
            self.drain_events();
        }
        self.drain_events();
    }

    fn handle_report(&mut self, report: Report) {
        match report {
            // Only a rank that has proven the key is refused for this, and it does not retry.
            Report::Finding(finding)
                if finding.cause == Cause::SettingsMismatch
                    && matches!(self.phase, Phase::Matching) =>
            {
                self.fail(finding)
            }
            report => self.net.handle_report(report),
        }
        self.drain_events();
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.net.poll_action()
    }

    fn poll_writable(&mut self) -> Option<LinkId> {
        self.net.poll_writable()
    }

    fn transmit(&mut self, link: LinkId, write: &mut dyn FnMut(&[IoSlice]) -> usize) {
        self.net.transmit(link, write);
    }
}
