//! The sending end of one flow.

use std::io::IoSlice;

use arrayvec::ArrayVec;
use rankwire_proto::Result;
use zerocopy::IntoBytes;

use super::{Chunk, Header};

/// The most chunks in one write.
pub const BATCH_CHUNKS: usize = 8;

/// Where a [`Writer`]'s bytes go. Neither call blocks.
pub trait Sink {
    /// Takes as many of the bytes as it can, and says how many.
    fn write(&mut self, slices: &[IoSlice]) -> Result<usize>;
    /// Passes on what it still holds, and says whether all of that has gone.
    fn flush(&mut self) -> Result<bool>;
}

/// Writes a batch of chunks, with their headers, in one call.
#[derive(Debug, Default)]
pub struct Writer<'a> {
    chunks: ArrayVec<Chunk<'a>, BATCH_CHUNKS>,
    /// How much of those chunks and their headers has been written.
    written: usize,
}

impl<'a> Writer<'a> {
    /// Whether it has nothing to write.
    pub fn is_idle(&self) -> bool {
        self.chunks.is_empty()
    }

    /// Gives an [idle](Self::is_idle) writer its next batch, from the start of `chunks`. It takes
    /// no further chunk once it has `limit` bytes.
    pub fn start(&mut self, chunks: impl IntoIterator<Item = Chunk<'a>>, limit: usize) {
        assert!(self.is_idle());
        let mut len = 0;
        for chunk in chunks.into_iter().take(BATCH_CHUNKS) {
            // A long message is cut up to be spread over the flows.
            let is_part = chunk.header.len != chunk.header.message_len;
            len += chunk.bytes.len();
            self.chunks.push(chunk);
            if is_part || len >= limit {
                break;
            }
        }
    }

    /// Writes once, and says how many bytes were taken. `gone` gets the message's number for each
    /// chunk that has gone.
    pub fn advance(&mut self, sink: &mut impl Sink, mut gone: impl FnMut(u32)) -> Result<usize> {
        let taken = self.write(sink)?;
        self.written += taken;
        // Nobody calls again for a send that is done, so TLS may hold none of it back.
        while let Some(len) = self.chunks.first().map(|chunk| Header::LEN + chunk.bytes.len())
            && self.written >= len
            && sink.flush()?
        {
            self.written -= len;
            gone(self.chunks.remove(0).header.message.get());
        }
        Ok(taken)
    }

    fn write(&self, sink: &mut impl Sink) -> Result<usize> {
        let parts = self.chunks.iter().flat_map(|chunk| [chunk.header.as_bytes(), chunk.bytes]);
        let mut slices: ArrayVec<_, { 2 * BATCH_CHUNKS }> = parts.map(IoSlice::new).collect();
        let mut unwritten = &mut slices[..];
        IoSlice::advance_slices(&mut unwritten, self.written);
        if unwritten.is_empty() { Ok(0) } else { sink.write(unwritten) }
    }
}
