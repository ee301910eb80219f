//! Which link carries what we send to each rank, and questions about ranks that we cannot dial.
//!
//! A rank sends on the first link that it gets to a peer, and reads from all. So when two ranks
//! dial each other at once there is nothing to settle, and order holds in each direction.

use std::time::Instant;

use super::{Link, Role, State};
use crate::Error;
use crate::group::mail::Credit;
use crate::group::wire::Control;
use crate::group::{Action, Answer, LinkId, Node, PeerId, Target};

#[derive(Default)]
pub(in crate::group) struct Peer {
    pub link: Option<LinkId>,
    /// Its link has ended, and it is not dialled again.
    pub unlinked: bool,
    /// It has closed its groups or died, and nothing more will come from it.
    pub gone: Option<Error>,
    /// It went with a goodbye, to us or to the tree, so it wants nothing that is still on its way.
    pub said_goodbye: bool,
    /// The offset up to which our frames are known to have reached its host.
    pub delivered: u64,
    /// The offset at which our last `Leave` ends.
    pub last_leave: u64,
    /// When it last told us of a failure, and what that was.
    pub last_words: Option<Box<(Instant, String)>>,
    /// It has asked why it cannot dial us.
    has_asked: bool,
    pub credit: Credit,
}

impl Node {
    /// A dial has passed the handshake, and `peer` answered it.
    pub fn handle_connect(&mut self, id: LinkId, peer: PeerId) {
        let Some(link) = self.links.get_mut(id).filter(|l| l.state == State::Dialling) else {
            return;
        };
        (link.peer, link.state, link.trouble) = (peer, State::Open, None);
        self.links.writer(id);
        if self.table.is_none() {
            self.join_link_opened(id);
        }
    }

    /// What is wrong with a dial or a link that may yet heal, or `None` if it has. A wait that
    /// runs out reports this as its cause.
    pub fn handle_trouble(&mut self, id: LinkId, trouble: Option<Error>) {
        if let (Some(join), None) = (&mut self.join, &trouble) {
            join.path_is_clear(id);
        }
        if let Some(link) = self.links.get_mut(id) {
            link.trouble = trouble;
        }
    }

    /// Asks why `rank` cannot be dialled. An [`Action::Answered`] follows, unless a rank on the
    /// way is stopped. During the join, the root may name another parent instead.
    pub fn ask(&mut self, rank: u32) {
        match self.table {
            Some(_) => self.route_ask(self.me.id.rank, rank),
            None => self.report_unreachable_parent(),
        }
    }

    /// Replies to an [`Action::Asked`].
    pub fn answer(&mut self, asker: Option<u32>, answer: Answer) {
        let Some(origin) = asker else { return self.answer_root(answer) };
        // A firewall or NAT may let a dial through the other way. A new port gets its turn first,
        // which shows whether the old one is captured.
        let has_moved = matches!(answer, Answer::Listening { moved_to: Some(_), .. });
        let asked_before =
            std::mem::replace(&mut self.peers.entry(origin).or_default().has_asked, true);
        if (asked_before || !has_moved) && origin != self.me.id.rank && !self.has_said_goodbye() {
            self.link_to(origin);
        }
        self.route_answer(origin, self.me.id.rank, answer);
    }

    /// Whom to dial to reach `rank`, once the join is over.
    pub fn target(&self, rank: u32) -> Option<Target> {
        let contact = self.table.as_ref()?.contact(rank)?;
        Some(if self.is_on_this_host(rank) {
            Target::Local(contact)
        } else {
            Target::Remote(contact)
        })
    }

    /// Makes a link that the peer opened part of the job, if the table has that peer.
    pub(in crate::group) fn admit(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(id) else { return };
        let (caller, rank) = (link.peer, link.peer.rank);
        if rank == self.me.id.rank || !self.table.as_ref().is_some_and(|t| t.holds(caller)) {
            link.role = Role::Stray;
            return self.turn_away(id, caller);
        }
        let peer = self.peers.entry(rank).or_default();
        match peer.link.and_then(|ours| Some((ours, self.links.get_mut(ours)?))) {
            Some((dial, ours)) if ours.state == State::Dialling => {
                let queued = (std::mem::take(&mut ours.outbox), std::mem::take(&mut ours.flows));
                let needed = ours.needed;
                self.links.close(dial);
                if let Some(link) = self.links.writer(id) {
                    ((link.outbox, link.flows), link.needed) = (queued, needed);
                }
                peer.link = Some(id);
            }
            None if !peer.unlinked => peer.link = Some(id),
            // We have given it up, and it may not know.
            None => {}
            Some(_) => {
                self.links.get_mut(id).into_iter().for_each(|link| link.second = true);
                return self.links.send(id, &Control::Spare);
            }
        }
        self.tell_failures(id);
    }

