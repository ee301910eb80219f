//! Runs one rank of one join on real sockets, for any number of threads.
//!
//! The threads share it through a [`Reactor`]: a caller that waits drives the sockets itself, and a
//! standby thread drives them between calls.

mod core;
mod dials;
mod journal;
mod listeners;
mod rendezvous;
mod services;
mod status_server;

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rankwire_proto::group::{GroupId, Machine, Node, Outcome, Report, RequestId};
use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::Poller;
use rankwire_socket::reactor::{Driven, Guard, Reactor};

pub(crate) use self::core::Core;
use self::rendezvous::{Rendezvous, RootPlace};
use crate::root::{RootNews, RootThread};
use crate::{Settings, UniqueId};

pub(crate) struct Engine {
    reactor: Arc<Reactor<Core>>,
    settings: Settings,
}

/// The engine's lock. Giving it up writes what was queued, and wakes whoever needs to know.
pub(crate) struct Locked<'a>(Guard<'a, Core>);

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
    /// Starts a join, and returns its request. If that fails, call `join_failed`.
    pub(crate) fn start(
        settings: Settings,
        id: Option<&UniqueId>,
        rank: u32,
        nranks: u32,
    ) -> Result<(Arc<Self>, RequestId)> {
        let (rendezvous, poller) =
            (Rendezvous::new(settings.clone(), id, rank, nranks)?, Poller::new()?);
        let (core, join) = Core::new(rendezvous, nranks, poller.clone())?;
        let reactor = Arc::new(Reactor::new(core, poller, settings.cancel().cloned())?);
        let engine = Arc::new(Self { reactor, settings });

        let mut locked = engine.lock()?;
        if let RootPlace::Fixed(address) = &locked.rendezvous.root
            && address.is_started_by(rank)
        {
            let (weak, credentials) = (Arc::downgrade(&engine), &locked.rendezvous.credentials);
            let tell_owner = move |news| hear_from_root(&weak, news);
            match RootThread::start_at(&engine.settings, address, credentials, tell_owner) {
                Ok(root) => locked.root = root,
                Err(error) => {
                    // Other ranks of this host must not follow one that will never lead them.
                    locked.0.break_down(error.clone());
                    return Err(error);
                }
            }
        }
        drop(locked);
        Ok((engine, join))
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        self.reactor.lock().map(Locked)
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
                locked.0.check_breakdown()?;
                locked.node.interrupt(id, reason)
            }
        }
    }

    /// Counts a new `Group`.
    pub(crate) fn add_handle(&self) -> Result<()> {
        let mut locked = self.lock()?;
        if locked.0.is_closed() || locked.node.is_leaving() {
            return Err(Error::invalid("the group is closed"));
        }
        locked.handles += 1;
        Ok(())
    }

    /// Tells whoever can be told of `error`, closes everything, and returns it with our advice.
    pub(crate) fn join_failed(&self, error: Error) -> Error {
        let Ok(mut locked) = self.lock() else { return error };
        match error.cause {
            Cause::Cancelled => locked.node.abort(GroupId::WORLD, "it cancelled the join"),
            _ => locked.node.fail_with_own(GroupId::WORLD, error.clone()),
        }
        let error = locked.rendezvous.advise(error, locked.journal.findings());
        // The join's own error says all that the caller needs.
        let _ = self.leave(locked, GroupId::WORLD);
        error
    }

    /// Closes one `Group`. The last one leaves the job.
    pub(crate) fn close(&self, group: GroupId) -> Result<()> {
        let mut locked = self.lock()?;
        locked.services.drop_alarm(group);
        locked.handles -= 1;
        if locked.handles == 0 {
            return self.leave(locked, group);
        }
        let close = locked.node.close(group);
        locked.wait_for_close(close)
    }

    fn leave(&self, mut locked: Locked, last_group: GroupId) -> Result<()> {
        locked.flush();
        let failure = locked.node.failure(last_group).cloned();
        let root = match locked.root.take() {
            None if locked.node.has_relays() => RootThread::find(locked.rendezvous.key()),
            root => root,
        };
        let leave = locked.node.leave();
        let result = locked.wait_for_close(leave);
        if locked.0.check_breakdown().is_ok() {
            locked.flush();
            locked.0.close();
        }
        let rank = locked.rendezvous.rank;
        drop(locked);
        if let Some(root) = root {
            root.outlast_owner(rank, failure.as_ref(), self.settings.cancel());
        }
        result
    }
}

impl Locked<'_> {
    /// Waits for a request. An error is about the wait, and leaves the request in flight.
    pub(crate) fn wait_for(
        &mut self,
        id: RequestId,
        patience: Patience,
    ) -> Result<Option<Result<Outcome>>> {
        let (until, blocks) = match patience {
            Patience::Full => (None, true),
            Patience::Until(until) => (Some(until), true),
            Patience::None | Patience::Last => (Some(self.now()), false),
        };
        if blocks {
            self.node.set_blocking(id, true);
        } else {
            self.node.note_poll(id);
        }
        let result = self.0.wait(id, until, |core| core.node.poll_request(id));
        if blocks && !matches!(result, Ok(Some(_))) && self.0.check_breakdown().is_ok() {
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
        if !is_over && self.0.check_breakdown().is_ok() {
            self.node.abandon(id);
        }
    }

    fn wait_for_close(&mut self, id: RequestId) -> Result<()> {
        let result = self.wait_for(id, Patience::Full).or_else(|reason| {
            self.0.check_breakdown()?;
            // Peers would take a rank that goes with no goodbye for one that has crashed.
            self.node.hurry(id, reason);
            self.0.wait_uncancelled(id, None, |core| core.node.poll_request(id))
        });
        result?.transpose().map(drop)
    }
}

impl Deref for Locked<'_> {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.0
    }
}

fn hear_from_root(engine: &Weak<Engine>, news: RootNews) {
    if let Some(Ok(mut locked)) = engine.upgrade().as_deref().map(Engine::lock) {
        match news {
            RootNews::Verdict(verdict) if locked.node.is_joining() => {
                locked.node.fail(GroupId::WORLD, verdict)
            }
            RootNews::Verdict(finding) | RootNews::Finding(finding) => {
                locked.node.handle_report(Report::Finding(finding))
            }
        }
    }
}
