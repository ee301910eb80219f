//! The two directions of a channel: ordered bytes with offsets, whatever carries them.
//!
//! A sender keeps what is unacknowledged. When the route changes it goes back to the last
//! acknowledged byte, and the receiver skips what it has. So a change needs no negotiation.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::Bytes;
use zerocopy::IntoBytes;

use crate::Result;
use crate::codec::{Decoder, FrameHeader, Outbox};
use crate::group::buffer::{BufferId, Buffers, Spans};
use crate::group::ids::{GroupId, Map};
use crate::group::limits::CHUNK;
use crate::group::wire::{ChannelMessage, Control, Header, Kind, Violation, encode};
use crate::memory::Headroom;

/// What is sent on a channel. Small frames queue up, and pass large payloads between two chunks.
pub(crate) struct Sender {
    unsent: Queue,
    /// `None` within a host, where a socket ends only with its process.
    unacknowledged: Option<Queue>,
    /// The offset of the first byte of `unsent`.
    sent: u64,
    /// How many bytes the peer has said that it has. After a rewind that may be more than `sent`.
    acknowledged: u64,
    /// The peer must get the bytes up to this offset, so losing the channel before that is a failure.
    needed: u64,
    /// Large payloads, which take turns.
    flows: VecDeque<Flow>,
    /// How many of them each buffer has, so that thousands of messages need no search.
    flow_counts: Map<BufferId, usize>,
    /// The offsets at which flows have ended. Their memory is in use until that is acknowledged.
    flow_ends: VecDeque<(u64, GroupId, BufferId)>,
}

/// A large payload, which is written in chunks straight from the memory that holds it.
struct Flow {
    header: Header,
    buffer: BufferId,
    spans: Spans,
}

/// What has come on a channel.
#[derive(Default)]
pub(super) struct Receiver {
    pub decoder: Decoder<Header>,
    received: u64,
    reported: u64,
}

#[derive(Default)]
struct Queue {
    pieces: VecDeque<Piece>,
    len: usize,
}

enum Piece {
    Copied(Outbox),
    InPlace(BufferId, Spans),
}

impl Sender {
    pub(crate) fn new(can_resume: bool) -> Self {
        Self {
            unsent: Queue::default(),
            unacknowledged: can_resume.then(Queue::default),
            sent: 0,
            acknowledged: 0,
            needed: 0,
            flows: VecDeque::new(),
            flow_counts: Map::default(),
            flow_ends: VecDeque::new(),
        }
    }

    /// The offset at which the last queued frame ends.
    pub(crate) fn end(&self) -> u64 {
        self.sent + self.unsent.len as u64
    }

    /// Says that the peer must get all that is queued.
    pub(crate) fn mark_needed(&mut self) -> u64 {
        self.needed = self.end();
        self.needed
    }

    /// Makes room for a frame whose size the caller has chosen.
    pub(crate) fn reserve(&mut self, len: usize, headroom: &mut Headroom) -> Result<()> {
        if self.unsent.len > 0 {
            headroom.claim(2 * (Header::LEN + len))?;
        }
        self.unsent.tail().reserve(Header::LEN + len)
    }

    /// Queues a frame whose payload is these parts.
    pub(crate) fn push(&mut self, header: Header, parts: &[&[u8]]) {
        let outbox = self.start_frame(header, parts.iter().map(|part| part.len()).sum());
        for part in parts {
            outbox.push(part);
        }
    }

    /// Like `push`, for a payload that goes to many peers.
    pub(crate) fn push_shared(&mut self, header: Header, payload: &Bytes) {
        self.start_frame(header, payload.len()).push_shared(payload);
    }

    pub(crate) fn push_control(&mut self, control: &Control) {
        let mut payload = Vec::new();
        encode(control, &mut payload);
        self.push(Header::new(Kind::Control, GroupId::WORLD, 0), &[&payload]);
    }

