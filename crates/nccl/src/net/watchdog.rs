//! Watching sends that are done, and whose bytes have not arrived.
//!
//! A send is done once the kernel has its bytes, and NCCL then makes no more calls on its comm. If
//! the path drops large packets, only that comm's socket can tell: the receiver's keepalives still
//! pass, so it would wait for ever. So whichever request of the process is waiting looks for it.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rankwire_socket::sync::Mutex;

use super::comm::CommState;

pub(super) const INTERVAL: Duration = Duration::from_millis(250);

/// Knows every sending comm of a process.
#[derive(Debug, Default)]
pub(super) struct Watchdog(Mutex<Senders>);

#[derive(Debug, Default)]
struct Senders {
    comms: Vec<Weak<Mutex<CommState>>>,
    last_round: Option<Instant>,
}

impl Watchdog {
    pub(super) fn watch(&self, comm: &Arc<Mutex<CommState>>) {
        let comms = &mut self.0.lock().comms;
        if comms.len() == comms.capacity() {
            comms.retain(|comm| comm.strong_count() > 0);
        }
        comms.push(Arc::downgrade(comm));
    }

    /// Checks the comms that no other thread is using, unless that was done a moment ago.
    pub(super) fn check(&self, now: Instant) {
        let Some(mut senders) = self.0.try_lock() else { return };
        if senders.last_round.is_some_and(|last| now < last + INTERVAL) {
            return;
        }
        senders.last_round = Some(now);
        for comm in senders.comms.iter().filter_map(Weak::upgrade) {
            if let Some(mut comm) = comm.try_lock() {
                comm.check_delivery(now);
            }
        }
    }
}
