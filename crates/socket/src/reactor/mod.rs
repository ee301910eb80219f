//! Shares one non-blocking state machine and its poller among any number of threads.
//!
//! A thread that waits for something becomes the *driver*: it sleeps in the poller and advances the
//! state itself, so no hand-off between threads lies on the hot path. Other waiting threads *park*
//! meanwhile, and each is woken only by news of its own interest. When the driver leaves, a parked
//! thread takes over. If the state must also advance while nobody waits, a *standby* thread drives
//! between calls.
//!
//! | User | Who drives |
//! |---|---|
//! | A rank | its callers, and the standby thread between calls |
//! | The proxy's client | its callers, and nobody between calls |
//! | The root | a thread of its own, in one long [`Guard::wait`] |
//!
//! These hold whenever the lock is free:
//!
//! - The state has been flushed, and every thread with news has been woken.
//! - Whoever sleeps in the poller wakes no later than the state's deadline.
//! - If a thread is parked, another one drives, or has been woken to drive.
//!
//! The application's code never runs under the lock: see [`rankwire_proto::log`].

mod parking;
mod standby;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire_proto::log::{self, Deferral};
use rankwire_proto::{Cause, Error, Result};

use self::parking::Parking;
use self::standby::{NAP, Standby};
use crate::sync::{Mutex, MutexGuard};
use crate::{Cancel, Events, Generation, MAX_KEY, Poller, Waker};

/// The poller key of the reactor's own waker. A [`Driven`] ignores its events.
pub const WAKER_KEY: u64 = MAX_KEY;

/// The state that a [`Reactor`] drives. Every method runs under the lock, and must not sleep.
pub trait Driven {
    /// What a thread can wait for, such as one request.
    type Interest: Copy + Ord;

    /// What errors call this state: "group", for one.
    const NAME: &'static str;
    /// How many events one advance takes. The rest come with the next.
    const EVENTS_PER_WAIT: usize = 128;

    /// Called when a thread has taken the lock, for a state that keeps the time.
    fn read_clock(&mut self) {}

    /// The time, as of the last [`read_clock`](Self::read_clock) or [`advance`](Self::advance).
    fn now(&self) -> Instant;

    /// When `advance` is needed even if no event comes.
    fn deadline(&self) -> Option<Instant>;

    /// Reads the clock, acts on `events` and on whatever is due, and flushes.
    fn advance(&mut self, events: &Events);

    /// Writes what has been queued. Called before the lock is given up.
    fn flush(&mut self);

    /// Passes `wake` each interest whose waiters may now get further, and forgets it.
    fn drain_news(&mut self, wake: impl FnMut(Self::Interest));

    /// Closes every socket. After a panic this is the last call that the state gets, so it must not
    /// touch memory that callers have lent.
    fn close(&mut self);
}

/// A [`Driven`] state behind a lock, with the poller that its sockets are registered in.
pub struct Reactor<D: Driven> {
    shared: Mutex<Shared<D>>,
    poller: Poller,
    waker: Waker,
    cancel: Option<Cancel>,
    generation: Generation,
}

struct Shared<D: Driven> {
    driven: D,
    /// Whoever takes this buffer is the driver, until it puts it back.
    events: Option<Events>,
    /// Set while the driver sleeps in the poller.
    sleeper: Option<Sleeper<D::Interest>>,
    parking: Parking<D::Interest>,
    standby: Option<Standby>,
    life: Life,
}

#[derive(Clone, Copy)]
struct Sleeper<I> {
    interest: I,
    /// When it wakes by itself.
    wakes: Option<Instant>,
}

enum Life {
    Running,
    /// The state can still be read, but every wait fails.
    Closed,
    /// The state must never run again: it may point to memory that callers have taken back.
    Broken(Error),
}

/// A reactor's lock. Dropping it flushes the state, and wakes whoever needs to know.
///
/// A panic while it is held breaks the reactor down.
pub struct Guard<'a, D: Driven> {
    reactor: &'a Reactor<D>,
    shared: MutexGuard<'a, Shared<D>>,
    /// Declared after `shared`, so that deferred work runs once the lock is free.
    deferral: Deferral,
    /// There while this thread is the driver.
    events: Option<Events>,
    /// The thread was already unwinding when it took the lock, as when a panic drops a group.
    was_panicking: bool,
}

