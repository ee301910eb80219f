//! What TCP has learnt of a connection's path.
#![allow(unsafe_code)]

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::libc;

const TCPI_OPT_TIMESTAMPS: u8 = 1;
const TCP_HEADER: u32 = 20;
const TIMESTAMPS_OPTION: u32 = 12;

pub(super) struct TcpPath {
    /// The shortest yet.
    pub(super) round_trip: Duration,
    /// Segments with data, those that were sent again included. It is never 0.
    pub(super) sent: u32,
    pub(super) resent: u32,
    /// The largest packet, by the route, any ICMP errors and the peer's own limit.
    pub(super) mtu: u32,
}

/// `None` if no data has been sent, or the kernel keeps no such figures.
pub(super) fn tcp_path(socket: &TcpStream) -> Option<TcpPath> {
    // SAFETY: it is a struct of integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    let (fd, value) = (socket.as_raw_fd(), (&raw mut info).cast());
    // SAFETY: the kernel writes at most `len` bytes. If it fails it writes none, which leaves zeros.
    unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, value, &raw mut len) };

    let ip_header = if socket.local_addr().ok()?.is_ipv4() { 20 } else { 40 };
    let options = if info.tcpi_options & TCPI_OPT_TIMESTAMPS == 0 { 0 } else { TIMESTAMPS_OPTION };
    (info.tcpi_data_segs_out > 0).then(|| TcpPath {
        round_trip: Duration::from_micros(info.tcpi_min_rtt.into()),
        sent: info.tcpi_data_segs_out,
        // A segment that the peer reports as a duplicate was only late.
        resent: info.tcpi_total_retrans.saturating_sub(info.tcpi_dsack_dups),
        mtu: info.tcpi_snd_mss + ip_header + TCP_HEADER + options,
    })
}
