//! Gives each of the proxy's frames the descriptors that came with it.

use std::borrow::Cow;
use std::collections::VecDeque;

use bytes::BufMut;

use super::wire::violation;
use super::{Header, Refusal};
use crate::codec::{self, Decoded, FrameHeader};
use crate::{Cause, Result};

/// Turns bytes and descriptors into frames.
#[derive(Debug)]
pub struct Decoder<F> {
    frames: codec::Decoder<Header>,
    /// The descriptors of each read that had any, or `None` where this process had no room for them.
    batches: VecDeque<Option<Vec<F>>>,
    /// The frame that is arriving has been refused, and its bytes are dropped.
    is_skipping: bool,
}

pub(super) struct Frame<'a, F> {
    pub(super) header: Header,
    /// A frame that cannot be taken fails its own call, and the stream goes on.
    pub(super) body: Result<(Cow<'a, [u8]>, Vec<F>), Refusal>,
}

impl<F> Default for Decoder<F> {
    fn default() -> Self {
        Self { frames: codec::Decoder::default(), batches: VecDeque::new(), is_skipping: false }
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

    /// See [`codec::Decoder::recycle`].
    pub fn recycle(&mut self, buffer: Vec<u8>) {
        self.frames.recycle(buffer);
    }

    /// See [`codec::Decoder::room`].
    pub fn room(&mut self) -> Option<impl BufMut + '_> {
        self.frames.room()
    }

    /// The next frame. It gives `None` only once `input` is used up.
    pub(super) fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Frame<'a, F>>> {
        while let Some(decoded) = self.frames.decode(input)? {
            let (header, refusal) = match decoded {
                Decoded::Frame(header, payload) => return self.frame(header, payload).map(Some),
                Decoded::NoRoom(header) => (header, Some(Refusal::of_memory(header.payload_len()))),
                Decoded::Part { header, .. } if self.is_skipping => (header, None),
                Decoded::Part { header, .. } => (header, header.check_size().err()),
            };
            self.is_skipping = self.frames.is_mid_frame();
            if !self.is_skipping && header.fds > 0 {
                self.batches.pop_front();
            }
            if let Some(refusal) = refusal {
                return Ok(Some(Frame { header, body: Err(refusal) }));
            }
        }
        Ok(None)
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
