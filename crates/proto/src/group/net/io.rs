//! What the parts of the network layer share: the links, and the queues toward the driver and the
//! rest of the machine.

use std::collections::VecDeque;
use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use slab::Slab;

use crate::group::buffer::{BufferId, Buffers};
use crate::group::directory::Directory;
use crate::group::fault::Fault;
use crate::group::ids::{GroupId, LinkId, Map, PeerId, Set};
use crate::group::machine::{Action, Target};
use crate::group::timer::Timers;
use crate::group::timer::timeouts::GIVEN_UP;
use crate::group::wire::{Answer, RouteMessage, Violation};
use crate::{Error, Result, log};

/// What the network layer tells the rest of its machine.
pub(crate) enum NetEvent {
    /// There is a new channel to this peer.
    Opened(PeerId),
    /// During the join: the channel has its first route.
    Connected(PeerId),
    /// During the join, with no tree to ask: the peer cannot be dialled.
    Unreachable(PeerId, Error),
    /// The peer has said goodbye, to us or to the tree.
    Left(PeerId),
    /// A first dial has found the peer gone, which is no sign of a crash.
    Gone(PeerId, Error),
    /// The peer has died, or no route to it is left.
    Lost {
        peer: PeerId,
        error: Error,
        /// Nothing ever came from it, so it may have gone before it saw the channel.
        was_unheard: bool,
    },
    Violation(PeerId, Violation),
    /// A frame cannot be held, so its channel cannot go on.
    NoMemory(PeerId, Error),
    /// The peer has all of one flow from this buffer.
    Sent(PeerId, GroupId, BufferId),
    /// A dial for the caller has ended.
    Dialled(LinkId, Result<()>),
    /// What to tell the root, which has asked about our listener.
    ListenerSeen(Answer),
}

/// The user's limits on waiting.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    pub timeout: Option<Duration>,
    pub link_timeout: Duration,
}

/// Who gets a link's input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Owner {
    Election,
    Channel(PeerId),
    /// A dial for the caller.
    Connect,
    Tunnel,
}

pub(super) struct Io {
    pub directory: Directory,
    pub timers: Timers,
    pub buffers: Buffers,
    pub patience: Patience,
    pub events: VecDeque<NetEvent>,
    /// Messages of our own that are to be passed along the tree.
    pub routed: VecDeque<RouteMessage>,
    pub hosts: HostNotes,
    /// How many channels have lost a link and await the verdict on their peer.
    pub outages: usize,
    /// The world has failed, so no later loss needs the tree to explain it.
    pub world_has_failed: bool,
    /// `None` for a link that is closed. Its id is free once the driver has heard.
    links: Slab<Option<Owner>>,
    actions: VecDeque<Action>,
}

/// What dials have taught us about the way to other hosts.
#[derive(Default)]
pub(super) struct HostNotes {
    /// The address at which each host, by its leader, was last reached.
    pub reached_at: Map<u32, IpAddr>,
    /// The ports that ranks have moved to, and were reached at.
    pub moved_ports: Map<u32, u16>,
    /// The hosts for which the use of a relay has been reported.
    pub relayed: Set<u32>,
    /// Until when some of them are not dialled.
    given_up: Map<u32, Instant>,
}

impl Io {
    pub(super) fn new(directory: Directory, patience: Patience, now: Instant) -> Self {
        Self {
            directory,
            timers: Timers::new(now),
            buffers: Buffers::default(),
            patience,
            events: VecDeque::new(),
            routed: VecDeque::new(),
            hosts: HostNotes::default(),
            outages: 0,
            world_has_failed: false,
            links: Slab::new(),
            actions: VecDeque::new(),
        }
    }

    pub(super) fn now(&self) -> Instant {
        self.timers.now()
    }

    pub(super) fn is_joining(&self) -> bool {
        self.directory.table().is_none()
    }

    /// The leader of `peer`'s host. During the join we dial only leaders.
    pub(super) fn host_of(&self, peer: PeerId) -> u32 {
        self.directory.table().map_or(peer.rank, |table| table.leader(peer.rank))
    }

    pub(super) fn error(&self, fault: impl Fault) -> Error {
        fault.into_error(&self.directory)
    }

    pub(super) fn report(&mut self, fault: impl Fault) {
        self.act(Action::Finding(self.error(fault)));
    }

    /// Logs a step of a join, a dial or a close.
    pub(super) fn trace(&self, step: fmt::Arguments) {
        log::debug!(target: "rankwire", "{}: {step}", self.directory.me().id);
    }

    /// Leaves the peer's host to the relays for a while, so that no new channel waits for a dial.
    pub(super) fn give_up_dialling(&mut self, peer: PeerId) {
        self.hosts.given_up.insert(self.host_of(peer), self.now() + GIVEN_UP);
    }

    pub(super) fn has_given_up_dialling(&self, peer: PeerId) -> bool {
        self.hosts.given_up.get(&self.host_of(peer)).is_some_and(|&until| self.now() < until)
    }

    pub(super) fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        let action = self.actions.pop_front()?;
        if let Action::Close(link) | Action::Reset(link) = action {
            self.links.remove(link.0);
        }
        Some(action)
    }

    pub(super) fn add_link(&mut self, owner: Owner) -> LinkId {
        LinkId(self.links.insert(Some(owner)))
    }

    pub(super) fn dial(&mut self, owner: Owner, target: Target) -> LinkId {
        let link = self.add_link(owner);
        self.act(Action::Dial(link, Box::new(target)));
        link
    }

    pub(super) fn owner(&self, link: LinkId) -> Option<Owner> {
        *self.links.get(link.0)?
    }

    pub(super) fn set_owner(&mut self, link: LinkId, owner: Owner) {
        self.links[link.0] = Some(owner);
    }

    pub(super) fn close(&mut self, link: LinkId) {
        self.end_link(link, Action::Close(link));
    }

    pub(super) fn reset(&mut self, link: LinkId) {
        self.end_link(link, Action::Reset(link));
    }

    fn end_link(&mut self, link: LinkId, action: Action) {
        if self.links.get_mut(link.0).and_then(Option::take).is_some() {
            self.act(action);
        }
    }
}
