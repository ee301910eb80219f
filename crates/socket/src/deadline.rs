//! How long a blocking call may wait, and the one place where such calls sleep.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use rankwire_proto::Result;
use rankwire_proto::clock::{AwakeClock, tick};

use crate::poller::poll_timeout;
use crate::{Cancel, Event, os_error};

/// When a blocking call gives up: at a moment, when a flag is set, or both.
#[derive(Debug)]
pub struct Deadline {
    at: Option<Instant>,
    /// For a timeout: how often a call wakes, to see whether the process has been suspended.
    tick: Option<Duration>,
    /// By how many microseconds suspensions have put `at` off.
    suspended: AtomicU64,
    cancel: Option<Cancel>,
}

/// One blocking call's wait. It puts the deadline off by any time for which it was suspended.
pub(crate) struct Wait<'a> {
    deadline: &'a Deadline,
    /// By how much the deadline had been put off when this wait began.
    earlier: u64,
    clock: AwakeClock,
    /// When, on that clock, the last sleep was to end.
    wakes: Instant,
}

/// A socket that a blocking call waits for.
pub(crate) struct PollSource<'a> {
    pub(crate) fd: BorrowedFd<'a>,
    pub(crate) slot: u16,
    pub(crate) flags: PollFlags,
}

impl Deadline {
    /// `timeout` from now. Time that the process spends suspended in a call does not count.
    pub fn after(timeout: Duration) -> Self {
        let at = Instant::now().checked_add(timeout);
        let tick = tick(Some(timeout));
        Self { at, tick: (at.is_some() && tick < timeout).then_some(tick), ..Self::never() }
    }

    /// At this moment.
    pub fn at(at: Instant) -> Self {
        Self { at: Some(at), ..Self::never() }
    }

    /// Already over: the call does what it can without waiting.
    pub fn now() -> Self {
        Self::at(Instant::now())
    }

    /// With no time limit.
    pub fn never() -> Self {
        Self { at: None, tick: None, suspended: AtomicU64::new(0), cancel: None }
    }

    /// Also gives up, with [`Cause::Cancelled`](crate::Cause::Cancelled), when `cancel` is set.
    #[must_use]
    pub fn or_cancel(self, cancel: &Cancel) -> Self {
        Self { cancel: Some(cancel.clone()), ..self }
    }

    /// The moment, if there is one.
    pub fn instant(&self) -> Option<Instant> {
        self.at?.checked_add(Duration::from_micros(self.suspended.load(Relaxed)))
    }

    /// Whether the moment has come by `now`.
    pub fn has_passed(&self, now: Instant) -> bool {
        self.instant().is_some_and(|at| at <= now)
    }

    /// Fails if the cancel flag is set.
    pub fn check_cancel(&self) -> Result<()> {
        match &self.cancel {
            Some(cancel) => cancel.check(),
            None => Ok(()),
        }
    }

    pub(crate) fn start_wait(&self) -> Wait<'_> {
        let now = Instant::now();
        let earlier = self.suspended.load(Relaxed);
        Wait { deadline: self, earlier, clock: AwakeClock::new(now), wakes: now }
    }
}

impl Wait<'_> {
    /// Whether the deadline has come by `now`.
    pub(crate) fn is_over(&mut self, now: Instant) -> bool {
        if self.deadline.tick.is_some() {
            self.clock.advance(now, || Some(self.wakes));
            // Threads that share the deadline have all been through the same suspension.
            let total = self.earlier + self.clock.suspended().as_micros() as u64;
            self.deadline.suspended.fetch_max(total, Relaxed);
        }
        self.deadline.has_passed(now)
    }

    /// Sleeps until one of `sockets` is ready, `timer` or the deadline comes, or a signal arrives.
    pub(crate) fn sleep<'a>(
        &mut self,
        sockets: impl Iterator<Item = PollSource<'a>>,
        timer: Option<Instant>,
    ) -> Result<Vec<Event>> {
        let deadline = self.deadline;
        let cancelled = deadline.cancel.as_ref().map(Cancel::level).transpose()?;
        deadline.check_cancel()?;
        let (slots, mut fds): (Vec<u16>, Vec<PollFd>) =
            sockets.map(|socket| (socket.slot, PollFd::new(socket.fd, socket.flags))).unzip();
        fds.extend(cancelled.iter().map(|signal| PollFd::new(signal.as_fd(), PollFlags::POLLIN)));
        let next_tick = deadline.tick.map(|tick| self.clock.to_real(self.clock.now()) + tick);
        let until = [deadline.instant(), timer, next_tick].into_iter().flatten().min();
        if let Some(until) = until {
            self.wakes = until - self.clock.suspended();
        }
        let timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
        match poll(&mut fds, poll_timeout(timeout)) {
            Ok(_) | Err(Errno::EINTR) => deadline.check_cancel()?,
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

impl Clone for Deadline {
    fn clone(&self) -> Self {
        Self { at: self.instant(), tick: self.tick, cancel: self.cancel.clone(), ..Self::never() }
    }
}
