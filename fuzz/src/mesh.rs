//! Ranks and their root, on links that carry bytes only when they are told to.

use std::hash::{DefaultHasher, Hasher};
use std::io::IoSlice;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use rankwire_proto::group::{
    Action, Answer, Contact, LinkId, Machine, Matchmaker, Node, PeerId, RequestId, Setup, Target,
};
use rankwire_proto::judge::ListenerReport;

use crate::assert_readable;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(15);
/// A few ranks with nothing new to say fall silent in far fewer steps than this.
const MAX_STEPS: usize = 100_000;

/// Processes are numbered by rank, and the root comes last.
pub(crate) struct Mesh {
    pub nodes: Vec<Node>,
    pub gone: Vec<bool>,
    /// The two ends of a connection differ in the lowest bit.
    pub sockets: Vec<Socket>,
    pub now: Instant,
    /// A digest of all that the state machines have written.
    pub written: DefaultHasher,
    root: Matchmaker,
    dials: Vec<(usize, LinkId, usize)>,
    /// How many bytes a state machine is given at a time.
    piece: usize,
}

pub(crate) struct Socket {
    pub inbox: Vec<u8>,
    pub open: bool,
    has_ended: bool,
    owner: usize,
    /// `None` until it is accepted.
    link: Option<LinkId>,
}

impl Mesh {
    /// Starts a join with rank `r` on `hosts[r]`, and gives each rank's request.
    pub(crate) fn join(hosts: &[u8], piece: usize) -> (Self, Vec<RequestId>) {
        let now = Instant::now();
        let node = |(rank, &host): (usize, &u8)| {
            let me = Contact {
                id: peer_id(rank),
                host: format!("node{host}"),
                pid: rank as u32,
                addresses: vec![Ipv4Addr::new(192, 0, 2, host).into()],
                port: 40_000,
                device_port: 0,
            };
            let (nranks, agreed) = (hosts.len() as u32, vec![("A".into(), "1".into())]);
            Node::new(Setup { me, nranks, timeout: Some(TIMEOUT), agreed }, now).expect("a setup")
        };
        let (nodes, joins) = hosts.iter().enumerate().map(node).unzip();
        let mut mesh = Self {
            nodes,
            gone: vec![false; hosts.len() + 1],
            sockets: Vec::new(),
            now,
            written: DefaultHasher::new(),
            root: Matchmaker::new(hosts.len().is_multiple_of(2)),
            dials: Vec::new(),
            piece,
        };
        for (rank, host) in hosts.iter().enumerate() {
            match hosts[..rank].iter().position(|other| other == host) {
                None => mesh.nodes[rank].lead(),
                Some(leader) => {
                    let link = mesh.nodes[rank].follow(peer_id(leader), leader as u32);
                    mesh.connect(rank, link, leader);
                }
            }
            mesh.flush(rank);
        }
        (mesh, joins)
    }

    /// Completes one dial, or carries up to `most` bytes to one socket. False if nothing is left.
    pub(crate) fn step(&mut self, choice: u8, most: usize) -> bool {
        let has_news = |&id: &usize| {
            let Socket { open, link, inbox, has_ended, .. } = &self.sockets[id];
            let has_input = link.is_none() || !inbox.is_empty() || !self.sockets[id ^ 1].open;
            *open && !has_ended && has_input
        };
        let sockets: Vec<usize> = (0..self.sockets.len()).filter(has_news).collect();
        let dials: Vec<usize> =
            (0..self.dials.len()).filter(|&at| !self.gone[self.dials[at].2]).collect();
        let Some(choice) = usize::from(choice).checked_rem(dials.len() + sockets.len()) else {
            return false;
        };
        if let Some(&at) = dials.get(choice) {
            let (from, link, to) = self.dials.remove(at);
            self.connect(from, link, to);
            let answers_as = if to == self.nodes.len() { 0 } else { to };
            self.nodes[from].handle_connect(link, peer_id(answers_as));
            self.flush(from);
        } else {
            self.deliver(sockets[choice - dials.len()], most);
        }
        true
    }

    /// Carries everything, until all fall silent.
    pub(crate) fn settle(&mut self) {
        assert!((0..MAX_STEPS).any(|_| !self.step(0, usize::MAX)), "the ranks talk for ever");
    }

    /// Moves the clock to the next timer, if there is one.
    pub(crate) fn tick(&mut self) -> bool {
        let live: Vec<usize> = (0..self.nodes.len()).filter(|&rank| !self.gone[rank]).collect();
        let next = live.iter().filter_map(|&rank| self.nodes[rank].poll_timeout()).min();
        let Some(next) = next else { return false };
        self.now = next.max(self.now + Duration::from_micros(1));
        for rank in live {
            self.nodes[rank].set_time(self.now);
            self.nodes[rank].handle_timeout();
            self.flush(rank);
        }
        true
    }

