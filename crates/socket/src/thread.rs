//! The library's own threads.

use nix::sys::signal::{SigSet, SigmaskHow};
use rankwire_proto::{Cause, Error, Result};

use crate::os_error;
pub use crate::sys::thread::{JoinHandle, beside};

/// Starts a thread that takes none of the application's signals. It works in a forked child too.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle> {
    let start = || {
        // A thread inherits its mask, so there is no moment at which it could take one.
        let ours = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = JoinHandle::spawn(name, run);
        // A mask that the kernel has just given out cannot be refused, and the thread is running.
        let _ = ours.thread_set_mask();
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
