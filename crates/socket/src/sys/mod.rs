//! System calls that no library wraps as we need them. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

pub(crate) mod fork;
pub(crate) mod info;
pub(crate) mod io;
pub(crate) mod thread;