    pub(crate) fn exit(&mut self, process: usize) {
        self.gone[process] = true;
        self.dials.retain(|dial| dial.0 != process);
        self.sockets.iter_mut().filter(|s| s.owner == process).for_each(|s| s.open = false);
    }

    /// Carries out a process's actions and writes, in the order that [`Machine`] asks for.
    pub(crate) fn flush(&mut self, process: usize) {
        while !self.gone[process] {
            if let Some(action) = self.machine(process).poll_action() {
                self.act(process, action);
            } else if let Some(link) = self.machine(process).poll_writable() {
                self.transmit(process, link);
            } else {
                return;
            }
        }
    }

    fn act(&mut self, process: usize, action: Action) {
        match action {
            Action::Dial(link, target) => {
                let to = match *target {
                    Target::Root => Some(self.nodes.len()),
                    Target::Local(contact) | Target::Remote(contact) => {
                        (0..self.nodes.len()).find(|&rank| peer_id(rank) == contact.id)
                    }
                };
                self.dials.extend(to.map(|to| (process, link, to)));
            }
            Action::Close(link) => {
                self.dials.retain(|dial| (dial.0, dial.1) != (process, link));
                if let Some(id) = self.socket_of(process, link) {
                    self.sockets[id].open = false;
                }
            }
            Action::Asked(asker) => {
                let report = ListenerReport::default();
                self.nodes[process].answer(asker, Answer::Listening { report, moved_to: None });
            }
            Action::Warn(warning) => assert_readable(&warning),
            _ => {}
        }
    }

    fn transmit(&mut self, process: usize, link: LinkId) {
        let Some(id) = self.socket_of(process, link) else { return };
        let mut bytes = Vec::new();
        self.machine(process).transmit(link, &mut |slices: &[IoSlice]| {
            slices.iter().for_each(|slice| bytes.extend_from_slice(slice));
            slices.iter().map(|slice| slice.len()).sum()
        });
        self.written.write(&bytes[..bytes.len().min(256)]);
        self.written.write_usize(bytes.len());
        self.sockets[id ^ 1].inbox.append(&mut bytes);
    }

    fn deliver(&mut self, id: usize, most: usize) {
        let (caller, piece) = (peer_id(self.sockets[id ^ 1].owner), self.piece);
        let Socket { owner, link, ref mut inbox, .. } = self.sockets[id];
        let later = inbox.split_off(most.min(inbox.len()));
        let bytes = std::mem::replace(inbox, later);
        match link {
            None => {
                self.sockets[id].link = Some(self.machine(owner).handle_accept(caller));
                self.sockets[id].inbox.splice(..0, bytes);
            }
            Some(link) if bytes.is_empty() => {
                self.sockets[id].has_ended = true;
                self.machine(owner).handle_end(link, None);
            }
            Some(link) => feed(self.machine(owner), link, &bytes, piece),
        }
        self.flush(owner);
    }

    fn connect(&mut self, from: usize, link: LinkId, to: usize) {
        assert_eq!(self.socket_of(from, link), None, "a link's id is in use twice");
        let socket =
            |owner, link| Socket { inbox: Vec::new(), open: true, has_ended: false, owner, link };
        self.sockets.extend([socket(from, Some(link)), socket(to, None)]);
    }

    fn socket_of(&self, process: usize, link: LinkId) -> Option<usize> {
        self.sockets.iter().position(|s| s.open && s.owner == process && s.link == Some(link))
    }

    fn machine(&mut self, process: usize) -> &mut dyn Machine {
        match self.nodes.get_mut(process) {
            Some(node) => node,
            None => &mut self.root,
        }
    }
}

fn peer_id(rank: usize) -> PeerId {
    PeerId { rank: rank as u32, nonce: rank as u32 + 1 }
}

/// Gives `bytes` in pieces that start at `piece` bytes, and grow so that large payloads stay quick.
fn feed(machine: &mut dyn Machine, link: LinkId, mut bytes: &[u8], piece: usize) {
    let total = bytes.len();
    while !bytes.is_empty() {
        let front = &bytes[..piece.max((total - bytes.len()) / 16).min(bytes.len())];
        let in_place = machine.read_in_place(link, &mut |place| {
            let len = place.len().min(front.len());
            place[..len].copy_from_slice(&front[..len]);
            len
        });
        if in_place.is_none() {
            machine.handle_bytes(link, front, None);
        }
        bytes = &bytes[in_place.unwrap_or(front.len())..];
    }
}
