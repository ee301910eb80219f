//! The crate's unsafe code.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use rankwire_proto::group::{Buffer, Lent};
use rankwire_proto::{Result, group::Node, group::RequestId};

use crate::engine::Engine;

/// A blocking call's slice, which the sockets read and write in place.
struct Borrowed {
    bytes: NonNull<[u8]>,
    writable: bool,
}

// SAFETY: it stands for a `&mut [u8]` or a `&[u8]`, and both are `Send`.
unsafe impl Send for Borrowed {}

impl Lent for Borrowed {
    fn bytes(&self) -> &[u8] {
        // SAFETY: `call_with` keeps the slice borrowed for as long as the node holds this.
        unsafe { self.bytes.as_ref() }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and a writable one was made from an exclusive borrow.
        if self.writable { unsafe { self.bytes.as_mut() } } else { &mut [] }
    }
}

/// What a blocking call lends.
pub(crate) enum Slice<'a> {
    Shared(&'a [u8]),
    Exclusive(&'a mut [u8]),
}

/// Makes a blocking call on the caller's own memory. Returns the sender and length of a message.
///
/// `start` must give the buffer to the request that it returns, or drop it. [`Engine::call`] ends
/// or withdraws that request before it returns or unwinds, and either makes the node let go.
pub(crate) fn call_with(
    engine: &Engine,
    slice: Slice,
    start: impl FnOnce(&mut Node, Buffer) -> Result<Option<RequestId>>,
) -> Result<(u32, usize)> {
    let borrowed = match slice {
        Slice::Shared(bytes) => Borrowed { bytes: bytes.into(), writable: false },
        Slice::Exclusive(bytes) => Borrowed { bytes: bytes.into(), writable: true },
    };
    let outcome = engine.call(|node| start(node, Buffer::Lent(Box::new(borrowed))))?;
    Ok((outcome.from, outcome.len))
}

/// Has a normal exit call `function`, as does unloading this library.
#[cfg(feature = "log")]
pub(crate) fn at_exit(function: extern "C" fn()) {
    // SAFETY: the function takes nothing, and the C library calls it before its code is unloaded.
    unsafe { nix::libc::atexit(function) };
}
