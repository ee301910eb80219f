//! The one boundary that every call crosses, and the failure that it leaves behind.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rankwire::{Cause, Error, Result};

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

/// This thread's last failure, in full, over several lines; "" if it has had none. The text lasts
/// until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_last_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function, and turns its error or its panic into a status.
pub(crate) fn boundary(body: impl FnOnce() -> Result<()>) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => remember(error),
        Err(panic) => remember(bug(&*panic)),
    }
}

#[cold]
fn remember(error: Error) -> c_int {
    // It is gone already if the thread is exiting. The status still tells the cause.
    let _ = LAST.try_with(|last| last.replace(CString::new(error.to_string()).unwrap_or_default()));
    error.cause.code()
}

#[cold]
fn bug(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
    Error::new(Cause::System, format!("a bug in rankwire: {text}"))
}
