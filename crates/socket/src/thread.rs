//! The library's own threads.

use std::io;

use nix::sys::signal::{SigSet, SigmaskHow};
use rankwire_proto::{Cause, Error, Result};

use crate::os_error;
pub use crate::sys::thread::JoinHandle;

/// Starts a thread that takes none of the application's signals. It works in a forked child too.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle> {
    start_with(|| JoinHandle::spawn(name, run))
}

/// Calls `start`, which starts a thread by other means, so that the thread takes no signals.
pub fn start_with<T>(start: impl FnOnce() -> io::Result<T>) -> Result<T> {
    let start = || {
        // A thread inherits its mask, so there is no moment at which it could take one.
        let ours = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = start();
        ours.thread_set_mask()?;
        thread
    };
    start().map_err(|error| match error.raw_os_error() {
        Some(libc::EAGAIN | libc::ENOMEM) => {
            Error::new(Cause::LimitExceeded, "cannot start a thread")
                .with_likely("the process is at its limit of memory or of threads")
                .with_advice("look at `ulimit -v`, `ulimit -u` and the container's pids.max")
        }
        _ => os_error("start a thread", error),
    })
}
