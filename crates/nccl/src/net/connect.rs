//! Dials that NCCL has begun.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use rankwire_proto::Result;
use rankwire_socket::sync::Mutex;
use rankwire_socket::{Connection, Deadline, Dial, DialOptions, Target};

use super::handle::{Handle, caller_id};
use super::sender::Sender;
use super::widening::Widening;
use super::{Comm, Device, HANDLE_LEN, Net, Options};
use crate::log;

/// NCCL has no call that cancels a dial, and it calls in a loop for one that it still wants.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);
/// By now the peer is probably not in `accept`, and may be waiting in `connect` for us.
const PEER_IS_BUSY: Duration = Duration::from_millis(10);

/// The dials of one communicator that have yet to connect. Dropping this ends them.
#[derive(Debug, Default)]
pub struct Dials(Mutex<HashMap<[u8; HANDLE_LEN], Connecting>>);

#[derive(Debug)]
struct Connecting {
    dial: Dial,
    targets: Vec<Target>,
    options: DialOptions,
    comm: u32,
    started: Instant,
    last_call: Instant,
    has_warned: bool,
}

impl Dials {
    /// The sending comm, once the listener that made `handle` has answered.
    pub fn connect(
        &self,
        net: &Net,
        device: usize,
        handle: &[u8; HANDLE_LEN],
    ) -> Result<Option<Comm>> {
        let now = Instant::now();
        let mut dials = self.0.lock();
        if !dials.contains_key(handle) {
            dials.retain(|_, dial| now.saturating_duration_since(dial.last_call) < ABANDONED_AFTER);
        }
        let mut entry = match dials.entry(*handle) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => {
                let handle = Handle::from_bytes(handle)?;
                entry.insert_entry(Connecting::new(net.device(device)?, &handle, &net.options, now))
            }
        };
        match entry.get_mut().advance(&net.options, now) {
            Ok(Some(flow)) => {
                let sender = entry.remove().into_sender(flow, &net.options);
                Ok(Some(Comm::sending(sender, &net.watchdog)))
            }
            Ok(None) => {
                if now - entry.get().started >= PEER_IS_BUSY {
                    net.devices.iter().for_each(Device::answer_callers);
                }
                Ok(None)
            }
            Err(error) => {
                entry.remove();
                Err(error)
            }
        }
    }
}

impl Connecting {
    fn new(device: &Device, handle: &Handle, options: &Options, now: Instant) -> Self {
        let (targets, comm) = (device.targets(handle), handle.comm.get());
        let options =
            DialOptions { caller: caller_id(comm, false), ..options.dialling(&handle.secret) };
        let dial = Dial::new(targets.iter().cloned(), &options);
        Self { dial, targets, options, comm, started: now, last_call: now, has_warned: false }
    }

    fn advance(&mut self, options: &Options, now: Instant) -> Result<Option<Connection>> {
        self.last_call = now;
        if let Some(flow) = self.dial.progress(&Deadline::now())? {
            return Ok(Some(flow));
        }
        // The listener was there before its handle, so only its process may be late, and not its kernel.
        let waited = now - self.started;
        let is_overdue = waited >= options.link_timeout();
        if waited >= options.timeout() || is_overdue && !self.dial.awaits_reply() {
            return Err(self.dial.diagnosis(Instant::now()));
        }
        if is_overdue && !std::mem::replace(&mut self.has_warned, true) {
            log::warning(&self.dial.diagnosis(Instant::now()).with_note("the wait goes on"));
        }
        Ok(None)
    }

    fn into_sender(mut self, flow: Connection, options: &Options) -> Sender {
        if let Some(route_mismatch) = self.dial.take_finding() {
            log::warning(&route_mismatch);
            // The bound target comes first, and more flows would only wait for it again.
            self.targets.remove(0);
        }
        self.options.caller = caller_id(self.comm, true);
        Sender::new(flow, Widening::new(self.targets, self.options), options)
    }
}
