//! All that it takes to dial a listener, in a value of fixed size.

use std::net::{IpAddr, SocketAddr};

use crate::handshake::VERSION;
use crate::{Cause, Error, JobKey, Result};

const MARKER: u8 = 0xb7;
const STRONG_KEY: u8 = 0x80;
const HEADER_LEN: usize = 4 + JobKey::LEN + 8;
/// One bit of a byte gives each address's family.
const MAX_ADDRESSES: usize = 8;

/// A listener's candidate addresses, id and key. It holds the secret, so pass it on with care.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The key that diallers must prove.
    pub key: JobKey,
    /// The listener's id.
    pub id: u64,
    /// Where it may be reached, best first.
    pub addresses: Vec<SocketAddr>,
}

impl Endpoint {
    /// The packed size, which leaves 32 bytes of a 128-byte handle free.
    pub const LEN: usize = 96;

    /// Packs the endpoint with the best addresses that fit: eight of IPv4, or three of IPv6 and
    /// two of IPv4. IPv6 zones are left out, because they mean nothing on another host.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut packed = Vec::with_capacity(Self::LEN);
        packed.extend([MARKER, VERSION as u8, 0, 0]);
        packed.extend(self.key.as_bytes());
        packed.extend(self.id.to_le_bytes());
        let mut count = 0;
        for address in &self.addresses {
            let before = packed.len();
            let ip = address.ip().to_canonical();
            match ip {
                IpAddr::V4(ip) => packed.extend(ip.octets()),
                IpAddr::V6(ip) => packed.extend(ip.octets()),
            }
            packed.extend(address.port().to_le_bytes());
            if packed.len() > Self::LEN || count == MAX_ADDRESSES {
                packed.truncate(before);
            } else {
                packed[3] |= u8::from(ip.is_ipv6()) << count;
                count += 1;
            }
        }
        packed[2] = count as u8 | if self.key.is_strong() { STRONG_KEY } else { 0 };
        std::array::from_fn(|i| packed.get(i).copied().unwrap_or(0))
    }

    /// Unpacks what [`to_bytes`](Self::to_bytes) made.
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Result<Self> {
        if bytes[0] == MARKER && u16::from(bytes[1]) != VERSION {
            let summary =
                format!("the endpoint is of wire version {}, and this is {VERSION}", bytes[1]);
            return Err(Error::new(Cause::WrongVersion, summary)
                .with_advice("run the same rankwire release on every host"));
        }
        Self::unpack(bytes).ok_or_else(|| {
            Error::invalid("these bytes are not a rankwire endpoint")
                .with_likely("the value was never filled in, or was cut short on its way here")
        })
    }

    fn unpack(bytes: &[u8; Self::LEN]) -> Option<Self> {
        fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
            rest.split_off(..N)?.try_into().ok()
        }
        let rest = &mut &bytes[..];
        let [marker, _, flags, families] = take(rest)?;
        let key = JobKey::from_parts(take(rest)?, flags & STRONG_KEY != 0);
        let id = u64::from_le_bytes(take(rest)?);
        debug_assert_eq!(rest.len(), Self::LEN - HEADER_LEN);
        let count = usize::from(flags & !STRONG_KEY);
        if marker != MARKER || count > MAX_ADDRESSES {
            return None;
        }
        let addresses = (0..count).map(|i| {
            let ip = match families >> i & 1 {
                0 => IpAddr::from(take::<4>(rest)?),
                _ => IpAddr::from(take::<16>(rest)?),
            };
            Some(SocketAddr::new(ip, u16::from_le_bytes(take(rest)?)))
        });
        Some(Self { key, id, addresses: addresses.collect::<Option<_>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_best_addresses_that_fit_and_drops_zones() {
        let parse = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
        let given =
            ["[fe80::1%3]:1", "[::2]:2", "192.0.2.1:3", "[::4]:4", "[::5]:5", "192.0.2.6:6"];
        let kept = ["[fe80::1]:1", "[::2]:2", "192.0.2.1:3", "[::4]:4", "192.0.2.6:6"];
        let endpoint = Endpoint { key: JobKey::from_text("k"), id: 9, addresses: parse(&given) };
        let unpacked = Endpoint::from_bytes(&endpoint.to_bytes()).unwrap();
        assert!(!unpacked.key.is_strong());
        assert_eq!(unpacked, Endpoint { addresses: parse(&kept), ..endpoint });
    }

    #[test]
    fn golden_bytes() {
        let addresses = vec!["192.0.2.1:258".parse().unwrap(), "[ff00::9]:3".parse().unwrap()];
        let bytes = Endpoint { key: JobKey::from_bytes([7; 16]), id: 5, addresses }.to_bytes();
        let fields: [&[u8]; 8] = [
            &[0xb7, 3, 0x82, 0b10],
            &[7; 16],
            &[5, 0, 0, 0, 0, 0, 0, 0],
            &[192, 0, 2, 1, 2, 1],
            &[0xff],
            &[0; 14],
            &[9, 3, 0],
            &[0; 44],
        ];
        assert_eq!(bytes[..], fields.concat());
    }

    #[test]
    fn refuses_other_bytes() {
        let mut bytes = [0; Endpoint::LEN];
        assert_eq!(Endpoint::from_bytes(&bytes).unwrap_err().cause, Cause::InvalidArgument);
        bytes[..4].copy_from_slice(&[MARKER, VERSION as u8, 8, 0xff]);
        assert_eq!(Endpoint::from_bytes(&bytes).unwrap_err().cause, Cause::InvalidArgument);
        bytes[1] += 1;
        assert_eq!(Endpoint::from_bytes(&bytes).unwrap_err().cause, Cause::WrongVersion);
    }
}
