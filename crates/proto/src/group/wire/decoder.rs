//! Cuts a byte stream into frames, however the stream was split.

use std::ops::Deref;

use bytes::Bytes;

use super::{HEADER_LEN, Header, Kind, Violation};
use crate::{Error, memory};

/// A length from the wire reserves no more than this before its bytes have come.
const MAX_RESERVE: usize = 1 << 20;

#[derive(Default)]
pub(in crate::group) struct Decoder {
    /// The frame whose payload is arriving, and how much of it is still to come.
    open: Option<(Header, usize)>,
    /// The start of a header or of a payload.
    partial: Vec<u8>,
    has_begun: bool,
    /// The longest table that may come, which is none once the join is over.
    pub max_table: usize,
}

pub(in crate::group) enum Item<'a> {
    Frame(Header, Payload<'a>),
    /// The next bytes of a chunk.
    Chunk(Header, &'a [u8]),
    /// There is no memory for a frame, so the stream cannot go on.
    NoRoom(Error),
}

/// A payload that is copied only if it must be kept and nothing owns it yet.
pub(in crate::group) enum Payload<'a> {
    Borrowed(&'a [u8]),
    Shared(Bytes),
}

impl Decoder {
    /// Takes the next item off the front of `input`. `owner`, if given, holds all of `input`.
    pub(in crate::group) fn next<'a>(
        &mut self,
        input: &mut &'a [u8],
        owner: Option<&Bytes>,
    ) -> Result<Option<Item<'a>>, Violation> {
        self.has_begun |= !input.is_empty();
        let (header, missing) = match self.open.take() {
            Some(open) => open,
            None => match self.header(input)? {
                Some(header) => (header, header.len()),
                None => return Ok(None),
            },
        };
        if header.kind == Kind::Table && header.len() > self.max_table {
            return Err(Violation("a table that the job has no use for"));
        }
        let bytes = take(input, missing);
        if bytes.len() < missing {
            self.open = Some((header, missing - bytes.len()));
        }
        if header.kind.is_chunk() {
            let nothing_yet = bytes.is_empty() && missing > 0;
            return Ok((!nothing_yet).then_some(Item::Chunk(header, bytes)));
        }
        if bytes.len() == header.len() {
            let shared = owner.map(|owner| Payload::Shared(owner.slice_ref(bytes)));
            return Ok(Some(Item::Frame(header, shared.unwrap_or(Payload::Borrowed(bytes)))));
        }
        if !bytes.is_empty() {
            let more = missing.min(MAX_RESERVE).max(bytes.len());
            if let Err(error) = memory::reserve(&mut self.partial, more) {
                return Ok(Some(Item::NoRoom(error)));
            }
            self.partial.extend_from_slice(bytes);
        }
        if self.open.is_some() {
            return Ok(None);
        }
        let whole = std::mem::take(&mut self.partial);
        Ok(Some(Item::Frame(header, Payload::Shared(whole.into()))))
    }

    /// Whether any byte has come.
    pub(in crate::group) fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub(in crate::group) fn is_mid_frame(&self) -> bool {
        self.open.is_some() || !self.partial.is_empty()
    }

    /// The chunk that is arriving, and how much of it is still to come.
    pub(in crate::group) fn open_chunk(&self) -> Option<(Header, usize)> {
        self.open.filter(|(header, _)| header.kind.is_chunk())
    }

    /// Notes that `len` bytes of the open chunk were read straight into place.
    pub(in crate::group) fn skip(&mut self, len: usize) {
        self.open = self.open.filter(|open| open.1 > len).map(|open| (open.0, open.1 - len));
    }

    fn header(&mut self, input: &mut &[u8]) -> Result<Option<Header>, Violation> {
        let bytes = take(input, HEADER_LEN - self.partial.len());
        if bytes.len() == HEADER_LEN {
            return Header::parse(bytes).map(Some);
        }
        self.partial.extend_from_slice(bytes);
        if self.partial.len() < HEADER_LEN {
            return Ok(None);
        }
        Header::parse(&std::mem::take(&mut self.partial)).map(Some)
    }
}

fn take<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (front, rest) = input.split_at(most.min(input.len()));
    *input = rest;
    front
}

impl Payload<'_> {
    /// Like `keep`, for payloads of which a peer can have us keep many.
    pub(in crate::group) fn try_keep(
        self,
        headroom: &mut memory::Headroom,
    ) -> crate::Result<Bytes> {
        headroom.claim(self.len() + HEADER_LEN)?;
        match self {
            Payload::Borrowed(bytes) => memory::copy_of(bytes).map(Bytes::from),
            Payload::Shared(bytes) => Ok(bytes),
        }
    }

    pub(in crate::group) fn keep(self) -> Bytes {
        match self {
            Payload::Borrowed(bytes) => Bytes::copy_from_slice(bytes),
            Payload::Shared(bytes) => bytes,
        }
    }
}

impl Deref for Payload<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Payload::Borrowed(bytes) => bytes,
            Payload::Shared(bytes) => bytes,
        }
    }
}
