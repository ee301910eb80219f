//! What code says about a job.

use std::sync::Mutex;

use rankwire::{Config, Result};

use crate::handle::{self, lock};

/// Settings from code, which beat the environment and nccl.conf.
pub struct rankwire_config(Mutex<Config>);

/// The config behind a handle that may be NULL. Every way into the library passes here.
pub(crate) fn config_of(config: *const rankwire_config) -> Result<Config> {
    rankwire::log::enable();
    Ok(handle::optional(config)?.map_or_else(Config::new, |config| lock(&config.0).clone()))
}
