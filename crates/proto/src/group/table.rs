//! The address table that the join hands to every rank.
//!
//! It is read in place, so taking it in costs a rank the same whatever the size of the job. Its
//! bytes are a count of ranks, a [`Row`] for each, and then the encoded [`Site`]s.

use std::net::IpAddr;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::wire::{Contact, PeerId, Violation, encode};

/// Who every rank of a join is, and where it listens. Clones share the bytes.
#[derive(Clone)]
pub struct Table {
    rows: Bytes,
    sites: Bytes,
}

/// What ranks of one host have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Site {
    pub place: Place,
    pub host: String,
    pub addresses: Vec<IpAddr>,
}

/// Where a host hangs in the tree. It starts a [`Site`], so that it can be read alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Place {
    pub leader: u32,
    /// The leader that `leader` attached to.
    pub parent: Option<u32>,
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

pub(super) struct TableBuilder {
    bytes: Vec<u8>,
    sites_start: usize,
}

impl Table {
    /// The most bytes that a table takes, where each rank has a host of its own with a long name and
    /// every address that it may advertise.
    pub(super) fn max_len(nranks: u32) -> usize {
        1024 * nranks as usize
    }

    pub(super) fn parse(bytes: Bytes, nranks: u32) -> Result<Self, Violation> {
        let sites_start = row_start(nranks);
        if bytes.len() < sites_start || !bytes.starts_with(&nranks.to_le_bytes()) {
            return Err(Violation("a table of the wrong size"));
        }
        Ok(Self { rows: bytes.slice(row_start(0)..sites_start), sites: bytes.slice(sites_start..) })
    }

    /// How many ranks joined.
    pub fn nranks(&self) -> u32 {
        (self.rows.len() / size_of::<Row>()) as u32
    }

    /// Who `rank` is and where it listens, if there is such a rank.
    pub fn contact(&self, rank: u32) -> Option<Contact> {
        let row = self.row(rank)?;
        let Site { host, addresses, .. } = self.site(row)?;
        Some(Contact {
            id: PeerId { rank, nonce: row.nonce.get() },
            host,
            pid: row.pid.get(),
            addresses,
            port: row.port.get(),
            device_port: row.device_port.get(),
        })
    }

    /// The rank that led `rank`'s host in the join. Ranks share a host if they share this.
    pub fn leader(&self, rank: u32) -> u32 {
        self.place(rank).map_or(rank, |place| place.leader)
    }

    /// Whether `id` is a rank of this join.
    pub fn holds(&self, id: PeerId) -> bool {
        self.row(id.rank).is_some_and(|row| row.nonce.get() == id.nonce)
    }

    /// The step from `from` on the way to `to`, in the tree of the join.
    pub(super) fn toward(&self, from: u32, to: u32) -> Option<u32> {
        super::members::toward(from, to, |rank| self.parent(rank))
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

impl TableBuilder {
    pub(super) fn new(nranks: u32) -> Self {
        let sites_start = row_start(nranks);
        let mut bytes = vec![0; sites_start];
        bytes[..row_start(0)].copy_from_slice(&nranks.to_le_bytes());
        Self { bytes, sites_start }
    }

    /// Returns what `set_row` takes for this site.
    pub(super) fn add_site(&mut self, site: &Site) -> u32 {
        let offset = self.bytes.len() - self.sites_start;
        encode(site, &mut self.bytes);
        offset as u32
    }

    pub(super) fn set_row(&mut self, contact: &Contact, site: u32) {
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

    /// The id, the process id and the site that `set_row` was given for `rank`.
    pub(super) fn row(&self, rank: u32) -> Option<(PeerId, u32, Site)> {
        let (row, _) = Row::ref_from_prefix(self.bytes.get(row_start(rank)..)?).ok()?;
        let site = self.bytes.get(self.sites_start + row.site.get() as usize..)?;
        let id = PeerId { rank, nonce: row.nonce.get() };
        Some((id, row.pid.get(), postcard::from_bytes(site).ok()?))
    }

    pub(super) fn finish(&mut self) -> Bytes {
        std::mem::take(&mut self.bytes).into()
    }
}

fn row_start(rank: u32) -> usize {
    size_of::<u32>() + rank as usize * size_of::<Row>()
}
