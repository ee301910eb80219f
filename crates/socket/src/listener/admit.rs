//! From the accept queue, through the handshake, to a connection or a finding.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rankwire_proto::error::{Party, Phase};
use rankwire_proto::handshake::describe_bytes;
use rankwire_proto::judge::{counted, judge_refused_caller, seconds};
use rankwire_proto::{Cause, Error};

use super::Listener;
use super::pending::{End, Pending, PendingSet};
use crate::failure::errno;
use crate::stream::{Stream, canonical};
use crate::sys::fork::{Fd, descriptor_limit};
use crate::sys::info::drops;
use crate::{Connection, os_error};

/// Connections taken in one go, so that a flood cannot keep the owner from its other sockets.
const BATCH: usize = 256;
/// An accept queue cannot have overflowed unless it held at least this many.
const SMALLEST_FULL_QUEUE: usize = 4;
/// The cap on a process's pending handshakes is a quarter of the descriptor limit, within these bounds.
const LEAST_CAP: usize = 4;
const MOST_CAP: usize = 16384;
/// A listener may have this many, though strangers at the others have used up the cap.
const OWN_SHARE: usize = 16;
/// No event says that a descriptor has come free.
const RETRY_ACCEPT: Duration = Duration::from_millis(20);

impl Listener {
    pub(super) fn accept_queued(&mut self, now: Instant) {
        (self.resume_at, self.counts.starved_at) = (Some(now), None);
        let mut taken = 0;
        while taken < BATCH {
            taken += 1;
            self.is_at_cap = self.is_full() && self.pending.expendable(now).is_none();
            if self.is_at_cap {
                self.resume_at = Some(now + RETRY_ACCEPT);
                break;
            }
            match self.accept_one() {
                Ok((stream, peer)) => self.greet(stream, peer, now),
                Err(error) => match errno(&error) {
                    libc::EAGAIN => {
                        self.resume_at = None;
                        break;
                    }
                    // These are about the one connection, which is gone.
                    libc::ECONNABORTED | libc::EPROTO | libc::EINTR => {}
                    libc::EMFILE | libc::ENFILE if self.make_room(now) => {}
                    errno => {
                        self.counts.starved_at = (errno == libc::EMFILE).then(descriptor_limit);
                        self.report_failure(error, now);
                        self.resume_at = Some(now + RETRY_ACCEPT);
                        break;
                    }
                },
            }
        }
        if taken > SMALLEST_FULL_QUEUE {
            self.check_overflow(now);
        }
    }

    fn accept_one(&self) -> io::Result<(Stream, Option<SocketAddr>)> {
        let mut peer = None;
        let fd = Fd::open(|| {
            let (socket, address) =
                self.stream.socket().accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
            peer = canonical(&address);
            Ok(OwnedFd::from(socket))
        })?;
        Ok((Stream::new(fd), peer))
    }

    fn greet(&mut self, stream: Stream, peer: Option<SocketAddr>, now: Instant) {
        if self.is_own_probe(peer) {
            return;
        }
        self.counts.seen += 1;
        let mut pending = Pending::new(stream, peer, now, self.counts.seen);
        // The hello has usually arrived by the time that we are woken.
        if let Some(end) = pending.advance(&self.terms, false) {
            return self.finish(pending, end, now);
        }
        while self.is_full() && self.make_room(now) {}
        match pending.stream.register(self.registration.as_ref(), self.pending.next_slot()) {
            Ok(()) => self.pending.insert(pending),
            Err(error) => self.report_failure(error, now),
        }
    }

    pub(super) fn advance_pending(&mut self, slot: u16, closed: bool, now: Instant) {
        let Some(pending) = self.pending.get_mut(slot) else { return };
        match pending.advance(&self.terms, closed) {
            Some(end) => self.end(slot, end, now),
            None => self.pending.requeue(slot),
        }
    }

    pub(super) fn expire(&mut self, now: Instant) {
        while let Some((_, slot)) = self.pending.next_expiry().filter(|(at, _)| *at <= now) {
            self.drop_if_idle(slot, now);
        }
    }

