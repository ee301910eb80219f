//! Checks on what a C caller passes.

use std::ffi::{c_int, c_void};

use rankwire::limits::MAX_MESSAGE;
use rankwire::{Cause, Error, Result};

/// A pointer argument that must not be NULL.
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Error::invalid(format!("{name} is NULL")))
}

/// An `int` that must not be negative.
pub(crate) fn natural(value: c_int, name: &str) -> Result<u32> {
    value.try_into().map_err(|_| Error::invalid(format!("{name} is {value}, which is negative")))
}

/// Writes an output that the caller may have passed as NULL.
pub(crate) fn write_if_wanted<T>(output: Option<&mut T>, value: T) {
    if let Some(output) = output {
        *output = value;
    }
}

/// The caller's memory, used in place.
pub(crate) struct Memory {
    start: *mut u8,
    len: usize,
}

// SAFETY: whoever made it lent the memory to one call or request, on whichever thread that runs.
unsafe impl Send for Memory {}

impl Memory {
    /// # Safety
    /// Unless it is NULL, `start` points to `len` bytes that nothing else changes while this lives.
    /// If `as_mut` is called they are writable, and nothing else reads them either.
    pub(crate) unsafe fn new(start: *const c_void, len: usize, name: &str) -> Result<Self> {
        if len as u64 > MAX_MESSAGE {
            let summary = format!("{name} has {len} bytes, and the limit is {MAX_MESSAGE}");
            return Err(Error::new(Cause::LimitExceeded, summary));
        }
        match (len, start.is_null()) {
            (0, _) => Ok(Self { start: std::ptr::dangling_mut(), len }),
            (_, true) => Err(Error::invalid(format!("{name} is NULL, with {len} bytes"))),
            (_, false) => Ok(Self { start: start.cast_mut().cast(), len }),
        }
    }

    /// Fills it from `source`, which is as long and may overlap it.
    pub(crate) fn copy_from(&mut self, source: &Self) {
        // SAFETY: both are valid for their lengths by the contract of `new`.
        unsafe { self.start.copy_from(source.start, source.len.min(self.len)) }
    }
}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the contract of `new`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the contract of `new`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}