    /// Queues a large payload. Those of one buffer stay in order.
    pub(crate) fn push_flow(&mut self, header: Header, buffer: BufferId, spans: Spans) {
        *self.flow_counts.entry(buffer).or_default() += 1;
        self.flows.push_back(Flow { header, buffer, spans });
    }

    /// Ends the flows from a buffer that is about to go, and copies what may still be written of it.
    pub(super) fn release(&mut self, buffer: BufferId, buffers: &Buffers) {
        if self.flow_counts.remove(&buffer).is_some() {
            self.flows.retain(|flow| flow.buffer != buffer);
        }
        self.flow_ends.retain(|&(.., ended)| ended != buffer);
        for queue in [&mut self.unsent].into_iter().chain(&mut self.unacknowledged) {
            queue.copy_out(buffer, buffers);
        }
    }

    pub(super) fn drop_flows(&mut self) {
        self.flows.clear();
        self.flow_counts.clear();
    }

    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    pub(super) fn in_flight(&self) -> usize {
        self.sent.saturating_sub(self.acknowledged) as usize
    }

    pub(super) fn unsent_len(&self) -> usize {
        self.unsent.len
    }

    pub(super) fn has_output(&self) -> bool {
        self.unsent.len > 0 || !self.flows.is_empty()
    }

    /// Whether the peer needs something that lies past `offset`.
    pub(super) fn is_needed_past(&self, offset: u64) -> bool {
        self.needed > offset || !self.flows.is_empty()
    }

    /// The next bytes to write. Follow it with `advance`.
    pub(super) fn slices<'a>(
        &'a mut self,
        buffers: &'a Buffers,
    ) -> impl Iterator<Item = IoSlice<'a>> {
        if self.unsent.len == 0 {
            self.cut_chunk();
        }
        self.unsent.pieces.iter().flat_map(|piece| piece.slices(buffers)).map(IoSlice::new)
    }

    /// Notes that `len` bytes are on their way.
    pub(super) fn advance(&mut self, len: usize) {
        self.unsent.move_front(len, self.unacknowledged.as_mut());
        self.sent += len as u64;
        if self.unacknowledged.is_none() {
            self.acknowledged = self.sent;
        }
        self.trim();
    }

    /// Takes the next bytes with no copy, unless they are part of a large payload.
    pub(crate) fn pop(&mut self) -> Option<Bytes> {
        let Some(Piece::Copied(outbox)) = self.unsent.pieces.front_mut() else { return None };
        let bytes = outbox.peek()?;
        self.advance(bytes.len());
        Some(bytes)
    }

    pub(super) fn acknowledge(&mut self, offset: u64) -> Result<(), Violation> {
        if offset > self.end() {
            return Err(Violation("an acknowledgement of bytes that were never sent"));
        }
        self.acknowledged = self.acknowledged.max(offset);
        self.trim();
        Ok(())
    }

    /// Goes back to the first byte that the peer may lack, for a new route.
    pub(super) fn rewind(&mut self) {
        let Some(again) = self.unacknowledged.as_mut().map(std::mem::take) else { return };
        self.sent -= again.len as u64;
        self.unsent.len += again.len;
        for piece in again.pieces.into_iter().rev() {
            self.unsent.pieces.push_front(piece);
        }
        let known = self.acknowledged.saturating_sub(self.sent);
        self.advance(known as usize);
    }

    /// The group and the buffer of a flow that the peer has in full.
    pub(super) fn pop_finished_flow(&mut self) -> Option<(GroupId, BufferId)> {
        let acknowledged = self.acknowledged;
        self.flow_ends
            .pop_front_if(|(end, ..)| *end <= acknowledged)
            .map(|(_, group, buffer)| (group, buffer))
    }

    fn start_frame(&mut self, header: Header, len: usize) -> &mut Outbox {
        self.unsent.len += Header::LEN + len;
        let outbox = self.unsent.tail();
        outbox.push_header(header.with_len(len).as_bytes(), Vec::new());
        outbox
    }

    /// Gives the next chunk its place in the stream.
    fn cut_chunk(&mut self) {
        let Some(mut flow) = self.flows.pop_front() else { return };
        let (len, mut spans) = (flow.spans.len().min(CHUNK), Spans::default());
        flow.spans.move_front(len, &mut spans);
        self.start_frame(flow.header, len);
        if len > 0 {
            self.unsent.pieces.push_back(Piece::InPlace(flow.buffer, spans));
        }
        self.mark_needed();
        let others = self.flow_counts.remove(&flow.buffer).map_or(0, |count| count - 1);
        let left = others + usize::from(flow.spans.len() > 0);
        self.flow_counts.extend((left > 0).then_some((flow.buffer, left)));
        if flow.spans.len() == 0 {
            self.flow_ends.push_back((self.end(), flow.header.group(), flow.buffer));
            // The flow's memory is held until the peer says that it has it.
            if self.unacknowledged.is_some() {
                self.push_control(&ChannelMessage::AckRequest.into());
            }
        } else if others > 0 {
            self.flows.push_front(flow);
        } else {
            self.flows.push_back(flow);
        }
    }

    fn trim(&mut self) {
        let in_flight = self.in_flight();
        if let Some(kept) = &mut self.unacknowledged {
            kept.move_front(kept.len.saturating_sub(in_flight), None);
        }
    }
}

