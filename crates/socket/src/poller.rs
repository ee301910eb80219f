//! Waiting for many sockets at once.
//!
//! This uses epoll directly, and not mio. mio's wait needs exclusive access, where here any thread
//! may wait, and it has no level-triggered watch, which the reactor's standby thread depends on.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFlags, PollTimeout};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rankwire_proto::{Error, Result};

use crate::os_error;
use crate::sys::fork::Fd;
use crate::sys::io::{epoll_ctl, epoll_wait};

/// The low bits of a token say which of an owner's inner sockets an event is for.
const SLOT_BITS: u32 = u16::BITS;
/// The largest key: keys have 48 bits.
pub const MAX_KEY: u64 = u64::MAX >> SLOT_BITS;

/// An edge-triggered epoll set. Clones share it: any thread may register, and several may wait.
///
/// Its descriptor is readable while events are ready, so it can sit in another event loop.
#[derive(Clone, Debug)]
pub struct Poller(Arc<Fd>);

impl Poller {
    /// An empty set.
    pub fn new() -> Result<Self> {
        let epoll = Fd::open(|| Ok(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?.0));
        Ok(Self(Arc::new(epoll.map_err(|error| os_error("make a poller", error))?)))
    }

    /// Sleeps until there are events, `timeout` has passed, or a signal arrives. A timeout is
    /// rounded up to whole milliseconds.
    pub fn wait(&self, events: &mut Events, timeout: Option<Duration>) -> Result<()> {
        events.len = 0;
        match epoll_wait(self.as_fd(), &mut events.raw, poll_timeout(timeout)) {
            Ok(len) => events.len = len,
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(os_error("wait for events", errno)),
        }
        Ok(())
    }

    /// Reports `key` each time that a descriptor of the caller's own becomes readable.
    pub fn watch(&self, fd: BorrowedFd, key: u64) -> Result<()> {
        let watch = Registration::new(self, key)?.add(fd, 0, false);
        watch.map_err(|error| os_error("watch a descriptor", error))
    }

    /// A set that holds only `inner`, and ignores it until [`Self::set_nested_interest`].
    pub(crate) fn around(inner: &Poller) -> Result<Self> {
        let outer = Self::new()?;
        outer.watch(inner.as_fd(), 0)?;
        outer.set_nested_interest(inner, false)?;
        Ok(outer)
    }

    /// Sets whether a wait on this set ends while `inner` has events. It is level-triggered.
    pub(crate) fn set_nested_interest(&self, inner: &Poller, wakes: bool) -> Result<()> {
        let flags = if wakes { EpollFlags::EPOLLIN } else { EpollFlags::empty() };
        let event = EpollEvent::new(flags, 0);
        epoll_ctl(self.as_fd(), libc::EPOLL_CTL_MOD, inner.as_fd(), event)
            .map_err(|errno| os_error("hand the sockets over", errno))
    }

    /// Whether this was made before a fork and we are the child, where it is dead.
    pub fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Reusable room for the events of one [`Poller::wait`].
#[derive(Debug)]
pub struct Events {
    raw: Box<[EpollEvent]>,
    len: usize,
}

impl Events {
    /// Room for `capacity` events, of 12 bytes each. Any more come with the next wait.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { raw: vec![EpollEvent::empty(); capacity.clamp(1, 1 << 16)].into(), len: 0 }
    }

    /// The events of the last wait.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Event> + '_ {
        self.raw[..self.len].iter().map(|raw| Event {
            token: raw.data(),
            // poll(2) and epoll give these flags the same values.
            flags: PollFlags::from_bits_retain(raw.events().bits() as i16),
        })
    }

    /// Whether the last wait gave none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// Says that something happened to whatever is registered under [`key`](Self::key).
#[derive(Clone, Copy, Debug)]
pub struct Event {
    token: u64,
    flags: PollFlags,
}

impl Event {
    /// The key that was given at registration.
    pub fn key(&self) -> u64 {
        self.token >> SLOT_BITS
    }

    /// Whether a read may now give bytes, the end of the stream or an error.
    pub fn is_readable(&self) -> bool {
        self.flags.contains(PollFlags::POLLIN) || self.is_closed()
    }

    /// Whether a write that was blocked may now go on, or fail.
    pub fn is_writable(&self) -> bool {
        self.flags.intersects(PollFlags::POLLOUT | PollFlags::POLLERR | PollFlags::POLLHUP)
    }

