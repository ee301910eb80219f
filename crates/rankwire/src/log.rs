//! The logger of the command and the bindings, for a program with no `tracing` subscriber.
//!
//! It starts inside [`Config::load`](crate::Config::load), from the `RANKWIRE_LOG` that was read
//! there, so it adds no system call to a join.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Once, PoisonError, RwLock};

use rankwire_proto::Result;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, span};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

use crate::config::Given;

static ENABLED: AtomicBool = AtomicBool::new(false);
/// What passes while there is no filter.
static DEFAULT_LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);
static FILTER: RwLock<Option<Targets>> = RwLock::new(None);
static SINK: RwLock<Option<Sink>> = RwLock::new(None);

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

/// Takes each message that passes the filter. Any thread may call it, and it must call nothing
/// in this library.
pub type Sink = Box<dyn Fn(Level, &str) + Send + Sync>;

/// Has the next load of a config start the logger, unless the program has a subscriber by then.
/// The filter is the process's: the last config that gives one sets it.
pub fn enable() {
    ENABLED.store(true, Relaxed);
}

/// Sends messages to `sink`, or with `None` to stderr. Once this returns, the old sink is done.
pub fn set_sink(sink: Option<Sink>) {
    *SINK.write().unwrap_or_else(PoisonError::into_inner) = sink;
}

/// Sets what passes while no config has given a filter. It starts as [`Level::Warn`].
pub fn set_default_level(level: Level) {
    if DEFAULT_LEVEL.swap(level as u8, Relaxed) != level as u8 {
        tracing::callsite::rebuild_interest_cache();
    }
}

/// Whether a config has given a filter.
pub fn has_filter() -> bool {
    FILTER.read().unwrap_or_else(PoisonError::into_inner).is_some()
}

pub(crate) fn start(filter: Option<&Given>) -> Result<()> {
    static START: Once = Once::new();
    if !ENABLED.load(Relaxed) {
        return Ok(());
    }
    if let Some(filter) = filter.map(parse).transpose()? {
        *FILTER.write().unwrap_or_else(PoisonError::into_inner) = Some(filter);
        tracing::callsite::rebuild_interest_cache();
    }
    START.call_once(|| drop(tracing::subscriber::set_global_default(Logger)));
    Ok(())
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
            && match &*FILTER.read().unwrap_or_else(PoisonError::into_inner) {
                Some(filter) => filter.would_enable(event.target(), event.level()),
                None => Level::of(*event.level()) as u8 <= DEFAULT_LEVEL.load(Relaxed),
            }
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
        let level = *event.metadata().level();
        match &*SINK.read().unwrap_or_else(PoisonError::into_inner) {
            Some(sink) => sink(Level::of(level), &text),
            None => {
                let mut line = String::new();
                let _ = SystemTime.format_time(&mut Writer::new(&mut line));
                let _ = writeln!(line, " rankwire[{}] {level} {text}", std::process::id());
                // One write, so that ranks that share a log do not cut into each other's lines.
                let _ = std::io::stderr().write_all(line.as_bytes());
            }
        }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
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
