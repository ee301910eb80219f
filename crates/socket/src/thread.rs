//! The library's own threads.

use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};
use rankwire_proto::Result;

use crate::os_error;

/// Starts a thread that takes none of the application's signals.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let start = || {
        // A thread inherits its mask, so there is no moment at which it could take one.
        let ours = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = Builder::new().name(name.into()).spawn(run);
        ours.thread_set_mask()?;
        thread
    };
    start().map_err(|error| os_error("start a thread", error))
}
