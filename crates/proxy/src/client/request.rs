//! What a caller asks for.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use bytes::Bytes;

use crate::{Handle, Op};

/// One call to a proxy. Its bytes and descriptors are copied when it is started.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub(super) handle: Handle,
    pub(super) label: Label,
    pub(super) bytes: &'a [u8],
    /// The owner of `bytes`, if they need no copy.
    pub(super) shared: Option<&'a Bytes>,
    pub(super) fds: &'a [BorrowedFd<'a>],
    pub(super) timeout: Option<Duration>,
    pub(super) warns: bool,
}

/// An operation, and what errors call it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Label {
    pub(super) op: Op,
    name: Option<&'static str>,
}

impl<'a> Request<'a> {
    /// Asks for `op` on a logical connection.
    pub fn new(handle: Handle, op: Op, bytes: &'a [u8]) -> Self {
        Self {
            handle,
            label: Label { op, name: None },
            bytes,
            shared: None,
            fds: &[],
            timeout: None,
            warns: true,
        }
    }

    /// Like [`new`](Self::new), but a call with many bytes shares them and makes no copy.
    pub fn sharing(handle: Handle, op: Op, bytes: &'a Bytes) -> Self {
        Self { shared: Some(bytes), ..Self::new(handle, op, bytes) }
    }

    /// Opens a logical connection. The reply has its handle, and the handler's own bytes.
    pub fn init(bytes: &'a [u8]) -> Self {
        Self::new(Handle::default(), Op::INIT, bytes)
    }

    /// Closes a logical connection. It is answered once the connection's earlier calls have
    /// finished and the handler has released it.
    pub fn close(handle: Handle) -> Self {
        Self::new(handle, Op::CLOSE, &[])
    }

    /// Passes copies of descriptors, to a process of this user on this host.
    #[must_use]
    pub fn with_fds(self, fds: &'a [BorrowedFd<'a>]) -> Self {
        Self { fds, ..self }
    }

    /// Sets a time limit in place of the client's. [`Duration::MAX`] means none.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets what errors call the operation, in place of its number.
    #[must_use]
    pub fn named(self, name: &'static str) -> Self {
        Self { label: Label { name: Some(name), ..self.label }, ..self }
    }

    /// For a call that is meant to take long. Any other logs a warning after 10 s.
    #[must_use]
    pub fn without_warnings(self) -> Self {
        Self { warns: false, ..self }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            Some(name) => f.write_str(name),
            None => self.op.fmt(f),
        }
    }
}
