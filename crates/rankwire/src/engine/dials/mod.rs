//! The dials in progress, and finding out why one does not connect.

mod explain;

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use rankwire_proto::group::{self, Answer, Contact, GroupId, LinkId, Machine};
use rankwire_proto::{Cause, Error, Result, SocketType};
use rankwire_socket::{Connection, Dial, Event, ListenerReport, Retry, Target};

use super::core::{Core, Key};
use super::venue::RootPlace;
use crate::Link;

/// How often a dial that has not connected is diagnosed, and its rank asked about it.
const CHECK_EVERY: Duration = Duration::from_secs(1);
/// How long a port that a rank has moved to gets, before that rank is asked again.
const NEW_PORT: Duration = Duration::from_millis(300);
/// A peer that has taken the connection and says nothing is taken for slow this long, or for a
/// third of the timeout.
const SLOW_PEER: Duration = Duration::from_secs(5);

/// What a dial is for. It is registered under this key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Purpose {
    Link(LinkId),
    /// A connection for the caller, with the number of its ticket.
    Service(usize),
}

#[derive(Default)]
pub(super) struct Dials {
    by_purpose: HashMap<Purpose, Dialling, foldhash::fast::FixedState>,
    timers: BTreeSet<(Instant, Purpose)>,
    /// The ports that ranks have moved to, and were reached at.
    moved: Vec<(u32, u16)>,
}

struct Dialling {
    dial: Dial,
    /// `None` for the root.
    peer: Option<Contact>,
    started: Instant,
    next_check: Instant,
    timer: Instant,
    /// The last diagnosis.
    trouble: Option<Error>,
    report: Option<ListenerReport>,
    /// The newest port that the peer has opened for us.
    moved_to: Option<u16>,
    /// Whether the tree may still reach the peer.
    on_tree: bool,
}

impl Dials {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|timer| timer.0)
    }

    pub(super) fn troubles(&self) -> impl Iterator<Item = &Error> {
        self.by_purpose.values().filter_map(|dialling| dialling.trouble.as_ref())
    }

    pub(super) fn remove(&mut self, purpose: Purpose) {
        self.take(purpose);
    }

    fn take(&mut self, purpose: Purpose) -> Option<Dialling> {
        let dialling = self.by_purpose.remove(&purpose)?;
        self.timers.remove(&(dialling.timer, purpose));
        Some(dialling)
    }

    fn put(&mut self, purpose: Purpose, mut dialling: Dialling) {
        let check = dialling.next_check;
        dialling.timer = dialling.dial.deadline().map_or(check, |due| due.min(check));
        self.timers.insert((dialling.timer, purpose));
        self.by_purpose.insert(purpose, dialling);
    }

    fn select(&self, wanted: impl Fn(&Dialling) -> bool) -> Vec<Purpose> {
        self.by_purpose
            .iter()
            .filter(|(_, dialling)| wanted(dialling))
            .map(|(&key, _)| key)
            .collect()
    }
}

impl Core {
    pub(super) fn start_dial(&mut self, purpose: Purpose, target: group::Target, kind: SocketType) {
        let (targets, peer) = match target {
            group::Target::Root => (self.venue.root_targets(), None),
            group::Target::Local(peer) => {
                (vec![Target::unix(&self.venue.rank_name(peer.id))], Some(peer))
            }
            group::Target::Remote(mut peer) => {
                let moved = self.dials.moved.iter().rfind(|moved| moved.0 == peer.id.rank);
                peer.port = moved.map_or(peer.port, |moved| moved.1);
                (self.venue.remote_targets(&peer), Some(peer))
            }
        };
        let mut options = self.venue.dial_options(
            kind,
            self.node.contact().id,
            peer.as_ref().map(|peer| peer.id),
        );
        if peer.is_none() && matches!(self.venue.root, RootPlace::Fixed(_)) {
            // NCCL's retry count is for a listener that exists. This one's rank may start much later.
            options.retry = Retry::UntilDeadline;
        }
        let mut dial = Dial::new(targets, &options);
        let registered = dial.register(&self.poller, Key::from(purpose).into());
        let (started, next_check) = (self.now, self.now + CHECK_EVERY);
        let dialling = Dialling {
            dial,
            peer,
            started,
            next_check,
            timer: started,
            trouble: None,
            report: None,
            moved_to: None,
            on_tree: true,
        };
        match registered {
            Ok(()) => self.run_dial(purpose, dialling, None),
            Err(error) => self.end_dial(purpose, Err(error)),
        }
    }

