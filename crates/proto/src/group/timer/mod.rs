//! A machine's clock, and the one table of what is due when.

#[allow(unreachable_pub, reason = "the list reads better without a visibility on every line")]
pub(super) mod timeouts;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::ids::{LinkId, Map, PeerId, RequestId};
use crate::clock::AwakeClock;

/// Something that falls due. Timers that are due together fire in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Timer {
    Net(NetTimer),
    /// Try the host's name again, or look at its holder.
    Election,
    /// Check on a request that the caller waits for.
    Request(RequestId),
    /// Give up on a question about a stall, or forget its answer.
    Inquiries,
    /// Check the links of a join.
    JoinLinks,
    /// See whether the join still lacks descriptors.
    Starved,
    /// End the roll call.
    RollCall,
    /// Fail the join with the error that has waited for a better one.
    JoinVerdict,
    /// Ask again whether what a close waits for has been delivered, or stop waiting.
    Close(RequestId),
    /// Go on to the next step of leaving.
    Leave,
    /// End the root.
    RootLifetime,
}

/// The timers of channels and listeners.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum NetTimer {
    /// Inspect the search for a route to this peer.
    Dial(PeerId),
    /// The same, for a connection that the caller has asked for.
    Connect(LinkId),
    /// Sample the link to this peer, which is in doubt.
    Liveness(PeerId),
    /// Probe the relayed route to this peer.
    RelayProbe(PeerId),
    /// Write something to this peer.
    Keepalive(PeerId),
}

/// All times here are on an [`AwakeClock`], so a suspended process blames no peer for the time lost.
pub(super) struct Timers {
    clock: AwakeClock,
    by_time: BTreeSet<(Instant, Timer)>,
    times: Map<Timer, Instant>,
}

impl From<NetTimer> for Timer {
    fn from(timer: NetTimer) -> Self {
        Self::Net(timer)
    }
}

impl Timers {
    pub(super) fn new(now: Instant) -> Self {
        Self { clock: AwakeClock::new(now), by_time: BTreeSet::new(), times: Map::default() }
    }

    pub(super) fn now(&self) -> Instant {
        self.clock.now()
    }

    pub(super) fn set_time(&mut self, real: Instant) {
        self.clock.advance(real, || self.by_time.first().map(|&(time, _)| time));
    }

    /// The real time at which the next timer is due.
    pub(super) fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|&(time, _)| self.clock.to_real(time))
    }

    /// Sets a timer, in place of any time that it had.
    pub(super) fn set(&mut self, timer: impl Into<Timer>, time: Instant) {
        let timer = timer.into();
        if let Some(earlier) = self.times.insert(timer, time) {
            self.by_time.remove(&(earlier, timer));
        }
        self.by_time.insert((time, timer));
    }

    pub(super) fn set_after(&mut self, timer: impl Into<Timer>, wait: Duration) {
        match self.now().checked_add(wait) {
            Some(time) => self.set(timer, time),
            None => self.stop(timer),
        }
    }

    /// Sets a timer, unless it is due sooner already.
    pub(super) fn set_by(&mut self, timer: impl Into<Timer>, time: Instant) {
        let timer = timer.into();
        if self.times.get(&timer).is_none_or(|&set| time < set) {
            self.set(timer, time);
        }
    }

    pub(super) fn stop(&mut self, timer: impl Into<Timer>) {
        let timer = timer.into();
        if let Some(time) = self.times.remove(&timer) {
            self.by_time.remove(&(time, timer));
        }
    }

    /// Takes out the next timer that is due.
    pub(super) fn pop_due(&mut self) -> Option<Timer> {
        let &(time, timer) = self.by_time.first()?;
        if time > self.now() {
            return None;
        }
        self.stop(timer);
        Some(timer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_timer_fires_once_at_the_time_that_it_was_last_given() {
        let start = Instant::now();
        let mut timers = Timers::new(start);
        timers.set_after(Timer::Leave, MS);
        timers.set_after(Timer::Leave, 30 * MS);
        timers.set_by(Timer::Leave, start + 40 * MS);
        timers.set_by(Timer::Leave, start + 20 * MS);
        timers.set_after(Timer::Election, 5 * MS);
        timers.stop(Timer::Election);
        assert_eq!((timers.next(), timers.pop_due()), (Some(start + 20 * MS), None));
        timers.set_time(start + 20 * MS);
        assert_eq!([timers.pop_due(), timers.pop_due()], [Some(Timer::Leave), None]);
    }

    #[test]
    fn a_suspension_puts_off_the_timers_behind_the_one_that_was_missed() {
        let start = Instant::now();
        let mut timers = Timers::new(start);
        timers.set_after(Timer::Election, 100 * MS);
        timers.set_after(Timer::Leave, 300 * MS);
        timers.set_time(start + 60_000 * MS);
        assert_eq!([timers.pop_due(), timers.pop_due()], [Some(Timer::Election), None]);
        assert_eq!(timers.next(), Some(start + 60_200 * MS));
    }
}
