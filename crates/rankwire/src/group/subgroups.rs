//! Groups made from a group. All but `grow` share its connections and its thread.

use std::sync::Arc;

use rankwire_proto::group::Outcome;
use rankwire_proto::{Error, Result, memory};

use super::Group;
use crate::engine::Engine;
use crate::{Request, Settings, UniqueId};

impl Group {
    /// Makes a group of the ranks that pass the same `colour`, ordered by `key` and then by rank.
    /// Every rank calls it. One that passes no colour gets no group.
    ///
    /// The new group has its own tags and its own order of collectives, and may outlive this one.
    pub fn split(&self, colour: impl Into<Option<i32>>, key: i32) -> Result<Option<Self>> {
        let colour = colour.into();
        let outcome = self.open()?.call(|node| node.split(self.id, colour, key).map(Some))?;
        outcome.group.map(|group| Self::new(&self.engine, group)).transpose()
    }

    /// The group of these `ranks`, in this order, for collectives over a list. Only they call it,
    /// and it sends nothing. The same list gives the same group for as long as this one is open.
    pub fn among(&self, ranks: &[u32]) -> Result<Self> {
        let group = self.open()?.lock()?.node.subset(self.id, ranks)?;
        Self::new(&self.engine, group)
    }

    /// The group of this host's ranks: [`among`](Self::among) them.
    pub fn on_this_host(&self) -> Result<Self> {
        self.among(self.local_ranks())
    }

    /// Makes a group without the `excluded` ranks. Those that stay all pass the same list, and only
    /// they call it. It works on a group that has failed, whichever ranks have died.
    ///
    /// If the list keeps a rank that has died, it fails with `peer-exited`, and the error's `ranks`
    /// names every such rank that is known. It succeeds on all survivors or on none, so they can add
    /// those to the list and call it again. A rank that dies meanwhile may leave the new group failed.
    pub fn shrink(&self, excluded: &[u32]) -> Result<Self> {
        Self::shrunk(
            &self.engine,
            self.open()?.call(|node| node.shrink(self.id, excluded).map(Some))?,
        )
    }

    /// Makes a group of `nranks`, in which these ranks keep their numbers. Each calls this, and one
    /// or more pass the new `id`. The new ranks call [`init`](Self::init) with that id.
    pub fn grow(&self, id: Option<&UniqueId>, nranks: u32) -> Result<Self> {
        let mut ids = self.own_id_among_all(id, nranks)?;
        self.allgather(&mut ids)?;
        Self::join_grown(self.settings().clone(), &ids, self.rank(), nranks)?.wait()
    }

    /// Starts [`split`](Self::split).
    pub fn isplit(
        &self,
        colour: impl Into<Option<i32>>,
        key: i32,
    ) -> Result<Request<Option<Self>>> {
        let (colour, engine) = (colour.into(), self.engine.clone());
        let request = self.start(|node| node.split(self.id, colour, key).map(Some))?;
        Ok(request
            .map(move |outcome| outcome.group.map(|group| Self::new(&engine, group)).transpose()))
    }

    /// Starts [`shrink`](Self::shrink).
    pub fn ishrink(&self, excluded: &[u32]) -> Result<Request<Self>> {
        let engine = self.engine.clone();
        let request = self.start(|node| node.shrink(self.id, excluded).map(Some))?;
        Ok(request.map(move |outcome| Self::shrunk(&engine, outcome)))
    }

    /// Starts [`grow`](Self::grow). It has two steps, and the second starts when the request is
    /// tested or waited for after the first has ended.
    pub fn igrow(&self, id: Option<&UniqueId>, nranks: u32) -> Result<Request<Self>> {
        let (settings, rank) = (self.settings().clone(), self.rank());
        let ids = self.iallgather(self.own_id_among_all(id, nranks)?)?;
        Ok(ids.then(move |ids| Self::join_grown(settings, &ids, rank, nranks)))
    }

    fn shrunk(engine: &Arc<Engine>, outcome: Outcome) -> Result<Self> {
        Self::new(engine, outcome.group.ok_or_else(|| Error::invalid("the shrink made no group"))?)
    }

    /// The buffer for the allgather that a grow starts with.
    fn own_id_among_all(&self, id: Option<&UniqueId>, nranks: u32) -> Result<Vec<u8>> {
        let size = self.size();
        if nranks < size {
            return Err(Error::invalid(format!("a group of {size} ranks cannot grow to {nranks}")));
        }
        let mut ids = memory::zeroed(UniqueId::LEN * size as usize)?;
        if let Some(id) = id {
            ids.as_chunks_mut().0[self.rank() as usize] = *id.as_bytes();
        }
        Ok(ids)
    }

    fn join_grown(settings: Settings, ids: &[u8], rank: u32, nranks: u32) -> Result<Request<Self>> {
        Self::start_join(settings, Some(&the_one_id(ids.as_chunks().0)?), rank, nranks, true)
    }
}

fn the_one_id(ids: &[[u8; UniqueId::LEN]]) -> Result<UniqueId> {
    let mut given = ids.iter().enumerate().filter(|(_, id)| **id != [0; UniqueId::LEN]);
    let (first, id) =
        given.next().ok_or_else(|| Error::invalid("no rank passed a unique id to grow"))?;
    match given.find(|(_, other)| *other != id) {
        Some((second, _)) => {
            Err(Error::invalid(format!("ranks {first} and {second} passed different ids to grow")))
        }
        None => Ok(UniqueId::from_bytes(*id)),
    }
}
