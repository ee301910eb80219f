//! The threads that sleep while another drives. Each is woken only by its own news, so idle waiters
//! cost a busy one nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use crate::sync::Condvar;

pub(super) struct Parking<I> {
    by_interest: BTreeMap<(I, Ticket), Arc<Condvar>>,
    /// With the time at which each thread parked.
    by_arrival: BTreeMap<Ticket, (Instant, Arc<Condvar>)>,
    last_ticket: Ticket,
}

/// Numbers the parked threads in the order that they came.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

impl<I: Copy + Ord> Parking<I> {
    pub(super) fn new() -> Self {
        Self { by_interest: BTreeMap::new(), by_arrival: BTreeMap::new(), last_ticket: Ticket(0) }
    }

    /// Enters a thread, and gives it the condition variable to sleep on.
    pub(super) fn enter(&mut self, interest: I, now: Instant) -> (Ticket, Arc<Condvar>) {
        self.last_ticket.0 += 1;
        let signal = Arc::new(Condvar::new());
        self.by_interest.insert((interest, self.last_ticket), signal.clone());
        self.by_arrival.insert(self.last_ticket, (now, signal.clone()));
        (self.last_ticket, signal)
    }

    pub(super) fn leave(&mut self, interest: I, ticket: Ticket) {
        self.by_interest.remove(&(interest, ticket));
        self.by_arrival.remove(&ticket);
    }

    pub(super) fn wake(&self, interest: I) {
        if self.by_interest.is_empty() {
            return;
        }
        let waiters = (interest, Ticket(0))..=(interest, self.last_ticket);
        for (_, signal) in self.by_interest.range(waiters) {
            signal.notify_one();
        }
    }

    pub(super) fn wake_all(&self) {
        for signal in self.by_interest.values() {
            signal.notify_one();
        }
    }

    /// The thread that parked last: when it did, and what it sleeps on.
    pub(super) fn latest(&self) -> Option<(Instant, &Condvar)> {
        let (_, (parked_at, signal)) = self.by_arrival.last_key_value()?;
        Some((*parked_at, signal))
    }
}
