//! The thread that drives between calls.
//!
//! It sleeps on an outer poller that watches the reactor's. A caller takes over by switching that
//! watch off, which wakes nobody. But where calls follow each other closely, replies land in the gaps
//! between them, and each would wake this thread for nothing. It then drops the watch and naps.

use std::time::{Duration, Instant};

use rankwire_proto::Result;

use super::{earliest, is_sooner};
use crate::thread::{self, JoinHandle};
use crate::{Events, Poller, Waker};

/// The longest that the sockets go unattended after a burst of calls.
pub(super) const NAP: Duration = Duration::from_millis(2);
/// Calls that come this close together, on average, are a burst.
const BURST_GAP: Duration = Duration::from_micros(250);
const BURST_CALLS: u32 = 4;

pub(super) struct Standby {
    outer: Poller,
    inner: Poller,
    inner_waker: Waker,
    thread: JoinHandle,
    is_watching: bool,
    is_napping: bool,
    skips_next_release: bool,
    /// When the thread wakes by itself.
    wakes: Option<Instant>,
    /// When its last turn began, and how often the lock has been released since.
    last_turn: Instant,
    calls: u32,
}

/// What the thread does after a turn.
pub(super) enum Next {
    Sleep(Option<Duration>),
    Exit,
}

impl Standby {
    /// Starts the thread, with the watch off. It calls `take_turn` each time that it wakes.
    pub(super) fn start(
        name: &str,
        inner: &Poller,
        inner_waker: &Waker,
        now: Instant,
        mut take_turn: impl FnMut(Result<()>) -> Next + Send + 'static,
    ) -> Result<Self> {
        let outer = Poller::around(inner)?;
        let poller = outer.clone();
        let thread = thread::spawn(name, move || {
            let mut events = Events::with_capacity(1);
            let mut next = Next::Sleep(None);
            while let Next::Sleep(timeout) = next {
                next = take_turn(poller.wait(&mut events, timeout));
            }
        })?;
        Ok(Self {
            outer,
            inner: inner.clone(),
            inner_waker: inner_waker.clone(),
            thread,
            is_watching: false,
            is_napping: false,
            skips_next_release: false,
            wakes: None,
            last_turn: now,
            calls: 0,
        })
    }

    /// Leaves the thread asleep when the lock is next released.
    pub(super) fn skip_next_release(&mut self) {
        self.skips_next_release = true;
    }

    /// Sets whether the reactor's events wake the thread.
    pub(super) fn watch(&mut self, on: bool) -> Result<()> {
        if self.is_watching != on {
            self.outer.set_nested_interest(&self.inner, on)?;
            self.is_watching = on;
        }
        Ok(())
    }

    /// Makes the thread responsible for events and for the state's `deadline`, unless a caller
    /// drives, or the thread will look in after its nap anyway.
    pub(super) fn lock_released(
        &mut self,
        has_driver: bool,
        deadline: impl FnOnce() -> Option<Instant>,
    ) -> Result<()> {
        self.calls = self.calls.saturating_add(1);
        if std::mem::take(&mut self.skips_next_release) || self.is_napping || has_driver {
            return Ok(());
        }
        // Only the thread itself moves `wakes`, because the next caller may swallow this wake-up.
        if is_sooner(deadline(), self.wakes) {
            self.inner_waker.wake();
        }
        self.watch(true)
    }

    /// Decides whether to nap, from how closely calls have come since the last turn.
    pub(super) fn begin_turn(&mut self, now: Instant, has_driver: bool) -> Result<()> {
        let calls = std::mem::take(&mut self.calls);
        self.is_napping = calls >= BURST_CALLS && now - self.last_turn <= BURST_GAP * calls;
        self.last_turn = now;
        self.watch(!has_driver && !self.is_napping)
    }

    /// Sleeps until `deadline`, or until the nap is over.
    pub(super) fn end_turn(&mut self, now: Instant, deadline: Option<Instant>) -> Next {
        self.wakes = earliest(deadline, self.is_napping.then(|| self.last_turn + NAP));
        Next::Sleep(self.wakes.map(|wakes| wakes.saturating_duration_since(now)))
    }

    /// Wakes the thread and joins it. Its next turn must tell it to exit.
    pub(super) fn stop(mut self) {
        // A waker of its own, since another thread may take an event from the inner poller.
        match Waker::new(&self.outer, 1) {
            Ok(waker) => {
                waker.wake();
                self.thread.join();
            }
            // Out of descriptors. This wake-up is not certain, so the thread is not waited for.
            Err(_) => {
                let _ = self.watch(true);
                self.inner_waker.wake();
            }
        }
    }
}
