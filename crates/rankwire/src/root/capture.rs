//! Finds out whether a rule on this host captures the root's port.

use std::net::IpAddr;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::{Duration, Instant};

use rankwire_proto::{Cause, Error};
use rankwire_socket::{Deadline, Listener, Waker, sparing_stdio};

use crate::config::{RootAddress, Setting};
use crate::{Settings, iface, thread};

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
    Resolving(Receiver<Vec<IpAddr>>),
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
                State::Resolving(addresses) => match addresses.try_recv() {
                    Err(TryRecvError::Empty) => return None,
                    addresses => State::Probing(addresses.unwrap_or_default()),
                },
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

/// A dead name server must hold up neither the root nor its end, so this has a thread of its own.
fn resolve(target: iface::Target, waker: Waker) -> State {
    let is_own = |ip: &IpAddr| iface::route(*ip).is_ok_and(|route| route.local);
    if let Some(ip) = target.ip() {
        return State::Probing(Some(ip).into_iter().filter(is_own).collect());
    }
    let (sender, receiver) = channel();
    let started = thread::spawn("rankwire-name", move || {
        let addresses = sparing_stdio(|| target.resolve()).unwrap_or_default();
        let ips = addresses.into_iter().map(|address| address.ip());
        // The root may have ended.
        let _ = sender.send(ips.filter(is_own).collect());
        waker.wake();
    });
    started.map_or(State::Over, |_| State::Resolving(receiver))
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
