//! Tagged messages between two ranks.

use std::ffi::{c_int, c_void};

use rankwire::{Envelope, Error, Result};

use super::rankwire_group;
use crate::argument::{Later, Memory, natural};
use crate::error::boundary;
use crate::handle;
use crate::request::{rankwire_request, start, step};

/// As the `peer` of a receive: whichever rank sends first.
pub const RANKWIRE_ANYONE: c_int = -1;

/// Sends a message to `peer`, which may be this rank. It returns once the message is buffered.
/// Every int is a tag, and messages from one rank with one tag arrive in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_send(
    group: *mut rankwire_group,
    peer: c_int,
    tag: c_int,
    data: *const c_void,
    bytes: usize,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller lends the buffer.
        let data = unsafe { Memory::new(data, bytes, "data") }?;
        handle::get(group)?.0.send(natural(peer, "peer")?, tag, data.as_ref())
    })
}

/// Receives the next message with `tag` from `peer`, or RANKWIRE_ANYONE, and sets `*received` (if
/// not NULL) to its length. A message longer than `capacity` is RANKWIRE_INVALID_ARGUMENT:
/// `*received` is set all the same, and the message can still be received.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_recv(
    group: *mut rankwire_group,
    peer: c_int,
    tag: c_int,
    data: *mut c_void,
    capacity: usize,
    received: *mut usize,
) -> c_int {
    // SAFETY: the caller keeps the same contract.
    unsafe { rankwire_recv_from(group, peer, tag, data, capacity, received, std::ptr::null_mut()) }
}

/// Like `rankwire_recv`, and on success sets `*from` (if not NULL) to the sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_recv_from(
    group: *mut rankwire_group,
    peer: c_int,
    tag: c_int,
    data: *mut c_void,
    capacity: usize,
    received: *mut usize,
    from: *mut c_int,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller lends the buffer and the outputs.
        let (mut data, received, from) = unsafe {
            (Memory::new(data, capacity, "data")?, Later::new(received), Later::new(from))
        };
        let result = handle::get(group)?.0.recv(sender(peer)?, tag, data.as_mut());
        let envelope = result.inspect_err(|error| tell_length(error, &received))?;
        tell(envelope, &received, &from);
        Ok(())
    })
}

/// Starts `rankwire_send`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_isend(
    group: *mut rankwire_group,
    peer: c_int,
    tag: c_int,
    data: *const c_void,
    bytes: usize,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    start(request, || {
        // SAFETY: the caller lends the buffer to the request.
        let data = unsafe { Memory::new(data, bytes, "data") }?;
        Ok(step(handle::get(group)?.0.isend(natural(peer, "peer")?, tag, data)?, drop))
    })
}

/// Starts `rankwire_recv_from`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_irecv(
    group: *mut rankwire_group,
    peer: c_int,
    tag: c_int,
    data: *mut c_void,
    capacity: usize,
    received: *mut usize,
    from: *mut c_int,
    request: Option<&mut *mut rankwire_request>,
) -> c_int {
    start(request, || {
        // SAFETY: the caller lends the buffer and the outputs to the request.
        let (data, received, from, length) = unsafe {
            (
                Memory::new(data, capacity, "data")?,
                Later::new(received),
                Later::new(from),
                Later::new(received),
            )
        };
        let receive = handle::get(group)?.0.irecv(sender(peer)?, tag, data);
        let receive = receive.inspect_err(|error| tell_length(error, &length))?;
        let mut step = step(receive, move |(envelope, _)| tell(envelope, &received, &from));
        Ok(move |patience| step(patience).inspect_err(|error| tell_length(error, &length)))
    })
}

fn sender(peer: c_int) -> Result<Option<u32>> {
    (peer != RANKWIRE_ANYONE).then(|| natural(peer, "peer")).transpose()
}

fn tell(envelope: Envelope, received: &Later<usize>, from: &Later<c_int>) {
    received.write(envelope.len);
    from.write(envelope.from as c_int);
}

fn tell_length(error: &Error, received: &Later<usize>) {
    if let Some(length) = error.evidence.length {
        received.write(length as usize);
    }
}
