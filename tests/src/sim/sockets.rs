//! A simulated process's socket layer: listeners, dials and the real handshake, up to an open link.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use rankwire_proto::SocketType;
use rankwire_proto::error::Party;
use rankwire_proto::group::{DialState, LinkId, PeerId, RootFacts};
use rankwire_proto::handshake::{Admission, Answer, Answering, Dialled, Dialling, Nonce};

use super::Root;
use super::dial::Dial;
use super::network::{Address, Network, SocketId};
use super::world::Job;

#[derive(Default)]
pub(super) struct Sockets {
    stages: BTreeMap<SocketId, Stage>,
    /// By `LinkId`.
    links: Vec<Option<SocketId>>,
    dials: Vec<Dial>,
    /// Where it listens.
    addresses: Vec<Address>,
}

enum Stage {
    Connecting,
    Dialling(Box<Dialling>),
    Answering(Box<Answering>, Address),
    Open(LinkId),
}

/// What a process's system calls reach.
pub(super) struct Kernel<'t, 'a> {
    pub job: &'t Job<'a>,
    pub network: &'t mut Network,
    pub process: usize,
    /// The process's own clock, which its work moves on.
    pub now: Duration,
}

/// What a step of a handshake asks for.
pub(super) enum Step {
    Write(Bytes),
    /// The dial of this link is through, once it has written this proof.
    Connected(LinkId, Address, Bytes),
    Accepted(PeerId),
}

impl Sockets {
    pub(super) fn has(&self, id: SocketId) -> bool {
        self.stages.contains_key(&id)
    }

    pub(super) fn link_of(&self, id: SocketId) -> Option<LinkId> {
        if let Some(&Stage::Open(link)) = self.stages.get(&id) { Some(link) } else { None }
    }

    pub(super) fn socket_of(&self, link: LinkId) -> Option<SocketId> {
        self.links.get(link.0).copied().flatten()
    }

    pub(super) fn open_sockets(&self) -> impl Iterator<Item = SocketId> {
        self.links.iter().flatten().copied()
    }

    /// The sockets of callers that have said hello, and have yet to give their proof.
    pub(super) fn callers(&self) -> impl Iterator<Item = SocketId> {
        self.stages.iter().filter_map(|(&id, stage)| {
            matches!(stage, Stage::Answering(answering, _) if answering.is_greeted()).then_some(id)
        })
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.dials.iter().filter_map(Dial::deadline).min()
    }

    /// Returns whether the address was free.
    pub(super) fn listen(&mut self, kernel: &mut Kernel, address: Address) -> bool {
        let is_free = kernel.network.listener(address).is_none();
        if is_free {
            kernel.network.set_listener(address, Some(kernel.process));
            self.addresses.push(address);
        }
        is_free
    }

    /// Listens on one more port.
    pub(super) fn open_port(&mut self, kernel: &mut Kernel) -> u16 {
        let is_free = |port: &u16| !self.addresses.contains(&Address::Port(kernel.process, *port));
        let port = (Address::FIRST_PORT..).find(is_free).expect("a process opens few ports");
        self.listen(kernel, Address::Port(kernel.process, port));
        port
    }

    /// Closes some listeners, and with them the connections that they have not answered.
    pub(super) fn close_listeners(&mut self, kernel: &mut Kernel, closes: fn(&Address) -> bool) {
        for address in self.addresses.extract_if(.., |address| closes(address)) {
            kernel.network.set_listener(address, None);
        }
        let unanswered = self.stages.extract_if(.., |_, stage| {
            matches!(stage, Stage::Answering(answering, at) if closes(at) && !answering.is_greeted())
        });
        for (id, _) in unanswered {
            kernel.network.close(id, kernel.now);
        }
    }

    pub(super) fn accept(&mut self, kernel: &mut Kernel, id: SocketId, address: Address) {
        kernel.now += kernel.job.scenario.costs.connection;
        if self.addresses.contains(&address) {
            self.stages.insert(id, Stage::Answering(Box::default(), address));
        } else {
            kernel.network.close(id, kernel.now);
        }
    }

    pub(super) fn dial(&mut self, kernel: &mut Kernel, link: LinkId, address: Address) {
        match self.dials.iter_mut().find(|dial| dial.link == link) {
            Some(dial) => dial.add_path(address, kernel.now),
            None => {
                self.dials.reserve_exact(1);
                self.dials.push(Dial::new(link, address, kernel.now));
            }
        }
        self.retry_dials(kernel);
    }

    pub(super) fn retry_dials(&mut self, kernel: &mut Kernel) {
        for dial in &mut self.dials {
            dial.retry(kernel.now, |address, silent| {
                if let Some(silent) = silent {
                    self.stages.remove(&silent);
                    kernel.network.close(silent, kernel.now);
                }
                kernel.now += kernel.job.scenario.costs.connection;
                let id = kernel.network.connect(kernel.process, address, kernel.now);
                self.stages.insert(id, Stage::Connecting);
                id
            });
        }
    }

