//! Answers `rankwire status`.
//!
//! A host's leader opens its status socket at once. Any other rank opens its own when it is first
//! woken after a join's usual time, which a long wait sees to. So this sets no timer.

use std::time::{Duration, Instant};

use rankwire_proto::group::{GroupId, Node};
use rankwire_socket::{Event, Listener, Poller};

use super::journal::Journal;
use super::rendezvous::Rendezvous;
use crate::driver::Key;
use crate::status::{self, Address, Report};

/// No longer than the node leaves a wait alone.
const OPEN_AFTER: Duration = Duration::from_millis(250);
/// A report has at most this many waits, and as many troubles.
const SHOWN: usize = 16;

pub(super) enum StatusServer {
    Unopened { due: Instant, nranks: u32 },
    Open(Box<Listener>),
    Closed,
}

impl StatusServer {
    pub(super) fn new(now: Instant, nranks: u32) -> Self {
        Self::Unopened { due: now + OPEN_AFTER, nranks }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        if let Self::Open(listener) = self { listener.deadline() } else { None }
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        matches!(*self, Self::Unopened { due, .. } if due <= now)
    }

    /// A job runs as well without it, so a failure is no error.
    pub(super) fn open(&mut self, node: &Node, rendezvous: &Rendezvous, poller: &Poller) {
        let (Self::Unopened { nranks, .. }, me) = (&*self, node.contact()) else { return };
        let address =
            Address { job: rendezvous.job_tag(), nranks: *nranks, id: me.id, pid: me.pid };
        let listener = status::listen(&address).and_then(|mut listener| {
            listener.register(poller, Key::Status.into()).map(|()| listener)
        });
        *self = listener.map_or(Self::Closed, |listener| Self::Open(listener.into()));
    }

    pub(super) fn advance(
        &mut self,
        event: Option<&Event>,
        now: Instant,
        node: &Node,
        journal: &Journal,
    ) {
        let Self::Open(listener) = self else { return };
        listener.advance(event, now);
        while let Some(mut caller) = listener.take_connection() {
            // An empty Unix socket takes far more than a report, and a caller that has gone needs none.
            let _ = caller.write(&report(node, journal, now).encode());
        }
    }
}

fn report(node: &Node, journal: &Journal, now: Instant) -> Report {
    let mut waits = node.waits();
    waits.sort_by_key(|wait| std::cmp::Reverse(wait.waited));
    waits.truncate(SHOWN);
    let mut troubles: Vec<_> = node.troubles().take(SHOWN).collect();
    if let (true, Some(longest)) = (troubles.is_empty(), waits.first()) {
        troubles.extend(journal.long_wait_since(now - longest.waited).cloned());
    }
    Report { waits, troubles, failure: node.failure(GroupId::WORLD).cloned() }
}
