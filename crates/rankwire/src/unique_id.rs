//! The value that tells ranks where to meet.

use std::fmt;

use rankwire_proto::error::Phase;
use rankwire_proto::{Endpoint, Error, Result};

use crate::{Config, root};

/// The whole of an id that stands for the root in the settings.
const WRITTEN_ROOT: &[u8] = b"rankwire: the root is in RANKWIRE_ROOT or NCCL_COMM_ID";

/// Where a job's root listens, and the job's key. One process makes it, and gives its bytes to
/// every rank. It is good for one join. Whoever has it can join, so keep it out of logs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId([u8; UniqueId::LEN]);

impl UniqueId {
    /// The length in bytes.
    pub const LEN: usize = 128;

    /// Starts a root in this process, which must live until every rank has joined.
    ///
    /// With `RANKWIRE_ROOT` or `NCCL_COMM_ID` set, this starts nothing and gives the same id in
    /// every process. Rank 0's join then starts the root at that address.
    pub fn new(config: &Config) -> Result<Self> {
        let settings = config.load()?;
        Ok(match settings.written_root() {
            Some(_) => Self::padded(WRITTEN_ROOT),
            None => Self::padded(&root::start_anywhere(&settings)?.to_bytes()),
        })
    }

    /// The id with these bytes. They are checked when it is used.
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        Self(bytes)
    }

    /// The bytes, to give to the ranks.
    pub fn as_bytes(&self) -> &[u8; Self::LEN] {
        &self.0
    }

    /// The root that it names, or `None` if that is left to the settings.
    pub(crate) fn endpoint(&self) -> Result<Option<Endpoint>> {
        if *self == Self::padded(WRITTEN_ROOT) {
            return Ok(None);
        }
        let endpoint = Endpoint::from_bytes(&std::array::from_fn(|i| self.0[i]));
        match endpoint {
            Ok(endpoint) if !endpoint.addresses.is_empty() => Ok(Some(endpoint)),
            Err(error) if error.cause == rankwire_proto::Cause::WrongVersion => Err(error),
            _ => Err(Error::invalid("these bytes are not a rankwire unique id")
                .with_phase(Phase::Setup)
                .with_likely("the id never reached this rank, or was cut short as if it were text")
                .with_advice("copy all 128 bytes from the process that made it")),
        }
    }

    fn padded(bytes: &[u8]) -> Self {
        Self(std::array::from_fn(|i| bytes.get(i).copied().unwrap_or(0)))
    }
}

impl TryFrom<&[u8]> for UniqueId {
    type Error = Error;

    fn try_from(bytes: &[u8]) -> Result<Self> {
        let wrong =
            |_| Error::invalid(format!("a unique id has {} bytes, not {}", Self::LEN, bytes.len()));
        bytes.try_into().map(Self).map_err(wrong)
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("UniqueId(hidden)")
    }
}
