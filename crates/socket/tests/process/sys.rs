//! The calls of these tests that are unsafe.
#![allow(unsafe_code)]

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::{ForkResult, Pid};

/// Runs `child` in a forked child, which exits with 0 unless it panics.
pub(crate) fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: the child uses only glibc's allocator, which survives a fork, and this crate.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            // A child that hangs is killed, which fails its test.
            nix::unistd::alarm::set(30);
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
            // SAFETY: this only ends the process, without the parent's exit handlers.
            unsafe { libc::_exit(result.is_err().into()) }
        }
    }
}

/// Makes SIGUSR1 interrupt system calls, and SIGPIPE kill the process as it does in a C program.
pub(crate) fn expose_to_signals() {
    extern "C" fn ignore(_: i32) {}
    let handlers =
        [(Signal::SIGUSR1, SigHandler::Handler(ignore)), (Signal::SIGPIPE, SigHandler::SigDfl)];
    for (signal, handler) in handlers {
        // SAFETY: the handler does nothing.
        unsafe { sigaction(signal, &SigAction::new(handler, SaFlags::empty(), SigSet::empty())) }
            .unwrap();
    }
}
