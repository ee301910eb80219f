//! The calls that every rank of a group makes.

use std::ffi::{c_int, c_void};

use rankwire::{Group, Result};

use super::rankwire_group;
use crate::argument::{Memory, items, natural};
use crate::error::boundary;
use crate::handle;
use crate::request::{rankwire_request, start, step};

/// Returns once every rank has called it.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_barrier(group: *mut rankwire_group) -> c_int {
    boundary(|| handle::get(group)?.0.barrier())
}

/// Copies `root`'s `data` to every rank. The root may return before the others have called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_broadcast(
    group: *mut rankwire_group,
    root: c_int,
    data: *mut c_void,
    bytes: usize,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller lends the buffer.
        let mut data = unsafe { Memory::new(data, bytes, "data") }?;
        handle::get(group)?.0.broadcast(natural(root, "root")?, data.as_mut())
    })
}

/// `all` has a block for each rank. Each rank fills its own, and gets the others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_allgather(
    group: *mut rankwire_group,
    all: *mut c_void,
    bytes_per_rank: usize,
) -> c_int {
    boundary(|| {
        let group = &handle::get(group)?.0;
        // SAFETY: the caller lends a block for each rank.
        group.allgather(unsafe { equal_blocks(group, all, bytes_per_rank, "all") }?.as_mut())
    })
}

/// An allgather whose blocks have these `sizes`, one for each rank, which every rank passes alike.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_allgatherv(
    group: *mut rankwire_group,
    all: *mut c_void,
    sizes: *const usize,
) -> c_int {
    boundary(|| {
        let group = &handle::get(group)?.0;
        // SAFETY: the caller passes a size, and lends a block, for each rank.
        let (mut all, sizes) = unsafe { sized_blocks(group, all, sizes) }?;
        group.allgatherv(all.as_mut(), sizes)
    })
}

/// Block j of `send` goes to rank j, and block j of `recv` comes from rank j. They may be the same
/// buffer, which saves a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_alltoall(
    group: *mut rankwire_group,
    send: *const c_void,
    recv: *mut c_void,
    bytes_per_rank: usize,
) -> c_int {
    boundary(|| {
        let group = &handle::get(group)?.0;
        // SAFETY: the caller lends a block for each rank in both.
        group.alltoall(unsafe { in_place(group, send, recv, bytes_per_rank) }?.as_mut())
    })
}

/// Starts `rankwire_barrier`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_ibarrier(
    group: *mut rankwire_group,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    start(request, || Ok(step(handle::get(group)?.0.ibarrier()?, drop)))
}

/// Starts `rankwire_broadcast`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_ibroadcast(
    group: *mut rankwire_group,
    root: c_int,
    data: *mut c_void,
    bytes: usize,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    start(request, || {
        // SAFETY: the caller lends the buffer to the request.
        let data = unsafe { Memory::new(data, bytes, "data") }?;
        Ok(step(handle::get(group)?.0.ibroadcast(natural(root, "root")?, data)?, drop))
    })
}

/// Starts `rankwire_allgather`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_iallgather(
    group: *mut rankwire_group,
    all: *mut c_void,
    bytes_per_rank: usize,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    start(request, || {
        let group = &handle::get(group)?.0;
        // SAFETY: the caller lends a block for each rank to the request.
        let all = unsafe { equal_blocks(group, all, bytes_per_rank, "all") }?;
        Ok(step(group.iallgather(all)?, drop))
    })
}

/// Starts `rankwire_allgatherv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_iallgatherv(
    group: *mut rankwire_group,
    all: *mut c_void,
    sizes: *const usize,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    start(request, || {
        let group = &handle::get(group)?.0;
        // SAFETY: the caller passes a size, and lends a block to the request, for each rank.
        let (all, sizes) = unsafe { sized_blocks(group, all, sizes) }?;
        Ok(step(group.iallgatherv(all, sizes)?, drop))
    })
}

/// Starts `rankwire_alltoall`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_ialltoall(
    group: *mut rankwire_group,
    send: *const c_void,
    recv: *mut c_void,
    bytes_per_rank: usize,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    start(request, || {
        let group = &handle::get(group)?.0;
        // SAFETY: the caller lends a block for each rank in both to the request.
        let data = unsafe { in_place(group, send, recv, bytes_per_rank) }?;
        Ok(step(group.ialltoall(data)?, drop))
    })
}

/// # Safety
/// As for [`Memory::new`], with `bytes` for each rank.
unsafe fn equal_blocks(
    group: &Group,
    start: *const c_void,
    bytes: usize,
    name: &str,
) -> Result<Memory> {
    // SAFETY: this function's contract.
    unsafe { Memory::new(start, bytes.saturating_mul(group.size() as usize), name) }
}

/// # Safety
/// `sizes` is NULL or has one for each rank, and `all` is as for [`Memory::new`] with their sum.
unsafe fn sized_blocks<'a>(
    group: &Group,
    all: *mut c_void,
    sizes: *const usize,
) -> Result<(Memory, &'a [usize])> {
    // SAFETY: this function's contract.
    unsafe {
        let sizes = items(sizes, group.size() as usize, "sizes")?;
        Ok((Memory::new(all, sizes.iter().copied().fold(0, usize::saturating_add), "all")?, sizes))
    }
}

/// `recv`, filled from `send`.
///
/// # Safety
/// Both are as for [`equal_blocks`].
unsafe fn in_place(
    group: &Group,
    send: *const c_void,
    recv: *mut c_void,
    bytes: usize,
) -> Result<Memory> {
    // SAFETY: this function's contract.
    let (send, mut recv) = unsafe {
        (equal_blocks(group, send, bytes, "send")?, equal_blocks(group, recv, bytes, "recv")?)
    };
    recv.copy_from(&send);
    Ok(recv)
}
