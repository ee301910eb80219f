//! Errors of this host.

use std::fmt::Display;
use std::io;

use rankwire_proto::{Cause, Error};

use crate::sys::fork::descriptor_limit;

/// The error for a system call that failed while trying to do `what`, such as "open a listener".
pub fn os_error(what: impl Display, error: impl Into<io::Error>) -> Error {
    let error = error.into();
    let summary = format!("cannot {what}");
    let mut diagnosed = match error.raw_os_error() {
        Some(libc::EMFILE) => Error::new(Cause::FdsExhausted, summary)
            .with_note(format!(
                "this process needs 1 more descriptor, and its limit of {} is used up (EMFILE)",
                descriptor_limit()
            ))
            .with_likely(
                "the hard limit on open files is too low for this job, or the program leaks descriptors",
            )
            .with_advice("raise it with `ulimit -Hn`, LimitNOFILE= or `docker run --ulimit nofile=`"),
        Some(libc::ENFILE) => Error::new(Cause::FdsExhausted, summary)
            .with_note("this process needs 1 more descriptor, and the whole host has none (ENFILE)")
            .with_advice("raise fs.file-max"),
        Some(libc::EBADF) => Error::invalid(format!("{summary}: the descriptor is closed"))
            .with_likely("the handle was made before a fork, and belongs to the parent process")
            .with_advice("make a new one in the child"),
        _ => Error::new(Cause::System, format!("{summary}: {error}")),
    };
    diagnosed.evidence.errno = error.raw_os_error();
    diagnosed
}

pub(crate) fn errno(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EINVAL)
}

pub(crate) fn would_block(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EAGAIN)
}

/// How messages show an abstract Unix name.
pub(crate) fn unix_label(name: &[u8]) -> String {
    format!("@{}", name.escape_ascii())
}