    /// The link to queue something for `rank` on. It is dialled on first use.
    pub(in crate::group) fn link_to(&mut self, rank: u32) -> Option<&mut Link> {
        let id = match self.peers.get(&rank) {
            Some(Peer { link: Some(id), .. }) => *id,
            Some(Peer { unlinked: true, .. }) => return None,
            _ => {
                let id = self.links.dial(self.target(rank)?, Role::Direct);
                self.peers.entry(rank).or_default().link = Some(id);
                self.tell_failures(id);
                id
            }
        };
        self.links.writer(id)
    }

    /// Like `link_to`, for something that the peer must get.
    pub(in crate::group) fn data_link_to(&mut self, rank: u32) -> Option<&mut Link> {
        let link = self.link_to(rank)?;
        link.needed = true;
        Some(link)
    }

    pub(in crate::group) fn tell(&mut self, rank: u32, control: &Control) {
        if let Some(link) = self.link_to(rank) {
            link.outbox.push_control(control);
        }
    }

    pub(in crate::group) fn existing_link(&self, rank: u32) -> Option<(LinkId, &Link)> {
        let id = self.peers.get(&rank)?.link?;
        Some((id, self.links.get(id)?))
    }

    /// The link that we send on, if `rank` is on another host.
    pub(in crate::group) fn remote_link(&self, rank: u32) -> Option<(LinkId, &Link)> {
        self.existing_link(rank).filter(|_| !self.is_on_this_host(rank))
    }

    /// Whether `rank` is known to have left or died.
    pub(in crate::group) fn is_gone(&self, rank: u32) -> bool {
        self.any_gone && self.peers.get(&rank).is_some_and(|peer| peer.gone.is_some())
    }

    /// Closes a link. If it was the one that we send on, nothing more goes to that peer.
    pub(in crate::group) fn unlink(&mut self, id: LinkId) {
        let Some(rank) = self.links.get(id).map(|link| link.peer.rank) else { return };
        self.links.close(id);
        if let Some(peer) = self.peers.get_mut(&rank).filter(|peer| peer.link == Some(id)) {
            (peer.link, peer.unlinked) = (None, true);
        }
    }

    pub(in crate::group) fn route_ask(&mut self, origin: u32, target: u32) {
        if target == self.me.id.rank {
            return self.links.act(Action::Asked(Some(origin)));
        }
        // The asker takes `Left` to mean that the rank wants nothing more, so that a close may
        // succeed. Of a rank that has died or is out of our reach, the asker's own dial says more.
        if self.peers.get(&target).is_some_and(|peer| peer.said_goodbye) {
            return self.route_answer(origin, target, Answer::Left);
        }
        match self.tree_link_toward(target) {
            Some(link) => self.links.send(link, &Control::Ask { origin, target }),
            None if self.hold_ask(origin, target) => {}
            None => self.route_answer(origin, target, Answer::Unknown),
        }
    }

    pub(super) fn route_answer(&mut self, origin: u32, target: u32, answer: Answer) {
        if origin == self.me.id.rank {
            if !self.settle_doubt(target, &answer) {
                if matches!(answer, Answer::Left) && target < self.nranks && !self.is_gone(target) {
                    self.peers.entry(target).or_default().said_goodbye = true;
                }
                self.links.act(Action::Answered(target, Box::new(answer)));
            }
        } else if let Some(link) = self.tree_link_toward(origin) {
            self.links.send(link, &Control::Answer { origin, target, answer });
        }
    }

    fn tree_link_toward(&self, rank: u32) -> Option<LinkId> {
        let next = self.table.as_ref()?.toward(self.me.id.rank, rank)?;
        self.existing_link(next).filter(|(_, link)| link.role == Role::Tree).map(|(id, _)| id)
    }
}
