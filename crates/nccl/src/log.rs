//! Diagnoses go to NCCL's log, and to stderr, because NCCL's log is off by default and its next
//! warning overwrites the one that `ncclGetLastError` gives.

use std::fmt::Display;
use std::io::Write;

use rankwire_proto::{Cause, Error, printable};
use rankwire_socket::sync::ForkSafe;

use crate::sys::{Level, log_to_nccl};

/// Past this many different warnings, stderr gets no more of them.
const MOST_WARNINGS: usize = 16;

/// A note for `NCCL_DEBUG=INFO`.
pub(crate) fn info(text: impl Display) {
    log_to_nccl(Level::Info, &format!("NET/rankwire: {text}"));
}

/// Something that the job goes on in spite of. Each connection may find the same, and only the first says so.
pub(crate) fn warning(finding: &Error) {
    static SHOWN: ForkSafe<Vec<String>> = ForkSafe::new(Vec::new());
    let is_news = |shown: &mut Vec<String>| {
        let is_news = shown.len() < MOST_WARNINGS && !shown.contains(&finding.summary);
        if is_news {
            shown.push(finding.summary.clone());
        }
        is_news
    };
    let is_harmless = matches!(finding.cause, Cause::Stranger | Cause::BacklogOverflow);
    if !is_harmless && SHOWN.with(is_news) {
        report("warning", finding);
    } else {
        info(finding);
    }
}

/// Why a call fails. A connection that has failed gives the same error again, which is shown once.
pub(crate) fn failure(error: &Error) {
    static LAST: ForkSafe<Option<Error>> = ForkSafe::new(None);
    if LAST.with(|last| last.replace(error.clone())).as_ref() != Some(error) {
        report("error", error);
    }
}

fn report(level: &str, error: &Error) {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let (host, pid) = (host.to_string_lossy(), std::process::id());
    // One write, so that ranks that share a terminal do not mix their lines.
    let text = format!("rankwire {level} on {} (pid {pid}): {error}\n", printable(&host));
    let _ = std::io::stderr().write_all(text.as_bytes());
    log_to_nccl(Level::Warn, &format!("NET/rankwire: {error}"));
}
