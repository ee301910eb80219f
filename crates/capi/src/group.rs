//! Groups of ranks.

use std::ffi::{c_char, c_int, c_void};

use rankwire::{Group, UniqueId};

use crate::argument::{Memory, natural, required, write_if_wanted};
use crate::config::{config_of, rankwire_config};
use crate::error::boundary;
use crate::handle;

/// Where a job's root listens, and the job's key.
#[repr(C)]
pub struct rankwire_unique_id {
    /// Copy all of them: they are not text.
    pub bytes: [c_char; 128],
}

/// Ranks that have found each other.
pub struct rankwire_group(Group);

/// Starts a root in this process.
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

/// Joins the job that `id` names.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_init(
    config: *const rankwire_config,
    id: Option<&rankwire_unique_id>,
    rank: c_int,
    nranks: c_int,
    group: Option<&mut *mut rankwire_group>,
) -> c_int {
    boundary(|| {
        let group = required(group, "group")?;
        let id = UniqueId::from_bytes(required(id, "id")?.bytes.map(|byte| byte as u8));
        let joined = Group::init(
            &config_of(config)?,
            &id,
            natural(rank, "rank")?,
            natural(nranks, "nranks")?,
        )?;
        *group = handle::new(rankwire_group(joined));
        Ok(())
    })
}

/// Gathers a block from each rank, in place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_allgather(
    group: *mut rankwire_group,
    all: *mut c_void,
    bytes_per_rank: usize,
) -> c_int {
    boundary(|| {
        let group = &handle::get(group)?.0;
        // SAFETY: the caller lends a block for each rank.
        let mut all = unsafe {
            Memory::new(all, bytes_per_rank.saturating_mul(group.size() as usize), "all")
        }?;
        group.allgather(all.as_mut())
    })
}

/// Sends block j to rank j.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_alltoall(
    group: *mut rankwire_group,
    send: *const c_void,
    recv: *mut c_void,
    bytes_per_rank: usize,
) -> c_int {
    boundary(|| {
        let group = &handle::get(group)?.0;
        let len = bytes_per_rank.saturating_mul(group.size() as usize);
        // SAFETY: the caller lends a block for each rank in both.
        let (send, mut recv) =
            unsafe { (Memory::new(send, len, "send")?, Memory::new(recv, len, "recv")?) };
        recv.copy_from(&send);
        group.alltoall(recv.as_mut())
    })
}

/// Copies the data of `root` to every rank.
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

/// Returns once every rank has called it.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_barrier(group: *mut rankwire_group) -> c_int {
    boundary(|| handle::get(group)?.0.barrier())
}

/// Sends a message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_send(
    group: *mut rankwire_group,
    peer: c_int,
    tag: c_int,
    data: *const c_void,
    bytes: usize,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller lends the buffer.
        let data = unsafe { Memory::new(data, bytes, "data") }?;
        handle::get(group)?.0.send(natural(peer, "peer")?, tag, data.as_ref())
    })
}

/// Receives a message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_recv(
    group: *mut rankwire_group,
    peer: c_int,
    tag: c_int,
    data: *mut c_void,
    capacity: usize,
    received: Option<&mut usize>,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller lends the buffer.
        let mut data = unsafe { Memory::new(data, capacity, "data") }?;
        let peer = (peer != -1).then(|| natural(peer, "peer")).transpose()?;
        let result = handle::get(group)?.0.recv(peer, tag, data.as_mut());
        let len = result.as_ref().map_or_else(
            |error| error.evidence.length.map(|len| len as usize),
            |envelope| Some(envelope.len),
        );
        if let Some(len) = len {
            write_if_wanted(received, len);
        }
        result.map(drop)
    })
}

/// Makes a group of the ranks that pass the same `color`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_split(
    group: *mut rankwire_group,
    color: c_int,
    key: c_int,
    subgroup: Option<&mut *mut rankwire_group>,
) -> c_int {
    boundary(|| {
        let subgroup = required(subgroup, "subgroup")?;
        let made = handle::get(group)?.0.split((color != -1).then_some(color), key)?;
        *subgroup = made.map_or(std::ptr::null_mut(), |made| handle::new(rankwire_group(made)));
        Ok(())
    })
}

/// Leaves the group and frees its handle.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_close(group: *mut rankwire_group) -> c_int {
    boundary(|| handle::take(group)?.map_or(Ok(()), |group| group.0.close()))
}
