//! The offered messages whose bytes are on their way here.
//!
//! A receive pulls its message. One is also fetched before any receive has claimed it in two cases: a
//! sender that closes its group asks for that, because the receive may come much later; and a
//! receiver that works through a backlog of small messages would pay a round trip for each.

use super::mailbox::{Body, Key};
use crate::group::buffer::{Buffer, BufferId, Spans};
use crate::group::context::{Context, cost};
use crate::group::ids::{GroupId, Map, RequestId};
use crate::group::limits::MAX_BUFFERED;
use crate::group::wire::MailMessage;

#[derive(Default)]
pub(super) struct Fetches {
    by_stream: Map<u64, Fetch>,
    last_stream: u64,
    /// The cost of the messages that are being fetched ahead, or have been and are unclaimed.
    held: usize,
}

pub(super) struct Fetch {
    pub key: Key,
    pub offer: u64,
    pub len: usize,
    pub into: Destination,
    buffer: BufferId,
    missing: Spans,
}

#[derive(Clone, Copy)]
pub(super) enum Destination {
    Receive(RequestId),
    Mailbox(GroupId),
}

impl Fetches {
    /// Asks for an offered message. Returns the stream that it will come on.
    pub(super) fn pull(
        &mut self,
        cx: &mut Context,
        (key, offer, len): (Key, u64, usize),
        into: Destination,
        buffer: BufferId,
    ) -> u64 {
        self.last_stream += 1;
        let stream = self.last_stream;
        self.by_stream
            .insert(stream, Fetch { key, offer, len, into, buffer, missing: (0..len).into() });
        cx.tell(key.1, MailMessage::Pull { offer, stream });
        stream
    }

    /// Starts to fetch a message of a mailbox, if it is offered and there is room.
    pub(super) fn fetch_ahead(
        &mut self,
        cx: &mut Context,
        group: GroupId,
        key: Key,
        body: &mut Body,
    ) {
        let Body::Offered { offer, len, fetch: fetch @ None } = body else { return };
        if self.held + *len > MAX_BUFFERED || cx.headroom().claim(cost(*len)).is_err() {
            return;
        }
        let (Ok(buffer), Ok(())) = (Buffer::zeroed(*len), self.by_stream.try_reserve(1)) else {
            return;
        };
        self.held += cost(*len);
        let buffer = cx.net_mut().buffers_mut().insert(buffer, Vec::new());
        *fetch = Some(self.pull(cx, (key, *offer, *len), Destination::Mailbox(group), buffer));
    }

    /// Where the next bytes from `from` on this stream go.
    pub(super) fn target(&mut self, from: u32, stream: u64) -> Option<(BufferId, &mut Spans)> {
        let fetch = self.by_stream.get_mut(&stream).filter(|fetch| fetch.key.1 == from)?;
        Some((fetch.buffer, &mut fetch.missing))
    }

    pub(super) fn is_whole(&self, stream: u64) -> bool {
        self.by_stream.get(&stream).is_some_and(|fetch| fetch.missing.len() == 0)
    }

    /// Ends a fetch. One for a mailbox comes with its buffer.
    pub(super) fn remove(&mut self, cx: &mut Context, stream: u64) -> Option<(Fetch, Buffer)> {
        let fetch = self.by_stream.remove(&stream)?;
        let buffer = match fetch.into {
            Destination::Mailbox(_) => cx.net_mut().buffers_mut().remove(fetch.buffer),
            Destination::Receive(_) => Buffer::default(),
        };
        Some((fetch, buffer))
    }

    /// Drops what is held for a message that leaves the mailbox.
    pub(super) fn forget(&mut self, cx: &mut Context, body: &Body) {
        match body {
            Body::Offered { fetch: Some(stream), .. } => drop(self.remove(cx, *stream)),
            Body::Fetched(_) => {}
            _ => return,
        }
        self.held -= cost(body.len());
    }
}
