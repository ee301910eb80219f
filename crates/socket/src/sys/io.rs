//! Sending and receiving, with no SIGPIPE, no blocking and no zeroing of buffers.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use bytes::BufMut;
use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::epoll::EpollEvent;
use nix::sys::socket::{self, ControlMessage, MsgFlags};

use crate::stdio::above_stdio;

/// The most descriptors that one write can carry.
pub const MAX_FDS: usize = 64;
/// Linux takes 1,024, and the proof may need one of them.
const MAX_SLICES: usize = 1000;
const SEND_FLAGS: MsgFlags = MsgFlags::MSG_NOSIGNAL.union(MsgFlags::MSG_DONTWAIT);

/// What one receive gave.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) len: usize,
    /// It filled the buffers or stopped at descriptors, so more may be waiting.
    pub(crate) maybe_more: bool,
    /// Descriptors came that could not be taken.
    pub(crate) lost_fds: bool,
}

/// The slices that one system call takes.
pub(crate) fn sendable<'a, 'b>(slices: &'a [IoSlice<'b>]) -> &'a [IoSlice<'b>] {
    &slices[..slices.len().min(MAX_SLICES)]
}

pub(crate) fn send(fd: BorrowedFd, slices: &[IoSlice], fds: &[BorrowedFd]) -> io::Result<usize> {
    let fd = fd.as_raw_fd();
    Ok(match (slices, fds) {
        ([bytes], []) => socket::send(fd, bytes, SEND_FLAGS),
        (_, []) => socket::sendmsg::<()>(fd, slices, &[], SEND_FLAGS, None),
        _ => {
            let fds: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
            socket::sendmsg::<()>(fd, slices, &[ControlMessage::ScmRights(&fds)], SEND_FLAGS, None)
        }
    }?)
}

pub(crate) fn receive(
    fd: BorrowedFd,
    slices: &mut [IoSliceMut],
    fds: Option<&mut Vec<OwnedFd>>,
) -> io::Result<Arrival> {
    let count = slices.len().min(MAX_SLICES);
    // SAFETY: `IoSliceMut` has the layout of `iovec`, and each one points at writable memory.
    unsafe {
        receive_raw(fd, std::slice::from_raw_parts_mut(slices.as_mut_ptr().cast(), count), fds)
    }
}

/// Receives into the spare room of `buffer`.
pub(crate) fn receive_buf(
    fd: BorrowedFd,
    buffer: &mut impl BufMut,
    fds: Option<&mut Vec<OwnedFd>>,
) -> io::Result<Arrival> {
    let room = buffer.chunk_mut();
    let slice = libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
    // SAFETY: `room` is writable for its whole length.
    let arrival = unsafe { receive_raw(fd, &mut [slice], fds) }?;
    // SAFETY: the kernel has written that many bytes at the start of `room`.
    unsafe { buffer.advance_mut(arrival.len) };
    Ok(arrival)
}

/// # Safety
///
/// Each of `slices` must describe writable memory.
unsafe fn receive_raw(
    fd: BorrowedFd,
    slices: &mut [libc::iovec],
    fds: Option<&mut Vec<OwnedFd>>,
) -> io::Result<Arrival> {
    const CONTROL_WORDS: usize = (size_of::<libc::cmsghdr>() + MAX_FDS * size_of::<RawFd>()) / 8;
    let mut control = MaybeUninit::<[u64; CONTROL_WORDS]>::uninit();
    let room: usize = slices.iter().map(|slice| slice.iov_len).sum();
    // SAFETY: all zeros is an empty `msghdr`.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    header.msg_iov = slices.as_mut_ptr();
    header.msg_iovlen = slices.len() as _;
    if fds.is_some() {
        header.msg_control = control.as_mut_ptr().cast();
        header.msg_controllen = size_of_val(&control) as _;
    }
    let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
    // SAFETY: `header` points at the caller's writable slices and at `control`.
    let len = unsafe { libc::recvmsg(fd.as_raw_fd(), &raw mut header, flags) };
    let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
    let mut lost_fds = header.msg_flags & libc::MSG_CTRUNC != 0;
    let mut maybe_more = len == room || lost_fds;
    // nix hides the control messages once they are cut short, which would leak what did arrive.
    if let Some(fds) = fds {
        // SAFETY: the kernel has filled `control` with whole messages of the lengths that they
        // state, and each descriptor in one of SCM_RIGHTS is new and ours alone.
        unsafe {
            let mut next = libc::CMSG_FIRSTHDR(&raw const header);
            while let Some(message) = next.as_ref() {
                if (message.cmsg_level, message.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                    #[allow(clippy::unnecessary_cast, reason = "musl's is a u32")]
                    let bytes = message.cmsg_len as usize - libc::CMSG_LEN(0) as usize;
                    let first = libc::CMSG_DATA(next).cast::<RawFd>();
                    let arrived = 0..bytes / size_of::<RawFd>();
                    for fd in arrived.map(|i| OwnedFd::from_raw_fd(first.add(i).read())) {
                        match above_stdio(fd) {
                            Ok(fd) => fds.push(fd),
                            Err(_) => lost_fds = true,
                        }
                    }
                    maybe_more = true;
                }
                next = libc::CMSG_NXTHDR(&raw const header, next);
            }
        }
    }
    Ok(Arrival { len, maybe_more, lost_fds })
}

/// Waits on an epoll descriptor that is only borrowed, and says how many `events` it filled in.
pub(crate) fn epoll_wait(
    epoll: BorrowedFd,
    events: &mut [EpollEvent],
    timeout: PollTimeout,
) -> nix::Result<usize> {
    let (room, len) = (events.as_mut_ptr().cast(), events.len() as i32);
    // SAFETY: `EpollEvent` is a transparent `epoll_event`, and there is room for `len` of them.
    let count = unsafe { libc::epoll_wait(epoll.as_raw_fd(), room, len, timeout.into()) };
    nix::errno::Errno::result(count).map(|count| count as usize)
}

/// Adds `fd` to an epoll descriptor that is only borrowed, changes its `event`, or removes it.
pub(crate) fn epoll_ctl(
    epoll: BorrowedFd,
    operation: libc::c_int,
    fd: BorrowedFd,
    mut event: EpollEvent,
) -> nix::Result<()> {
    let event = (&raw mut event).cast();
    // SAFETY: `EpollEvent` is a transparent `epoll_event`, which the kernel only reads.
    let result = unsafe { libc::epoll_ctl(epoll.as_raw_fd(), operation, fd.as_raw_fd(), event) };
    Errno::result(result).map(drop)
}

/// Whether all of the descriptors 0 to 2 are open, and not only as a path, in one system call.
pub(crate) fn is_stdio_open() -> bool {
    let mut fds = [0, 1, 2].map(|fd| libc::pollfd { fd, events: 0, revents: 0 });
    // SAFETY: the call writes only to `fds`, and any number may be asked about.
    let result = unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as libc::nfds_t, 0) };
    result >= 0 && fds.iter().all(|fd| fd.revents & libc::POLLNVAL == 0)
}

/// Fills `bytes` from the kernel's generator. The getrandom crate looks the function up by name
/// first, which costs a new process more than its whole handshake.
pub(crate) fn fill_random(mut bytes: &mut [u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        // SAFETY: the kernel writes at most `bytes.len()` bytes, to memory that we borrow mutably.
        match Errno::result(unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) }) {
            Ok(len) => bytes = &mut bytes[len as usize..],
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}
