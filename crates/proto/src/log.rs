//! Log events that are safe to emit under a lock.
//!
//! A subscriber is the application's code: it may be slow, panic, or call the library. So while a
//! thread holds a reactor's lock, its events are queued, and reach the subscriber once the lock is
//! free. Anywhere else they reach it at once.
//!
//! ```
//! use rankwire_proto::log;
//!
//! let peer = 3;
//! log::debug!("dialling rank {peer}");
//! log::warn!(target: "rankwire", "rank {peer} is slow");
//! ```
//!
//! An event above the subscriber's highest level costs one atomic load, and is not formatted.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};

#[doc(hidden)]
pub use tracing;

pub use crate::{
    __log_debug as debug, __log_info as info, __log_trace as trace, __log_warn as warn,
};

type Work = Box<dyn FnOnce()>;

struct Queue {
    /// How many [`Deferral`]s this thread has.
    depth: Cell<usize>,
    is_empty: Cell<bool>,
    /// A thread-local with a destructor would keep the library from being unloaded. Nothing leaks,
    /// because the last `Deferral` takes the vector.
    work: Cell<ManuallyDrop<Vec<Work>>>,
}

thread_local! {
    static QUEUE: Queue = const {
        Queue {
            depth: Cell::new(0),
            is_empty: Cell::new(true),
            work: Cell::new(ManuallyDrop::new(Vec::new())),
        }
    };
}

/// Runs `work` on this thread as soon as it holds no reactor's lock, which may be at once.
///
/// It is for whatever runs the application's code or waits for another thread: a callback, dropping
/// one, or joining a thread.
pub fn after_unlock(work: impl FnOnce() + 'static) {
    QUEUE.with(|queue| {
        if queue.depth.get() == 0 {
            return work();
        }
        let mut queued = queue.work.take();
        queued.push(Box::new(work));
        queue.work.set(queued);
        queue.is_empty.set(false);
    });
}

/// Queues this thread's events, and its [`after_unlock`] work, until it is dropped. They nest.
#[derive(Debug)]
pub struct Deferral(PhantomData<*const ()>);

impl Deferral {
    /// Starts queueing.
    #[inline]
    pub fn begin() -> Self {
        QUEUE.with(|queue| queue.depth.set(queue.depth.get() + 1));
        Self(PhantomData)
    }

    /// Whether dropping this would run anything.
    #[inline]
    pub fn has_work(&self) -> bool {
        QUEUE.with(|queue| queue.depth.get() == 1 && !queue.is_empty.get())
    }

    /// Runs what is queued and then `work`, as if this had been dropped, and goes on queueing.
    #[inline]
    pub fn suspend<R>(&mut self, work: impl FnOnce() -> R) -> R {
        struct Resume;
        impl Drop for Resume {
            #[inline]
            fn drop(&mut self) {
                std::mem::forget(Deferral::begin());
            }
        }

        let _resume = Resume;
        drop(Self(PhantomData));
        work()
    }
}

impl Drop for Deferral {
    #[inline]
    fn drop(&mut self) {
        QUEUE.with(|queue| {
            queue.depth.set(queue.depth.get() - 1);
            if queue.depth.get() == 0 && !queue.is_empty.get() {
                queue.run();
            }
        });
    }
}

impl Queue {
    #[cold]
    fn run(&self) {
        self.is_empty.set(true);
        for work in ManuallyDrop::into_inner(self.work.take()) {
            if std::thread::panicking() {
                // A second panic that left this destructor would abort the process.
                let _ = catch_unwind(AssertUnwindSafe(work));
            } else {
                work();
            }
        }
    }
}

#[doc(hidden)]
#[macro_export]
macro_rules! __log_event {
    ($level:ident, target: $target:expr, $($format:tt)+) => {{
        use $crate::log::tracing::{Level, event, level_filters::LevelFilter};
        // Not `tracing::enabled!`, which calls the subscriber.
        if Level::$level <= LevelFilter::current() {
            let line = ::std::format!($($format)+);
            $crate::log::after_unlock(move || event!(target: $target, Level::$level, "{line}"));
        }
    }};
    ($level:ident, $($format:tt)+) => {
        $crate::__log_event!($level, target: ::std::module_path!(), $($format)+)
    };
}

/// Logs something that the user should see. It takes `format!`'s arguments.
#[doc(hidden)]
#[macro_export]
macro_rules! __log_warn {
    ($($event:tt)+) => { $crate::__log_event!(WARN, $($event)+) };
}

/// Logs a choice that the library has made. It takes `format!`'s arguments.
#[doc(hidden)]
#[macro_export]
macro_rules! __log_info {
    ($($event:tt)+) => { $crate::__log_event!(INFO, $($event)+) };
}

/// Logs a change of state. It takes `format!`'s arguments.
#[doc(hidden)]
#[macro_export]
macro_rules! __log_debug {
    ($($event:tt)+) => { $crate::__log_event!(DEBUG, $($event)+) };
}

/// Logs a step between two changes of state. It takes `format!`'s arguments.
#[doc(hidden)]
#[macro_export]
macro_rules! __log_trace {
    ($($event:tt)+) => { $crate::__log_event!(TRACE, $($event)+) };
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::rc::Rc;

    use super::*;

    fn push_later(done: &Rc<RefCell<Vec<u32>>>, number: u32) {
        let done = done.clone();
        after_unlock(move || done.borrow_mut().push(number));
    }

    #[test]
    fn work_waits_for_the_outermost_deferral_and_keeps_its_order() {
        let done = Rc::default();
        push_later(&done, 0);
        let outer = Deferral::begin();
        push_later(&done, 1);
        let mut inner = Deferral::begin();
        inner.suspend(|| push_later(&done, 2));
        assert!(!inner.has_work());
        drop(inner);
        assert_eq!(*done.borrow(), [0]);
        assert!(outer.has_work());
        drop(outer);
        assert_eq!(*done.borrow(), [0, 1, 2]);
    }

    #[test]
    fn a_deferral_resumes_after_its_work_has_panicked() {
        let done = Rc::default();
        let mut deferral = Deferral::begin();
        after_unlock(|| panic!("a subscriber's own bug"));
        assert!(catch_unwind(AssertUnwindSafe(|| deferral.suspend(|| ()))).is_err());
        push_later(&done, 1);
        assert!(done.borrow().is_empty());
        deferral.suspend(|| assert_eq!(*done.borrow(), [1]));
    }
}
