//! A simulated process's dials. Like the socket layer's, they retry until they are closed, and only
//! say what they have met. What that means is for the state machine to decide.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use nix::errno::Errno;
use rankwire_proto::error::Party;
use rankwire_proto::group::{DialState, LinkId, RootFacts};
use rankwire_proto::judge::{DialEvidence, Outcome, PathEvidence};
use rankwire_proto::{SocketType, retry};

use super::network::{Address, SocketId};

pub(super) struct Dial {
    pub link: LinkId,
    /// The state machine has heard that its attempts fail.
    pub has_failed: bool,
    started: Duration,
    paths: Vec<Path>,
}

/// The attempts at one address.
struct Path {
    address: Address,
    socket: Option<SocketId>,
    is_connected: bool,
    next_attempt: Duration,
    attempts: u32,
    outcome: Option<Outcome>,
    silent_since: u32,
}

impl Dial {
    pub(super) fn new(link: LinkId, address: Address, now: Duration) -> Self {
        let mut dial = Self { link, has_failed: false, started: now, paths: Vec::new() };
        dial.add_path(address, now);
        dial
    }

    pub(super) fn add_path(&mut self, address: Address, now: Duration) {
        if self.paths.iter().all(|path| path.address != address) {
            self.paths.reserve_exact(1);
            self.paths.push(Path {
                address,
                socket: None,
                is_connected: false,
                next_attempt: now,
                attempts: 0,
                outcome: None,
                silent_since: 0,
            });
        }
    }

    pub(super) fn first_address(&self) -> Address {
        self.paths[0].address
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = SocketId> {
        self.paths.iter().filter_map(|path| path.socket)
    }

    pub(super) fn address_of(&self, socket: SocketId) -> Option<Address> {
        self.paths.iter().find(|path| path.socket == Some(socket)).map(|path| path.address)
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.paths.iter().filter(|path| !path.is_connected).map(|path| path.next_attempt).min()
    }

    /// Starts the attempts that are due. `connect` is given the silent socket to replace, if any.
    pub(super) fn retry(
        &mut self,
        now: Duration,
        mut connect: impl FnMut(Address, Option<SocketId>) -> SocketId,
    ) {
        for path in self.paths.iter_mut().filter(|it| !it.is_connected && it.next_attempt <= now) {
            path.silent_since += u32::from(path.socket.is_some());
            path.socket = Some(connect(path.address, path.socket));
            path.attempts += 1;
            path.next_attempt = now + retry::after_silence(now - self.started);
        }
    }

    pub(super) fn note_connected(&mut self, socket: SocketId) {
        for path in self.paths.iter_mut().filter(|path| path.socket == Some(socket)) {
            (path.is_connected, path.silent_since) = (true, 0);
        }
    }

    /// A socket has ended before its handshake did.
    pub(super) fn note_ended(&mut self, socket: SocketId, now: Duration) {
        for path in self.paths.iter_mut().filter(|path| path.socket == Some(socket)) {
            path.outcome = Some(match std::mem::take(&mut path.is_connected) {
                true => Outcome::Closed,
                false => Outcome::Failed { errno: Errno::ECONNREFUSED as i32, icmp: None },
            });
            let delay = retry::after_failure(now - self.started, path.outcome.as_ref());
            (path.socket, path.silent_since, path.next_attempt) = (None, 0, now + delay);
        }
    }

    /// `is_cut` says whether a socket's packets are lost.
    pub(super) fn state(
        &self,
        now: Duration,
        ends: (Party, Party),
        root: Option<RootFacts>,
        is_cut: impl Fn(SocketId) -> bool,
    ) -> DialState {
        let evidence = |path: &Path| PathEvidence {
            target: format!("{:?}", path.address),
            address: path.address.to_socket_addr(),
            attempts: path.attempts,
            unanswered_syns: path.silent_since,
            outcome: match path.socket {
                Some(socket) if path.is_connected => {
                    Some(Outcome::Mute { acknowledged: !is_cut(socket) })
                }
                _ => path.outcome.clone(),
            },
            silent_since: path.silent_since,
            ..PathEvidence::default()
        };
        let has_one_attempt = matches!(self.first_address(), Address::Name(_));
        DialState {
            evidence: DialEvidence {
                local: ends.0,
                peer: ends.1,
                socket_type: SocketType::BOOTSTRAP,
                elapsed: now - self.started,
                paths: self.paths.iter().map(evidence).collect(),
                listener: None,
                is_listed: false,
            },
            awaits_reply: self.paths.iter().any(|path| path.is_connected),
            is_over: has_one_attempt && self.paths[0].outcome.is_some(),
            root,
        }
    }
}

impl Address {
    /// A process's first port is this one.
    pub(super) const FIRST_PORT: u16 = 40_000;

    /// Only the port means anything.
    pub(super) fn to_socket_addr(self) -> Option<SocketAddr> {
        let ip = Ipv4Addr::new(10, 0, 0, 0).into();
        match self {
            Address::Root => Some(SocketAddr::new(ip, 29_500)),
            Address::Port(_, port) => Some(SocketAddr::new(ip, port)),
            Address::Name(_) => None,
        }
    }
}
