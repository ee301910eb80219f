//! Cuts a byte stream into frames, however the stream was split.

use std::borrow::Cow;

use bytes::BufMut;

use crate::memory;

/// A payload with this much still to come is worth reading in place.
const LONG: usize = 16 << 10;

/// The fixed start of a protocol's frames.
pub trait FrameHeader: Copy {
    /// Its length in bytes.
    const LEN: usize;
    /// What is wrong with bytes that are no header.
    type Error;

    /// Parses exactly [`LEN`](Self::LEN) bytes.
    fn parse(bytes: &[u8]) -> Result<Self, Self::Error>;
    /// How many bytes follow it.
    fn payload_len(&self) -> usize;
    /// Whether the payload is passed on in parts as it comes, and never held whole.
    fn is_streamed(&self) -> bool;
}

/// What a [`Decoder`] finds.
#[derive(Debug, PartialEq)]
pub enum Decoded<'a, H> {
    /// A whole frame.
    Frame(H, Cow<'a, [u8]>),
    /// The next bytes of a payload that is not held. The first part comes with the header, and so
    /// may be empty.
    Part {
        /// The frame's header.
        header: H,
        /// The bytes.
        bytes: &'a [u8],
        /// How many bytes of the payload came before these.
        offset: usize,
    },
    /// There is no memory to hold this frame. The rest of it comes in parts.
    NoRoom(H),
}

/// Splits a stream into frames. Between frames it holds no memory, and within one it holds no more
/// than four times what has arrived.
#[derive(Debug)]
pub struct Decoder<H> {
    state: State<H>,
    /// The start of the header or of the payload.
    partial: Vec<u8>,
    spare: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
enum State<H> {
    Header,
    Holding(H),
    Streaming { header: H, offset: usize },
}

impl<H> Default for Decoder<H> {
    fn default() -> Self {
        Self { state: State::Header, partial: Vec::new(), spare: Vec::new() }
    }
}

impl<H: FrameHeader> Decoder<H> {
    /// Takes the next item off the front of `input`. It gives `None` only once that is used up.
    #[inline]
    pub fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Decoded<'a, H>>, H::Error> {
        let header = match self.state {
            State::Holding(header) => return Ok(self.hold(header, input)),
            State::Streaming { .. } if input.is_empty() => return Ok(None),
            State::Streaming { header, offset } => {
                return Ok(Some(self.part(header, offset, input)));
            }
            State::Header => match self.header(input)? {
                Some(header) => header,
                None => return Ok(None),
            },
        };
        let len = header.payload_len();
        if header.is_streamed() {
            return Ok(Some(self.part(header, 0, input)));
        }
        if let Some(payload) = input.split_off(..len) {
            return Ok(Some(Decoded::Frame(header, payload.into())));
        }
        if (len..=2 * len).contains(&self.spare.capacity()) {
            self.partial = std::mem::take(&mut self.spare);
        }
        self.state = State::Holding(header);
        Ok(self.hold(header, input))
    }

    /// The frame whose payload is arriving, and how much of that is still to come.
    pub fn open_frame(&self) -> Option<(H, usize)> {
        match self.state {
            State::Header => None,
            State::Holding(header) => Some((header, header.payload_len() - self.partial.len())),
            State::Streaming { header, offset } => Some((header, header.payload_len() - offset)),
        }
    }

    /// Whether the stream so far ends inside a frame.
    pub fn is_mid_frame(&self) -> bool {
        self.open_frame().is_some() || !self.partial.is_empty()
    }

    /// Notes that the next `len` bytes of a streamed payload were read straight into place.
    pub fn skip(&mut self, len: usize) {
        if let State::Streaming { header, offset } = self.state {
            self.stream_from(header, offset + len);
        }
    }

