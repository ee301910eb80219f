//! A clock that stands still while the process does.
//!
//! The kernel's clock runs on through SIGSTOP, a frozen cgroup or `scontrol suspend`. A wait that
//! counted that time would blame its peers as soon as the job resumed.

use std::time::{Duration, Instant};

/// A timer that fires later than this shows that the process was not running.
const LATE: Duration = Duration::from_millis(100);
const LONGEST_TICK: Duration = Duration::from_secs(1);
const SHORTEST_TICK: Duration = Duration::from_millis(50);

/// Real time, less the time by which timers have been late.
///
/// A suspension shows only if a timer falls due in it. So a wait wakes at each [`tick`], and at
/// most one tick of each suspension counts against it.
#[derive(Clone, Copy, Debug)]
pub struct AwakeClock {
    now: Instant,
    suspended: Duration,
}

impl AwakeClock {
    /// A clock that starts at the real time.
    pub fn new(real: Instant) -> Self {
        Self { now: real, suspended: Duration::ZERO }
    }

    /// Moves the clock on, and returns its time. `next_timer` says when, on this clock, its owner
    /// had asked to be woken.
    pub fn advance(
        &mut self,
        real: Instant,
        next_timer: impl FnOnce() -> Option<Instant>,
    ) -> Instant {
        let mut now = self.now.max(real - self.suspended);
        if now - self.now > LATE
            && let Some(due) = next_timer().map(|due| due.max(self.now))
            && now - due > LATE
        {
            self.suspended += now - due;
            now = due;
        }
        self.now = now;
        now
    }

    /// The time, as of the last [`advance`](Self::advance).
    pub fn now(&self) -> Instant {
        self.now
    }

    /// When this clock will show `time`, unless the process is suspended again.
    pub fn to_real(&self, time: Instant) -> Instant {
        time.checked_add(self.suspended).unwrap_or(time)
    }

    /// How far this clock has fallen behind.
    pub fn suspended(&self) -> Duration {
        self.suspended
    }
}

/// How long one wait has lasted, on an [`AwakeClock`].
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch {
    clock: AwakeClock,
    started: Instant,
}

impl Stopwatch {
    /// Starts at the real time.
    pub fn start(real: Instant) -> Self {
        Self { clock: AwakeClock::new(real), started: real }
    }

    /// The time so far. Its owner had meant to read it within `gap` of the last reading. If it comes
    /// much later, it was suspended or busy with other things, and only `gap` counts.
    pub fn read(&mut self, real: Instant, gap: Duration) -> Duration {
        let due = self.clock.now().checked_add(gap);
        self.clock.advance(real, || due);
        self.last_reading()
    }

    /// What [`read`](Self::read) last gave.
    pub fn last_reading(&self) -> Duration {
        self.clock.now() - self.started
    }
}

/// How often a wait with this `timeout` wakes, to see whether it has been suspended.
pub fn tick(timeout: Option<Duration>) -> Duration {
    timeout.map_or(LONGEST_TICK, |timeout| (timeout / 10).clamp(SHORTEST_TICK, LONGEST_TICK))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn stands_still_from_a_missed_timer_on() {
        let start = Instant::now();
        let mut clock = AwakeClock::new(start);
        assert_eq!(clock.advance(start + 60 * SECOND, || Some(start + SECOND)), start + SECOND);
        assert_eq!(clock.to_real(start + 2 * SECOND), start + 61 * SECOND);
        assert_eq!(clock.advance(start + 62 * SECOND, || None), start + 3 * SECOND);
    }

    #[test]
    fn a_stopwatch_counts_no_more_than_the_gap_that_was_meant() {
        let start = Instant::now();
        let mut stopwatch = Stopwatch::start(start);
        assert_eq!(stopwatch.read(start + 2 * SECOND, 3 * SECOND), 2 * SECOND);
        assert_eq!(stopwatch.read(start + 60 * SECOND, SECOND), 3 * SECOND);
        assert_eq!(stopwatch.read(start + 70 * SECOND, Duration::MAX), 13 * SECOND);
    }

    #[test]
    fn keeps_real_time_while_timers_are_punctual() {
        let start = Instant::now();
        let mut clock = AwakeClock::new(start);
        let woken = start + SECOND + LATE;
        assert_eq!(clock.advance(woken, || Some(start + SECOND)), woken);
        assert_eq!(clock.suspended(), Duration::ZERO);
    }
}
