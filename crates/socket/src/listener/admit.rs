//! From the accept queue, through the handshake, to a connection or a finding.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rankwire_proto::error::{Party, Phase};
use rankwire_proto::handshake::describe_bytes;
use rankwire_proto::judge::{counted, judge_refused_caller, seconds};
use rankwire_proto::{Cause, Error, log};

use super::Listener;
use super::pending::{HandshakeEnd, Pending, PendingSet};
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
const MIN_CAP: usize = 4;
const MAX_CAP: usize = 16384;
/// A listener may have this many, though strangers at the others have used up the cap.
const OWN_SHARE: usize = 16;
/// No event says that a descriptor has come free.
const RETRY_ACCEPT: Duration = Duration::from_millis(20);

impl Listener {
    pub(super) fn accept_queued(&mut self, now: Instant) {
        self.resume_at = Some(now);
        self.counts.starved_at = None;
        let mut taken = 0;
        while taken < BATCH {
            taken += 1;
            self.is_at_cap = self.is_full() && self.pending.next_to_evict(now).is_none();
            if self.is_at_cap || self.admitted.len() >= self.max_unclaimed {
                self.resume_at = Some(now + RETRY_ACCEPT);
                break;
            }
            match self.accept_one() {
                Ok((stream, peer)) => self.start_handshake(stream, peer, now),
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

    fn start_handshake(&mut self, stream: Stream, peer: Option<SocketAddr>, now: Instant) {
        if self.is_own_probe(peer) {
            return;
        }
        self.counts.seen += 1;
        let mut pending = Pending::new(stream, peer, now, self.counts.seen);
        log::debug!("{}: accepted from {} at {}", pending.stream, party(&pending), self.address);
        // The hello has usually arrived by the time that we are woken.
        if let Some(end) = pending.advance(&self.requirements, false) {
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
        match pending.advance(&self.requirements, closed) {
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
        let own = self.pending.len();
        let all = PendingSet::len_in_process();
        let is_reached = |cap: usize| own >= cap.min(OWN_SHARE) && all >= cap;
        if is_reached(self.cap.unwrap_or(MIN_CAP)) {
            // The limit may have been raised since the last look.
            self.cap = Some((descriptor_limit() as usize / 4).clamp(MIN_CAP, MAX_CAP));
        }
        self.cap.is_some_and(is_reached)
    }

    /// Evicts a pending handshake, and says whether there was one to evict.
    fn make_room(&mut self, now: Instant) -> bool {
        let Some(slot) = self.pending.next_to_evict(now) else { return false };
        self.drop_if_idle(slot, now);
        true
    }

    /// Drops a handshake that has made no progress. It reads once more first, because it may be this
    /// process that was slow.
    fn drop_if_idle(&mut self, slot: u16, now: Instant) {
        let Some(pending) = self.pending.get_mut(slot) else { return };
        let was_greeted = pending.handshake.is_greeted();
        match pending.advance(&self.requirements, false) {
            None if pending.handshake.is_greeted() != was_greeted => self.pending.requeue(slot),
            end => self.end(slot, end.unwrap_or(HandshakeEnd::Silent), now),
        }
    }

    fn end(&mut self, slot: u16, end: HandshakeEnd, now: Instant) {
        let pending = self.pending.remove(slot);
        self.finish(pending, end, now);
    }

    fn finish(&mut self, pending: Pending, end: HandshakeEnd, now: Instant) {
        let address = &self.address;
        match end {
            HandshakeEnd::Admitted(caller) => {
                log::debug!(
                    "{}: admitted caller {:#x} for a {} connection{}",
                    pending.stream,
                    caller.id,
                    caller.socket_type,
                    if pending.tls.is_some() { ", with TLS" } else { "" }
                );
                self.counts.admitted += 1;
                let connection =
                    Connection::new(pending.stream, caller, pending.peer, &self.tuning);
                self.admitted.push_back(connection.with_tls(pending.tls.map(|(_, tls)| tls)));
            }
            HandshakeEnd::Refused(refusal, caller) => {
                log::debug!("{}: refused the caller: {refusal:?}", pending.stream);
                let judge =
                    || judge_refused_caller(refusal, caller, &address.to_string(), party(&pending));
                if caller.is_some() && refusal.is_final() {
                    self.refused_member = Some(judge());
                }
                self.findings.report(refusal.cause(), now, judge);
            }
            // A dial races several sockets, and closes all but one after the hello.
            HandshakeEnd::HungUp if pending.handshake.is_greeted() => {
                log::debug!("{}: the caller hung up after its hello", pending.stream);
            }
            HandshakeEnd::Foreign | HandshakeEnd::HungUp | HandshakeEnd::Silent => {
                log::debug!("{}: dropping a stranger ({end:?})", pending.stream);
                self.findings
                    .report(Cause::Stranger, now, || stranger(address, &pending, &end, now));
            }
        }
    }

    fn check_overflow(&mut self, now: Instant) {
        let overflows = drops(self.as_fd());
        if overflows == std::mem::replace(&mut self.counts.overflows, overflows) {
            return;
        }
        let (limit, address) = (self.report().queue_limit, &self.address);
        self.findings.report(Cause::BacklogOverflow, now, || {
            Error::new(Cause::BacklogOverflow, format!("the accept queue at {address} overflowed"))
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
        let error = os_error(format_args!("accept a connection at {}", self.address), error);
        self.findings.report(error.cause, now, || error.with_phase(Phase::Listen));
    }
}

fn party(pending: &Pending) -> Party {
    let process = if pending.peer.is_none() { pending.stream.peer_process() } else { None };
    Party { address: pending.peer, pid: process.map(|process| process.pid), ..Party::default() }
}

fn stranger(
    address: &super::Address,
    pending: &Pending,
    end: &HandshakeEnd,
    now: Instant,
) -> Error {
    let sent = if pending.handshake.is_greeted() {
        "a hello but no proof".into()
    } else {
        describe_bytes(pending.handshake.received())
    };
    let then = match end {
        HandshakeEnd::HungUp => ", and hung up".into(),
        HandshakeEnd::Silent => format!(" in {}", seconds(now - pending.since)),
        _ => String::new(),
    };
    let peer = party(pending);
    Error::new(Cause::Stranger, format!("dropped a stranger from {peer} at {address}"))
        .with_phase(Phase::Handshake)
        .with_peer(peer)
        .with_note(format!("it sent {sent}{then}"))
        .with_likely("a port scanner, a health check, or a program with the wrong port; it does the job no harm")
}
