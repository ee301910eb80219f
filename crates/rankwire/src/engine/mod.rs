//! Runs one rank of one join on real sockets, for any number of threads.
//!
//! A thread that waits in a call drives the sockets itself, so no hand-off lies on the hot path.
//! Other callers park meanwhile. Between calls the standby thread drives them.

mod core;
mod desk;
mod dials;
mod election;
mod journal;
mod lifecycle;
mod listeners;
mod liveness;
mod services;
mod standby;
mod venue;

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use rankwire_proto::group::{Node, Outcome, RequestId};
use rankwire_proto::{Error, Result};
use rankwire_socket::sync::{Condvar, Mutex, MutexGuard};
use rankwire_socket::{Cancel, Events, Generation, Poller, Waker};

pub(crate) use self::core::Core;
use self::standby::Standby;
use crate::Settings;
use crate::root::Root;

const EVENTS_PER_WAIT: usize = 128;

pub(crate) struct Engine {
    state: Mutex<State>,
    /// Signalled when a wait may have ended, or the sockets need a new driver.
    changed: Condvar,
    poller: Poller,
    waker: Waker,
    settings: Settings,
    generation: Generation,
}

struct State {
    core: Core,
    /// `None` while a caller drives the sockets.
    events: Option<Events>,
    /// When that caller wakes by itself.
    driver_wakes: Option<Instant>,
    parked: usize,
    standby: Option<Standby>,
    root: Option<Root>,
    /// How many `Group`s are open.
    handles: usize,
    closed: bool,
}

/// The engine's lock. Giving it up writes what was queued, and wakes whoever needs to know.
pub(crate) struct Locked<'a> {
    engine: &'a Engine,
    state: MutexGuard<'a, State>,
    /// There while this thread drives the sockets.
    events: Option<Events>,
    /// The request of a blocking call, to withdraw if this thread unwinds.
    lent_to: Option<RequestId>,
}

/// How long a wait may last.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    /// Until the request's own deadline.
    Full,
    Until(Instant),
    /// Only take in what has already come.
    None,
}

impl Patience {
    /// How much of it is left.
    pub(crate) fn left(self) -> Duration {
        match self {
            Self::Full => Duration::MAX,
            Self::Until(until) => until.saturating_duration_since(Instant::now()),
            Self::None => Duration::ZERO,
        }
    }
}

impl Engine {
    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        // In a forked child the lock may be held by a thread that is not there.
        if self.generation.is_inherited() {
            return Err(Error::invalid(
                "this group was made before a fork, and only the parent can use it",
            ));
        }
        let mut state = self.state.lock();
        state.core.read_clock();
        Ok(Locked { engine: self, state, events: None, lent_to: None })
    }

    /// Starts a request and waits for it. The node holds nothing of it once this returns or unwinds.
    pub(crate) fn call(
        &self,
        start: impl FnOnce(&mut Node) -> Result<Option<RequestId>>,
    ) -> Result<Outcome> {
        let mut locked = self.lock()?;
        let Some(id) = start(&mut locked.node)? else { return Ok(Outcome::default()) };
        locked.lent_to = Some(id);
        let result = match locked.wait_for(id, Patience::Full) {
            Ok(Some(result)) => result,
            Ok(None) => unreachable!("a wait with full patience ends with a result or an error"),
            Err(reason) => locked.node.interrupt(id, reason),
        };
        locked.lent_to = None;
        result
    }
}