    /// Returns whether there is such a dial.
    pub(super) fn advance_dial(&mut self, purpose: Purpose, event: Option<&Event>) -> bool {
        self.dials.take(purpose).map(|dialling| self.run_dial(purpose, dialling, event)).is_some()
    }

    pub(super) fn advance_due_dials(&mut self) {
        let due = self.dials.timers.iter().take_while(|timer| timer.0 <= self.now);
        for purpose in due.map(|timer| timer.1).collect::<Vec<_>>() {
            self.advance_dial(purpose, None);
        }
    }

    /// A wait may be about to end, and should end with the latest diagnosis.
    pub(super) fn refresh_diagnoses(&mut self) {
        for purpose in
            self.dials.select(|dialling| dialling.trouble.is_some() || dialling.peer.is_none())
        {
            if let Some(mut dialling) = self.dials.take(purpose) {
                self.diagnose(purpose, &mut dialling);
                self.dials.put(purpose, dialling);
            }
        }
    }

    pub(super) fn dial_diagnosis(&self, purpose: Purpose) -> Option<Error> {
        self.dials.by_purpose.get(&purpose).map(|dialling| self.judge(dialling))
    }

    /// Ends a dial with its diagnosis.
    pub(super) fn give_up_dial(&mut self, purpose: Purpose) {
        if let Some(dialling) = self.dials.take(purpose) {
            self.end_dial(purpose, Err(self.judge(&dialling)));
        }
    }

    /// Drops a link's dial. If it was in trouble, the group has found another way.
    pub(super) fn cancel_dial(&mut self, link: LinkId) {
        let Some(dialling) = self.dials.take(Purpose::Link(link)) else { return };
        // A refusal alone may only mean that the rank has left.
        let is_notable = dialling.report.is_some()
            || self.node.is_joining()
            || self.now - dialling.started >= CHECK_EVERY;
        if let Some(trouble) = dialling.trouble.filter(|_| is_notable && dialling.peer.is_some()) {
            self.journal.finding(trouble.with_note("the group has found another way"));
        }
    }

    pub(super) fn handle_answer(&mut self, rank: u32, answer: &Answer) {
        for purpose in
            self.dials.select(|d| d.peer.as_ref().is_some_and(|peer| peer.id.rank == rank))
        {
            let Some(mut dialling) = self.dials.take(purpose) else { continue };
            let refused = dialling.dial.cause(self.now) == Some(Cause::Refused);
            match *answer {
                Answer::Listening { report, moved_to } => {
                    if dialling.report.replace(report).is_none() {
                        dialling.next_check = self.now + NEW_PORT;
                    }
                    let moved = dialling
                        .peer
                        .clone()
                        .zip(moved_to)
                        .map(|(peer, port)| Contact { port, ..peer });
                    self.diagnose(purpose, &mut dialling);
                    let targets = moved.iter().flat_map(|moved| self.venue.remote_targets(moved));
                    targets.for_each(|target| dialling.dial.add_target(target));
                    dialling.moved_to = moved_to;
                }
                Answer::Unknown if !refused => dialling.on_tree = false,
                Answer::Left | Answer::Unknown => {
                    self.end_dial(purpose, Err(self.gone(&dialling, answer)));
                    continue;
                }
            }
            self.run_dial(purpose, dialling, None);
        }
    }

