//! The dialler's side of the handshake.

use zerocopy::IntoBytes;

use super::wire::{ACCEPTED, ENCRYPT, HELLO_MARKER, Hello, Mac, REPLY_MARKER, Reply};
use super::{Credentials, Message, Nonce, Refusal, VERSION};
use crate::key::same_secret;
use crate::{JobKey, SocketType};

/// The dialler's side of one handshake: send [`hello`](Self::hello), then pass what arrives to
/// [`receive`](Self::receive) until it gives a result.
#[derive(Debug)]
pub struct Dialling {
    key: Option<JobKey>,
    hello: Message,
    reply: Message,
}

/// How a dialler's handshake ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dialled {
    /// The listener proved the key. Send this proof, on one connection only.
    Accepted(Message),
    /// The listener said no.
    Refused {
        /// Its reason.
        refusal: Refusal,
        /// There if it proved the key. Sending this lets it trust the reason too.
        proof: Option<Message>,
    },
    /// The reply says yes, but its MAC is wrong.
    Unproven,
    /// Our own hello came back.
    Echo,
    /// These bytes are not a reply.
    Foreign(Message),
}

impl Dialling {
    /// Starts a handshake from `caller` to the listener `wanted`. `encrypt` says whether TLS is to
    /// follow on this connection.
    pub fn new(
        credentials: &Credentials,
        socket_type: SocketType,
        (caller, wanted): (u64, u64),
        encrypt: bool,
        nonce: Nonce,
    ) -> Self {
        let hello = match credentials.key() {
            Some(key) => {
                let mut hello = Hello {
                    magic: credentials.magic().into(),
                    socket_type: socket_type.0.into(),
                    marker: HELLO_MARKER,
                    version: VERSION.into(),
                    flags: if encrypt { ENCRYPT } else { 0 }.into(),
                    caller: caller.into(),
                    wanted: wanted.into(),
                    nonce,
                    mac: Mac::default(),
                };
                hello.mac = hello.expected_mac(key);
                Message::new(hello.as_bytes())
            }
            None => {
                let magic = credentials.magic().to_ne_bytes();
                Message::new(&[&magic[..], &socket_type.0.to_ne_bytes()].concat())
            }
        };
        Self { key: credentials.key().cloned(), hello, reply: Message::default() }
    }

    /// What to send first.
    pub fn hello(&self) -> &[u8] {
        &self.hello
    }

    /// How many more bytes to read. It is 0 from the start in NCCL's dialect, which has no reply.
    pub fn wanted(&self) -> usize {
        if self.key.is_some() { size_of::<Reply>() - self.reply.len() } else { 0 }
    }

    /// The id of the listener, once it has accepted. It is 0 in NCCL's dialect.
    pub fn listener_id(&self) -> u64 {
        self.reply.padded::<Reply>().listener.get()
    }

    /// What has arrived so far.
    pub fn received(&self) -> &[u8] {
        &self.reply
    }

    /// Takes up to [`wanted`](Self::wanted) bytes, and gives the result once there is one.
    pub fn receive(&mut self, bytes: &[u8]) -> Option<Dialled> {
        let key = self.key.as_ref()?;
        self.reply.fill(bytes, size_of::<Reply>());
        let reply: Reply = self.reply.padded();
        if self.reply.len() < std::mem::offset_of!(Reply, verdict) {
            return None;
        }
        if reply.marker != REPLY_MARKER {
            let is_echo = self.hello.starts_with(&self.reply);
            return Some(if is_echo {
                Dialled::Echo
            } else {
                Dialled::Foreign(self.reply.clone())
            });
        }
        if reply.version != VERSION {
            let refusal = Refusal::Version(reply.version.get());
            return Some(Dialled::Refused { refusal, proof: None });
        }
        if self.wanted() > 0 {
            return None;
        }
        let [mac, proof] = reply.proofs(key, &self.hello.padded::<Hello>().mac);
        let proof = same_secret(&mac, &reply.mac).then(|| Message::new(&proof));
        Some(match Refusal::decode(&reply) {
            Some(refusal) => Dialled::Refused { refusal, proof },
            None if reply.verdict == ACCEPTED => proof.map_or(Dialled::Unproven, Dialled::Accepted),
            None => Dialled::Foreign(self.reply.clone()),
        })
    }
}