impl Receiver {
    pub(super) fn received(&self) -> u64 {
        self.received
    }

    /// How many bytes the peer still keeps though we have them.
    pub(super) fn unreported(&self) -> usize {
        (self.received - self.reported) as usize
    }

    /// The offset to acknowledge.
    pub(super) fn report(&mut self) -> u64 {
        self.reported = self.received;
        self.received
    }

    /// Takes `len` bytes that start at `offset`. Returns how many of the first are repeats, or
    /// `None` if earlier ones are missing.
    pub(super) fn accept(&mut self, offset: u64, len: usize) -> Option<usize> {
        let repeated = self.received.checked_sub(offset)?.min(len as u64) as usize;
        self.received += (len - repeated) as u64;
        Some(repeated)
    }
}

impl Queue {
    /// Where copied bytes go. The caller adds them to `len`.
    fn tail(&mut self) -> &mut Outbox {
        if !matches!(self.pieces.back(), Some(Piece::Copied(_))) {
            if self.pieces.capacity() == 0 {
                // Most channels never hold a second piece.
                self.pieces.reserve_exact(1);
            }
            self.pieces.push_back(Piece::Copied(Outbox::default()));
        }
        match self.pieces.back_mut() {
            Some(Piece::Copied(outbox)) => outbox,
            _ => unreachable!("the last piece has just been checked"),
        }
    }

    fn move_front(&mut self, mut len: usize, mut keep: Option<&mut Queue>) {
        self.len -= len;
        if let Some(keep) = &mut keep {
            keep.len += len;
        }
        while len > 0 {
            let front = &mut self.pieces[0];
            let part = len.min(front.len());
            match (front, &mut keep) {
                (Piece::Copied(outbox), keep) => {
                    outbox.move_front(part, keep.as_mut().map(|keep| keep.tail()));
                }
                (Piece::InPlace(_, spans), None) => spans.advance(part),
                (Piece::InPlace(buffer, spans), Some(keep)) => {
                    let mut moved = Spans::default();
                    spans.move_front(part, &mut moved);
                    keep.pieces.push_back(Piece::InPlace(*buffer, moved));
                }
            }
            len -= part;
            // The last outbox stays, so that small frames need no allocation.
            let is_kept = self.pieces.len() == 1 && matches!(self.pieces[0], Piece::Copied(_));
            if self.pieces[0].len() == 0 && !is_kept {
                self.pieces.pop_front();
            }
        }
    }

    fn copy_out(&mut self, buffer: BufferId, buffers: &Buffers) {
        for piece in &mut self.pieces {
            if matches!(piece, Piece::InPlace(own, _) if *own == buffer) {
                let mut copy = Outbox::default();
                for bytes in piece.slices(buffers) {
                    copy.push(bytes);
                }
                *piece = Piece::Copied(copy);
            }
        }
    }
}

