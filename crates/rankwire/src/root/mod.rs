//! The root on real sockets: a thread that drives its state machine for as long as that lasts.

mod address;
mod capture;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rankwire_proto::group::{Action, Machine, PeerId, Root, RootSetup};
use rankwire_proto::{Cause, Endpoint, Error, JobKey, Result, log};
use rankwire_socket::reactor::{Driven, Reactor};
use rankwire_socket::sync::ForkSafe;
use rankwire_socket::thread::JoinHandle;
use rankwire_socket::{
    Bind, Cancel, Credentials, Events, ListenOptions, Listener, Poller, random_key,
};

use self::address::{listen_options, take_address};
use self::capture::{PortCheck, find_capture};
use crate::config::{RootAddress, Setting};
use crate::driver::{AFTER_THE_JOIN, Driver};
use crate::{Settings, thread};

/// How many ports the root of a unique id tries, in search of one that is not captured.
const PORT_DRAWS: usize = 4;
/// How often a rank that waits for its root looks at its cancel flag.
const CANCEL_CHECK: Duration = Duration::from_millis(50);

/// The roots of unique ids in this process, by their keys. A rank that leaves must not let the
/// process exit while one of them relays for its job.
static RUNNING: ForkSafe<Vec<(Tag, Weak<Reactor<State>>)>> = ForkSafe::new(Vec::new());

type Tag = [u8; 16];

/// A root in this process. Dropping it stops a root that a rank's join has started.
pub(crate) struct RootThread {
    reactor: Arc<Reactor<State>>,
    /// `None` for the root of a unique id, which ends by itself.
    thread: Option<JoinHandle>,
}

/// What a root tells the rank that started it.
pub(crate) enum RootNews {
    /// Strangers and the like.
    Finding(Error),
    /// The root's port is captured, so the join cannot succeed.
    Verdict(Error),
}

struct State {
    root: Root,
    driver: Driver,
    now: Instant,
    listener: usize,
    /// How to listen at a fixed address again.
    fixed: Option<(Bind, ListenOptions)>,
    port_check: Option<PortCheck>,
    tell_owner: Arc<dyn Fn(RootNews) + Send + Sync>,
}

/// Starts the root of a unique id, on any port.
pub(crate) fn start_anywhere(settings: &Settings) -> Result<Endpoint> {
    let (addresses, key) = (settings.addresses(&[])?, random_key());
    let options = listen_options(settings, settings.credentials(key.clone())?, PeerId::ROOT.rank);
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
    let log_it = |(RootNews::Finding(error) | RootNews::Verdict(error))| tracing::warn!("{error}");
    let reactor =
        State::start(listener, RootSetup { is_fixed: false, timeout: settings.timeout() }, log_it)?;
    spawn(reactor.clone())?;
    RUNNING.with(|running| {
        running.retain(|(_, root)| root.strong_count() > 0);
        running.push((tag(&key), Arc::downgrade(&reactor)));
    });
    Ok(endpoint)
}

fn tag(key: &JobKey) -> Tag {
    key.tag(b"running root")
}

fn spawn(reactor: Arc<Reactor<State>>) -> Result<JoinHandle> {
    thread::spawn("rankwire-root", move || {
        let Ok(mut guard) = reactor.lock() else { return };
        let is_over = guard.wait((), None, |state| state.root.is_over().then_some(()));
        match is_over {
            Ok(_) if guard.driver.has_strangers() => {
                drop(guard.unlocked(|| std::thread::sleep(AFTER_THE_JOIN)))
            }
            Err(error) if !guard.is_closed() => log::warn!("the root has stopped: {error}"),
            _ => {}
        }
        guard.close();
    })
}

impl RootThread {
    /// Starts the root at its address. Gives `None` if this job's root is there already: two
    /// processes then claim one rank, and the join will name both.
    pub(crate) fn start_at(
        settings: &Settings,
        address: &RootAddress,
        credentials: &Credentials,
        tell_owner: impl Fn(RootNews) + Send + Sync + 'static,
    ) -> Result<Option<Self>> {
        let options = listen_options(settings, credentials.clone(), address.starters_rank());
        let Some(listener) = take_address(settings, address, &options)? else { return Ok(None) };
        let reactor = State::start(
            listener,
            RootSetup { is_fixed: true, timeout: settings.timeout() },
            tell_owner,
        )?;
        reactor.lock()?.fixed = Some((address.bind(), options));
        reactor.lock()?.port_check = PortCheck::new(settings, address, reactor.waker());
        Ok(Some(Self { thread: Some(spawn(reactor.clone())?), reactor }))
    }

