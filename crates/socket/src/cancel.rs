//! A flag that ends waits.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rankwire_proto::{Cause, Error, Result};

use crate::Waker;
use crate::poller::Signal;

/// A flag that ends waits, like NCCL's abort flag. Clones share it, and any thread may set or
/// clear it. It does nothing to the sockets themselves.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    set: AtomicBool,
    waiters: Mutex<Waiters>,
}

#[derive(Debug, Default)]
struct Waiters {
    wakers: Vec<Weak<Signal>>,
    /// Readable for as long as the flag is set. The first blocking call opens it.
    level: Option<Arc<Signal>>,
}

impl Cancel {
    /// A flag that is clear.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the flag, and wakes whoever waits under it.
    pub fn set(&self) {
        let waiters = self.0.waiters.lock();
        self.0.set.store(true, SeqCst);
        let wakers = waiters.wakers.iter().filter_map(Weak::upgrade);
        wakers.chain(waiters.level.clone()).for_each(|signal| signal.raise());
    }

    /// Clears the flag, so that calls can wait again.
    pub fn clear(&self) {
        let waiters = self.0.waiters.lock();
        waiters.level.iter().for_each(|signal| signal.lower());
        self.0.set.store(false, SeqCst);
    }

    /// Whether the flag is set.
    pub fn is_set(&self) -> bool {
        self.0.set.load(SeqCst)
    }

    /// Fails with [`Cause::Cancelled`] if the flag is set.
    pub fn check(&self) -> Result<()> {
        match self.is_set() {
            true => Err(Error::new(Cause::Cancelled, "the cancel flag ended the wait")),
            false => Ok(()),
        }
    }

    /// Wakes `waker` whenever the flag is set, for as long as a clone of `waker` lives.
    pub fn subscribe(&self, waker: &Waker) {
        let mut waiters = self.0.waiters.lock();
        waiters.wakers.retain(|waker| waker.strong_count() > 0);
        waiters.wakers.push(waker.downgrade());
    }

    /// A descriptor that becomes readable when the flag is set. Check the flag after this call.
    pub(crate) fn level(&self) -> Result<Arc<Signal>> {
        let is_ours = |signal: &Arc<Signal>| !signal.is_inherited();
        if let Some(signal) = self.0.waiters.lock().level.clone().filter(is_ours) {
            return Ok(signal);
        }
        // Opening waits for a fork to finish, and the child must not inherit the lock held.
        let fresh = Arc::new(Signal::new()?);
        let mut waiters = self.0.waiters.lock();
        let signal = waiters.level.take().filter(is_ours).unwrap_or_else(|| fresh.clone());
        Ok(waiters.level.insert(signal).clone())
    }
}
