//! Why a listener turns a caller away.

use super::wire::{HELLO_MARKER, Reply};
use super::{NCCL_MAGIC, VERSION};
use crate::{Cause, SocketType};

/// Why a listener turned a caller away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The other end speaks this wire version.
    Version(u16),
    /// The magics differ.
    Magic,
    /// The keys differ.
    Key,
    /// The caller wants another listener.
    Id,
    /// The listener takes this type, and not the caller's.
    Type(SocketType),
    /// Only one end encrypts: the listener, if true.
    Encryption(bool),
    /// The other end of a Unix socket belongs to this other user.
    User(u32),
}

impl Refusal {
    /// The cause that both ends report.
    pub fn cause(self) -> Cause {
        match self {
            Self::Version(_) => Cause::WrongVersion,
            Self::Magic | Self::Key | Self::Id | Self::User(_) => Cause::WrongJob,
            Self::Type(_) => Cause::WrongType,
            Self::Encryption(_) => Cause::SettingsMismatch,
        }
    }

    /// Whether the right listener gave it, so that trying again is no use.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Type(_) | Self::Encryption(_))
    }

    /// The verdict and detail of a reply.
    pub(super) fn encode(self) -> (u16, u32) {
        match self {
            Self::Version(_) => (1, 0),
            Self::Magic => (2, 0),
            Self::Key => (3, 0),
            Self::Id => (4, 0),
            Self::Type(taken) => (5, taken.0),
            Self::Encryption(on) => (6, on.into()),
            Self::User(uid) => (7, uid),
        }
    }

    pub(super) fn decode(reply: &Reply) -> Option<Self> {
        let detail = reply.detail.get();
        Some(match reply.verdict.get() {
            1 => Self::Version(VERSION),
            2 => Self::Magic,
            3 => Self::Key,
            4 => Self::Id,
            5 => Self::Type(SocketType(detail)),
            6 => Self::Encryption(detail != 0),
            7 => Self::User(detail),
            _ => return None,
        })
    }
}

/// Says what the first bytes from something that is not a peer look like.
pub fn describe_bytes(bytes: &[u8]) -> String {
    const SHOWN: usize = 32;
    let starts = |prefixes: &[&str]| prefixes.iter().any(|p| bytes.starts_with(p.as_bytes()));
    let kind = match bytes {
        [] => return "nothing".into(),
        [0x15 | 0x16, 3, ..] => return "a TLS handshake".into(),
        _ if bytes.get(12..16) == Some(&HELLO_MARKER) => return "a rankwire hello".into(),
        _ if bytes.starts_with(&NCCL_MAGIC.to_ne_bytes()) => return "NCCL's bare handshake".into(),
        _ if starts(&["GET ", "POST ", "HEAD ", "PUT ", "OPTIONS ", "CONNECT ", "PRI * "]) => {
            "an HTTP request"
        }
        _ if starts(&["HTTP/"]) => "an HTTP response",
        _ if starts(&["SSH-"]) => "an SSH banner",
        _ => "unknown bytes",
    };
    let more = if bytes.len() > SHOWN { "..." } else { "" };
    format!("{kind} (\"{}{more}\")", bytes[..bytes.len().min(SHOWN)].escape_ascii())
}
