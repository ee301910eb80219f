//! Groups made from a group.

use std::ffi::c_int;

use rankwire::{Result, UniqueId};

use super::join::rankwire_unique_id;
use super::{make, make_later, rankwire_group};
use crate::argument::{items, natural};
use crate::handle;
use crate::request::rankwire_request;

/// The color of a rank that takes part in a split and wants no group.
pub const RANKWIRE_NO_COLOR: c_int = -1;

/// Makes a group of the ranks that pass the same `color`, ordered by `key` and then by rank. Every
/// rank calls it, and one that passes RANKWIRE_NO_COLOR gets NULL. The new group shares this one's
/// connections, has its own tags and order of collectives, and may outlive this one.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_split(
    group: *mut rankwire_group,
    color: c_int,
    key: c_int,
    subgroup: Option<&mut *mut rankwire_group>,
) -> c_int {
    make(subgroup, || handle::get(group)?.0.split(colour(color), key))
}

/// Gives the group of these `ranks`, in this order, for collectives over a list. Only they call it,
/// and it sends nothing. Close it like any other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_among(
    group: *mut rankwire_group,
    ranks: *const c_int,
    count: usize,
    subgroup: Option<&mut *mut rankwire_group>,
) -> c_int {
    // SAFETY: the caller passes `count` ranks.
    make(subgroup, || handle::get(group)?.0.among(&unsafe { rank_list(ranks, count) }?))
}

/// Gives the group of this host's ranks, as `rankwire_among` would.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_on_this_host(
    group: *mut rankwire_group,
    subgroup: Option<&mut *mut rankwire_group>,
) -> c_int {
    make(subgroup, || handle::get(group)?.0.on_this_host())
}

/// Makes a group without the `excluded` ranks. Those that stay all pass the same list, and only
/// they call it. It works on a group that has failed, whichever ranks have died.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_shrink(
    group: *mut rankwire_group,
    excluded: *const c_int,
    count: usize,
    smaller: Option<&mut *mut rankwire_group>,
) -> c_int {
    // SAFETY: the caller passes `count` ranks.
    make(smaller, || handle::get(group)?.0.shrink(&unsafe { rank_list(excluded, count) }?))
}

/// Makes a group of `nranks`, in which these ranks keep their numbers. Each calls it: one or more
/// with a new `id`, and the rest with NULL. The new ranks call `rankwire_init` with that id.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_grow(
    group: *mut rankwire_group,
    id: Option<&rankwire_unique_id>,
    nranks: c_int,
    larger: Option<&mut *mut rankwire_group>,
) -> c_int {
    make(larger, || {
        handle::get(group)?.0.grow(id.map(UniqueId::from).as_ref(), natural(nranks, "nranks")?)
    })
}

/// Starts `rankwire_split`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_isplit(
    group: *mut rankwire_group,
    color: c_int,
    key: c_int,
    subgroup: *mut *mut rankwire_group,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    let split = || handle::get(group)?.0.isplit(colour(color), key);
    // SAFETY: the caller lends the output to the request.
    unsafe { make_later(subgroup, request, split) }
}

/// Starts `rankwire_shrink`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_ishrink(
    group: *mut rankwire_group,
    excluded: *const c_int,
    count: usize,
    smaller: *mut *mut rankwire_group,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    // SAFETY: the caller passes `count` ranks, and lends the output to the request.
    unsafe {
        make_later(smaller, request, || handle::get(group)?.0.ishrink(&rank_list(excluded, count)?))
    }
}

/// Starts `rankwire_grow`. It has two steps, and the second starts in a `rankwire_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_igrow(
    group: *mut rankwire_group,
    id: Option<&rankwire_unique_id>,
    nranks: c_int,
    larger: *mut *mut rankwire_group,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    let grow =
        || handle::get(group)?.0.igrow(id.map(UniqueId::from).as_ref(), natural(nranks, "nranks")?);
    // SAFETY: the caller lends the output to the request.
    unsafe { make_later(larger, request, grow) }
}

fn colour(color: c_int) -> Option<i32> {
    (color != RANKWIRE_NO_COLOR).then_some(color)
}

/// # Safety
/// `ranks` is NULL or points to `count` of them.
unsafe fn rank_list(ranks: *const c_int, count: usize) -> Result<Vec<u32>> {
    // SAFETY: this function's contract.
    let ranks = unsafe { items(ranks, count, "the list of ranks") }?;
    ranks.iter().map(|&rank| natural(rank, "a rank in the list")).collect()
}