    /// Whether the peer has stopped sending, or the socket has failed. Bytes may be left to read.
    pub fn is_closed(&self) -> bool {
        self.flags.bits() & (libc::POLLRDHUP | libc::POLLHUP | libc::POLLERR) != 0
    }

    pub(crate) fn polled(slot: u16, flags: PollFlags) -> Self {
        Self { token: slot.into(), flags }
    }

    /// Stands in for an event that may be waiting in the poller.
    pub(crate) fn any() -> Self {
        Self::polled(0, PollFlags::all())
    }

    /// The flags, if they are the kernel's.
    pub(crate) fn poll_events(&self) -> Option<u16> {
        (self.flags != PollFlags::all()).then_some(self.flags.bits() as u16)
    }

    pub(crate) fn slot(&self) -> u16 {
        self.token as u16
    }

    pub(crate) fn flags(&self) -> PollFlags {
        self.flags
    }
}

/// Makes a [`Poller`] report a key, from any thread. Clones share one descriptor.
#[derive(Clone, Debug)]
pub struct Waker(Arc<Notifier>);

impl Waker {
    /// A waker that makes `poller` report `key`.
    pub fn new(poller: &Poller, key: u64) -> Result<Self> {
        let notifier = Notifier::new()?;
        poller.watch(notifier.as_fd(), key)?;
        Ok(Self(Arc::new(notifier)))
    }

    /// Ends one current wait, or else the next. Wakes that are not yet reported count as one.
    pub fn wake(&self) {
        // Every write is an edge, so the counter never has to be read.
        self.0.raise();
    }

    pub(crate) fn downgrade(&self) -> Weak<Notifier> {
        Arc::downgrade(&self.0)
    }
}

/// An eventfd, which is readable from `raise` until `lower`.
#[derive(Debug)]
pub(crate) struct Notifier(Fd);

impl Notifier {
    pub(crate) fn new() -> Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        let fd = Fd::open(|| Ok(OwnedFd::from(EventFd::from_flags(flags)?)));
        fd.map(Self).map_err(|error| os_error("make a waker", error))
    }

    pub(crate) fn raise(&self) {
        // This fails only in a forked child, where nobody can be waiting on it.
        let _ = nix::unistd::write(self, &1u64.to_ne_bytes());
    }

    pub(crate) fn lower(&self) {
        let _ = nix::unistd::read(self, &mut [0; 8]);
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A poller, and the key that an owner's sockets have in it.
#[derive(Clone, Debug)]
pub(crate) struct Registration {
    poller: Poller,
    key: u64,
}

impl Registration {
    pub(crate) fn new(poller: &Poller, key: u64) -> Result<Self> {
        if key > MAX_KEY {
            return Err(Error::invalid(format!("the poller key {key:#x} has more than 48 bits")));
        }
        Ok(Self { poller: poller.clone(), key })
    }

    pub(crate) fn add(&self, fd: BorrowedFd, slot: u16, writable: bool) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_ADD, fd, self.interest(slot, writable))
    }

    pub(crate) fn modify(&self, fd: BorrowedFd, slot: u16, writable: bool) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_MOD, fd, self.interest(slot, writable))
    }

    pub(crate) fn remove(&self, fd: BorrowedFd) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_DEL, fd, EpollEvent::empty())
    }

    pub(crate) fn shares_poller(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.poller.0, &other.poller.0)
    }

    pub(crate) fn key(&self) -> u64 {
        self.key
    }

    fn control(&self, operation: libc::c_int, fd: BorrowedFd, event: EpollEvent) -> io::Result<()> {
        Ok(epoll_ctl(self.poller.as_fd(), operation, fd, event)?)
    }

    fn interest(&self, slot: u16, writable: bool) -> EpollEvent {
        let mut flags = EpollFlags::EPOLLET | EpollFlags::EPOLLIN | EpollFlags::EPOLLRDHUP;
        flags.set(EpollFlags::EPOLLOUT, writable);
        EpollEvent::new(flags, self.key << SLOT_BITS | u64::from(slot))
    }
}

/// Rounds up, so that a wait never ends just short of its deadline and then spins.
pub(crate) fn poll_timeout(timeout: Option<Duration>) -> PollTimeout {
    timeout.map_or(PollTimeout::NONE, |timeout| {
        PollTimeout::try_from(timeout.as_nanos().div_ceil(1_000_000)).unwrap_or(PollTimeout::MAX)
    })
}
