//! Runs one rank of one join on real sockets, for any number of threads.
//!
//! The threads share it through a [`Reactor`]: a caller that waits drives the sockets itself, and a
//! standby thread drives them between calls.

mod core;
mod desk;
mod dials;
mod election;
mod journal;
mod lifecycle;
mod listeners;
mod liveness;
mod services;
mod venue;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire_proto::group::{Node, Outcome, RequestId};
use rankwire_proto::{Result, log};
use rankwire_socket::Events;
use rankwire_socket::reactor::{Driven, Guard, Reactor};

pub(crate) use self::core::Core;
use crate::Settings;
use crate::root::Root;

pub(crate) struct Engine {
    reactor: Arc<Reactor<State>>,
    settings: Settings,
}

struct State {
    core: Core,
    root: Option<Root>,
    /// How many `Group`s are open.
    handles: usize,
}

/// What a thread waits for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Interest {
    Request(RequestId),
    /// Something that is no request of the node: a dial's end, or a group's failure.
    Other,
}

/// The engine's lock. Giving it up writes what was queued, and wakes whoever needs to know.
pub(crate) struct Locked<'a> {
    engine: &'a Engine,
    state: Guard<'a, State>,
}

/// How long a wait may last.
#[derive(Clone, Copy)]
pub(crate) enum Patience {
    /// Until the request's own deadline.
    Full,
    Until(Instant),
    /// Only take in what has already come.
    None,
    /// Like `None`, and the request is about to be dropped, which must not wait either.
    Last,
}

impl Patience {
    /// How much of it is left.
    pub(crate) fn left(self) -> Duration {
        match self {
            Self::Full => Duration::MAX,
            Self::Until(until) => until.saturating_duration_since(Instant::now()),
            Self::None | Self::Last => Duration::ZERO,
        }
    }
}

impl Engine {
    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        Ok(Locked { engine: self, state: self.reactor.lock()? })
    }

    /// Has a thread drive the sockets between calls. Starting it while the join is in flight keeps
    /// that off the path from the last rank's arrival to everyone's release.
    pub(crate) fn start_standby(&self, caller_will_wait: bool) -> Result<()> {
        self.reactor.start_standby("rankwire", caller_will_wait)
    }

    /// Starts a request and waits for it. The node uses nothing of it once this returns or unwinds.
    pub(crate) fn call(
        &self,
        start: impl FnOnce(&mut Node) -> Result<Option<RequestId>>,
    ) -> Result<Outcome> {
        let mut locked = self.lock()?;
        let Some(id) = start(&mut locked.node)? else { return Ok(Outcome::default()) };
        match locked.wait_for(id, Patience::Full) {
            Ok(Some(result)) => result,
            Ok(None) => unreachable!("a wait with full patience ends with a result or an error"),
            Err(reason) => {
                locked.state.check_breakdown()?;
                locked.node.interrupt(id, reason)
            }
        }
    }
}

impl Driven for State {
    type Interest = Interest;

    const NAME: &'static str = "group";

    fn read_clock(&mut self) {
        self.core.read_clock();
    }

    fn now(&self) -> Instant {
        self.core.now
    }

    fn deadline(&self) -> Option<Instant> {
        self.core.deadline()
    }

    fn advance(&mut self, events: &Events) {
        self.core.advance(events);
    }

    fn flush(&mut self) {
        self.core.pump();
    }

    fn drain_news(&mut self, mut wake: impl FnMut(Interest)) {
        for id in self.core.node.drain_ended() {
            wake(Interest::Request(id));
        }
        if std::mem::take(&mut self.core.services.has_news) {
            wake(Interest::Other);
        }
    }

    fn close(&mut self) {
        self.core.close();
        // The sinks are the application's code, and the root's thread may be waiting for our lock.
        let owned = (self.core.close_services(), self.root.take());
        log::after_unlock(move || drop(owned));
    }
}

impl Locked<'_> {
    /// Waits for a request. An error is about the wait, and leaves the request in flight.
    pub(crate) fn wait_for(
        &mut self,
        id: RequestId,
        patience: Patience,
    ) -> Result<Option<Result<Outcome>>> {
        let blocks = matches!(patience, Patience::Full | Patience::Until(_));
        if blocks {
            self.node.set_blocking(id, true);
        } else {
            self.node.note_poll(id);
        }
        let result =
            self.wait_as(Interest::Request(id), patience, |core| core.node.poll_request(id));
        if blocks && !matches!(result, Ok(Some(_))) && self.state.check_breakdown().is_ok() {
            self.node.set_blocking(id, false);
        }
        result
    }

    /// Gives up on a request. One that cannot go on without the caller's memory is waited for if
    /// `may_wait`, and otherwise aborts its group.
    pub(crate) fn abandon(&mut self, id: RequestId, may_wait: bool) {
        let is_over = may_wait
            && (self.node.try_abandon(id).is_ok()
                || matches!(self.wait_for(id, Patience::Full), Ok(Some(_))));
        if !is_over && self.state.check_breakdown().is_ok() {
            self.node.abandon(id);
        }
    }

    /// Drives the sockets, or parks while another thread does, until `ready` gives something.
    pub(crate) fn wait<T>(
        &mut self,
        patience: Patience,
        ready: impl FnMut(&mut Core) -> Option<T>,
    ) -> Result<Option<T>> {
        self.wait_as(Interest::Other, patience, ready)
    }

    fn wait_as<T>(
        &mut self,
        interest: Interest,
        patience: Patience,
        mut ready: impl FnMut(&mut Core) -> Option<T>,
    ) -> Result<Option<T>> {
        let until = match patience {
            Patience::Full => None,
            Patience::Until(until) => Some(until),
            Patience::None | Patience::Last => Some(self.now),
        };
        self.state.wait(interest, until, |state| ready(&mut state.core))
    }
}

impl Deref for Locked<'_> {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.state.core
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.state.core
    }
}
