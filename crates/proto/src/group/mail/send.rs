//! The sending side of messages.

use std::ops::Index;
use std::time::Duration;

use super::cost;
use crate::group::buffer::{Buffer, Memory};
use crate::group::limits::{CREDIT_WINDOW, EAGER, MAX_BUFFERED, MAX_MESSAGE, MAX_UNCLAIMED};
use crate::group::link::{Flow, Source};
use crate::group::request::Work;
use crate::group::wire::{Control, Header, Kind};
use crate::group::{GroupId, Map, Node, Outcome, RequestId};
use crate::{Cause, Error, RankSet, Result};

/// A send waits for its receiver about as long as a copy would take, before it makes that copy.
const COPY_BYTES_PER_MS: usize = 1 << 20;

#[derive(Default)]
pub(in crate::group) struct Offers {
    by_id: Map<u64, Offer>,
    /// The bytes of the offers that no send waits for.
    buffered: usize,
    /// For each group, the failure that took a message after its send had returned.
    lost: Vec<(GroupId, Error)>,
}

pub(in crate::group) struct Offer {
    pub peer: u32,
    pub memory: Memory,
    group: GroupId,
    /// The send that has not yet returned.
    waiter: Option<RequestId>,
    pulled: bool,
}

impl Offers {
    pub(in crate::group) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(in crate::group) fn receivers(&self, group: GroupId) -> RankSet {
        self.by_id.values().filter(|offer| offer.group == group).map(|offer| offer.peer).collect()
    }

    pub(in crate::group) fn peers(&self) -> impl Iterator<Item = u32> + '_ {
        self.by_id.values().map(|offer| offer.peer)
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
            return Err(self.leaver(to, "send"));
        }
        let credit = self.credit(to);
        if len <= EAGER && credit.spent + cost(len) <= CREDIT_WINDOW {
            credit.spent += cost(len);
            if let Some(link) = self.data_link_to(to) {
                link.outbox
                    .push(Header::new(Kind::Message, group, tag as u32 as u64), data.bytes());
            }
            return Ok(None);
        }
        self.offer(group, to, tag, data)
    }

    fn offer(
        &mut self,
        group: GroupId,
        to: u32,
        tag: i32,
        data: Buffer,
    ) -> Result<Option<RequestId>> {
        if self.credit(to).offered >= MAX_UNCLAIMED {
            let peer = self.party(to);
            let summary =
                format!("{peer} has {MAX_UNCLAIMED} messages unclaimed, which is the limit");
            return Err(Error::new(Cause::LimitExceeded, summary).with_peer(peer));
        }
        self.check_room_for_request()?;
        let (offer, len) = (self.next_serial(), data.bytes().len());
        let copy_time = match data {
            Buffer::Owned(_) => Duration::ZERO,
            Buffer::Lent(_) => Duration::from_millis((len / COPY_BYTES_PER_MS) as u64),
        };
        self.credit(to).offered += 1;
        if let Some(link) = self.data_link_to(to) {
            link.outbox.push_control(&Control::Offer { group, tag, offer, len: len as u64 });
        }
        let request = self.add_request(group, Work::Send { offer }, Buffer::default());
        let memory = Memory { buffer: data, scratch: Vec::new() };
        let waiter = Some(request);
        self.offers.by_id.insert(offer, Offer { peer: to, memory, group, waiter, pulled: false });
        if copy_time.is_zero() {
            self.try_buffer_offer(offer);
        } else {
            self.requests[request].patience.check_first_after(copy_time);
            self.requests.check_by(Some(self.now + copy_time));
        }
        Ok(Some(request))
    }

    /// Lets a send return, if there is room to keep its data and nobody is reading it just now.
    pub(in crate::group) fn try_buffer_offer(&mut self, id: u64) {
        let offer = &self.offers[id];
        let fits = self.offers.buffered + offer.memory.buffer.bytes().len() <= MAX_BUFFERED;
        if fits && !offer.pulled {
            self.buffer_offer(id);
        }
    }

    pub(in crate::group) fn buffer_offer(&mut self, id: u64) {
        let Some(offer) = self.offers.by_id.get_mut(&id) else { return };
        let Some(waiter) = offer.waiter.take() else { return };
        offer.memory.buffer.detach();
        self.offers.buffered += offer.memory.buffer.bytes().len();
        self.end_request(waiter, Ok(Outcome::default()));
    }

    pub(in crate::group) fn handle_pull(&mut self, from: u32, id: u64, stream: u64) {
        let Some(offer) = self.offers.by_id.get_mut(&id).filter(|offer| offer.peer == from) else {
            return;
        };
        let header = Header::new(Kind::MessageChunk, offer.group, stream);
        let len = offer.memory.buffer.bytes().len();
        // An earlier receive pulled it, and was withdrawn.
        if std::mem::replace(&mut offer.pulled, true) {
            self.stop_flows(from, Source::Offer(id));
        }
        if let Some(link) = self.data_link_to(from) {
            link.flows.push_back(Flow::new(header, Source::Offer(id), (0..len).into()));
        }
    }

    pub(in crate::group) fn handle_taken(&mut self, from: u32, id: u64) {
        if self.offers.by_id.get(&id).is_some_and(|offer| offer.peer == from) {
            self.drop_offer(id, Ok(()));
        }
    }

    pub(in crate::group) fn handle_credit(&mut self, from: u32, bytes: u32) {
        let credit = self.credit(from);
        credit.spent = credit.spent.saturating_sub(bytes as usize);
    }

    /// Takes the failure that lost a message whose send had succeeded: in `group`, or in any.
    pub fn take_lost_send(&mut self, group: Option<GroupId>) -> Option<Error> {
        let at = self.offers.lost.iter().position(|lost| group.is_none_or(|id| id == lost.0))?;
        Some(self.offers.lost.remove(at).1)
    }

    /// Like `drop_offers`, after a failure. Only a close can still tell the sender of these.
    pub(in crate::group) fn lose_offers(
        &mut self,
        which: impl Fn(GroupId, u32) -> bool,
        why: &Error,
    ) {
        let Offers { by_id, lost, .. } = &mut self.offers;
        let me = self.me.id.rank;
        let is_own_wish = why.cause == Cause::Aborted && why.ranks.contains(me);
        for Offer { group, peer, .. } in by_id.values().filter(|offer| offer.waiter.is_none()) {
            if !is_own_wish && which(*group, *peer) && lost.iter().all(|lost| lost.0 != *group) {
                let note = format!("a message from rank {me} to rank {peer} was not yet received");
                lost.push((*group, why.clone().with_note(note)));
            }
        }
        self.drop_offers(which, why);
    }

    /// Drops the offers to a group or a peer that can no longer take them.
    pub(in crate::group) fn drop_offers(
        &mut self,
        which: impl Fn(GroupId, u32) -> bool,
        why: &Error,
    ) {
        let offers = self.offers.by_id.iter().filter(|(_, offer)| which(offer.group, offer.peer));
        for id in offers.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.drop_offer(id, Err(why.clone()));
        }
    }

    fn drop_offer(&mut self, id: u64, result: Result<()>) {
        let peer = self.offers[id].peer;
        if self.offers[id].pulled {
            self.stop_flows(peer, Source::Offer(id));
        }
        let Some(offer) = self.offers.by_id.remove(&id) else { return };
        self.credit(peer).offered -= 1;
        match offer.waiter {
            Some(waiter) => self.end_request(waiter, result.map(|()| Outcome::default())),
            None => self.offers.buffered -= offer.memory.buffer.bytes().len(),
        }
    }
}
