//! The receiving side of messages: matching them to receives, in order by sender and tag.

use bytes::Bytes;

use super::accounts::Accounts;
use super::fetches::{Destination, Fetch, Fetches};
use super::mailbox::{ANYONE, Body, Key, Mailbox};
use crate::group::buffer::{Buffer, BufferId, Spans};
use crate::group::context::{Context, cost};
use crate::group::fault::CallFault;
use crate::group::ids::{GroupId, Map, RequestId};
use crate::group::limits::{CREDIT_WINDOW, Limit, MAX_BUFFERED};
use crate::group::request::{Claim, Outcome, Work};
use crate::group::wire::{Header, MailMessage, Payload, Violation};
use crate::{Error, Result, memory};

/// How much of a backlog is fetched at once.
const READ_AHEAD: usize = CREDIT_WINDOW / 4;

#[derive(Default)]
pub(crate) struct Incoming {
    mailboxes: Map<GroupId, Mailbox>,
    accounts: Accounts,
    fetches: Fetches,
    /// The cost of the unclaimed messages that this rank has sent to itself.
    from_self: usize,
    /// Numbers messages in the order that they come.
    serial: u64,
}

impl Incoming {
    /// Receives a message from `peer`, or from anyone, into `buffer` or into a new one that fits.
    pub(crate) fn receive(
        &mut self,
        cx: &mut Context,
        group: GroupId,
        peer: Option<u32>,
        tag: i32,
        buffer: Option<Buffer>,
    ) -> Result<RequestId> {
        cx.groups().usable(group)?;
        let from = peer.map(|peer| cx.world_rank(group, peer)).transpose()?;
        cx.requests().check_room()?;
        let claim = Claim::Posted { grows: buffer.is_none() };
        let buffer = cx.net_mut().buffers_mut().insert(buffer.unwrap_or_default(), Vec::new());
        let id = cx.start(group, Work::Receive { tag, from, claim }, Some(buffer));
        let (mailbox, from) = (self.mailbox(group), from.unwrap_or(ANYONE));
        match mailbox.take_message(tag, from) {
            Some((key, body)) => {
                if let Some(unclaimed) = self.claim(cx, id, key, body) {
                    self.mailbox(group).messages.insert(key, unclaimed);
                }
            }
            None => drop(mailbox.posted.insert((tag, from, cx.requests().serial(id)), id)),
        }
        self.check_sender(cx, id);
        Ok(id)
    }

    pub(crate) fn send_to_self(
        &mut self,
        cx: &mut Context,
        group: GroupId,
        tag: i32,
        data: Buffer,
    ) -> Result<()> {
        if self.from_self > MAX_BUFFERED {
            return Err(Limit::UnclaimedBySelf.into());
        }
        let cost = cost(data.bytes().len());
        cx.headroom().claim(cost)?;
        let bytes = data.into_owned()?.into();
        self.from_self += cost;
        self.serial += 1;
        self.deliver(cx, group, (tag, cx.rank(), self.serial), Body::Here(bytes, cost));
        Ok(())
    }

    pub(crate) fn handle_push(
        &mut self,
        cx: &mut Context,
        from: u32,
        header: Header,
        payload: Payload,
    ) -> Result<(), Violation> {
        let cost = self.accounts.charge_push(from, payload.len())?;
        let bytes = payload.try_keep(cx.headroom()).unwrap_or_else(|error| {
            cx.abort_for_lack_of_memory(header.group(), &error);
            Bytes::new()
        });
        self.arrive(cx, header.group(), header.number() as i32, from, Body::Here(bytes, cost))
    }

    pub(crate) fn handle_offer(
        &mut self,
        cx: &mut Context,
        from: u32,
        (group, tag): (GroupId, i32),
        offer: u64,
        len: u64,
    ) -> Result<(), Violation> {
        self.accounts.charge_offer(from, len)?;
        if let Err(error) = cx.headroom().claim(cost(0)) {
            cx.abort_for_lack_of_memory(group, &error);
        }
        self.arrive(cx, group, tag, from, Body::Offered { offer, len: len as usize, fetch: None })
    }

    /// The sender is closing the group, so its messages must be here before any receive is.
    pub(crate) fn handle_collect(&mut self, cx: &mut Context, from: u32, group: GroupId) {
        let messages = self.mailboxes.get_mut(&group).into_iter().flat_map(|it| &mut it.messages);
        for (&key, body) in messages.filter(|(key, _)| key.1 == from) {
            self.fetches.fetch_ahead(cx, group, key, body);
        }
    }

