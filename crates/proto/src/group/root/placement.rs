//! Under which leader each new one hangs, and where it goes if it cannot dial that one.

use std::net::IpAddr;

use crate::group::ids::{Map, PeerId, Set};
use crate::group::limits::{FAN_OUT, MAX_FAN_OUT};
use crate::group::wire::Contact;

/// How many other parents a leader tries before it settles on the top.
const DETOURS: usize = 2;
const TOP: usize = 0;

#[derive(Default)]
pub(super) struct Placement {
    /// In the order that they registered. Each hangs under an earlier one or under one that has
    /// attached, so there is no cycle.
    leaders: Vec<Leader>,
    index: Map<PeerId, usize>,
    /// The leaders that keep their links to the root, the top first. The root relays between them.
    on_root: Vec<usize>,
    /// Those that have been told to attach by way of the root. Their check-ins may pass their word
    /// that they do, on a direct link that has come up since.
    told_to_relay: Set<usize>,
    /// The addresses that leaders' packets have come from.
    sources: Set<IpAddr>,
}

struct Leader {
    contact: Contact,
    /// Where it has reached the root.
    root_address: Option<IpAddr>,
    /// It is on the root's host, so other leaders reach it where they reach the root.
    is_at_home: bool,
    parent: usize,
    children: usize,
    complaints: usize,
    /// It has said goodbye, since it has attached directly.
    has_attached: bool,
    /// Someone could not reach it, so it is offered as no one's second choice.
    is_suspect: bool,
}

/// What to tell a leader.
#[derive(Debug, PartialEq)]
pub(super) enum Place {
    Top,
    Under(Contact),
    /// Keep dialling the top, which is asked what its listener sees.
    AskTop,
    RelayedUnder(Contact),
}

impl Placement {
    pub(super) fn len(&self) -> usize {
        self.leaders.len()
    }

    pub(super) fn top(&self) -> Option<PeerId> {
        self.leaders.first().map(|top| top.contact.id)
    }

    pub(super) fn has(&self, peer: PeerId) -> bool {
        self.index.contains_key(&peer)
    }

    /// Whether the root goes on relaying for `peer` after the join.
    pub(super) fn is_on_root(&self, peer: PeerId) -> bool {
        self.index.get(&peer).is_some_and(|index| match *index {
            TOP => !self.told_to_relay.is_empty(),
            index => self.told_to_relay.contains(&index),
        })
    }

    /// Places a leader whose packets come from `source`. Also returns that address, if the leader
    /// should advertise it: NAT has given it one of its own, of which it does not know.
    pub(super) fn register(
        &mut self,
        mut contact: Contact,
        root_address: Option<IpAddr>,
        source: Option<IpAddr>,
    ) -> (Place, Option<IpAddr>) {
        let is_at_home = source.is_some_and(|ip| ip.is_loopback() || Some(ip) == root_address);
        // An address that several hosts come from names none of them.
        let is_unique = source.is_some_and(|ip| self.sources.insert(ip) && !ip.is_loopback());
        let seen_at = source
            .filter(|ip| is_unique && contact.is_dialable() && !contact.addresses.contains(ip));
        if let Some(ip) = seen_at {
            contact.addresses.insert(contact.addresses.len().min(1), ip);
        }
        let index = self.leaders.len();
        self.index.insert(contact.id, index);
        self.leaders.push(Leader {
            contact,
            root_address,
            is_at_home,
            parent: TOP,
            children: 0,
            complaints: 0,
            has_attached: false,
            is_suspect: false,
        });
        if index == TOP {
            self.on_root.push(TOP);
            return (Place::Top, seen_at);
        }
        // Only detours can have filled the parent that is due.
        let parent =
            ((index - 1) / FAN_OUT..index).find(|&it| self.leaders[it].children < MAX_FAN_OUT);
        let contact = self.attach(index, parent.unwrap_or(TOP));
        (if contact.is_dialable() { Place::Under(contact) } else { self.relay(index) }, seen_at)
    }

