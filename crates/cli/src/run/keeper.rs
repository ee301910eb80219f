//! The command's parent, which outlives a SIGKILL of `rankwire run` to kill what is left.
//!
//! It adopts the command's orphans, so even those in sessions of their own stay below it, as
//! torchrun's workers do. It has a session of its own, so a signal to our group passes it by.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use nix::unistd::{Pid, getpid, setsid};
use rankwire::Result;
use rankwire::socket::os_error;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ending::Ending;
use super::environment::Variables;
use super::processes::signal_descendants;
use super::sys::{self, Helper, Inheritance};

/// How often it looks again for processes that were born while it killed their parents.
const SWEEP_EVERY: Duration = Duration::from_millis(50);
/// A process that outlasts this many sweeps is stuck in a driver, or is not ours to kill.
const MOST_SWEEPS: usize = 200;

/// Our handle to the keeper. Dropping it kills a command that still runs, and leaves its orphans be.
pub(super) struct Keeper(Helper);

/// The keeper's own state.
struct Custody {
    socket: UnixStream,
    signals: SignalFd,
    wrapper: Pid,
    command: Pid,
    /// Whether we have reaped the command, so that its pid may be another's.
    has_ended: bool,
    has_terminal: bool,
    has_stopped_wrapper: bool,
}

impl Keeper {
    /// Starts a keeper, which waits for [`launch`](Self::launch).
    pub(super) fn start(command: &[OsString]) -> Result<Self> {
        let (wrapper, inheritance) = (getpid(), Inheritance::take());
        let helper =
            Helper::start(c"rw-keeper", |socket| serve(socket, wrapper, command, inheritance));
        helper.map(Self).map_err(|error| os_error("start a process", error))
    }

    /// Starts the command with these variables added.
    pub(super) fn launch(&self, variables: &Variables) -> Result<Pid, Ending> {
        let started = send(&self.0.socket, variables).and_then(|()| receive(&self.0.socket));
        started.unwrap_or_else(|error| Err(Ending::not_started(&error))).map(Pid::from_raw)
    }

    /// Readable when the command has ended, and after that when nothing is left below the keeper.
    pub(super) fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.socket.as_fd()
    }

    /// Waits for the command's end. If the keeper was killed, the kernel has killed the command.
    pub(super) fn ending(&self) -> Ending {
        receive(&self.0.socket).unwrap_or(Ending::Killed(Signal::SIGKILL as i32))
    }

    pub(super) fn pid(&self) -> Pid {
        self.0.pid
    }

    /// Signals the command and all that it has started.
    pub(super) fn signal_all(&self, signal: Signal) {
        signal_descendants(self.0.pid, signal);
    }

    /// Has the keeper do what it would if we had died, and waits until it has.
    pub(super) fn kill_all(&self) {
        // Either call fails only if the keeper has gone already.
        let _ = self.0.socket.shutdown(Shutdown::Write);
        let _ = (&self.0.socket).read_to_end(&mut Vec::new());
    }
}

fn serve(
    socket: UnixStream,
    wrapper: Pid,
    words: &[OsString],
    inheritance: Inheritance,
) -> io::Result<()> {
    let (signals, has_terminal) = (sys::catch_signals()?, File::open("/dev/tty").is_ok());
    // Some sandboxes have no such call. The keeper then loses sight of orphans only.
    let _ = prctl::set_child_subreaper(true);
    let command = match sys::spawn(words, &receive(&socket)?, inheritance) {
        Ok(pid) => pid,
        Err(error) => return send(&socket, &Err::<i32, _>(Ending::not_started(&error))),
    };
    let mut custody = Custody {
        socket,
        signals,
        wrapper,
        command,
        has_ended: false,
        has_terminal,
        has_stopped_wrapper: false,
    };
    // An error here is the wrapper's death as well, or leaves us unable to see it.
    if !custody.keep().is_ok_and(|is_empty| is_empty) {
        custody.sweep();
    }
    Ok(())
}

impl Custody {
    /// Returns `true` once no process is left below us, and `false` if the wrapper goes first.
    fn keep(&mut self) -> io::Result<bool> {
        // Not before now, as the command has to be born in the wrapper's group.
        setsid()?;
        send(&self.socket, &Ok::<_, Ending>(self.command.as_raw()))?;
        while self.reap()? {
            if sys::wait_readable(&[self.socket.as_fd(), self.signals.as_fd()], None)?[0] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn sweep(&mut self) {
        // Finding descendants means reading all of /proc, and many commands have none.
        if !self.has_ended {
            sys::send(self.command, Signal::SIGKILL as i32);
        }
        for _ in 0..MOST_SWEEPS {
            std::thread::sleep(SWEEP_EVERY);
            if self.reap().is_ok_and(|any_left| !any_left) {
                return;
            }
            signal_descendants(getpid(), Signal::SIGKILL);
        }
    }

    /// Takes the news of our children. Returns whether any is left.
    fn reap(&mut self) -> io::Result<bool> {
        while self.signals.read_signal()?.is_some() {}
        loop {
            match sys::next_child_change() {
                Ok(Some((pid, status))) if pid == self.command && !self.has_ended => {
                    self.report(status)
                }
                Ok(Some(_)) => {}
                Ok(None) => return Ok(true),
                Err(_) => return Ok(false),
            }
        }
    }

    /// A shell watches the wrapper, so the wrapper stops and goes on with the command.
    fn report(&mut self, status: ExitStatus) {
        // With no terminal, a SIGSTOP is a profiler's or an operator's, and meant for the command alone.
        let stops = status
            .stopped_signal()
            .is_some_and(|signal| self.has_terminal || signal != Signal::SIGSTOP as i32);
        let was_stopped = std::mem::replace(&mut self.has_stopped_wrapper, stops);
        if (stops || was_stopped) && nix::unistd::getppid() == self.wrapper {
            sys::send(self.wrapper, if stops { Signal::SIGSTOP } else { Signal::SIGCONT } as i32);
        }
        let ending = match (status.code(), status.signal()) {
            (Some(code), _) => Ending::Exited(code as u8),
            (_, Some(signal)) => Ending::Killed(signal),
            _ => return,
        };
        self.has_ended = true;
        // If the wrapper has died, we see that next.
        let _ = send(&self.socket, &ending);
    }
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    socket.write_all(&[&body.len().to_ne_bytes(), &body[..]].concat())
}

fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let mut len = [0; size_of::<usize>()];
    socket.read_exact(&mut len)?;
    let mut body = vec![0; usize::from_ne_bytes(len)];
    socket.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}
