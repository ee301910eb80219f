//! Locks that leave nothing behind for a forked child to trip on.
//!
//! They are the standard library's futexes, with parking_lot's interface. parking_lot itself keeps
//! every waiting thread of the process in one table, which a child inherits with its locks held and
//! with pointers into the stacks of threads that are gone.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{self, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use rankwire_proto::log::Deferral;

pub use crate::sys::fork::without_fork;

/// A lock that a panic does not poison. A forked child must not take one that it has inherited:
/// see [`Generation`](crate::Generation).
#[derive(Debug, Default)]
pub struct Mutex<T>(sync::Mutex<T>);

/// Holds a [`Mutex`] until it is dropped.
pub struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    /// `None` only while the guard is lent to a wait, or to [`unlocked`](Self::unlocked).
    held: Option<sync::MutexGuard<'a, T>>,
}

/// A condition variable. With no waiter, notifying it makes no system call.
#[derive(Debug, Default)]
pub struct Condvar {
    inner: sync::Condvar,
    /// It grows only under the waiters' mutex, so whoever changes the condition sees them.
    waiters: AtomicUsize,
}

/// A lock for what a forked child goes on using. A fork waits until it is free.
#[derive(Debug, Default)]
pub struct ForkSafe<T>(Mutex<T>);

impl<T> Mutex<T> {
    /// A lock that is free.
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    /// Waits for the lock.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard { mutex: self, held: Some(self.acquire()) }
    }

    /// Takes the lock if it is free.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let held = match self.0.try_lock() {
            Ok(held) => held,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(MutexGuard { mutex: self, held: Some(held) })
    }

    /// The value, which nobody else can be using.
    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn acquire(&self) -> sync::MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> MutexGuard<'_, T> {
    /// Runs `work` with the lock free, and takes it again even if `work` panics.
    pub fn unlocked<R>(guard: &mut Self, work: impl FnOnce() -> R) -> R {
        struct Relock<'a, 'b, T>(&'a mut MutexGuard<'b, T>);
        impl<T> Drop for Relock<'_, '_, T> {
            fn drop(&mut self) {
                self.0.held = Some(self.0.mutex.acquire());
            }
        }

        guard.held = None;
        let _relock = Relock(guard);
        work()
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.held.as_deref().expect("a guard that is not lent holds its lock")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_deref_mut().expect("a guard that is not lent holds its lock")
    }
}

impl<T: fmt::Debug> fmt::Debug for MutexGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl Condvar {
    /// One that nobody waits on.
    pub const fn new() -> Self {
        Self { inner: sync::Condvar::new(), waiters: AtomicUsize::new(0) }
    }

    /// Frees the lock until notified. Like every wait here, it may also end for no reason.
    pub fn wait<T>(&self, guard: &mut MutexGuard<T>) {
        self.wait_for(guard, Duration::MAX);
    }

    /// Like [`wait`](Self::wait), and says whether it lasted until `deadline`.
    pub fn wait_until<T>(&self, guard: &mut MutexGuard<T>, deadline: Instant) -> bool {
        self.wait_for(guard, deadline.saturating_duration_since(Instant::now()))
    }

    /// Like [`wait`](Self::wait), and says whether it lasted for all of `timeout`.
    pub fn wait_for<T>(&self, guard: &mut MutexGuard<T>, timeout: Duration) -> bool {
        let held = guard.held.take().expect("a guard that is not lent holds its lock");
        self.waiters.fetch_add(1, Relaxed);
        let (held, result) =
            self.inner.wait_timeout(held, timeout).unwrap_or_else(PoisonError::into_inner);
        self.waiters.fetch_sub(1, Relaxed);
        guard.held = Some(held);
        result.timed_out()
    }

    /// Wakes one waiter.
    pub fn notify_one(&self) {
        if self.waiters.load(Relaxed) > 0 {
            self.inner.notify_one();
        }
    }

    /// Wakes every waiter.
    pub fn notify_all(&self) {
        if self.waiters.load(Relaxed) > 0 {
            self.inner.notify_all();
        }
    }
}

impl<T> ForkSafe<T> {
    /// A lock that is free.
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// Runs `work` under the lock. It holds up every fork meanwhile, so it must not wait. Its log
    /// events, such as that of a socket that it drops, are emitted afterwards.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let _deferral = Deferral::begin();
        without_fork(|| work(&mut self.0.lock()))
    }
}
