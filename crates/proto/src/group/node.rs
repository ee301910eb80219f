//! One rank of one join: its links, its groups and its requests.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::collective::Calls;
use super::delivery::{Deliveries, Marks};
use super::failure::Doubt;
use super::join::Join;
use super::leave::{Closed, Leaving};
use super::limits::{MAX_ADDRESSES, MAX_EARLY, MAX_GROUPS, MAX_RANKS, MAX_SETTINGS};
use super::link::{Links, Peer};
use super::mail::{Fetches, Mailbox, Offers};
use super::request::Requests;
use super::shrink::{Agreements, Shrinks};
use super::stall::{Checks, Inquiries};
use super::wire::{Header, Violation};
use super::{Contact, GroupId, Map, Members, RequestId, Table};
use crate::clock::AwakeClock;
use crate::error::Party;
use crate::memory::Headroom;
use crate::{Cause, Error, RankSet, Result};

/// What a rank brings to a join.
#[derive(Clone, Debug)]
pub struct Setup {
    /// Who it is. A host's leader may learn its addresses later: see [`Node::set_addresses`].
    pub me: Contact,
    /// How many ranks it expects.
    pub nranks: u32,
    /// How long the join, and each call, may wait.
    pub timeout: Option<Duration>,
    /// Names and values that must be the same on every rank.
    pub agreed: Vec<(String, String)>,
}

/// The state machine of one rank.
///
/// After [`Node::new`], call [`Node::lead`] or [`Node::follow`], and drive it as a
/// [`Machine`](super::Machine). Call [`Node::set_time`] before any input, and
/// [`Node::handle_timeout`] once [`Node::poll_timeout`] has passed. The join and every call are
/// requests, which end in [`Node::poll_request`].
pub struct Node {
    pub(super) me: Contact,
    pub(super) nranks: u32,
    pub(super) timeout: Option<Duration>,
    pub(super) clock: AwakeClock,
    /// The time on `clock`, as are all times in a node.
    pub(super) now: Instant,
    pub(super) links: Links,
    pub(super) requests: Requests,
    /// There until the table is.
    pub(super) join: Option<Box<Join>>,
    pub(super) table: Option<Table>,
    /// By world rank, as are all ranks outside `Members`.
    pub(super) peers: Map<u32, Peer>,
    /// The ranks that have died, each with the error that says so.
    pub(super) dead: Vec<(u32, Error)>,
    /// In the order that they fall due.
    pub(super) doubts: Vec<Doubt>,
    /// Whether any peer is `gone`, which spares healthy calls the search.
    pub(super) any_gone: bool,
    pub(super) groups: Map<GroupId, Box<Group>>,
    pub(super) closed: Closed,
    pub(super) offers: Offers,
    /// The receives that are pulling a message, by the stream that they named.
    pub(super) pulls: Map<u64, RequestId>,
    pub(super) fetches: Fetches,
    pub(super) inquiries: Inquiries,
    /// No long wait is warned of before this.
    pub(super) next_warning: Instant,
    pub(super) agreements: Agreements,
    pub(super) deliveries: Deliveries,
    pub(super) headroom: Headroom,
    pub(super) leaving: Option<Leaving>,
    /// What the `early` frames of all groups cost.
    pub(super) early_bytes: usize,
    /// Numbers messages, receives, offers and streams, in the order that they come.
    serial: u64,
}

#[derive(Default)]
pub(super) struct Group {
    /// `None` while only faster peers have made the group.
    pub members: Option<Arc<Members>>,
    /// How many handles the caller has yet to close.
    pub handles: usize,
    /// One of them is not the caller's, but that of the group whose `subsets` has this one.
    pub is_kept: bool,
    /// The groups that a member must hold in good health to make this one, nearest first.
    pub ancestors: Vec<GroupId>,
    pub calls: Calls,
    /// Frames of calls that we have not started, by number and sender.
    pub early: BTreeMap<(u64, u32), (Header, Bytes)>,
    pub mailbox: Mailbox,
    /// Members that have closed it.
    pub left: RankSet,
    pub failure: Option<Error>,
    /// Where what its calls have sent ends, on each link.
    pub sent: Marks,
    /// The checks of its tree, for receives from anyone.
    pub checks: Option<Checks>,
    /// It is in the queue of groups that are dropped if we do not make them.
    pub is_queued: bool,
    /// Groups over a list of its ranks, which it keeps open so that their calls stay numbered.
    pub subsets: VecDeque<GroupId>,
    pub shrinks: Option<Box<Shrinks>>,
}

impl Group {
    /// Whether we have not made it, and hold no peer's data for it.
    pub(super) fn is_only_heard_of(&self) -> bool {
        self.members.is_none() && self.early.is_empty() && self.mailbox.is_empty()
    }
}

