//! A rank's listeners, and what it tells a rank that cannot reach them.

use std::time::{Duration, Instant};

use rankwire_proto::error::Phase;
use rankwire_proto::group::{Answer, Machine, PeerId, Target};
use rankwire_proto::judge::counted;
use rankwire_proto::{Cause, Error, Result, SocketType};
use rankwire_socket::{Connection, Event, Listener, Poller, Strangers};
use slab::Slab;

use super::core::{Core, Key};
use super::liveness::SIDE;
use super::venue::Venue;
use crate::config::Setting;
use crate::root::AFTER_THE_JOIN;

/// How many more ports a rank opens for callers that cannot reach its first.
const MAX_MOVES: usize = 3;
/// How long callers get to try one such port before there is another.
const MOVE_EVERY: Duration = Duration::from_secs(3);
/// How long a join may lack descriptors, which the application may be about to free.
const STARVED: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Listeners {
    open: Slab<Listener>,
    /// The name that this host's ranks meet at, while we lead a join.
    host_name: Option<usize>,
    /// The name that we hold meanwhile for ranks whose keys differ.
    public_name: Option<usize>,
    is_public_name_taken: bool,
    unix: usize,
    tcp: Option<usize>,
    device: Option<usize>,
    /// The ports opened since, each with when.
    moves: Vec<(u16, Instant)>,
    /// Who waits for the probe to end.
    askers: Vec<Option<u32>>,
    /// When a lack of descriptors, if it lasts, fails the join.
    starved_until: Option<Instant>,
    /// Those that were at the host's name, and when to hang up on them.
    strangers: Option<(Instant, Strangers)>,
}

impl Listeners {
    pub(super) fn open(venue: &Venue, me: PeerId, poller: &Poller) -> Result<Self> {
        let options = venue.listen_options(me);
        let mut listeners = Self::default();
        listeners.unix =
            listeners.add(Listener::bind_unix(&venue.rank_name(me), &options)?, poller)?;
        if let Some(bind) = venue.bind() {
            listeners.tcp = Some(listeners.add(venue.listen(&bind, &options)?, poller)?);
        }
        // Callers fall back on the plain listener, so this one may be missing.
        if let Some(Ok(listener)) = venue.device_bind().map(|bind| venue.listen(&bind, &options)) {
            listeners.device = Some(listeners.add(listener, poller)?);
        }
        Ok(listeners)
    }

    /// The plain listener's port and the device-bound one's, or 0 for one that is missing.
    pub(super) fn ports(&self) -> (u16, u16) {
        let port = |index: Option<usize>| index.map_or(0, |index| self.open[index].port());
        (port(self.tcp), port(self.device))
    }

    pub(super) fn add_host_name(&mut self, listener: Listener, poller: &Poller) -> Result<()> {
        self.host_name = Some(self.add(listener, poller)?);
        Ok(())
    }

    /// Ranks whose keys differ race for different host names, so each key has its leader. With no
    /// root to refuse one of them, it is this name that shows them to each other.
    pub(super) fn claim_public_name(
        &mut self,
        venue: &Venue,
        me: PeerId,
        poller: &Poller,
    ) -> Result<()> {
        let Some(name) = venue.public_name() else { return Ok(()) };
        match Listener::try_bind_unix(name, &venue.listen_options(me))? {
            Some(listener) => self.public_name = Some(self.add(listener, poller)?),
            None => self.is_public_name_taken = true,
        }
        Ok(())
    }

    pub(super) fn is_public_name_taken(&self) -> bool {
        self.is_public_name_taken
    }

    pub(super) fn close_host_name(&mut self, now: Instant) {
        // The next join's leader looks at this name as soon as it has the host's.
        if let Some(index) = self.public_name.take() {
            self.open.remove(index);
        }
        let strangers = self.host_name.take().and_then(|index| self.open.remove(index).close());
        self.strangers = strangers.map(|strangers| (now + AFTER_THE_JOIN, strangers));
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let listeners = self.open.iter().filter_map(|(_, listener)| listener.deadline());
        listeners.chain(self.starved_until).chain(self.strangers.as_ref().map(|s| s.0)).min()
    }

    pub(super) fn has_pending(&self) -> bool {
        self.open.iter().any(|(_, listener)| listener.has_pending())
    }

    fn add(&mut self, mut listener: Listener, poller: &Poller) -> Result<usize> {
        listener.register(poller, Key::Listener(self.open.vacant_key()).into())?;
        Ok(self.open.insert(listener))
    }
}

impl Core {
    /// Whether the rank that we are about to dial is part-way through dialling us.
    pub(super) fn is_calling_us(&mut self, target: &Target) -> bool {
        let (peer, index) = match target {
            Target::Root => return false,
            Target::Local(peer) => (peer.id, Some(self.listeners.unix)),
            Target::Remote(peer) => (peer.id, self.listeners.device.or(self.listeners.tcp)),
        };
        let Some(index) = index else { return false };
        self.listeners.open[index].accept_now(self.now);
        let expected = self.listeners.open[index].expects(peer.into(), SocketType::BOOTSTRAP);
        self.advance_listener(index, None);
        expected
    }

