//! How an engine starts, and how it ends: by a join that fails, or by its last group closing.

use std::sync::{Arc, Weak};
use std::time::Duration;

use rankwire_proto::clock::Stopwatch;
use rankwire_proto::error::Phase;
use rankwire_proto::group::{GroupId, Members, PeerId, RequestId};
use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::reactor::Reactor;

use super::core::Core;
use super::venue::{RootPlace, Venue};
use super::{Engine, Interest, Locked, Patience, State};
use crate::root::Root;
use crate::{Settings, UniqueId};

/// How long a rank that is going waits for callers that are mid-handshake, to tell them why.
const PENDING_CALLERS: Duration = Duration::from_millis(50);
/// How long rank 0 keeps its root after an early verdict, for ranks that start a little later.
const LATECOMERS: Duration = Duration::from_millis(500);
const UNSENT_POLL: Duration = Duration::from_millis(20);

impl Engine {
    /// Starts a join, and returns its request. It must end in `joined` or `join_failed`.
    pub(crate) fn start(
        settings: Settings,
        id: Option<&UniqueId>,
        rank: u32,
        nranks: u32,
    ) -> Result<(Arc<Self>, RequestId)> {
        let (core, join) = Core::new(Venue::new(settings.clone(), id, nranks)?, rank, nranks)?;
        let poller = core.poller.clone();
        let state = State { core, root: None, handles: 0 };
        let reactor = Arc::new(Reactor::new(state, poller, settings.cancel().cloned())?);
        let engine = Arc::new(Self { reactor, settings });

        let mut locked = engine.lock()?;
        if let RootPlace::Fixed(address) = &locked.venue.root
            && address.is_started_by(rank)
        {
            let weak = Arc::downgrade(&engine);
            let root =
                Root::start(&engine.settings, address, &locked.venue.credentials, move |error| {
                    hear_from_root(&weak, error)
                });
            locked.state.root = root?;
        }
        locked.advance_election(None);
        drop(locked);
        Ok((engine, join))
    }

    /// Counts a new `Group`.
    pub(crate) fn add_handle(&self) -> Result<()> {
        let mut locked = self.lock()?;
        if locked.state.is_closed() || locked.node.is_leaving() {
            return Err(Error::invalid("the group is closed"));
        }
        locked.state.handles += 1;
        Ok(())
    }

    /// Tells whoever can be told of `error`, closes everything, and returns it with our advice.
    pub(crate) fn join_failed(&self, error: Error) -> Error {
        let Ok(mut locked) = self.lock() else { return error };
        locked.election = None;
        match error.cause {
            Cause::Cancelled => locked.node.abort(GroupId::WORLD, "it cancelled the join"),
            _ => locked.node.fail_with_own(GroupId::WORLD, error.clone()),
        }
        let verdict = locked.node.failure(GroupId::WORLD).unwrap_or(&error).clone();
        let is_starved = verdict.cause == Cause::FdsExhausted
            && verdict.ranks.contains(locked.node.contact().id.rank);
        if let Some(root) = &locked.state.root {
            let early = matches!(
                error.cause,
                Cause::DuplicateRank | Cause::SizeMismatch | Cause::PeerExited
            );
            root.fail(verdict, if early { LATECOMERS } else { Duration::ZERO });
        }
        let _ = locked.state.poll_once();
        if is_starved {
            // As the ranks that have been told go, those in the accept queue can be told too.
            let _ = locked.wait(Patience::Until(locked.now + LATECOMERS), |_| None::<()>);
        }
        let error = locked.explain_missing_ranks(error);
        let advice = match error.cause {
            Cause::MissingRanks => locked.venue.advice.clone(),
            Cause::SettingsMismatch => self.settings.mismatch_advice(&error),
            _ => None,
        };
        locked.shut_down();
        advice.into_iter().fold(error, Error::with_advice)
    }

    /// Closes one `Group`. The last one leaves the job.
    pub(crate) fn close(&self, group: GroupId, members: &Members) -> Result<()> {
        let mut locked = self.lock()?;
        let is_healthy = locked.node.failure(group).is_none();
        locked.drop_alarm(group);
        locked.state.handles -= 1;
        if locked.state.handles > 0 {
            let close = locked.node.close(group);
            return locked.wait_for_close(close);
        }
        let leave = locked.node.leave();
        let left = locked.wait_for_close(leave);
        let result = left.and_then(|()| locked.wait_for_last_words(is_healthy.then_some(members)));
        locked.shut_down();
        result
    }
}

impl Locked<'_> {
    fn wait_for_close(&mut self, id: RequestId) -> Result<()> {
        let result = self.wait_for(id, Patience::Full).or_else(|reason| {
            self.state.check_breakdown()?;
            // Peers would take a rank that goes with no goodbye for one that has crashed.
            self.node.hurry(id, reason);
            let ended = |state: &mut State| state.core.node.poll_request(id);
            self.state.wait_uncancelled(Interest::Request(id), None, ended)
        });
        result?.transpose().map(drop)
    }

    /// Waits until peers' hosts have our goodbyes or, if the last group has failed, the word that we
    /// have closed the healthy ones. A socket that is closed resets at the next byte from its peer,
    /// and drops what it still holds.
    ///
    /// Giving a link up is an error only for the members of a `healthy` last group, as a shrink may
    /// have left its peer behind.
    fn wait_for_last_words(&mut self, healthy: Option<&Members>) -> Result<()> {
        let (mut stopwatch, mut result) = (Stopwatch::start(self.now), Ok(()));
        let timeout = self.engine.settings.timeout();
        loop {
            let now = self.now;
            let waited = stopwatch.read(now, UNSENT_POLL);
            let mut links = self.wires.links(|it| !it.is_unix() && it.unsent() > 0);
            links.retain(|&link| healthy.is_some() || self.is_leave_on_its_way(link));
            for &link in &links {
                let Some(connection) = self.wires.get(link) else { continue };
                let mut error = match connection.check_link(now, now - waited) {
                    Ok(_) if timeout.is_none_or(|timeout| waited < timeout) => continue,
                    Ok(_) => connection.link_trouble(now).unwrap_or_else(|| {
                        Error::new(Cause::PeerStalled, "").with_likely("that process is stopped")
                    }),
                    Err(error) => error,
                };
                let rank = PeerId::from(connection.peer_id()).rank;
                self.wires.remove(link);
                let (me, peer) = (self.node.contact().id.rank, self.node.party(rank));
                error.summary = format!("{peer} has not taken the last bytes that rank {me} sent");
                let error = error.with_peer(peer).with_phase(Phase::Close);
                match healthy.and_then(|members| members.rank_of(rank)) {
                    Some(_) => result = result.and(Err(error)),
                    None => self.journal.warn(error),
                }
            }
            let pause = Patience::Until(now + UNSENT_POLL);
            if links.is_empty() || self.wait(pause, |_| None::<()>).is_err() {
                return result;
            }
        }
    }

    fn shut_down(mut self) {
        let until = Some(self.now + PENDING_CALLERS);
        let no_callers = |state: &mut State| (!state.core.listeners.has_pending()).then_some(());
        if self.state.wait_uncancelled(Interest::Other, until, no_callers).is_ok() {
            self.pump();
        }
        self.state.close();
    }
}

fn hear_from_root(engine: &Weak<Engine>, error: Error) {
    if let Some(Ok(mut locked)) = engine.upgrade().as_deref().map(Engine::lock) {
        match error.cause {
            Cause::PortHijacked => locked.fail_join(error),
            _ => locked.handle_finding(error),
        }
    }
}
