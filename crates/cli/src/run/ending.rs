//! How a command ended.

use std::{fmt, io};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Ending {
    Exited(u8),
    /// With the signal's number.
    Killed(i32),
    /// With the error's number.
    NotStarted(i32),
}

impl Ending {
    pub(super) fn not_started(error: &io::Error) -> Self {
        Self::NotStarted(error.raw_os_error().unwrap_or(Errno::EINVAL as i32))
    }

    pub(super) fn is_success(self) -> bool {
        self == Self::Exited(0)
    }

    /// Dies of the same signal, or gives the status that a shell would.
    pub(super) fn imitate(self) -> u8 {
        match self {
            Self::Exited(status) => status,
            Self::Killed(signal) => {
                rankwire::log::flush();
                // This returns in a container's first process, which cannot kill itself.
                sys::die_of(signal);
                128 + signal as u8
            }
            Self::NotStarted(errno) if errno == Errno::ENOENT as i32 => 127,
            Self::NotStarted(_) => 126,
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited(status) => write!(f, "exited with status {status}"),
            Self::Killed(number) => match Signal::try_from(number) {
                Ok(signal) => write!(f, "was killed by {signal}"),
                Err(_) => write!(f, "was killed by signal {number}"),
            },
            Self::NotStarted(errno) => {
                write!(f, "could not be started: {}", Errno::from_raw(errno).desc())
            }
        }
    }
}
