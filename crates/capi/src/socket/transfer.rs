//! Sending and receiving on established sockets.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use rankwire::socket::memory;
use rankwire::socket::{self, Received, Transfer};
use rankwire::{Error, Result};

use super::rankwire_socket;
use crate::argument::{Memory, items_mut, required, write_if_wanted};
use crate::error::boundary;
use crate::handle::{self, gone};
use crate::wait::{patience, pause};

/// A send, a receive or one of each on a socket, and how far they have come.
#[repr(C)]
pub struct rankwire_transfer {
    /// A list of transfers may name it only once.
    pub socket: *mut rankwire_socket,
    /// What to send.
    pub send: *const c_void,
    /// Its length, which may be 0.
    pub send_bytes: usize,
    /// How many bytes have gone. Start it at 0.
    pub sent: usize,
    /// What to fill.
    pub recv: *mut c_void,
    /// Its length, which may be 0.
    pub recv_bytes: usize,
    /// How many bytes have come. Start it at 0.
    pub received: usize,
}

/// Advances all `transfers` side by side for up to `timeout_ms`, and sets `*done` (if not NULL) to
/// whether all are complete. It moves `sent` and `received` even if it fails. The first socket's
/// config gives the time limit and the cancel flag. The end of a stream is RANKWIRE_PEER_EXITED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_socket_progress(
    transfers: *mut rankwire_transfer,
    count: usize,
    timeout_ms: c_int,
    done: Option<&mut c_int>,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller lends `count` transfers, and their buffers.
        let is_done = unsafe { progress(items_mut(transfers, count, "transfers")?, timeout_ms) }?;
        write_if_wanted(done, is_done.into());
        Ok(())
    })
}

/// Sends all of `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_socket_send(
    socket: *mut rankwire_socket,
    data: *const c_void,
    bytes: usize,
) -> c_int {
    // SAFETY: the caller keeps the same contract.
    unsafe { rankwire_socket_send_recv(socket, data, bytes, std::ptr::null_mut(), 0) }
}

/// Fills all of `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_socket_recv(
    socket: *mut rankwire_socket,
    data: *mut c_void,
    bytes: usize,
) -> c_int {
    // SAFETY: the caller keeps the same contract.
    unsafe { rankwire_socket_send_recv(socket, std::ptr::null(), 0, data, bytes) }
}

/// Sends and receives at once, so that two ends that both do so cannot deadlock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_socket_send_recv(
    socket: *mut rankwire_socket,
    send: *const c_void,
    send_bytes: usize,
    recv: *mut c_void,
    recv_bytes: usize,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller lends the buffers.
        let (send, mut recv) = unsafe {
            (Memory::new(send, send_bytes, "send")?, Memory::new(recv, recv_bytes, "recv")?)
        };
        let socket = handle::get(socket)?;
        socket
            .connection
            .with(|it| it.send_recv(send.as_ref(), recv.as_mut(), &socket.settings.deadline()))
    })
}

/// If a byte has come, fills all of `data` and sets `*outcome` to 1. Otherwise it sets it at once:
/// to 0 if nothing has come yet, or -1 if the peer has closed the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_socket_try_recv(
    socket: *mut rankwire_socket,
    data: *mut c_void,
    bytes: usize,
    outcome: Option<&mut c_int>,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller lends the buffer.
        let mut data = unsafe { Memory::new(data, bytes, "data") }?;
        let (socket, outcome) = (handle::get(socket)?, required(outcome, "outcome")?);
        *outcome = match socket
            .connection
            .with(|it| it.try_recv(data.as_mut(), &socket.settings.deadline()))?
        {
            Received::Bytes(_) => 1,
            Received::Blocked => 0,
            Received::Closed => -1,
        };
        Ok(())
    })
}

/// # Safety
/// The buffers of each transfer are as for [`Memory::new`].
unsafe fn progress(list: &mut [rankwire_transfer], timeout_ms: c_int) -> Result<bool> {
    let patience = patience(timeout_ms)?;
    let Some(first) = list.first() else { return Ok(true) };
    let settings = handle::get(first.socket)?.settings.clone();

    // Threads that lock sockets in the same order cannot deadlock.
    let (given, mut list) = (list, Vec::new());
    memory::reserve(&mut list, given.len())?;
    list.extend(given);
    list.sort_unstable_by_key(|item| item.socket);
    if list.windows(2).any(|pair| pair[0].socket == pair[1].socket) {
        return Err(Error::invalid(
            "two transfers name one socket: put its send and its receive in one",
        ));
    }
    let sockets: Vec<Arc<_>> =
        list.iter().map(|item| handle::get(item.socket)).collect::<Result<_>>()?;
    let mut connections: Vec<_> = sockets.iter().map(|socket| socket.connection.lock()).collect();
    let buffers = list.iter().map(|item| {
        // SAFETY: this function's contract.
        unsafe {
            Ok((
                Memory::new(item.send, item.send_bytes, "send")?,
                Memory::new(item.recv, item.recv_bytes, "recv")?,
            ))
        }
    });
    let mut buffers: Vec<_> = buffers.collect::<Result<_>>()?;

    let mut transfers = Vec::with_capacity(list.len());
    for ((connection, (send, recv)), item) in connections.iter_mut().zip(&mut buffers).zip(&list) {
        let mut transfer =
            Transfer::new(connection.as_mut().ok_or_else(gone)?, (*send).as_ref(), recv.as_mut());
        (transfer.sent, transfer.received) = (item.sent, item.received);
        transfers.push(transfer);
    }
    let result = match patience {
        Some(patience) => socket::progress(&mut transfers, &pause(&settings, patience)),
        None => socket::complete(&mut transfers, &settings.deadline()).map(|()| true),
    };
    for (item, transfer) in list.iter_mut().zip(&transfers) {
        (item.sent, item.received) = (transfer.sent, transfer.received);
    }
    result
}
