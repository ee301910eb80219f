//! Ranks and their root, on links that carry bytes only when they are told to.

use std::hash::{DefaultHasher, Hasher};
use std::io::IoSlice;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use rankwire_proto::SocketType;
use rankwire_proto::error::Party;
use rankwire_proto::group::{
    Action, Claim, Contact, DialState, LinkId, Machine, Node, PeerId, Report, RequestId, Root,
    RootSetup, Setup, Target,
};
use rankwire_proto::judge::{
    DialEvidence, LinkSample, ListenerReport, Outcome, PathEvidence, judge_broken_link,
};

use crate::assert_readable;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(15);
/// A few ranks with nothing new to say fall silent in far fewer steps than this.
const MAX_STEPS: usize = 100_000;

const ECONNRESET: i32 = 104;
const ECONNREFUSED: i32 = 111;

/// Processes are numbered by rank, and the root comes last.
pub(crate) struct Mesh {
    pub nodes: Vec<Node>,
    pub gone: Vec<bool>,
    /// The two ends of a connection differ in the lowest bit.
    pub sockets: Vec<Socket>,
    pub now: Instant,
    /// A digest of what the state machines have written within hosts.
    pub written: DefaultHasher,
    root: Root,
    hosts: Vec<u8>,
    /// Who dials, for which link, and whom.
    dials: Vec<(usize, LinkId, usize)>,
    /// How many bytes a state machine is given at a time.
    piece: usize,
}

