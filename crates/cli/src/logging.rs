//! `RANKWIRE_LOG`.

use rankwire::{Config, Result};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Sends the library's log to stderr.
pub(crate) fn start() -> Result<()> {
    let mut filter = match Config::new().log_filter() {
        Some(given) => given.value().parse::<Targets>().map_err(|why| given.refuse(why))?,
        None => Targets::new(),
    };
    if filter.default_level().is_none() {
        filter = filter.with_default(LevelFilter::WARN);
    }
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    // A program that embeds the command may have a subscriber already, which then stays.
    let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
    Ok(())
}