    pub(super) fn advance_due_listeners(&mut self) {
        let due = self
            .listeners
            .open
            .iter()
            .filter(|(_, l)| l.deadline().is_some_and(|due| due <= self.now));
        for index in due.map(|(index, _)| index).collect::<Vec<_>>() {
            self.advance_listener(index, None);
        }
        self.listeners.strangers.take_if(|(until, _)| *until <= self.now);
        if self.listeners.starved_until.take_if(|until| *until <= self.now).is_some() {
            self.fail_if_starved();
        }
    }

    /// Takes a finding of one of our listeners, or of our root's.
    pub(super) fn handle_finding(&mut self, finding: Error) {
        if finding.cause == Cause::FdsExhausted {
            self.listeners.starved_until.get_or_insert(self.now + STARVED);
        }
        self.journal.finding(finding);
    }

    /// The ranks that we cannot accept would otherwise be reported as missing.
    fn fail_if_starved(&mut self) {
        let Some(mut error) = Poller::new().err().filter(|_| self.node.is_joining()) else {
            return;
        };
        let me = self.node.local_party();
        error.summary = format!("{me} cannot accept the ranks that call it");
        let links = counted(self.wires.connections().count() as u64, "link");
        let need = format!("it has {links}; a host's leader needs one to each rank of its host");
        let ranks = me.rank.into_iter().collect();
        self.fail_join(
            error.with_note(need).with_ranks(ranks).with_local(me).with_phase(Phase::Join),
        );
    }

    pub(super) fn advance_listener(&mut self, index: usize, event: Option<&Event>) {
        let Some(listener) = self.listeners.open.get_mut(index) else { return };
        listener.advance(event, self.now);
        while let Some(connection) = self.listeners.open[index].take_connection() {
            self.accept(connection);
        }
        while let Some(finding) = self.listeners.open[index].take_finding() {
            self.handle_finding(finding);
        }
        self.answer_askers();
    }

    fn accept(&mut self, mut connection: Connection) {
        if connection.socket_type() == SIDE {
            return self.accept_side(connection);
        }
        if connection.socket_type() != SocketType::BOOTSTRAP {
            return self.services.accept(connection);
        }
        let link = self.node.handle_accept(connection.peer_id().into());
        match connection.register(&self.poller, Key::Link(link).into()) {
            Ok(()) => self.add_wire(link, connection),
            Err(error) => self.node.handle_end(link, Some(error)),
        }
    }

    /// A rank cannot dial us. Before answering, see whether this host itself can.
    pub(super) fn handle_asked(&mut self, asker: Option<u32>) {
        let me = self.node.contact();
        let in_table = match self.node.target(me.id.rank) {
            Some(Target::Local(contact)) => contact.addresses.first().copied(),
            _ => None,
        };
        let is_translated = self.venue.settings.given(Setting::Advertise).is_some();
        let ip = me.addresses.first().copied().or(in_table).filter(|_| !is_translated);
        let Some(index) = self.listeners.tcp else { return };
        let listener = &mut self.listeners.open[index];
        if let Some(ip) =
            ip.filter(|_| !listener.is_probing() && listener.report().reaches_itself.is_none())
        {
            // The report then lacks only the probe's result.
            let _ = listener.probe(ip, self.now);
        }
        if !self.listeners.askers.contains(&asker) {
            self.listeners.askers.push(asker);
        }
        self.advance_listener(index, None);
    }

    fn answer_askers(&mut self) {
        let Some(index) = self.listeners.tcp.filter(|_| !self.listeners.askers.is_empty()) else {
            return;
        };
        if self.listeners.open[index].is_probing() {
            return;
        }
        let report = self.listeners.open[index].report();
        // A full queue explains itself. Otherwise something may capture the port.
        let moved_to = if report.queued == 0 { self.move_port() } else { None };
        for asker in std::mem::take(&mut self.listeners.askers) {
            self.node.answer(asker, Answer::Listening { report, moved_to });
        }
    }

    fn move_port(&mut self) -> Option<u16> {
        let moves = &self.listeners.moves;
        if moves.len() < MAX_MOVES
            && moves.last().is_none_or(|last| self.now - last.1 >= MOVE_EVERY)
        {
            let options = self.venue.listen_options(self.node.contact().id);
            let opened = self.venue.listen(&self.venue.bind()?, &options);
            if let Ok(index) =
                opened.and_then(|listener| self.listeners.add(listener, &self.poller))
            {
                self.listeners.moves.push((self.listeners.open[index].port(), self.now));
            }
        }
        self.listeners.moves.last().map(|last| last.0)
    }
}
