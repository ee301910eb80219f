//! What the reactor takes from the operating system, rebuilt on shuttle's scheduler.
//!
//! Time is virtual, and moves only when every thread sleeps. So a wake-up that is lost shows as a
//! thread that is late, or as all of them asleep for ever.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rankwire_proto::{Cause, Error, Result};

pub const MAX_KEY: u64 = u64::MAX;

thread_local! {
    /// Shuttle runs all threads of a model on one real thread, so they share this.
    static KERNEL: RefCell<Option<Arc<Kernel>>> = const { RefCell::new(None) };
}

struct Kernel {
    state: shuttle::sync::Mutex<State>,
    changed: shuttle::sync::Condvar,
}

/// A kind of wake-up that the kernel swallows, to show that the model notices.
#[derive(Clone, Copy, PartialEq)]
pub enum Lost {
    Wakers,
    Notifications,
    Watches,
}

struct State {
    now: Instant,
    fault: Option<Lost>,
    pollers: Vec<Epoll>,
    /// How many threads are neither asleep here nor finished.
    running: usize,
    sleepers: BTreeMap<u64, Sleeper>,
    last_sleeper: u64,
    /// How often every thread has been asleep with no timer, and has been woken to end the run.
    hangs: u64,
    violation: Option<&'static str>,
}

#[derive(Default)]
struct Epoll {
    /// Edge-triggered: a wait takes these keys away.
    ready: BTreeSet<u64>,
    /// Level-triggered: the poller that this one watches.
    watched: Option<usize>,
}

struct Sleeper {
    until: Option<Instant>,
    is_woken: Box<dyn Fn(&State) -> bool + Send>,
}

/// Starts a run, with the calling thread as its only one.
pub fn boot(fault: Option<Lost>) {
    let state = State {
        now: Instant::now(),
        fault,
        pollers: Vec::new(),
        running: 1,
        sleepers: BTreeMap::new(),
        last_sleeper: 0,
        hangs: 0,
        violation: None,
    };
    KERNEL.set(Some(Arc::new(Kernel {
        state: shuttle::sync::Mutex::new(state),
        changed: Default::default(),
    })));
}

/// Fails the run at its [`verdict`] unless `holds`. A panic here could unwind through a lock.
pub fn expect(holds: bool, otherwise: &'static str) {
    if !holds {
        syscall(|state| _ = state.violation.get_or_insert(otherwise));
    }
}

pub fn verdict() {
    if let Some(violation) = syscall(|state| state.violation) {
        panic!("a wake-up was lost: {violation}");
    }
}

pub fn now() -> Instant {
    syscall(|state| state.now)
}

pub fn pause(time: Duration) {
    sleep(Some(now() + time), |_| false);
}

fn kernel() -> Arc<Kernel> {
    KERNEL.with_borrow(|kernel| kernel.clone().unwrap())
}

/// Each of these is a point at which shuttle may switch threads.
fn syscall<T>(call: impl FnOnce(&mut State) -> T) -> T {
    let kernel = kernel();
    let mut state = kernel.state.lock().unwrap();
    let value = call(&mut state);
    if state.schedule() {
        kernel.changed.notify_all();
    }
    value
}

fn sleep(until: Option<Instant>, is_woken: impl Fn(&State) -> bool + Send + 'static) {
    let id = syscall(|state| {
        state.running -= 1;
        state.last_sleeper += 1;
        state.sleepers.insert(state.last_sleeper, Sleeper { until, is_woken: Box::new(is_woken) });
        state.last_sleeper
    });
    let kernel = kernel();
    let state = kernel.state.lock().unwrap();
    drop(kernel.changed.wait_while(state, |state| state.sleepers.contains_key(&id)));
}

impl State {
    /// Wakes the sleepers that are due, moving the clock if no thread could run otherwise. Says
    /// whether it woke any.
    fn schedule(&mut self) -> bool {
        let is_due = |state: &Self, sleeper: &Sleeper| {
            (sleeper.is_woken)(state) || sleeper.until.is_some_and(|until| until <= state.now)
        };
        if self.running == 0 && !self.sleepers.values().any(|sleeper| is_due(self, sleeper)) {
            let next = self.sleepers.values().filter_map(|sleeper| sleeper.until).min();
            let Some(next) = next else {
                self.violation.get_or_insert("every thread sleeps for ever");
                self.hangs += 1;
                self.running = std::mem::take(&mut self.sleepers).len();
                return true;
            };
            self.now = next;
        }
        let mut sleepers = std::mem::take(&mut self.sleepers);
        let before = sleepers.len();
        sleepers.retain(|_, sleeper| !is_due(self, sleeper));
        let woken = before - sleepers.len();
        self.sleepers = sleepers;
        self.running += woken;
        woken > 0
    }

    fn is_readable(&self, poller: usize) -> bool {
        let epoll = &self.pollers[poller];
        !epoll.ready.is_empty() || epoll.watched.is_some_and(|inner| self.is_readable(inner))
    }
}

#[derive(Clone)]
pub struct Poller(usize);

pub struct Events(pub BTreeSet<u64>);

impl Events {
    pub fn with_capacity(_: usize) -> Self {
        Self(BTreeSet::new())
    }
}

impl Poller {
    pub fn new() -> Self {
        syscall(|state| {
            state.pollers.push(Epoll::default());
            Self(state.pollers.len() - 1)
        })
    }

