//! The calls on processes and signals that need `unsafe`.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::{CStr, CString, OsString};
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, clone};
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid};

use super::environment::Variables;
use super::processes;

/// Far more than execvp needs for a path. Pages that are never touched cost nothing.
const CHILD_STACK: usize = 256 << 10;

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
        let command_line = processes::command_line();
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        // SAFETY: the only other thread that can exist is the log's. The child never logs, and libc
        // keeps its allocator usable across a fork.
        let forked = unsafe { fork() };
        if let Ok(ForkResult::Child) = forked {
            drop(ours);
            rename(name, command_line);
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

    /// Call it only just before an exec. Rust ignores SIGPIPE for its own sake, and Python SIGXFSZ.
    fn restore(self) -> nix::Result<()> {
        // SAFETY: exec follows, so no handler will run.
        unsafe {
            signal(Signal::SIGCHLD, self.sigchld)?;
            signal(Signal::SIGPIPE, SigHandler::SigDfl)?;
            signal(Signal::SIGXFSZ, SigHandler::SigDfl)?;
        }
        self.mask.thread_set_mask()
    }
}

/// Gives a helper another name and command line, so that `pkill -f rankwire` passes it by.
fn rename(name: &CStr, command_line: Range<usize>) {
    // Where a sandbox forbids this or hides the command line, the old name does little harm.
    let _ = prctl::set_name(name);
    if command_line.is_empty() {
        return;
    }
    let start = std::ptr::with_exposed_provenance_mut::<u8>(command_line.start);
    // SAFETY: the kernel put the arguments there, at the top of the first stack, which is writable
    // and never unmapped. A helper has one thread, and works on its own copy of them.
    let bytes = unsafe { std::slice::from_raw_parts_mut(start, command_line.len()) };
    let shown = name.count_bytes().min(bytes.len() - 1);
    bytes.fill(0);
    bytes[..shown].copy_from_slice(&name.to_bytes()[..shown]);
}

/// `words` as a command that starts with the signal state which this process started with.
pub(super) fn command(words: &[OsString], inheritance: Inheritance) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(move || Ok(inheritance.restore()?)) };
    command
}

/// Starts `words` with `variables` added, as a child that the kernel kills if this process dies.
/// Only a [`Helper`] may call it, since that has one thread and all signals blocked.
///
/// The child borrows our memory until its exec, as in `posix_spawn`, which cannot set a death
/// signal. `Command` would fork, and so copy an address space only to throw it away.
pub(super) fn spawn(
    words: &[OsString],
    variables: &Variables,
    inheritance: Inheritance,
) -> io::Result<Pid> {
    for (name, value) in variables {
        // SAFETY: a helper has no other thread.
        unsafe { std::env::set_var(name, value) };
    }
    let words = words.iter().map(|word| CString::new(word.as_bytes()));
    let words = words.collect::<Result<Vec<_>, _>>()?;
    let argv: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    let parent = getpid();
    let exec = || -> nix::Result<Infallible> {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() != parent {
            return Err(Errno::ESRCH);
        }
        inheritance.restore()?;
        // SAFETY: `argv` is C strings that outlive the call, and then a null.
        unsafe { libc::execvp(argv[0], argv.as_ptr()) };
        Err(Errno::last())
    };
    let failure = AtomicI32::new(0);
    let child = Box::new(|| {
        let Err(errno) = exec();
        failure.store(errno as i32, Relaxed);
        127
    });
    // For a script with no `#!`, execvp copies the arguments' pointers to the stack.
    let mut stack = vec![0; CHILD_STACK + size_of_val(&argv[..])];
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // SAFETY: our only thread sleeps until the child has left our memory, and the child makes only
    // system calls, on a stack that has room for them.
    let pid = unsafe { clone(child, &mut stack, flags, Some(libc::SIGCHLD)) }?;
    match failure.load(Relaxed) {
        0 => Ok(pid),
        errno => {
            waitpid(pid, None)?;
            Err(io::Error::from_raw_os_error(errno))
        }
    }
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
