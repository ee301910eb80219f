//! The parts of an error that a program can match on.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// One end of whatever failed. Each field is there when it is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Party {
    /// Its rank in the group that it joined.
    pub rank: Option<u32>,
    /// Its host's name, which is only a label.
    pub host: Option<String>,
    /// Its process id.
    pub pid: Option<u32>,
    /// Its socket address.
    pub address: Option<SocketAddr>,
    /// The interface that its traffic uses.
    pub interface: Option<String>,
}

/// What was going on at the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Phase {
    /// Reading settings and choosing an interface.
    Setup,
    /// Opening or running a listener.
    Listen,
    /// Connecting.
    Dial,
    /// Proving who is at each end.
    Handshake,
    /// Forming the group.
    Join,
    /// A collective, a send or a receive.
    Call,
    /// A call to a proxy.
    Proxy,
    /// Leaving.
    Close,
}

/// An ICMP error that the kernel queued for a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Icmp {
    /// The ICMP or ICMPv6 type.
    pub kind: u8,
    /// The code within that type.
    pub code: u8,
    /// Who sent it.
    pub sender: Option<IpAddr>,
}

/// What was observed. Each field is there when it applies.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    /// The kernel's error number.
    pub errno: Option<i32>,
    /// The `poll(2)` events seen on the socket.
    pub poll_events: Option<u16>,
    /// The most telling ICMP error.
    pub icmp: Option<Icmp>,
    /// How many times it was tried.
    pub attempts: Option<u32>,
    /// How long it was tried or waited for.
    pub elapsed: Option<Duration>,
    /// The length of a message that did not fit.
    pub length: Option<u64>,
    /// The names of the settings that ranks disagree on.
    pub settings: Vec<String>,
    /// The observations in words, one a line.
    pub notes: Vec<String>,
}

impl fmt::Display for Party {
    /// Reads like `rank 14 (gpu-7, pid 4242, 192.0.2.7:30080)`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.host.as_deref().map(|host| crate::printable(host).into_owned());
        let pid = self.pid.map(|pid| format!("pid {pid}"));
        let address = self.address.map(|address| address.to_string());
        let details = [host, pid, address].into_iter().flatten().collect::<Vec<_>>().join(", ");
        match (self.rank, details.as_str()) {
            (Some(rank), "") => write!(f, "rank {rank}"),
            (Some(rank), _) => write!(f, "rank {rank} ({details})"),
            (None, "") => f.write_str("the peer"),
            (None, _) => f.write_str(&details),
        }
    }
}
