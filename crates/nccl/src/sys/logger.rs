//! NCCL's own log.

use std::ffi::{CString, c_int, c_ulong};

use rankwire_socket::sync::ForkSafe;

use super::abi::Logger;

/// `NCCL_INIT | NCCL_NET`
const SUBSYSTEMS: c_ulong = 0x1 | 0x10;

/// Only the net plugin is given one.
static LOGGER: ForkSafe<Option<Logger>> = ForkSafe::new(None);

/// `ncclDebugLogLevel`
#[derive(Clone, Copy)]
pub(crate) enum Level {
    Warn = 2,
    Info = 3,
}

pub(super) fn set_logger(logger: Option<Logger>) {
    LOGGER.with(|current| *current = logger);
}

pub(crate) fn log_to_nccl(level: Level, text: &str) {
    let (Some(logger), Ok(text)) = (LOGGER.with(|logger| *logger), CString::new(text)) else {
        return;
    };
    let subsystems = match level {
        Level::Warn => c_ulong::MAX,
        Level::Info => SUBSYSTEMS,
    };
    // SAFETY: this is NCCL's printf-like logger, and the format takes the one string that follows it.
    unsafe {
        logger(level as c_int, subsystems, c"rankwire".as_ptr(), 0, c"%s".as_ptr(), text.as_ptr())
    };
}
