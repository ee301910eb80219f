//! The sending side of messages.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use crate::group::buffer::{Buffer, BufferId};
use crate::group::context::{Context, cost};
use crate::group::ids::{GroupId, Map, RequestId};
use crate::group::limits::{CREDIT_WINDOW, EAGER, Limit, MAX_BUFFERED, MAX_UNCLAIMED};
use crate::group::request::{Outcome, Work};
use crate::group::timer::Timer;
use crate::group::wire::{Header, Kind, MailMessage};
use crate::{Error, RankSet, Result, memory};

/// A send waits for its receiver about as long as a copy would take, before it makes that copy.
const COPY_BYTES_PER_MS: usize = 1 << 20;
/// A pulled message up to this size is copied behind the channel's other frames, and shares their write.
const WORTH_A_WRITE: usize = 1 << 10;

#[derive(Default)]
pub(crate) struct Outgoing {
    offers: Map<u64, Offer>,
    by_group: BTreeSet<(GroupId, u64)>,
    last_offer: u64,
    receivers: Map<u32, Receiver>,
    /// The bytes of the offers that no send waits for.
    buffered: usize,
    /// For each group, the failure that took a message after its send had returned.
    lost: Map<GroupId, Error>,
}

/// What one peer holds of ours.
#[derive(Default)]
struct Receiver {
    /// What our pushed messages cost, less the credit that has come back.
    spent: usize,
    /// Our offers that it has been told of, and has not taken.
    offered: usize,
    /// Those that it has not been told of, because it has too many.
    held_back: VecDeque<u64>,
}

struct Offer {
    peer: u32,
    group: GroupId,
    tag: i32,
    buffer: BufferId,
    len: usize,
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

impl Outgoing {
    pub(crate) fn is_empty(&self) -> bool {
        self.offers.is_empty()
    }

    pub(crate) fn in_group(&self, group: GroupId) -> impl Iterator<Item = u64> {
        self.by_group.range((group, 0)..=(group, u64::MAX)).map(|&(_, id)| id)
    }

    pub(crate) fn to_peer(&self, rank: u32) -> Vec<u64> {
        // The count spares the search, where each of many peers leaves in turn.
        if self.receivers.get(&rank).is_none_or(|receiver| receiver.offered == 0) {
            return Vec::new();
        }
        self.offers.iter().filter(|(_, offer)| offer.peer == rank).map(|(&id, _)| id).collect()
    }

    /// The ranks that have yet to take a message of `group`, or of any group.
    pub(crate) fn receivers(&self, group: Option<GroupId>) -> RankSet {
        match group {
            Some(group) => self.in_group(group).map(|id| self.offers[&id].peer).collect(),
            None => self.offers.values().map(|offer| offer.peer).collect(),
        }
    }

    /// Whether an offer's receiver has yet to be told of it.
    pub(crate) fn is_held_back(&self, id: u64) -> bool {
        self.offers[&id].stage == Stage::HeldBack
    }

    /// Takes the failure that lost a message of `group` whose send had succeeded.
    pub(crate) fn take_lost(&mut self, group: GroupId) -> Option<Error> {
        self.lost.remove(&group)
    }

    /// Sends to another rank. With no request in return, the message is already buffered.
    pub(crate) fn send(
        &mut self,
        cx: &mut Context,
        group: GroupId,
        peer: u32,
        tag: i32,
        data: Buffer,
    ) -> Result<Option<RequestId>> {
        if cx.has_left(group, peer) {
            return Err(cx.left_error(group, peer, "send"));
        }
        if self.push(cx, group, peer, tag, data.bytes()) {
            return Ok(None);
        }
        cx.requests().check_room()?;
        self.offers
            .try_reserve(1)
            .map_err(|_| memory::exhausted(self.offers.len() * size_of::<Offer>()))?;
        self.last_offer += 1;
        let (id, len) = (self.last_offer, data.bytes().len());
        let request = cx.start(group, Work::Send { peer, offer: id }, None);
        let buffer = cx.net_mut().buffers_mut().insert(data, Vec::new());
        self.offers.insert(
            id,
            Offer { peer, group, tag, buffer, len, waiter: Some(request), stage: Stage::HeldBack },
        );
        self.by_group.insert((group, id));
        self.receivers.entry(peer).or_default().held_back.push_back(id);
        self.announce_held_back(cx, peer);
        Ok(Some(request))
    }

    /// Lets a send return, if there is room to keep its data and nobody is reading it just now.
    /// Otherwise it waits for its receiver.
    pub(crate) fn buffer_if_cheap(&mut self, cx: &mut Context, id: u64) {
        let offer = &self.offers[&id];
        let fits = self.buffered + offer.len <= MAX_BUFFERED;
        if fits && offer.stage == Stage::Announced && cx.headroom().claim(cost(0)).is_ok() {
            let _ = self.buffer(cx, id);
        }
    }

    /// Lets a send return, with a copy of its data.
    pub(crate) fn buffer(&mut self, cx: &mut Context, id: u64) -> Result<()> {
        let Some(offer) = self.offers.get_mut(&id) else { return Ok(()) };
        let Some(waiter) = offer.waiter else { return Ok(()) };
        if offer.stage == Stage::HeldBack {
            return Err(Limit::UnclaimedBy(offer.peer).into());
        }
        cx.detach(offer.buffer)?;
        offer.waiter = None;
        self.buffered += offer.len;
        cx.complete(waiter, Ok(Outcome::default()));
        Ok(())
    }

    /// Deals with a send whose group is closed under it. If it cannot be buffered, it waits for its
    /// receiver as before.
    pub(crate) fn close_send(&mut self, cx: &mut Context, id: u64, why: &Error) {
        if self.is_held_back(id) {
            self.end(cx, id, Err(why.clone()));
        } else {
            let _ = self.buffer(cx, id);
        }
    }