    pub(crate) fn chunk_target(
        &mut self,
        from: u32,
        stream: u64,
    ) -> Option<(BufferId, &mut Spans)> {
        self.fetches.target(from, stream)
    }

    pub(crate) fn note_chunk_placed(&mut self, cx: &mut Context, stream: u64) {
        if !self.fetches.is_whole(stream) {
            return;
        }
        let Some((Fetch { key, offer, len, into, .. }, buffer)) = self.fetches.remove(cx, stream)
        else {
            return;
        };
        self.settle(cx, key.1, &Body::Offered { offer, len, fetch: None });
        match (into, buffer) {
            (Destination::Receive(id), _) => finish(cx, id, key.1, len),
            (Destination::Mailbox(group), Buffer::Owned(bytes)) => {
                self.mailbox(group).messages.insert(key, Body::Fetched(bytes.into()));
            }
            (Destination::Mailbox(_), Buffer::Lent(_)) => {
                unreachable!("a mailbox owns its buffers")
            }
        }
    }

    /// Fails a receive whose sender has left. It fails alone, as no other rank is in it.
    pub(crate) fn check_sender(&mut self, cx: &mut Context, id: RequestId) {
        if !cx.requests().is_pending(id) {
            return;
        }
        let Work::Receive { from: Some(from), claim, .. } = cx.requests().work(id) else { return };
        let group = cx.requests().group(id);
        let error = match claim {
            // A sender that has closed the group still hands over what it has offered.
            Claim::Claimed { .. } => cx.departures().why_gone(from).cloned(),
            Claim::Posted { .. } => {
                cx.has_left(group, from).then(|| cx.left_error(group, from, &cx.describe(id)))
            }
        };
        if let Some(error) = error {
            self.fail(cx, id, error);
        }
    }

    pub(crate) fn fail(&mut self, cx: &mut Context, id: RequestId, error: Error) {
        if let Some((key, body)) = self.detach(cx, id) {
            self.settle(cx, key.1, &body);
        }
        cx.complete(id, Err(error));
    }

    /// Ends a receive that nobody waits for, and puts back the message that it had claimed.
    pub(crate) fn withdraw(&mut self, cx: &mut Context, id: RequestId) {
        let (group, work, pulled) =
            (cx.requests().group(id), cx.requests().work(id), self.detach(cx, id));
        let (buffer, result) = cx.take(id);
        if cx.groups().usable(group).is_err() {
            return;
        }
        if let Some((key, body)) = pulled {
            self.deliver(cx, group, key, body);
        } else if let Work::Receive { tag, from: Some(from), claim: Claim::Claimed { serial, .. } } =
            work
            && let Some(Ok(Outcome { len, .. })) = result
        {
            let bytes = match buffer {
                Buffer::Owned(bytes) => Ok(Bytes::from(bytes).slice(..len)),
                Buffer::Lent(lent) => memory::copy_of(&lent.bytes()[..len]).map(Bytes::from),
            };
            match bytes {
                Ok(bytes) => self.deliver(cx, group, (tag, from, serial), Body::Here(bytes, 0)),
                Err(error) => cx.abort_for_lack_of_memory(group, &error),
            }
        }
    }

    /// Drops the unclaimed messages of a group that has failed or is closing.
    pub(crate) fn clear(&mut self, cx: &mut Context, group: GroupId) {
        for (key, body) in self.mailboxes.remove(&group).unwrap_or_default().messages {
            self.settle(cx, key.1, &body);
        }
    }

    fn arrive(
        &mut self,
        cx: &mut Context,
        group: GroupId,
        tag: i32,
        from: u32,
        body: Body,
    ) -> Result<(), Violation> {
        if !cx.groups_mut().admit_data(group)? {
            self.settle(cx, from, &body);
        } else if cx
            .groups()
            .get(group)
            .is_some_and(|it| it.members().is_some() && !it.has_member(from))
        {
            return Err(Violation("a message to a group that it is not in"));
        } else {
            self.serial += 1;
            self.deliver(cx, group, (tag, from, self.serial), body);
        }
        Ok(())
    }

    fn deliver(&mut self, cx: &mut Context, group: GroupId, key: Key, mut body: Body) {
        while let Some(id) = self.mailbox(group).take_receive(key) {
            match self.claim(cx, id, key, body) {
                Some(unclaimed) => body = unclaimed,
                None => return,
            }
        }
        self.mailbox(group).messages.insert(key, body);
    }