    fn is_full(&mut self) -> bool {
        let (own, all) = (self.pending.len(), PendingSet::len_in_process());
        let reach = |cap: usize| own >= cap.min(OWN_SHARE) && all >= cap;
        if reach(self.cap.unwrap_or(LEAST_CAP)) {
            // The limit may have been raised since the last look.
            self.cap = Some((descriptor_limit() as usize / 4).clamp(LEAST_CAP, MOST_CAP));
        }
        self.cap.is_some_and(reach)
    }

    fn make_room(&mut self, now: Instant) -> bool {
        self.pending.expendable(now).map(|slot| self.drop_if_idle(slot, now)).is_some()
    }

    /// Reads once more first, because it may be this process that was slow.
    fn drop_if_idle(&mut self, slot: u16, now: Instant) {
        let Some(pending) = self.pending.get_mut(slot) else { return };
        let was_greeted = pending.handshake.is_greeted();
        match pending.advance(&self.terms, false) {
            None if pending.handshake.is_greeted() != was_greeted => self.pending.requeue(slot),
            end => self.end(slot, end.unwrap_or(End::Silent), now),
        }
    }

    fn end(&mut self, slot: u16, end: End, now: Instant) {
        let pending = self.pending.remove(slot);
        self.finish(pending, end, now);
    }

    fn finish(&mut self, pending: Pending, end: End, now: Instant) {
        let place = &self.place;
        match end {
            End::Admitted(caller) => {
                self.counts.admitted += 1;
                let connection =
                    Connection::new(pending.stream, caller, pending.peer, &self.tuning);
                self.admitted.push_back(connection.with_tls(pending.securing.map(|(_, tls)| tls)));
            }
            End::Refused(refusal, caller) => {
                let judge =
                    || judge_refused_caller(refusal, caller, &place.to_string(), party(&pending));
                if caller.is_some() && refusal.is_final() {
                    self.refused_member = Some(judge());
                }
                self.findings.report(refusal.cause(), now, judge);
            }
            // A dial races several sockets, and closes all but one after the hello.
            End::HungUp if pending.handshake.is_greeted() => {}
            End::Foreign | End::HungUp | End::Silent => {
                self.findings.report(Cause::Stranger, now, || stranger(place, &pending, &end, now));
            }
        }
    }

    fn check_overflow(&mut self, now: Instant) {
        let overflows = drops(self.as_fd());
        if overflows == std::mem::replace(&mut self.counts.overflows, overflows) {
            return;
        }
        let (limit, place) = (self.report().queue_limit, &self.place);
        self.findings.report(Cause::BacklogOverflow, now, || {
            Error::new(Cause::BacklogOverflow, format!("the accept queue at {place} overflowed"))
                .with_phase(Phase::Listen)
                .with_note(format!(
                    "it holds {limit}; the kernel dropped {}",
                    counted(overflows, "packet")
                ))
                .with_likely("many ranks connected at once; they retry, which only costs time")
                .with_advice("raise net.core.somaxconn")
        });
    }

    fn report_failure(&mut self, error: io::Error, now: Instant) {
        let error = os_error(format_args!("accept a connection at {}", self.place), error);
        self.findings.report(error.cause, now, || error.with_phase(Phase::Listen));
    }
}

fn party(pending: &Pending) -> Party {
    let process = pending.peer.is_none().then(|| pending.stream.peer_process()).flatten();
    Party { address: pending.peer, pid: process.map(|process| process.pid), ..Party::default() }
}

fn stranger(place: &super::Place, pending: &Pending, end: &End, now: Instant) -> Error {
    let sent = match pending.handshake.is_greeted() {
        true => "a hello but no proof".into(),
        false => describe_bytes(pending.handshake.received()),
    };
    let then = match end {
        End::HungUp => ", and hung up".into(),
        End::Silent => format!(" in {}", seconds(now - pending.since)),
        _ => String::new(),
    };
    let peer = party(pending);
    Error::new(Cause::Stranger, format!("dropped a stranger from {peer} at {place}"))
        .with_phase(Phase::Handshake)
        .with_peer(peer)
        .with_note(format!("it sent {sent}{then}"))
        .with_likely("a port scanner, a health check, or a program with the wrong port; it does the job no harm")
}
