//! A flag that ends waits.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use rankwire_proto::{Cause, Error, Result};

use crate::Waker;
use crate::poller::Notifier;
use crate::sync::ForkSafe;

/// A flag that ends waits, like NCCL's abort flag. Clones share it, and any thread may set or
/// clear it. It does nothing to the sockets themselves.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    set: AtomicBool,
    waiters: ForkSafe<Waiters>,
}

#[derive(Debug, Default)]
struct Waiters {
    wakers: Vec<Weak<Notifier>>,
    /// Readable for as long as the flag is set. The first blocking call opens it.
    level: Option<Arc<Notifier>>,
}

impl Cancel {
    /// A flag that is clear.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the flag, and wakes whoever waits under it.
    pub fn set(&self) {
        self.0.waiters.with(|waiters| {
            self.0.set.store(true, SeqCst);
            let wakers = waiters.wakers.iter().filter_map(Weak::upgrade);
            for notifier in wakers.chain(waiters.level.clone()) {
                notifier.raise();
            }
        });
    }

    /// Clears the flag, so that calls can wait again.
    pub fn clear(&self) {
        self.0.waiters.with(|waiters| {
            if let Some(notifier) = &waiters.level {
                notifier.lower();
            }
            self.0.set.store(false, SeqCst);
        });
    }

    /// Whether the flag is set.
    pub fn is_set(&self) -> bool {
        self.0.set.load(SeqCst)
    }

    /// Fails with [`Cause::Cancelled`] if the flag is set.
    pub fn check(&self) -> Result<()> {
        if self.is_set() {
            return Err(Error::new(Cause::Cancelled, "the cancel flag ended the wait"));
        }
        Ok(())
    }

    /// Wakes `waker` whenever the flag is set, for as long as a clone of `waker` lives.
    pub fn subscribe(&self, waker: &Waker) {
        self.0.waiters.with(|waiters| {
            waiters.wakers.retain(|waker| waker.strong_count() > 0);
            waiters.wakers.push(waker.downgrade());
        });
    }

    /// A descriptor that becomes readable when the flag is set. Check the flag after this call.
    pub(crate) fn level(&self) -> Result<Arc<Notifier>> {
        self.0.waiters.with(|waiters| match &waiters.level {
            Some(notifier) if !notifier.is_inherited() => Ok(notifier.clone()),
            _ => Ok(waiters.level.insert(Arc::new(Notifier::new()?)).clone()),
        })
    }
}
