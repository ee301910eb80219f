//! The receiving side of messages: matching them to receives, in order by sender and tag.

use bytes::Bytes;

use super::cost;
use super::mailbox::{ANYONE, Body, Key, Mailbox};
use crate::error::Phase;
use crate::group::buffer::{Buffer, Memory, Spans};
use crate::group::limits::{CREDIT_WINDOW, MAX_BUFFERED, MAX_MESSAGE, MAX_UNCLAIMED};
use crate::group::request::Work;
use crate::group::wire::{Control, Header, Payload, Violation};
use crate::group::{GroupId, Node, Outcome, RequestId};
use crate::{Cause, Error, Result, memory};

pub(in crate::group) struct Receive {
    pub tag: i32,
    from: u32,
    serial: u64,
    /// The buffer is made to fit the message.
    grows: bool,
    /// The message that it has claimed.
    claimed: Option<Key>,
    pull: Option<Pull>,
    /// It is from anyone, and the last check found that every other member had left.
    deserted: bool,
}

struct Pull {
    offer: u64,
    stream: u64,
    len: usize,
    missing: Spans,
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
        self.requests.check_room()?;
        let (serial, grows) = (self.next_serial(), buffer.is_none());
        let receive =
            Receive { tag, from, serial, grows, claimed: None, pull: None, deserted: false };
        let id = self.add_request(group, Work::Receive(receive), buffer.unwrap_or_default());
        let mailbox = self.mailbox(group);
        match mailbox.take_message(tag, from) {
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
        let bytes = payload.try_keep(&mut self.headroom).unwrap_or_else(|error| {
            self.abort_for_lack_of_memory(header.group(), &error);
            Bytes::new()
        });
        self.arrive(header.group(), header.number() as i32, from, Body::Here(bytes, cost))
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
        if let Err(error) = self.headroom.claim(cost(0)) {
            self.abort_for_lack_of_memory(group, &error);
        }
        self.arrive(group, tag, from, Body::Offered { offer, len: len as usize, fetch: None })
    }

    pub(super) fn send_to_self(&mut self, group: GroupId, tag: i32, data: Buffer) -> Result<()> {
        let (me, cost) = (self.me.id.rank, cost(data.bytes().len()));
        if self.credit(me).held > MAX_BUFFERED {
            let summary = format!("over {MAX_BUFFERED} bytes sent to this same rank are unclaimed");
            return Err(Error::new(Cause::LimitExceeded, summary));
        }
        self.headroom.claim(cost)?;
        let bytes = data.into_owned()?.into();
        self.credit(me).held += cost;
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
        let len = body.len();
        let room = self.make_room(id, key, len);
        self.mailbox(group).turn = from + u32::from(room.is_ok());
        if let Err(error) = room {
            self.end_request(id, Err(error));
            return Some(body);
        }
        self.receive_mut(id).claimed = Some(key);
        match body {
            Body::Here(ref bytes, _) | Body::Fetched(ref bytes) => {
                self.requests[id].memory.buffer.bytes_mut()[..len].copy_from_slice(bytes);
                self.finish_receive(id, from, len, &body);
            }
            Body::Offered { offer, len, .. } => {
                self.fetches.forget(&body);
                let stream = self.next_serial();
                self.receive_mut(id).pull =
                    Some(Pull { offer, stream, len, missing: (0..len).into() });
                self.pulls.insert(stream, id);
                self.tell(from, &Control::Pull { offer, stream });
                self.read_ahead(group, key);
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
        self.fetches.forget(body);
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
            Body::Offered { offer, .. } => self.take_offer(from, offer),
            Body::Fetched(_) => {}
        }
    }

    /// Tells a sender that it need keep a message no longer.
    pub(super) fn take_offer(&mut self, from: u32, offer: u64) {
        self.credit(from).unclaimed -= 1;
        self.tell(from, &Control::Taken { offer });
    }

    pub(in crate::group) fn message_chunk_target(
        &mut self,
        from: u32,
        stream: u64,
    ) -> Option<(&mut Memory, &mut Spans)> {
        let Some(&id) = self.pulls.get(&stream) else { return self.fetches.target(from, stream) };
        let request = &mut self.requests[id];
        let Work::Receive(receive) = &mut request.work else { return None };
        receive.claimed.filter(|key| key.1 == from)?;
        Some((&mut request.memory, &mut receive.pull.as_mut()?.missing))
    }

    pub(in crate::group) fn message_chunk_placed(&mut self, stream: u64) {
        let Some(&id) = self.pulls.get(&stream) else { return self.finish_fetch_if_whole(stream) };
        let receive = self.receive_mut(id);
        let whole = receive.pull.take_if(|pull| pull.missing.len() == 0);
        if let Some((Pull { offer, len, .. }, key)) = whole.zip(receive.claimed) {
            self.pulls.remove(&stream);
            self.finish_receive(id, key.1, len, &Body::Offered { offer, len, fetch: None });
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
        Some((claimed?, Body::Offered { offer, len, fetch: None }))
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
        let (request, result) = self.requests.remove(id);
        if self.usable(request.group).is_err() {
            return;
        }
        if let Some((key, body)) = pulled {
            self.deliver(request.group, key, body);
        } else if let (Some(key), Some(Ok(Outcome { len, .. }))) = (claimed, result) {
            let bytes = match request.memory.buffer {
                Buffer::Owned(bytes) => Ok(Bytes::from(bytes).slice(..len)),
                Buffer::Lent(lent) => memory::copy_of(&lent.bytes()[..len]).map(Bytes::from),
            };
            match bytes {
                Ok(bytes) => self.deliver(request.group, key, Body::Here(bytes, 0)),
                Err(error) => self.abort_for_lack_of_memory(request.group, &error),
            }
        }
    }

    /// Fails a receive from anyone, once nobody else has been left to send for two checks in a row.
    /// Another thread of this rank may be just about to.
    pub(in crate::group) fn fail_if_deserted(&mut self, id: RequestId) {
        let group = self.requests[id].group;
        let is_deserted = self.members(group).is_ok_and(|members| members.size() > 1)
            && self.neighbours(group).iter().all(|&rank| self.has_left(group, rank))
            && self.other_members(group).next().is_none();
        let was_deserted = std::mem::replace(&mut self.receive_mut(id).deserted, is_deserted);
        if !(was_deserted && is_deserted) {
            return;
        }
        let (local, call) = (self.local_party(), self.describe(&self.requests[id]));
        let summary =
            format!("every other rank has left the group, and {local} needs one for {call}");
        // It names no rank, because it cannot tell which was to send.
        let error = Error::new(Cause::PeerExited, summary)
            .with_phase(Phase::Call)
            .with_likely("the sender made fewer calls, or closed the group on an error of its own")
            .with_advice("read the other ranks' own output")
            .with_local(local);
        self.fail_receive(id, self.first_cause(group, error));
    }

    /// Drops the unclaimed messages of a group that has failed or is closing.
    pub(in crate::group) fn empty_mailbox(&mut self, group: GroupId) {
        for (key, body) in std::mem::take(&mut self.mailbox(group).messages) {
            self.settle(key.1, &body);
        }
    }

    pub(super) fn mailbox(&mut self, group: GroupId) -> &mut Mailbox {
        &mut self.groups.entry(group).or_default().mailbox
    }

    fn receive_mut(&mut self, id: RequestId) -> &mut Receive {
        match &mut self.requests[id].work {
            Work::Receive(receive) => receive,
            _ => unreachable!("only receives are posted or pull"),
        }
    }
}
