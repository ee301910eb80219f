//! Structs that a caller fills in, and that later versions may add fields to.
//!
//! The header's macros pass `sizeof` the struct to a `_sized` function, so the library knows which
//! fields the caller was compiled with. The function without that suffix is what programs from before
//! the macros link to, and it takes the struct's first layout for ever.

use std::mem::MaybeUninit;

use rankwire::{Error, Result};

use crate::argument::{items, required};
use crate::proxy::client::rankwire_proxy_request;
use crate::proxy::handler::rankwire_handler;
use crate::socket::rankwire_socket_options;

/// # Safety
/// Zero bytes are a valid value of every field.
pub(crate) unsafe trait Growable {
    /// The struct's size in version 0.1. New fields go after it and leave no padding, and zero is
    /// their default.
    const FIRST_SIZE: usize;
}

// SAFETY: it has only numbers.
unsafe impl Growable for rankwire_socket_options {
    const FIRST_SIZE: usize = 16;
}

// SAFETY: it has only pointers and optional functions.
unsafe impl Growable for rankwire_handler {
    const FIRST_SIZE: usize = 32;
}

// SAFETY: it has only numbers and pointers.
unsafe impl Growable for rankwire_proxy_request {
    const FIRST_SIZE: usize = 56;
}

/// Copies a caller's struct of `size` bytes. Fields that the caller's header lacks become zero. Those
/// that this library lacks must be zero, since ignoring one could change what the caller meant.
///
/// # Safety
/// Unless it is NULL, `given` points to `size` bytes, which start with the first fields of a `T`.
pub(crate) unsafe fn read<T: Growable>(given: *const T, size: usize, name: &str) -> Result<T> {
    let given = required((!given.is_null()).then_some(given.cast::<u8>()), name)?;
    if size < T::FIRST_SIZE {
        let least = T::FIRST_SIZE;
        return Err(Error::invalid(format!("{name} has {size} bytes, and the least is {least}")));
    }
    let known = size.min(size_of::<T>());
    // SAFETY: this function's contract.
    let unknown = unsafe { items(given.add(known), size - known, name) }?;
    if unknown.iter().any(|&byte| byte != 0) {
        return Err(Error::invalid(format!("{name} sets a field that this library does not have"))
            .with_advice("run with the version of librankwire that the program was built with"));
    }
    let mut copy = MaybeUninit::<T>::zeroed();
    // SAFETY: both have `known` bytes, and the rest is zero, which `Growable` allows.
    unsafe {
        copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(given, known);
        Ok(copy.assume_init())
    }
}
