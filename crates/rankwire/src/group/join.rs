//! Making a group out of separate processes.

use std::sync::Arc;

use rankwire_proto::group::Outcome;
use rankwire_proto::{Cause, Error, Result};

use super::Group;
use crate::engine::{Engine, Patience};
use crate::{Config, Request, Settings, UniqueId};

/// A join in flight. Dropping it gives the join up.
struct Joining {
    engine: Arc<Engine>,
    request: Option<Request<Outcome>>,
}

impl Group {
    /// Joins the job that `id` names. It returns once all `nranks` have come.
    pub fn init(config: &Config, id: &UniqueId, rank: u32, nranks: u32) -> Result<Self> {
        Self::start_join(config.load()?, Some(id), rank, nranks, false)?.wait()
    }

    /// Joins at the root in the settings or the launcher's variables, or else on this host alone.
    pub fn join(config: &Config, rank: u32, nranks: u32) -> Result<Self> {
        Self::start_join(config.load()?, None, rank, nranks, false)?.wait()
    }

    /// Like [`join`](Self::join), with the rank and the size that the launcher gave this process.
    pub fn from_launcher(config: &Config) -> Result<Self> {
        let settings = config.load()?;
        let launch = settings.launch()?;
        Self::start_join(settings, None, launch.rank, launch.nranks, false)?.wait()
    }

    /// Starts [`init`](Self::init).
    pub fn iinit(config: &Config, id: &UniqueId, rank: u32, nranks: u32) -> Result<Request<Self>> {
        Self::start_join(config.load()?, Some(id), rank, nranks, true)
    }

    /// Starts [`join`](Self::join).
    pub fn ijoin(config: &Config, rank: u32, nranks: u32) -> Result<Request<Self>> {
        Self::start_join(config.load()?, None, rank, nranks, true)
    }

    /// Starts [`from_launcher`](Self::from_launcher).
    pub fn ifrom_launcher(config: &Config) -> Result<Request<Self>> {
        let settings = config.load()?;
        let launch = settings.launch()?;
        Self::start_join(settings, None, launch.rank, launch.nranks, true)
    }

    /// With `unattended`, the join goes on while nobody waits for it.
    pub(super) fn start_join(
        settings: Settings,
        id: Option<&UniqueId>,
        rank: u32,
        nranks: u32,
        unattended: bool,
    ) -> Result<Request<Self>> {
        let (engine, join) = Engine::start(settings, id, rank, nranks)?;
        engine.start_standby(!unattended).map_err(|error| engine.join_failed(error))?;
        let mut joining = Joining { request: Some(Request::of_node(&engine, Some(join))), engine };
        Ok(Request::new(move |patience| joining.advance(patience)))
    }
}

impl Joining {
    fn advance(&mut self, patience: Patience) -> Result<Option<Group>> {
        let Some(request) = &mut self.request else { return Ok(None) };
        let joined = match request.advance(patience) {
            Ok(None) => return Ok(None),
            Err(error) if error.cause == Cause::Cancelled => return Err(error),
            Err(error) => Err(error),
            Ok(Some(outcome)) => match outcome.group {
                Some(world) => Group::new(&self.engine, world),
                None => Err(Error::invalid("the join made no group")),
            },
        };
        self.request = None;
        joined.map(Some).map_err(|error| self.engine.join_failed(error))
    }
}

impl Drop for Joining {
    fn drop(&mut self) {
        if self.request.is_some() {
            self.engine.join_failed(Error::new(Cause::Cancelled, "the join was given up"));
        }
    }
}