    pub(crate) fn handle_pull(&mut self, cx: &mut Context, from: u32, id: u64, stream: u64) {
        let offer = self
            .offers
            .get_mut(&id)
            .filter(|offer| offer.peer == from && offer.stage != Stage::HeldBack);
        let Some(offer) = offer else { return };
        let (header, buffer, len) =
            (Header::new(Kind::MessageChunk, offer.group, stream), offer.buffer, offer.len);
        if std::mem::replace(&mut offer.stage, Stage::Pulled) == Stage::Pulled {
            // An earlier pull was withdrawn.
            cx.stop_sending(from, buffer);
        }
        if len <= WORTH_A_WRITE {
            let mut copy = [0; WORTH_A_WRITE];
            copy[..len].copy_from_slice(cx.memory(buffer).buffer().bytes());
            if let Ok(Some(sender)) = cx.sender_with_room(from, len) {
                return sender.push(header, &[&copy[..len]]);
            }
        }
        if let Some(sender) = cx.sender(from) {
            sender.push_flow(header, buffer, (0..len).into());
        }
    }

    pub(crate) fn handle_taken(&mut self, cx: &mut Context, from: u32, id: u64) {
        if self.offers.get(&id).is_some_and(|offer| offer.peer == from) {
            self.end(cx, id, Ok(()));
            self.announce_held_back(cx, from);
        }
    }

    pub(crate) fn handle_credit(&mut self, from: u32, bytes: u32) {
        let receiver = self.receivers.entry(from).or_default();
        receiver.spent = receiver.spent.saturating_sub(bytes as usize);
    }

    /// Like `drop_all`, after a failure. Only a close can still tell the sender of these.
    pub(crate) fn lose_all(&mut self, cx: &mut Context, ids: Vec<u64>, why: &Error) {
        let (me, is_given_up) = (cx.rank(), cx.is_own_abort(why));
        for id in &ids {
            if let (Offer { group, peer, waiter: None, .. }, false) =
                (&self.offers[id], is_given_up)
            {
                let note =
                    || format!("a message from rank {me} to rank {peer} was not yet received");
                self.lost.entry(*group).or_insert_with(|| why.clone().with_note(note()));
            }
        }
        self.drop_all(cx, ids, why);
    }

    /// Drops offers that a group or a peer can no longer take.
    pub(crate) fn drop_all(&mut self, cx: &mut Context, ids: Vec<u64>, why: &Error) {
        let peers: RankSet = ids.iter().map(|id| self.offers[id].peer).collect();
        for id in ids {
            self.end(cx, id, Err(why.clone()));
        }
        for peer in peers.iter() {
            self.announce_held_back(cx, peer);
        }
    }

    /// Drops an offer. Its send, if that still waits, gets `result`.
    pub(crate) fn end(&mut self, cx: &mut Context, id: u64, result: Result<()>) {
        let Some(offer) = self.offers.remove(&id) else { return };
        self.by_group.remove(&(offer.group, id));
        if offer.stage == Stage::Pulled {
            cx.stop_sending(offer.peer, offer.buffer);
        }
        cx.net_mut().buffers_mut().remove(offer.buffer);
        if offer.stage != Stage::HeldBack {
            self.receivers.entry(offer.peer).or_default().offered -= 1;
        }
        match offer.waiter {
            Some(waiter) => cx.complete(waiter, result.map(|()| Outcome::default())),
            None => self.buffered -= offer.len,
        }
    }

    /// Queues a whole message, if it is small and both ends have room for it.
    fn push(&mut self, cx: &mut Context, group: GroupId, to: u32, tag: i32, data: &[u8]) -> bool {
        let receiver = self.receivers.entry(to).or_default();
        let fits = data.len() <= EAGER && receiver.spent + cost(data.len()) <= CREDIT_WINDOW;
        // It must not overtake a message that is held back.
        if !fits || !receiver.held_back.is_empty() {
            return false;
        }
        let end = match cx.sender_with_room(to, data.len()) {
            Ok(Some(sender)) => {
                sender.push(Header::new(Kind::Message, group, tag as u32 as u64), &[data]);
                sender.mark_needed()
            }
            // Its channel has just ended, and the close will report that.
            Ok(None) => u64::MAX,
            Err(_) => return false,
        };
        receiver.spent += cost(data.len());
        cx.groups_mut().note_sent(group, to, end, true);
        true
    }

    /// Tells a peer of the messages that it has not been told of, as far as it has room.
    fn announce_held_back(&mut self, cx: &mut Context, peer: u32) {
        while let Some(receiver) = self.receivers.get_mut(&peer)
            && receiver.offered < MAX_UNCLAIMED
            && let Some(id) = receiver.held_back.pop_front()
        {
            let Some(offer) = self.offers.get_mut(&id) else { continue };
            offer.stage = Stage::Announced;
            receiver.offered += 1;
            cx.deliver(
                peer,
                MailMessage::Offer {
                    group: offer.group,
                    tag: offer.tag,
                    offer: id,
                    len: offer.len as u64,
                },
            );
            let copy_time = match cx.memory(offer.buffer).buffer() {
                Buffer::Owned(_) => Duration::ZERO,
                Buffer::Lent(_) => Duration::from_millis((offer.len / COPY_BYTES_PER_MS) as u64),
            };
            match offer.waiter {
                Some(waiter) if !copy_time.is_zero() => {
                    let time = cx.now() + copy_time;
                    cx.timers().set_by(Timer::Request(waiter), time);
                }
                _ => self.buffer_if_cheap(cx, id),
            }
        }
    }
}
