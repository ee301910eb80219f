//! The handshake that opens every connection.
//!
//! ```text
//! dialler                                     listener
//!   hello: magic, type, version, ids, nonce, MAC  ->
//!     <-  reply: version, verdict, id, nonce, MAC
//!   proof: MAC, and then the first message        ->
//! ```
//!
//! NCCL's dialect is the magic and the type alone, with no reply. Both [`Dialling`] and
//! [`Answering`] say how many bytes they want next and take no more, so what follows the handshake
//! stays in the socket.

mod answer;
mod dial;
mod refusal;
#[cfg(test)]
mod tests;
mod wire;

pub use self::answer::{Admission, Answer, Answering, Caller};
pub use self::dial::{Dialled, Dialling};
pub use self::refusal::{Refusal, describe_bytes};
pub use self::wire::{MAX_MESSAGE_LEN, Message, Nonce};
use crate::{Cause, Error, JobKey, Result};

/// The version of the handshake and of everything that follows it on the wire.
pub const VERSION: u16 = 3;
/// The magic unless another is given. It is not NCCL's, so that NCCL drops our hello.
pub const DEFAULT_MAGIC: u64 = u64::from_le_bytes(*b"rankwire");
/// The id to ask for when any listener of the job will do.
pub const ANY_ID: u64 = u64::MAX;
/// NCCL's default magic.
pub const NCCL_MAGIC: u64 = 0x564a_b9f2_fc4b_9d6c;

/// Which handshake to speak, and what both ends must have in common.
#[derive(Clone, Debug)]
pub struct Credentials {
    magic: u64,
    /// `None` in NCCL's dialect.
    key: Option<JobKey>,
    encrypt: bool,
}

impl Credentials {
    /// Both ends prove that they hold `key`.
    pub fn keyed(key: JobKey) -> Self {
        Self { magic: DEFAULT_MAGIC, key: Some(key), encrypt: false }
    }

    /// Our handshake with no secret: anyone who knows or sees `magic` is admitted.
    pub fn magic_only(magic: u64) -> Self {
        Self::keyed(JobKey::from_identity("magic only")).with_magic(magic)
    }

    /// NCCL's bare 12-byte handshake, for talking to real NCCL sockets.
    pub fn nccl(magic: u64) -> Self {
        Self { magic, key: None, encrypt: false }
    }

    /// Sets the magic.
    #[must_use]
    pub fn with_magic(self, magic: u64) -> Self {
        Self { magic, ..self }
    }

    /// Asks for TLS on TCP connections. Fails unless the key [is strong](JobKey::is_strong).
    pub fn encrypted(self) -> Result<Self> {
        if self.key.as_ref().is_some_and(JobKey::is_strong) {
            return Ok(Self { encrypt: true, ..self });
        }
        Err(Error::new(Cause::BadSetting, "encryption needs a job key that cannot be guessed")
            .with_note("the key is missing, short or repetitive")
            .with_advice(
                "make one with `openssl rand -hex 32`, and give it to every rank as RANKWIRE_JOB_KEY",
            ))
    }

    /// The magic.
    pub fn magic(&self) -> u64 {
        self.magic
    }

    /// The key, or `None` in NCCL's dialect.
    pub fn key(&self) -> Option<&JobKey> {
        self.key.as_ref()
    }

    /// Whether TLS was asked for.
    pub fn is_encrypted(&self) -> bool {
        self.encrypt
    }
}