impl Piece {
    fn len(&self) -> usize {
        match self {
            Piece::Copied(outbox) => outbox.len(),
            Piece::InPlace(_, spans) => spans.len(),
        }
    }

    fn slices<'a>(&'a self, buffers: &'a Buffers) -> impl Iterator<Item = &'a [u8]> {
        let (copied, in_place) = match self {
            Piece::Copied(outbox) => (Some(outbox.front().1), None),
            Piece::InPlace(buffer, spans) => (None, Some(buffers[*buffer].gather(spans))),
        };
        copied.into_iter().flatten().chain(in_place.into_iter().flatten())
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::codec::Decoded;
    use crate::group::buffer::Buffer;

    /// Frames and flows go over routes that break at random, with bytes and acknowledgements lost.
    #[test]
    fn no_byte_is_lost_doubled_or_reordered_when_routes_change() {
        for seed in 0..100 {
            let mut rng = Rng::with_seed(seed);
            let large: Vec<u8> = (0..rng.usize(..3000)).map(|_| rng.u8(..)).collect();
            let mut buffers = Buffers::default();
            let buffer = buffers.insert(Buffer::Owned(large.clone()), Vec::new());
            let (mut sender, mut receiver) = (Sender::new(true), Receiver::default());
            let header = |kind| Header::new(kind, GroupId::WORLD, 0);
            sender.push_flow(header(Kind::MessageChunk), buffer, (0..large.len()).into());
            let (mut numbers, mut chunks, mut count) = (Vec::new(), Vec::new(), 0);
            while count < 50 || sender.has_output() || sender.in_flight() > 0 {
                if count < 50 {
                    sender.push(header(Kind::Message), &[&[count]]);
                    count += 1;
                }
                let offset = sender.sent();
                let offered = sender.slices(&buffers).flat_map(|slice| slice.to_vec());
                let written: Vec<u8> = offered.take(rng.usize(..200)).collect();
                sender.advance(written.len());
                let breaks = rng.u8(..4) == 0;
                let arrived =
                    &written[..if breaks { rng.usize(..=written.len()) } else { written.len() }];
                let mut fresh = &arrived[receiver.accept(offset, arrived.len()).unwrap()..];
                while let Some(decoded) = receiver.decoder.decode(&mut fresh).unwrap() {
                    match decoded {
                        // The flow's request for an acknowledgement.
                        Decoded::Frame(header, _) if header.kind() == Kind::Control => {}
                        Decoded::Frame(_, payload) => numbers.push(payload[0]),
                        Decoded::Part { bytes, .. } => chunks.extend(bytes),
                        Decoded::NoRoom(_) => panic!("there is room"),
                    }
                }
                if rng.bool() {
                    sender.acknowledge(receiver.report()).unwrap();
                }
                if breaks {
                    sender.rewind();
                }
            }
            assert_eq!(numbers, Vec::from_iter(0..50), "seed {seed}");
            assert_eq!(
                (chunks, sender.pop_finished_flow()),
                (large, Some((GroupId::WORLD, buffer))),
                "seed {seed}"
            );
        }
    }

    #[test]
    fn a_released_buffer_can_still_be_sent_again() {
        let mut buffers = Buffers::default();
        let buffer = buffers.insert(Buffer::Owned(vec![7; 100]), Vec::new());
        let mut sender = Sender::new(true);
        sender.push_flow(Header::new(Kind::CallChunk, GroupId::WORLD, 0), buffer, (0..100).into());
        let all = |sender: &mut Sender, buffers: &Buffers| -> Vec<u8> {
            sender.slices(buffers).flat_map(|slice| slice.to_vec()).collect()
        };
        let first = all(&mut sender, &buffers);
        sender.advance(80);
        sender.release(buffer, &buffers);
        buffers.remove(buffer);
        sender.rewind();
        assert_eq!(all(&mut sender, &buffers), first);
        assert!(sender.acknowledge(1000).is_err());
    }
}
