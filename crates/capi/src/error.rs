//! The one boundary that every call crosses, and the failure that it leaves behind.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rankwire::socket::sync::ForkSafe;
use rankwire::{Cause, Error, Result};

use crate::diagnosis::{Exported, c_text, rankwire_diagnosis};

thread_local! {
    static LAST: RefCell<Option<Box<Failure>>> = const { RefCell::new(None) };
}

struct Failure {
    error: Error,
    exported: Exported,
}

/// This thread's last failure, in full, over several lines; "" if it has had none. The text lasts
/// until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_last_error() -> *const c_char {
    read_last(|last| last.exported.view.message).unwrap_or(c"".as_ptr())
}

/// This thread's last failure as data, or NULL if it has had none. It lasts until the thread's
/// next failure.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_last_diagnosis() -> *const rankwire_diagnosis {
    read_last(|last| &raw const last.exported.view).unwrap_or_default()
}

/// The name of a status, such as "no-answer": "ok" for 0, and "unknown" for what is no cause.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_cause_name(status: c_int) -> *const c_char {
    static NAMES: ForkSafe<BTreeMap<c_int, CString>> = ForkSafe::new(BTreeMap::new());
    match Cause::from_code(status) {
        Some(cause) => {
            NAMES.with(|names| names.entry(status).or_insert_with(|| c_text(cause.name())).as_ptr())
        }
        None if status == 0 => c"ok".as_ptr(),
        None => c"unknown".as_ptr(),
    }
}

/// Runs the body of an exported function, and turns its error or its panic into a status.
pub(crate) fn boundary(body: impl FnOnce() -> Result<()>) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => remember(error),
        Err(panic) => remember(bug(&*panic)),
    }
}

pub(crate) fn last_error() -> Option<Error> {
    read_last(|last| last.error.clone())
}

fn read_last<T>(read: impl FnOnce(&Failure) -> T) -> Option<T> {
    LAST.try_with(|last| last.borrow().as_deref().map(read)).ok()?
}

#[cold]
fn remember(error: Error) -> c_int {
    let status = error.cause.code();
    let failure = Box::new(Failure { exported: Exported::new(&error), error });
    // It is gone already if the thread is exiting. The status still tells the cause.
    let _ = LAST.try_with(|last| last.replace(Some(failure)));
    status
}

#[cold]
fn bug(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
    Error::new(Cause::System, format!("a bug in rankwire: {text}"))
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(boundary(|| panic!("index {} is\0 out", 7)), Cause::System.code());
        // SAFETY: the text ends in a NUL, and this thread fails no more.
        let text = unsafe { CStr::from_ptr(rankwire_last_error()) }.to_string_lossy();
        assert!(text.starts_with("a bug in rankwire: index 7 is"), "{text}");
        assert!(text.ends_with("out [system]"), "{text}");
    }
}
