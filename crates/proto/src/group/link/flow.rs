//! Writes large payloads in chunks, straight from the memory that holds them.

use std::io::IoSlice;

use zerocopy::IntoBytes;

use super::Link;
use crate::group::buffer::{Memory, Spans};
use crate::group::limits::CHUNK;
use crate::group::mail::Offers;
use crate::group::request::Requests;
use crate::group::wire::{HEADER_LEN, Header};
use crate::group::{LinkId, Node, RequestId};

/// The kernel takes 1024.
const MAX_SLICES: usize = 512;

pub(in crate::group) struct Flow {
    header: Header,
    source: Source,
    spans: Spans,
    /// How much of the open chunk, with its header, is still to be written.
    chunk_left: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::group) enum Source {
    Collective(RequestId),
    Offer(u64),
}

impl Source {
    fn memory<'a>(self, requests: &'a Requests, offers: &'a Offers) -> &'a Memory {
        match self {
            Self::Collective(request) => &requests[request].memory,
            Self::Offer(offer) => &offers[offer].memory,
        }
    }
}

impl Flow {
    pub(in crate::group) fn new(header: Header, source: Source, spans: Spans) -> Self {
        Self { header, source, spans, chunk_left: 0 }
    }

    fn payload_left(&self) -> usize {
        self.chunk_left.min(self.header.len())
    }

    fn rest_of_chunk<'a>(&'a self, memory: &'a Memory) -> impl Iterator<Item = &'a [u8]> {
        let header = &self.header.as_bytes()[HEADER_LEN + self.payload_left() - self.chunk_left..];
        let header = Some(header).filter(|header| !header.is_empty());
        header.into_iter().chain(memory.gather(&self.spans, self.payload_left()))
    }

    /// Writes one chunk, or the rest of one. Returns whether it is all written.
    fn write_chunk(&mut self, memory: &Memory, write: &mut dyn FnMut(&[IoSlice]) -> usize) -> bool {
        if self.chunk_left == 0 {
            self.header = self.header.with_len(self.spans.len().min(CHUNK));
            self.chunk_left = HEADER_LEN + self.header.len();
        }
        while self.chunk_left > 0 {
            let slices = self.rest_of_chunk(memory).take(MAX_SLICES).map(IoSlice::new);
            let written = write(&slices.collect::<Vec<_>>());
            if written == 0 {
                return false;
            }
            let before = self.payload_left();
            self.chunk_left -= written;
            self.spans.advance(before - self.payload_left());
        }
        true
    }
}

impl Node {
    pub(super) fn write_link(&mut self, id: LinkId, write: &mut dyn FnMut(&[IoSlice]) -> usize) {
        while let Some(link) = self.links.get_mut(id) {
            let mid_chunk = link.flows.front().is_some_and(|flow| flow.chunk_left > 0);
            if !mid_chunk && !link.outbox.flush(write) {
                return;
            }
            let Some(flow) = link.flows.front_mut() else {
                return self.links.note_flushed(id);
            };
            if matches!(flow.source, Source::Offer(offer) if !self.offers.contains(offer)) {
                link.flows.pop_front();
                continue;
            }
            let memory = flow.source.memory(&self.requests, &self.offers);
            if !flow.write_chunk(memory, write) {
                return;
            }
            let (source, peer) = (flow.source, link.peer.rank);
            if flow.spans.len() == 0 {
                link.flows.pop_front();
                if let Source::Collective(request) = source {
                    self.flow_written(request, peer);
                }
            } else if matches!(source, Source::Offer(_))
                || link.flows.iter().skip(1).all(|other| other.source != source)
            {
                // The flows of one collective stay in order. Others take turns.
                link.flows.rotate_left(1);
            }
        }
    }

    /// Ends the flows to `peer` that read from `source`.
    pub(in crate::group) fn stop_flows(&mut self, peer: u32, source: Source) {
        if let Some(link) = self.finish_chunk(peer, source) {
            link.flows.retain(|flow| flow.source != source);
        }
    }

    /// Copies the rest of a chunk that is partly written from `source`, whose memory is about to go.
    /// The flow of an offer that has gone is dropped when its turn comes.
    pub(in crate::group) fn finish_chunk(
        &mut self,
        peer: u32,
        source: Source,
    ) -> Option<&mut Link> {
        let link = self.links.get_mut(self.peers.get(&peer)?.link?)?;
        if let Some(open) = link.flows.pop_front_if(|f| f.source == source && f.chunk_left > 0) {
            let memory = source.memory(&self.requests, &self.offers);
            link.outbox.push_front(open.rest_of_chunk(memory).collect::<Vec<_>>().concat().into());
        }
        Some(link)
    }
}
