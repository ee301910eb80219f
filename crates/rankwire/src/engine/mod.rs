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
mod parking;
mod services;
mod standby;
mod venue;

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use rankwire_proto::group::{Node, Outcome, RequestId};
use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::sync::{Mutex, MutexGuard};
use rankwire_socket::{Cancel, Events, Generation, Poller, Waker};

pub(crate) use self::core::Core;
use self::parking::{Interest, Parking};
use self::standby::{NAP, Standby};
use crate::Settings;
use crate::root::Root;

const EVENTS_PER_WAIT: usize = 128;

pub(crate) struct Engine {
    state: Mutex<State>,
    poller: Poller,
    waker: Waker,
    settings: Settings,
    generation: Generation,
}

struct State {
    core: Core,
    /// `None` while a caller drives the sockets.
    events: Option<Events>,
    /// What that caller waits for, and when it wakes by itself.
    driver: (Interest, Option<Instant>),
    parking: Parking,
    standby: Option<Standby>,
    root: Option<Root>,
    /// How many `Group`s are open.
    handles: usize,
    closed: bool,
    /// Why the node must never run again. It may hold pointers to memory that callers have taken back.
    breakdown: Option<Error>,
}

/// The engine's lock. Giving it up writes what was queued, and wakes whoever needs to know.
pub(crate) struct Locked<'a> {
    engine: &'a Engine,
    state: MutexGuard<'a, State>,
    /// There while this thread drives the sockets.
    events: Option<Events>,
    /// The thread was already unwinding when it took the lock, as it is when a panic drops a group.
    was_panicking: bool,
}

/// How long a wait may last.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    /// Until the request's own deadline.
    Full,
    Until(Instant),
    /// Only take in what has already come.
    None,
    /// Like `None`, and the request is about to be dropped, which must not wait either.
    Last,
}

impl Patience {
    /// How much of it is left.
    pub(crate) fn left(self) -> Duration {
        match self {
            Self::Full => Duration::MAX,
            Self::Until(until) => until.saturating_duration_since(Instant::now()),
            Self::None | Self::Last => Duration::ZERO,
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
        state.check_breakdown()?;
        state.core.read_clock();
        Ok(Locked { engine: self, state, events: None, was_panicking: std::thread::panicking() })
    }

    /// Starts a request and waits for it. The node uses nothing of it once this returns or unwinds.
    pub(crate) fn call(
        &self,
        start: impl FnOnce(&mut Node) -> Result<Option<RequestId>>,
    ) -> Result<Outcome> {
        let mut locked = self.lock()?;
        let Some(id) = start(&mut locked.node)? else { return Ok(Outcome::default()) };
        match locked.wait_for(id, Patience::Full) {
            Ok(Some(result)) => result,
            Ok(None) => unreachable!("a wait with full patience ends with a result or an error"),
            Err(reason) => {
                locked.state.check_breakdown()?;
                locked.node.interrupt(id, reason)
            }
        }
    }
}

impl State {
    fn check_breakdown(&self) -> Result<()> {
        self.breakdown.clone().map_or(Ok(()), Err)
    }
}

impl Locked<'_> {
    /// Waits for a request. An error is about the wait, and leaves the request in flight.
    pub(crate) fn wait_for(
        &mut self,
        id: RequestId,
        patience: Patience,
    ) -> Result<Option<Result<Outcome>>> {
        let blocks = matches!(patience, Patience::Full | Patience::Until(_));
        if blocks {
            self.node.set_blocking(id, true);
        } else {
            self.node.note_poll(id);
        }
        let result =
            self.wait_as(Interest::Request(id), patience, |core| core.node.poll_request(id));
        if blocks && !matches!(result, Ok(Some(_))) && self.state.breakdown.is_none() {
            self.node.set_blocking(id, false);
        }
        result
    }

    /// Gives up on a request. One that cannot go on without the caller's memory is waited for if
    /// `may_wait`, and otherwise aborts its group.
    pub(crate) fn abandon(&mut self, id: RequestId, may_wait: bool) {
        let is_over = may_wait
            && (self.node.try_abandon(id).is_ok()
                || matches!(self.wait_for(id, Patience::Full), Ok(Some(_))));
        if !is_over && self.state.breakdown.is_none() {
            self.node.abandon(id);
        }
    }

