//! The C interface of rankwire. `include/rankwire.h` is generated from this crate, so the comments
//! on its exported items are written for C programmers.

#![allow(unsafe_code, reason = "this is a binding")]
#![allow(non_camel_case_types, reason = "types have their C names")]
#![allow(clippy::missing_safety_doc, reason = "the top of the header states one contract for all")]

mod argument;
pub mod config;
pub mod diagnosis;
pub mod error;
pub mod group;
mod growable;
mod handle;
pub mod log;
pub mod proxy;
pub mod request;
pub mod select;
pub mod socket;
pub mod store;
pub mod version;
pub mod wait;
