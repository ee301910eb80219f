//! The sending side of messages.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Index;
use std::time::Duration;

use super::cost;
use crate::group::buffer::{Buffer, Memory};
use crate::group::limits::{CREDIT_WINDOW, EAGER, MAX_BUFFERED, MAX_MESSAGE, MAX_UNCLAIMED};
use crate::group::link::{Flow, Source};
use crate::group::request::Work;
use crate::group::wire::{Control, Header, Kind};
use crate::group::{GroupId, Map, Node, Outcome, RequestId};
use crate::{Cause, Error, RankSet, Result, memory};

/// A send waits for its receiver about as long as a copy would take, before it makes that copy.
const COPY_BYTES_PER_MS: usize = 1 << 20;
/// A pulled message up to this size is copied behind the link's other frames, and shares their write.
const WORTH_A_WRITE: usize = 1 << 10;

#[derive(Default)]
pub(in crate::group) struct Offers {
    by_id: Map<u64, Offer>,
    by_group: BTreeSet<(GroupId, u64)>,
    /// For each peer that has too many offers unclaimed, those that it has not been told of.
    held_back: Map<u32, VecDeque<u64>>,
    /// The bytes of the offers that no send waits for.
    buffered: usize,
    /// For each group, the failure that took a message after its send had returned.
    lost: Map<GroupId, Error>,
}

pub(in crate::group) struct Offer {
    pub peer: u32,
    pub memory: Memory,
    group: GroupId,
    tag: i32,
    /// The send that has not yet returned.
    waiter: Option<RequestId>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    HeldBack,
    Announced,
    Pulled,
}

impl Offers {
    pub(in crate::group) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(in crate::group) fn contains(&self, id: u64) -> bool {
        self.by_id.contains_key(&id)
    }

    pub(in crate::group) fn in_group(&self, group: GroupId) -> impl Iterator<Item = u64> {
        self.by_group.range((group, 0)..=(group, u64::MAX)).map(|&(_, id)| id)
    }

    pub(in crate::group) fn receivers(&self, group: GroupId) -> RankSet {
        self.in_group(group).map(|id| self[id].peer).collect()
    }

    pub(in crate::group) fn peers(&self) -> impl Iterator<Item = u32> + '_ {
        self.by_id.values().map(|offer| offer.peer)
    }

    /// Takes the failure that lost a message of `group` whose send had succeeded.
    pub(in crate::group) fn take_lost(&mut self, group: GroupId) -> Option<Error> {
        self.lost.remove(&group)
    }
}

impl Offer {
    /// Whether its receiver has yet to be told of it.
    pub(in crate::group) fn is_held_back(&self) -> bool {
        self.stage == Stage::HeldBack
    }
}

impl Index<u64> for Offers {
    type Output = Offer;

    fn index(&self, id: u64) -> &Offer {
        &self.by_id[&id]
    }
}

impl Node {
    /// Sends a message. With no request in return, it is already buffered.
    pub fn send(
        &mut self,
        group: GroupId,
        peer: u32,
        tag: i32,
        data: Buffer,
    ) -> Result<Option<RequestId>> {
        let to = self.world_rank(group, peer)?;
        let len = data.bytes().len();
        if len as u64 > MAX_MESSAGE {
            let summary = format!("a message of {len} bytes is over the limit of {MAX_MESSAGE}");
            return Err(Error::new(Cause::LimitExceeded, summary));
        }
        if to == self.me.id.rank {
            return self.send_to_self(group, tag, data).map(|()| None);
        }
        if self.has_left(group, to) {
            return Err(self.first_cause(group, self.leaver(to, "send")));
        }
        if self.push(group, to, tag, data.bytes()) {
            return Ok(None);
        }
        self.offer(group, to, tag, data).map(Some)
    }