    /// Where the next bytes may be read directly, if a long payload is being held. Afterwards, go on
    /// decoding with no input.
    pub fn room(&mut self) -> Option<impl BufMut + '_> {
        let State::Holding(header) = self.state else { return None };
        let (bytes, left) = (self.partial.len(), header.payload_len() - self.partial.len());
        if left < LONG {
            return None;
        }
        if bytes == self.partial.capacity() {
            // If this fails, the bytes come by way of `decode`, which reports it.
            self.partial.try_reserve_exact(left.min(LONG.max(3 * bytes))).ok()?;
        }
        Some((&mut self.partial).limit(left))
    }

    /// Keeps the memory of `buffer` for a payload of about its size, in place of any earlier one.
    pub fn recycle(&mut self, mut buffer: Vec<u8>) {
        buffer.clear();
        self.spare = buffer;
    }

    fn header(&mut self, input: &mut &[u8]) -> Result<Option<H>, H::Error> {
        let bytes = take(input, H::LEN - self.partial.len());
        if bytes.len() == H::LEN {
            return H::parse(bytes).map(Some);
        }
        self.partial.extend_from_slice(bytes);
        if self.partial.len() < H::LEN {
            return Ok(None);
        }
        H::parse(&std::mem::take(&mut self.partial)).map(Some)
    }

    fn hold<'a>(&mut self, header: H, input: &mut &'a [u8]) -> Option<Decoded<'a, H>> {
        let left = header.payload_len() - self.partial.len();
        if memory::reserve(&mut self.partial, left.min(input.len())).is_err() {
            let offset = std::mem::take(&mut self.partial).len();
            self.stream_from(header, offset);
            return Some(Decoded::NoRoom(header));
        }
        self.partial.extend_from_slice(take(input, left));
        if self.partial.len() < header.payload_len() {
            return None;
        }
        self.state = State::Header;
        Some(Decoded::Frame(header, std::mem::take(&mut self.partial).into()))
    }

    fn part<'a>(&mut self, header: H, offset: usize, input: &mut &'a [u8]) -> Decoded<'a, H> {
        let bytes = take(input, header.payload_len() - offset);
        self.stream_from(header, offset + bytes.len());
        Decoded::Part { header, bytes, offset }
    }

    fn stream_from(&mut self, header: H, offset: usize) {
        let is_whole = offset == header.payload_len();
        self.state = if is_whole { State::Header } else { State::Streaming { header, offset } };
    }
}

#[inline]
fn take<'a>(input: &mut &'a [u8], at_most: usize) -> &'a [u8] {
    input.split_off(..at_most.min(input.len())).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A length, and whether the payload is streamed.
    impl FrameHeader for [u8; 2] {
        const LEN: usize = 2;
        type Error = ();

        fn parse(bytes: &[u8]) -> Result<Self, ()> {
            bytes.try_into().or(Err(()))
        }
        fn payload_len(&self) -> usize {
            self[0].into()
        }
        fn is_streamed(&self) -> bool {
            self[1] == 1
        }
    }

    #[test]
    fn every_split_of_a_stream_gives_the_same_payloads() {
        let stream = b"\x03\x00abc\x00\x00\x04\x01defg\x01\x00h";
        for piece in 1..=stream.len() {
            let (mut decoder, mut payloads) = (Decoder::<[u8; 2]>::default(), Vec::new());
            for mut input in stream.chunks(piece) {
                while let Some(decoded) = decoder.decode(&mut input).unwrap() {
                    match decoded {
                        Decoded::Frame(_, payload) => payloads.push(payload.to_vec()),
                        Decoded::Part { bytes, .. } if payloads.len() == 2 => {
                            payloads.push(bytes.to_vec())
                        }
                        Decoded::Part { bytes, .. } => payloads[2].extend(bytes),
                        Decoded::NoRoom(_) => panic!("there is room"),
                    }
                }
            }
            assert_eq!(payloads, [&b"abc"[..], b"", b"defg", b"h"]);
            assert!(!decoder.is_mid_frame());
        }
    }
}
