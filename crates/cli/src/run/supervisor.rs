//! While the command runs: passes signals on, and swaps news of failures with the other ranks.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use nix::unistd::{Pid, getpgid, getpgrp, getpid};
use rankwire::error::Party;
use rankwire::socket::os_error;
use rankwire::{Cause, Error, Group, Result, printable};

use super::ending::Ending;
use super::environment::Variables;
use super::keeper::Keeper;
use super::witness::Witness;
use super::{Args, say, sys};

/// From our SIGTERM until our SIGKILL.
const TIME_TO_EXIT: Duration = Duration::from_secs(5);
/// A launcher kills the whole job when one rank fails, so that rank lets the others speak first.
const HEAD_START: Duration = Duration::from_millis(300);
/// The keeper exits well within this time if the command has left nothing behind.
const KEEPER_EXIT: Duration = Duration::from_millis(100);
/// The signals by which a user or a launcher ends a job.
const TERMINATING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];

pub(super) struct Supervisor<'a> {
    group: &'a Group,
    args: &'a Args,
    keeper: Keeper,
    witness: Witness,
    signals: SignalFd,
    /// Whether we have had one of the terminating signals.
    interrupted: bool,
    job: Job,
}

/// What the other ranks' fate means for our command.
#[derive(Clone, Copy, PartialEq)]
enum Job {
    Healthy,
    /// The command gets SIGTERM at this time, if any.
    Failed(Option<Instant>),
    /// It has had SIGTERM, and gets SIGKILL at this time.
    Terminated(Instant),
    Killed,
}

impl<'a> Supervisor<'a> {
    /// From here on, signals are the command's.
    pub(super) fn new(
        group: &'a Group,
        args: &'a Args,
        keeper: Keeper,
        witness: Witness,
    ) -> Result<Self> {
        let signals = sys::catch_signals().map_err(|error| os_error("catch signals", error))?;
        Ok(Self { group, args, keeper, witness, signals, interrupted: false, job: Job::Healthy })
    }

    /// Runs the command to its end, and leaves the group.
    pub(super) fn run(mut self, variables: &Variables) -> Result<Ending> {
        let group = self.group;
        let (alarm, raise) = io::pipe().map_err(|error| os_error("open a pipe", error))?;
        let launched = self.keeper.launch(variables);
        let ending = thread::scope(|scope| {
            let watch = move || {
                // The group keeps its failure, if that is what has ended the watch.
                let _ = group.watch_ring();
                drop(raise);
            };
            thread::Builder::new().spawn_scoped(scope, watch)?;
            let (command, ending) = match launched {
                Ok(command) => (Some(command), self.supervise(command, alarm.as_fd())),
                Err(ending) => (None, Ok(ending)),
            };
            match ending {
                Ok(ending) => self.announce(command, ending),
                Err(errno) => group.abort(&format!("it cannot watch its command: {errno}")),
            }
            // This ends the watch. The command has done its work, whatever is left undelivered.
            let _ = group.close();
            io::Result::Ok(ending?)
        });
        let ending = ending.map_err(|error| os_error("watch the command", error))?;

        // A command that ends by itself may mean to leave a daemon, as `ray start` does.
        let we_ended_it = matches!(self.job, Job::Terminated(_) | Job::Killed);
        if we_ended_it || self.interrupted || matches!(ending, Ending::Killed(_)) {
            self.end_leftovers();
        }
        // The job has failed, however politely the command has gone.
        Ok(if we_ended_it && ending.is_success() { Ending::Exited(1) } else { ending })
    }

    fn supervise(&mut self, command: Pid, alarm: BorrowedFd) -> nix::Result<Ending> {
        let mut alarm = Some(alarm);
        loop {
            let mut fds = vec![self.keeper.as_fd(), self.signals.as_fd()];
            fds.extend(alarm);
            let left = self.job.deadline().map(|at| at.saturating_duration_since(Instant::now()));
            let ready = sys::wait_readable(&fds, left)?;
            let has_ended = ready[0];
            self.pass_signals(Some(command).filter(|_| !has_ended))?;
            if has_ended {
                return Ok(self.keeper.ending());
            }
            if ready.get(2) == Some(&true) {
                alarm = None;
                self.heed_failure();
            }
            if self.job.deadline().is_some_and(|at| at <= Instant::now()) {
                self.escalate(command);
            }
        }
    }

