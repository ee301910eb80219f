//! What the kernel can tell about a socket. An option that it refuses counts as absent.

use std::io::IoSliceMut;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use rankwire_proto::error::Icmp;
use zerocopy::{FromBytes, IntoBytes};

/// The start of Linux's `struct tcp_info`. libc's copy stops before the byte and segment counts.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct TcpInfo {
    _state: [u8; 2],
    pub(crate) retransmits: u8,
    pub(crate) probes: u8,
    _backoff_to_ato: [u32; 3],
    _mss: [u32; 2],
    /// Segments in flight, or for a listener the length of its accept queue.
    pub(crate) unacked: u32,
    /// For a listener, the limit of its accept queue.
    pub(crate) sacked: u32,
    _lost_to_fackets: [u32; 3],
    pub(crate) last_data_sent_ms: u32,
    _last_ack_sent: u32,
    pub(crate) last_data_recv_ms: u32,
    pub(crate) last_ack_recv_ms: u32,
    pub(crate) pmtu: u32,
    _rcv_ssthresh: u32,
    pub(crate) rtt_us: u32,
    _rttvar_to_total_retrans: [u32; 8],
    _pacing_rates: [u64; 2],
    pub(crate) bytes_acked: u64,
    _bytes_received: u64,
    pub(crate) segs_out: u32,
    pub(crate) segs_in: u32,
    pub(crate) notsent_bytes: u32,
    _min_rtt: u32,
    _data_segs: [u32; 2],
    _delivery_rate: u64,
    _busy_time_us: u64,
    pub(crate) rwnd_limited_us: u64,
}

pub(crate) fn tcp_info(fd: BorrowedFd) -> Option<TcpInfo> {
    option(fd, libc::IPPROTO_TCP, libc::TCP_INFO)
}

/// Bytes that were written and that the peer has not acknowledged.
pub(crate) fn unacknowledged_bytes(fd: BorrowedFd) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one int, or nothing if it fails.
    unsafe { libc::ioctl(fd.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes as u64
}

/// Packets that the kernel dropped at this socket.
pub(crate) fn drops(fd: BorrowedFd) -> u32 {
    const SK_MEMINFO_DROPS: usize = 8;
    option::<[u32; 9]>(fd, libc::SOL_SOCKET, libc::SO_MEMINFO).map_or(0, |m| m[SK_MEMINFO_DROPS])
}

/// Takes the oldest ICMP error from the socket's error queue.
pub(crate) fn take_icmp(fd: BorrowedFd) -> Option<Icmp> {
    let mut control = [0; 256];
    let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
    // The packet itself is of no use. But given no buffer at all, QEMU reports success and fills nothing in.
    let mut byte = [0];
    let mut packet = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(fd.as_raw_fd(), &mut packet, Some(&mut control), flags).ok()?;
    message.cmsgs().ok()?.find_map(|message| {
        let (error, sender) = match message {
            ControlMessageOwned::Ipv4RecvErr(error, sender) => {
                (error, sender.map(|s| Ipv4Addr::from(s.sin_addr.s_addr.to_ne_bytes()).into()))
            }
            ControlMessageOwned::Ipv6RecvErr(error, sender) => {
                (error, sender.map(|s| IpAddr::from(s.sin6_addr.s6_addr)))
            }
            _ => return None,
        };
        matches!(error.ee_origin, libc::SO_EE_ORIGIN_ICMP | libc::SO_EE_ORIGIN_ICMP6)
            .then_some(Icmp { kind: error.ee_type, code: error.ee_code, sender })
    })
}

/// Makes `bind` to port 0 leave the choice of port to `connect`, which can reuse ports.
pub(crate) fn defer_port_choice(fd: BorrowedFd) {
    let _ =
        nix::sys::socket::setsockopt(&fd, nix::sys::socket::sockopt::IpBindAddressNoPort, &true);
}

fn option<T: FromBytes + IntoBytes>(fd: BorrowedFd, level: i32, name: i32) -> Option<T> {
    let mut value = T::new_zeroed();
    let bytes = value.as_mut_bytes();
    let mut len = bytes.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, and any bytes are a valid `T`.
    let result = unsafe {
        libc::getsockopt(fd.as_raw_fd(), level, name, bytes.as_mut_ptr().cast(), &raw mut len)
    };
    (result == 0).then_some(value)
}
