//! Judges which addresses work between all hosts, for a library that makes plain connections.
//!
//! NCCL and Gloo listen on one address of an interface, and dial from wherever the routing table
//! says. So an interface works if every other host can reach that address.
//!
//! Each host makes an [`Offer`]. The [`Plan`] says who dials what, and how long it waits.
//! [`Reach::judge`] then turns every host's [`Outcome`]s into a [`Standing`] for each address.
//!
//! That is enough to choose an interface. A preflight goes on: [`Forecast::judge`] says whether a
//! library would start on the interfaces that it picks itself, and which hosts are to blame if not.
//! [`Trials`] schedules the measurements of a rail, and finds the outliers.

mod blame;
mod fault;
mod forecast;
mod plan;
mod ports;
mod quality;
mod rails;
mod reach;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use serde::{Deserialize, Serialize};

pub use self::fault::{Fault, Subject};
pub use self::forecast::{Forecast, Usage, by_value};
pub use self::plan::{Coverage, MAX_LISTENERS, Plan, Probe, Scope};
pub use self::ports::{Captured, KernelPorts, Ports};
pub use self::quality::{Quality, Sample, Transfer, Trials, show_bandwidth};
pub use self::rails::{Dial, Rail};
pub use self::reach::{Doubt, Reach, Standing};
use crate::Cause;

/// What a host's listeners send, so that a dialler knows whom it has reached. It is no secret.
pub type Token = [u8; 16];

/// Where one host listens for probes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    /// The host's name, which is only a label.
    pub host: String,
    /// What its listeners send.
    pub token: Token,
    /// Best first. Any past the [`Scope`]'s limit are ignored.
    pub listeners: Vec<Listener>,
}

/// A listener on the address that a library would take from an interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listener {
    /// The interface's name.
    pub interface: String,
    /// The address.
    pub ip: IpAddr,
    /// The length of its subnet's prefix.
    pub prefix_len: u8,
    /// The zone of an fe80:: address, on the listener's host.
    pub zone: u32,
    /// The port that the kernel gave.
    pub port: u16,
    /// How many bytes it sends after the token, to find a path that loses full-sized packets.
    pub padding: u16,
    /// Why it is tried.
    pub purpose: Purpose,
}

/// Why a listener is tried, which decides who dials it and how long they wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// It is one of the host's candidates.
    Spare,
    /// A setting of the user's asks for it.
    Named,
    /// A library would use it, whether or not it works.
    Needed,
    /// It is one more of the kernel's ports, on an address that has a listener already.
    OtherPort,
    /// It is on the port at which `NCCL_COMM_ID` puts NCCL's root.
    RootPort,
}

/// How one probe ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Outcome {
    /// The right host answered.
    Reached,
    /// It was given up early, as another address of that host had answered.
    Outrun,
    /// Nothing came back.
    Silent,
    /// A reset came back.
    Refused,
    /// A firewall or a router turned it away.
    Rejected,
    /// Nobody answered ARP or NDP.
    Absent,
    /// The dialler has no route.
    NoRoute,
    /// Something else answered.
    Stranger,
    /// The right host answered, and then a full-sized packet never came.
    Stalled,
}

impl Listener {
    /// What NCCL and Gloo would dial. They pass the zone on as it is, although it is the index of an
    /// interface on another host.
    pub fn address(&self) -> SocketAddr {
        match self.ip {
            IpAddr::V6(ip) => SocketAddrV6::new(ip, self.port, 0, self.zone).into(),
            ip => SocketAddr::new(ip, self.port),
        }
    }

    /// Whether it stands for its address, and not for one port of it.
    pub fn is_main(&self) -> bool {
        !matches!(self.purpose, Purpose::OtherPort | Purpose::RootPort)
    }

    /// Whether the two look like ports on one network.
    fn shares_rail(&self, other: &Self) -> bool {
        self.likeness(other) > 0
    }

    /// How much the two look so. A subnet says more than a name does.
    fn likeness(&self, other: &Self) -> u8 {
        2 * u8::from(self.subnet() == other.subnet()) + u8::from(self.interface == other.interface)
    }

    /// The subnet, as its family, its length and its leading bits.
    fn subnet(&self) -> (bool, u8, u128) {
        let bits = match self.ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
            IpAddr::V6(ip) => ip.to_bits(),
        };
        let host_bits = u128::MAX.checked_shr(self.prefix_len.into()).unwrap_or(0);
        (self.ip.is_ipv4(), self.prefix_len, bits & !host_bits)
    }
}

impl Outcome {
    const ALL: [Self; 9] = [
        Self::Reached,
        Self::Outrun,
        Self::Silent,
        Self::Refused,
        Self::Rejected,
        Self::Absent,
        Self::NoRoute,
        Self::Stranger,
        Self::Stalled,
    ];

    /// The outcome that `outcome as u8` stands for. A byte that is none counts as a failure.
    pub fn from_byte(byte: u8) -> Self {
        Self::ALL.get(usize::from(byte)).copied().unwrap_or(Self::Silent)
    }

    /// The cause that a failure of this kind is reported with.
    pub fn cause(self) -> Cause {
        match self {
            Self::Reached | Self::Outrun | Self::Silent => Cause::NoAnswer,
            Self::Refused => Cause::Refused,
            Self::Rejected => Cause::Rejected,
            Self::Absent => Cause::HostAbsent,
            Self::NoRoute => Cause::NoRoute,
            Self::Stranger => Cause::NotAPeer,
            Self::Stalled => Cause::MtuBlackHole,
        }
    }

    fn likely(self) -> &'static str {
        match self {
            Self::Reached | Self::Outrun | Self::Silent => {
                "a firewall drops the kernel's ephemeral ports, or the link carries no IP traffic"
            }
            Self::Refused | Self::Rejected => {
                "a firewall rejects the kernel's ephemeral ports, or the address leads elsewhere"
            }
            Self::Absent => "the link carries no IP traffic, or the hosts are on different links",
            Self::NoRoute => "that network does not join these hosts",
            Self::Stranger => "a proxy or a NAT rule takes the connection, or the address repeats",
            Self::Stalled => "a switch or a router on the way has a smaller MTU than the hosts",
        }
    }
}

impl fmt::Display for Outcome {
    /// Reads like "… `gave no answer to` node1".
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reached => "answered",
            Self::Outrun | Self::Silent => "gave no answer to",
            Self::Refused => "refused",
            Self::Rejected => "is barred by a firewall or a router to",
            Self::Absent => "gave no ARP or NDP answer to",
            Self::NoRoute => "has no route from",
            Self::Stranger => "leads to something else from",
            Self::Stalled => "gets only small packets through to",
        })
    }
}