    fn pass_signals(&mut self, command: Option<Pid>) -> nix::Result<()> {
        while let Some(signal) = self.signals.read_signal()? {
            let (number, sender) = (signal.ssi_signo as i32, Pid::from_raw(signal.ssi_pid as i32));
            // Our own are such as the SIGPIPE of a closed stderr.
            if number == Signal::SIGCHLD as i32 || [getpid(), self.keeper.pid()].contains(&sender) {
                continue;
            }
            self.interrupted |= TERMINATING.iter().any(|&signal| signal as i32 == number);
            if let Some(command) = command
                && !(self.witness.has_seen(&signal) && getpgid(Some(command)) == Ok(getpgrp()))
            {
                sys::send(command, number);
            }
        }
        Ok(())
    }

    fn heed_failure(&mut self) {
        let Err(mut failure) = self.group.check() else { return };
        let (rank, grace) = (self.group.rank(), self.args.grace.0);
        self.job = Job::Failed(grace.and_then(|grace| Instant::now().checked_add(grace)));
        failure.summary += &match grace {
            Some(grace) => format!("; rank {rank} ends its command in {} s", grace.as_secs_f64()),
            None => format!("; rank {rank} goes on"),
        };
        say(&failure.to_string());
    }

    fn escalate(&mut self, command: Pid) {
        self.job = match self.job {
            Job::Failed(_) => {
                sys::send(command, Signal::SIGTERM as i32);
                Job::Terminated(Instant::now() + TIME_TO_EXIT)
            }
            _ => {
                sys::send(command, Signal::SIGKILL as i32);
                Job::Killed
            }
        };
    }

    /// Tells the other ranks how the command has failed, unless one of them has failed first.
    fn announce(&self, command: Option<Pid>, ending: Ending) {
        if self.job != Job::Healthy {
            return;
        }
        if let Err(failure) = self.group.check() {
            // When a whole job is interrupted, whose command went first is no news.
            if !self.interrupted {
                say(&failure.to_string());
            }
            return;
        }
        if ending.is_success() {
            return;
        }
        let party = Party {
            pid: command.map(|pid| pid.as_raw().cast_unsigned()),
            address: None,
            ..self.group.party(self.group.rank()).unwrap_or_default()
        };
        let program = self.args.command[0].to_string_lossy();
        let summary = format!("{party} has failed: {} {ending}", printable(&program));
        let failure =
            Error::new(Cause::PeerExited, summary).with_local(party.clone()).with_peer(party);
        self.group.fail(failure.clone());
        if self.group.size() > 1 || command.is_none() {
            say(&failure.to_string());
        }
        if self.group.size() > 1 {
            thread::sleep(HEAD_START);
        }
    }

    /// Asks what the command has left behind to end, and kills what does not.
    fn end_leftovers(&self) {
        let patience = match self.job {
            Job::Killed => return self.keeper.kill_all(),
            // A shell script dies of a signal at once, while the program in it writes a checkpoint.
            Job::Healthy | Job::Failed(_) if self.interrupted => {
                self.args.grace.0.unwrap_or(Duration::MAX)
            }
            _ => Duration::ZERO,
        };
        let all_end_within = |time| {
            sys::wait_readable(&[self.keeper.as_fd()], Some(time)).is_ok_and(|ready| ready[0])
        };
        if all_end_within(KEEPER_EXIT) {
            return;
        }
        self.keeper.signal_all(Signal::SIGTERM);
        if !all_end_within(patience.max(TIME_TO_EXIT)) {
            self.keeper.kill_all();
        }
    }
}

impl Job {
    fn deadline(self) -> Option<Instant> {
        match self {
            Self::Failed(at) => at,
            Self::Terminated(at) => Some(at),
            Self::Healthy | Self::Killed => None,
        }
    }
}
