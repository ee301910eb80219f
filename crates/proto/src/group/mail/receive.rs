//! The receiving side of messages: matching them to receives, in order by sender and tag.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::cost;
use crate::group::buffer::{Buffer, Memory, Spans};
use crate::group::limits::{CREDIT_WINDOW, MAX_BUFFERED, MAX_MESSAGE, MAX_UNCLAIMED};
use crate::group::request::Work;
use crate::group::wire::{Control, Header, Payload, Violation};
use crate::group::{GroupId, Node, Outcome, RequestId};
use crate::{Cause, Error, Result};

/// In place of the sender, for a receive from anyone.
const ANYONE: u32 = u32::MAX;

/// A tag, a sender and a serial number.
type Key = (i32, u32, u64);

#[derive(Default)]
pub(in crate::group) struct Mailbox {
    messages: BTreeMap<Key, Body>,
    posted: BTreeMap<Key, RequestId>,
    /// Where a receive from anyone starts to look, so that no sender starves.
    turn: u32,
}

enum Body {
    /// Its bytes are here, and hold this much of the sender's credit.
    Here(Bytes, usize),
    Offered {
        offer: u64,
        len: usize,
    },
}

pub(in crate::group) struct Receive {
    pub tag: i32,
    from: u32,
    serial: u64,
    /// The buffer is made to fit the message.
    grows: bool,
    /// The message that it has claimed.
    claimed: Option<Key>,
    pull: Option<Pull>,
}

struct Pull {
    offer: u64,
    stream: u64,
    len: usize,
    missing: Spans,
}

impl Mailbox {
    pub(in crate::group) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    fn first<T>(map: &BTreeMap<Key, T>, tag: i32, from: u32, to: u32) -> Option<Key> {
        map.range((tag, from, 0)..=(tag, to, u64::MAX)).next().map(|(&key, _)| key)
    }

    fn next_message(&self, tag: i32, from: u32) -> Option<Key> {
        let first = |from, to| Self::first(&self.messages, tag, from, to);
        if from == ANYONE {
            first(self.turn, ANYONE).or_else(|| first(0, ANYONE))
        } else {
            first(from, from)
        }
    }

    /// Takes out the oldest receive that a message matches.
    fn take_receive(&mut self, (tag, from, _): Key) -> Option<RequestId> {
        let keys = [from, ANYONE].map(|from| Self::first(&self.posted, tag, from, from));
        self.posted.remove(&keys.into_iter().flatten().min_by_key(|key| key.2)?)
    }
}

impl Receive {
    pub(in crate::group) fn awaited(&self) -> Option<u32> {
        self.claimed.map(|key| key.1).or(Some(self.from).filter(|&from| from != ANYONE))
    }

    /// Whether its sender may have closed the group, and still owe it bytes.
    pub(in crate::group) fn is_pulling(&self) -> bool {
        self.pull.is_some()
    }
}

impl Node {
    /// Receives a message from `peer`, or from anyone, into `buffer` or into a new one that fits.
    pub fn receive(
        &mut self,
        group: GroupId,
        peer: Option<u32>,
        tag: i32,
        buffer: Option<Buffer>,
    ) -> Result<RequestId> {
        self.usable(group)?;
        let from = peer.map_or(Ok(ANYONE), |peer| self.world_rank(group, peer))?;
        self.check_room_for_request()?;
        let (serial, grows) = (self.next_serial(), buffer.is_none());
        let receive = Receive { tag, from, serial, grows, claimed: None, pull: None };
        let id = self.add_request(group, Work::Receive(receive), buffer.unwrap_or_default());
        let mailbox = self.mailbox(group);
        match mailbox.next_message(tag, from).and_then(|key| mailbox.messages.remove_entry(&key)) {
            Some((key, body)) => {
                if let Some(unclaimed) = self.claim(id, key, body) {
                    self.mailbox(group).messages.insert(key, unclaimed);
                }
            }
            None => drop(mailbox.posted.insert((tag, from, serial), id)),
        }
        self.check_leavers(id);
        Ok(id)
    }

