//! Who is who: this rank, the other ranks and their hosts, and the tree that joins them.

mod members;
mod table;

use std::net::IpAddr;

pub use self::members::{Hosts, Members};
pub use self::table::Table;
pub(super) use self::table::TableBuilder;
use super::ids::{Map, PeerId};
use super::limits::MAX_ADDRESSES;
use super::wire::Contact;
use crate::error::{Party, Phase};

/// What a machine knows of the job's processes. During the join that is only its neighbours.
pub(super) struct Directory {
    me: Contact,
    nranks: u32,
    neighbours: Map<PeerId, Contact>,
    /// The id that the root has answered as.
    root: Option<PeerId>,
    table: Option<Table>,
    /// What an error says was going on. The root learns that the join is over, and gets no table.
    phase: Phase,
}

impl Directory {
    pub(super) fn new(me: Contact, nranks: u32) -> Self {
        let mut directory = Self {
            me,
            nranks,
            neighbours: Map::default(),
            root: None,
            table: None,
            phase: Phase::Join,
        };
        directory.me.addresses.truncate(MAX_ADDRESSES);
        directory
    }

    pub(super) fn me(&self) -> &Contact {
        &self.me
    }

    pub(super) fn rank(&self) -> u32 {
        self.me.id.rank
    }

    pub(super) fn nranks(&self) -> u32 {
        self.nranks
    }

    /// There once the join has succeeded.
    pub(super) fn table(&self) -> Option<&Table> {
        self.table.as_ref()
    }

    pub(super) fn root(&self) -> Option<PeerId> {
        self.root
    }

    /// Where other hosts dial this one. A rank that does not lead its host learns that from the table.
    pub(super) fn own_addresses(&self) -> Vec<IpAddr> {
        self.contact(self.me.id).unwrap_or_else(|| self.me.clone()).addresses
    }

    pub(super) fn set_addresses(&mut self, addresses: Vec<IpAddr>) {
        self.me.addresses = addresses;
        self.me.addresses.truncate(MAX_ADDRESSES);
    }

    pub(super) fn set_root(&mut self, root: Option<PeerId>) {
        self.root = root;
    }

    pub(super) fn add_neighbour(&mut self, contact: Contact) {
        self.neighbours.insert(contact.id, contact);
    }

    pub(super) fn set_table(&mut self, table: Table) {
        self.neighbours = Map::default();
        self.table = Some(table);
        self.end_join();
    }

    pub(super) fn end_join(&mut self) {
        self.phase = Phase::Call;
    }

    /// The process that joined as `rank`.
    pub(super) fn peer_id(&self, rank: u32) -> Option<PeerId> {
        self.table.as_ref()?.peer_id(rank)
    }

    /// Whether the table has this very process, and not another that claimed its rank.
    pub(super) fn holds(&self, peer: PeerId) -> bool {
        self.peer_id(peer.rank) == Some(peer)
    }

    pub(super) fn contact(&self, peer: PeerId) -> Option<Contact> {
        match &self.table {
            Some(table) => table.contact(peer.rank).filter(|contact| contact.id == peer),
            None => self.neighbours.get(&peer).cloned(),
        }
    }

    /// During the join, for a leader that has not attached: whether rank 0 is on this host.
    pub(super) fn has_rank_zero_here(&self) -> bool {
        self.neighbours.keys().chain([&self.me.id]).any(|peer| peer.rank == 0)
    }

    pub(super) fn is_on_this_host(&self, rank: u32) -> bool {
        self.table.as_ref().is_some_and(|table| table.leader(rank) == table.leader(self.rank()))
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    /// This rank, as the end that saw an error.
    pub(super) fn local_party(&self) -> Party {
        match self.me.id {
            PeerId::ROOT => root_party(),
            _ => Party { address: None, ..self.me.party() },
        }
    }

    /// Who `rank` is, as errors name it.
    pub(super) fn party(&self, rank: u32) -> Party {
        let contact = match &self.table {
            Some(table) => table.contact(rank),
            None => {
                self.neighbours.values().chain([&self.me]).find(|it| it.id.rank == rank).cloned()
            }
        };
        contact.map_or(Party { rank: Some(rank), ..Party::default() }, |contact| contact.party())
    }

    /// Who is at the other end of a channel. A root in a rank's process is named as that rank.
    pub(super) fn party_of(&self, peer: PeerId) -> Party {
        match (peer, self.root) {
            // We may be a second claimant to its rank.
            (PeerId::ROOT, Some(root)) if root.rank == self.rank() => {
                Party { rank: Some(root.rank), ..Party::default() }
            }
            (PeerId::ROOT, Some(root)) if root.rank != peer.rank => self.party(root.rank),
            (PeerId::ROOT, _) => root_party(),
            _ => match self.contact(peer) {
                Some(contact) => contact.party(),
                None => Party { rank: Some(peer.rank), ..Party::default() },
            },
        }
    }
}

/// The root, as errors name it.
pub(super) fn root_party() -> Party {
    Party { host: Some("the root".into()), ..Party::default() }
}