    fn run_dial(&mut self, purpose: Purpose, mut dialling: Dialling, event: Option<&Event>) {
        match dialling.dial.advance(event, self.now) {
            Ok(None) => {
                // A rank that has left should fail its callers at once.
                let is_news = dialling.trouble.is_none() && dialling.peer.is_some();
                let refused = is_news && dialling.dial.cause(self.now) == Some(Cause::Refused);
                if refused || dialling.next_check <= self.now {
                    dialling.next_check = self.now + CHECK_EVERY;
                    self.check_dial(purpose, &mut dialling);
                }
                self.dials.put(purpose, dialling);
            }
            Ok(Some(connection)) => {
                if matches!(purpose, Purpose::Service(_)) && dialling.trouble.is_some() {
                    self.node.set_holdup(None);
                }
                self.note_detour(&mut dialling, &connection);
                if let (Purpose::Link(link), None) = (purpose, &dialling.peer) {
                    self.liveness.root = Some(link);
                    match self.venue.leader_addresses(&connection) {
                        Ok(addresses) => self.node.set_addresses(addresses),
                        Err(error) => self.node.fail_with_own(GroupId::WORLD, error),
                    }
                }
                self.end_dial(purpose, Ok(connection));
            }
            Err(_) => self.end_dial(purpose, Err(self.judge(&dialling))),
        }
    }

    fn end_dial(&mut self, purpose: Purpose, result: Result<Connection>) {
        match (purpose, result) {
            (Purpose::Link(link), Ok(connection)) => {
                self.node.handle_connect(link, connection.peer_id().into());
                self.add_wire(link, connection);
            }
            (Purpose::Link(link), Err(error)) => self.node.handle_end(link, Some(error)),
            (Purpose::Service(ticket), result) => self.services.connected(ticket, result),
        }
    }

    fn check_dial(&mut self, purpose: Purpose, dialling: &mut Dialling) {
        let Some(rank) = dialling.peer.as_ref().map(|peer| peer.id.rank) else {
            self.try_root_at_home(&mut dialling.dial);
            return self.diagnose(purpose, dialling);
        };
        let slow = self.venue.settings.timeout().map_or(SLOW_PEER, |it| SLOW_PEER.min(it / 3));
        if dialling.dial.awaits_reply() && self.now - dialling.started < slow {
            return;
        }
        self.diagnose(purpose, dialling);
        if dialling.on_tree || dialling.dial.cause(self.now) == Some(Cause::Refused) {
            self.node.ask(rank);
        }
    }

    fn try_root_at_home(&self, dial: &mut Dial) {
        let RootPlace::Fixed(root) = &self.venue.root else { return };
        let me = self.node.contact();
        let is_rank_zero = |link: &Link| link.peer == Some(0) && link.addresses.is_none();
        let cause = dial.cause(self.now);
        // A reset from our own link is another host's, where a second rank 0 may be about to start.
        let is_next_door = || {
            cause == Some(Cause::Refused)
                && dial.evidence(self.now).paths.iter().all(|path| path.gateway.is_none())
        };
        let has_rank_zero = || me.id.rank == 0 || self.links().iter().any(is_rank_zero);
        if root.is_here().unwrap_or_else(has_rank_zero) && !is_next_door() {
            let targets = self.venue.root_targets_at_home(&me.host, cause);
            targets.into_iter().for_each(|target| dial.add_target(target));
        }
    }

    fn diagnose(&mut self, purpose: Purpose, dialling: &mut Dialling) {
        let trouble = self.judge(dialling);
        match purpose {
            Purpose::Link(link) => self.node.handle_trouble(link, Some(trouble.clone())),
            Purpose::Service(ticket) if self.services.is_awaited(ticket) => {
                self.node.set_holdup(Some(trouble.clone()));
            }
            Purpose::Service(_) => {}
        }
        dialling.trouble = Some(trouble);
    }

    /// Reports what a dial had to work around.
    fn note_detour(&mut self, dialling: &mut Dialling, connection: &Connection) {
        if let Some(finding) = dialling.dial.take_finding()
            && !connection.interface().is_some_and(|used| self.venue.is_runner_up(&used))
        {
            self.journal.finding(finding);
        }
        let (Some(peer), Some(address), Some(_)) =
            (&dialling.peer, connection.peer_addr(), dialling.report)
        else {
            return;
        };
        let port = address.port();
        let Some(finding) =
            dialling.trouble.take().filter(|_| ![peer.port, peer.device_port].contains(&port))
        else {
            return;
        };
        self.dials.moved.push((peer.id.rank, port));
        self.journal.finding(explain::moved(finding, peer, port));
    }
}
