//! A group of ranks: who is in it, and how it ends.

pub mod collectives;
pub mod join;
pub mod messages;
pub mod subgroups;

use std::ffi::{c_char, c_int, c_void};

use rankwire::error::Party;
use rankwire::{Error, Group, Link, Request, Result};

use crate::argument::{self, Later, items_mut, natural, required, write_if_wanted, write_list};
use crate::diagnosis::{rankwire_finding_callback, rankwire_party, show};
use crate::error::{boundary, last_error};
use crate::handle;
use crate::request::{rankwire_request, start, step};

/// Ranks that have found each other. Any thread may make any call. Collectives are matched in the
/// order that each rank makes them, so threads that make them at once need a group each.
pub struct rankwire_group(pub(crate) Group);

/// Where a rank stands in a group. Hosts are told apart by their network namespaces, never by their
/// names, and are numbered in the order of their lowest ranks.
#[repr(C)]
pub struct rankwire_group_info {
    /// This rank.
    pub rank: c_int,
    /// How many ranks there are.
    pub nranks: c_int,
    /// This rank's place among the ranks of its host.
    pub local_rank: c_int,
    /// How many ranks its host has.
    pub local_nranks: c_int,
    /// Its host's number.
    pub host: c_int,
    /// How many hosts there are.
    pub nhosts: c_int,
}

/// A connection, as the kernel has it. A Unix socket has no addresses.
#[repr(C)]
pub struct rankwire_link {
    /// This end.
    pub local: rankwire_party,
    /// The other end.
    pub peer: rankwire_party,
    /// 1 if it uses TLS.
    pub encrypted: c_int,
}

/// Tells this rank's place in the group.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_get_info(
    group: *const rankwire_group,
    info: Option<&mut rankwire_group_info>,
) -> c_int {
    boundary(|| {
        let group = &handle::get(group)?.0;
        *required(info, "info")? = rankwire_group_info {
            rank: group.rank() as c_int,
            nranks: group.size() as c_int,
            local_rank: group.local_rank() as c_int,
            local_nranks: group.local_ranks().len() as c_int,
            host: group.host_index() as c_int,
            nhosts: group.host_count() as c_int,
        };
        Ok(())
    })
}

/// Tells the number of `rank`'s host, and who that rank is. Either output may be NULL.
/// `party->rank` is the rank that it joined as, by which errors name it.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_get_rank(
    group: *const rankwire_group,
    rank: c_int,
    host: Option<&mut c_int>,
    party: Option<&mut rankwire_party>,
) -> c_int {
    boundary(|| {
        let (group, rank) = (&handle::get(group)?.0, natural(rank, "rank")?);
        write_if_wanted(host, group.host_of(rank)? as c_int);
        write_if_wanted(party, (&group.party(rank)?).into());
        Ok(())
    })
}

/// Lists the ranks of a host, in ascending order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_get_host_ranks(
    group: *const rankwire_group,
    host: c_int,
    ranks: *mut c_int,
    capacity: usize,
    count: Option<&mut usize>,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller passes room for `capacity` ranks.
        let room = unsafe { items_mut(ranks, capacity, "ranks") }?;
        let (group, count) = (&handle::get(group)?.0, required(count, "count")?);
        let ranks = group.host_ranks(natural(host, "host")? as usize)?;
        *count = write_list(room, ranks.iter().map(|&rank| rank as c_int));
        Ok(())
    })
}

/// Lists this rank's connections, for all groups of its join.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_get_links(
    group: *const rankwire_group,
    links: *mut rankwire_link,
    capacity: usize,
    count: Option<&mut usize>,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller passes room for `capacity` links.
        let room = unsafe { items_mut(links, capacity, "links") }?;
        let (group, count) = (&handle::get(group)?.0, required(count, "count")?);
        *count = write_list(room, group.links().into_iter().map(rankwire_link::from));
        Ok(())
    })
}

/// Shows `callback` each thing that this rank has found wrong and worked around.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_get_findings(
    group: *const rankwire_group,
    callback: rankwire_finding_callback,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller gave the callback for this.
    boundary(|| unsafe { show(handle::get(group)?.0.findings(), callback, context) })
}

/// Returns the group's first failure, or 0. It never sleeps, so a rank that computes can ask.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_check(group: *mut rankwire_group) -> c_int {
    boundary(|| handle::get(group)?.0.check())
}

/// Fails the group on every rank, with RANKWIRE_ABORTED and `reason`, which may be NULL. Calls in
/// flight here end at once. The group must still be closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_abort(
    group: *mut rankwire_group,
    reason: *const c_char,
) -> c_int {
    // SAFETY: the caller passes a C string.
    boundary(|| handle::get(group).map(|group| group.0.abort(&unsafe { argument::reason(reason) })))
}

/// Like `rankwire_abort`, but every rank gets this thread's last failure, with its cause and evidence.
/// It is for a call that has failed only here, such as one on a socket. A cause that leaves a group
/// usable becomes RANKWIRE_ABORTED: RANKWIRE_INVALID_ARGUMENT, RANKWIRE_LIMIT_EXCEEDED,
/// RANKWIRE_REMOTE_ERROR and RANKWIRE_CANCELLED.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_fail(group: *mut rankwire_group) -> c_int {
    boundary(|| {
        let error = last_error().ok_or_else(|| Error::invalid("this thread has had no failure"))?;
        handle::get(group)?.0.fail(error);
        Ok(())
    })
}

/// Leaves the group, and frees the handle whatever the status. What this rank has sent is still
/// delivered: the last group of a join waits for that. Other threads may be in calls on the group,
/// or be about to make them: those calls fail.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_close(group: *mut rankwire_group) -> c_int {
    boundary(|| handle::take(group)?.map_or(Ok(()), |group| group.0.close()))
}

impl From<Link> for rankwire_link {
    fn from(link: Link) -> Self {
        let (local, peer) = link.addresses.unzip();
        Self {
            local: (&Party { address: local, interface: link.interface, ..Party::default() })
                .into(),
            peer: (&Party { address: peer, rank: link.peer, ..Party::default() }).into(),
            encrypted: link.encrypted.into(),
        }
    }
}

/// The body of a function that makes a group. Nothing is made unless `output` can take it.
fn make<G: Into<Option<Group>>>(
    output: Option<&mut *mut rankwire_group>,
    make: impl FnOnce() -> Result<G>,
) -> c_int {
    boundary(|| {
        let output = required(output, "the output group")?;
        *output = export(make()?);
        Ok(())
    })
}

/// Like [`make`], for a function that starts a request.
///
/// # Safety
/// `output` is NULL, or stays writable while the request is in flight.
unsafe fn make_later<G: Into<Option<Group>> + 'static>(
    output: *mut *mut rankwire_group,
    request: Option<&mut *mut rankwire_request>,
    make: impl FnOnce() -> Result<Request<G>>,
) -> c_int {
    start(request, || {
        // SAFETY: this function's contract.
        let output = unsafe { Later::required(output, "the output group") }?;
        Ok(step(make()?, move |group| output.write(export(group))))
    })
}

fn export(group: impl Into<Option<Group>>) -> *mut rankwire_group {
    group.into().map_or(std::ptr::null_mut(), |group| handle::new(rankwire_group(group)))
}
