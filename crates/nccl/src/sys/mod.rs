//! The boundary with NCCL: its C tables, its memory and its logger.
#![allow(unsafe_code)]

mod abi;
mod env;
mod logger;
mod memory;
mod net;
mod tables;

use std::panic::{AssertUnwindSafe, catch_unwind};

use rankwire_proto::{Cause, Error, Result};

use self::abi::Status;
pub(crate) use self::logger::{Level, log_to_nccl};
pub(crate) use self::memory::copy_in_order;
use crate::log;

/// Turns a panic into an error.
pub(crate) fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        Err(Error::new(Cause::System, "rankwire's NCCL plugin has met a bug of its own")
            .with_advice("report it, with the panic's message from stderr"))
    })
}

/// Runs the body of a call from NCCL. A failure is logged, and no panic gets out.
fn status_of(work: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = without_panic(work) else { return Status::Success };
    let _ = catch_unwind(AssertUnwindSafe(|| log::failure(&error)));
    match error.cause {
        Cause::InvalidArgument | Cause::LimitExceeded => Status::InvalidArgument,
        Cause::BadSetting
        | Cause::NoInterface
        | Cause::SettingsMismatch
        | Cause::CallMismatch
        | Cause::WrongJob
        | Cause::WrongVersion => Status::InvalidUsage,
        Cause::System
        | Cause::FdsExhausted
        | Cause::PortsExhausted
        | Cause::PortInUse
        | Cause::PortHijacked => Status::SystemError,
        _ => Status::RemoteError,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(status_of(|| panic!("on purpose")), Status::SystemError);
    }
}
