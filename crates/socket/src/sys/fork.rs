//! What a forked child does not inherit: our descriptors, and our locks while they are held.
//!
//! A child that held our sockets would keep a dead parent's port and links alive. So each of our
//! descriptors is noted in a table, and a fork handler closes the child's copies. Close-on-exec
//! covers `posix_spawn` and `vfork`, which run no handlers.
//!
//! The locks are std's because they are bare futexes, which still work in the child.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockWriteGuard};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::SockRef;

use crate::stdio::{above_stdio, sparing_stdio};

/// Above the highest descriptor that Linux can give out, so every call on it fails with EBADF.
const DEAD: RawFd = RawFd::MAX;

static FORKS: AtomicU32 = AtomicU32::new(0);
/// Shared inside [`without_fork`], and exclusive across a fork.
static GATE: RwLock<()> = RwLock::new(());
/// One bit for each descriptor that we own. It is locked only under `GATE`.
static OWNED: Mutex<Vec<u64>> = Mutex::new(Vec::new());

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, ()>>>> =
        const { Cell::new(None) };
    /// Whether this thread holds `GATE`. Taking it twice would deadlock with a fork that waits.
    static HOLDS_GATE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` while no thread forks, so that a child inherits none of the locks that it takes.
/// It must not wait for another thread.
pub fn without_fork<T>(work: impl FnOnce() -> T) -> T {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            HOLDS_GATE.set(false);
        }
    }

    if HOLDS_GATE.get() {
        return work();
    }
    // This installs the fork handlers.
    Generation::current();
    let _gate = GATE.read();
    HOLDS_GATE.set(true);
    let _leave = Leave;
    work()
}

/// Tells whether something was made in this process or inherited through a fork.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// The generation of this process.
    pub fn current() -> Self {
        // Not a `Once`: a child forked while another thread was inside it would wait for ever. So
        // threads may race to install the handlers, which bear being run twice.
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        if !INSTALLED.load(Acquire) {
            // SAFETY: the handlers are plain functions that neither allocate nor unwind.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_child)) };
            INSTALLED.store(true, Release);
        }
        Self(FORKS.load(Relaxed))
    }

    /// Whether this value was made before a fork, and we are the child.
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}

/// Owns a descriptor that is closed in a forked child, where every use of it gives EBADF.
#[derive(Debug)]
pub(crate) struct Fd<T: AsRawFd = OwnedFd> {
    owner: Option<T>,
    generation: Generation,
}

impl Fd {
    /// Takes over a descriptor that is already open.
    pub(crate) fn adopt(fd: OwnedFd) -> io::Result<Self> {
        without_fork(|| above_stdio(fd).map(Self::own))
    }
}

impl<T: AsRawFd> Fd<T> {
    /// Opens a descriptor, raising the soft limit if that is what it takes.
    pub(crate) fn open(mut open: impl FnMut() -> io::Result<T>) -> io::Result<Self> {
        let open = || match open() {
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) && raise_limit() => open(),
            result => result,
        };
        without_fork(|| sparing_stdio(open).map(Self::own))
    }

    fn own(owner: T) -> Self {
        mark(owner.as_raw_fd(), true);
        Self { owner: Some(owner), generation: Generation::current() }
    }

    pub(crate) fn get(&self) -> io::Result<&T> {
        match &self.owner {
            Some(owner) if !self.is_inherited() => Ok(owner),
            _ => Err(io::Error::from_raw_os_error(libc::EBADF)),
        }
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    pub(crate) fn socket(&self) -> SockRef<'_> {
        SockRef::from(self)
    }

    /// Gives the descriptor up to the caller.
    pub(crate) fn release(&mut self) -> io::Result<T> {
        let fd = self.get()?.as_raw_fd();
        without_fork(|| mark(fd, false));
        self.owner.take().ok_or_else(|| io::Error::from_raw_os_error(libc::EBADF))
    }
}

impl<T: AsRawFd> AsFd for Fd<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self` keeps the descriptor open, and `DEAD` can never name anyone's file.
        unsafe { BorrowedFd::borrow_raw(self.get().map_or(DEAD, T::as_raw_fd)) }
    }
}

impl<T: AsRawFd> Drop for Fd<T> {
    fn drop(&mut self) {
        let Some(owner) = self.owner.take() else { return };
        if self.is_inherited() {
            // The fork handler closed it, and its number may be someone else's by now.
            return std::mem::forget(owner);
        }
        without_fork(|| {
            mark(owner.as_raw_fd(), false);
            drop(owner);
        });
    }
}

/// The soft limit on descriptors.
pub(crate) fn descriptor_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft)
}

/// Raises the soft limit on descriptors to the hard one, and says whether it is there now.
pub(crate) fn raise_limit() -> bool {
    getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard))
        .is_ok()
}

fn owned() -> MutexGuard<'static, Vec<u64>> {
    OWNED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn mark(fd: RawFd, ours: bool) {
    let (word, bit) = (fd as usize / 64, fd % 64);
    let mut owned = owned();
    if owned.len() <= word {
        owned.resize(word + 1, 0);
    }
    owned[word] = owned[word] & !(1 << bit) | u64::from(ours) << bit;
}

extern "C" fn before_fork() {
    let lock = || ManuallyDrop::new(GATE.write().unwrap_or_else(PoisonError::into_inner));
    FORKING.set(Some(FORKING.take().unwrap_or_else(lock)));
    // The program's own fork handlers may call us.
    HOLDS_GATE.set(true);
}

extern "C" fn after_fork() {
    HOLDS_GATE.set(false);
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    for (word, bits) in owned().iter_mut().enumerate() {
        for bit in (0..64).filter(|bit| *bits >> bit & 1 == 1) {
            // SAFETY: an `Fd` owns this descriptor, and with the new generation it will neither
            // use nor close it.
            unsafe { libc::close((word * 64 + bit) as RawFd) };
        }
        *bits = 0;
    }
    after_fork();
}