    pub(in crate::group) fn handle_message(
        &mut self,
        from: u32,
        header: Header,
        payload: Payload,
    ) -> Result<(), Violation> {
        let (cost, credit) = (cost(payload.len()), self.credit(from));
        credit.held += cost;
        if credit.held > CREDIT_WINDOW {
            return Err(Violation("more than its credit allows"));
        }
        self.arrive(header.group(), header.number() as i32, from, Body::Here(payload.keep(), cost))
    }

    pub(in crate::group) fn handle_offer(
        &mut self,
        from: u32,
        group: GroupId,
        tag: i32,
        offer: u64,
        len: u64,
    ) -> Result<(), Violation> {
        let credit = self.credit(from);
        credit.unclaimed += 1;
        if credit.unclaimed > MAX_UNCLAIMED || len > MAX_MESSAGE {
            return Err(Violation("an offer past the limits"));
        }
        self.arrive(group, tag, from, Body::Offered { offer, len: len as usize })
    }

    pub(super) fn send_to_self(&mut self, group: GroupId, tag: i32, data: Buffer) -> Result<()> {
        let (me, cost) = (self.me.id.rank, cost(data.bytes().len()));
        let credit = self.credit(me);
        if credit.held > MAX_BUFFERED {
            let summary = format!("over {MAX_BUFFERED} bytes sent to this same rank are unclaimed");
            return Err(Error::new(Cause::LimitExceeded, summary));
        }
        credit.held += cost;
        let bytes = match data {
            Buffer::Owned(bytes) => bytes.into(),
            Buffer::Lent(lent) => Bytes::copy_from_slice(lent.bytes()),
        };
        let key = (tag, me, self.next_serial());
        self.deliver(group, key, Body::Here(bytes, cost));
        Ok(())
    }

    fn arrive(&mut self, group: GroupId, tag: i32, from: u32, body: Body) -> Result<(), Violation> {
        let key = (tag, from, self.next_serial());
        match self.receiving(group)?.map(|group| group.members.as_ref()) {
            Some(Some(members)) if members.rank_of(from).is_none() => {
                return Err(Violation("a message to a group that it is not in"));
            }
            Some(_) => self.deliver(group, key, body),
            None => self.settle(from, &body),
        }
        Ok(())
    }

    fn deliver(&mut self, group: GroupId, key: Key, mut body: Body) {
        while let Some(id) = self.mailbox(group).take_receive(key) {
            match self.claim(id, key, body) {
                Some(unclaimed) => body = unclaimed,
                None => return,
            }
        }
        self.mailbox(group).messages.insert(key, body);
    }

    /// Gives a message to a receive. If it does not fit, the receive fails and it comes back.
    fn claim(&mut self, id: RequestId, key: Key, body: Body) -> Option<Body> {
        let (group, from) = (self.requests[id].group, key.1);
        let len = match &body {
            Body::Here(bytes, _) => bytes.len(),
            Body::Offered { len, .. } => *len,
        };
        let room = self.make_room(id, key, len);
        self.mailbox(group).turn = from + u32::from(room.is_ok());
        if let Err(error) = room {
            self.end_request(id, Err(error));
            return Some(body);
        }
        self.receive_mut(id).claimed = Some(key);
        match body {
            Body::Here(ref bytes, _) => {
                self.requests[id].memory.buffer.bytes_mut()[..len].copy_from_slice(bytes);
                self.finish_receive(id, from, len, &body);
            }
            Body::Offered { offer, len } => {
                let stream = self.next_serial();
                self.receive_mut(id).pull =
                    Some(Pull { offer, stream, len, missing: (0..len).into() });
                self.pulls.insert(stream, id);
                self.tell(from, &Control::Pull { offer, stream });
            }
        }
        None
    }

    fn make_room(&mut self, id: RequestId, (tag, from, _): Key, len: usize) -> Result<()> {
        if self.receive_mut(id).grows {
            self.requests[id].memory.buffer = Buffer::zeroed(len)?;
        }
        let capacity = self.requests[id].memory.buffer.bytes().len();
        if len <= capacity {
            return Ok(());
        }
        let mut error = Error::invalid(format!(
            "the message from rank {from} with tag {tag} is {len} bytes long, \
             and the buffer holds {capacity}"
        ));
        error.evidence.length = Some(len as u64);
        Err(error.with_peer(self.party(from)).with_advice("receive it again into a larger buffer"))
    }