    /// Queues a whole message, if it is small and both ends have room for it.
    fn push(&mut self, group: GroupId, to: u32, tag: i32, data: &[u8]) -> bool {
        let fits = data.len() <= EAGER && self.credit(to).spent + cost(data.len()) <= CREDIT_WINDOW;
        // It must not overtake a message that is held back.
        if !fits || self.offers.held_back.contains_key(&to) {
            return false;
        }
        let mut headroom = std::mem::take(&mut self.headroom);
        let queued = match self.data_link_to(to) {
            Some(link) => link.outbox.reserve(data.len(), &mut headroom).map(|()| {
                link.outbox.push(Header::new(Kind::Message, group, tag as u32 as u64), data);
                link.outbox.end()
            }),
            // Its link has just ended, and the close will report that.
            None => Ok(u64::MAX),
        };
        self.headroom = headroom;
        let Ok(end) = queued else { return false };
        self.credit(to).spent += cost(data.len());
        self.groups.entry(group).or_default().sent.note_message(to, end);
        true
    }

    fn offer(&mut self, group: GroupId, peer: u32, tag: i32, data: Buffer) -> Result<RequestId> {
        self.requests.check_room()?;
        let by_id = &mut self.offers.by_id;
        by_id.try_reserve(1).map_err(|_| memory::exhausted(by_id.len() * size_of::<Offer>()))?;
        let id = self.next_serial();
        let request = self.add_request(group, Work::Send { offer: id }, Buffer::default());
        let memory = Memory { buffer: data, scratch: Vec::new() };
        let offer =
            Offer { peer, memory, group, tag, waiter: Some(request), stage: Stage::HeldBack };
        self.offers.by_id.insert(id, offer);
        self.offers.by_group.insert((group, id));
        if self.credit(peer).offered < MAX_UNCLAIMED && !self.offers.held_back.contains_key(&peer) {
            self.announce_offer(id);
        } else {
            self.offers.held_back.entry(peer).or_default().push_back(id);
        }
        Ok(request)
    }

    fn announce_offer(&mut self, id: u64) {
        let Some(offer) = self.offers.by_id.get_mut(&id) else { return };
        offer.stage = Stage::Announced;
        let Offer { peer, group, tag, waiter, .. } = *offer;
        let len = offer.memory.buffer.bytes().len();
        let copy_time = match offer.memory.buffer {
            Buffer::Owned(_) => Duration::ZERO,
            Buffer::Lent(_) => Duration::from_millis((len / COPY_BYTES_PER_MS) as u64),
        };
        self.credit(peer).offered += 1;
        if let Some(link) = self.data_link_to(peer) {
            link.outbox.push_control(&Control::Offer { group, tag, offer: id, len: len as u64 });
        }
        match waiter {
            Some(waiter) if !copy_time.is_zero() => {
                self.requests.check_by(waiter, self.now + copy_time);
            }
            _ => self.try_buffer_offer(id),
        }
    }

    /// Tells a peer of the messages that were held back, as far as it now has room.
    fn announce_held_back(&mut self, peer: u32) {
        let Some(mut queue) = self.offers.held_back.remove(&peer) else { return };
        while self.credit(peer).offered < MAX_UNCLAIMED
            && let Some(id) = queue.pop_front()
        {
            self.announce_offer(id);
        }
        if !queue.is_empty() {
            self.offers.held_back.insert(peer, queue);
        }
    }

    /// Lets a send return, if there is room to keep its data and nobody is reading it just now.
    /// Otherwise it waits for its receiver.
    pub(in crate::group) fn try_buffer_offer(&mut self, id: u64) {
        let offer = &self.offers[id];
        let fits = self.offers.buffered + offer.memory.buffer.bytes().len() <= MAX_BUFFERED;
        if fits && offer.stage == Stage::Announced && self.headroom.claim(cost(0)).is_ok() {
            let _ = self.buffer_offer(id);
        }
    }

    /// Lets a send return, with a copy of its data.
    pub(in crate::group) fn buffer_offer(&mut self, id: u64) -> Result<()> {
        let Some(offer) = self.offers.by_id.get_mut(&id) else { return Ok(()) };
        let Some(waiter) = offer.waiter else { return Ok(()) };
        if offer.is_held_back() {
            let summary = format!("rank {} has {MAX_UNCLAIMED} messages unclaimed", offer.peer);
            return Err(Error::new(Cause::LimitExceeded, summary));
        }
        offer.memory.buffer.detach(&mut self.headroom)?;
        offer.waiter = None;
        self.offers.buffered += offer.memory.buffer.bytes().len();
        self.end_request(waiter, Ok(Outcome::default()));
        Ok(())
    }