impl<D: Driven> Reactor<D> {
    /// A reactor for `driven`, whose sockets are in `poller`. Setting `cancel` ends its waits.
    pub fn new(driven: D, poller: Poller, cancel: Option<Cancel>) -> Result<Self> {
        let waker = Waker::new(&poller, WAKER_KEY)?;
        if let Some(cancel) = &cancel {
            cancel.subscribe(&waker);
        }
        let shared = Mutex::new(Shared {
            driven,
            events: Some(Events::with_capacity(D::EVENTS_PER_WAIT)),
            sleeper: None,
            parking: Parking::new(),
            standby: None,
            life: Life::Running,
        });
        Ok(Self { shared, poller, waker, cancel, generation: Generation::current() })
    }

    /// Takes the lock. It fails in a forked child, and once the reactor has broken down.
    #[inline]
    pub fn lock(&self) -> Result<Guard<'_, D>> {
        // In a forked child the lock may be held by a thread that is not there.
        if self.generation.is_inherited() {
            return Err(inherited(D::NAME));
        }
        let mut guard = Guard {
            reactor: self,
            shared: self.shared.lock(),
            deferral: Deferral::begin(),
            events: None,
            was_panicking: std::thread::panicking(),
        };
        guard.check_breakdown()?;
        guard.read_clock();
        Ok(guard)
    }

    /// The poller that the state's sockets are in.
    pub fn poller(&self) -> &Poller {
        &self.poller
    }

    /// Makes the driver advance the state. It takes no lock.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Starts a thread that drives whenever no caller does, until [`Guard::close`].
    ///
    /// With `caller_will_wait`, the calling thread promises to wait next, which saves waking the new
    /// thread for what arrives meanwhile.
    pub fn start_standby(self: &Arc<Self>, thread_name: &str, caller_will_wait: bool) -> Result<()>
    where
        Self: Send + Sync + 'static,
    {
        let mut guard = self.lock()?;
        let reactor = self.clone();
        let take_turn = move |woken| reactor.take_standby_turn(woken);
        let mut standby =
            Standby::start(thread_name, &self.poller, &self.waker, guard.now(), take_turn)?;
        if caller_will_wait {
            standby.skip_next_release();
        }
        guard.shared.standby = Some(standby);
        Ok(())
    }

    fn take_standby_turn(&self, woken: Result<()>) -> standby::Next {
        let Ok(mut guard) = self.lock() else { return standby::Next::Exit };
        match woken.and_then(|()| guard.drive_as_standby()) {
            Ok(next) => next,
            Err(error) => {
                // Without this thread, the state would silently stop advancing between calls.
                guard.break_down(error);
                standby::Next::Exit
            }
        }
    }
}

