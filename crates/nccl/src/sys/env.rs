//! The env plugin's table.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use super::abi::{EnvV1, Name, Status};
use super::status_of;
use crate::env::{Answers, VARIABLE};

/// NCCL may keep the strings for as long as it runs.
static ANSWERS: OnceLock<Answers> = OnceLock::new();

#[unsafe(export_name = "ncclEnvPlugin_v1")]
static ENV_V1: EnvV1 = EnvV1 { name: Name(c"rankwire".as_ptr()), init, finalize, get_env };

extern "C" fn init(_major: u8, _minor: u8, _patch: u8, _suffix: *const c_char) -> Status {
    status_of(|| {
        let answers = Answers::load()?;
        ANSWERS.get_or_init(|| answers);
        Ok(())
    })
}

extern "C" fn finalize() -> Status {
    Status::Success
}

unsafe extern "C" fn get_env(name: *const c_char) -> *const c_char {
    if name.is_null() {
        return std::ptr::null();
    }
    // SAFETY: NCCL passes a C string. The other values are the environment's own, as without a plugin.
    unsafe {
        match ANSWERS.get() {
            Some(answers) if CStr::from_ptr(name) == VARIABLE => answers.next().as_ptr(),
            _ => nix::libc::getenv(name),
        }
    }
}
