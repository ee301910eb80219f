//! The library's log, handed to Python's `logging`.
//!
//! Records are queued, because a thread that drives sockets must not wait for the interpreter. A
//! caller delivers them as it waits. For when there is no caller, a short-lived courier thread does.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rankwire::log::{self, Level};
use rankwire::socket::thread;

/// While the interpreter is kept busy, records past this many are counted and dropped.
const MAX_QUEUED: usize = 4096;

/// Replaced in a forked child, where its locks may be held by threads that are not there.
static MAILBOX: AtomicPtr<Mailbox> = AtomicPtr::new((&raw const FIRST_MAILBOX).cast_mut());
static FIRST_MAILBOX: Mailbox = Mailbox::new();

struct Mailbox {
    queue: Mutex<Queue>,
    has_mail: AtomicBool,
    /// Whether the interpreter is ending. A courier holds the lock for as long as it is attached.
    ending: Mutex<bool>,
}

#[derive(Default)]
struct Queue {
    records: Vec<(i32, String)>,
    dropped: usize,
}

/// Starts logging if this is the first use, and takes note of the logger's level.
pub(crate) fn start(py: Python<'_>) -> PyResult<()> {
    static START: Once = Once::new();
    START.call_once(|| {
        log::set_prompt_sink(|level, text| mailbox().post(number(level), text.into()));
        log::enable();
    });
    let lowest: i32 = module(py)?.call_method0(intern!(py, "lowest_level"))?.extract()?;
    let levels = [Level::Trace, Level::Debug, Level::Info, Level::Warn];
    log::set_default_level(
        levels.into_iter().find(|&level| number(level) >= lowest).unwrap_or(Level::Error),
    );
    Ok(())
}

/// Hands the queued records to `logging`.
pub(crate) fn deliver(py: Python<'_>) -> PyResult<()> {
    let mailbox = mailbox();
    if !mailbox.has_mail.load(SeqCst) {
        return Ok(());
    }
    let Queue { mut records, dropped } = {
        let mut queue = lock(&mailbox.queue);
        mailbox.has_mail.store(false, SeqCst);
        std::mem::take(&mut *queue)
    };
    if dropped > 0 {
        records.push((number(Level::Warn), format!("{dropped} more records were dropped")));
    }
    module(py)?.call_method1("emit", (records, log::has_filter())).map(drop)
}

/// Delivers what is left, and keeps couriers out of an interpreter that is ending.
#[pyfunction]
pub(crate) fn stop_logging(py: Python<'_>) -> PyResult<()> {
    py.detach(|| *lock(&mailbox().ending) = true);
    deliver(py)
}

/// In a forked child, forgets the parent's records and couriers.
#[pyfunction]
pub(crate) fn restart_logging() {
    MAILBOX.store(Box::leak(Box::new(Mailbox::new())), SeqCst);
}

impl Mailbox {
    const fn new() -> Self {
        let queue = Mutex::new(Queue { records: Vec::new(), dropped: 0 });
        Self { queue, has_mail: AtomicBool::new(false), ending: Mutex::new(false) }
    }

    fn post(&'static self, level: i32, message: String) {
        let mut queue = lock(&self.queue);
        match queue.records.len() {
            ..MAX_QUEUED => queue.records.push((level, message)),
            _ => queue.dropped += 1,
        }
        if !self.has_mail.swap(true, SeqCst) {
            // Without a courier, the next call delivers.
            let _ = thread::spawn("rankwire-log", || self.carry());
        }
    }

    fn carry(&self) {
        let ending = lock(&self.ending);
        if !*ending {
            Python::try_attach(|py| deliver(py).map_err(|error| error.write_unraisable(py, None)));
        }
    }
}

fn mailbox() -> &'static Mailbox {
    // SAFETY: it points to a static or a leaked mailbox, which nobody borrows mutably.
    unsafe { &*MAILBOX.load(SeqCst) }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn module(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(MODULE.get_or_try_init(py, || py.import("rankwire._logging").map(Bound::unbind))?.bind(py))
}

/// The number that `logging` has for `level`.
fn number(level: Level) -> i32 {
    match level {
        Level::Error => 40,
        Level::Warn => 30,
        Level::Info => 20,
        Level::Debug => 10,
        Level::Trace => 5,
    }
}
