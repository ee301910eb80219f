//! How a simulated process gets its links: the host's election, dials, and the real handshake.

use std::time::Duration;

use bytes::Bytes;
use rankwire_proto::error::{Party, Phase};
use rankwire_proto::group::{Answer, LinkId, Machine, Node, Target};
use rankwire_proto::handshake::{self, Admission, Answering, Dialled, Dialling, Nonce};
use rankwire_proto::{Cause, Error, SocketType};

use super::Root;
use super::driver::Driver;
use super::network::{Address, SocketId};
use super::process::Life;

const FIRST_RETRY: Duration = Duration::from_millis(1);
const LAST_RETRY: Duration = Duration::from_millis(500);
/// How often a failing dial is reported, besides at its first refusal.
const REPORT: Duration = Duration::from_secs(1);

pub(super) enum Stage {
    Connecting,
    Dialling(Box<Dialling>),
    Answering(Box<Answering>, Address),
    Open(LinkId),
}

pub(super) struct Dial {
    /// `None` for a follower's dial of its host's name.
    link: Option<LinkId>,
    address: Address,
    socket: Option<SocketId>,
    retry_at: Duration,
    backoff: Duration,
    report_at: Duration,
    refused: bool,
}

impl Dial {
    pub(super) fn deadline(&self) -> Duration {
        if self.socket.is_some() { self.report_at } else { self.report_at.min(self.retry_at) }
    }
}

impl Driver<'_, '_> {
    pub(super) fn hold_election(&mut self) {
        let name = Address::Name(self.job.scenario.launches[self.index].host);
        self.process.ending.parent = self.network.listener(name);
        if self.process.ending.parent.is_some() {
            return self.add_dial(None, name);
        }
        self.network.set_listener(name, Some(self.index));
        let alone = self.job.scenario.root == Root::Nowhere;
        self.with_node(if alone { Node::lead_alone } else { Node::lead });
    }

    pub(super) fn dial(&mut self, link: LinkId, target: &Target) {
        let address = match target {
            Target::Root => Address::Root,
            Target::Local(contact) | Target::Remote(contact) => {
                // A garbled contact leads to some other process.
                Address::Process(contact.pid as usize % self.job.scenario.launches.len())
            }
        };
        if let Address::Process(peer) = address
            && self.with_node(|node| node.is_joining())
        {
            self.process.ending.parent = Some(peer);
        }
        self.add_dial(Some(link), address);
    }

    fn add_dial(&mut self, link: Option<LinkId>, address: Address) {
        let (socket, report_at) = (Some(self.connect(address)), self.now + REPORT);
        let (retry_at, backoff) = (self.now, FIRST_RETRY);
        let dial = Dial { link, address, socket, retry_at, backoff, report_at, refused: false };
        self.process.dials.reserve_exact(1);
        self.process.dials.push(dial);
    }

    fn connect(&mut self, address: Address) -> SocketId {
        self.now += self.job.scenario.costs.connection;
        let socket = self.network.connect(self.index, address, self.now);
        self.process.sockets.insert(socket, Stage::Connecting);
        socket
    }

    /// Drops a link, or the dial that was to become it.
    pub(super) fn close_link(&mut self, link: LinkId) {
        self.process.troubled.remove(&link);
        let dial = self.process.dials.extract_if(.., |dial| dial.link == Some(link)).next();
        let open = self.process.links.get_mut(link.0).and_then(Option::take);
        open.or(dial.and_then(|dial| dial.socket)).into_iter().for_each(|id| self.close_socket(id));
    }

    fn close_socket(&mut self, id: SocketId) {
        self.process.sockets.remove(&id);
        self.network.close(id, self.now);
    }

    /// Closes a listener, and with it the connections that it has not answered.
    pub(super) fn stop_listening(&mut self, address: Address) {
        if self.network.listener(address) != Some(self.index) {
            return;
        }
        self.network.set_listener(address, None);
        let unanswered = self.process.sockets.iter().filter(|(_, stage)| {
            matches!(stage, Stage::Answering(answering, at) if *at == address && !answering.is_greeted())
        });
        let unanswered: Vec<_> = unanswered.map(|(&id, _)| id).collect();
        unanswered.into_iter().for_each(|id| self.close_socket(id));
    }

    pub(super) fn accept(&mut self, id: SocketId, address: Address) {
        self.now += self.job.scenario.costs.connection;
        if self.network.listener(address) != Some(self.index) {
            return self.close_socket(id);
        }
        self.process.sockets.insert(id, Stage::Answering(Box::default(), address));
    }

    pub(super) fn say_hello(&mut self, id: SocketId) {
        let ids = (self.job.id(self.index).into(), self.job.id(self.network.peer(id)).into());
        let (credentials, nonce) = (&self.job.credentials, self.nonce());
        let dialling = Dialling::new(credentials, SocketType::BOOTSTRAP, ids, false, nonce);
        self.write(id, Bytes::copy_from_slice(dialling.hello()));
        self.process.sockets.insert(id, Stage::Dialling(Box::new(dialling)));
    }

