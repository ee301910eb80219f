//! Finds out whether a rule on this host captures the root's port.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use rankwire_proto::{Cause, Error};
use rankwire_socket::lookup::Lookup;
use rankwire_socket::{Deadline, Listener, Waker};

use crate::config::{RootAddress, Setting};
use crate::{Settings, iface};

/// A join that ends sooner than this is never checked.
const CHECK_AFTER: Duration = Duration::from_millis(200);

/// Checks a fixed root at each address of this host that its setting stands for. The port counts as
/// captured only if none of them works.
pub(super) struct PortCheck {
    state: State,
    note: String,
    finding: Option<Error>,
}

enum State {
    Due(Instant, iface::Target, Waker),
    Resolving(Lookup),
    /// The addresses that are left.
    Probing(Vec<IpAddr>),
    Over,
}

impl PortCheck {
    /// Behind NAT, a host that cannot reach itself proves nothing.
    pub(super) fn new(settings: &Settings, root: &RootAddress, waker: &Waker) -> Option<Self> {
        settings.given(Setting::Advertise).is_none().then(|| Self {
            state: State::Due(Instant::now() + CHECK_AFTER, root.target.clone(), waker.clone()),
            note: root.note(),
            finding: None,
        })
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Due(at, ..) => Some(at),
            _ => None,
        }
    }

    /// Takes the listener's finding about a probe that failed.
    pub(super) fn record(&mut self, finding: Error) {
        self.finding.get_or_insert(finding);
    }

    /// Gives the verdict, once, if the port is captured. Advance the listener first.
    pub(super) fn advance(&mut self, listener: &mut Listener, now: Instant) -> Option<Error> {
        loop {
            self.state = match &mut self.state {
                State::Due(at, target, waker) if *at <= now => {
                    resolve(target.clone(), waker.clone())
                }
                State::Resolving(lookup) => {
                    let addresses = lookup.take_answer(Duration::ZERO)?.unwrap_or_default();
                    probing(addresses.iter().map(|address| address.ip()))
                }
                State::Probing(_) if listener.is_probing() => return None,
                State::Probing(_) if listener.report().reaches_itself == Some(true) => State::Over,
                State::Probing(left) => match left.pop() {
                    Some(ip) if listener.probe(ip, now).is_ok() => continue,
                    Some(_) => State::Over,
                    None => {
                        self.state = State::Over;
                        return Some(self.finding.take()?.with_note(&self.note));
                    }
                },
                State::Due(..) | State::Over => return None,
            };
        }
    }
}

/// A dead name server must hold up neither the root nor its end, so a name is not waited for.
fn resolve(target: iface::Target, waker: Waker) -> State {
    match target.ip() {
        Some(ip) => probing([ip].into_iter()),
        None => Lookup::start(target, move || waker.wake()).map_or(State::Over, State::Resolving),
    }
}

/// Starts on those of `ips` that are this host's own.
fn probing(ips: impl Iterator<Item = IpAddr>) -> State {
    State::Probing(ips.filter(|&ip| iface::route(ip).is_ok_and(|route| route.local)).collect())
}

/// Checks a listener that nobody drives yet. It sleeps only if the port is captured.
pub(super) fn find_capture(listener: &mut Listener, ip: IpAddr) -> Option<Error> {
    listener.probe(ip, Instant::now()).ok()?;
    while let Some(due) = listener.deadline().filter(|_| listener.is_probing()) {
        std::thread::sleep(
            due.saturating_duration_since(Instant::now()).min(Duration::from_millis(2)),
        );
        listener.progress(&Deadline::now()).ok()?;
    }
    std::iter::from_fn(|| listener.take_finding())
        .find(|finding| finding.cause == Cause::PortHijacked)
}
