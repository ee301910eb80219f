//! The threads that sleep while another drives the sockets. Each is woken only by its own news, so
//! idle waiters cost a busy one nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use rankwire_proto::group::RequestId;
use rankwire_socket::sync::Condvar;

/// What a thread waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Interest {
    Request(RequestId),
    /// Something that is no request of the node: a dial's end, or a group's failure.
    Other,
}

#[derive(Default)]
pub(super) struct Parking {
    /// In the order that they parked.
    parked: BTreeMap<Place, (Instant, Arc<Condvar>)>,
    by_request: HashMap<RequestId, Arc<Condvar>>,
    others: Arc<Condvar>,
    last_place: Place,
}

/// A parked thread's place in the order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place(u64);

impl Parking {
    /// Enters a thread, and gives it what to sleep on.
    pub(super) fn enter(&mut self, interest: Interest, now: Instant) -> (Place, Arc<Condvar>) {
        let signal = match interest {
            Interest::Request(id) => self.by_request.entry(id).or_default().clone(),
            Interest::Other => self.others.clone(),
        };
        self.last_place.0 += 1;
        self.parked.insert(self.last_place, (now, signal.clone()));
        (self.last_place, signal)
    }

    pub(super) fn leave(&mut self, interest: Interest, place: Place) {
        self.parked.remove(&place);
        if let Interest::Request(id) = interest {
            self.by_request.remove(&id);
        }
    }

    pub(super) fn wake(&self, interest: Interest) {
        match interest {
            Interest::Request(id) => {
                self.by_request.get(&id).into_iter().for_each(|it| it.notify_one())
            }
            Interest::Other => self.others.notify_all(),
        }
    }

    pub(super) fn wake_all(&self) {
        self.by_request.values().for_each(|signal| signal.notify_one());
        self.others.notify_all();
    }

    /// Wakes the thread that parked last, if that was after `time`.
    pub(super) fn wake_latest_since(&self, time: Instant) {
        if let Some((_, (_, signal))) = self.parked.last_key_value().filter(|(_, it)| it.0 > time) {
            signal.notify_one();
        }
    }
}
