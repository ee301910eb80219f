//! The options that say where a job meets, and which of its ranks this process is.

use rankwire::Config;
use rankwire::config::Setting;

#[derive(clap::Args)]
pub(crate) struct Place {
    /// Where to meet: rank 0's address or name, and perhaps a port
    #[arg(long, value_name = "ADDR")]
    pub(crate) root: Option<String>,
    /// This process's rank, where no launcher gives one
    #[arg(long, value_name = "R", requires = "nranks")]
    rank: Option<u32>,
    /// How many times the job runs this command
    #[arg(long, value_name = "N", requires = "rank")]
    nranks: Option<u32>,
    /// Seconds to wait for the other ranks, or "none" [default: RANKWIRE_TIMEOUT, or 600 for run
    /// and 60 for check]
    #[arg(long, value_name = "S")]
    pub(crate) timeout: Option<String>,
}

impl Place {
    /// The settings, with these options over them.
    pub(crate) fn config(&self) -> Config {
        let mut config = Config::new();
        if let Some(root) = &self.root {
            config = config.with_flag(Setting::Root, "--root", root);
        }
        if let Some(timeout) = &self.timeout {
            config = config.with_flag(Setting::Timeout, "--timeout", timeout);
        }
        config
    }

    /// The rank and the number of ranks, if they were given.
    pub(crate) fn given(&self) -> Option<(u32, u32)> {
        self.rank.zip(self.nranks)
    }
}
