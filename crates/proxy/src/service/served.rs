//! One client of a service, and its turn.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rankwire_proto::log;
use rankwire_proto::proxy::{Host, Session};
use rankwire_socket::{Cause, Connection, Error, Received, Result, random_bytes};

use crate::{Peer, Reason, transport};

/// How long one client is served, or due calls are polled, before the others have their turn.
pub(super) const TURN: Duration = Duration::from_micros(100);
/// Quick calls are timed in runs of this many, because reading the clock costs as much as one.
const FRAMES_A_RUN: u32 = 16;

pub(super) struct ServedClient<S> {
    pub(super) connection: Connection,
    pub(super) session: Session<S, OwnedFd>,
    pub(super) peer: Peer,
    /// Whether it is in the queue for a turn.
    pub(super) is_queued: bool,
    /// What was read and not yet acted on when its last turn ended.
    leftover: Vec<u8>,
    /// How much of `leftover` later turns have acted on.
    leftover_used: usize,
}

/// What a client needs after its turn.
pub(super) enum AfterTurn {
    Event,
    Turn,
    /// Another turn in a moment, for something that no event announces.
    Pause,
    Removal,
}

impl<S: Default> ServedClient<S> {
    pub(super) fn new(mut connection: Connection, id: u64) -> Self {
        let peer = Peer { id, passes_fds: connection.passes_fds() };
        let session = Session::new(u64::from_ne_bytes(random_bytes()), peer.passes_fds);
        Self { connection, session, peer, is_queued: false, leftover: Vec::new(), leftover_used: 0 }
    }

    /// Acts on at most one read, and sends what the socket takes.
    pub(super) fn take_turn(
        &mut self,
        host: &mut impl Host<State = S, Fd = OwnedFd>,
        buffer: &mut Vec<u8>,
        is_stopping: bool,
    ) -> AfterTurn {
        self.try_turn(host, buffer, is_stopping).unwrap_or_else(|error| {
            log::debug!("proxy client {} is lost: {error}", self.peer.id);
            self.end(&Reason::ClientLost(error), host);
            AfterTurn::Removal
        })
    }

    /// Releases everything, and tells the client why if its socket takes that now.
    pub(super) fn end(&mut self, reason: &Reason, host: &mut impl Host<State = S, Fd = OwnedFd>) {
        self.session.end(reason, host);
        let _ = transport::flush(&mut self.connection, &mut self.session.outbox);
    }

    fn try_turn(
        &mut self,
        host: &mut impl Host<State = S, Fd = OwnedFd>,
        buffer: &mut Vec<u8>,
        is_stopping: bool,
    ) -> Result<AfterTurn> {
        if !self.session.is_backed_up() {
            self.receive(host, buffer)?;
        }
        if self.session.has_ended() && !is_stopping {
            return Ok(AfterTurn::Removal);
        }
        // What had arrived by the time of a stop counts as in flight.
        if is_stopping && !self.has_input() {
            self.session.stop();
            if self.session.is_idle() {
                self.session.end(&Reason::Stopped, host);
            }
        }
        let is_sent = match transport::flush(&mut self.connection, &mut self.session.outbox) {
            // A client that has gone may have left posts and a goodbye behind.
            Err(_) if self.has_input() => {
                self.session.outbox = Default::default();
                true
            }
            flushed => flushed?,
        };
        Ok(if is_sent && self.session.has_ended() {
            // If the client writes to a closed socket, the reset destroys what TCP has yet to deliver.
            let is_delivered = self.connection.is_unix() || self.connection.unsent() == 0;
            if is_delivered { AfterTurn::Removal } else { AfterTurn::Pause }
        } else if self.has_input() && !self.session.is_backed_up() {
            AfterTurn::Turn
        } else {
            AfterTurn::Event
        })
    }

    fn has_input(&self) -> bool {
        !self.leftover.is_empty() || self.connection.is_readable()
    }

    fn receive(
        &mut self,
        host: &mut impl Host<State = S, Fd = OwnedFd>,
        buffer: &mut Vec<u8>,
    ) -> Result<()> {
        let kept = std::mem::take(&mut self.leftover);
        let used = std::mem::take(&mut self.leftover_used);
        if !kept.is_empty() {
            let left = self.act(&kept[used..], host)?.len();
            if left > 0 {
                self.leftover_used = kept.len() - left;
                self.leftover = kept;
            }
            return Ok(());
        }
        match transport::read(&mut self.connection, &mut self.session.decoder, buffer)? {
            Received::Bytes(_) => self.leftover = self.act(buffer, host)?.to_vec(),
            Received::Blocked => {}
            Received::Closed => {
                let peer = self.connection.peer_party();
                let summary = format!("client {} ({peer}) left with no goodbye", self.peer.id);
                let error = Error::new(Cause::PeerExited, summary).with_peer(peer);
                return Err(error.with_likely("that process exited or was killed"));
            }
        }
        Ok(())
    }

    /// Acts on frames for one turn, and gives what is left of `input`.
    fn act<'a>(
        &mut self,
        mut input: &'a [u8],
        host: &mut impl Host<State = S, Fd = OwnedFd>,
    ) -> Result<&'a [u8]> {
        let mut frames = 0u32;
        let mut started = None;
        while self.session.receive(&mut input, host)? && !input.is_empty() {
            frames += 1;
            let is_timed = frames < 4 || frames.is_multiple_of(FRAMES_A_RUN);
            if self.session.is_backed_up()
                || is_timed && started.get_or_insert_with(Instant::now).elapsed() > TURN
            {
                break;
            }
        }
        Ok(input)
    }
}