#[derive(Default)]
pub(crate) struct Socket {
    pub inbox: Vec<u8>,
    pub open: bool,
    /// What `TCP_INFO` shows of it.
    pub sample: LinkSample,
    was_reset: bool,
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
            let (timeout, link_timeout) = (Some(TIMEOUT), TIMEOUT / 2);
            let setup = Setup { me, nranks, has_root: true, timeout, link_timeout, agreed };
            Node::new(setup, now).expect("a setup")
        };
        let (nodes, joins) = hosts.iter().enumerate().map(node).unzip();
        let is_fixed = hosts.len().is_multiple_of(2);
        let mut mesh = Self {
            nodes,
            gone: vec![false; hosts.len() + 1],
            sockets: Vec::new(),
            now,
            written: DefaultHasher::new(),
            root: Root::new(RootSetup { is_fixed, timeout: Some(TIMEOUT) }, now),
            hosts: hosts.to_vec(),
            dials: Vec::new(),
            piece,
        };
        for rank in 0..hosts.len() {
            mesh.flush(rank);
        }
        (mesh, joins)
    }

    /// Completes one dial, or carries up to `most` bytes to one socket. False if nothing is left.
    pub(crate) fn step(&mut self, choice: u8, most: usize) -> bool {
        let has_news = |&id: &usize| {
            let Socket { open, link, inbox, was_reset, has_ended, .. } = &self.sockets[id];
            let is_over = *was_reset || !self.sockets[id ^ 1].open;
            let has_input = link.is_none() || !inbox.is_empty() || is_over;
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
        let live: Vec<usize> = (0..=self.nodes.len()).filter(|&it| !self.gone[it]).collect();
        let next = live.iter().filter_map(|&process| self.machine(process).poll_timeout()).min();
        let Some(next) = next else { return false };
        self.now = next.max(self.now + Duration::from_micros(1));
        let now = self.now;
        for process in live {
            self.machine(process).set_time(now);
            while self.machine(process).handle_timeout() {
                self.flush(process);
            }
        }
        true
    }

    /// Resets a connection between two hosts, which loses what is on its way.
    pub(crate) fn reset(&mut self, id: usize) {
        if self.is_tcp(id) && self.sockets[id].link.is_some() && self.sockets[id ^ 1].link.is_some()
        {
            for end in [id, id ^ 1] {
                self.sockets[end].inbox.clear();
                self.sockets[end].was_reset = true;
            }
        }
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
        let report = match action {
            Action::BindHostName(_) if self.leader(process) == process => {
                Report::HostName(Ok(Claim::Won { has_rival: false }))
            }
            Action::BindHostName(_) => Report::HostName(Ok(Claim::Taken)),
            Action::Dial(link, target) => return self.dial(process, link, &target),
            Action::InspectDial(link) => {
                let dial = self.dials.iter().find(|dial| (dial.0, dial.1) == (process, link));
                let Some(&(_, _, to)) = dial else { return };
                Report::Dialling(link, Box::new(dial_state(self.gone[to])))
            }
            Action::Close(link) | Action::Reset(link) => {
                self.dials.retain(|dial| (dial.0, dial.1) != (process, link));
                if let Some(id) = self.socket_of(process, link) {
                    self.sockets[id].open = false;
                    self.sockets[id ^ 1].was_reset |= matches!(action, Action::Reset(_));
                }
                return;
            }
            Action::SampleLink(link) => {
                let Some(id) = self.socket_of(process, link) else { return };
                let seen = (self.sockets[id].sample, Party::default(), Party::default());
                Report::Sample(link, Box::new(seen))
            }
            Action::InspectListener(_) => Report::Listener(ListenerReport::default()),
            Action::Finding(error) | Action::LongWait(error) | Action::Warn(error) => {
                return assert_readable(&error);
            }
            _ => return,
        };
        self.machine(process).handle_report(report);
    }

    fn dial(&mut self, process: usize, link: LinkId, target: &Target) {
        let to = match target {
            Target::HostName(_) => return self.connect(process, link, self.leader(process)),
            Target::Root(..) | Target::RootAtHome { .. } => Some(self.nodes.len()),
            Target::Rank { contact, .. } => {
                (0..self.nodes.len()).find(|&rank| peer_id(rank) == contact.id)
            }
        };
        self.dials.extend(to.map(|to| (process, link, to)));
    }

    fn transmit(&mut self, process: usize, link: LinkId) {
        let Some(id) = self.socket_of(process, link) else { return };
        let mut bytes = Vec::new();
        self.machine(process).transmit(link, &mut |slices: &[IoSlice]| {
            slices.iter().for_each(|slice| bytes.extend_from_slice(slice));
            slices.iter().map(|slice| slice.len()).sum()
        });
        // On TCP, an acknowledgement counts all of a read, and so depends on where reads are cut.
        if !self.is_tcp(id) {
            self.written.write(&bytes[..bytes.len().min(256)]);
            self.written.write_usize(bytes.len());
        }
        if !self.sockets[id].was_reset {
            self.sockets[id ^ 1].inbox.append(&mut bytes);
        }
    }

    fn deliver(&mut self, id: usize, most: usize) {
        let (caller, piece) = (peer_id(self.sockets[id ^ 1].owner), self.piece);
        let address = self.is_tcp(id).then(|| ([192, 0, 2, 0], 0).into());
        let Socket { owner, link, ref mut inbox, was_reset, .. } = self.sockets[id];
        let later = inbox.split_off(most.min(inbox.len()));
        let bytes = std::mem::replace(inbox, later);
        match link {
            None => {
                self.sockets[id].link = Some(self.machine(owner).handle_accept(caller, address));
                self.sockets[id].inbox.splice(..0, bytes);
            }
            Some(link) if bytes.is_empty() => {
                self.sockets[id].has_ended = true;
                let error = was_reset.then(|| judge_broken_link(ECONNRESET, Party::default()));
                self.machine(owner).handle_report(Report::Ended(link, error));
            }
            Some(link) => feed(self.machine(owner), link, &bytes, piece),
        }
        self.flush(owner);
    }

    fn connect(&mut self, from: usize, link: LinkId, to: usize) {
        assert_eq!(self.socket_of(from, link), None, "a link's id is in use twice");
        let socket = |owner, link| Socket { open: true, owner, link, ..Socket::default() };
        self.sockets.extend([socket(from, Some(link)), socket(to, None)]);
        let party = Party { pid: Some(to as u32), ..Party::default() };
        let connected = Report::Connected { link, peer: peer_id(to), party, addresses: None };
        self.nodes[from].handle_report(connected);
    }

    fn leader(&self, rank: usize) -> usize {
        self.hosts.iter().position(|&host| host == self.hosts[rank]).unwrap_or(rank)
    }

    fn is_tcp(&self, id: usize) -> bool {
        let [ours, theirs] = [id, id ^ 1].map(|end| self.hosts.get(self.sockets[end].owner));
        ours != theirs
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

/// A dial that is refused, or else has no answer yet.
fn dial_state(is_refused: bool) -> DialState {
    let outcome = is_refused.then_some(Outcome::Failed { errno: ECONNREFUSED, icmp: None });
    let evidence = DialEvidence {
        local: Party::default(),
        peer: Party::default(),
        socket_type: SocketType::BOOTSTRAP,
        elapsed: Duration::ZERO,
        paths: vec![PathEvidence { attempts: 1, outcome, ..PathEvidence::default() }],
        listener: None,
        is_listed: false,
    };
    DialState { evidence, awaits_reply: false, is_over: false, root: None }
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
