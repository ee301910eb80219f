//! Watches the TCP links that a wait depends on. Nothing here runs while waits are short.
//!
//! When a link stops carrying our bytes, we open a side connection to its peer. If that fails, it
//! recovers the ICMP or ARP evidence that an established socket does not keep. If it works, the peer
//! is alive and small packets pass, and it carries our diagnosis, which the link itself cannot.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rankwire_proto::error::{Party, Phase};
use rankwire_proto::group::{LinkId, Machine, PeerId};
use rankwire_proto::judge::seconds;
use rankwire_proto::{Cause, Error, SocketType};
use rankwire_socket::{Connection, Dial, Event, Received, Target};
use slab::Slab;

use super::core::{Core, Key};

/// The type of a side connection.
pub(super) const SIDE: SocketType = SocketType(u32::MAX);
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// A peer repeats its diagnosis at each check. One that it has not repeated for this long is over.
const TOLD_FOR: Duration = Duration::from_secs(3);
/// The longest that a side connection which works takes to acknowledge a message.
const SIDE_ACK: Duration = Duration::from_millis(500);
/// A link that was silent for this long is a finding when it comes back.
const NOTABLE_SILENCE: Duration = Duration::from_secs(3);
/// A side connection that holds this much of one message is closed.
const MAX_MESSAGE: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Liveness {
    doubts: BTreeMap<LinkId, Doubt>,
    /// The side connections that peers have opened, each with what has come of a message.
    callers: Slab<(Connection, Vec<u8>)>,
    next_check: Option<Instant>,
    /// The link to the root, which takes no side connection.
    pub root: Option<LinkId>,
    /// What a caller has told us whose link has yet to get through the handshake.
    told_unlinked: Option<(Error, Instant)>,
    /// When to check every link of a join that is still going on.
    next_join_check: Option<Instant>,
}

/// A link that may be failing.
#[derive(Default)]
struct Doubt {
    side: Option<Side>,
    /// When a check last found all that we had sent on it acknowledged.
    side_heard: Option<Instant>,
    /// Our own diagnosis.
    trouble: Option<Error>,
    /// The peer's, and when it came.
    told: Option<(Error, Instant)>,
    longest_silence: Duration,
}

enum Side {
    Dialling(Box<Dial>),
    Open(Box<Connection>),
}

impl Liveness {
    pub(super) fn forget(&mut self, link: LinkId) {
        self.doubts.remove(&link);
        self.root.take_if(|root| *root == link);
    }

    pub(super) fn troubles(&self) -> impl Iterator<Item = &Error> {
        self.doubts.values().filter_map(Doubt::diagnosis)
    }
}

impl Doubt {
    fn diagnosis(&self) -> Option<&Error> {
        self.told.as_ref().map(|told| &told.0).or(self.trouble.as_ref())
    }
}

impl Core {
    pub(super) fn liveness_deadline(&self) -> Option<Instant> {
        let join = self.liveness.next_join_check.filter(|_| self.node.is_joining());
        join.into_iter().chain(self.liveness.next_check).min()
    }

    /// The node asks for checks of the links that a call waits on. A join waits on all.
    pub(super) fn watch_join(&mut self) {
        self.liveness.next_join_check.get_or_insert(self.now + CHECK_EVERY);
    }

    pub(super) fn check_due_links(&mut self) {
        let now = self.now;
        let waited = (now - self.started).saturating_sub(self.node.suspended());
        if self.liveness.next_check.take_if(|due| *due <= now).is_some() {
            for link in self.liveness.doubts.keys().copied().collect::<Vec<_>>() {
                self.check_link(link, Duration::ZERO);
            }
        }
        if !self.node.is_joining() {
            return;
        }
        if self.liveness.next_join_check.take_if(|due| *due <= now).is_some() {
            self.watch_join();
            for link in self.wires.links(|connection| !connection.is_unix()) {
                self.check_link(link, waited);
            }
        }
        let is_overdue = self.venue.settings.timeout().is_some_and(|timeout| waited >= timeout);
        let told = self.liveness.told_unlinked.iter().filter(|told| now - told.1 < TOLD_FOR);
        let mut troubles = self.liveness.troubles().chain(told.map(|told| &told.0));
        let trouble = troubles.find(|_| is_overdue).cloned();
        drop(troubles);
        trouble.into_iter().for_each(|trouble| self.fail_join(trouble));
    }

