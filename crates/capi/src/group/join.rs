//! Making a group out of separate processes.

use std::ffi::{c_char, c_int};

use rankwire::{Group, Result, UniqueId};

use super::{make, make_later, rankwire_group};
use crate::argument::{natural, required};
use crate::config::{config_of, rankwire_config};
use crate::error::boundary;
use crate::request::rankwire_request;

/// Where a job's root listens, and the job's key. It is good for one join. Whoever has it can join,
/// so keep it out of logs.
#[repr(C)]
pub struct rankwire_unique_id {
    /// Copy all of them: they are not text.
    pub bytes: [c_char; 128],
}

/// Starts a root in this process, which need not be a rank, and must live until every rank has
/// joined. With RANKWIRE_ROOT or NCCL_COMM_ID set it starts nothing and gives the same id in every
/// process, and rank 0's `rankwire_init` starts the root.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_get_unique_id(
    config: *const rankwire_config,
    id: Option<&mut rankwire_unique_id>,
) -> c_int {
    boundary(|| {
        let id = required(id, "id")?;
        id.bytes = UniqueId::new(&config_of(config)?)?.as_bytes().map(|byte| byte as c_char);
        Ok(())
    })
}

/// Joins the job that `id` names. It returns once all `nranks` have come.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_init(
    config: *const rankwire_config,
    id: Option<&rankwire_unique_id>,
    rank: c_int,
    nranks: c_int,
    group: Option<&mut *mut rankwire_group>,
) -> c_int {
    make(group, || {
        let (rank, nranks) = place(rank, nranks)?;
        Group::init(&config_of(config)?, &required(id, "id")?.into(), rank, nranks)
    })
}

/// Joins at the root in the settings or the launcher's variables, or else on this host alone.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_join(
    config: *const rankwire_config,
    rank: c_int,
    nranks: c_int,
    group: Option<&mut *mut rankwire_group>,
) -> c_int {
    make(group, || {
        let (rank, nranks) = place(rank, nranks)?;
        Group::join(&config_of(config)?, rank, nranks)
    })
}

/// Like `rankwire_join`, with the rank and size that torchrun, srun or an MPI launcher gave.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_join_from_launcher(
    config: *const rankwire_config,
    group: Option<&mut *mut rankwire_group>,
) -> c_int {
    make(group, || Group::from_launcher(&config_of(config)?))
}

/// Starts `rankwire_init`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_iinit(
    config: *const rankwire_config,
    id: Option<&rankwire_unique_id>,
    rank: c_int,
    nranks: c_int,
    group: *mut *mut rankwire_group,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    let init = || {
        let (rank, nranks) = place(rank, nranks)?;
        Group::iinit(&config_of(config)?, &required(id, "id")?.into(), rank, nranks)
    };
    // SAFETY: the caller lends the output to the request.
    unsafe { make_later(group, request, init) }
}

/// Starts `rankwire_join`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_ijoin(
    config: *const rankwire_config,
    rank: c_int,
    nranks: c_int,
    group: *mut *mut rankwire_group,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    let join = || {
        let (rank, nranks) = place(rank, nranks)?;
        Group::ijoin(&config_of(config)?, rank, nranks)
    };
    // SAFETY: the caller lends the output to the request.
    unsafe { make_later(group, request, join) }
}

/// Starts `rankwire_join_from_launcher`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_ijoin_from_launcher(
    config: *const rankwire_config,
    group: *mut *mut rankwire_group,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    let join = || Group::ifrom_launcher(&config_of(config)?);
    // SAFETY: the caller lends the output to the request.
    unsafe { make_later(group, request, join) }
}

impl From<&rankwire_unique_id> for UniqueId {
    fn from(id: &rankwire_unique_id) -> Self {
        Self::from_bytes(id.bytes.map(|byte| byte as u8))
    }
}

fn place(rank: c_int, nranks: c_int) -> Result<(u32, u32)> {
    Ok((natural(rank, "rank")?, natural(nranks, "nranks")?))
}
