//! What a connection is for.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const NAMES: [&str; 6] = ["unknown", "bootstrap", "proxy", "net-socket", "net-ib", "ras"];

/// What a connection is for. The named ones have NCCL's numbers; a library may use any other.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SocketType(pub u32);

impl SocketType {
    /// No stated purpose.
    pub const UNKNOWN: Self = Self(0);
    /// Finding ranks and swapping their details.
    pub const BOOTSTRAP: Self = Self(1);
    /// Calls to a proxy.
    pub const PROXY: Self = Self(2);
    /// A TCP data plane.
    pub const NET_SOCKET: Self = Self(3);
    /// Setting up an InfiniBand data plane.
    pub const NET_IB: Self = Self(4);
    /// Health and status.
    pub const RAS: Self = Self(5);
}

impl fmt::Display for SocketType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMES.get(self.0 as usize) {
            Some(name) => f.write_str(name),
            None => write!(f, "type-{}", self.0),
        }
    }
}

impl fmt::Debug for SocketType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for SocketType {
    type Err = Error;

    /// Takes a name or a number.
    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        let named = NAMES.iter().position(|known| *known == name).map(|at| at as u32);
        let number = named.or_else(|| name.trim_start_matches("type-").parse().ok());
        number.map(Self).ok_or_else(|| {
            let names = NAMES[1..].join(", ");
            Error::invalid(format!("\"{text}\" is no socket type: use {names}, or a number"))
        })
    }
}