    /// Ends the link if a call has `waited` on it through a link timeout of trouble.
    pub(super) fn check_link(&mut self, link: LinkId, waited: Duration) {
        let now = self.now;
        let Some(connection) = self.wires.get(link) else { return };
        let mut doubt = self.liveness.doubts.remove(&link).unwrap_or_default();
        if matches!(&doubt.side, Some(Side::Open(side)) if side.unsent() == 0) {
            connection.note_peer_heard();
            doubt.side_heard = Some(now);
        }
        let (peer, address) = (PeerId::from(connection.peer_id()), connection.peer_addr());
        let health = match connection.check_link(now, now - waited) {
            Ok(health) => health,
            Err(error) => {
                let error = self.explain(error, peer.rank, &doubt);
                doubt.trouble = Some(error.clone());
                tell_peer(&mut doubt);
                self.wires.report_delivery(link, &mut self.node);
                return self.node.handle_end(link, Some(error));
            }
        };
        let trouble = connection.link_trouble(now);
        doubt.trouble = trouble.map(|trouble| self.explain(trouble, peer.rank, &doubt));
        doubt.told.take_if(|told| now - told.1 >= TOLD_FOR);
        self.node.handle_trouble(link, doubt.diagnosis().cloned());
        if health.in_doubt {
            if health.unanswered {
                doubt.longest_silence = doubt.longest_silence.max(health.silent_for);
            }
            tell_peer(&mut doubt);
            if doubt.side.is_none() {
                doubt.side = address.and_then(|address| self.dial_side(link, peer, address));
            }
        } else {
            doubt.side = None;
            self.note_recovery(peer.rank, std::mem::take(&mut doubt.longest_silence));
        }
        if health.in_doubt || doubt.told.is_some() {
            self.liveness.doubts.insert(link, doubt);
            self.liveness.next_check.get_or_insert(now + CHECK_EVERY);
            self.advance_side(link, None);
        }
    }

    /// The side dial's own timers are served at the next check, which is soon enough.
    pub(super) fn advance_side(&mut self, link: LinkId, event: Option<&Event>) {
        let Some(doubt) = self.liveness.doubts.get_mut(&link) else { return };
        match &mut doubt.side {
            Some(Side::Dialling(dial)) => match dial.advance(event, self.now) {
                Ok(None) => {}
                Ok(Some(side)) => {
                    doubt.side = Some(Side::Open(side.into()));
                    self.check_link(link, Duration::ZERO);
                }
                Err(_) => doubt.side = None,
            },
            Some(Side::Open(side)) => event.into_iter().for_each(|event| side.handle_event(event)),
            None => {}
        }
    }

    pub(super) fn accept_side(&mut self, mut connection: Connection) {
        let callers = &mut self.liveness.callers;
        callers.retain(|_, (earlier, _)| earlier.peer_id() != connection.peer_id());
        if connection.register(&self.poller, Key::SideCaller(callers.vacant_key()).into()).is_ok() {
            let index = callers.insert((connection, Vec::new()));
            self.read_side(index, None);
        }
    }

    pub(super) fn read_side(&mut self, index: usize, event: Option<&Event>) {
        let Some((connection, bytes)) = self.liveness.callers.get_mut(index) else { return };
        event.into_iter().for_each(|event| connection.handle_event(event));
        let (caller, mut told) = (connection.peer_id(), None);
        let is_open = loop {
            bytes.reserve(1024);
            match connection.read_buf(bytes) {
                Ok(Received::Bytes(_)) if bytes.len() <= MAX_MESSAGE => {}
                end => break matches!(end, Ok(Received::Blocked)),
            }
            while let Ok((message, rest)) = postcard::take_from_bytes::<Option<Error>>(bytes) {
                (told, *bytes) = (message.or(told), rest.to_vec());
            }
        };
        if !is_open {
            self.liveness.callers.remove(index);
        }
        let Some(told) = told else { return };
        let links = self.wires.links(|connection| connection.peer_id() == caller);
        if links.is_empty() {
            self.liveness.told_unlinked = Some((told.clone(), self.now));
        }
        for link in links {
            self.node.handle_trouble(link, Some(told.clone()));
            self.liveness.doubts.entry(link).or_default().told = Some((told.clone(), self.now));
            self.liveness.next_check.get_or_insert(self.now + CHECK_EVERY);
        }
    }