    /// The root of the unique id that has this key, if it runs in this process.
    pub(crate) fn find(key: &JobKey) -> Option<Self> {
        let tag = tag(key);
        let reactor =
            RUNNING.with(|running| running.iter().find(|(own, _)| *own == tag)?.1.upgrade())?;
        Some(Self { reactor, thread: None })
    }

    /// Has the root pass `verdict` on. The root may be waiting for the caller's lock.
    pub(crate) fn fail_after_unlock(&self, verdict: Error) {
        let reactor = self.reactor.clone();
        log::after_unlock(move || {
            if let Ok(mut guard) = reactor.lock() {
                guard.root.fail(verdict);
            }
        });
    }

    /// Waits for as long as the root is needed, now that a rank of this process has left.
    pub(crate) fn outlast_owner(
        self,
        owner: u32,
        failure: Option<&Error>,
        cancel: Option<&Cancel>,
    ) {
        let Ok(mut guard) = self.reactor.lock() else { return };
        guard.root.handle_owner_left(owner, failure);
        while !cancel.is_some_and(Cancel::is_set) {
            let until = Some(guard.now + CANCEL_CHECK);
            if guard.wait((), until, |state| state.root.is_over().then_some(())) != Ok(None) {
                return;
            }
        }
    }
}

impl Drop for RootThread {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take()
            && let Ok(mut guard) = self.reactor.lock()
        {
            guard.close();
            drop(guard);
            thread.join();
        }
    }
}

impl State {
    fn start(
        listener: Listener,
        setup: RootSetup,
        tell_owner: impl Fn(RootNews) + Send + Sync + 'static,
    ) -> Result<Arc<Reactor<Self>>> {
        let (poller, now) = (Poller::new()?, Instant::now());
        let mut driver = Driver::new(PeerId::ROOT, poller.clone());
        let listener = driver.listen_for_join(listener)?;
        let state = Self {
            root: Root::new(setup, now),
            driver,
            now,
            listener,
            fixed: None,
            port_check: None,
            tell_owner: Arc::new(tell_owner),
        };
        Reactor::new(state, poller, None).map(Arc::new)
    }

    fn carry_out_actions(&mut self) {
        while let Some(action) = self.root.poll_action() {
            match (self.driver.carry_out(action, self.now, &mut self.root), &mut self.port_check) {
                (Some(Action::Finding(finding)), Some(check))
                    if finding.cause == Cause::PortHijacked =>
                {
                    check.record(finding)
                }
                (Some(Action::Finding(finding)), _) => self.tell(RootNews::Finding(finding)),
                (Some(Action::ListenAgain), _) => self.listen_again(),
                _ => {}
            }
        }
    }

    fn listen_again(&mut self) {
        let Some((bind, options)) = &self.fixed else { return };
        let listener = Listener::bind(bind, options);
        if let Err(error) = listener.and_then(|listener| self.driver.listen_for_join(listener)) {
            self.tell(RootNews::Finding(
                error.with_note("the root wants it back, to resume a link"),
            ));
        }
    }

    fn tell(&self, news: RootNews) {
        let tell_owner = self.tell_owner.clone();
        log::after_unlock(move || tell_owner(news));
    }
}

impl Driven for State {
    type Interest = ();

    const NAME: &'static str = "root";
    const EVENTS_PER_WAIT: usize = 256;

    fn read_clock(&mut self) {
        self.now = Instant::now();
        self.root.set_time(self.now);
    }

    fn now(&self) -> Instant {
        self.now
    }

    fn deadline(&self) -> Option<Instant> {
        let port_check = self.port_check.as_ref().and_then(PortCheck::deadline);
        [self.root.poll_timeout(), self.driver.deadline(self.now), port_check]
            .into_iter()
            .flatten()
            .min()
    }

    fn advance(&mut self, events: &Events) {
        self.read_clock();
        for event in events.iter() {
            self.driver.handle_event(&event, self.now, &mut self.root);
            self.carry_out_actions();
        }
        self.driver.advance(self.now, &mut self.root);
        self.carry_out_actions();
        match (&mut self.port_check, self.driver.listener(self.listener)) {
            (Some(check), Some(listener)) => {
                if let Some(verdict) = check.advance(listener, self.now) {
                    self.root.fail(verdict.clone());
                    self.tell(RootNews::Verdict(verdict));
                }
            }
            (check, _) => *check = None,
        }
        while self.root.handle_timeout() {}
        self.flush();
    }

    fn flush(&mut self) {
        self.carry_out_actions();
        while self.driver.write_next(&mut self.root) {
            self.carry_out_actions();
        }
    }

    fn drain_news(&mut self, mut wake: impl FnMut(())) {
        if self.root.is_over() {
            wake(());
        }
    }

    fn close(&mut self) {
        self.driver.close();
    }
}
