//! When to try one target, and what its attempts have shown.

use std::time::{Duration, Instant};

use rankwire_proto::judge::{Outcome, PathEvidence};
use rankwire_proto::retry;

use super::target::Target;
use crate::Retry;
use crate::random::jittered;

/// A socket that has connected is left alone for this long: its listener is probably just busy.
pub(super) const REPLY_PATIENCE: Duration = Duration::from_secs(10);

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
        self.due = Some(now + jittered(retry::after_silence(self.age(now))));
    }

    pub(super) fn schedule_retry(&mut self, outcome: Option<&Outcome>, retry: Retry, now: Instant) {
        let delay = match self.is_name() {
            true => retry::after_lookup(self.age(now), self.has_resolved),
            false => retry::after_failure(self.age(now), outcome),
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
            _ => Some(now + jittered(delay)),
        };
        self.given_up = self.due.is_none();
    }

    fn age(&self, now: Instant) -> Duration {
        self.started.map_or(Duration::ZERO, |started| now - started)
    }
}