    /// Gives a message to a receive. If it does not fit, the receive fails and it comes back.
    fn claim(&mut self, cx: &mut Context, id: RequestId, key: Key, body: Body) -> Option<Body> {
        let (group, (tag, from, serial), len) = (cx.requests().group(id), key, body.len());
        let room = make_room(cx, id, key, len);
        self.mailbox(group).turn = from + u32::from(room.is_ok());
        let buffer = match room {
            Ok(buffer) => buffer,
            Err(error) => {
                cx.complete(id, Err(error));
                return Some(body);
            }
        };
        let stream = match &body {
            Body::Here(bytes, _) | Body::Fetched(bytes) => {
                cx.memory(buffer).buffer_mut().bytes_mut()[..len].copy_from_slice(bytes);
                self.settle(cx, from, &body);
                None
            }
            &Body::Offered { offer, .. } => {
                self.fetches.forget(cx, &body);
                Some(self.fetches.pull(cx, (key, offer, len), Destination::Receive(id), buffer))
            }
        };
        let claim = Claim::Claimed { serial, stream };
        cx.requests_mut().set_work(id, Work::Receive { tag, from: Some(from), claim });
        match stream {
            Some(_) => self.read_ahead(cx, group, key),
            None => finish(cx, id, from, len),
        }
        None
    }

    /// Fetches the small messages that wait behind one which a receive has had to pull.
    fn read_ahead(&mut self, cx: &mut Context, group: GroupId, pulled: Key) {
        let mut total = 0;
        for (&key, body) in self.mailboxes.entry(group).or_default().following(pulled) {
            total += cost(body.len());
            // Behind a message that is being fetched, an earlier call has done this already.
            if total > READ_AHEAD || !matches!(body, Body::Offered { fetch: None, .. }) {
                break;
            }
            self.fetches.fetch_ahead(cx, group, key, body);
        }
    }

    /// Frees what a message held at its sender.
    fn settle(&mut self, cx: &mut Context, from: u32, body: &Body) {
        self.fetches.forget(cx, body);
        match *body {
            Body::Here(_, cost) if from == cx.rank() => self.from_self -= cost,
            Body::Here(_, cost) => {
                if let Some(credit) = self.accounts.refund_push(from, cost) {
                    cx.tell(from, MailMessage::Credit(credit));
                }
            }
            Body::Offered { offer, .. } => {
                self.accounts.refund_offer(from);
                cx.tell(from, MailMessage::Taken { offer });
            }
            Body::Fetched(_) => {}
        }
    }

    /// Takes a receive out of the mailbox, or off its stream. Returns any message that it was pulling.
    fn detach(&mut self, cx: &mut Context, id: RequestId) -> Option<(Key, Body)> {
        let Work::Receive { tag, from, claim } = cx.requests().work(id) else { return None };
        let Claim::Claimed { stream, .. } = claim else {
            let posted = (tag, from.unwrap_or(ANYONE), cx.requests().serial(id));
            self.mailboxes.get_mut(&cx.requests().group(id))?.posted.remove(&posted);
            return None;
        };
        let (Fetch { key, offer, len, .. }, _) = self.fetches.remove(cx, stream?)?;
        Some((key, Body::Offered { offer, len, fetch: None }))
    }

    fn mailbox(&mut self, group: GroupId) -> &mut Mailbox {
        self.mailboxes.entry(group).or_default()
    }
}

/// The buffer of a receive, if a message of `len` bytes fits it or it can be made to.
fn make_room(cx: &mut Context, id: RequestId, (tag, from, _): Key, len: usize) -> Result<BufferId> {
    let buffer = cx.requests().buffer(id).expect("a receive starts with a buffer");
    if let Work::Receive { claim: Claim::Posted { grows: true }, .. } = cx.requests().work(id) {
        *cx.memory(buffer).buffer_mut() = Buffer::zeroed(len)?;
    }
    match cx.memory(buffer).buffer().bytes().len() {
        capacity if len <= capacity => Ok(buffer),
        capacity => Err(cx.error(CallFault::TooLong { from, tag, len, capacity })),
    }
}

fn finish(cx: &mut Context, id: RequestId, sender: u32, len: usize) {
    let members = cx.groups().members(cx.requests().group(id));
    let from = members.ok().and_then(|members| members.rank_of(sender)).unwrap_or(sender);
    cx.complete(id, Ok(Outcome { from, len, ..Outcome::default() }));
}
