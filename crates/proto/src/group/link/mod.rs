//! A machine's links, with what is queued on each.

mod flow;
mod io;
mod outbox;
mod peers;

use std::collections::VecDeque;

use slab::Slab;

pub(super) use self::flow::{Flow, Source};
pub(super) use self::outbox::Outbox;
pub(super) use self::peers::Peer;
use super::stall::Checks;
use super::wire::{Control, Decoder, PeerId};
use super::{Action, LinkId, Target};
use crate::Error;

#[derive(Default)]
pub(super) struct Links {
    slots: Slab<Link>,
    writable: VecDeque<LinkId>,
    actions: VecDeque<Action>,
}

pub(super) struct Link {
    pub peer: PeerId,
    pub role: Role,
    pub state: State,
    pub outbox: Outbox,
    /// Large payloads, which take turns and yield to `outbox` between chunks.
    pub flows: VecDeque<Flow>,
    pub decoder: Decoder,
    /// What the driver last found wrong with the path.
    pub trouble: Option<Error>,
    /// Something was queued that the peer must get, so a failed dial is a failure.
    pub needed: bool,
    /// The peer sends on another link, so its goodbye on this one may pass what it sent.
    pub spare: bool,
    /// The peer dialled it, when we already had one to send on.
    pub second: bool,
    /// The checks of its health, for the calls that wait on it.
    pub checks: Option<Checks>,
    in_writable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Root,
    /// Part of the tree of the join.
    Tree,
    /// Any other link to a rank, and a child's until it checks in.
    Direct,
    /// From a process that is not in the table. It cannot affect the job.
    Stray,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Dialling,
    Open,
    /// We have said goodbye, and read on until the peer closes.
    Draining,
    /// To be closed once the outbox is written.
    Finishing,
    /// The driver has yet to hear, so the id is not free.
    Closed,
}

impl Links {
    pub(super) fn add(&mut self, peer: PeerId, role: Role, state: State) -> LinkId {
        LinkId(self.slots.insert(Link {
            peer,
            role,
            state,
            outbox: Outbox::default(),
            flows: VecDeque::new(),
            decoder: Decoder::default(),
            trouble: None,
            needed: false,
            spare: false,
            second: false,
            checks: None,
            in_writable: false,
        }))
    }

    pub(super) fn dial(&mut self, target: Target, role: Role) -> LinkId {
        let peer = match &target {
            Target::Root => PeerId::default(),
            Target::Local(contact) | Target::Remote(contact) => contact.id,
        };
        let id = self.add(peer, role, State::Dialling);
        self.act(Action::Dial(id, Box::new(target)));
        id
    }

    pub(super) fn get(&self, id: LinkId) -> Option<&Link> {
        self.slots.get(id.0).filter(|link| link.state != State::Closed)
    }

    pub(super) fn get_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.slots.get_mut(id.0).filter(|link| link.state != State::Closed)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (LinkId, &Link)> {
        let live = self.slots.iter().filter(|(_, link)| link.state != State::Closed);
        live.map(|(id, link)| (LinkId(id), link))
    }

    pub(super) fn select(&self, wanted: impl Fn(&Link) -> bool) -> Vec<LinkId> {
        self.iter().filter(|(_, link)| wanted(link)).map(|(id, _)| id).collect()
    }

    /// The link, for something to be queued on, unless it takes no more.
    pub(super) fn writer(&mut self, id: LinkId) -> Option<&mut Link> {
        let link = self.slots.get_mut(id.0)?;
        if link.state == State::Open && !std::mem::replace(&mut link.in_writable, true) {
            self.writable.push_back(id);
        }
        matches!(link.state, State::Open | State::Dialling).then_some(link)
    }

    pub(super) fn send(&mut self, id: LinkId, control: &Control) {
        if let Some(link) = self.writer(id) {
            link.outbox.push_control(control);
        }
    }

    /// Sends a last message, and closes the link once that is written.
    pub(super) fn finish(&mut self, id: LinkId, last: &Control) {
        if let Some(link) = self.writer(id) {
            link.outbox.push_control(last);
            link.state = State::Finishing;
        }
    }

    /// Closes a link, once it has written what it can of the frames that it holds.
    pub(super) fn wind_up(&mut self, id: LinkId) {
        match self.get_mut(id) {
            Some(link)
                if link.state == State::Open && link.flows.is_empty() && link.has_output() =>
            {
                (link.state, link.needed) = (State::Finishing, false);
            }
            _ => self.close(id),
        }
    }

    /// Called after a write, to close a finishing link.
    pub(super) fn note_flushed(&mut self, id: LinkId) {
        if self.get(id).is_some_and(|l| l.state == State::Finishing && l.outbox.is_empty()) {
            self.close(id);
        }
    }

    pub(super) fn close(&mut self, id: LinkId) {
        if let Some(link) = self.get_mut(id) {
            link.state = State::Closed;
            self.act(Action::Close(id));
        }
    }

    pub(super) fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        let action = self.actions.pop_front()?;
        if let Action::Close(id) = action {
            self.slots.remove(id.0);
        }
        Some(action)
    }

    pub(super) fn poll_writable(&mut self) -> Option<LinkId> {
        while let Some(id) = self.writable.pop_front() {
            if self.get_mut(id).is_some_and(|link| std::mem::take(&mut link.in_writable)) {
                return Some(id);
            }
        }
        None
    }
}

impl Link {
    /// Whether what arrives on it counts.
    fn is_heeded(&self) -> bool {
        self.role != Role::Stray && self.state != State::Finishing
    }

    pub(super) fn has_output(&self) -> bool {
        !self.outbox.is_empty() || !self.flows.is_empty()
    }
}
