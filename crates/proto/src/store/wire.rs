//! The store's requests and replies: two numbers, then byte strings.

use std::ops::RangeInclusive;

use bytes::Bytes;

use crate::proxy::{MAX_MESSAGE, Op};
use crate::{Cause, Error, Result, memory};

macro_rules! commands {
    ($($command:ident $name:literal,)+) => {
        /// What a request asks for.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Command {
            $(#[doc = $name] $command,)+
        }

        impl Command {
            /// The command that `op` stands for.
            pub fn of(op: Op) -> Option<Self> {
                [$(Self::$command),+].into_iter().find(|command| command.op() == op)
            }

            /// What messages call it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$command => $name,)+
                }
            }
        }
    };
}

commands! {
    Set "set",
    Append "append",
    Push "queue_push",
    Get "get",
    Add "add",
    CompareSet "compare_set",
    Check "check",
    Wait "wait",
    Delete "delete_key",
    Count "num_keys",
    Keys "keys",
    Pop "queue_pop",
    TryPop "queue_try_pop",
    QueueLen "queue_len",
    Barrier "barrier",
    Linger "close",
    GiveUp "the end of a wait",
    Keep "keeping an item",
    PutBack "putting an item back",
}

impl Command {
    /// The proxy call that carries it.
    pub fn op(self) -> Op {
        Op(Op::FIRST_CUSTOM.0 + self as u32)
    }

    /// Whether the answer may depend on what other ranks do later.
    pub fn waits(self) -> bool {
        matches!(self, Self::Get | Self::Wait | Self::Pop | Self::Barrier | Self::Linger)
    }
}

/// The `tag` of a reply to a request that was carried out.
pub(super) const DONE: u64 = 0;
/// The `tag` of a reply to a wait that was given up. It has how many keys are missing, and the first
/// of them; or a barrier's count.
pub(super) const GIVEN_UP: u64 = 1;
/// The `tag` of a failure. It has the number of a cause, and the text.
pub(super) const FAILED: u64 = 2;

const NUMBERS_LEN: usize = 16;
/// Where the bytes of a packet's first string start.
pub(super) const FIRST_FIELD: usize = NUMBERS_LEN + size_of::<u32>();

/// How a client names one of its calls, to give a wait up or to settle a pop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CallKey {
    pub client: u64,
    pub tag: u64,
}

impl CallKey {
    pub(super) fn all_of(client: u64) -> RangeInclusive<Self> {
        Self { client, tag: 0 }..=Self { client, tag: u64::MAX }
    }
}

/// A request or a reply.
#[derive(Debug)]
pub struct Packet<'a> {
    /// In a request, the client's number for the call. In a reply, whether the call succeeded.
    pub tag: u64,
    /// An amount, a count or a truth value.
    pub number: i64,
    /// Keys and values.
    pub fields: Fields<'a>,
}

/// Byte strings, each after its length.
#[derive(Clone, Debug, Default)]
pub struct Fields<'a>(&'a [u8]);

impl<'a> Packet<'a> {
    /// A packet with no strings.
    pub fn numbers(tag: u64, number: i64) -> Vec<u8> {
        [tag.to_le_bytes(), number.to_le_bytes()].concat()
    }

    /// Checks the size before it allocates, because a short request can ask for one long value many times.
    pub fn encode<'b>(
        tag: u64,
        number: i64,
        fields: impl Iterator<Item = &'b [u8]> + Clone,
    ) -> Result<Vec<u8>> {
        let lens = fields.clone().map(|field| size_of::<u32>() + field.len());
        let size = lens.fold(NUMBERS_LEN, usize::saturating_add);
        if size > MAX_MESSAGE {
            let summary = format!(
                "one call gives at most {MAX_MESSAGE} bytes, and takes no more, not {size}"
            );
            return Err(Error::new(Cause::LimitExceeded, summary));
        }
        let mut bytes = Vec::new();
        memory::reserve(&mut bytes, size)?;
        bytes.extend(tag.to_le_bytes().into_iter().chain(number.to_le_bytes()));
        for field in fields {
            bytes.extend((field.len() as u32).to_le_bytes());
            bytes.extend_from_slice(field);
        }
        Ok(bytes)
    }

    /// Turns a request whose last string has `len` bytes into the reply that gives them, in place.
    pub(super) fn reply_with_last(mut request: Vec<u8>, len: usize) -> Bytes {
        let start = request.len() - len - FIRST_FIELD;
        let numbers = Self::numbers(DONE, 0);
        request[start..][..numbers.len()].copy_from_slice(&numbers);
        Bytes::from(request.into_boxed_slice()).slice(start..)
    }

    /// Adds bytes to the only string of a packet.
    pub(super) fn extend(packet: &mut Vec<u8>, more: &[u8]) -> Result<()> {
        memory::reserve(packet, more.len())?;
        packet.extend_from_slice(more);
        let len = (packet.len() - FIRST_FIELD) as u32;
        packet[FIRST_FIELD - size_of::<u32>()..FIRST_FIELD].copy_from_slice(&len.to_le_bytes());
        Ok(())
    }

    /// The strings in pairs, as keys and values.
    pub(super) fn entries(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        let mut fields = self.fields.clone();
        std::iter::from_fn(move || fields.next().zip(fields.next()))
    }

    /// Reads a packet, unless its strings do not end where `bytes` does.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (tag, rest) = bytes.split_first_chunk()?;
        let (number, rest) = rest.split_first_chunk()?;
        let (tag, number) = (u64::from_le_bytes(*tag), i64::from_le_bytes(*number));
        let mut all = Fields(rest);
        all.by_ref().for_each(drop);
        all.0.is_empty().then_some(Self { tag, number, fields: Fields(rest) })
    }
}

impl<'a> Fields<'a> {
    /// The next string, or an empty one if there is none.
    pub(super) fn take_one(&mut self) -> &'a [u8] {
        self.next().unwrap_or_default()
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let (len, rest) = self.0.split_first_chunk()?;
        let (field, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        self.0 = rest;
        Some(field)
    }
}
