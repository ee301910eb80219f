//! Fetches offered messages into the mailbox, before any receive has claimed them.
//!
//! A sender that closes its group asks for that, because the receive may come much later. And a
//! receiver that works through a backlog of small messages would pay a round trip for each.

use super::cost;
use super::mailbox::{Body, Key};
use crate::group::buffer::{Buffer, Memory, Spans};
use crate::group::limits::{CREDIT_WINDOW, MAX_BUFFERED};
use crate::group::wire::Control;
use crate::group::{GroupId, Map, Node};

/// How much of a backlog is fetched at once.
const READ_AHEAD: usize = CREDIT_WINDOW / 4;

#[derive(Default)]
pub(in crate::group) struct Fetches {
    by_stream: Map<u64, Fetch>,
    /// The cost of the messages that are being fetched, or have been and are unclaimed.
    held: usize,
}

struct Fetch {
    group: GroupId,
    key: Key,
    memory: Memory,
    missing: Spans,
}

impl Fetches {
    /// Where the next bytes from `from` on this stream go.
    pub(super) fn target(&mut self, from: u32, stream: u64) -> Option<(&mut Memory, &mut Spans)> {
        let fetch = self.by_stream.get_mut(&stream).filter(|fetch| fetch.key.1 == from)?;
        Some((&mut fetch.memory, &mut fetch.missing))
    }

    /// Drops what is held for a message that leaves the mailbox.
    pub(super) fn forget(&mut self, body: &Body) {
        match body {
            Body::Offered { fetch: Some(stream), .. } => drop(self.by_stream.remove(stream)),
            Body::Fetched(_) => {}
            _ => return,
        }
        self.held -= cost(body.len());
    }
}

impl Node {
    pub(in crate::group) fn handle_collect(&mut self, from: u32, id: GroupId) {
        let Some(group) = self.groups.get(&id) else { return };
        let keys = group.mailbox.messages.keys().filter(|key| key.1 == from);
        for key in keys.copied().collect::<Vec<_>>() {
            self.fetch(id, key);
        }
    }

    /// Fetches the small messages that wait behind one which a receive has had to pull.
    pub(super) fn read_ahead(&mut self, group: GroupId, pulled: Key) {
        let (mut keys, mut total) = (Vec::new(), 0);
        for (&key, body) in self.mailbox(group).following(pulled) {
            total += cost(body.len());
            // Behind a message that is being fetched, an earlier call has done this already.
            if total > READ_AHEAD || !matches!(body, Body::Offered { fetch: None, .. }) {
                break;
            }
            keys.push(key);
        }
        for key in keys {
            self.fetch(group, key);
        }
    }

    /// Starts to fetch a message if it is offered and there is room. Otherwise it stays as it is.
    fn fetch(&mut self, group: GroupId, key: Key) {
        let Some(&Body::Offered { offer, len, fetch: None }) =
            self.mailbox(group).messages.get(&key)
        else {
            return;
        };
        if self.fetches.held + len > MAX_BUFFERED || self.headroom.claim(cost(len)).is_err() {
            return;
        }
        let (Ok(buffer), Ok(())) = (Buffer::zeroed(len), self.fetches.by_stream.try_reserve(1))
        else {
            return;
        };
        let (stream, memory) = (self.next_serial(), Memory { buffer, scratch: Vec::new() });
        self.fetches.held += cost(len);
        self.fetches
            .by_stream
            .insert(stream, Fetch { group, key, memory, missing: (0..len).into() });
        self.mailbox(group).messages.insert(key, Body::Offered { offer, len, fetch: Some(stream) });
        self.tell(key.1, &Control::Pull { offer, stream });
    }

    pub(super) fn finish_fetch_if_whole(&mut self, stream: u64) {
        let by_stream = &mut self.fetches.by_stream;
        if by_stream.get(&stream).is_none_or(|fetch| fetch.missing.len() > 0) {
            return;
        }
        let Some(Fetch { group, key, memory: Memory { buffer: Buffer::Owned(bytes), .. }, .. }) =
            by_stream.remove(&stream)
        else {
            return;
        };
        let before = self.mailbox(group).messages.insert(key, Body::Fetched(bytes.into()));
        if let Some(Body::Offered { offer, .. }) = before {
            self.take_offer(key.1, offer);
        }
    }
}
