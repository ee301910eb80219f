//! From bytes and descriptors to frames.

use std::borrow::Cow;
use std::collections::VecDeque;

use bytes::BufMut;

use super::wire::violation;
use super::{HEADER_LEN, Header, Refusal};
use crate::{Cause, Result, memory};

/// A payload with this much still to come is read in place.
const LONG: usize = 16 << 10;

/// Splits a stream into frames. Between frames it holds no memory, and within one it holds no more
/// than four times what has arrived.
#[derive(Debug)]
pub struct Decoder<F> {
    state: State,
    /// The descriptors of each read that had any, or `None` where this process had no room for them.
    batches: VecDeque<Option<Vec<F>>>,
    spare: Vec<u8>,
}

#[derive(Debug)]
enum State {
    Header { bytes: [u8; HEADER_LEN], filled: usize },
    Payload { header: Header, bytes: Vec<u8> },
    Refused { header: Header, left: usize },
}

const START: State = State::Header { bytes: [0; HEADER_LEN], filled: 0 };

pub(super) struct Frame<'a, F> {
    pub(super) header: Header,
    /// A frame that cannot be taken fails its own call, and the stream goes on.
    pub(super) body: Result<(Cow<'a, [u8]>, Vec<F>), Refusal>,
}

impl<F> Default for Decoder<F> {
    fn default() -> Self {
        Self { state: START, batches: VecDeque::new(), spare: Vec::new() }
    }
}

impl<F> Decoder<F> {
    /// Takes the descriptors that came with one read, or `None` if they were lost. Call it before
    /// that read's bytes are decoded, and after all earlier bytes have been.
    pub fn push_fds(&mut self, fds: Option<Vec<F>>) -> Result<()> {
        // One batch may belong to a frame that is under way, and this one to the next.
        if self.batches.len() >= 2 {
            return Err(violation("descriptors that belong to no message"));
        }
        self.batches.push_back(fds);
        Ok(())
    }

    /// Keeps the memory of `buffer` for a payload of about its size, in place of any earlier one.
    pub fn recycle(&mut self, mut buffer: Vec<u8>) {
        buffer.clear();
        self.spare = buffer;
    }

    /// Where the next bytes may be read directly, if a long payload is under way. Afterwards, go on
    /// decoding with no input.
    pub fn room(&mut self) -> Option<impl BufMut + '_> {
        let State::Payload { header, bytes } = &mut self.state else { return None };
        let left = header.len as usize - bytes.len();
        if left < LONG {
            return None;
        }
        if bytes.len() == bytes.capacity() {
            // If this fails, the bytes come by way of `decode`, which refuses the frame.
            bytes.try_reserve_exact(left.min(LONG.max(3 * bytes.len()))).ok()?;
        }
        Some(bytes.limit(left))
    }

    /// The next frame. It gives `None` only once `input` is used up.
    pub(super) fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Frame<'a, F>>> {
        loop {
            match &mut self.state {
                State::Header { bytes, filled } => {
                    let part = take(input, HEADER_LEN - *filled);
                    bytes[*filled..][..part.len()].copy_from_slice(part);
                    *filled += part.len();
                    if *filled < HEADER_LEN {
                        return Ok(None);
                    }
                    *filled = 0;
                    let header = Header::decode(*bytes)?;
                    let len = header.len as usize;
                    if let Err(refusal) = Refusal::check_size(len, header.fds.into()) {
                        self.state = State::Refused { header, left: len };
                        return Ok(Some(Frame { header, body: Err(refusal) }));
                    }
                    if let Some(payload) = input.split_off(..len) {
                        return self.frame(header, payload.into()).map(Some);
                    }
                    let fits = (len..=2 * len).contains(&self.spare.capacity());
                    let bytes = if fits { std::mem::take(&mut self.spare) } else { Vec::new() };
                    self.state = State::Payload { header, bytes };
                }
                State::Payload { header, bytes } => {
                    let (len, left) = (header.len as usize, header.len as usize - bytes.len());
                    if memory::reserve(bytes, left.min(input.len())).is_err() {
                        let (header, refusal) = (*header, Refusal::of_memory(len));
                        self.state = State::Refused { header, left };
                        return Ok(Some(Frame { header, body: Err(refusal) }));
                    }
                    bytes.extend_from_slice(take(input, left));
                    if bytes.len() < len {
                        return Ok(None);
                    }
                    let (header, payload) = (*header, std::mem::take(bytes));
                    self.state = START;
                    return self.frame(header, payload.into()).map(Some);
                }
                State::Refused { header, left } => {
                    *left -= take(input, *left).len();
                    if *left > 0 {
                        return Ok(None);
                    }
                    if header.fds > 0 {
                        self.batches.pop_front();
                    }
                    self.state = START;
                }
            }
        }
    }

    fn frame<'a>(&mut self, header: Header, payload: Cow<'a, [u8]>) -> Result<Frame<'a, F>> {
        if header.fds == 0 {
            return Ok(Frame { header, body: Ok((payload, Vec::new())) });
        }
        let body = match self.batches.pop_front() {
            Some(Some(fds)) if fds.len() == header.fds.into() => Ok((payload, fds)),
            Some(None) => Err(Refusal::new(
                Cause::FdsExhausted,
                "the receiver of its descriptors is at its limit of open files",
            )),
            _ => return Err(violation("a message without the descriptors that it announces")),
        };
        Ok(Frame { header, body })
    }
}

#[inline]
fn take<'a>(input: &mut &'a [u8], at_most: usize) -> &'a [u8] {
    input.split_off(..at_most.min(input.len())).unwrap_or_default()
}
