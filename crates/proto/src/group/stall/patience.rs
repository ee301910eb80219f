//! The clock of one request. It runs only while the caller waits for that request.

use std::time::{Duration, Instant};

use crate::clock::tick;

/// A wait this long makes sure that it will hear if its peers have left.
const FIRST_CHECK: Duration = Duration::from_millis(250);
/// A caller that has not looked at a request for this long has stopped polling it.
const POLL_GAP: Duration = Duration::from_secs(3);
const FIRST_WARNING: Duration = Duration::from_secs(10);
/// Each warning comes after this many times as long as the last.
const WARNING_BACKOFF: u32 = 3;

pub(in crate::group) struct Patience {
    /// When the request was made.
    pub started: Instant,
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
}

/// What a check found to be due.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::group) enum Due {
    Nothing,
    Warning,
    Deadline,
}

impl Patience {
    /// A clock that has not started.
    pub(in crate::group) fn new(now: Instant, timeout: Option<Duration>) -> Self {
        Self {
            started: now,
            banked: Duration::ZERO,
            running_since: None,
            attended: None,
            deadline: timeout,
            warning: FIRST_WARNING,
            tick: tick(timeout),
            has_checked: false,
        }
    }

    /// A clock that never runs out, and never warns.
    pub(in crate::group) fn endless(now: Instant) -> Self {
        Self { warning: Duration::MAX, ..Self::new(now, None) }
    }

    /// Gives the request its whole timeout again.
    pub(in crate::group) fn restart(&mut self, now: Instant, timeout: Option<Duration>) {
        *self = Self { started: self.started, ..Self::new(now, timeout) };
    }

    pub(in crate::group) fn start(&mut self, now: Instant) {
        self.note_poll(now);
        self.running_since.get_or_insert(now);
    }

    pub(in crate::group) fn stop(&mut self, now: Instant) {
        self.note_poll(now);
        self.banked = self.waited(now);
        self.running_since = None;
    }

    /// The caller has looked at the request. That has its links watched, with the clock stopped.
    pub(in crate::group) fn note_poll(&mut self, now: Instant) {
        self.attended = Some((now - self.attended_for(now).unwrap_or_default(), now));
    }

    /// How much of the timeout has been used.
    pub(in crate::group) fn waited(&self, now: Instant) -> Duration {
        self.banked + self.running_since.map_or(Duration::ZERO, |since| now - since)
    }

    /// How long the caller has been waiting or polling, if it still is.
    pub(super) fn attended_for(&self, now: Instant) -> Option<Duration> {
        let (first, last) = self.attended?;
        (self.running_since.is_some() || now - last < POLL_GAP).then(|| now - first)
    }

    /// When the request next needs a check, if the caller attends to it.
    pub(in crate::group) fn next_check(&self, now: Instant) -> Option<Instant> {
        self.attended_for(now)?;
        let mut next = if self.has_checked { self.tick } else { self.tick.min(FIRST_CHECK) };
        if self.running_since.is_some() {
            let due = self.deadline.map_or(self.warning, |deadline| deadline.min(self.warning));
            next = next.min(due.saturating_sub(self.waited(now)));
        }
        Some(now + next)
    }

    /// Whether this is the first check of the request's peers.
    pub(super) fn take_first_check(&mut self) -> bool {
        !std::mem::replace(&mut self.has_checked, true)
    }

    pub(super) fn due(&mut self, now: Instant) -> Due {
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
        let mut patience = Patience::new(start, Some(5 * SECOND));
        assert_eq!(patience.next_check(at(100)), None);
        patience.start(at(100));
        patience.stop(at(103));
        patience.start(at(200));
        assert_eq!(patience.due(at(201)), Due::Nothing);
        assert_eq!(patience.due(at(202)), Due::Deadline);
    }

    #[test]
    fn polls_have_links_watched_for_as_long_as_they_come() {
        let start = Instant::now();
        let mut patience = Patience::new(start, Some(SECOND));
        (0..=9).for_each(|second| patience.note_poll(start + second * SECOND));
        assert_eq!(patience.attended_for(start + 10 * SECOND), Some(10 * SECOND));
        assert_eq!(patience.due(start + 10 * SECOND), Due::Nothing);
        assert_eq!(patience.next_check(start + 20 * SECOND), None);
    }
}
