//! What an engine has found wrong, kept for the caller and for `rankwire status`.

use std::time::Instant;

use rankwire_proto::{Error, log};

/// How many findings of each cause are kept for the caller, so that strangers crowd out no other.
/// All are logged.
const KEPT: usize = 16;

#[derive(Default)]
pub(super) struct Journal {
    findings: Vec<Error>,
    /// The last warning about a long wait.
    long_wait: Option<(Error, Instant)>,
}

impl Journal {
    /// Something was wrong, and was worked around.
    pub(super) fn finding(&mut self, finding: Error) {
        let same = |known: &Error| known.cause == finding.cause && known.summary == finding.summary;
        if self.findings.iter().any(same) {
            return;
        }
        if self.findings.iter().filter(|known| known.cause == finding.cause).count() < KEPT {
            self.findings.push(finding.clone());
        }
        log::warn!(target: "rankwire", "{finding}");
    }

    /// A wait is long, though still within its deadline.
    pub(super) fn long_wait(&mut self, warning: Error, now: Instant) {
        log::warn!(target: "rankwire", "still waiting: {warning}");
        self.long_wait = Some((warning, now));
    }

    pub(super) fn long_wait_since(&self, since: Instant) -> Option<&Error> {
        self.long_wait.as_ref().filter(|(_, at)| *at >= since).map(|(warning, _)| warning)
    }

    pub(super) fn findings(&self) -> &[Error] {
        &self.findings
    }
}

#[cfg(test)]
mod tests {
    use rankwire_proto::Cause;

    use super::*;

    #[test]
    fn a_crowd_of_one_cause_leaves_room_for_another() {
        let mut journal = Journal::default();
        (0..100).for_each(|n| journal.finding(Error::new(Cause::Stranger, n.to_string())));
        journal.finding(Error::new(Cause::RouteMismatch, "late"));
        assert_eq!(journal.findings()[KEPT..], [Error::new(Cause::RouteMismatch, "late")]);
    }
}