impl Locked<'_> {
    /// Waits for a request. An error is about the wait, and leaves the request in flight.
    pub(crate) fn wait_for(
        &mut self,
        id: RequestId,
        patience: Patience,
    ) -> Result<Option<Result<Outcome>>> {
        self.node.set_blocking(id, !matches!(patience, Patience::None));
        let result = self.wait(patience, |core| core.node.poll_request(id));
        if !matches!(result, Ok(Some(_))) {
            self.node.set_blocking(id, false);
        }
        result
    }

    /// Drives the sockets, or parks while another thread does, until `ready` gives something.
    pub(crate) fn wait<T>(
        &mut self,
        patience: Patience,
        ready: impl FnMut(&mut Core) -> Option<T>,
    ) -> Result<Option<T>> {
        let cancel = self.engine.settings.cancel().filter(|_| !matches!(patience, Patience::None));
        let until = match patience {
            Patience::Full => None,
            Patience::Until(until) => Some(until),
            Patience::None => Some(self.now),
        };
        self.wait_until(until, cancel, ready)
    }

    fn wait_until<T>(
        &mut self,
        until: Option<Instant>,
        cancel: Option<&Cancel>,
        mut ready: impl FnMut(&mut Core) -> Option<T>,
    ) -> Result<Option<T>> {
        if let Some(value) = ready(self) {
            return Ok(Some(value));
        }
        if until.is_some_and(|until| until <= self.now) {
            self.poll_once()?;
            return Ok(ready(self));
        }
        loop {
            // Before anything is written, or a quick reply would wake the standby thread.
            self.take_over()?;
            self.announce();
            if let Some(value) = ready(self) {
                return Ok(Some(value));
            }
            cancel.map_or(Ok(()), Cancel::check)?;
            if self.state.closed {
                return Err(Error::invalid("the group is closed"));
            }
            if until.is_some_and(|until| until <= self.now) {
                return Ok(None);
            }
            match self.events {
                Some(_) => self.sleep_in_poller(until)?,
                None => self.park(until),
            }
        }
    }

    /// Takes in what has come, unless another thread is at it.
    pub(crate) fn poll_once(&mut self) -> Result<()> {
        let State { core, events, .. } = &mut *self.state;
        core.pump();
        if let Some(events) = events.as_mut().or(self.events.as_mut()) {
            self.engine.poller.wait(events, Some(Duration::ZERO))?;
            core.advance(events);
        }
        Ok(())
    }

    fn take_over(&mut self) -> Result<()> {
        if self.events.is_none() && self.state.events.is_some() {
            self.take_from_standby()?;
            self.events = self.state.events.take();
        }
        Ok(())
    }

    fn sleep_in_poller(&mut self, until: Option<Instant>) -> Result<()> {
        let wakes = earliest(self.deadline(), until);
        self.state.driver_wakes = wakes;
        let timeout = wakes.map(|wakes| wakes.saturating_duration_since(self.now));
        let (entries, poller) = (self.journal.take_unlogged(), &self.engine.poller);
        let Some(events) = &mut self.events else { return Ok(()) };
        MutexGuard::unlocked(&mut self.state, || {
            journal::log(entries);
            poller.wait(events, timeout)
        })?;
        self.state.core.advance(events);
        Ok(())
    }

    fn park(&mut self, until: Option<Instant>) {
        self.state.parked += 1;
        match until {
            Some(until) => drop(self.engine.changed.wait_until(&mut self.state, until)),
            None => self.engine.changed.wait(&mut self.state),
        }
        self.state.parked -= 1;
        self.read_clock();
    }

    /// Writes what is queued, and wakes the threads whose waits or timers that has changed.
    fn announce(&mut self) {
        self.pump();
        let any_ended = self.take_any_ended();
        if any_ended && self.state.parked > 0 {
            self.engine.changed.notify_all();
        }
        let other_driver = self.events.is_none() && self.state.events.is_none();
        if other_driver && (any_ended || is_sooner(self.deadline(), self.state.driver_wakes)) {
            self.engine.waker.wake();
        }
    }

    /// Has every parked thread and the driver look at their waits again.
    pub(crate) fn wake_all(&mut self) {
        self.services.any_ended = true;
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.lent_to {
            self.node.abandon(id);
        }
        self.announce();
        if let Some(events) = self.events.take() {
            self.state.events = Some(events);
            if self.state.parked > 0 {
                self.engine.changed.notify_all();
            }
        }
        self.hand_to_standby();
        let entries = self.journal.take_unlogged();
        if !entries.is_empty() {
            MutexGuard::unlocked(&mut self.state, || journal::log(entries));
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.state.core
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.state.core
    }
}

fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}

/// `None` is never.
fn is_sooner(a: Option<Instant>, b: Option<Instant>) -> bool {
    a.is_some_and(|a| b.is_none_or(|b| a < b))
}
