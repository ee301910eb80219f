//! A group of ranks: who is in it, how it is joined, and how it ends.

mod collectives;
mod connections;
mod join;
mod messages;
mod ring;
mod subgroups;
mod unknown_sizes;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use rankwire_proto::error::Party;
use rankwire_proto::group::{Buffer, GroupId, Hosts, Members, Node, Outcome, RequestId};
use rankwire_proto::{Error, Result};
use rankwire_proxy::Client;
use rankwire_socket::sync::Mutex;

pub use self::collectives::OwnedBuffer;
pub use self::connections::Link;
pub use self::messages::Envelope;
pub use self::unknown_sizes::Blocks;
use crate::engine::Engine;
use crate::sys::{Slice, call_with};
use crate::{Request, Settings};

/// Ranks that have found each other.
///
/// Any thread may make any call. Collectives are matched in the order that each rank makes them, so
/// threads that make collectives at the same time need a group each: see [`split`](Self::split).
///
/// A method that starts with `i` starts the same call and returns a [`Request`], which owns the
/// buffer until the call has ended.
///
/// Every wait ends at the config's timeout, or when its cancel flag is set. A cancelled collective
/// stays open: the rank's next collective on the group must be the same one, with the same data.
pub struct Group {
    engine: Arc<Engine>,
    id: GroupId,
    members: Arc<Members>,
    closed: AtomicBool,
    pub(crate) proxies: Mutex<HashMap<u32, Client>>,
}

impl Group {
    /// This process's rank.
    pub fn rank(&self) -> u32 {
        self.members.rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.members.size()
    }

    /// This rank's place among the ranks of its host.
    pub fn local_rank(&self) -> u32 {
        self.hosts().local_rank(self.rank()) as u32
    }

    /// The ranks of this host, in ascending order.
    pub fn local_ranks(&self) -> &[u32] {
        self.hosts().ranks(self.host_index())
    }

    /// This host's number. Hosts are numbered in the order of their lowest ranks, and are told
    /// apart by their network namespaces, never by their names.
    pub fn host_index(&self) -> usize {
        self.hosts().host_of(self.rank())
    }

    /// How many hosts there are.
    pub fn host_count(&self) -> usize {
        self.hosts().count()
    }

    /// The number of `rank`'s host.
    pub fn host_of(&self, rank: u32) -> Result<usize> {
        self.world_rank(rank).map(|_| self.hosts().host_of(rank))
    }

    /// The ranks of a host, in ascending order.
    pub fn host_ranks(&self, host: usize) -> Result<&[u32]> {
        match self.host_count() {
            count if host < count => Ok(self.hosts().ranks(host)),
            count => Err(Error::invalid(format!("there is no host {host} among {count}"))),
        }
    }

    /// The rank that `rank` joined as. Errors name ranks by this number.
    pub fn world_rank(&self, rank: u32) -> Result<u32> {
        match self.size() {
            size if rank < size => Ok(self.members.world_rank(rank)),
            size => Err(Error::invalid(format!("there is no rank {rank} among {size}"))),
        }
    }

    /// The host name, process id and address of `rank`, with its world rank.
    pub fn party(&self, rank: u32) -> Result<Party> {
        let rank = self.world_rank(rank)?;
        let contact = self.members.table().contact(rank);
        Ok(contact
            .map_or(Party { rank: Some(rank), ..Party::default() }, |contact| contact.party()))
    }

    /// The settings that the group was joined with.
    pub fn settings(&self) -> &Settings {
        self.engine.settings()
    }

    /// The group's first failure, if it has had one. It never sleeps.
    pub fn check(&self) -> Result<()> {
        let locked = self.open()?.lock()?;
        locked.node.failure(self.id).map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// What this rank has found wrong and worked around, in all groups of its join.
    pub fn findings(&self) -> Vec<Error> {
        self.engine.lock().map(|locked| locked.findings()).unwrap_or_default()
    }

    /// Fails the group on every rank, with `reason`. Calls in flight here end at once.
    pub fn abort(&self, reason: &str) {
        self.end_with(|node| node.abort(self.id, reason));
    }

    /// Like [`abort`](Self::abort), but every rank gets the cause and the evidence of `error`, which
    /// has failed only a call here. It aborts with the summary if the error is over 64 KiB, or if its
    /// cause says that a group is still usable: `invalid-argument`, `limit-exceeded`, `remote-error`
    /// or `cancelled`.
    pub fn fail(&self, error: Error) {
        self.end_with(|node| node.fail_with_own(self.id, error));
    }

    /// Leaves the group. Calls in flight on it fail. It returns `Ok` once all that this rank has sent
    /// on the group has reached its receiver's host, unless that receiver has closed the group or this
    /// rank has aborted it. Closing again does nothing.
    pub fn close(&self) -> Result<()> {
        match self.closed.swap(true, Ordering::Relaxed) {
            true => Ok(()),
            false => {
                // In a forked child the lock may be held by a thread that is not there.
                drop(self.proxies.try_lock().as_deref_mut().map(std::mem::take));
                self.engine.close(self.id)
            }
        }
    }

    fn end_with(&self, fail: impl FnOnce(&mut Node)) {
        if let Ok(mut locked) = self.open().and_then(|engine| engine.lock()) {
            fail(&mut locked.node);
        }
    }

    fn new(engine: &Arc<Engine>, (id, members): (GroupId, Arc<Members>)) -> Result<Self> {
        engine.add_handle()?;
        Ok(Self {
            engine: engine.clone(),
            id,
            members,
            closed: AtomicBool::new(false),
            proxies: Mutex::default(),
        })
    }

    fn hosts(&self) -> &Hosts {
        self.members.hosts()
    }

    fn open(&self) -> Result<&Arc<Engine>> {
        match self.closed.load(Ordering::Relaxed) {
            true => Err(Error::invalid("the group is closed")),
            false => Ok(&self.engine),
        }
    }

    /// Makes a blocking call on the caller's memory.
    fn call(
        &self,
        slice: Slice,
        start: impl FnOnce(&mut Node, Buffer) -> Result<Option<RequestId>>,
    ) -> Result<(u32, usize)> {
        call_with(self.open()?, slice, start)
    }

    /// Starts a call.
    fn start(
        &self,
        start: impl FnOnce(&mut Node) -> Result<Option<RequestId>>,
    ) -> Result<Request<Outcome>> {
        let id = start(&mut self.open()?.lock()?.node)?;
        Ok(Request::of_node(&self.engine, id))
    }
}

impl Drop for Group {
    /// Closes the group. In a thread that panics it aborts first, so that peers learn why.
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abort("its thread panicked");
        }
        if let Err(error) = self.close()
            && self.engine.lock().is_ok()
        {
            tracing::warn!("{error}");
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
