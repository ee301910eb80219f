//! What an engine has to say. It is logged once the lock is free, because a subscriber is the
//! application's code, and may be slow or call us back.

use std::time::Instant;

use rankwire_proto::Error;

/// How many findings are kept for the caller. All are logged.
const KEPT: usize = 64;

#[derive(Default)]
pub(super) struct Journal {
    unlogged: Vec<Entry>,
    findings: Vec<Error>,
    /// The last warning about a long wait.
    long_wait: Option<(Error, Instant)>,
}

pub(super) enum Entry {
    Warning(Error),
    Note(String),
}

impl Journal {
    /// Something was wrong, and was worked around.
    pub(super) fn finding(&mut self, finding: Error) {
        let same = |known: &Error| known.cause == finding.cause && known.summary == finding.summary;
        if self.findings.iter().any(same) {
            return;
        }
        if self.findings.len() < KEPT {
            self.findings.push(finding.clone());
        }
        self.warn(finding);
    }

    /// A wait is long, though still within its deadline.
    pub(super) fn long_wait(&mut self, mut warning: Error, now: Instant) {
        self.long_wait = Some((warning.clone(), now));
        warning.summary.insert_str(0, "still waiting: ");
        self.warn(warning);
    }

    pub(super) fn long_wait_since(&self, since: Instant) -> Option<&Error> {
        self.long_wait.as_ref().filter(|(_, at)| *at >= since).map(|(warning, _)| warning)
    }

    pub(super) fn warn(&mut self, warning: Error) {
        self.unlogged.push(Entry::Warning(warning));
    }

    /// A line for the `info` level, which is made only if someone listens.
    pub(super) fn note(&mut self, line: impl FnOnce() -> String) {
        if tracing::enabled!(target: "rankwire", tracing::Level::INFO) {
            self.unlogged.push(Entry::Note(line()));
        }
    }

    pub(super) fn findings(&self) -> &[Error] {
        &self.findings
    }

    pub(super) fn take_unlogged(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.unlogged)
    }
}

pub(super) fn log(entries: Vec<Entry>) {
    for entry in entries {
        match entry {
            Entry::Warning(warning) => tracing::warn!(target: "rankwire", "{warning}"),
            Entry::Note(line) => tracing::info!(target: "rankwire", "{line}"),
        }
    }
}
