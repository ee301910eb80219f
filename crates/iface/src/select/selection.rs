//! The outcome of a selection.

use std::fmt;
use std::net::IpAddr;

use crate::Family;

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
