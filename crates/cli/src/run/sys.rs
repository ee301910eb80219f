//! The calls on processes and signals that need `unsafe`.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid};

/// A fork of this process, and our end of a socket to it. Dropping it kills the fork.
pub(super) struct Helper {
    pub(super) pid: Pid,
    pub(super) socket: UnixStream,
}

/// What this process was started with, and the command must be too.
#[derive(Clone, Copy)]
pub(super) struct Inheritance {
    mask: SigSet,
    sigchld: SigHandler,
}

impl Helper {
    /// Runs `serve` in a fork, with all signals blocked. Call it before a join.
    pub(super) fn start(
        name: &CStr,
        serve: impl FnOnce(UnixStream) -> io::Result<()>,
    ) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        // SAFETY: the only other thread that can exist is the log's. The child never logs, and libc
        // keeps its allocator usable across a fork.
        let forked = unsafe { fork() };
        if let Ok(ForkResult::Child) = forked {
            drop(ours);
            super::processes::rename(name);
            let served = catch_unwind(AssertUnwindSafe(|| serve(theirs)));
            // SAFETY: it takes no pointer. The parent's exit handlers and buffers must not run twice.
            unsafe { libc::_exit(i32::from(!matches!(served, Ok(Ok(()))))) }
        }
        mask.thread_set_mask()?;
        match forked? {
            ForkResult::Parent { child } => Ok(Self { pid: child, socket: ours }),
            ForkResult::Child => unreachable!("the child has exited"),
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // Only we reap it, so its number is still its own.
        let _ = kill(self.pid, Signal::SIGKILL).and_then(|()| waitpid(self.pid, None));
    }
}

impl Inheritance {
    /// Also stops ignoring SIGCHLD, which would have the kernel discard our children's statuses.
    pub(super) fn take() -> Self {
        // SAFETY: the default action is no handler.
        let sigchld = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) };
        Self {
            mask: SigSet::thread_get_mask().unwrap_or_else(|_| SigSet::empty()),
            sigchld: sigchld.unwrap_or(SigHandler::SigDfl),
        }
    }
}

/// `words` as a command that starts with the signal state which this process started with.
pub(super) fn command(words: &[OsString], inheritance: Inheritance) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    let restore = move || {
        // SAFETY: exec follows, so no handler will run. Python ignores SIGXFSZ for its own sake.
        unsafe {
            signal(Signal::SIGCHLD, inheritance.sigchld)?;
            signal(Signal::SIGXFSZ, SigHandler::SigDfl)?;
        }
        Ok(inheritance.mask.thread_set_mask()?)
    };
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(restore) };
    command
}

/// Has the kernel kill `command` if the process that spawns it dies.
pub(super) fn tie_to_this_process(command: &mut Command) {
    let parent = getpid();
    let tie = move || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() == parent { Ok(()) } else { Err(Errno::ESRCH.into()) }
    };
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(tie) };
}

/// The next change of any child, if one is waiting. nix's own call fails on a real-time signal.
pub(super) fn next_child_change() -> nix::Result<Option<(Pid, ExitStatus)>> {
    let (mut status, flags) = (0, libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED);
    // SAFETY: `status` outlives the call.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &raw mut status, flags) })?;
    Ok((pid != 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status))))
}

/// Blocks every signal in this thread, and gives the descriptor from which to read them.
pub(super) fn catch_signals() -> nix::Result<SignalFd> {
    SigSet::all().thread_block()?;
    SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
}

/// Sends a signal by its number, which may be a real-time one's. The process may have ended.
pub(super) fn send(pid: Pid, signal: i32) {
    // SAFETY: it takes no pointer.
    unsafe { libc::kill(pid.as_raw(), signal) };
}

/// Kills this process with `signal`, and leaves no core file to overwrite the command's.
pub(super) fn die_of(signal: i32) {
    let _ = prctl::set_dumpable(false);
    let mut others = *SigSet::all().as_ref();
    // SAFETY: the default action is no handler, and `others` is an initialised set.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::sigdelset(&raw mut others, signal);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const others, std::ptr::null_mut());
        libc::raise(signal);
    }
}

/// Keeps glibc from mapping a heap for each thread, which costs more than our threads' work does.
pub(super) fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Sleeps until one of `fds` is readable or closed, or for `timeout`. Says which of them are.
pub(super) fn wait_readable(
    fds: &[BorrowedFd],
    timeout: Option<Duration>,
) -> nix::Result<Vec<bool>> {
    let mut fds: Vec<_> = fds.iter().map(|&fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let millis = timeout.map(|timeout| timeout.as_nanos().div_ceil(1_000_000));
    let timeout = millis.map_or(PollTimeout::NONE, |ms| ms.try_into().unwrap_or(PollTimeout::MAX));
    match poll(&mut fds, timeout) {
        Ok(_) | Err(Errno::EINTR) => Ok(fds.iter().map(|fd| fd.any() == Some(true)).collect()),
        Err(errno) => Err(errno),
    }
}
