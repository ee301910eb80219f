//! The `timeout_ms` of calls that can be polled, and what an event loop waits for.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use rankwire::socket::Deadline;
use rankwire::{Result, Settings};

use crate::argument::{natural, required};

/// As a `timeout_ms`: wait until it is done, or fail with a diagnosis at RANKWIRE_TIMEOUT.
pub const RANKWIRE_WAIT: c_int = -1;

/// For an event loop: call the object's progress function with a timeout of 0 when `fd` is
/// readable or `timeout_ms` has passed, and then ask again.
#[repr(C)]
pub struct rankwire_wakeup {
    /// It stays the library's, and the same for the object's life.
    pub fd: c_int,
    /// As poll(2) takes it: -1 is never.
    pub timeout_ms: c_int,
}

/// `None` for [`RANKWIRE_WAIT`].
pub(crate) fn patience(timeout_ms: c_int) -> Result<Option<Duration>> {
    let polled = (timeout_ms != RANKWIRE_WAIT).then(|| natural(timeout_ms, "timeout_ms"));
    Ok(polled.transpose()?.map(|ms| Duration::from_millis(ms.into())))
}

/// The end of a wait of `patience`, under the cancel flag of `settings`.
pub(crate) fn pause(settings: &Settings, patience: Duration) -> Deadline {
    settings.cancel().into_iter().fold(Deadline::after(patience), Deadline::or_cancel)
}

pub(crate) fn write_wakeup(
    wakeup: Option<&mut rankwire_wakeup>,
    fd: BorrowedFd,
    due: Option<Instant>,
) -> Result<()> {
    // Rounded up, or a loop would spin through the last millisecond.
    let ms =
        due.map(|due| due.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000));
    let timeout_ms = ms.map_or(-1, |ms| ms.try_into().unwrap_or(c_int::MAX));
    *required(wakeup, "wakeup")? = rankwire_wakeup { fd: fd.as_raw_fd(), timeout_ms };
    Ok(())
}
