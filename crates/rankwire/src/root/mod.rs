//! The root: a thread that runs the matchmaker until the join has ended.

mod capture;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire_proto::clock::Stopwatch;
use rankwire_proto::group::{Action, LinkId, Machine, Matchmaker, PeerId};
use rankwire_proto::{Cause, Endpoint, Error, Result, SocketType};
use rankwire_socket::sync::Mutex;
use rankwire_socket::thread::JoinHandle;
use rankwire_socket::{
    ANY_ID, Cancel, Credentials, Deadline, Dial, DialOptions, Event, Events, ListenOptions,
    Listener, Poller, Retry, Strangers, Waker, random_bytes, random_key,
};

use self::capture::{PortCheck, find_capture};
use crate::config::{RootAddress, Setting};
use crate::wires::Wires;
use crate::{Settings, thread};

/// How long a listener that the join has closed waits to hang up on a crowd of strangers.
pub(crate) const AFTER_THE_JOIN: Duration = Duration::from_millis(50);
const LISTENER: u64 = 1 << 32;
const WAKER: u64 = 2 << 32;
/// An id may wait in a queue before anyone uses it.
const UNUSED_LIFE: Duration = Duration::from_secs(3600);
/// How many ports the root of a unique id tries, in search of one that is not captured.
const PORT_DRAWS: usize = 4;
/// How long whoever holds a fixed root's port gets to show that it is this job's root.
const HOLDER_PATIENCE: Duration = Duration::from_millis(300);
/// How often a named join asks whether the address is free yet.
const TURN_CHECK: Duration = Duration::from_millis(20);

/// A root that a rank's join has started. Dropping it stops the root.
pub(crate) struct Root {
    stop: Arc<Mutex<Option<Stop>>>,
    waker: Waker,
    thread: Option<JoinHandle>,
}

struct Stop {
    verdict: Option<Error>,
    at: Instant,
}

struct Service {
    matchmaker: Matchmaker,
    poller: Poller,
    listener: Option<Listener>,
    strangers: Option<Strangers>,
    wires: Wires,
    stop: Arc<Mutex<Option<Stop>>>,
    /// When to end, though the join has not.
    ends: Option<Instant>,
    /// How long the root of a unique id repeats its verdict.
    linger: Option<Duration>,
    port_check: Option<PortCheck>,
    /// Hears of strangers and the like, and that the root's port is captured.
    on_finding: Box<dyn Fn(Error) + Send>,
}

/// Starts the root of a unique id, on any port.
pub(crate) fn start_anywhere(settings: &Settings) -> Result<Endpoint> {
    let addresses = settings.addresses(&[])?;
    let options =
        listen_options(settings, settings.credentials(random_key())?, Matchmaker::NO_RANK);
    let bind = addresses.bind(settings.port());
    let mut listener = Listener::bind(&bind, &options)?;
    // Nobody can be told of a new port once the id is out, so a captured one is left now.
    let mut captured = Vec::new();
    while captured.len() < PORT_DRAWS && settings.given(Setting::Advertise).is_none() {
        let Some(finding) = find_capture(&mut listener, addresses.advertised[0]) else { break };
        tracing::warn!("{finding}");
        let Ok(next) = Listener::bind(&bind, &options) else { break };
        captured.push(std::mem::replace(&mut listener, next));
    }
    let endpoint = listener.endpoint(addresses.advertised)?;
    let mut service = Service::new(listener, false)?;
    service.ends =
        settings.timeout().and_then(|timeout| Instant::now().checked_add(timeout.max(UNUSED_LIFE)));
    service.linger = Some(settings.timeout().unwrap_or(UNUSED_LIFE));
    thread::spawn("rankwire-root", || service.run())?;
    Ok(endpoint)
}

fn listen_options(settings: &Settings, credentials: Credentials, rank: u32) -> ListenOptions {
    let id = PeerId { rank, nonce: u32::from_le_bytes(random_bytes()) }.into();
    ListenOptions { id, ..settings.listen_options(credentials, SocketType::BOOTSTRAP) }
}

impl Root {
    /// Starts the root at its address. Gives `None` if this job's root is there already: two
    /// processes then claim one rank, and the join will name both.
    pub(crate) fn start(
        settings: &Settings,
        address: &RootAddress,
        credentials: &Credentials,
        on_finding: impl Fn(Error) + Send + 'static,
    ) -> Result<Option<Self>> {
        let Some(listener) = take_address(settings, address, credentials)? else { return Ok(None) };
        let mut service = Service::new(listener, true)?;
        service.on_finding = Box::new(on_finding);
        let (stop, waker) = (service.stop.clone(), Waker::new(&service.poller, WAKER)?);
        service.port_check = PortCheck::new(settings, address, &waker);
        Ok(Some(Self {
            stop,
            waker,
            thread: Some(thread::spawn("rankwire-root", || service.run())?),
        }))
    }