    fn finish_receive(&mut self, id: RequestId, sender: u32, len: usize, body: &Body) {
        self.settle(sender, body);
        let from = self.members(self.requests[id].group).ok().and_then(|m| m.rank_of(sender));
        self.end_request(
            id,
            Ok(Outcome { from: from.unwrap_or(sender), len, ..Outcome::default() }),
        );
    }

    /// Frees what a message held at its sender.
    fn settle(&mut self, from: u32, body: &Body) {
        let is_self = from == self.me.id.rank;
        let credit = self.credit(from);
        match *body {
            Body::Here(_, cost) if is_self => credit.held -= cost,
            Body::Here(_, cost) => {
                credit.owed += cost;
                if credit.owed >= CREDIT_WINDOW / 4 {
                    let owed = std::mem::take(&mut credit.owed);
                    credit.held -= owed;
                    self.tell(from, &Control::Credit(owed as u32));
                }
            }
            Body::Offered { offer, .. } => {
                credit.unclaimed -= 1;
                self.tell(from, &Control::Taken { offer });
            }
        }
    }

    pub(in crate::group) fn message_chunk_target(
        &mut self,
        from: u32,
        stream: u64,
    ) -> Option<(&mut Memory, &mut Spans)> {
        let request = &mut self.requests[*self.pulls.get(&stream)?];
        let Work::Receive(receive) = &mut request.work else { return None };
        receive.claimed.filter(|key| key.1 == from)?;
        Some((&mut request.memory, &mut receive.pull.as_mut()?.missing))
    }

    pub(in crate::group) fn message_chunk_placed(&mut self, stream: u64) {
        let Some(&id) = self.pulls.get(&stream) else { return };
        let receive = self.receive_mut(id);
        let whole = receive.pull.take_if(|pull| pull.missing.len() == 0);
        if let Some((Pull { offer, len, .. }, key)) = whole.zip(receive.claimed) {
            self.pulls.remove(&stream);
            self.finish_receive(id, key.1, len, &Body::Offered { offer, len });
        }
    }

    /// Takes a receive out of the mailbox, or off its stream, and returns any message it claimed.
    fn detach_receive(&mut self, id: RequestId) -> Option<(Key, Body)> {
        let group = self.requests[id].group;
        let receive = self.receive_mut(id);
        let (posted, claimed) = ((receive.tag, receive.from, receive.serial), receive.claimed);
        let pull = receive.pull.take();
        if let Some(group) = self.groups.get_mut(&group) {
            group.mailbox.posted.remove(&posted);
        }
        let Pull { offer, stream, len, .. } = pull?;
        self.pulls.remove(&stream);
        Some((claimed?, Body::Offered { offer, len }))
    }

    pub(in crate::group) fn fail_receive(&mut self, id: RequestId, error: Error) {
        if let Some((key, body)) = self.detach_receive(id) {
            self.settle(key.1, &body);
        }
        self.end_request(id, Err(error));
    }

    /// Ends a receive that nobody waits for, and puts back the message that it had claimed.
    pub(in crate::group) fn withdraw_receive(&mut self, id: RequestId) {
        let pulled = self.detach_receive(id);
        let claimed = self.receive_mut(id).claimed;
        self.inquiries.forget(id);
        let request = self.requests.remove(id);
        let received = claimed.zip(request.result.and_then(Result::ok)).map(|(key, outcome)| {
            let bytes = Bytes::copy_from_slice(&request.memory.buffer.bytes()[..outcome.len]);
            (key, Body::Here(bytes, 0))
        });
        if let Some((key, body)) =
            pulled.or(received).filter(|_| self.usable(request.group).is_ok())
        {
            self.deliver(request.group, key, body);
        }
    }

    /// Drops the unclaimed messages of a group that has failed or is closing.
    pub(in crate::group) fn empty_mailbox(&mut self, group: GroupId) {
        for (key, body) in std::mem::take(&mut self.mailbox(group).messages) {
            self.settle(key.1, &body);
        }
    }

    fn mailbox(&mut self, group: GroupId) -> &mut Mailbox {
        &mut self.groups.entry(group).or_default().mailbox
    }

    fn receive_mut(&mut self, id: RequestId) -> &mut Receive {
        match &mut self.requests[id].work {
            Work::Receive(receive) => receive,
            _ => unreachable!("only receives are posted or pull"),
        }
    }
}