    /// Takes the bytes that the handshake wants off the front.
    pub(super) fn shake_hands(&mut self, id: SocketId, bytes: &[u8]) -> usize {
        let nonce = self.nonce();
        match self.process.sockets.get_mut(&id) {
            Some(Stage::Dialling(dialling)) => {
                let len = dialling.wanted().min(bytes.len());
                match dialling.receive(&bytes[..len]) {
                    Some(Dialled::Accepted(proof)) => self.win_dial(id, &proof),
                    other => assert_eq!(other, None, "one job's handshakes succeed"),
                }
                len
            }
            Some(Stage::Answering(answering, _)) => {
                let admission = Admission {
                    credentials: self.job.credentials.clone(),
                    id: self.job.id(self.index).into(),
                    types: Vec::new(),
                    encrypt: false,
                };
                let len = answering.wanted(&admission).min(bytes.len());
                match answering.receive(&admission, &bytes[..len], || nonce) {
                    Some(handshake::Answer::Reply(reply)) => {
                        self.write(id, Bytes::copy_from_slice(&reply));
                    }
                    Some(handshake::Answer::Admit(caller)) => {
                        let link = self.brain().with(|m| m.handle_accept(caller.id.into()));
                        self.open(id, link);
                    }
                    other => assert_eq!(other, None, "one job's handshakes succeed"),
                }
                len
            }
            _ => bytes.len(),
        }
    }

    fn win_dial(&mut self, id: SocketId, proof: &[u8]) {
        if matches!(self.process.life, Life::Going(_)) {
            return self.close_socket(id);
        }
        let dial = self.process.dials.extract_if(.., |dial| dial.socket == Some(id)).next();
        self.write(id, Bytes::copy_from_slice(proof));
        let peer = self.network.peer(id);
        let peer_id = self.job.id(peer);
        let link =
            self.with_node(|node| match dial.expect("a socket that dials has a dial").link {
                Some(link) => {
                    node.handle_connect(link, peer_id);
                    link
                }
                None => node.follow(peer_id, peer as u32),
            });
        self.open(id, link);
    }

    fn open(&mut self, id: SocketId, link: LinkId) {
        let process = &mut *self.process;
        process.links.resize(process.links.len().max(link.0 + 1), None);
        assert_eq!(process.links[link.0].replace(id), None, "a link's id is free");
        process.sockets.insert(id, Stage::Open(link));
        process.ending.connections += 1;
        process.ending.linked.push(self.network.peer(id));
    }

    /// A socket has ended before its handshake did.
    pub(super) fn lose_attempt(&mut self, id: SocketId) {
        self.close_socket(id);
        let dials = &mut self.process.dials;
        let Some(at) = dials.iter().position(|dial| dial.socket == Some(id)) else { return };
        let dial = &mut dials[at];
        if !dial.refused {
            dial.report_at = self.now;
        }
        (dial.socket, dial.refused, dial.retry_at) = (None, true, self.now + dial.backoff);
        dial.backoff = LAST_RETRY.min(dial.backoff * 2);
        if dial.link.is_none() {
            dials.remove(at);
            if matches!(self.process.life, Life::Joining(_)) {
                self.hold_election();
            }
        }
    }

    /// Retries the dials that are due, and reports those that have failed for a while.
    pub(super) fn tend_dials(&mut self) {
        for at in 0..self.process.dials.len() {
            let Dial { link, address, socket, retry_at, report_at, refused, .. } =
                self.process.dials[at];
            if socket.is_none() && retry_at <= self.now {
                self.process.dials[at].socket = Some(self.connect(address));
            }
            if report_at > self.now {
                continue;
            }
            self.process.dials[at].report_at = self.now + REPORT;
            let Some(link) = link else { continue };
            let stage = socket.and_then(|id| self.process.sockets.get(&id));
            let cut = socket.is_some_and(|id| self.network.cut_at(id).is_some());
            let cause = match stage {
                // The peer is only slow.
                Some(Stage::Dialling(_)) if !cut => None,
                _ if refused && !cut => Some(Cause::Refused),
                _ => Some(Cause::NoAnswer),
            };
            let trouble = cause.map(|cause| self.path_error(cause, address));
            let rank = trouble.as_ref().and_then(|trouble| trouble.peer.rank);
            self.with_node(|node| {
                node.handle_trouble(link, trouble);
                rank.into_iter().for_each(|rank| node.ask(rank));
            });
        }
    }

    pub(super) fn handle_answer(&mut self, rank: u32, answer: &Answer) {
        let gone = |dial: &&Dial| match (dial.address, answer) {
            (Address::Process(peer), _) if self.job.id(peer).rank != rank => false,
            (Address::Process(_), Answer::Left) => true,
            (Address::Process(_), Answer::Unknown) => dial.refused,
            _ => false,
        };
        let dial = self.process.dials.iter().find(gone);
        if let Some(&Dial { link: Some(link), address, .. }) = dial {
            let error = self.path_error(Cause::PeerExited, address);
            self.with_node(|node| node.handle_end(link, Some(error)));
        }
    }

    /// Stands in for what the socket layer finds.
    pub(super) fn path_error(&self, cause: Cause, to: Address) -> Error {
        let party = |index: usize| Party {
            rank: self.job.scenario.launches.get(index).map(|launch| launch.rank),
            pid: Some(index as u32),
            ..Party::default()
        };
        let root = self.job.scenario.launches.len();
        let (local, peer) =
            (party(self.index), party(if let Address::Process(to) = to { to } else { root }));
        Error::new(cause, format!("{local} cannot reach {peer}"))
            .with_phase(Phase::Dial)
            .with_local(local)
            .with_peer(peer)
    }

    fn nonce(&mut self) -> Nonce {
        let mut nonce = Nonce::default();
        self.network.rng.fill(&mut nonce);
        nonce
    }
}
