//! Keeps our descriptors off the numbers 0 to 2.
//!
//! The kernel gives out the lowest free number. In a process that has closed its stderr, that would
//! make a socket the stderr, and whatever anyone printed would go to a peer.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

use crate::Generation;
use crate::sync::ForkSafe;
use crate::sys::io::is_stdio_open;

const STDERR: RawFd = 2;

static PLACEHOLDERS: ForkSafe<Placeholders> =
    ForkSafe::new(Placeholders { fds: Vec::new(), users: 0, generation: None });

/// Paths that hold the free numbers. Reading or writing one gives EBADF, as if it were closed.
struct Placeholders {
    fds: Vec<OwnedFd>,
    users: usize,
    generation: Option<Generation>,
}

/// One thread's use of the placeholders.
struct Held;

/// Runs `open`, during which no descriptor that is opened gets a number from 0 to 2. Those that were
/// closed are closed again afterwards.
pub fn sparing_stdio<T>(open: impl FnOnce() -> T) -> T {
    // Another thread's placeholder does not count as open.
    if is_stdio_open() {
        return open();
    }
    let _held = Held::new();
    open()
}

/// `fd`, or a copy in its place if it has a number from 0 to 2.
pub(crate) fn above_stdio(fd: OwnedFd) -> io::Result<OwnedFd> {
    // The standard library's copies start at 3.
    if fd.as_raw_fd() > STDERR { Ok(fd) } else { fd.try_clone() }
}

impl Held {
    fn new() -> Self {
        PLACEHOLDERS.with(|placeholders| {
            if placeholders.generation.is_none_or(Generation::is_inherited) {
                // The parent's users are not here, and the child may have reused their numbers.
                std::mem::forget(std::mem::take(&mut placeholders.fds));
                placeholders.users = 0;
                placeholders.generation = Some(Generation::current());
            }
            placeholders.users += 1;
            while let Ok(fd) = open("/", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
                && fd.as_raw_fd() <= STDERR
            {
                placeholders.fds.push(fd);
            }
        });
        Self
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        PLACEHOLDERS.with(|placeholders| {
            placeholders.users -= 1;
            if placeholders.users == 0 {
                placeholders.fds.drain(..).for_each(release);
            }
        });
    }
}

/// Closes a placeholder, unless the program has put a file of its own there with `dup2`.
fn release(fd: OwnedFd) {
    let flags = nix::fcntl::fcntl(&fd, nix::fcntl::FcntlArg::F_GETFL).unwrap_or(0);
    if flags & libc::O_PATH == 0 {
        std::mem::forget(fd);
    }
}
