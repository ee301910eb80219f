//! What a listener has to report, at a rate that strangers cannot drive up.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rankwire_proto::{Cause, Error};

const FIRST_QUIET: Duration = Duration::from_secs(10);
const LONGEST_QUIET: Duration = Duration::from_secs(3600);
/// Older findings are dropped if the owner does not collect them.
const KEPT: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Findings {
    queue: VecDeque<Error>,
    limits: Vec<Limit>,
}

#[derive(Debug)]
struct Limit {
    cause: Cause,
    quiet: Duration,
    until: Instant,
    held_back: u64,
}

impl Findings {
    /// Reports the first finding of a cause at once, and later ones ever more rarely.
    pub(super) fn report(&mut self, cause: Cause, now: Instant, build: impl FnOnce() -> Error) {
        let at = self.limits.iter().position(|limit| limit.cause == cause).unwrap_or_else(|| {
            self.limits.push(Limit { cause, quiet: FIRST_QUIET, until: now, held_back: 0 });
            self.limits.len() - 1
        });
        let limit = &mut self.limits[at];
        if now < limit.until {
            limit.held_back += 1;
            return;
        }
        limit.until = now + limit.quiet;
        limit.quiet = (limit.quiet * 2).min(LONGEST_QUIET);
        let finding = match std::mem::take(&mut limit.held_back) {
            0 => build(),
            more => build().with_note(format!("{more} more like it since the last report")),
        };
        if self.queue.len() == KEPT {
            self.queue.pop_front();
        }
        self.queue.push_back(finding);
    }

    pub(super) fn take(&mut self) -> Option<Error> {
        self.queue.pop_front()
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = &Error> {
        self.queue.iter()
    }
}
