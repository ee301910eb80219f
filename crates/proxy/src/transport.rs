//! Moves bytes and descriptors between a socket and the state of either end.

use std::io::IoSlice;
use std::os::fd::{AsFd, OwnedFd};

use rankwire_proto::proxy::{Decoder, Outbox};
use rankwire_socket::{Cause, Connection, Received, Result};

/// How much is read at a time, other than of a long payload.
const READ_SIZE: usize = 32 << 10;
const PIECES_A_WRITE: usize = 16;

/// Reads once: into `buffer`, which is emptied first, or straight into a long payload.
pub(crate) fn read(
    connection: &mut Connection,
    decoder: &mut Decoder<OwnedFd>,
    buffer: &mut Vec<u8>,
) -> Result<Received> {
    let mut fds = Vec::new();
    buffer.clear();
    buffer.reserve(READ_SIZE);
    let read = match decoder.room() {
        Some(mut room) => connection.read_with_fds(&mut room, &mut fds),
        None => connection.read_with_fds(buffer, &mut fds),
    };
    match read {
        Err(error) if error.cause == Cause::FdsExhausted => {
            decoder.push_fds(None).map(|()| Received::Bytes(buffer.len()))
        }
        read if fds.is_empty() => read,
        read => decoder.push_fds(Some(fds)).and(read),
    }
}

/// Writes what the socket takes now, and says whether that was everything.
pub(crate) fn flush(connection: &mut Connection, outbox: &mut Outbox<OwnedFd>) -> Result<bool> {
    while !outbox.is_empty() {
        let (fds, pieces) = outbox.front();
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        let mut slices = [IoSlice::new(&[]); PIECES_A_WRITE];
        let mut count = 0;
        for (slice, piece) in slices.iter_mut().zip(pieces) {
            *slice = IoSlice::new(piece);
            count += 1;
        }
        match connection.write_with_fds(&slices[..count], &fds)? {
            0 => break,
            sent => outbox.consume(sent),
        }
    }
    Ok(connection.flush()? && outbox.is_empty())
}
