//! The bytes of the handshake. Everything up to and including `version` is fixed for all time, so
//! that any two releases can tell each other that they differ.

use std::ops::Deref;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::JobKey;
use crate::key::Purpose;

/// Random bytes that are used once.
pub type Nonce = [u8; 16];
pub(super) type Mac = [u8; 16];

pub(super) const HELLO_MARKER: [u8; 4] = *b"RKW?";
pub(super) const REPLY_MARKER: [u8; 4] = *b"RKW!";
pub(super) const ENCRYPT: u16 = 1;
pub(super) const ACCEPTED: u16 = 0;
pub(super) const NCCL_HELLO_LEN: usize = 12;
/// No message of the handshake is longer.
pub const MAX_MESSAGE_LEN: usize = size_of::<Hello>();

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    pub(super) magic: U64,
    pub(super) socket_type: U32,
    pub(super) marker: [u8; 4],
    pub(super) version: U16,
    pub(super) flags: U16,
    pub(super) caller: U64,
    pub(super) wanted: U64,
    pub(super) nonce: Nonce,
    pub(super) mac: Mac,
}

impl Hello {
    pub(super) fn expected_mac(&self, key: &JobKey) -> Mac {
        key.mac(Purpose::Hello, &[&self.as_bytes()[..std::mem::offset_of!(Self, mac)]])[0]
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Reply {
    pub(super) marker: [u8; 4],
    pub(super) version: U16,
    pub(super) verdict: U16,
    pub(super) detail: U32,
    pub(super) listener: U64,
    pub(super) nonce: Nonce,
    /// Zero in answer to a hello that proved nothing: it would only help in guessing the key.
    pub(super) mac: Mac,
}

impl Reply {
    /// The listener's MAC and the dialler's proof. The hello's MAC stands for the whole hello.
    pub(super) fn proofs(&self, key: &JobKey, hello_mac: &Mac) -> [Mac; 2] {
        key.mac(Purpose::Reply, &[hello_mac, &self.as_bytes()[..std::mem::offset_of!(Self, mac)]])
    }
}

/// One message of the handshake, or the start of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    bytes: [u8; MAX_MESSAGE_LEN],
    len: u8,
}

impl Message {
    pub(super) fn new(bytes: &[u8]) -> Self {
        let mut message = Self::default();
        message.fill(bytes, MAX_MESSAGE_LEN);
        message
    }

    /// Appends as much of `bytes` as keeps the message within `limit`.
    pub(super) fn fill(&mut self, bytes: &[u8], limit: usize) {
        let from = self.len();
        let taken = bytes.len().min(limit.saturating_sub(from));
        self.bytes[from..from + taken].copy_from_slice(&bytes[..taken]);
        self.len += taken as u8;
    }

    /// The message as a `T`, with zeros for what has not arrived.
    pub(super) fn padded<T: FromBytes>(&self) -> T {
        T::read_from_prefix(&self.bytes).map_or_else(|_| T::new_zeroed(), |(value, _)| value)
    }
}

impl Default for Message {
    fn default() -> Self {
        Self { bytes: [0; MAX_MESSAGE_LEN], len: 0 }
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }
}
