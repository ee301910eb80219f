//! The listener's side of the handshake.

use std::mem::offset_of;

use zerocopy::IntoBytes;

use super::wire::{
    ACCEPTED, ENCRYPT, HELLO_MARKER, Hello, Mac, NCCL_HELLO_LEN, REPLY_MARKER, Reply,
};
use super::{ANY_ID, Credentials, Message, NCCL_MAGIC, Nonce, Refusal, VERSION};
use crate::key::same_secret;
use crate::{JobKey, SocketType};

/// Whom a listener admits.
#[derive(Clone, Debug)]
pub struct Admission {
    /// What callers must have in common with it.
    pub credentials: Credentials,
    /// The id that callers must ask for, unless they ask for [`ANY_ID`].
    pub id: u64,
    /// The types that it takes. Empty means any.
    pub types: Vec<SocketType>,
    /// Whether TLS follows the handshake.
    pub encrypt: bool,
}

/// Who a hello says is calling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    /// Its id, which is 0 in NCCL's dialect.
    pub id: u64,
    /// What it wants the connection for.
    pub socket_type: SocketType,
}

/// What a listener does next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// Send this, and go on reading.
    Reply(Message),
    /// The caller is proven and welcome.
    Admit(Caller),
    /// Close the connection.
    Refuse {
        /// Why.
        refusal: Refusal,
        /// Who was refused, if it has proven that it belongs to the job.
        caller: Option<Caller>,
        /// What to send before closing. It may be empty.
        reply: Message,
    },
    /// This is not our protocol. Close the connection.
    Foreign,
}

/// The listener's side of one handshake: pass what arrives to [`receive`](Self::receive), and do
/// as it says.
#[derive(Default)]
pub struct Answering {
    received: Message,
    greeted: Option<Greeted>,
}

/// A valid hello may be a recording, so nothing is settled until the proof comes.
struct Greeted {
    caller: Caller,
    refusal: Option<Refusal>,
    proof: Mac,
}

impl Answering {
    /// How many more bytes to read.
    pub fn wanted(&self, admission: &Admission) -> usize {
        self.message_len(admission) - self.received.len()
    }

    /// Whether a valid hello has been answered.
    pub fn is_greeted(&self) -> bool {
        self.greeted.is_some()
    }

    /// Who a valid hello says is calling, unless it is being refused. It may be a recording.
    pub fn expected_caller(&self) -> Option<Caller> {
        self.greeted
            .as_ref()
            .filter(|greeted| greeted.refusal.is_none())
            .map(|greeted| greeted.caller)
    }

    /// What has arrived of the current message.
    pub fn received(&self) -> &[u8] {
        &self.received
    }

    /// Takes up to [`wanted`](Self::wanted) bytes. `nonce` is called at most once.
    pub fn receive(
        &mut self,
        admission: &Admission,
        bytes: &[u8],
        nonce: impl FnOnce() -> Nonce,
    ) -> Option<Answer> {
        self.received.fill(bytes, self.message_len(admission));
        let complete = self.wanted(admission) == 0;
        match (&self.greeted, admission.credentials.key()) {
            (Some(greeted), _) => complete.then(|| greeted.settle(&self.received.padded())),
            (None, Some(key)) => self.answer_hello(admission, key, nonce),
            (None, None) => complete.then(|| answer_nccl(admission, &self.received)),
        }
    }

    fn message_len(&self, admission: &Admission) -> usize {
        match (&self.greeted, admission.credentials.key()) {
            (Some(_), _) => size_of::<Mac>(),
            (None, Some(_)) => size_of::<Hello>(),
            (None, None) => NCCL_HELLO_LEN,
        }
    }

    fn answer_hello(
        &mut self,
        admission: &Admission,
        key: &JobKey,
        nonce: impl FnOnce() -> Nonce,
    ) -> Option<Answer> {
        let hello: Hello = self.received.padded();
        let magic = admission.credentials.magic();
        let has = |len| self.received.len() >= len;
        if has(offset_of!(Hello, version)) && hello.marker != HELLO_MARKER {
            return Some(Answer::Foreign);
        }
        if has(offset_of!(Hello, flags)) && hello.version != VERSION {
            return Some(Answer::turn_away(Refusal::Version(hello.version.get())));
        }
        if !has(size_of::<Hello>()) {
            return None;
        }
        if hello.magic != magic {
            return Some(Answer::turn_away(Refusal::Magic));
        }
        if !same_secret(&hello.expected_mac(key), &hello.mac) {
            return Some(Answer::turn_away(Refusal::Key));
        }
        let caller =
            Caller { id: hello.caller.get(), socket_type: SocketType(hello.socket_type.get()) };
        let refusal = if ![admission.id, ANY_ID].contains(&hello.wanted.get()) {
            Some(Refusal::Id)
        } else if (hello.flags.get() & ENCRYPT != 0) != admission.encrypt {
            Some(Refusal::Encryption(admission.encrypt))
        } else {
            admission.refuse_type(caller.socket_type)
        };
        let mut reply = reply(refusal, admission.id, nonce());
        let [mac, proof] = reply.proofs(key, &hello.mac);
        reply.mac = mac;
        *self = Self {
            received: Message::default(),
            greeted: Some(Greeted { caller, refusal, proof }),
        };
        Some(Answer::Reply(Message::new(reply.as_bytes())))
    }
}

impl Answer {
    /// Refuses a caller that has proven nothing.
    pub fn turn_away(refusal: Refusal) -> Self {
        let reply = Message::new(reply(Some(refusal), 0, Nonce::default()).as_bytes());
        Self::Refuse { refusal, caller: None, reply }
    }
}

impl Greeted {
    fn settle(&self, proof: &Mac) -> Answer {
        let reply = Message::default();
        match self.refusal {
            _ if !same_secret(proof, &self.proof) => {
                Answer::Refuse { refusal: Refusal::Key, caller: None, reply }
            }
            Some(refusal) => Answer::Refuse { refusal, caller: Some(self.caller), reply },
            None => Answer::Admit(self.caller),
        }
    }
}

impl Admission {
    fn refuse_type(&self, wanted: SocketType) -> Option<Refusal> {
        self.types.first().filter(|_| !self.types.contains(&wanted)).copied().map(Refusal::Type)
    }
}

fn answer_nccl(admission: &Admission, hello: &Message) -> Answer {
    /// NCCL's types are small numbers, and text in their place is not.
    const PLAUSIBLE_TYPES: u32 = 256;
    let (magic, [.., socket_type]) = (hello.padded::<u64>(), hello.padded::<[u32; 3]>());
    let caller = Caller { id: 0, socket_type: SocketType(socket_type) };
    let refuse = |refusal, caller| Answer::Refuse { refusal, caller, reply: Message::default() };
    if magic == admission.credentials.magic() {
        let refusal = admission.refuse_type(caller.socket_type);
        refusal.map_or(Answer::Admit(caller), |refusal| refuse(refusal, Some(caller)))
    } else if magic == NCCL_MAGIC || socket_type < PLAUSIBLE_TYPES {
        refuse(Refusal::Magic, None)
    } else {
        Answer::Foreign
    }
}

fn reply(refusal: Option<Refusal>, listener: u64, nonce: Nonce) -> Reply {
    let (verdict, detail) = refusal.map_or((ACCEPTED, 0), Refusal::encode);
    Reply {
        marker: REPLY_MARKER,
        version: VERSION.into(),
        verdict: verdict.into(),
        detail: detail.into(),
        listener: listener.into(),
        nonce,
        mac: Mac::default(),
    }
}
