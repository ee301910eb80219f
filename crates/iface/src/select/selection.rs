//! The outcome of a selection.

use std::fmt;
use std::net::IpAddr;

use crate::{Family, Host, Kind, is_link_local};

/// Every interface of a host, as either selected or skipped.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    /// Best first.
    pub selected: Vec<Candidate>,
    /// In the host's order.
    pub skipped: Vec<Skipped>,
}

/// An interface that can be used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidate {
    /// Its name.
    pub name: String,
    /// Its index.
    pub index: u32,
    /// Its best address.
    pub address: IpAddr,
    /// Its best address of the other family, for peers that have only that one.
    pub alternate: Option<IpAddr>,
}

/// An interface that was passed over.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// Its name.
    pub name: String,
    /// Why.
    pub reason: Reason,
}

/// Why an interface was passed over.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The value names others.
    NotNamed,
    /// This item of the value excludes it.
    Excluded(String),
    /// It is administratively down.
    Down,
    /// It is up, and its link is not.
    NoCarrier,
    /// It has no address.
    NoAddress,
    /// It has no address of the one family allowed.
    NoAddressOf(Family),
    /// Its only addresses have not passed duplicate address detection.
    Tentative,
    /// It belongs to containers or VMs, was not named, and there is something better.
    Container,
    /// It is loopback, was not named, and there is something better.
    Loopback,
}

impl Selection {
    /// The best candidate, and the others that NCCL may spread its traffic over. With `are_named`,
    /// the user has asked for them, so they may be of any kind.
    pub fn like_the_best(&self, host: &Host, are_named: bool) -> Vec<Candidate> {
        let Some(best) = self.selected.first() else { return Vec::new() };
        let fits = |nic: &&Candidate| {
            best.is_like(nic.address) && (are_named || is_same_fabric(host, nic, best))
        };
        self.selected.iter().filter(fits).cloned().collect()
    }
}

impl Candidate {
    /// Whether `ip` is of this one's family and scope. NCCL pairs any NIC of one host with any of
    /// another, so all must be.
    pub fn is_like(&self, ip: IpAddr) -> bool {
        let class = |ip: IpAddr| (ip.is_ipv4(), ip.is_loopback(), is_link_local(ip));
        class(self.address) == class(ip)
    }
}

/// By itself NCCL uses either InfiniBand's interfaces or the others. It also uses tunnels and
/// bridges, and hangs on them, so those are kept only beside their like.
fn is_same_fabric(host: &Host, nic: &Candidate, best: &Candidate) -> bool {
    let kind = |nic: &Candidate| match host.interface(nic.index).map(|interface| interface.kind) {
        _ if nic.name.starts_with("ib") => Some(Kind::InfiniBand),
        // A container's NIC is a veth.
        Some(Kind::Veth) => Some(Kind::Ethernet),
        kind => kind,
    };
    kind(nic) == kind(best)
}

impl Reason {
    /// Whether the value wants the interface, and its state is what stands in the way.
    pub fn is_fault(&self) -> bool {
        !matches!(self, Self::NotNamed | Self::Excluded(_) | Self::Container | Self::Loopback)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotNamed => f.write_str("does not match the setting"),
            Self::Excluded(term) => write!(f, "is excluded by ^{term}"),
            Self::Down => f.write_str("is down"),
            Self::NoCarrier => f.write_str("has no carrier (its link is down)"),
            Self::NoAddress => f.write_str("has no address"),
            Self::NoAddressOf(family) => write!(f, "has no {family} address"),
            Self::Tentative => f.write_str("has no address past duplicate address detection"),
            Self::Container => f.write_str("is a container or VM network, private to this host"),
            Self::Loopback => f.write_str("is loopback, which no other host can reach"),
        }
    }
}
