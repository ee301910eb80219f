//! The thread that drives the sockets between calls.
//!
//! It sleeps on a second poller that watches the engine's. A caller takes over by switching that
//! watch off, which wakes nobody. But where calls follow each other closely, replies land in the gaps
//! between them, and each would wake this thread for nothing. It then drops the watch and naps.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire_proto::Result;
use rankwire_socket::thread::JoinHandle;
use rankwire_socket::{Events, Poller, Waker};

use super::{Engine, Locked, is_sooner};
use crate::{sys, thread};

/// The longest that the sockets go unattended after a burst of calls.
pub(super) const NAP: Duration = Duration::from_millis(2);
/// Calls that come this close together, on average, are a burst.
const BURST_GAP: Duration = Duration::from_micros(250);
const BURST_CALLS: u32 = 4;

pub(super) struct Standby {
    poller: Poller,
    engine_waker: Waker,
    thread: JoinHandle,
    watching: bool,
    napping: bool,
    /// The thread that started it is about to drive the sockets itself.
    caller_will_wait: bool,
    /// When it wakes by itself.
    wakes: Option<Instant>,
    /// When it last woke, and how many calls there have been since.
    woke: Instant,
    calls: u32,
}

impl Standby {
    fn watch(&mut self, engine: &Engine, on: bool) -> Result<()> {
        if self.watching != on {
            sys::set_nested_interest(&self.poller, &engine.poller, on)?;
            self.watching = on;
        }
        Ok(())
    }

    /// Ends the thread, which has been taken out of its engine.
    pub(super) fn stop(self) {
        // A waker of its own, since another thread may take an event from the engine's poller.
        let Ok(waker) = Waker::new(&self.poller, 1) else { return self.engine_waker.wake() };
        waker.wake();
        self.thread.join();
    }
}

impl Engine {
    /// Has a thread drive the sockets between calls. Starting it while the join is in flight keeps
    /// that off the path from the last rank's arrival to everyone's release.
    pub(crate) fn start_standby(self: &Arc<Self>, caller_will_wait: bool) -> Result<()> {
        let poller = Poller::new()?;
        poller.watch(self.poller.as_fd(), 0)?;
        sys::set_nested_interest(&poller, &self.poller, false)?;
        let mut locked = self.lock()?;
        let (engine, outer) = (self.clone(), poller.clone());
        locked.state.standby = Some(Standby {
            poller,
            engine_waker: self.waker.clone(),
            thread: thread::spawn("rankwire", move || engine.stand_by(&outer))?,
            watching: false,
            napping: false,
            caller_will_wait,
            wakes: None,
            woke: locked.now,
            calls: 0,
        });
        Ok(())
    }

    fn stand_by(&self, outer: &Poller) {
        let (mut events, mut timeout) = (Events::with_capacity(1), None);
        loop {
            let waited = outer.wait(&mut events, timeout);
            let Ok(mut locked) = self.lock() else { return };
            if locked.state.standby.is_none() {
                return;
            }
            match waited.and_then(|_| locked.take_standby_turn()) {
                Ok(wakes) => timeout = wakes.map(|at| at.saturating_duration_since(locked.now)),
                // Without this thread, the rank would fall silent between calls.
                Err(error) => return locked.break_down(error),
            }
        }
    }
}

impl Locked<'_> {
    /// Returns when to wake next.
    fn take_standby_turn(&mut self) -> Result<Option<Instant>> {
        let (now, engine, is_free) = (self.now, self.engine, self.state.events.is_some());
        let Some(standby) = &mut self.state.standby else { return Ok(None) };
        let (calls, slept) = (std::mem::take(&mut standby.calls), now - standby.woke);
        let napping = calls >= BURST_CALLS && slept <= BURST_GAP * calls;
        (standby.woke, standby.napping) = (now, napping);
        standby.watch(engine, is_free && !napping)?;
        // A caller that drives the sockets wakes us as it leaves, if there is need.
        if is_free {
            self.poll_once()?;
        }
        let deadline = self.deadline().filter(|_| is_free);
        let wakes = super::earliest(deadline, napping.then(|| now + NAP));
        if let Some(standby) = &mut self.state.standby {
            standby.wakes = wakes;
        }
        Ok(wakes)
    }

    pub(super) fn take_from_standby(&mut self) -> Result<()> {
        let engine = self.engine;
        self.state.standby.as_mut().map_or(Ok(()), |standby| standby.watch(engine, false))
    }

    /// Called as the lock is given up.
    pub(super) fn hand_to_standby(&mut self) {
        let (engine, state) = (self.engine, &mut *self.state);
        let Some(standby) = &mut state.standby else { return };
        standby.calls = standby.calls.saturating_add(1);
        if std::mem::take(&mut standby.caller_will_wait)
            || standby.napping
            || state.events.is_none()
        {
            return;
        }
        standby.watch(engine, true).unwrap_or_else(|error| state.core.journal.warn(error));
        // Only the thread itself moves `wakes`, as the next caller may swallow this wake.
        if is_sooner(state.core.deadline(), standby.wakes) {
            engine.waker.wake();
        }
    }
}