    pub fn around(_: &Poller) -> Result<Self> {
        Ok(Self::new())
    }

    pub fn set_nested_interest(&self, inner: &Poller, wakes: bool) -> Result<()> {
        syscall(|state| {
            let is_lost = state.fault == Some(Lost::Watches);
            state.pollers[self.0].watched = (wakes && !is_lost).then_some(inner.0);
        });
        Ok(())
    }

    /// Makes `key` ready, as a packet does.
    pub fn deliver(&self, key: u64) {
        syscall(|state| state.pollers[self.0].ready.insert(key));
    }

    pub fn wait(&self, events: &mut Events, timeout: Option<Duration>) -> Result<()> {
        let poller = self.0;
        let until = timeout.map(|timeout| now() + timeout);
        let hangs = syscall(|state| state.hangs);
        // Like epoll, it sleeps on if another thread has taken the events that woke it.
        while !syscall(|state| {
            let is_over = state.is_readable(poller) || until.is_some_and(|at| at <= state.now);
            events.0 = std::mem::take(&mut state.pollers[poller].ready);
            is_over || state.hangs != hangs
        }) {
            sleep(until, move |state| state.is_readable(poller));
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct Waker(Poller, u64);

impl Waker {
    pub fn new(poller: &Poller, key: u64) -> Result<Self> {
        Ok(Self(poller.clone(), key))
    }

    pub fn wake(&self) {
        // Only the reactor's own waker is faulty, so that the standby thread can still be stopped.
        if self.1 != MAX_KEY || syscall(|state| state.fault != Some(Lost::Wakers)) {
            self.0.deliver(self.1);
        }
    }
}

#[derive(Clone, Default)]
pub struct Cancel(Arc<(AtomicBool, std::sync::OnceLock<Waker>)>);

impl Cancel {
    pub fn subscribe(&self, waker: &Waker) {
        assert!(self.0.1.set(waker.clone()).is_ok());
    }

    pub fn set(&self) {
        syscall(|_| self.0.0.store(true, SeqCst));
        self.0.1.get().unwrap().wake();
    }

    pub fn is_set(&self) -> bool {
        syscall(|_| self.0.0.load(SeqCst))
    }

    pub fn check(&self) -> Result<()> {
        if self.is_set() { Err(Error::new(Cause::Cancelled, "the flag is set")) } else { Ok(()) }
    }
}

/// The model never forks.
#[derive(Clone, Copy)]
pub struct Generation;

impl Generation {
    pub fn current() -> Self {
        Self
    }

    pub fn is_inherited(self) -> bool {
        false
    }
}

pub mod thread {
    use super::*;

    pub struct JoinHandle(Arc<AtomicBool>);

    pub fn spawn(_name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle> {
        let has_ended = Arc::new(AtomicBool::new(false));
        let handle = JoinHandle(has_ended.clone());
        syscall(|state| state.running += 1);
        shuttle::thread::spawn(move || {
            run();
            syscall(|state| {
                has_ended.store(true, SeqCst);
                state.running -= 1;
            });
        });
        Ok(handle)
    }

    impl JoinHandle {
        pub fn join(self) {
            while !self.0.load(SeqCst) {
                let has_ended = self.0.clone();
                sleep(None, move |_| has_ended.load(SeqCst));
            }
        }
    }
}

pub mod sync {
    use std::ops::{Deref, DerefMut};

    use super::*;

    pub struct Mutex<T>(shuttle::sync::Mutex<T>);

    pub struct MutexGuard<'a, T>(&'a Mutex<T>, Option<shuttle::sync::MutexGuard<'a, T>>);

    /// For one waiter, which is how the reactor uses it.
    pub struct Condvar(Arc<AtomicBool>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(shuttle::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            MutexGuard(self, Some(self.0.lock().unwrap()))
        }
    }

    impl<T> MutexGuard<'_, T> {
        pub fn unlocked<R>(guard: &mut Self, work: impl FnOnce() -> R) -> R {
            guard.1 = None;
            let value = work();
            *guard = guard.0.lock();
            value
        }
    }

    impl<T> Deref for MutexGuard<'_, T> {
        type Target = T;

        fn deref(&self) -> &T {
            self.1.as_ref().unwrap()
        }
    }

    impl<T> DerefMut for MutexGuard<'_, T> {
        fn deref_mut(&mut self) -> &mut T {
            self.1.as_mut().unwrap()
        }
    }

    impl Condvar {
        pub fn new() -> Self {
            Self(Arc::default())
        }

        pub fn notify_one(&self) {
            syscall(|state| self.0.store(state.fault != Some(Lost::Notifications), SeqCst));
        }

        pub fn wait<T>(&self, guard: &mut MutexGuard<T>) {
            self.sleep(guard, None);
        }

        pub fn wait_until<T>(&self, guard: &mut MutexGuard<T>, until: Instant) -> bool {
            self.sleep(guard, Some(until));
            until <= now()
        }

        fn sleep<T>(&self, guard: &mut MutexGuard<T>, until: Option<Instant>) {
            // A notification that came before the wait is lost, as a real one is.
            self.0.store(false, SeqCst);
            let is_notified = self.0.clone();
            MutexGuard::unlocked(guard, || sleep(until, move |_| is_notified.load(SeqCst)));
        }
    }
}
