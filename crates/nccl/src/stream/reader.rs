//! The receiving end of one flow.

use std::io::IoSliceMut;
use std::ops::Range;

use rankwire_proto::Result;
use rankwire_socket::Received;
use rankwire_socket::sync::Mutex;
use zerocopy::FromBytes;

use super::{Header, Inbox};
use crate::sys::copy_in_order;

/// A chunk of up to this length comes in one read with its header. Copying more would cost more
/// than the second read that it saves.
const READ_AHEAD: usize = 16 << 10;

/// Where a [`Reader`]'s bytes come from.
pub trait Source {
    /// Fills the slices with what has arrived. It does not block.
    fn read(&mut self, slices: &mut [IoSliceMut]) -> Result<Received>;
    /// Whether bytes come straight from the kernel. If not, they may be stored in any order, and
    /// may be waiting though the socket is not readable.
    fn is_direct(&self) -> bool;
}

/// What a [`Reader`] needs in order to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReaderState {
    /// More bytes from its source.
    Starved,
    /// Another call: it holds bytes, though their receive may not be posted yet.
    Holding,
    /// Nothing. The flow has ended between two chunks.
    Ended,
    /// Nothing. The flow has ended in the middle of a chunk.
    CutShort,
}

/// Reads headers, and puts each chunk in the place that the [`Inbox`] gives it.
#[derive(Debug)]
pub struct Reader<'a> {
    /// What was read before its place was known. Headers never go anywhere else.
    staging: Box<[u8]>,
    staged: Range<usize>,
    /// The chunk that is coming in, and what is still empty of its place.
    chunk: Option<(Header, &'a mut [u8])>,
    state: ReaderState,
}

impl Default for Reader<'_> {
    fn default() -> Self {
        Self::with_read_ahead(READ_AHEAD)
    }
}

impl<'a> Reader<'a> {
    /// A reader that takes up to `bytes` of a chunk together with its header.
    pub fn with_read_ahead(bytes: usize) -> Self {
        let staging = vec![0; Header::LEN + bytes].into();
        Self { staging, staged: 0..0, chunk: None, state: ReaderState::Starved }
    }

    /// Why the last [`advance`](Self::advance) stopped.
    pub fn state(&self) -> ReaderState {
        self.state
    }

    /// Goes on until one chunk is in its place, or until it has to wait. Gives the number of bytes
    /// that it has dealt with, headers included.
    pub fn advance(&mut self, source: &mut impl Source, inbox: &Mutex<Inbox<'a>>) -> Result<usize> {
        let mut moved = 0;
        loop {
            if self.chunk.is_none()
                && let Ok((header, _)) =
                    Header::read_from_prefix(&self.staging[self.staged.clone()])
            {
                let Some(place) = inbox.lock().claim(&header)? else {
                    self.state = ReaderState::Holding;
                    return Ok(moved);
                };
                self.staged.start += Header::LEN;
                moved += Header::LEN;
                self.chunk = Some((header, place));
            }
            moved += self.unstage();
            if let Some((header, _)) = self.chunk.take_if(|(_, place)| place.is_empty()) {
                inbox.lock().filled(&header);
                let is_holding = self.staged.len() >= Header::LEN || !source.is_direct();
                self.state = if is_holding { ReaderState::Holding } else { ReaderState::Starved };
                return Ok(moved);
            }
            let (received, placed) = self.read(source)?;
            moved += placed;
            self.state = match received {
                Received::Bytes(_) => continue,
                Received::Blocked => ReaderState::Starved,
                Received::Closed if self.chunk.is_none() && self.staged.is_empty() => {
                    ReaderState::Ended
                }
                Received::Closed => ReaderState::CutShort,
            };
            return Ok(moved);
        }
    }

    /// Copies what is staged of the current chunk to its place, and says how much that was.
    fn unstage(&mut self) -> usize {
        let Some((_, place)) = &mut self.chunk else { return 0 };
        let count = place.len().min(self.staged.len());
        let to = place.split_off_mut(..count).expect("the place has that many bytes");
        copy_in_order(&self.staging[self.staged.start..][..count], to);
        self.staged.start += count;
        count
    }

    /// Reads once, with less than a header staged. Also says how many bytes went straight to their place.
    fn read(&mut self, source: &mut impl Source) -> Result<(Received, usize)> {
        self.staging.copy_within(self.staged.clone(), 0);
        self.staged = 0..self.staged.len();
        let mut nowhere = &mut [][..];
        // After a chunk that needs a read of its own, the next is likely to be long too. Taking
        // only its header lets all of it go straight to its place.
        let (place, staging) = match &mut self.chunk {
            Some((_, place)) if source.is_direct() => (place, &mut self.staging[..Header::LEN]),
            _ => (&mut nowhere, &mut self.staging[self.staged.end..]),
        };
        let received = source.read(&mut [IoSliceMut::new(place), IoSliceMut::new(staging)])?;
        let Received::Bytes(count) = received else { return Ok((received, 0)) };
        let placed = count.min(place.len());
        *place = &mut std::mem::take(place)[placed..];
        self.staged.end += count - placed;
        Ok((received, placed))
    }
}
