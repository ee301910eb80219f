//! How an engine starts, and how it ends: by a join that fails, or by its last group closing.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rankwire_proto::error::Phase;
use rankwire_proto::group::{GroupId, Members, PeerId, RequestId};
use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::sync::{Condvar, Mutex};
use rankwire_socket::{Events, Generation, Waker};

use super::core::{Core, Key};
use super::venue::{RootPlace, Venue};
use super::{EVENTS_PER_WAIT, Engine, Locked, Patience, Standby, State};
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
        let (poller, waker) = (core.poller.clone(), Waker::new(&core.poller, Key::Waker.into())?);
        settings.cancel().into_iter().for_each(|cancel| cancel.subscribe(&waker));
        let state = Mutex::new(State {
            core,
            events: Some(Events::with_capacity(EVENTS_PER_WAIT)),
            driver_wakes: None,
            parked: 0,
            standby: None,
            root: None,
            handles: 0,
            closed: false,
        });
        let generation = Generation::current();
        let engine =
            Arc::new(Self { state, changed: Condvar::new(), poller, waker, settings, generation });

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
        if locked.state.closed || locked.node.is_leaving() {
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
        let _ = locked.poll_once();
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
        locked.node.release(group);
        locked.wake_all();
        locked.state.handles -= 1;
        if locked.state.handles > 0 {
            return locked.node.take_lost_send(Some(group)).map_or(Ok(()), Err);
        }
        let deadline = self.settings.timeout().and_then(|timeout| locked.now.checked_add(timeout));
        let leave = locked.node.leave();
        let result = locked.wait_for(leave, Patience::Full).or_else(|reason| {
            // Peers would take a rank that goes with no goodbye for one that has crashed.
            locked.node.hurry_leave(reason);
            locked.wait_until(None, None, |core| core.node.poll_request(leave))
        });
        let mut result = result.and_then(Option::transpose).map(drop);
        if result.is_ok() && is_healthy {
            result = locked.wait_for_acknowledgements(members, deadline);
        }
        let lost = locked.node.take_lost_send(None);
        locked.shut_down();
        lost.map_or(result, Err)
    }
}

impl Locked<'_> {
    /// A socket that is closed resets at the next byte from its peer, and drops what it still holds.
    /// Giving a link up is an error only for `members`, as a shrink may have left its peer behind.
    fn wait_for_acknowledgements(
        &mut self,
        members: &Members,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let (since, mut result) = (self.now, Ok(()));
        loop {
            let (now, links) = (self.now, self.wires.links(|it| !it.is_unix() && it.unsent() > 0));
            for &link in &links {
                let Some(connection) = self.wires.get(link) else { continue };
                let mut error = match connection.check_link(now, since) {
                    Ok(_) if deadline.is_none_or(|deadline| now < deadline) => continue,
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
                match members.rank_of(rank) {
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
        let until = self.now + PENDING_CALLERS;
        let _ = self
            .wait_until(Some(until), None, |core| (!core.listeners.has_pending()).then_some(()));
        self.pump();
        self.state.closed = true;
        self.close();
        let sinks = self.close_services();
        self.wake_all();
        let (standby, root) = (self.state.standby.take(), self.state.root.take());
        drop(self);
        drop((sinks, root));
        standby.into_iter().for_each(Standby::stop);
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
