//! A rank's state machine together with its sockets. Nothing here sleeps.

use std::time::Instant;

use rankwire_proto::group::{
    Action, Claim, Contact, GroupId, LinkId, Machine, Node, PeerId, Report, RequestId, Setup,
    Target,
};
use rankwire_proto::{Error, Result, SocketType, log};
use rankwire_socket::reactor::Driven;
use rankwire_socket::{Connection, Event, Events, Poller, random_bytes};

use super::dials::{Dials, Progress};
use super::journal::Journal;
use super::listeners::Listeners;
use super::rendezvous::Rendezvous;
use super::services::Services;
use super::status_server::StatusServer;
use crate::Link;
use crate::driver::{Driver, Key};
use crate::root::RootThread;

pub(crate) struct Core {
    pub node: Node,
    pub services: Services,
    pub(super) rendezvous: Rendezvous,
    pub(super) journal: Journal,
    pub(super) root: Option<RootThread>,
    /// How many `Group`s are open.
    pub(super) handles: usize,
    now: Instant,
    driver: Driver,
    listeners: Listeners,
    dials: Dials,
    status: StatusServer,
}

impl Core {
    /// Opens a rank's listeners, and returns the request for its join.
    pub(super) fn new(
        rendezvous: Rendezvous,
        nranks: u32,
        poller: Poller,
    ) -> Result<(Self, RequestId)> {
        let id = PeerId { rank: rendezvous.rank, nonce: u32::from_le_bytes(random_bytes()) };
        let mut driver = Driver::new(id, poller);
        let listeners = Listeners::open(&rendezvous, id, &mut driver)?;
        let [port, device_port] = listeners.ports(&mut driver);
        let (host, addresses) = (rendezvous.host.clone(), rendezvous.own_addresses());
        let setup = Setup {
            me: Contact { id, host, pid: std::process::id(), addresses, port, device_port },
            nranks,
            has_root: rendezvous.has_root(),
            timeout: rendezvous.settings.timeout(),
            link_timeout: rendezvous.settings.tuning().link_timeout,
            agreed: rendezvous.settings.agreed().to_vec(),
        };
        let now = Instant::now();
        let (node, join) = Node::new(setup, now)?;
        let (services, journal, dials) = Default::default();
        let status = StatusServer::new(now, nranks);
        Ok((
            Self {
                node,
                services,
                rendezvous,
                journal,
                root: None,
                handles: 0,
                now,
                driver,
                listeners,
                dials,
                status,
            },
            join,
        ))
    }

    pub(crate) fn findings(&self) -> Vec<Error> {
        self.journal.findings().to_vec()
    }

    pub(crate) fn links(&self) -> Vec<Link> {
        self.driver
            .connections()
            .filter(|connection| !connection.is_relayed())
            .map(Link::of)
            .collect()
    }

    fn handle_event(&mut self, event: &Event) {
        match self.driver.handle_event(event, self.now, &mut self.node) {
            Some(Key::Link(link)) => self.advance_dial(link, Some(event)),
            Some(Key::Status) => {
                self.status.advance(Some(event), self.now, &self.node, &self.journal)
            }
            _ => {}
        }
        // A dial that the node has dropped must not go on to connect.
        self.carry_out_actions();
    }

    fn carry_out_actions(&mut self) {
        while let Some(connection) = self.driver.take_other_connection() {
            self.services.accept(connection);
        }
        loop {
            if let Some(report) = self.listeners.take_report(&mut self.driver) {
                self.node.handle_report(Report::Listener(report));
            }
            let Some(action) = self.node.poll_action() else { return };
            if let Some(action) = self.driver.carry_out(action, self.now, &mut self.node) {
                self.carry_out(action);
            }
        }
    }

    /// Carries out an action that only a rank asks for.
    fn carry_out(&mut self, action: Action) {
        let Self { node, services, rendezvous, journal, driver, listeners, dials, .. } = self;
        match action {
            Action::BindHostName(number) => {
                let claim = listeners.bind_host_name(number, rendezvous, driver);
                if let Ok(Claim::Won { .. }) = claim {
                    self.status.open(node, rendezvous, driver.poller());
                }
                node.handle_report(Report::HostName(claim));
            }
            Action::Dial(link, target) => self.start_dial(link, &target),
            Action::AddTarget(link, target) => {
                dials.add_target(link, &target, rendezvous);
                self.advance_dial(link, None);
            }
            Action::InspectDial(link) => {
                if let Some(state) = dials.inspect(link, self.now, rendezvous) {
                    node.handle_report(Report::Dialling(link, state));
                }
            }
            Action::Close(link) => {
                dials.remove(link);
                services.take_dialled(link);
            }
            Action::Pair { link, peer, socket_type, ticket } => {
                self.open_pair(link, peer, socket_type, ticket)
            }
            Action::InspectListener(ip) => listeners.probe(ip, self.now, rendezvous, driver),
            Action::OpenPort => {
                node.handle_report(Report::Port(listeners.open_port(rendezvous, driver)))
            }
            Action::CheckDescriptors => {
                if let Err(error) = Poller::new() {
                    node.handle_report(Report::Starved(error));
                }
            }
            Action::Failed(group) => {
                if let Some(failure) = node.failure(group) {
                    services.raise_alarm(group, failure);
                    if let (Some(root), GroupId::WORLD) = (&self.root, group) {
                        root.fail_after_unlock(failure.clone());
                    }
                }
            }
            Action::Finding(finding) => journal.finding(finding),
            Action::LongWait(warning) => journal.long_wait(warning, self.now),
            Action::Warn(warning) => log::warn!(target: "rankwire", "{warning}"),
            action => unreachable!("the driver carries out {action:?}"),
        }
    }

