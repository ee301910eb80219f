//! What NCCL carries from a listener to its dialler.

use std::net::{IpAddr, Ipv6Addr};

use rankwire_proto::error::Phase;
use rankwire_proto::{Cause, Error, JobKey, Result};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// NCCL's `NCCL_NET_HANDLE_MAXSIZE`.
pub const HANDLE_LEN: usize = 128;
/// NCCL's own handles start with an address family. This is none, so a rank that has not loaded
/// the plugin fails at once on our handle.
const MARKER: [u8; 3] = *b"RKW";
/// The version of the handle, and of the chunks on a flow.
const VERSION: u8 = 1;

#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Handle {
    marker: [u8; 3],
    version: u8,
    pub(super) port: U16,
    /// The port of the listener that is bound to the NIC, or 0.
    pub(super) device_port: U16,
    /// Which of the listener's comms is meant.
    pub(super) comm: U32,
    pub(super) secret: [u8; JobKey::LEN],
    /// NCCL's own transports keep counts and pointers here, and would follow ours.
    zeros: [u8; 68],
    addresses: [[u8; 16]; 2],
}

impl Handle {
    /// A handle with no ports yet.
    pub(super) fn new(secret: [u8; JobKey::LEN], addresses: [IpAddr; 2]) -> Self {
        let addresses = addresses.map(|ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        });
        let (port, device_port, comm, zeros) = (U16::ZERO, U16::ZERO, U32::ZERO, [0; 68]);
        Self { marker: MARKER, version: VERSION, port, device_port, comm, secret, zeros, addresses }
    }

    pub(super) fn to_bytes(&self) -> [u8; HANDLE_LEN] {
        zerocopy::transmute!(self.clone())
    }

    pub(super) fn from_bytes(bytes: &[u8; HANDLE_LEN]) -> Result<Self> {
        let handle: Self = zerocopy::transmute!(*bytes);
        if handle.marker != MARKER {
            return Err(foreign(bytes));
        }
        if handle.version != VERSION {
            let summary = format!(
                "a peer's net plugin has wire version {}, and this one has {VERSION}",
                handle.version
            );
            return Err(Error::new(Cause::WrongVersion, summary)
                .with_advice("run the same rankwire release on every host"));
        }
        Ok(handle)
    }

    /// The NIC's own address, and then a last resort, which may be the same.
    pub(super) fn addresses(&self) -> [IpAddr; 2] {
        self.addresses.map(|octets| Ipv6Addr::from(octets).to_canonical())
    }
}

/// The error for the handle of another transport. NCCL's own start with a `sockaddr`.
fn foreign(bytes: &[u8; HANDLE_LEN]) -> Error {
    let ip = match i32::from(u16::from_ne_bytes([bytes[0], bytes[1]])) {
        nix::libc::AF_INET => bytes[4..].first_chunk::<4>().copied().map(IpAddr::from),
        nix::libc::AF_INET6 => bytes[8..].first_chunk::<16>().copied().map(IpAddr::from),
        _ => None,
    };
    let peer = ip.map_or("a peer".to_owned(), |ip| format!("the peer at {ip}"));
    let summary =
        format!("only some ranks use the rankwire net plugin: this one does, and {peer} does not");
    let mut error = Error::new(Cause::SettingsMismatch, summary)
        .with_phase(Phase::Dial)
        .with_note("its handle is that of another transport")
        .with_likely("NCCL_NET_PLUGIN did not reach that rank, the library is missing on its host, or the plugin declined there in favour of RDMA")
        .with_advice("give every rank the same NCCL_NET_PLUGIN (`-x` for mpirun); with NCCL_NET=rankwire, a rank that cannot load it fails by itself");
    error.evidence.settings = vec!["NCCL_NET_PLUGIN".to_owned()];
    error
}

/// Who a dialler says that it is: which comm it is for, and whether it adds to that comm's flows.
pub(super) fn caller_id(comm: u32, is_extra: bool) -> u64 {
    u64::from(comm) << 1 | u64::from(is_extra)
}

/// The inverse of [`caller_id`].
pub(super) fn parse_caller_id(id: u64) -> (u32, bool) {
    ((id >> 1) as u32, id & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_bytes() {
        let addresses = ["192.0.2.1".parse().unwrap(), "2001:db8::9".parse().unwrap()];
        let (port, device_port, comm) = (258.into(), 3.into(), 4.into());
        let bytes =
            Handle { port, device_port, comm, ..Handle::new([7; 16], addresses) }.to_bytes();
        let fields: [&[u8]; 7] = [
            b"RKW\x01\x02\x01\x03\0\x04\0\0\0",
            &[7; 16],
            &[0; 68 + 10],
            &[0xff, 0xff, 192, 0, 2, 1],
            &[0x20, 0x01, 0x0d, 0xb8],
            &[0; 11],
            &[9],
        ];
        assert_eq!(bytes[..], fields.concat());
        assert_eq!(Handle::from_bytes(&bytes).unwrap().addresses(), addresses);
    }

    #[test]
    fn another_version_or_transport_is_named() {
        let mut bytes = [0; HANDLE_LEN];
        assert_eq!(Handle::from_bytes(&bytes).unwrap_err().cause, Cause::SettingsMismatch);
        bytes[..4].copy_from_slice(b"RKW\x02");
        assert_eq!(Handle::from_bytes(&bytes).unwrap_err().cause, Cause::WrongVersion);
    }
}
