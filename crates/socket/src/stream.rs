//! A socket and its place in a poller. It passes from a handshake to its connection unchanged.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::poll::PollFlags;
use nix::sys::socket::{getsockopt, sockopt};
use rankwire_proto::log;
use socket2::{Domain, SockAddr, SockRef, Socket, Type};

use crate::PeerProcess;
use crate::deadline::PollSource;
use crate::poller::Registration;
use crate::sys::fork::Fd;
use crate::sys::io::{receive, send};

#[derive(Debug)]
pub(crate) struct Stream {
    fd: Fd,
    registration: Option<Registration>,
    slot: u16,
    watches_writes: bool,
}

impl Stream {
    pub(crate) fn new(fd: Fd) -> Self {
        Self { fd, registration: None, slot: 0, watches_writes: false }
    }

    pub(crate) fn open(domain: Domain) -> io::Result<Self> {
        let open = || Socket::new(domain, Type::STREAM.nonblocking(), None).map(OwnedFd::from);
        Fd::open(open).map(Self::new)
    }

    pub(crate) fn socket(&self) -> SockRef<'_> {
        self.fd.socket()
    }

    pub(crate) fn gets_events(&self) -> bool {
        self.registration.is_some() && !self.is_inherited()
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.fd.is_inherited()
    }

    /// Moves the socket to `to`, or out of any poller. Readiness is reported afresh.
    pub(crate) fn register(&mut self, to: Option<&Registration>, slot: u16) -> io::Result<()> {
        let fd = self.fd.as_fd();
        match (&self.registration, to) {
            (Some(from), Some(to)) if from.shares_poller(to) => {
                if (from.key(), self.slot) != (to.key(), slot) {
                    to.modify(fd, slot, self.watches_writes)?;
                }
            }
            (from, to) => {
                if let Some(to) = to {
                    to.add(fd, slot, self.watches_writes)?;
                }
                if let Some(from) = from {
                    from.remove(fd)?;
                }
            }
        }
        self.registration = to.cloned();
        self.slot = slot;
        Ok(())
    }

    pub(crate) fn watch_writes(&mut self, watch: bool) -> io::Result<()> {
        if watch != self.watches_writes
            && let Some(registration) = &self.registration
        {
            registration.modify(self.fd.as_fd(), self.slot, watch)?;
        }
        self.watches_writes = watch;
        Ok(())
    }

    pub(crate) fn poll_source(&self, slot: u16, flags: PollFlags) -> PollSource<'_> {
        PollSource { fd: self.fd.as_fd(), slot, flags }
    }

    /// Sends a message of the handshake. A new socket's buffer takes one whole or not at all.
    pub(crate) fn send_whole(&self, bytes: &[u8]) -> io::Result<()> {
        match send(self.fd.as_fd(), &[IoSlice::new(bytes)], &[])? {
            sent if sent == bytes.len() => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::ENOBUFS)),
        }
    }

    /// Receives what has come of a message of the handshake. Nothing means the end of the stream.
    pub(crate) fn receive<'a>(&self, room: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let arrival = receive(self.fd.as_fd(), &mut [IoSliceMut::new(room)], None)?;
        Ok(&room[..arrival.len])
    }

    /// Who is at the other end of a Unix socket.
    pub(crate) fn peer_process(&self) -> Option<PeerProcess> {
        let peer = getsockopt(&self.fd, sockopt::PeerCredentials).ok()?;
        Some(PeerProcess { pid: peer.pid() as u32, uid: peer.uid() })
    }

    /// The user at the other end of a Unix socket, unless it is known to be ours.
    pub(crate) fn other_user(&self) -> Option<u32> {
        let uid = self.peer_process().map_or(u32::MAX, |peer| peer.uid);
        (uid != nix::unistd::geteuid().as_raw()).then_some(uid)
    }

    pub(crate) fn into_fd(mut self) -> io::Result<OwnedFd> {
        self.register(None, 0)?;
        log::debug!("{self}: handed over to the caller");
        self.fd.release()
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl fmt::Display for Stream {
    /// Reads like `fd 7`. Every log event about a socket starts with it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fd {}", self.as_fd().as_raw_fd())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Not in a forked child, where the subscriber's own locks may be held for ever.
        if self.fd.get().is_ok() {
            log::debug!("{self}: closed");
        }
    }
}

/// The address of an abstract Unix name.
pub(crate) fn unix_address(name: &[u8]) -> io::Result<SockAddr> {
    use std::os::unix::ffi::OsStrExt;
    SockAddr::unix(std::ffi::OsStr::from_bytes(&[b"\0", name].concat()))
}

/// A TCP address as people write it: IPv4 is not shown mapped into IPv6.
pub(crate) fn canonical(address: &SockAddr) -> Option<std::net::SocketAddr> {
    let mut address = address.as_socket()?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}
