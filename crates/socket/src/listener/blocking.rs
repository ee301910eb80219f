//! Accepting without a poller.

use std::time::Instant;

use nix::poll::PollFlags;
use rankwire_proto::error::Phase;
use rankwire_proto::judge::seconds;
use rankwire_proto::{Cause, Error, Result};

use super::{LISTENING, Listener};
use crate::{Connection, Deadline};

impl Listener {
    /// Waits for a caller that passes the handshake.
    ///
    /// It fails at once if a caller proves the key and wants another type, or differs on
    /// encryption; the listener can go on. At the deadline the error says what did come.
    pub fn accept(&mut self, deadline: &Deadline) -> Result<Connection> {
        let started = Instant::now();
        self.progress(deadline)?.ok_or_else(|| self.diagnosis(started))
    }

    /// Like [`accept`](Self::accept), but gives `None` at the deadline. With [`Deadline::now`] it
    /// never blocks.
    pub fn progress(&mut self, deadline: &Deadline) -> Result<Option<Connection>> {
        let mut wait = deadline.start_wait();
        let mut is_late = false;
        loop {
            let connection = self.take_outcome()?;
            if connection.is_some() || is_late {
                return Ok(connection);
            }
            let pending = self.pending.iter().map(|(slot, pending)| (slot, &pending.stream));
            let listening = self.resume_at.is_none().then_some((LISTENING, &self.stream));
            let sockets = pending.chain(listening);
            let sockets = sockets.map(|(slot, stream)| stream.poll_source(slot, PollFlags::POLLIN));
            let events = wait.sleep(sockets, self.deadline())?;
            let now = Instant::now();
            for event in &events {
                self.advance(Some(event), now);
            }
            self.advance(None, now);
            is_late = wait.is_over(now);
        }
    }

    /// What ends an accept, if there is any: a connection, or the refusal of a caller with the key.
    pub(crate) fn take_outcome(&mut self) -> Result<Option<Connection>> {
        if let Some(mut connection) = self.take_connection() {
            connection.deregister()?;
            return Ok(Some(connection));
        }
        match self.refused_member.take() {
            Some(refusal) => Err(refusal),
            None => Ok(None),
        }
    }

    pub(crate) fn has_outcome(&self) -> bool {
        !self.admitted.is_empty() || self.refused_member.is_some()
    }

    /// Why no caller has been admitted in a wait that began at `since`, going by the findings that
    /// have not been taken.
    pub fn diagnosis(&self, since: Instant) -> Error {
        let waited = format!("no caller was admitted at {self} in {}", seconds(since.elapsed()));
        let is_telling =
            |finding: &&Error| !matches!(finding.cause, Cause::Stranger | Cause::BacklogOverflow);
        if let Some(finding) = self.findings.iter().rfind(is_telling) {
            return finding.clone().with_note(waited);
        }
        let error = match self.findings.iter().rfind(|finding| finding.cause == Cause::Stranger) {
            Some(stranger) => {
                let mut error = Error::new(Cause::NotAPeer, waited).with_note(&stranger.summary);
                error.evidence.notes.extend_from_slice(&stranger.evidence.notes);
                error.with_peer(stranger.peer.clone())
            }
            None => Error::new(Cause::NoAnswer, waited),
        };
        error
            .with_phase(Phase::Listen)
            .with_note(format!("the listener {}", self.report()))
            .with_likely("the dialler has not started, uses another address or dialect, or is kept out by a firewall")
            .with_advice("the dialler's own error tells these apart")
    }
}
