//! The listeners of one NIC, which all of its comms share.
//!
//! NCCL asks for a listener for each comm. Sharing them keeps a process to two ports a NIC, which
//! a port range can hold and which are checked once. They also outlast `closeListen`, so a sender
//! can add flows later.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire_proto::error::Phase;
use rankwire_proto::judge::seconds;
use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::sync::Mutex;
use rankwire_socket::{
    Bind, Connection, Deadline, Events, ListenOptions, Listener, Poller, Port, random_bytes,
};

use super::handle::{Handle, parse_caller_id};
use super::receiver::Receiver;
use super::{Comm, HANDLE_LEN, Net, Options, Watchdog};
use crate::log;
use crate::stream::MAX_FLOWS;

/// How many ports to try in search of one that no rule on this host captures.
const PORT_DRAWS: usize = 8;

#[derive(Debug)]
pub(super) struct Acceptor {
    /// The handle of every comm, but for the comm's number.
    handle: Handle,
    poller: Poller,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// One that any route can reach, and then perhaps one that is bound to the NIC.
    listeners: Vec<Listener>,
    events: Events,
    arrivals: HashMap<u32, Arrivals>,
    next_comm: u32,
}

/// The flows that have been admitted for one comm, and not yet collected.
#[derive(Debug, Default)]
struct Arrivals {
    first: Option<Connection>,
    extra: Vec<Connection>,
}

impl Acceptor {
    /// Listens at a NIC's own address and a last resort. With a `device`, also through that alone.
    pub(super) fn open(ips: [IpAddr; 2], device: Option<&str>, options: &Options) -> Result<Self> {
        let mut handle = Handle::new(random_bytes(), ips);
        let (poller, options) = (Poller::new()?, options.listening(&handle.secret));
        let [own, last_resort] = ips;

        let plain = Bind { ip: (own == last_resort).then_some(own), port: Port::Any, device: None };
        let mut listeners = vec![listen_uncaptured(&plain, own, &options)?];
        handle.port = listeners[0].port().into();
        if let Some(device) = device {
            let bound = Bind { ip: Some(own), port: Port::Any, device: Some(device.into()) };
            match listen_uncaptured(&bound, own, &options) {
                Ok(listener) => {
                    handle.device_port = listener.port().into();
                    listeners.push(listener);
                }
                Err(error) => log::warning(&error.with_note(format!(
                    "so the routing table decides whether this end answers through {device}"
                ))),
            }
        }
        for (key, listener) in (0..).zip(&mut listeners) {
            listener.register(&poller, key)?;
        }
        let events = Events::with_capacity(64);
        let state = State { listeners, events, arrivals: HashMap::new(), next_comm: 0 };
        Ok(Self { handle, poller, state: Mutex::new(state) })
    }

    /// Whether it belongs to the parent of this forked process.
    pub(super) fn is_inherited(&self) -> bool {
        self.poller.is_inherited()
    }

    /// Advances every handshake, unless another thread is doing so.
    pub(super) fn answer_callers(&self) {
        let Some(mut state) = self.state.try_lock() else { return };
        let State { listeners, events, arrivals, .. } = &mut *state;
        if let Err(error) = self.poller.wait(events, Some(Duration::ZERO)) {
            return log::warning(&error);
        }
        let now = Instant::now();
        for (key, listener) in (0..).zip(listeners) {
            for event in events.iter().filter(|event| event.key() == key) {
                listener.advance(Some(&event), now);
            }
            listener.advance(None, now);
            while let Some(finding) = listener.take_finding() {
                log::warning(&finding);
            }
            while let Some(mut flow) = listener.take_connection() {
                let (comm, is_extra) = parse_caller_id(flow.peer_id());
                // A flow for a comm that has closed is dropped, which tells its sender.
                match (arrivals.get_mut(&comm), flow.deregister()) {
                    (_, Err(error)) => log::warning(&error),
                    (Some(its), _) if !is_extra && its.first.is_none() => its.first = Some(flow),
                    (Some(its), _) if is_extra && its.extra.len() < MAX_FLOWS => {
                        its.extra.push(flow)
                    }
                    _ => {}
                }
            }
        }
    }
}

