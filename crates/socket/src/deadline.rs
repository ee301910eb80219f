//! How long a blocking call may wait, and the one place where such calls sleep.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use rankwire_proto::Result;

use crate::poller::poll_timeout;
use crate::{Cancel, Event, os_error};

/// When a blocking call gives up: at a moment, when a flag is set, or both.
#[derive(Clone, Debug)]
pub struct Deadline {
    at: Option<Instant>,
    cancel: Option<Cancel>,
}

/// A socket that a blocking call waits for.
pub(crate) struct Awaited<'a> {
    pub(crate) fd: BorrowedFd<'a>,
    pub(crate) slot: u16,
    pub(crate) flags: PollFlags,
}

impl Deadline {
    /// `timeout` from now.
    pub fn after(timeout: Duration) -> Self {
        Self { at: Instant::now().checked_add(timeout), cancel: None }
    }

    /// At this moment.
    pub fn at(at: Instant) -> Self {
        Self { at: Some(at), cancel: None }
    }

    /// Already over: the call does what it can without waiting.
    pub fn now() -> Self {
        Self::at(Instant::now())
    }

    /// With no time limit.
    pub fn never() -> Self {
        Self { at: None, cancel: None }
    }

    /// Also gives up, with [`Cause::Cancelled`](crate::Cause::Cancelled), when `cancel` is set.
    #[must_use]
    pub fn or_cancel(self, cancel: &Cancel) -> Self {
        Self { cancel: Some(cancel.clone()), ..self }
    }

    /// The moment, if there is one.
    pub fn instant(&self) -> Option<Instant> {
        self.at
    }

    /// Whether the moment has come by `now`.
    pub fn has_passed(&self, now: Instant) -> bool {
        self.at.is_some_and(|at| at <= now)
    }

    /// Fails if the cancel flag is set.
    pub fn check_cancel(&self) -> Result<()> {
        self.cancel.as_ref().map_or(Ok(()), Cancel::check)
    }

    /// Sleeps until one of `sockets` is ready, `timer` or the deadline comes, or a signal arrives.
    pub(crate) fn sleep<'a>(
        &self,
        sockets: impl Iterator<Item = Awaited<'a>>,
        timer: Option<Instant>,
    ) -> Result<Vec<Event>> {
        let cancelled = self.cancel.as_ref().map(Cancel::level).transpose()?;
        self.check_cancel()?;
        let (slots, mut fds): (Vec<u16>, Vec<PollFd>) =
            sockets.map(|socket| (socket.slot, PollFd::new(socket.fd, socket.flags))).unzip();
        fds.extend(cancelled.iter().map(|signal| PollFd::new(signal.as_fd(), PollFlags::POLLIN)));
        let until = self.at.into_iter().chain(timer).min();
        let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
        match poll(&mut fds, poll_timeout(timeout)) {
            Ok(_) | Err(Errno::EINTR) => self.check_cancel()?,
            Err(errno) => return Err(os_error("wait for a socket", errno)),
        }
        let mut events = Vec::new();
        for (slot, fd) in slots.into_iter().zip(&fds) {
            match fd.revents().unwrap_or(PollFlags::POLLERR) {
                PollFlags::POLLNVAL => return Err(os_error("wait for a socket", Errno::EBADF)),
                flags if flags.is_empty() => {}
                flags => events.push(Event::polled(slot, flags)),
            }
        }
        Ok(events)
    }
}
