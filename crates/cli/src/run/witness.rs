//! Tells a signal that was sent to us alone from one that the command has had too.
//!
//! A terminal, mpirun and Slurm signal a whole process group or step, and nothing in a signal says
//! so. Passing such a signal on would deliver it twice, and a second SIGINT or SIGTERM often cuts a
//! checkpoint short. So an idle process sits in our group: what it gets, the command has got too.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::signalfd::{SignalFd, siginfo};
use rankwire::Result;
use rankwire::socket::os_error;

use super::sys::{self, Helper};

/// How far apart a sender that goes through a list of processes may reach the two of us.
const SPREAD: Duration = Duration::from_millis(30);
/// A witness that takes this long is stopped, and is asked no more.
const PATIENCE: Duration = Duration::from_secs(2);
/// How many signals it remembers that it was not asked about.
const REMEMBERED: usize = 64;

/// A signal's number and its sender.
type Sighting = [u8; 8];

pub(super) struct Witness(Option<Helper>);

impl Witness {
    pub(super) fn start() -> Result<Self> {
        let start = || {
            let helper = Helper::start(c"rw-witness", serve)?;
            helper.socket.set_read_timeout(Some(PATIENCE))?;
            io::Result::Ok(Self(Some(helper)))
        };
        start().map_err(|error| os_error("start a process", error))
    }

    /// Whether the same sender has sent the witness this signal too.
    pub(super) fn has_seen(&mut self, signal: &siginfo) -> bool {
        let Some(Helper { socket, .. }) = &mut self.0 else { return false };
        let mut answer = [0];
        if socket
            .write_all(&sighting(signal))
            .and_then(|()| socket.read_exact(&mut answer))
            .is_err()
        {
            self.0 = None;
        }
        answer == [1]
    }
}

fn sighting(signal: &siginfo) -> Sighting {
    (u64::from(signal.ssi_signo) << 32 | u64::from(signal.ssi_pid)).to_ne_bytes()
}

/// It reads signals as they come, since a SIGCONT erases a stop signal that is still pending.
fn serve(mut socket: UnixStream) -> io::Result<()> {
    let (signals, mut seen) = (sys::catch_signals()?, VecDeque::new());
    loop {
        let ready = sys::wait_readable(&[socket.as_fd(), signals.as_fd()], None)?;
        note(&signals, &mut seen)?;
        if !ready[0] {
            continue;
        }
        let (mut asked, until) = (Sighting::default(), Instant::now() + SPREAD);
        socket.read_exact(&mut asked)?;
        while !seen.contains(&asked)
            && let Some(left) = until.checked_duration_since(Instant::now())
        {
            sys::wait_readable(&[signals.as_fd()], Some(left))?;
            note(&signals, &mut seen)?;
        }
        let found = seen.iter().position(|&sighting| sighting == asked);
        socket.write_all(&[found.and_then(|at| seen.remove(at)).is_some().into()])?;
    }
}

fn note(signals: &SignalFd, seen: &mut VecDeque<Sighting>) -> io::Result<()> {
    while let Some(signal) = signals.read_signal()? {
        seen.push_front(sighting(&signal));
        seen.truncate(REMEMBERED);
    }
    Ok(())
}
