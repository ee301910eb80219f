//! The one call that needs `unsafe`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// Replaces `buffer`'s contents with one datagram. It goes into the spare capacity, so the pages of
/// a large buffer that a short reply does not reach are never touched.
pub(super) fn receive(socket: BorrowedFd<'_>, buffer: &mut Vec<u8>) -> io::Result<()> {
    buffer.clear();
    let room = buffer.spare_capacity_mut();
    let flags = libc::MSG_TRUNC | libc::MSG_DONTWAIT;
    // SAFETY: the kernel writes at most `room.len()` bytes, into memory that `buffer` owns.
    let length =
        unsafe { libc::recv(socket.as_raw_fd(), room.as_mut_ptr().cast(), room.len(), flags) };
    let length = usize::try_from(length).map_err(|_| io::Error::last_os_error())?;
    if length > room.len() {
        return Err(io::Error::from_raw_os_error(libc::EMSGSIZE));
    }
    // SAFETY: the kernel has initialised `length` bytes, which is within the capacity.
    unsafe { buffer.set_len(length) };
    Ok(())
}
