//! Finds out who leads this host: the first rank to bind its Unix name.

use std::time::{Duration, Instant};

use rankwire_proto::clock::Stopwatch;
use rankwire_proto::group::{GroupId, Machine, PeerId};
use rankwire_proto::{Cause, Result, SocketType};
use rankwire_socket::{Dial, DialOptions, Event, Listener, Retry, Target};

use super::core::{Core, Key};
use super::venue::RootPlace;

const RETRY: Duration = Duration::from_millis(2);
/// A leader refuses dials between its bind and its listen, and drops them as it closes the name. A
/// holder that does so for this long is no rank. Giving up too soon would count one host as two.
const REFUSING_HOLDER: Duration = Duration::from_secs(2);
/// The most that counts of the time between two refusals, since either side may have been stopped.
const REFUSAL_GAP: Duration = Duration::from_millis(100);
/// How long a join with no root waits for a holder whose queue is full, so that the kernel does not
/// tell whose it is.
const FULL_HOLDER: Duration = Duration::from_secs(5);

pub(super) struct Election {
    /// Counts the names that strangers hold.
    counter: u32,
    dial: Option<Dial>,
    /// When to try the name again or, during a dial, to look at its holder.
    due: Instant,
    /// How long the holder has refused every dial.
    refusing: Option<Stopwatch>,
}

impl Election {
    pub(super) fn new(now: Instant) -> Self {
        Self { counter: 0, dial: None, due: now, refusing: None }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.dial.as_ref().and_then(Dial::deadline).map_or(self.due, |dial| dial.min(self.due))
    }

    fn retry(&mut self, now: Instant) {
        self.dial = None;
        self.due = now + RETRY;
    }

    fn next_name(&mut self, now: Instant) {
        *self = Self { counter: self.counter + 1, ..Self::new(now + RETRY) };
    }
}

impl Core {
    pub(super) fn advance_election(&mut self, event: Option<&Event>) {
        if let Err(error) = self.try_election(event) {
            self.election = None;
            self.node.fail_with_own(GroupId::WORLD, error);
        }
    }

    fn try_election(&mut self, event: Option<&Event>) -> Result<()> {
        let (now, me) = (self.now, self.node.contact().id);
        let Some(election) = &mut self.election else { return Ok(()) };
        if election.dial.is_none() && election.due <= now {
            let name = self.venue.host_name(election.counter);
            if let Some(listener) = Listener::try_bind_unix(&name, &self.venue.listen_options(me))?
            {
                self.election = None;
                self.listeners.add_host_name(listener, &self.poller)?;
                self.listeners.claim_public_name(&self.venue, me, &self.poller)?;
                match self.venue.root {
                    RootPlace::Nowhere => self.node.lead_alone(),
                    _ => self.node.lead(),
                }
                self.open_desk();
                return Ok(());
            }
            let options = DialOptions {
                retry: Retry::Never,
                same_user: !self.venue.may_have_other_users(),
                ..self.venue.dial_options(SocketType::BOOTSTRAP, me, None)
            };
            let dial = Dial::new([Target::unix(&name)], &options);
            election.dial.insert(dial).register(&self.poller, Key::Election.into())?;
            election.due = now + FULL_HOLDER;
        }
        let Some(dial) = &mut election.dial else { return Ok(()) };
        match dial.advance(event, now) {
            // A holder that says nothing may be a leader that is stopped, for however long. A root
            // would take a second leader for a second host. With no root, that join just fails.
            Ok(None) if election.due <= now => match self.venue.root {
                RootPlace::Nowhere if !dial.awaits_reply() => election.next_name(now),
                _ => election.due = now + FULL_HOLDER,
            },
            Ok(None) => {}
            Ok(Some(mut connection)) => {
                self.election = None;
                let pid = connection.peer_process().map_or(0, |process| process.pid);
                let link = self.node.follow(PeerId::from(connection.peer_id()), pid);
                match connection.register(&self.poller, Key::Link(link).into()) {
                    Ok(()) => self.add_wire(link, connection),
                    Err(error) => self.node.handle_end(link, Some(error)),
                }
            }
            Err(error) => match error.cause {
                Cause::WrongJob => {
                    election.next_name(now);
                    self.journal.finding(error.with_note("this job's ranks meet at another name"));
                }
                Cause::FdsExhausted | Cause::WrongVersion | Cause::System => return Err(error),
                Cause::Refused | Cause::NotAPeer => {
                    let refusing = election.refusing.get_or_insert(Stopwatch::start(now));
                    if refusing.read(now, REFUSAL_GAP) >= REFUSING_HOLDER {
                        election.next_name(now);
                    } else {
                        election.retry(now);
                    }
                }
                _ => {
                    election.refusing = None;
                    election.retry(now);
                }
            },
        }
        Ok(())
    }
}
