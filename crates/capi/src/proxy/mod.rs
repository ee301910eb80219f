//! The proxy: a service that runs the caller's handler, and its clients.

pub mod client;
pub mod handler;
pub mod service;

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;

use rankwire::proxy::{self, Handle, Op};
use rankwire::{Cause, Error, Result};

use crate::argument::{descriptor, items};

/// An operation: opens a logical connection. The named ones have NCCL's numbers. Init comes first
/// and close last, and any other order is the handler's to judge.
pub const RANKWIRE_OP_INIT: u32 = 1;
/// An operation: sets up what several connections share.
pub const RANKWIRE_OP_SHARED_INIT: u32 = 2;
/// An operation: prepares one end of a transport.
pub const RANKWIRE_OP_SETUP: u32 = 3;
/// An operation: joins it to the other end.
pub const RANKWIRE_OP_CONNECT: u32 = 4;
/// An operation: ends a logical connection. The handler sees it as a release.
pub const RANKWIRE_OP_CLOSE: u32 = 6;
/// An operation: asks for a descriptor.
pub const RANKWIRE_OP_GET_FD: u32 = 9;
/// An operation: hands over a descriptor.
pub const RANKWIRE_OP_QUERY_FD: u32 = 10;
/// An operation: registers memory.
pub const RANKWIRE_OP_REGISTER: u32 = 11;
/// An operation: undoes that.
pub const RANKWIRE_OP_DEREGISTER: u32 = 12;
/// The first number for a library's own operations.
pub const RANKWIRE_OP_FIRST_CUSTOM: u32 = 64;
/// A connection: that of the client's latest init, for calls that do not wait for the init's reply.
pub const RANKWIRE_LATEST_CONNECTION: u64 = 0xffff_ffff_ffff_ffff;
/// The most descriptors in one request or reply.
pub const RANKWIRE_MAX_FDS: usize = 16;

// The header can only be given literals.
const _: () = {
    assert!(RANKWIRE_OP_INIT == Op::INIT.0 && RANKWIRE_OP_SHARED_INIT == Op::SHARED_INIT.0);
    assert!(RANKWIRE_OP_SETUP == Op::SETUP.0 && RANKWIRE_OP_CONNECT == Op::CONNECT.0);
    assert!(RANKWIRE_OP_GET_FD == Op::GET_FD.0 && RANKWIRE_OP_QUERY_FD == Op::QUERY_FD.0);
    assert!(RANKWIRE_OP_REGISTER == Op::REGISTER.0 && RANKWIRE_OP_DEREGISTER == Op::DEREGISTER.0);
    assert!(RANKWIRE_OP_CLOSE == Op::CLOSE.0 && RANKWIRE_OP_FIRST_CUSTOM == Op::FIRST_CUSTOM.0);
    assert!(RANKWIRE_MAX_FDS == proxy::MAX_FDS && RANKWIRE_LATEST_CONNECTION == Handle::LATEST.0);
};

/// What a request or a reply carries. Whoever is given one copies what it keeps, descriptors too.
#[repr(C)]
pub struct rankwire_payload {
    /// At most 64 MiB.
    pub data: *const c_void,
    /// Its length.
    pub bytes: usize,
    /// Descriptors, which pass only between processes of one user, over a Unix socket.
    pub fds: *const c_int,
    /// How many there are.
    pub nfds: usize,
}

impl rankwire_payload {
    /// # Safety
    /// Its pointers are as the header says.
    unsafe fn read(&self) -> Result<(&[u8], Vec<BorrowedFd<'_>>)> {
        if self.nfds > RANKWIRE_MAX_FDS {
            let summary =
                format!("a message has at most {RANKWIRE_MAX_FDS} descriptors, not {}", self.nfds);
            return Err(Error::new(Cause::LimitExceeded, summary));
        }
        // SAFETY: this function's contract.
        unsafe {
            let fds = items(self.fds, self.nfds, "fds")?.iter().map(|&fd| descriptor(fd));
            Ok((items(self.data.cast(), self.bytes, "data")?, fds.collect::<Result<_>>()?))
        }
    }
}
