//! When to try one target, and what its attempts have shown.

use std::time::{Duration, Instant};

use rankwire_proto::judge::{Outcome, PathEvidence};

use super::target::Target;
use crate::Retry;
use crate::random::jittered;

/// A SYN that is unanswered for this long is raced by a fresh socket. The kernel would wait 1 s.
const FIRST_RACE: Duration = Duration::from_millis(50);
/// A socket that has connected is left alone for this long: its listener is probably just busy.
pub(super) const REPLY_PATIENCE: Duration = Duration::from_secs(10);
const MIN_BACKOFF: Duration = Duration::from_millis(1);
/// After a handshake that failed, since that costs someone else's listener work and log lines.
const MIN_HANDSHAKE_BACKOFF: Duration = Duration::from_millis(10);
const MIN_LOOKUP_BACKOFF: Duration = Duration::from_millis(200);
/// A name that has resolved seldom changes, and a whole cluster shares its DNS server.
const MAX_REFRESH: Duration = Duration::from_secs(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// A reset costs next to nothing, and a root whose join fails at once stays for only half a second.
const MAX_REFUSED_BACKOFF: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Path {
    pub(super) target: Target,
    /// The name that resolved to this target.
    pub(super) name: Option<String>,
    pub(super) evidence: PathEvidence,
    /// When its first attempt began.
    pub(super) started: Option<Instant>,
    /// When to open its next socket, or to look its name up again.
    pub(super) due: Option<Instant>,
    pub(super) given_up: bool,
    /// It is a name whose addresses have paths of their own.
    pub(super) has_resolved: bool,
    /// It has won once, and stepped back for a path through a named interface.
    pub(super) has_yielded: bool,
    failures: u32,
}

impl Path {
    pub(super) fn new(target: Target, name: Option<String>) -> Self {
        let evidence = PathEvidence { address: target.address(), ..PathEvidence::default() };
        Self {
            target,
            name,
            evidence,
            started: None,
            due: None,
            given_up: false,
            has_resolved: false,
            has_yielded: false,
            failures: 0,
        }
    }

    pub(super) fn is_name(&self) -> bool {
        self.target.host().is_some()
    }

    /// How long the next target waits for this one while it has not connected.
    pub(super) fn head_start(&self) -> Duration {
        // ARP on a cold link must not cost the interface that the user asked for.
        let is_asked_for = self.target.device.is_some() || self.is_name();
        Duration::from_millis(if is_asked_for { 250 } else { 25 })
    }

    pub(super) fn schedule_race(&mut self, now: Instant) {
        self.due = Some(now + jittered((self.age(now) / 2).clamp(FIRST_RACE, MAX_BACKOFF)));
    }

    /// The delay grows with the wait so far, so a listener that comes late is found soon after.
    pub(super) fn schedule_retry(&mut self, outcome: Option<&Outcome>, retry: Retry, now: Instant) {
        let least = match outcome {
            _ if self.is_name() => MIN_LOOKUP_BACKOFF,
            Some(Outcome::Local(_) | Outcome::Failed { .. } | Outcome::SelfConnect) => MIN_BACKOFF,
            _ => MIN_HANDSHAKE_BACKOFF,
        };
        let most = match outcome {
            _ if self.has_resolved => MAX_REFRESH,
            Some(Outcome::Failed { errno: libc::ECONNREFUSED, icmp: None }) => MAX_REFUSED_BACKOFF,
            _ => MAX_BACKOFF,
        };
        // A Unix socket's full queue is its form of silence, and no failure.
        let is_failure = outcome != Some(&Outcome::Local(libc::EAGAIN));
        self.failures += u32::from(is_failure);
        self.due = match retry {
            Retry::Never if is_failure => None,
            Retry::Counted { count, sleep } if is_failure => {
                let wait = (self.failures <= count).then(|| sleep.saturating_mul(self.failures));
                wait.and_then(|wait| now.checked_add(wait))
            }
            _ => Some(now + jittered((self.age(now) / 4).clamp(least, most))),
        };
        self.given_up = self.due.is_none();
    }

    fn age(&self, now: Instant) -> Duration {
        self.started.map_or(Duration::ZERO, |started| now - started)
    }
}
