//! One wait of a client: its deadline, its warnings, and its error.

use std::time::{Duration, Instant};

use rankwire_proto::clock::{Stopwatch, tick};
use rankwire_proto::error::{Party, Phase};
use rankwire_proto::judge::seconds;
use rankwire_proto::log;
use rankwire_proto::proxy::Refusal;
use rankwire_socket::{Cause, Error, Result};

use super::link::{Link, Locked, Socket, State};
use super::request::Label;
use super::{Alarm, ClientOptions};

const LINK_CHECK_EVERY: Duration = Duration::from_secs(1);
const FIRST_WARNING: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Wait {
    pub(super) label: Label,
    stopwatch: Stopwatch,
    timeout: Duration,
    /// These two are readings of the stopwatch.
    next_check: Duration,
    next_warning: Duration,
}

impl Wait {
    pub(super) fn new(label: Label, timeout: Duration, warns: bool) -> Self {
        let stopwatch = Stopwatch::start(Instant::now());
        let next_warning = if warns { FIRST_WARNING } else { Duration::MAX };
        Self { label, stopwatch, timeout, next_check: LINK_CHECK_EVERY, next_warning }
    }

    /// No sleep here is longer than a tick, so at most one tick of a suspension counts. The same
    /// goes for the time between two polls.
    pub(super) fn waited(&mut self) -> Duration {
        self.stopwatch.read(Instant::now(), tick(Some(self.timeout)))
    }

    /// Drives the link until `outcome` gives something, or gives `None` after `patience`.
    pub(super) fn run<T>(
        &mut self,
        link: &Link,
        state: &mut Locked,
        patience: Duration,
        mut outcome: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        let options = &link.options;
        // The stopwatch's reading at which `patience` ends, from the first pass on.
        let mut until = None;
        if !state.caller.outbox.is_empty() {
            link.send(state);
        }
        loop {
            if let Some(outcome) = outcome(state) {
                return Ok(Some(outcome));
            }
            options.check(self.label, state)?;
            if let Some(cancel) = &options.cancel {
                cancel.check()?;
            }
            let waited = self.waited();
            // A dial that has the same time limit is about to say more than this wait could.
            let is_dialling = matches!(state.socket, Socket::Dialling(_));
            let defers = is_dialling && self.timeout >= options.timeout;
            let timeout = if defers { Duration::MAX } else { self.timeout };
            match until {
                // The socket is looked at once even if the time is up: the answer may be there.
                None => until = Some(waited.saturating_add(patience)),
                Some(_) if waited >= timeout => return Err(self.stalled(options, state)),
                Some(until) if waited >= until => return Ok(None),
                Some(_) => {}
            }
            if waited >= self.next_check {
                self.watch(link, state, waited);
            }
            let wake = self.next_check.min(timeout).min(until.unwrap_or_default());
            let wake = wake.min(waited + tick(Some(self.timeout)));
            link.wait_for_change(state, wake.saturating_sub(waited));
        }
    }

    fn watch(&mut self, link: &Link, state: &mut Locked, waited: Duration) {
        self.next_check = waited + LINK_CHECK_EVERY;
        let now = Instant::now();
        state.check_link(now, now - waited);
        link.send(state);
        if waited >= self.next_warning {
            self.next_warning = waited * 3;
            log::warn!("still waiting: {}", self.stalled(&link.options, state));
        }
    }

    fn stalled(&self, options: &ClientOptions, state: &mut State) -> Error {
        let (now, waited) = (Instant::now(), self.stopwatch.last_reading());
        let summary = format!("no answer in {}", seconds(waited));
        let mut error = match &mut state.socket {
            Socket::Failed(error) => error.clone(),
            Socket::Dialling(Some(connector)) => connector.diagnosis(),
            Socket::Dialling(None) => {
                Error::new(Cause::NoAnswer, summary).with_note("the dial is still under way")
            }
            Socket::Open(connection) => match connection.check_link(now, now - waited) {
                Err(error) => error,
                Ok(health) if health.unanswered => {
                    let silent_for = seconds(health.silent_for);
                    Error::new(Cause::LinkLost, summary)
                        .with_note(format!("its kernel was last heard {silent_for} ago"))
                        .with_likely("that host is down, or the network loses our packets")
                }
                Ok(_) => Error::new(Cause::PeerStalled, summary)
                    .with_peer(connection.peer_party())
                    .with_note("the socket is still open")
                    .with_likely(
                        "its handler has not finished the call, nothing drives its service, or that process is stopped",
                    ),
            },
        };
        error.evidence.elapsed.get_or_insert(waited);
        options.blame(self.label, error)
    }
}

impl ClientOptions {
    /// Fails if the alarm is raised or the socket has failed. The alarm comes first, because a
    /// closed socket is often only a consequence of the failure that raised it.
    pub(super) fn check(&self, label: Label, state: &State) -> Result<()> {
        match (self.alarm.as_ref().and_then(Alarm::error), &state.socket) {
            (Some(error), _) | (None, Socket::Failed(error)) => {
                Err(self.blame(label, error.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Adds the operation and both ends to an error.
    #[cold]
    pub(super) fn blame(&self, label: Label, mut error: Error) -> Error {
        // A failure that came from elsewhere in the job keeps its own parties.
        if error.ranks.is_empty() {
            let (local, peer) =
                (merged(&self.local, &error.local), merged(&self.peer, &error.peer));
            error = error.with_local(local).with_peer(peer);
        }
        let peer = if self.peer == Party::default() { &error.peer } else { &self.peer };
        let from = self.local.rank.map(|rank| format!(" from rank {rank}")).unwrap_or_default();
        error.summary = format!("{label}{from} to the proxy of {peer} failed: {}", error.summary);
        error.with_phase(Phase::Proxy)
    }

    #[cold]
    pub(super) fn refused(&self, label: Label, refusal: &Refusal) -> Error {
        let mut lines = refusal.text.lines();
        let error = Error::new(refusal.cause, lines.next().unwrap_or("no reason was given"));
        self.blame(label, lines.fold(error, |error, line| error.with_note(line.trim())))
    }
}

fn merged(known: &Party, seen: &Party) -> Party {
    let (known, seen) = (known.clone(), seen.clone());
    Party {
        rank: known.rank.or(seen.rank),
        host: known.host.or(seen.host),
        pid: known.pid.or(seen.pid),
        address: seen.address.or(known.address),
        interface: seen.interface.or(known.interface),
    }
}
