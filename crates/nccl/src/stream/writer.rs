//! The sending end of one flow.

use std::io::IoSlice;

use rankwire_proto::Result;
use zerocopy::IntoBytes;

use super::{Chunk, Header};

/// Where a [`Writer`]'s bytes go. Neither call blocks.
pub trait Sink {
    /// Takes as many of the bytes as it can, and says how many.
    fn write(&mut self, slices: &[IoSlice]) -> Result<usize>;
    /// Passes on what it still holds, and says whether all of that has gone.
    fn flush(&mut self) -> Result<bool>;
}

/// Writes one chunk at a time, with its header in the same call.
#[derive(Debug, Default)]
pub struct Writer<'a> {
    chunk: Option<Chunk<'a>>,
    /// How much of the header and the chunk has been written.
    written: usize,
}

impl<'a> Writer<'a> {
    /// Whether it can take a chunk.
    pub fn is_idle(&self) -> bool {
        self.chunk.is_none()
    }

    /// Gives an [idle](Self::is_idle) writer its next chunk.
    pub fn start(&mut self, chunk: Chunk<'a>) {
        assert!(self.is_idle());
        *self = Self { chunk: Some(chunk), written: 0 };
    }

    /// Writes once. Gives the number of bytes taken, and the message's number if its chunk has gone.
    pub fn advance(&mut self, sink: &mut impl Sink) -> Result<(usize, Option<u32>)> {
        let Some(Chunk { header, bytes }) = &self.chunk else { return Ok((0, None)) };
        let mut taken = 0;
        if self.written < Header::LEN + bytes.len() {
            let header = &header.as_bytes()[self.written.min(Header::LEN)..];
            let bytes = &bytes[self.written.saturating_sub(Header::LEN)..];
            taken = sink.write(&[IoSlice::new(header), IoSlice::new(bytes)])?;
            self.written += taken;
        }
        // Nobody calls again for a send that is done, so TLS may hold none of it back.
        if self.written < Header::LEN + bytes.len() || !sink.flush()? {
            return Ok((taken, None));
        }
        Ok((taken, self.chunk.take().map(|chunk| chunk.header.message.get())))
    }
}