    fn start_dial(&mut self, link: LinkId, target: &Target) {
        if let Target::Rank { contact, is_local, gives_way: true, .. } = target
            && let Some((index, is_calling)) =
                self.listeners.look_for(contact.id, *is_local, self.now, &mut self.driver)
        {
            self.driver.advance_listener(index, None, self.now, &mut self.node);
            if is_calling {
                return self.node.handle_report(Report::Crossing(link));
            }
        }
        match self.dials.add(
            link,
            target,
            self.node.contact().id,
            &self.rendezvous,
            self.driver.poller(),
        ) {
            Ok(()) => self.advance_dial(link, None),
            Err(error) => self.node.handle_report(Report::Ended(link, Some(error))),
        }
    }

    fn advance_dial(&mut self, link: LinkId, event: Option<&Event>) {
        let (connection, is_root, finding) =
            match self.dials.advance(link, event, self.now, &self.rendezvous) {
                Some(Progress::Connected { connection, is_root, finding }) => {
                    (*connection, is_root, finding)
                }
                Some(Progress::Failing(state)) => {
                    return self.node.handle_report(Report::Dialling(link, state));
                }
                None => return,
            };
        if let Some(finding) = finding
            && !connection.interface().is_some_and(|used| self.rendezvous.is_runner_up(&used))
        {
            self.journal.finding(finding);
        }
        let is_awaited = self.node.is_connect_awaited(link);
        let addresses = is_root.then(|| self.rendezvous.leader_addresses(&connection));
        let (peer, party) = (connection.peer_id().into(), connection.peer_party());
        self.node.handle_report(Report::Connected { link, peer, party, addresses });
        if connection.socket_type() == SocketType::BOOTSTRAP {
            self.driver.add_link(link, connection, &mut self.node);
        } else {
            self.services.keep_dialled(link, Ok(connection), is_awaited);
        }
    }

    fn open_pair(
        &mut self,
        link: LinkId,
        peer: PeerId,
        socket_type: SocketType,
        ticket: Option<LinkId>,
    ) {
        let callers_end = match Connection::relayed_pair(
            peer.into(),
            socket_type,
            &self.rendezvous.settings.tuning(),
        ) {
            Ok([ours, callers]) => {
                self.driver.register_link(link, ours, &mut self.node);
                Ok(callers)
            }
            Err(error) => {
                self.node.handle_report(Report::Ended(link, Some(error.clone())));
                Err(error)
            }
        };
        match (ticket, callers_end) {
            (Some(ticket), connection) => {
                self.dials.remove(ticket);
                self.services.keep_dialled(ticket, connection, false);
            }
            (None, Ok(connection)) => self.services.accept(connection),
            (None, Err(error)) => self.journal.finding(error),
        }
    }
}

impl Driven for Core {
    type Interest = RequestId;

    const NAME: &'static str = "group";

    fn read_clock(&mut self) {
        self.now = Instant::now();
        self.node.set_time(self.now);
    }

    fn now(&self) -> Instant {
        self.now
    }

    fn deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.node.poll_timeout(),
            self.driver.deadline(self.now),
            self.dials.deadline(),
            self.status.deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn advance(&mut self, events: &Events) {
        self.read_clock();
        if self.status.is_due(self.now) {
            self.status.open(&self.node, &self.rendezvous, self.driver.poller());
        }
        for event in events.iter() {
            self.handle_event(&event);
        }
        if self.deadline().is_some_and(|due| due <= self.now) {
            self.carry_out_actions();
            self.driver.advance(self.now, &mut self.node);
            for link in self.dials.due(self.now) {
                self.carry_out_actions();
                self.advance_dial(link, None);
            }
            self.status.advance(None, self.now, &self.node, &self.journal);
            while self.node.handle_timeout() {
                self.carry_out_actions();
            }
        }
        self.flush();
    }

    fn flush(&mut self) {
        self.carry_out_actions();
        while self.driver.write_next(&mut self.node) {
            self.carry_out_actions();
        }
        self.carry_out_actions();
    }

    fn drain_news(&mut self, wake: impl FnMut(RequestId)) {
        self.node.drain_ended().for_each(wake);
    }

    fn close(&mut self) {
        self.driver.close();
        self.dials = Dials::default();
        self.status = StatusServer::Closed;
        // The sinks are the application's code, and the root's thread may be waiting for our lock.
        let owned = (std::mem::take(&mut self.services), self.root.take());
        log::after_unlock(move || drop(owned));
    }
}
