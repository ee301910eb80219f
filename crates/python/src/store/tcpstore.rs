//! What PyTorch's `TCPStore` client sends, and expects back.
//!
//! A query is an opcode and then its fields, in native byte order. A string is its length and its
//! bytes. Nothing frames a query, and no reply can carry an error.

use std::io::{self, ErrorKind, Read};

use rankwire::socket::memory;

/// The client puts this before every key.
const KEY_PREFIX: &[u8] = b"/";

type Key = Vec<u8>;
type Value = Vec<u8>;

pub(super) enum Query {
    Validate,
    Ping([u8; 4]),
    Set(Vec<(Key, Value)>),
    Append(Key, Value),
    QueuePush(Key, Value),
    CompareSet { key: Key, expected: Value, desired: Value },
    Get(Key),
    MultiGet(Vec<Key>),
    Add(Key, i64),
    Check(Vec<Key>),
    Wait(Vec<Key>),
    Barrier(Key, i64),
    CancelWait,
    Delete(Key),
    CountKeys,
    ListKeys,
    QueuePop(Key),
    QueueLen(Key),
}

/// The reply to a check, a wait or a barrier.
#[derive(Clone, Copy)]
pub(super) enum Status {
    Ready = 0,
    /// Also confirms that a wait is cancelled.
    NotReady = 1,
    /// The client knows no such status. It raises `DistStoreError`, and stays usable.
    Failed = 2,
}

/// The bytes of a reply. A write gets an empty one.
#[derive(Default)]
pub(super) struct Reply(pub(super) Vec<u8>);

struct Fields<R>(R);

impl Query {
    pub(super) fn read(from: impl Read) -> io::Result<Self> {
        let mut fields = Fields(from);
        let [opcode] = fields.array()?;
        Ok(match opcode {
            0 => fields.array::<4>().map(|_magic| Self::Validate)?,
            1 => Self::Set(vec![fields.entry()?]),
            2 => Self::CompareSet {
                key: fields.key()?,
                expected: fields.string()?,
                desired: fields.string()?,
            },
            3 => Self::Get(fields.key()?),
            4 => Self::Add(fields.key()?, fields.number()?),
            5 => Self::Check(fields.list(Fields::key)?),
            6 => Self::Wait(fields.list(Fields::key)?),
            7 => Self::CountKeys,
            8 => Self::Delete(fields.key()?),
            9 => Self::Append(fields.key()?, fields.string()?),
            10 => Self::MultiGet(fields.list(Fields::key)?),
            11 => Self::Set(fields.list(Fields::entry)?),
            12 => Self::CancelWait,
            13 => Self::Ping(fields.array()?),
            14 => Self::QueuePush(fields.key()?, fields.string()?),
            15 => Self::QueuePop(fields.key()?),
            16 => Self::QueueLen(fields.key()?),
            17 => Self::ListKeys,
            18 => Self::Barrier(fields.key()?, fields.number()?),
            _ => return Err(io::Error::new(ErrorKind::InvalidData, format!("opcode {opcode}"))),
        })
    }

    /// Whether the client goes on without a reply.
    pub(super) fn is_write(&self) -> bool {
        matches!(self, Self::Set(..) | Self::Append(..) | Self::QueuePush(..))
    }

    /// Whether its reply is a [`Status`].
    pub(super) fn has_status(&self) -> bool {
        matches!(self, Self::Check(..) | Self::Wait(..) | Self::Barrier(..))
    }
}

impl<R: Read> Fields<R> {
    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn number(&mut self) -> io::Result<i64> {
        self.array().map(i64::from_ne_bytes)
    }

    fn string(&mut self) -> io::Result<Vec<u8>> {
        let len = u64::from_ne_bytes(self.array()?);
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len as usize)?;
        match self.0.by_ref().take(len).read_to_end(&mut bytes)? as u64 == len {
            true => Ok(bytes),
            false => Err(ErrorKind::UnexpectedEof.into()),
        }
    }

    fn key(&mut self) -> io::Result<Key> {
        let key = self.string()?;
        Ok(key.strip_prefix(KEY_PREFIX).unwrap_or(&key).to_vec())
    }

    fn entry(&mut self) -> io::Result<(Key, Value)> {
        Ok((self.key()?, self.string()?))
    }

    fn list<T>(&mut self, item: fn(&mut Self) -> io::Result<T>) -> io::Result<Vec<T>> {
        (0..self.number()?).map(|_| item(self)).collect()
    }
}

impl Reply {
    pub(super) fn number(number: i64) -> Self {
        Self(number.to_ne_bytes().into())
    }

    pub(super) fn with_string(mut self, string: &[u8]) -> rankwire::Result<Self> {
        memory::reserve(&mut self.0, size_of::<u64>() + string.len())?;
        self.0.extend((string.len() as u64).to_ne_bytes());
        self.0.extend_from_slice(string);
        Ok(self)
    }

    pub(super) fn with_key(self, key: &[u8]) -> rankwire::Result<Self> {
        self.with_string(&[KEY_PREFIX, key].concat())
    }
}

impl From<Status> for Reply {
    fn from(status: Status) -> Self {
        Self(vec![status as u8])
    }
}