    fn dial_side(&self, link: LinkId, peer: PeerId, mut address: SocketAddr) -> Option<Side> {
        let listener = self.node.party(peer.rank).address;
        address.set_port(listener.filter(|_| self.liveness.root != Some(link))?.port());
        let options = self.venue.dial_options(SIDE, self.node.contact().id, Some(peer));
        let mut dial = Dial::new([Target::tcp(address)], &options);
        dial.register(&self.poller, Key::Side(link).into()).ok()?;
        Some(Side::Dialling(dial.into()))
    }

    /// Puts the ranks, and what the side connection shows, into the socket's diagnosis.
    fn explain(&self, mut error: Error, rank: u32, doubt: &Doubt) -> Error {
        let (local, peer) = (self.node.local_party(), self.node.party(rank));
        error.summary = match error.cause {
            Cause::LinkLost => format!("{local} has lost its link to {peer}"),
            _ => format!("{local} cannot get large packets through to {peer}"),
        };
        if let (Some(from), Some(to)) = (error.local.address, error.peer.address) {
            let nic = error.local.interface.as_ref().map(|nic| format!(" on {nic}"));
            let nic = nic.unwrap_or_default();
            error = error.with_note(format!("the link runs from {from}{nic} to {to}"));
        }
        match &doubt.side {
            // Each check sends on it, and two checks can come together.
            Some(Side::Open(_)) if doubt.side_heard.is_some_and(|at| self.now - at < SIDE_ACK) => {
                error = error.with_note("a new connection works, and carries small packets");
                if error.cause == Cause::MtuBlackHole {
                    error = error.with_likely(
                        "a switch, tunnel or host on the path has a smaller MTU, and no ICMP says so",
                    );
                }
            }
            Some(Side::Dialling(dial)) => {
                let dial = dial.diagnosis(self.now);
                error.evidence.icmp = dial.evidence.icmp;
                let seen = dial.evidence.notes.first();
                error.evidence.notes.extend(seen.map(|seen| format!("a new connection: {seen}")));
            }
            _ => {}
        }
        let local = Party {
            address: error.local.address,
            interface: error.local.interface.take(),
            ..local
        };
        let phase = if self.node.is_joining() { Phase::Join } else { Phase::Call };
        error.with_local(local).with_peer(peer).with_phase(phase)
    }

    fn note_recovery(&mut self, rank: u32, silence: Duration) {
        if silence < NOTABLE_SILENCE {
            return;
        }
        let (local, peer) = (self.node.local_party(), self.node.party(rank));
        let summary = format!("the link from {local} to {peer} was silent, and has come back");
        let mut finding = Error::new(Cause::LinkLost, summary)
            .with_note(format!("its kernel sent nothing for at least {}", seconds(silence)))
            .with_likely("a NIC, a cable or a switch between the two was down for a while")
            .with_local(local)
            .with_peer(peer);
        finding.evidence.elapsed = Some(silence);
        self.journal.finding(finding);
    }
}

/// Sends our diagnosis, or else one byte, whose acknowledgement shows that the peer is there.
fn tell_peer(doubt: &mut Doubt) {
    let Some(Side::Open(side)) = &mut doubt.side else { return };
    let proven = doubt.trouble.as_ref().filter(|trouble| trouble.cause == Cause::MtuBlackHole);
    let message = postcard::to_stdvec(&proven).unwrap_or_default();
    if side.write(&message).ok() != Some(message.len()) || side.flush().is_err() {
        doubt.side = None;
    }
}
