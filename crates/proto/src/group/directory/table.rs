//! The address table that the join hands to every rank.
//!
//! It is read in place, so taking it in costs a rank the same whatever the size of the job. Its
//! bytes are a [`Head`], a [`Row`] for each rank, and then the encoded [`Site`]s.

use std::net::IpAddr;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::group::ids::{Map, PeerId};
use crate::group::wire::{Contact, Place, Violation, encode};

/// Who every rank of a join is, and where it listens. Clones share the bytes.
#[derive(Clone)]
pub struct Table {
    rows: Bytes,
    sites: Bytes,
    has_relays: bool,
}

/// What ranks of one host have in common. The place comes first, so that it can be read alone.
#[derive(Serialize, Deserialize)]
struct Site {
    place: Place,
    host: String,
    addresses: Vec<IpAddr>,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Head {
    nranks: U32,
    /// Whether any leader is attached by way of the root.
    has_relays: u8,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Row {
    /// Where its site starts, from the start of the sites.
    site: U32,
    nonce: U32,
    pid: U32,
    port: U16,
    device_port: U16,
}

/// A table to which ranks are being added.
pub(crate) struct TableBuilder {
    bytes: Vec<u8>,
    nranks: u32,
    /// The site of each host's leader, and where the table has it.
    sites: Map<u32, (Site, u32)>,
}

impl Table {
    /// The most bytes that a table takes, where each rank has a host of its own with a long name and
    /// every address that it may advertise.
    pub(crate) fn max_len(nranks: u32) -> usize {
        1024 * nranks as usize
    }

    pub(crate) fn parse(bytes: Bytes, nranks: u32) -> Result<Self, Violation> {
        let sites_start = row_start(nranks);
        let has_relays = match Head::read_from_prefix(&bytes) {
            Ok((head, _)) if head.nranks == nranks && bytes.len() >= sites_start => head.has_relays,
            _ => return Err(Violation("a table of the wrong size")),
        };
        let (rows, sites) = (bytes.slice(row_start(0)..sites_start), bytes.slice(sites_start..));
        Ok(Self { rows, sites, has_relays: has_relays != 0 })
    }

    /// How many ranks joined.
    pub fn nranks(&self) -> u32 {
        (self.rows.len() / size_of::<Row>()) as u32
    }

    /// Who `rank` is and where it listens, if there is such a rank.
    pub fn contact(&self, rank: u32) -> Option<Contact> {
        let row = self.row(rank)?;
        Some(row.contact(rank, self.site(row)?))
    }

    /// The rank that led `rank`'s host in the join. Ranks share a host if they share this.
    pub fn leader(&self, rank: u32) -> u32 {
        self.place(rank).map_or(rank, |place| place.leader)
    }

    /// The process that joined as `rank`.
    pub(crate) fn peer_id(&self, rank: u32) -> Option<PeerId> {
        self.row(rank).map(|row| PeerId { rank, nonce: row.nonce.get() })
    }

    /// Whether the root carries any edge of the tree.
    pub(crate) fn has_relays(&self) -> bool {
        self.has_relays
    }

    /// Whether `rank` is a leader that keeps its link to the root, which relays between all such.
    pub(crate) fn is_on_root(&self, rank: u32) -> bool {
        let is_on_root =
            |place: Place| place.leader == rank && (place.via_root || place.parent.is_none());
        self.has_relays && self.place(rank).is_some_and(is_on_root)
    }

    /// The step from `from` on the way to `to`, in the tree of the join.
    pub(crate) fn toward(&self, from: u32, to: u32) -> Option<u32> {
        toward(from, to, |rank| self.parent(rank))
    }

    /// Everyone next to `rank` in the tree. It costs a pass over the table.
    pub(crate) fn neighbours(&self, rank: u32) -> impl Iterator<Item = u32> {
        let children = (0..self.nranks()).filter(move |&other| self.parent(other) == Some(rank));
        self.parent(rank).into_iter().chain(children)
    }

    fn parent(&self, rank: u32) -> Option<u32> {
        let place = self.place(rank)?;
        if place.leader == rank { place.parent } else { Some(place.leader) }
    }

    fn place(&self, rank: u32) -> Option<Place> {
        self.site(self.row(rank)?)
    }

    fn row(&self, rank: u32) -> Option<&Row> {
        <[Row]>::ref_from_bytes(&self.rows).ok()?.get(rank as usize)
    }

    fn site<T: serde::de::DeserializeOwned>(&self, row: &Row) -> Option<T> {
        postcard::from_bytes(self.sites.get(row.site.get() as usize..)?).ok()
    }
}

impl Row {
    fn contact(&self, rank: u32, Site { host, addresses, .. }: Site) -> Contact {
        Contact {
            id: PeerId { rank, nonce: self.nonce.get() },
            host,
            pid: self.pid.get(),
            addresses,
            port: self.port.get(),
            device_port: self.device_port.get(),
        }
    }
}

impl TableBuilder {
    pub(crate) fn new(nranks: u32) -> Self {
        Self { bytes: vec![0; row_start(nranks)], nranks, sites: Map::default() }
    }

    /// Adds a rank, which must be below `nranks`. A host's leader comes before its other ranks.
    pub(crate) fn add(&mut self, contact: &Contact, place: Place) {
        let addresses = contact.addresses.clone();
        let site = match self.sites.get(&place.leader) {
            Some((site, offset)) if addresses.is_empty() || addresses == site.addresses => *offset,
            // It was given an interface of its own.
            Some((site, _)) => {
                self.append(&Site { place: site.place, host: site.host.clone(), addresses })
            }
            None => {
                let site = Site { place, host: contact.host.clone(), addresses };
                let offset = self.append(&site);
                self.sites.insert(place.leader, (site, offset));
                offset
            }
        };
        let row = Row {
            site: site.into(),
            nonce: contact.id.nonce.into(),
            pid: contact.pid.into(),
            port: contact.port.into(),
            device_port: contact.device_port.into(),
        };
        let rank = contact.id.rank;
        self.bytes[row_start(rank)..row_start(rank + 1)].copy_from_slice(row.as_bytes());
    }

    pub(crate) fn host_count(&self) -> usize {
        self.sites.len()
    }

    /// Who was added as `rank`.
    pub(crate) fn contact(&self, rank: u32) -> Option<Contact> {
        let (row, _) = Row::ref_from_prefix(self.bytes.get(row_start(rank)..)?).ok()?;
        let site = self.bytes.get(row_start(self.nranks) + row.site.get() as usize..)?;
        Some(row.contact(rank, postcard::from_bytes(site).ok()?))
    }

    pub(crate) fn finish(&mut self) -> Bytes {
        let has_relays = self.sites.values().any(|(site, _)| site.place.via_root).into();
        let head = Head { nranks: self.nranks.into(), has_relays };
        self.bytes[..row_start(0)].copy_from_slice(head.as_bytes());
        std::mem::take(&mut self.bytes).into()
    }

    fn append(&mut self, site: &Site) -> u32 {
        let offset = self.bytes.len() - row_start(self.nranks);
        encode(site, &mut self.bytes);
        offset as u32
    }
}

/// The step from `from` on the way to `to` in the tree that `parent` describes.
pub(super) fn toward(from: u32, to: u32, parent: impl Fn(u32) -> Option<u32>) -> Option<u32> {
    // Far deeper than any real tree. It ends the walk if a bad table has a cycle.
    const MAX_DEPTH: usize = 4096;
    if from == to {
        return None;
    }
    let mut above_target = std::iter::successors(Some(to), |&rank| parent(rank)).take(MAX_DEPTH);
    above_target.find(|&rank| parent(rank) == Some(from)).or_else(|| parent(from))
}

fn row_start(rank: u32) -> usize {
    size_of::<Head>() + rank as usize * size_of::<Row>()
}
