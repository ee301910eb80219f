//! Where the log goes, and which release this is.

use std::ffi::{c_char, c_int, c_void};

use rankwire::log::{Sink, set_sink};

use crate::argument::Context;
use crate::diagnosis::c_text;
use crate::error::boundary;

/// Something failed, and no call could return that.
pub const RANKWIRE_LOG_ERROR: c_int = 1;
/// A long wait, or a fault that was worked around.
pub const RANKWIRE_LOG_WARN: c_int = 2;
/// Listeners, links and joins.
pub const RANKWIRE_LOG_INFO: c_int = 3;
/// Single attempts.
pub const RANKWIRE_LOG_DEBUG: c_int = 4;
/// Everything.
pub const RANKWIRE_LOG_TRACE: c_int = 5;

/// Takes one message, which may have several lines. It runs on a thread of the library's, one
/// message at a time, and must call nothing in this library. If it falls 1 MiB behind, messages are
/// counted and dropped.
pub type rankwire_log_callback =
    Option<unsafe extern "C" fn(context: *mut c_void, level: c_int, message: *const c_char)>;

/// Sends the process's log to `callback`, or with NULL to stderr. The setting RANKWIRE_LOG says
/// what is logged. Once this returns, the old callback is not running and will not run again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_set_log_callback(
    callback: rankwire_log_callback,
    context: *mut c_void,
) -> c_int {
    let context = Context::new(context);
    boundary(|| {
        set_sink(callback.map(|callback| -> Sink {
            // SAFETY: the caller gave the callback for this, and the text outlives the call.
            Box::new(move |level, text| unsafe {
                callback(context.get(), level as c_int, c_text(text).as_ptr())
            })
        }));
        Ok(())
    })
}
