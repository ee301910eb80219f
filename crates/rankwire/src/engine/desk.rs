//! Answers `rankwire status`.
//!
//! A host's leader opens its status socket at once. Any other rank opens its own when it is first
//! woken after a join's usual time, which a long wait sees to. So this sets no timer.

use std::time::{Duration, Instant};

use rankwire_socket::{Event, Listener};

use super::core::{Core, Key};
use crate::status::{self, Address, Report};

/// No longer than the node leaves a wait alone.
const OPEN_AFTER: Duration = Duration::from_millis(250);
/// A report has at most this many waits, and as many troubles.
const SHOWN: usize = 16;

#[derive(Default)]
pub(super) enum Desk {
    #[default]
    Closed,
    Unopened {
        nranks: u32,
    },
    Open(Box<Listener>),
}

impl Desk {
    pub(super) fn deadline(&self) -> Option<Instant> {
        match self {
            Desk::Open(listener) => listener.deadline(),
            _ => None,
        }
    }
}

impl Core {
    pub(super) fn open_desk_if_due(&mut self) {
        if matches!(self.desk, Desk::Unopened { .. }) && self.now >= self.started + OPEN_AFTER {
            self.open_desk();
        }
    }

    /// A job runs as well without it, so a failure is no error.
    pub(super) fn open_desk(&mut self) {
        let Desk::Unopened { nranks } = self.desk else { return };
        let me = self.node.contact();
        let address = Address { job: self.venue.job_tag(), nranks, id: me.id, pid: me.pid };
        let listener = status::listen(&address).and_then(|mut listener| {
            listener.register(&self.poller, Key::Desk.into()).map(|()| listener)
        });
        self.desk = listener.map_or(Desk::Closed, |listener| Desk::Open(listener.into()));
    }

    pub(super) fn advance_desk(&mut self, event: Option<&Event>) {
        let Desk::Open(listener) = &mut self.desk else { return };
        listener.advance(event, self.now);
        for mut caller in std::iter::from_fn(|| listener.take_connection()).collect::<Vec<_>>() {
            // An empty Unix socket takes far more than a report, and a caller that has gone needs none.
            let _ = caller.write(&self.report().encode());
        }
    }

    fn report(&self) -> Report {
        let mut waits = self.node.waits();
        waits.sort_by_key(|wait| std::cmp::Reverse(wait.waited));
        waits.truncate(SHOWN);
        let since = waits.first().map(|wait| self.now - wait.waited);
        let troubles = self.dials.troubles().chain(self.liveness.troubles());
        let mut troubles: Vec<_> = troubles.take(SHOWN).cloned().collect();
        if troubles.is_empty() {
            troubles.extend(since.and_then(|since| self.journal.long_wait_since(since)).cloned());
        }
        let failure = self.node.failure(rankwire_proto::group::GroupId::WORLD).cloned();
        Report { waits, troubles, failure }
    }
}