impl<D: Driven> Guard<'_, D> {
    /// Drives, or parks while another thread does, until `ready` gives something. It gives `None`
    /// at `until`. If that has passed already, it only takes in what has arrived.
    ///
    /// `ready` is asked again after each advance by this thread, and after news of `interest`.
    ///
    /// It fails when the cancel flag is set, and when the reactor is closed or has broken down.
    pub fn wait<T>(
        &mut self,
        interest: D::Interest,
        until: Option<Instant>,
        ready: impl FnMut(&mut D) -> Option<T>,
    ) -> Result<Option<T>> {
        self.wait_under(self.reactor.cancel.as_ref(), interest, until, ready)
    }

    /// Like [`wait`](Self::wait), but deaf to the cancel flag. It is for cleaning up.
    pub fn wait_uncancelled<T>(
        &mut self,
        interest: D::Interest,
        until: Option<Instant>,
        ready: impl FnMut(&mut D) -> Option<T>,
    ) -> Result<Option<T>> {
        self.wait_under(None, interest, until, ready)
    }

    /// Takes in what has arrived, unless another thread is the driver. It never sleeps.
    pub fn poll_once(&mut self) -> Result<()> {
        self.check_breakdown()?;
        let Shared { driven, events, .. } = &mut *self.shared;
        driven.flush();
        if let Some(events) = events.as_mut().or(self.events.as_mut()) {
            self.reactor.poller.wait(events, Some(Duration::ZERO))?;
            driven.advance(events);
        }
        Ok(())
    }

    /// Runs `work` with the lock free, as if this guard had been dropped and taken again.
    pub fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> Result<R> {
        self.check_breakdown()?;
        self.hand_over();
        let value = MutexGuard::unlocked(&mut self.shared, || self.deferral.suspend(work));
        self.check_breakdown()?;
        self.read_clock();
        Ok(value)
    }

    /// Closes the state, ends every wait, and joins the standby thread. The lock is free meanwhile.
    pub fn close(&mut self) {
        if let Life::Running = self.shared.life {
            self.shared.life = Life::Closed;
            self.stop();
        }
    }

    /// Closes the state after a fault of our own. It never runs again, and its callers get `error`.
    #[cold]
    pub fn break_down(&mut self, error: Error) {
        if self.check_breakdown().is_ok() {
            let note = format!("this {} has dropped all its connections", D::NAME);
            self.shared.life = Life::Broken(error.with_note(note));
            self.stop();
        }
    }

    /// Whether the reactor has been closed, or has broken down.
    pub fn is_closed(&self) -> bool {
        !matches!(self.shared.life, Life::Running)
    }

    /// Fails if the reactor has broken down. A wait frees the lock, so after one has failed, ask
    /// this before touching the state.
    #[inline]
    pub fn check_breakdown(&self) -> Result<()> {
        match &self.shared.life {
            Life::Broken(error) => Err(error.clone()),
            Life::Running | Life::Closed => Ok(()),
        }
    }

    fn wait_under<T>(
        &mut self,
        cancel: Option<&Cancel>,
        interest: D::Interest,
        until: Option<Instant>,
        mut ready: impl FnMut(&mut D) -> Option<T>,
    ) -> Result<Option<T>> {
        self.check_breakdown()?;
        if let Some(value) = ready(self) {
            return Ok(Some(value));
        }
        if self.has_passed(until) {
            self.poll_once()?;
            return Ok(ready(self));
        }
        loop {
            // Take over before flushing, or a quick reply would wake the standby thread.
            self.try_to_drive()?;
            self.announce();
            if let Some(value) = ready(self) {
                return Ok(Some(value));
            }
            if let Some(cancel) = cancel {
                cancel.check()?;
            }
            if self.is_closed() {
                return Err(Error::invalid(format!("the {} is closed", D::NAME)));
            }
            if self.has_passed(until) {
                return Ok(None);
            }
            self.sleep(interest, until)?;
        }
    }

    fn has_passed(&self, until: Option<Instant>) -> bool {
        until.is_some_and(|until| until <= self.now())
    }

    /// Becomes the driver, unless there is one.
    fn try_to_drive(&mut self) -> Result<()> {
        if self.shared.events.is_some() {
            if let Some(standby) = &mut self.shared.standby {
                standby.watch(false)?;
            }
            self.events = self.shared.events.take();
        }
        Ok(())
    }

    /// Sleeps in the poller and advances the state if this thread is the driver, and parks if not.
    fn sleep(&mut self, interest: D::Interest, until: Option<Instant>) -> Result<()> {
        let Some(events) = &mut self.events else { return self.park(interest, until) };
        let driven = &self.shared.driven;
        let wakes = earliest(driven.deadline(), until);
        let timeout = wakes.map(|wakes| wakes.saturating_duration_since(driven.now()));
        self.shared.sleeper = Some(Sleeper { interest, wakes });
        let woken = MutexGuard::unlocked(&mut self.shared, || {
            self.deferral.suspend(|| self.reactor.poller.wait(events, timeout))
        });
        self.shared.sleeper = None;
        if let Life::Broken(error) = &self.shared.life {
            return Err(error.clone());
        }
        woken?;
        self.shared.driven.advance(events);
        Ok(())
    }

    fn park(&mut self, interest: D::Interest, until: Option<Instant>) -> Result<()> {
        if self.deferral.has_work() {
            // Deferred events would wait for as long as this thread does. The caller's loop comes
            // back here once it has looked at the state again.
            return self.unlocked(|| ());
        }
        let now = self.now();
        let (ticket, signal) = self.shared.parking.enter(interest, now);
        match until {
            Some(until) => _ = signal.wait_until(&mut self.shared, until),
            None => signal.wait(&mut self.shared),
        }
        self.shared.parking.leave(interest, ticket);
        self.check_breakdown()?;
        self.read_clock();
        Ok(())
    }

    /// Flushes the state, and wakes the threads whose waits or timers have changed.
    #[inline]
    fn announce(&mut self) {
        let Shared { driven, parking, sleeper, .. } = &mut *self.shared;
        driven.flush();
        let mut sleeper_has_news = false;
        driven.drain_news(|interest| {
            parking.wake(interest);
            sleeper_has_news |= sleeper.is_some_and(|sleeper| sleeper.interest == interest);
        });
        if let Some(sleeper) = sleeper
            && (sleeper_has_news || is_sooner(driven.deadline(), sleeper.wakes))
        {
            self.reactor.waker.wake();
        }
        // Setting the flag wakes only the driver.
        if self.reactor.cancel.as_ref().is_some_and(Cancel::is_set) {
            parking.wake_all();
        }
    }

    /// Gives up driving, and sees to it that another thread drives if one must.
    #[inline]
    fn hand_over(&mut self) {
        self.announce();
        let Shared { driven, events, parking, standby, .. } = &mut *self.shared;
        if self.events.is_some() {
            *events = self.events.take();
        }
        let has_driver = events.is_none();
        if !has_driver && let Some((parked_at, signal)) = parking.latest() {
            // A thread that has only just parked expects a reply soon, and should not wait out the
            // standby thread's nap. The standby thread serves those that have waited longer.
            if standby.is_none() || driven.now() < parked_at + NAP {
                signal.notify_one();
            }
        }
        if let Some(standby) = standby
            && let Err(error) = standby.lock_released(has_driver, || driven.deadline())
        {
            log::warn!("{error}");
        }
    }

    fn drive_as_standby(&mut self) -> Result<standby::Next> {
        let (now, has_driver) = (self.now(), self.shared.events.is_none());
        let Some(standby) = &mut self.shared.standby else { return Ok(standby::Next::Exit) };
        standby.begin_turn(now, has_driver)?;
        // A driver keeps the state's deadline itself, and wakes this thread as it leaves.
        let mut deadline = None;
        if !has_driver {
            self.poll_once()?;
            deadline = self.deadline();
        }
        let now = self.now();
        let Some(standby) = &mut self.shared.standby else { return Ok(standby::Next::Exit) };
        Ok(standby.end_turn(now, deadline))
    }

    fn stop(&mut self) {
        self.shared.driven.close();
        self.shared.parking.wake_all();
        self.reactor.waker.wake();
        let standby = self.shared.standby.take();
        MutexGuard::unlocked(&mut self.shared, || {
            self.deferral.suspend(|| {
                if let Some(standby) = standby {
                    standby.stop();
                }
            });
        });
    }
}

impl<D: Driven> Drop for Guard<'_, D> {
    #[inline]
    fn drop(&mut self) {
        if std::thread::panicking() && !self.was_panicking {
            self.break_down(panicked(D::NAME));
        }
        if !matches!(self.shared.life, Life::Broken(_)) {
            self.hand_over();
        }
    }
}

impl<D: Driven> Deref for Guard<'_, D> {
    type Target = D;

    fn deref(&self) -> &D {
        &self.shared.driven
    }
}

impl<D: Driven> DerefMut for Guard<'_, D> {
    fn deref_mut(&mut self) -> &mut D {
        &mut self.shared.driven
    }
}

#[cold]
fn inherited(name: &str) -> Error {
    Error::invalid(format!("this {name} was made before a fork, and only the parent can use it"))
}

#[cold]
fn panicked(name: &str) -> Error {
    Error::new(Cause::System, format!("a thread has panicked inside this {name}"))
}

/// The earlier of two times, where `None` is never.
fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    if is_sooner(a, b) { a } else { b }
}

/// Whether `a` comes before `b`, where `None` is never.
fn is_sooner(a: Option<Instant>, b: Option<Instant>) -> bool {
    a.is_some_and(|a| b.is_none_or(|b| a < b))
}