    /// Drives the sockets, or parks while another thread does, until `ready` gives something.
    pub(crate) fn wait<T>(
        &mut self,
        patience: Patience,
        ready: impl FnMut(&mut Core) -> Option<T>,
    ) -> Result<Option<T>> {
        self.wait_as(Interest::Other, patience, ready)
    }

    fn wait_as<T>(
        &mut self,
        interest: Interest,
        patience: Patience,
        ready: impl FnMut(&mut Core) -> Option<T>,
    ) -> Result<Option<T>> {
        let cancel = self.engine.settings.cancel();
        match patience {
            Patience::Full => self.wait_until(interest, None, cancel, ready),
            Patience::Until(until) => self.wait_until(interest, Some(until), cancel, ready),
            Patience::None | Patience::Last => {
                self.wait_until(interest, Some(self.now), None, ready)
            }
        }
    }

    fn wait_until<T>(
        &mut self,
        interest: Interest,
        until: Option<Instant>,
        cancel: Option<&Cancel>,
        mut ready: impl FnMut(&mut Core) -> Option<T>,
    ) -> Result<Option<T>> {
        self.state.check_breakdown()?;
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
                Some(_) => self.sleep_in_poller(interest, until)?,
                None => self.park(interest, until)?,
            }
        }
    }

    /// Takes in what has come, unless another thread is at it.
    pub(crate) fn poll_once(&mut self) -> Result<()> {
        self.state.check_breakdown()?;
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

    fn sleep_in_poller(&mut self, interest: Interest, until: Option<Instant>) -> Result<()> {
        let wakes = earliest(self.deadline(), until);
        self.state.driver = (interest, wakes);
        let timeout = wakes.map(|wakes| wakes.saturating_duration_since(self.now));
        let (entries, poller) = (self.journal.take_unlogged(), &self.engine.poller);
        let Some(events) = &mut self.events else { return Ok(()) };
        let waited = MutexGuard::unlocked(&mut self.state, || {
            journal::log(entries);
            poller.wait(events, timeout)
        });
        self.state.check_breakdown().and(waited)?;
        self.state.core.advance(events);
        Ok(())
    }

    fn park(&mut self, interest: Interest, until: Option<Instant>) -> Result<()> {
        let now = self.now;
        let (place, signal) = self.state.parking.enter(interest, now);
        match until {
            Some(until) => _ = signal.wait_until(&mut self.state, until),
            None => signal.wait(&mut self.state),
        }
        self.state.parking.leave(interest, place);
        self.state.check_breakdown()?;
        self.read_clock();
        Ok(())
    }

    /// Writes what is queued, and wakes the threads whose waits or timers that has changed.
    fn announce(&mut self) {
        self.pump();
        let other_driver = self.events.is_none() && self.state.events.is_none();
        let State { core, parking, driver, .. } = &mut *self.state;
        let other_news = std::mem::take(&mut core.services.has_news).then_some(Interest::Other);
        let mut is_for_driver = false;
        for news in core.node.drain_ended().map(Interest::Request).chain(other_news) {
            parking.wake(news);
            is_for_driver |= news == driver.0;
        }
        if other_driver && (is_for_driver || is_sooner(core.deadline(), driver.1)) {
            self.engine.waker.wake();
        }
        // The flag itself wakes only whoever drives the sockets.
        if self.engine.settings.cancel().is_some_and(Cancel::is_set) {
            parking.wake_all();
        }
    }

    /// Has every parked thread and the driver look at their waits again.
    fn wake_all(&mut self) {
        self.state.parking.wake_all();
        self.engine.waker.wake();
    }

    /// Lets the next thread drive the sockets.
    fn hand_over(&mut self) {
        self.announce();
        if let Some(events) = self.events.take() {
            self.state.events = Some(events);
        }
        // A thread that has only just parked expects a reply soon, and should not wait out the
        // standby thread's nap. The standby thread serves those that have waited longer.
        if self.state.events.is_some() {
            self.state.parking.wake_latest_since(self.now - NAP);
        }
        self.hand_to_standby();
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.was_panicking {
            self.break_down(Error::new(Cause::System, "a thread has panicked inside this group"));
        }
        if self.state.breakdown.is_some() {
            return;
        }
        self.hand_over();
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
