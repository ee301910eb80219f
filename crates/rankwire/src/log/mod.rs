//! The logger of the command and the bindings, for a program with no `tracing` subscriber.
//!
//! It starts inside [`Config::load`](crate::Config::load), from the `RANKWIRE_LOG` that was read
//! there, so it adds no system call to a join.

mod writer;

use std::fmt::{self, Write as _};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use nix::poll::PollTimeout;
use rankwire_proto::Result;
use rankwire_socket::sync::{ForkSafe, without_fork};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, span};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

use self::writer::{Writer, is_stderr_ready};
use crate::config::Given;

static ENABLED: AtomicBool = AtomicBool::new(false);
/// What passes while there is no filter.
static DEFAULT_LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);
static FILTER: ForkSafe<Option<Targets>> = ForkSafe::new(None);
static DESTINATION: ForkSafe<Destination> = ForkSafe::new(Destination::Stderr);

/// How much a message matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Something failed, and no call could return that.
    Error = 1,
    /// A long wait, or a fault that was worked around.
    Warn,
    /// Listeners, links and joins.
    Info,
    /// Single attempts.
    Debug,
    /// Everything.
    Trace,
}

/// Takes each message that passes the filter. It runs on a thread of the library's, and must
/// call nothing in this library.
pub type Sink = Box<dyn Fn(Level, &str) + Send + Sync>;

#[derive(Clone)]
enum Destination {
    Stderr,
    Sink(Arc<Sink>),
    /// A sink that never waits, and so needs no thread.
    Prompt(fn(Level, &str)),
}

struct Record {
    level: Level,
    text: String,
    time: String,
}

/// Has the next load of a config start the logger, unless the program has a subscriber by then.
/// The filter is the process's: the last config that gives one sets it.
pub fn enable() {
    ENABLED.store(true, Relaxed);
}

/// Sends messages to `sink`, or with `None` to stderr. Once this returns, the old sink is done.
pub fn set_sink(sink: Option<Sink>) {
    redirect(sink.map_or(Destination::Stderr, |sink| Destination::Sink(Arc::new(sink))));
}

/// Sends messages to a `sink` that only queues them. It runs on the thread that logs.
pub fn set_prompt_sink(sink: fn(Level, &str)) {
    redirect(Destination::Prompt(sink));
}

/// Waits for up to a second until the messages so far have been written. A normal exit does so too.
pub fn flush() {
    Writer::get().flush();
}

/// Sets what passes while no config has given a filter. It starts as [`Level::Warn`].
pub fn set_default_level(level: Level) {
    if DEFAULT_LEVEL.swap(level as u8, Relaxed) != level as u8 {
        without_fork(tracing::callsite::rebuild_interest_cache);
    }
}

/// Whether a config has given a filter.
pub fn has_filter() -> bool {
    FILTER.with(|filter| filter.is_some())
}

pub(crate) fn start(filter: Option<&Given>) -> Result<()> {
    static IS_STARTED: ForkSafe<bool> = ForkSafe::new(false);
    if !ENABLED.load(Relaxed) {
        return Ok(());
    }
    if let Some(filter) = filter.map(parse).transpose()? {
        FILTER.with(|current| *current = Some(filter));
        // tracing has locks of its own.
        without_fork(tracing::callsite::rebuild_interest_cache);
    }
    IS_STARTED.with(|is_started| {
        if !std::mem::replace(is_started, true) {
            let _ = tracing::subscriber::set_global_default(Logger);
            crate::sys::at_exit(flush_at_exit);
        }
    });
    Ok(())
}

extern "C" fn flush_at_exit() {
    flush();
}

fn destination() -> Destination {
    DESTINATION.with(|destination| destination.clone())
}

fn redirect(to: Destination) {
    let writer = Writer::get();
    writer.flush();
    let _old = DESTINATION.with(|destination| std::mem::replace(destination, to));
    writer.wait_for_sink();
}

fn parse(given: &Given) -> Result<Targets> {
    let typed: Vec<&str> =
        given.value().split(',').map(str::trim).filter(|part| !part.is_empty()).collect();
    let filter: Targets = typed.join(",").parse().map_err(|why| given.refuse(why))?;
    // The parser takes a misspelt level for the name of a module, and would log nothing more.
    if let Some((word, _)) = filter.iter().find(|(target, _)| !target.starts_with("rankwire")) {
        return Err(given
            .refuse(format_args!("{word} is neither a level nor a part of rankwire"))
            .with_advice("use off, error, warn, info, debug or trace"));
    }
    let default = filter.default_level().unwrap_or(LevelFilter::WARN);
    Ok(filter.with_default(default))
}

struct Logger;

impl Subscriber for Logger {
    fn enabled(&self, event: &Metadata<'_>) -> bool {
        // `tracing::enabled!` asks with neither an event nor a span.
        !event.is_span()
            && FILTER.with(|filter| match filter {
                Some(filter) => filter.would_enable(event.target(), event.level()),
                None => Level::of(*event.level()) as u8 <= DEFAULT_LEVEL.load(Relaxed),
            })
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        let is_quiet = !has_filter() && DEFAULT_LEVEL.load(Relaxed) <= Level::Warn as u8;
        is_quiet.then_some(LevelFilter::WARN)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let level = Level::of(*event.metadata().level());
        let is_urgent = match destination() {
            Destination::Prompt(sink) => return sink(level, &text),
            Destination::Sink(_) => level <= Level::Warn,
            Destination::Stderr => level <= Level::Warn && is_stderr_ready(PollTimeout::ZERO),
        };
        Writer::get().post(Record::new(level, text), is_urgent);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

impl Record {
    fn new(level: Level, text: String) -> Self {
        let mut time = String::new();
        let _ = SystemTime.format_time(&mut format::Writer::new(&mut time));
        Self { level, text, time }
    }

    fn line(&self) -> String {
        let level = format!("{:?}", self.level).to_uppercase();
        format!("{} rankwire[{}] {level} {}\n", self.time, std::process::id(), self.text)
    }
}

impl Level {
    fn of(level: tracing::Level) -> Self {
        match level {
            tracing::Level::ERROR => Self::Error,
            tracing::Level::WARN => Self::Warn,
            tracing::Level::INFO => Self::Info,
            tracing::Level::DEBUG => Self::Debug,
            tracing::Level::TRACE => Self::Trace,
        }
    }
}
