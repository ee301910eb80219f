//! The clock of one request. docs/groups.md, under "Time", says when each kind's runs.

use std::time::{Duration, Instant};

use crate::clock::tick;
use crate::group::timer::timeouts::{FIRST_CHECK, FIRST_WARNING, POLL_GAP};

/// Each warning comes after this many times as long as the last.
const WARNING_BACKOFF: u32 = 3;

pub(crate) struct WaitClock {
    /// When the request was made.
    started: Instant,
    /// What the clock showed when it last stopped.
    banked: Duration,
    running_since: Option<Instant>,
    /// The caller's first and last look at the request, in its current run of polls and waits.
    attended: Option<(Instant, Instant)>,
    /// These two are times on the clock.
    deadline: Option<Duration>,
    warning: Duration,
    tick: Duration,
    has_checked: bool,
    /// It is a receive from anyone, and the last check found that every other member had left.
    was_deserted: bool,
}

/// What a check found to be due.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Due {
    Nothing,
    Warning,
    Deadline,
}

impl WaitClock {
    /// A clock that has not started.
    pub(crate) fn new(now: Instant, timeout: Option<Duration>) -> Self {
        Self {
            started: now,
            banked: Duration::ZERO,
            running_since: None,
            attended: None,
            deadline: timeout,
            warning: FIRST_WARNING,
            tick: tick(timeout),
            has_checked: false,
            was_deserted: false,
        }
    }

    /// A clock that never runs out, and never warns.
    pub(crate) fn endless(now: Instant) -> Self {
        Self { warning: Duration::MAX, ..Self::new(now, None) }
    }

    pub(crate) fn started(&self) -> Instant {
        self.started
    }

    /// Gives the request its whole timeout again.
    pub(crate) fn restart(&mut self, now: Instant, timeout: Option<Duration>) {
        *self = Self { started: self.started, ..Self::new(now, timeout) };
    }

    pub(crate) fn start(&mut self, now: Instant) {
        self.note_poll(now);
        self.running_since.get_or_insert(now);
    }

    pub(crate) fn stop(&mut self, now: Instant) {
        self.note_poll(now);
        self.banked = self.waited(now);
        self.running_since = None;
    }

    /// The caller has looked at the request. That has its links watched, with the clock stopped.
    pub(crate) fn note_poll(&mut self, now: Instant) {
        self.attended = Some((now - self.attended_for(now).unwrap_or_default(), now));
    }

    /// How much of the timeout has been used.
    pub(crate) fn waited(&self, now: Instant) -> Duration {
        self.banked + self.running_since.map_or(Duration::ZERO, |since| now - since)
    }

    /// How long the caller has been waiting or polling, if it still is.
    pub(crate) fn attended_for(&self, now: Instant) -> Option<Duration> {
        let (first, last) = self.attended?;
        (self.running_since.is_some() || now - last < POLL_GAP).then(|| now - first)
    }

    /// When the request next needs a check, if the caller attends to it.
    pub(crate) fn next_check(&self, now: Instant) -> Option<Instant> {
        self.attended_for(now)?;
        let mut next = if self.has_checked { self.tick } else { self.tick.min(FIRST_CHECK) };
        if self.running_since.is_some() {
            let due = self.deadline.map_or(self.warning, |deadline| deadline.min(self.warning));
            next = next.min(due.saturating_sub(self.waited(now)));
        }
        Some(now + next)
    }

    /// Whether this is the first check of the request's peers.
    pub(crate) fn take_first_check(&mut self) -> bool {
        !std::mem::replace(&mut self.has_checked, true)
    }

    /// Returns whether nobody has been left to send for two checks in a row.
    pub(crate) fn note_deserted(&mut self, is_deserted: bool) -> bool {
        std::mem::replace(&mut self.was_deserted, is_deserted) && is_deserted
    }

    pub(crate) fn due(&mut self, now: Instant) -> Due {
        let waited = self.waited(now);
        if self.running_since.is_none() {
            Due::Nothing
        } else if self.deadline.take_if(|deadline| waited >= *deadline).is_some() {
            Due::Deadline
        } else if waited >= self.warning {
            self.warning = waited * WARNING_BACKOFF;
            Due::Warning
        } else {
            Due::Nothing
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn only_time_spent_waiting_counts() {
        let start = Instant::now();
        let at = |seconds| start + seconds * SECOND;
        let mut clock = WaitClock::new(start, Some(5 * SECOND));
        assert_eq!(clock.next_check(at(100)), None);
        clock.start(at(100));
        clock.stop(at(103));
        clock.start(at(200));
        assert_eq!(clock.due(at(201)), Due::Nothing);
        assert_eq!(clock.due(at(202)), Due::Deadline);
    }

    #[test]
    fn polls_have_links_watched_for_as_long_as_they_come() {
        let start = Instant::now();
        let mut clock = WaitClock::new(start, Some(SECOND));
        (0..=9).for_each(|second| clock.note_poll(start + second * SECOND));
        assert_eq!(clock.attended_for(start + 10 * SECOND), Some(10 * SECOND));
        assert_eq!(clock.due(start + 10 * SECOND), Due::Nothing);
        assert_eq!(clock.next_check(start + 20 * SECOND), None);
    }
}