    pub(super) fn inspect_dial(&self, kernel: &Kernel, link: LinkId) -> Option<Box<DialState>> {
        let dial = self.dials.iter().find(|dial| dial.link == link)?;
        let job = kernel.job;
        let (peer, root) = match dial.first_address() {
            Address::Port(process, _) => (job.party(process), None),
            Address::Name(_) => (Party::default(), None),
            Address::Root => {
                let starter = (job.scenario.root == Root::InRankZero).then(|| "rank 0".into());
                (Party::default(), Some(RootFacts { starter, ..RootFacts::default() }))
            }
        };
        let is_cut = |id| kernel.network.cut_at(id).is_some();
        Some(Box::new(dial.state(kernel.now, (job.party(kernel.process), peer), root, is_cut)))
    }

    /// A socket has connected. Returns the hello to write on it.
    pub(super) fn greet(&mut self, kernel: &mut Kernel, id: SocketId) -> Bytes {
        let job = kernel.job;
        let ids = (job.id(kernel.process).into(), job.id(kernel.network.peer(id)).into());
        let dialling =
            Dialling::new(&job.credentials, SocketType::BOOTSTRAP, ids, false, kernel.nonce());
        let hello = Bytes::copy_from_slice(dialling.hello());
        self.stages.insert(id, Stage::Dialling(Box::new(dialling)));
        for dial in &mut self.dials {
            dial.note_connected(id);
        }
        hello
    }

    /// Takes the bytes that the handshake wants off the front, and says how many.
    pub(super) fn shake_hands(
        &mut self,
        kernel: &mut Kernel,
        id: SocketId,
        bytes: &[u8],
    ) -> (usize, Option<Step>) {
        match self.stages.get_mut(&id) {
            Some(Stage::Dialling(dialling)) => {
                let len = dialling.wanted().min(bytes.len());
                let step = dialling.receive(&bytes[..len]).map(|dialled| match dialled {
                    Dialled::Accepted(proof) => self.win_dial(kernel, id, &proof),
                    other => panic!("one job's handshake gave {other:?}"),
                });
                (len, step)
            }
            Some(Stage::Answering(answering, _)) => {
                let admission = Admission {
                    credentials: kernel.job.credentials.clone(),
                    id: kernel.job.id(kernel.process).into(),
                    types: Vec::new(),
                    encrypt: false,
                };
                let len = answering.wanted(&admission).min(bytes.len());
                let answer = answering.receive(&admission, &bytes[..len], || kernel.nonce());
                let step = answer.map(|answer| match answer {
                    Answer::Reply(reply) => Step::Write(Bytes::copy_from_slice(&reply)),
                    Answer::Admit(caller) => Step::Accepted(caller.id.into()),
                    other => panic!("one job's handshake gave {other:?}"),
                });
                (len, step)
            }
            _ => (bytes.len(), None),
        }
    }

    /// Makes a socket that has passed the handshake carry `link`.
    pub(super) fn open(&mut self, id: SocketId, link: LinkId) {
        self.links.resize(self.links.len().max(link.0 + 1), None);
        assert_eq!(self.links[link.0].replace(id), None, "a link's id is free");
        self.stages.insert(id, Stage::Open(link));
    }

    /// A socket has ended before its handshake did. Returns its dial, if the machine must hear.
    pub(super) fn lose_attempt(&mut self, kernel: &mut Kernel, id: SocketId) -> Option<LinkId> {
        self.stages.remove(&id);
        kernel.network.close(id, kernel.now);
        let dial = self.dials.iter_mut().find(|dial| dial.address_of(id).is_some())?;
        dial.note_ended(id, kernel.now);
        let is_news = !std::mem::replace(&mut dial.has_failed, true);
        (is_news && dial.first_address() != Address::Root).then_some(dial.link)
    }

    /// Drops a link, or the dial that was to become it.
    pub(super) fn close(&mut self, kernel: &mut Kernel, link: LinkId) {
        let dial = self.dials.extract_if(.., |dial| dial.link == link).next();
        let open = self.links.get_mut(link.0).and_then(Option::take);
        for id in open.into_iter().chain(dial.iter().flat_map(Dial::sockets)) {
            self.stages.remove(&id);
            kernel.network.close(id, kernel.now);
        }
    }

    pub(super) fn close_all(self, kernel: &mut Kernel) {
        for address in self.addresses {
            kernel.network.set_listener(address, None);
        }
        for id in self.stages.into_keys() {
            kernel.network.close(id, kernel.now);
        }
    }

    fn win_dial(&mut self, kernel: &mut Kernel, id: SocketId, proof: &[u8]) -> Step {
        let dial = self.dials.extract_if(.., |dial| dial.address_of(id).is_some()).next();
        let dial = dial.expect("a socket that dials has a dial");
        for loser in dial.sockets().filter(|&other| other != id) {
            self.stages.remove(&loser);
            kernel.network.close(loser, kernel.now);
        }
        let address = dial.address_of(id).expect("the dial has this socket");
        Step::Connected(dial.link, address, Bytes::copy_from_slice(proof))
    }
}

impl Kernel<'_, '_> {
    fn nonce(&mut self) -> Nonce {
        let mut nonce = Nonce::default();
        self.network.rng.fill(&mut nonce);
        nonce
    }
}
