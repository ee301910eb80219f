//! Just enough rtnetlink. Replies are read in place, since every job's start-up comes through here
//! and a Kubernetes node has hundreds of links, each with dozens of attributes that we ignore.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

const HEADER: usize = size_of::<libc::nlmsghdr>();
/// The most that the kernel puts in one datagram of a dump.
const DATAGRAM: usize = 32 * 1024;

/// A socket to the kernel's routing subsystem. The kernel answers within our own calls, so nothing
/// here ever waits.
pub(super) struct Netlink {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

/// A request being built.
pub(super) struct Request(Vec<u8>);

impl Request {
    /// Asks for one object. `fixed` is the header of that kind of message.
    pub(super) fn get(kind: u16, fixed: &[u8]) -> Self {
        Self::new(kind, libc::NLM_F_REQUEST, fixed)
    }

    /// Asks for every object of a kind.
    pub(super) fn dump(kind: u16, fixed: &[u8]) -> Self {
        Self::new(kind, libc::NLM_F_REQUEST | libc::NLM_F_DUMP, fixed)
    }

    fn new(kind: u16, flags: i32, fixed: &[u8]) -> Self {
        let mut bytes = Vec::with_capacity(96);
        bytes.resize(HEADER, 0);
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        bytes[6..8].copy_from_slice(&(flags as u16).to_ne_bytes());
        bytes.extend_from_slice(fixed);
        Self(bytes)
    }

    /// Adds an attribute, whose length must be a multiple of 4.
    pub(super) fn with(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend_from_slice(&(4 + value.len() as u16).to_ne_bytes());
        self.0.extend_from_slice(&kind.to_ne_bytes());
        self.0.extend_from_slice(value);
        self
    }

    pub(super) fn with_ip(self, kind: u16, ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => self.with(kind, &ip.octets()),
            IpAddr::V6(ip) => self.with(kind, &ip.octets()),
        }
    }
}

impl Netlink {
    pub(super) fn open() -> io::Result<Self> {
        let socket = socket::socket(
            AddressFamily::Netlink,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            SockProtocol::NetlinkRoute,
        )?;
        // If the process has closed its stderr, what it prints must not reach the kernel.
        let socket = if socket.as_raw_fd() <= 2 { socket.try_clone()? } else { socket };
        Ok(Self { socket, buffer: Vec::with_capacity(DATAGRAM) })
    }

    /// Sends `request` and gives `each` the body of every reply. Returns false if the objects
    /// changed during a dump, which may then have skipped or repeated some.
    pub(super) fn ask(
        &mut self,
        request: Request,
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<bool> {
        let Request(mut bytes) = request;
        let length = bytes.len() as u32;
        bytes[..4].copy_from_slice(&length.to_ne_bytes());
        socket::send(self.socket.as_raw_fd(), &bytes, MsgFlags::empty())?;

        let mut consistent = true;
        loop {
            super::sys::receive(self.socket.as_fd(), &mut self.buffer)?;
            let mut rest = self.buffer.as_slice();
            while !rest.is_empty() {
                let length = u32_at(rest, 0) as usize;
                let body = rest.get(HEADER..length).ok_or(io::ErrorKind::InvalidData)?;
                let (kind, flags) = (i32::from(u16_at(rest, 4)), i32::from(u16_at(rest, 6)));
                consistent &= flags & libc::NLM_F_DUMP_INTR == 0;
                if kind == libc::NLMSG_DONE || kind == libc::NLMSG_ERROR {
                    return match u32_at(body, 0) as i32 {
                        code if code < 0 => Err(io::Error::from_raw_os_error(-code)),
                        _ => Ok(consistent),
                    };
                }
                each(body);
                if flags & libc::NLM_F_MULTI == 0 {
                    return Ok(consistent);
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// The attributes that follow the first `skip` bytes of `body`, as kind and value.
pub(super) fn attributes(body: &[u8], skip: usize) -> impl Iterator<Item = (u16, &[u8])> {
    let mut rest = body.get(skip..).unwrap_or_default();
    std::iter::from_fn(move || {
        let length = usize::from(u16_at(rest, 0));
        let attribute = (u16_at(rest, 2) & libc::NLA_TYPE_MASK as u16, rest.get(4..length)?);
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(attribute)
    })
}

pub(super) fn family_of(ip: IpAddr) -> u8 {
    (if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

pub(super) fn ip(value: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(value).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(value).map(IpAddr::from)).ok()
}

pub(super) fn text(value: &[u8]) -> &[u8] {
    value.strip_suffix(b"\0").unwrap_or(value)
}

pub(super) fn u8_at(bytes: &[u8], at: usize) -> u8 {
    u8::from_ne_bytes(field(bytes, at))
}

pub(super) fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_ne_bytes(field(bytes, at))
}

pub(super) fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(field(bytes, at))
}

/// A field past the end reads as zero, as it does in the kernel's own growing structs.
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}