    /// Deals with a send whose group is closed under it. If it cannot be buffered, it waits for its
    /// receiver as before.
    pub(in crate::group) fn close_send(&mut self, id: u64, why: &Error) {
        if self.offers[id].is_held_back() {
            self.drop_offer(id, Err(why.clone()));
        } else {
            let _ = self.buffer_offer(id);
        }
    }

    pub(in crate::group) fn handle_pull(&mut self, from: u32, id: u64, stream: u64) {
        let Some(offer) = self.offers.by_id.get_mut(&id) else { return };
        if offer.peer != from || offer.is_held_back() {
            return;
        }
        let header = Header::new(Kind::MessageChunk, offer.group, stream);
        let len = offer.memory.buffer.bytes().len();
        let was_pulled = std::mem::replace(&mut offer.stage, Stage::Pulled) == Stage::Pulled;
        let sending = self.peers.get(&from).and_then(|peer| peer.link);
        if len <= WORTH_A_WRITE
            && let Some(link) = sending.and_then(|link| self.links.writer(link))
            && link.outbox.reserve(len, &mut self.headroom).is_ok()
        {
            return link.outbox.push(header, offer.memory.buffer.bytes());
        }
        // An earlier pull was withdrawn.
        if was_pulled {
            self.stop_flows(from, Source::Offer(id));
        }
        if let Some(link) = self.data_link_to(from) {
            link.flows.push_back(Flow::new(header, Source::Offer(id), (0..len).into()));
        }
    }

    pub(in crate::group) fn handle_taken(&mut self, from: u32, id: u64) {
        if self.offers.by_id.get(&id).is_some_and(|offer| offer.peer == from) {
            self.drop_offer(id, Ok(()));
            self.announce_held_back(from);
        }
    }

    pub(in crate::group) fn handle_credit(&mut self, from: u32, bytes: u32) {
        let credit = self.credit(from);
        credit.spent = credit.spent.saturating_sub(bytes as usize);
    }

    pub(in crate::group) fn offers_to(&self, rank: u32) -> Vec<u64> {
        // The count spares the search, where each of many peers leaves in turn.
        if self.peers.get(&rank).is_none_or(|peer| peer.credit.offered == 0) {
            return Vec::new();
        }
        self.offers
            .by_id
            .iter()
            .filter(|(_, offer)| offer.peer == rank)
            .map(|(&id, _)| id)
            .collect()
    }

    /// Like `drop_offers`, after a failure. Only a close can still tell the sender of these.
    pub(in crate::group) fn lose_offers(&mut self, ids: Vec<u64>, why: &Error) {
        let me = self.me.id.rank;
        let unwanted = if self.is_own_abort(why) { &[] } else { &ids[..] };
        for id in unwanted {
            if let Offer { group, peer, waiter: None, .. } = self.offers.by_id[id] {
                let note =
                    || format!("a message from rank {me} to rank {peer} was not yet received");
                self.offers.lost.entry(group).or_insert_with(|| why.clone().with_note(note()));
            }
        }
        self.drop_offers(ids, why);
    }

    /// Drops offers that a group or a peer can no longer take.
    pub(in crate::group) fn drop_offers(&mut self, ids: Vec<u64>, why: &Error) {
        let peers: RankSet = ids.iter().map(|&id| self.offers[id].peer).collect();
        for id in ids {
            self.drop_offer(id, Err(why.clone()));
        }
        peers.iter().for_each(|peer| self.announce_held_back(peer));
    }

    pub(in crate::group) fn drop_offer(&mut self, id: u64, result: Result<()>) {
        self.finish_chunk(self.offers[id].peer, Source::Offer(id));
        let Some(offer) = self.offers.by_id.remove(&id) else { return };
        self.offers.by_group.remove(&(offer.group, id));
        if !offer.is_held_back() {
            self.credit(offer.peer).offered -= 1;
        }
        match offer.waiter {
            Some(waiter) => self.end_request(waiter, result.map(|()| Outcome::default())),
            None => self.offers.buffered -= offer.memory.buffer.bytes().len(),
        }
    }
}