    /// Has the root repeat `verdict`, unless it has its own, for `linger` more. Dropping it then
    /// waits that long.
    pub(crate) fn fail(&self, verdict: Error, linger: Duration) {
        *self.stop.lock() = Some(Stop { verdict: Some(verdict), at: Instant::now() + linger });
        self.waker.wake();
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        self.stop.lock().get_or_insert(Stop { verdict: None, at: Instant::now() });
        self.waker.wake();
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}

/// Listens at a fixed root's address, unless this join's root is there already.
fn take_address(
    settings: &Settings,
    address: &RootAddress,
    credentials: &Credentials,
) -> Result<Option<Listener>> {
    let bind = address.bind();
    let options = listen_options(settings, credentials.clone(), address.starters_rank());
    let mut stopwatch = Stopwatch::start(Instant::now());
    let mut has_time = || {
        let waited = stopwatch.read(Instant::now(), HOLDER_PATIENCE + TURN_CHECK);
        settings.timeout().is_none_or(|timeout| waited < timeout)
    };
    let mut may_wait = settings.is_named();
    loop {
        let error = match Listener::bind(&bind, &options) {
            Ok(listener) => return Ok(Some(listener)),
            Err(error) => error,
        };
        let is_held = error.cause == Cause::PortInUse;
        match is_held.then(|| holders_answer(settings, address, credentials)).flatten() {
            Some(Cause::WrongType) => return Ok(None),
            // Joins with names may overlap, and then take turns. The holder may just have left.
            Some(cause) if may_wait && has_time() => {
                may_wait = cause == Cause::WrongJob;
                settings.cancel().map_or(Ok(()), Cancel::check)?;
                std::thread::sleep(TURN_CHECK);
            }
            _ => return Err(error.with_note(address.note())),
        }
    }
}

/// How the holder of the root's port refuses a dial. Only a holder of the key can refuse us for our
/// type, and a refused caller disturbs no join.
fn holders_answer(
    settings: &Settings,
    address: &RootAddress,
    credentials: &Credentials,
) -> Option<Cause> {
    let options = settings.dial_options(credentials.clone(), SocketType::UNKNOWN);
    let options = DialOptions { wanted: ANY_ID, retry: Retry::Never, ..options };
    let refusal = Dial::new(address.targets(), &options).connect(&Deadline::after(HOLDER_PATIENCE));
    refusal.err().map(|error| error.cause)
}

impl Service {
    fn new(mut listener: Listener, reuses_address: bool) -> Result<Self> {
        let poller = Poller::new()?;
        listener.register(&poller, LISTENER)?;
        Ok(Self {
            matchmaker: Matchmaker::new(reuses_address),
            poller,
            listener: Some(listener),
            strangers: None,
            wires: Wires::default(),
            stop: Arc::default(),
            ends: None,
            linger: None,
            port_check: None,
            on_finding: Box::new(|finding| tracing::warn!("{finding}")),
        })
    }

    fn run(mut self) {
        let mut events = Events::with_capacity(256);
        loop {
            let now = Instant::now();
            events.iter().for_each(|event| self.handle_event(&event, now));
            self.handle_time(now);
            self.pump();
            if self.matchmaker.is_done() || self.ends.is_some_and(|ends| ends <= now) {
                if self.strangers.is_some() {
                    std::thread::sleep(AFTER_THE_JOIN);
                }
                return;
            }
            let listener = self.listener.as_ref().and_then(Listener::deadline);
            let unfinished = self.wires.has_unfinished().then_some(now);
            let next = [
                listener,
                unfinished,
                self.ends,
                self.port_check.as_ref().and_then(PortCheck::deadline),
            ];
            let timeout =
                next.into_iter().flatten().min().map(|next| next.saturating_duration_since(now));
            if let Err(error) = self.poller.wait(&mut events, timeout) {
                return tracing::error!("the root has stopped: {error}");
            }
        }
    }

    fn handle_event(&mut self, event: &Event, now: Instant) {
        match event.key() {
            LISTENER => self.advance_listener(Some(event), now),
            WAKER => {}
            link => self.wires.handle_event(LinkId(link as usize), event, &mut self.matchmaker),
        }
    }

    fn handle_time(&mut self, now: Instant) {
        self.advance_listener(None, now);
        if let Some((check, listener)) = self.port_check.as_mut().zip(self.listener.as_mut())
            && let Some(verdict) = check.advance(listener, now)
        {
            self.matchmaker.fail(verdict.clone());
            (self.on_finding)(verdict);
        }
        if let Some(stop) = &mut *self.stop.lock() {
            stop.verdict.take().into_iter().for_each(|verdict| self.matchmaker.fail(verdict));
            self.ends = Some(stop.at);
        }
        // A join that has begun ends by its ranks' own deadlines.
        if self.matchmaker.verdict().is_some() {
            if let Some(linger) = self.linger.take() {
                self.ends = now.checked_add(linger);
            }
        } else if self.linger.is_some() && self.matchmaker.has_begun() {
            self.ends = None;
        }
    }

    fn advance_listener(&mut self, event: Option<&Event>, now: Instant) {
        let Some(listener) = &mut self.listener else { return };
        listener.advance(event, now);
        while let Some(mut connection) = listener.take_connection() {
            let link = self.matchmaker.handle_accept(connection.peer_id().into());
            match connection.register(&self.poller, link.0 as u64) {
                Ok(()) => self.wires.insert(link, connection, &mut self.matchmaker),
                Err(error) => self.matchmaker.handle_end(link, Some(error)),
            }
        }
        while let Some(finding) = listener.take_finding() {
            match &mut self.port_check {
                Some(check) if finding.cause == Cause::PortHijacked => check.record(finding),
                // Only a rank that has proven the key is refused for this, and it does not retry.
                _ if finding.cause == Cause::SettingsMismatch => self.matchmaker.fail(finding),
                _ => (self.on_finding)(finding),
            }
        }
    }

    fn pump(&mut self) {
        self.wires.resume(&mut self.matchmaker);
        loop {
            while let Some(action) = self.matchmaker.poll_action() {
                match action {
                    Action::Close(link) => self.wires.remove(link),
                    Action::StopListening => {
                        self.strangers = self.listener.take().and_then(Listener::close);
                    }
                    _ => {}
                }
            }
            let Some(link) = self.matchmaker.poll_writable() else { return };
            self.wires.write(link, &mut self.matchmaker);
        }
    }
}
