//! Watches a TCP link that a wait depends on. Nothing here runs while waits are short.

use std::time::{Duration, Instant};

use crate::Error;
use crate::error::Party;
use crate::group::timer::timeouts::{LEAST_CHECK_GAP, LONGEST_CHECK_GAP};
use crate::judge::{LinkSample, LinkWatch};

/// A run of checks on behalf of any number of waits.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Checks {
    /// When the longest of those waits began, and when the last check was.
    run: Option<(Instant, Instant)>,
}

/// Follows the samples of one link.
pub(super) struct Liveness {
    watch: LinkWatch,
    epoch: Instant,
    /// How long the wait has been that the next sample is for.
    waited: Duration,
    /// For how many samples in a row it has carried none of our bytes.
    doubts: u32,
    trouble: Option<Error>,
    longest_silence: Duration,
    /// The last sample.
    sample: LinkSample,
}

/// What a sample shows.
pub(super) enum Health {
    /// It works, after a silence of this length.
    Fine(Duration),
    /// It has carried none of our bytes for this many samples.
    InDoubt(u32),
    /// A call has waited on it through a link timeout of trouble.
    Lost(Error),
}

impl Checks {
    /// Adds a wait to the run. If a check is due, says how long the longest wait has been.
    pub(crate) fn add(&mut self, now: Instant, waited: Duration) -> Option<Duration> {
        let (since, last) = match &mut self.run {
            Some(run) if now - run.1 < LONGEST_CHECK_GAP => run,
            run => {
                *run = Some((now - waited, now));
                return Some(waited);
            }
        };
        *since = (*since).min(now - waited);
        if now - *last < LEAST_CHECK_GAP {
            return None;
        }
        *last = now;
        Some(now - *since)
    }
}

impl Liveness {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            watch: LinkWatch::default(),
            epoch: now,
            waited: Duration::ZERO,
            doubts: 0,
            trouble: None,
            longest_silence: Duration::ZERO,
            sample: LinkSample::default(),
        }
    }

    /// The next sample is for a call that has `waited`.
    pub(super) fn expect(&mut self, waited: Duration) {
        self.waited = self.waited.max(waited);
    }

    pub(super) fn trouble(&self) -> Option<&Error> {
        self.trouble.as_ref()
    }

    pub(super) fn longest_silence(&self) -> Duration {
        self.longest_silence
    }

    pub(super) fn sample(&self) -> &LinkSample {
        &self.sample
    }

    pub(super) fn observe(
        &mut self,
        now: Instant,
        link_timeout: Duration,
        sample: LinkSample,
        ends: impl Fn() -> (Party, Party),
    ) -> Health {
        let (time, waited) = (now - self.epoch, std::mem::take(&mut self.waited));
        let has_progressed =
            sample.bytes_acked != std::mem::replace(&mut self.sample, sample).bytes_acked;
        let health = match self.watch.observe(sample, time, waited, link_timeout, &ends) {
            Ok(health) => health,
            Err(error) => return Health::Lost(error),
        };
        self.trouble = self.watch.trouble(time, &ends);
        if !health.in_doubt {
            self.doubts = 0;
            return Health::Fine(std::mem::take(&mut self.longest_silence));
        }
        if health.unanswered {
            self.longest_silence = self.longest_silence.max(health.silent_for);
        }
        self.doubts = if has_progressed { 1 } else { self.doubts + 1 };
        Health::InDoubt(self.doubts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Cause;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn many_waits_share_one_check_for_the_longest_of_them() {
        let start = Instant::now();
        let at = |tenths: u32| start + 100 * SECOND + tenths * SECOND / 10;
        let mut checks = Checks::default();
        assert_eq!(checks.add(at(0), SECOND), Some(SECOND));
        assert_eq!(checks.add(at(5), 5 * SECOND), None);
        assert_eq!(checks.add(at(15), SECOND), Some(6 * SECOND));
        assert_eq!(checks.add(at(100), SECOND), Some(SECOND));
    }

    #[test]
    fn a_silent_link_is_lost_only_for_a_call_that_has_waited_on_it() {
        let start = Instant::now();
        let mut liveness = Liveness::new(start);
        let mut observe = |second: u32, waited: u32| {
            let sample =
                LinkSample { retransmits: 3, heard_ago: second * SECOND, ..Default::default() };
            liveness.expect(waited * SECOND);
            liveness.observe(start + second * SECOND, 5 * SECOND, sample, Default::default)
        };
        for second in 1..10 {
            assert!(matches!(observe(second, 0), Health::InDoubt(doubts) if doubts == second));
        }
        assert!(matches!(observe(10, 5), Health::Lost(error) if error.cause == Cause::LinkLost));
    }
}