/// Binds, and dials the port from this host to see that it leads to the listener. That takes no
/// time unless the port is captured, and then a tenth of a second.
fn listen_uncaptured(bind: &Bind, ip: IpAddr, options: &ListenOptions) -> Result<Listener> {
    // These stay open meanwhile, so that their ports are not drawn again.
    let mut captured = Vec::new();
    let mut finding = None;
    while captured.len() < PORT_DRAWS {
        let mut listener = match Listener::bind(bind, options) {
            Ok(listener) => listener,
            Err(error) if captured.is_empty() => return Err(error),
            Err(_) => break,
        };
        // A probe that cannot start says nothing against the port.
        let _ = listener.probe(ip, Instant::now());
        while listener.is_probing() {
            listener.progress(&Deadline::after(Duration::from_millis(1)))?;
        }
        if listener.report().reaches_itself != Some(false) {
            finding.inspect(log::warning);
            return Ok(listener);
        }
        finding = listener.take_finding().or(finding);
        captured.push(listener);
    }
    // A host that drops all its own connections to that address may still take its peers'.
    finding.inspect(log::warning);
    Ok(captured.remove(0))
}

/// One comm's share of an [`Acceptor`].
#[derive(Debug)]
pub(super) struct Inlet {
    acceptor: Arc<Acceptor>,
    comm: u32,
}

impl Inlet {
    /// The next flow that the sender has added, after advancing the handshakes.
    pub(super) fn extra_flow(&self) -> Option<Connection> {
        self.collect(|arrivals| arrivals.extra.pop())
    }

    fn collect(&self, take: fn(&mut Arrivals) -> Option<Connection>) -> Option<Connection> {
        // NCCL's data thread must not wait for its set-up thread, and both come back.
        let collect =
            || self.acceptor.state.try_lock()?.arrivals.get_mut(&self.comm).and_then(take);
        collect().or_else(|| {
            self.acceptor.answer_callers();
            collect()
        })
    }
}

impl Drop for Inlet {
    fn drop(&mut self) {
        if !self.acceptor.is_inherited() {
            self.acceptor.state.lock().arrivals.remove(&self.comm);
        }
    }
}

/// What NCCL calls a listen comm: it waits for one sender.
#[derive(Debug)]
pub struct Listening {
    /// It passes to the comm.
    inlet: Option<Inlet>,
    options: Arc<Options>,
    watchdog: Arc<Watchdog>,
    /// When `accept` was first called.
    since: Option<Instant>,
    has_warned: bool,
}

impl Listening {
    pub(super) fn new(acceptor: Arc<Acceptor>, net: &Net) -> (Self, [u8; HANDLE_LEN]) {
        let mut state = acceptor.state.lock();
        let comm = state.next_comm;
        state.next_comm = comm.wrapping_add(1);
        state.arrivals.insert(comm, Arrivals::default());
        drop(state);
        let mut handle = acceptor.handle.clone();
        handle.comm = comm.into();
        let inlet = Some(Inlet { acceptor, comm });
        let (options, watchdog) = (net.options.clone(), net.watchdog.clone());
        (Self { inlet, options, watchdog, since: None, has_warned: false }, handle.to_bytes())
    }

    /// The receiving comm, once its sender has connected.
    pub fn accept(&mut self) -> Result<Option<Comm>> {
        let Some(inlet) = self.inlet.take() else {
            return Err(Error::invalid("this listener has already accepted its one connection"));
        };
        if let Some(flow) = inlet.collect(|arrivals| arrivals.first.take()) {
            let receiver = Receiver::new(flow, inlet, self.options.threads);
            return Ok(Some(Comm::receiving(receiver, &self.watchdog)));
        }
        let inlet = self.inlet.insert(inlet);
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited >= self.options.timeout() {
            return Err(no_sender(&inlet.acceptor, waited));
        }
        // The sender may only be late. If it cannot get through, it says why by this time.
        if waited >= self.options.link_timeout() && !std::mem::replace(&mut self.has_warned, true) {
            log::warning(&no_sender(&inlet.acceptor, waited).with_note("the wait goes on"));
        }
        Ok(None)
    }
}

fn no_sender(acceptor: &Acceptor, waited: Duration) -> Error {
    let summary = format!(
        "no sender has connected to {} in {}",
        acceptor.handle.addresses()[0],
        seconds(waited)
    );
    let mut error = Error::new(Cause::NoAnswer, summary)
        .with_phase(Phase::Listen)
        .with_likely("the sending rank is late, has failed, is kept out by a firewall, or has not loaded this plugin")
        .with_advice("that rank's own error tells these apart; RANKWIRE_TIMEOUT sets how long to wait");
    let state = acceptor.state.lock();
    let reports = state.listeners.iter().map(|it| format!("the listener at {it} {}", it.report()));
    error.evidence.notes = reports.collect();
    error
}
