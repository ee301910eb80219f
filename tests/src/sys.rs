//! The calls of the tests that are unsafe.
#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::{ForkResult, Pid};

use crate::lab::on_new_thread;

/// Runs `child` in a forked child, which exits with 0 unless it panics.
///
/// It must not borrow from another thread: in the child, new threads take over their stacks.
pub fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: a test's child uses only glibc's allocator, which survives a fork, and rankwire.
    match unsafe { nix::unistd::fork() }.expect("a fork") {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
            // SAFETY: this only ends the process, without the parent's exit handlers.
            unsafe { libc::_exit(result.is_err().into()) }
        }
    }
}

/// Calls `start` on a thread that has only the standard descriptors. It must use or return no other,
/// and spawn without `fork`, where rankwire's handler would close its own descriptors' numbers.
///
/// Until it executes its program, a child holds its parent's descriptors. Tests share a process, so
/// it would keep another test's port taken after that test had closed it.
pub(crate) fn without_descriptors<T: Send>(start: impl FnOnce() -> T + Send) -> T {
    on_new_thread(|| {
        // SAFETY: this new thread gets a table of its own, so no other loses a descriptor.
        let result =
            unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
        assert_eq!(result, 0, "close_range needs Linux 5.9");
        start()
    })
}

/// A background job, or one under nohup, ignores these signals, and the programs that we start would inherit that.
pub(crate) fn stop_ignoring_terminal_signals() {
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    for signal in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT] {
        // SAFETY: the default action is no handler.
        unsafe { sigaction(signal, &default) }.expect("a signal that can be handled");
    }
}

/// Where any thread can open this descriptor's file again.
pub(crate) fn path_of(descriptor: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd())
}

/// Makes SIGUSR1 interrupt system calls, and SIGPIPE kill the process as it does in a C program.
pub fn expose_to_signals() {
    extern "C" fn ignore(_: i32) {}
    let handlers =
        [(Signal::SIGUSR1, SigHandler::Handler(ignore)), (Signal::SIGPIPE, SigHandler::SigDfl)];
    for (signal, handler) in handlers {
        // SAFETY: the handler does nothing.
        unsafe { sigaction(signal, &SigAction::new(handler, SaFlags::empty(), SigSet::empty())) }
            .expect("a signal that can be handled");
    }
}

/// Zeros that take no memory, however many they are.
pub fn zeros(len: NonZeroUsize) -> &'static [u8] {
    let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
    // SAFETY: the mapping is new, is `len` bytes long, and is never written to or unmapped.
    unsafe {
        let start = mmap_anonymous(None, len, ProtFlags::PROT_READ, flags).expect("address space");
        std::slice::from_raw_parts(start.as_ptr().cast(), len.get())
    }
}

/// Sends SIGUSR1 to one thread of this process, if it still runs.
pub(crate) fn interrupt(thread: i32) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGUSR1) };
}

/// The bytes that `malloc` has handed out and not got back.
pub(crate) fn allocated() -> usize {
    // SAFETY: the call takes no arguments, and locks each arena that it reads.
    let info = unsafe { libc::mallinfo2() };
    info.uordblks + info.hblkhd
}