impl Setup {
    /// Checks the rank, the size and the settings against their limits.
    pub fn check(&self) -> Result<()> {
        let (rank, nranks) = (self.me.id.rank, self.nranks);
        if nranks > MAX_RANKS {
            let summary = format!("{nranks} ranks are more than the limit of {MAX_RANKS}");
            return Err(Error::new(Cause::LimitExceeded, summary));
        }
        if rank >= nranks {
            return Err(Error::invalid(format!("there is no rank {rank} among {nranks} ranks")));
        }
        let len: usize = self.agreed.iter().map(|(name, value)| name.len() + value.len() + 8).sum();
        if len > MAX_SETTINGS {
            let summary = format!("the settings that must agree exceed {MAX_SETTINGS} bytes");
            return Err(Error::new(Cause::LimitExceeded, summary));
        }
        Ok(())
    }
}

impl Node {
    /// Starts a join. The request ends with the group of all ranks.
    pub fn new(mut setup: Setup, now: Instant) -> Result<(Self, RequestId)> {
        setup.check()?;
        setup.me.addresses.truncate(MAX_ADDRESSES);
        let mut node = Self {
            me: setup.me,
            nranks: setup.nranks,
            timeout: setup.timeout,
            clock: AwakeClock::new(now),
            now,
            links: Links::default(),
            requests: Requests::default(),
            join: None,
            table: None,
            peers: Map::default(),
            dead: Vec::new(),
            doubts: Vec::new(),
            any_gone: false,
            groups: Map::default(),
            closed: Closed::default(),
            offers: Offers::default(),
            pulls: Map::default(),
            fetches: Fetches::default(),
            inquiries: Inquiries::default(),
            next_warning: now,
            agreements: Agreements::default(),
            deliveries: Deliveries::default(),
            headroom: Headroom::default(),
            leaving: None,
            early_bytes: 0,
            serial: 0,
        };
        let request = node.start_join(setup.nranks, setup.agreed);
        Ok((node, request))
    }

    /// Moves the node's clock on. If it had asked to be woken much earlier, the process was
    /// suspended, and the time since then counts against no peer.
    pub fn set_time(&mut self, now: Instant) {
        let mut clock = self.clock;
        self.now = clock.advance(now, || self.next_timer());
        self.clock = clock;
    }

    /// For how long in all the process has been found suspended.
    pub fn suspended(&self) -> Duration {
        self.clock.suspended()
    }

    /// Who this rank is.
    pub fn contact(&self) -> &Contact {
        &self.me
    }

    /// Whether the join has yet to succeed.
    pub fn is_joining(&self) -> bool {
        self.table.is_none()
    }

    /// The first failure of a group, if it has had one.
    pub fn failure(&self, group: GroupId) -> Option<&Error> {
        self.groups.get(&group)?.failure.as_ref()
    }

    /// Who `rank` is, as errors name it.
    pub fn party(&self, rank: u32) -> Party {
        if let Some(contact) = self.table.as_ref().and_then(|table| table.contact(rank)) {
            return contact.party();
        }
        let in_join = self.join.as_ref().and_then(|join| join.party(rank));
        let me = (rank == self.me.id.rank).then(|| self.me.party());
        in_join.or(me).unwrap_or(Party { rank: Some(rank), ..Party::default() })
    }

    /// This rank, as the end that saw an error.
    pub fn local_party(&self) -> Party {
        Party { address: None, ..self.me.party() }
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// The members of a group that the caller may use, or why it may not.
    pub(super) fn usable(&self, id: GroupId) -> Result<&Arc<Members>> {
        self.failure(id).map_or_else(|| self.members(id), |failure| Err(failure.clone()))
    }

    pub(super) fn members(&self, id: GroupId) -> Result<&Arc<Members>> {
        let members = self.groups.get(&id).and_then(|group| group.members.as_ref());
        members.ok_or_else(|| Error::invalid("the group is closed"))
    }

    /// The world ranks of the other members that are not known to have left.
    pub(super) fn other_members(&self, id: GroupId) -> impl Iterator<Item = u32> {
        let members = self.members(id).into_iter();
        let all = members.flat_map(|members| (0..members.size()).map(|r| members.world_rank(r)));
        all.filter(move |&rank| rank != self.me.id.rank && !self.has_left(id, rank))
    }

    pub(super) fn is_on_this_host(&self, rank: u32) -> bool {
        let table = self.table.as_ref();
        table.is_some_and(|table| table.leader(rank) == table.leader(self.me.id.rank))
    }

    /// The group that a peer's frame is for, unless it has failed or we have closed it.
    pub(super) fn receiving(&mut self, id: GroupId) -> Result<Option<&mut Group>, Violation> {
        if !self.groups.contains_key(&id) {
            if self.closed.get(id).is_some() || self.leaving.is_some() {
                return Ok(None);
            }
            if self.groups.len() >= 2 * MAX_GROUPS {
                return Err(Violation("frames for too many groups"));
            }
        }
        let group = &mut **self.groups.entry(id).or_default();
        Ok(Some(group).filter(|group| group.failure.is_none()))
    }

    /// Accounts for a frame that is kept until its call is made.
    pub(super) fn hold_early(&mut self, len: usize) -> Result<(), Violation> {
        self.early_bytes += early_cost(len);
        (self.early_bytes <= MAX_EARLY).then_some(()).ok_or(Violation("too much ahead of time"))
    }

    pub(super) fn release_early(&mut self, len: usize) {
        self.early_bytes -= early_cost(len);
    }
}

fn early_cost(len: usize) -> usize {
    len + 128
}