    /// A leader cannot dial its parent.
    pub(super) fn reassign(&mut self, peer: PeerId) -> Option<Place> {
        let index = *self.index.get(&peer).filter(|&&index| index != TOP)?;
        let Leader { parent, complaints, .. } = self.leaders[index];
        let is_top_suspect = self.leaders[TOP].is_suspect;
        self.leaders[parent].is_suspect = true;
        self.leaders[index].complaints += 1;
        let is_usable = |&it: &usize| {
            let leader = &self.leaders[it];
            // One that has not attached may never.
            !leader.is_suspect
                && leader.children < MAX_FAN_OUT
                && (it == TOP || leader.has_attached)
        };
        let other = (0..index).find(is_usable).filter(|_| complaints < DETOURS);
        Some(match other {
            Some(other) => {
                self.leaders[parent].children -= 1;
                Place::Under(self.attach(index, other))
            }
            // A port that a rule captures is mended by a move, which gets its turn first.
            None if parent == TOP && complaints == 0 => Place::AskTop,
            None if parent == TOP
                || is_top_suspect
                || self.leaders[TOP].children >= MAX_FAN_OUT =>
            {
                self.relay(index)
            }
            None => {
                self.leaders[parent].children -= 1;
                Place::Under(self.attach(index, TOP))
            }
        })
    }

    pub(super) fn note_attached(&mut self, peer: PeerId) {
        if let Some(&index) = self.index.get(&peer) {
            self.leaders[index].has_attached = true;
            self.told_to_relay.remove(&index);
            self.on_root.retain(|&other| other != index || index == TOP);
        }
    }

    pub(super) fn note_relaying(&mut self, peer: PeerId) {
        self.on_root.extend(self.index.get(&peer).filter(|index| !self.on_root.contains(index)));
    }

    fn relay(&mut self, index: usize) -> Place {
        self.told_to_relay.insert(index);
        let earlier = self.leaders[index].parent;
        self.leaders[earlier].children -= 1;
        let has_room = |&it: &usize| it < index && self.leaders[it].children < FAN_OUT;
        let parent = self.on_root.iter().copied().find(has_room).unwrap_or(TOP);
        Place::RelayedUnder(self.attach(index, parent))
    }

    /// Returns the parent's contact, as this child should dial it.
    fn attach(&mut self, index: usize, parent: usize) -> Contact {
        self.leaders[index].parent = parent;
        self.leaders[parent].children += 1;
        let mut contact = self.leaders[parent].contact.clone();
        let is_at_home = self.leaders[parent].is_at_home && contact.is_dialable();
        let at_root = self.leaders[index].root_address.filter(|ip| is_at_home && !ip.is_loopback());
        if let Some(ip) = at_root.filter(|ip| !contact.addresses.contains(ip)) {
            contact.addresses.insert(1, ip);
        }
        contact
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(last: u8) -> IpAddr {
        [192, 0, 2, last].into()
    }

    fn contact(rank: u32) -> Contact {
        Contact {
            id: PeerId { rank, nonce: 1 },
            addresses: vec![ip(rank as u8)],
            port: 9,
            ..Contact::default()
        }
    }

    #[test]
    fn a_leader_that_cannot_dial_the_top_is_relayed_after_one_try_at_a_new_port() {
        let mut placement = Placement::default();
        let places = [0, 1].map(|rank| placement.register(contact(rank), None, None).0);
        assert_eq!(places, [Place::Top, Place::Under(contact(0))]);
        assert_eq!(placement.reassign(contact(1).id), Some(Place::AskTop));
        assert_eq!(placement.reassign(contact(1).id), Some(Place::RelayedUnder(contact(0))));
        assert!(placement.is_on_root(contact(0).id) && placement.is_on_root(contact(1).id));
        placement.note_attached(contact(1).id);
        assert!(!placement.is_on_root(contact(0).id));
    }

    #[test]
    fn an_address_that_nat_gives_one_host_is_advertised_and_a_shared_one_is_not() {
        let mut placement = Placement::default();
        let seen = [(0, 100), (1, 101), (2, 101), (3, 3)].map(|(rank, source)| {
            placement.register(contact(rank), Some(ip(100)), Some(ip(source)))
        });
        assert_eq!(seen.each_ref().map(|it| it.1), [Some(ip(100)), Some(ip(101)), None, None]);
        assert!(matches!(&seen[1].0, Place::Under(top) if top.addresses == [ip(0), ip(100)]));
    }
}
