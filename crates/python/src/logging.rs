//! The library's log, handed to Python's `logging`.
//!
//! Records are queued, because a thread that drives sockets must not wait for the interpreter. A
//! caller delivers them as it waits. For when there is no caller, a short-lived courier thread does.
#![allow(unsafe_code)]

use std::fmt::Write;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

use crate::error::Outcome;

/// While the interpreter is kept busy, records past this many are counted and dropped.
const MAX_QUEUED: usize = 4096;

/// Whether `RANKWIRE_LOG` chooses the records. If not, `LOWEST_LEVEL` does.
static HAS_FILTER: OnceLock<bool> = OnceLock::new();
static LOWEST_LEVEL: AtomicI32 = AtomicI32::new(0);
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

struct ToPython;

/// Starts logging if this is the first use, and takes note of the logger's level.
pub(crate) fn start(py: Python<'_>) -> Outcome<()> {
    LOWEST_LEVEL.store(module(py)?.call_method0("lowest_level")?.extract()?, SeqCst);
    if HAS_FILTER.get().is_none() {
        let filter = rankwire_cli::log_filter()?;
        HAS_FILTER.get_or_init(|| {
            let has_filter = filter.is_some();
            let wanted = dynamic_filter_fn(move |event, _| match &filter {
                Some(filter) => filter.would_enable(event.target(), event.level()),
                None => number(*event.level()) >= LOWEST_LEVEL.load(SeqCst),
            });
            // If the command has run in this process, its subscriber stays.
            let _ = tracing_subscriber::registry().with(ToPython.with_filter(wanted)).try_init();
            has_filter
        });
    }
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
        records.push((number(Level::WARN), format!("{dropped} more records were dropped")));
    }
    module(py)?.call_method1("emit", (records, HAS_FILTER.get())).map(drop)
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
            let _ = std::thread::Builder::new().name("rankwire-log".into()).spawn(|| self.carry());
        }
    }

    fn carry(&self) {
        let ending = lock(&self.ending);
        if !*ending {
            Python::try_attach(|py| deliver(py).map_err(|error| error.write_unraisable(py, None)));
        }
    }
}

impl<S: Subscriber> Layer<S> for ToPython {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        mailbox().post(number(*event.metadata().level()), message);
    }
}

fn mailbox() -> &'static Mailbox {
    // SAFETY: it points to a static or a leaked mailbox, which nobody borrows mutably.
    unsafe { &*MAILBOX.load(SeqCst) }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn module(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("rankwire._logging")
}

/// The number that `logging` has for `level`.
fn number(level: Level) -> i32 {
    match level {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        Level::DEBUG => 10,
        Level::TRACE => 5,
    }
}
