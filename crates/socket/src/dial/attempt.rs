//! One socket's way from `connect` to the listener's reply.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use nix::sys::socket::{setsockopt, sockopt};
use rankwire_proto::error::Icmp;
use rankwire_proto::handshake::{Dialled, Dialling, MAX_MESSAGE_LEN, Message, Refusal};
use rankwire_proto::judge::Outcome;
use rankwire_proto::log;
use socket2::Domain;

use super::target::{Address, Target};
use crate::deadline::PollSource;
use crate::failure::{errno, would_block};
use crate::stream::{Stream, canonical, unix_address};
use crate::sys::fork::descriptor_limit;
use crate::sys::info::{defer_port_choice, take_icmp, tcp_info};
use crate::tls::{Keys, Session};
use crate::{DialOptions, Event, host, random_bytes};

#[derive(Debug)]
pub(super) struct Attempt {
    pub(super) stream: Stream,
    pub(super) started: Instant,
    /// The index of its path.
    pub(super) path: usize,
    address: Option<SocketAddr>,
    pub(super) handshake: Dialling,
    /// It has connected, and the hello has gone.
    pub(super) has_sent_hello: bool,
    /// There from the listener's reply on, if the connection is to be encrypted.
    pub(super) tls: Option<Box<Session>>,
}

/// Where an attempt stands.
pub(super) enum AttemptState {
    Waiting,
    /// With the proof, if that is still to be sent.
    Won(Option<Message>),
    Lost(Outcome),
    /// The right listener has said no.
    Denied(Refusal),
}

impl Attempt {
    pub(super) fn start(
        target: &Target,
        path: usize,
        options: &DialOptions,
        now: Instant,
    ) -> Result<Self, Outcome> {
        // Even a doomed attempt sends ARP, which can turn the peer's packets on working links to
        // the interface that drops them.
        if let (Some(address), Some(device)) = (target.address(), &target.device)
            && !target.is_known_to_answer
            && rankwire_iface::drops_replies(address.ip(), target.source, device)
        {
            return Err(Outcome::ReversePath);
        }
        let stream = connect(target, options).map_err(|error| match errno(&error) {
            libc::EMFILE | libc::ENFILE => Outcome::NoDescriptor(descriptor_limit()),
            libc::EADDRNOTAVAIL | libc::EADDRINUSE if has_source(target) => {
                Outcome::NoPort(host::ephemeral_ports())
            }
            errno => Outcome::Local(errno),
        })?;
        let address = target.address();
        if options.same_user
            && address.is_none()
            && let Some(uid) = stream.other_user()
        {
            return Err(Outcome::Refused(Refusal::User(uid)));
        }
        let encrypt = address.is_some() && options.credentials.is_encrypted();
        let ids = (options.caller, options.wanted);
        let handshake =
            Dialling::new(&options.credentials, options.socket_type, ids, encrypt, random_bytes());
        Ok(Self {
            stream,
            started: now,
            path,
            address,
            handshake,
            has_sent_hello: false,
            tls: None,
        })
    }

    /// With no event it tries the hello: within a host, the connection is up when `connect` returns.
    pub(super) fn advance(&mut self, event: Option<&Event>, keys: Option<&Keys>) -> AttemptState {
        if !self.has_sent_hello
            && let Some(step) = self.send_hello(event)
        {
            return step;
        }
        let Some(event) = event.filter(|event| event.is_readable()) else {
            return AttemptState::Waiting;
        };
        if self.tls.is_some() {
            return self.advance_tls(&[]);
        }
        loop {
            let mut room = [0; MAX_MESSAGE_LEN];
            let dialled = match self.stream.receive(&mut room[..self.handshake.wanted()]) {
                Err(error) if would_block(&error) => return AttemptState::Waiting,
                Err(error) if errno(&error) != libc::ECONNRESET => {
                    return self.failed(errno(&error));
                }
                Ok([]) | Err(_) => return AttemptState::Lost(self.hung_up()),
                Ok(bytes) => self.handshake.receive(bytes),
            };
            match dialled {
                Some(dialled) => return self.conclude(dialled, keys),
                None if event.is_closed() => {}
                None => return AttemptState::Waiting,
            }
        }
    }

    /// Sends the hello if the socket has connected. `None` means that a reply is awaited.
    fn send_hello(&mut self, event: Option<&Event>) -> Option<AttemptState> {
        if event.is_some_and(|event| event.flags().contains(PollFlags::POLLERR)) {
            // SO_ERROR goes first, because reading the error queue resets it.
            let error = self.stream.socket().take_error().unwrap_or_else(Some);
            let icmp = take_icmp(self.stream.as_fd());
            if error.is_some() || icmp.is_some() {
                let errno = error.as_ref().map_or(libc::EHOSTUNREACH, errno);
                return Some(lost(errno, icmp));
            }
        }
        match self.stream.send_whole(self.handshake.hello()) {
            Ok(()) => self.has_sent_hello = true,
            Err(error) if would_block(&error) => return Some(AttemptState::Waiting),
            Err(error) => return Some(self.failed(errno(&error))),
        }
        match self.handshake.wanted() {
            0 if self.is_self_connected() => Some(AttemptState::Lost(Outcome::SelfConnect)),
            0 => Some(self.won(None)),
            _ => None,
        }
    }

    /// Advances the TLS handshake, whose first flight goes behind `proof`.
    fn advance_tls(&mut self, proof: &[u8]) -> AttemptState {
        match self.tls.as_mut().map(|tls| tls.shake_hands(self.stream.as_fd(), proof)) {
            Some(Ok(true)) => self.won(None),
            Some(Err(error)) => AttemptState::Lost(Outcome::Insecure(error.to_string())),
            _ => AttemptState::Waiting,
        }
    }

    fn conclude(&mut self, dialled: Dialled, keys: Option<&Keys>) -> AttemptState {
        AttemptState::Lost(match dialled {
            Dialled::Accepted(proof) => {
                log::trace!("{}: the listener's reply proves the key", self.stream);
                match keys.filter(|_| self.address.is_some()).map(Keys::connect) {
                    None => return self.won(Some(proof)),
                    Some(Ok(tls)) => {
                        self.tls = Some(tls);
                        return self.advance_tls(&proof);
                    }
                    Some(Err(error)) => Outcome::Insecure(error.to_string()),
                }
            }
            Dialled::Refused { refusal, proof: Some(proof) } => {
                let _ = self.stream.send_whole(&proof);
                if refusal.is_final() {
                    return AttemptState::Denied(refusal);
                }
                Outcome::Refused(refusal)
            }
            Dialled::Refused { refusal, proof: None } => Outcome::Refused(refusal),
            Dialled::Unproven => Outcome::Unproven,
            Dialled::Echo if self.is_self_connected() => Outcome::SelfConnect,
            Dialled::Echo => Outcome::Echo,
            Dialled::Foreign(bytes) => Outcome::Foreign(bytes.to_vec()),
        })
    }

    fn won(&mut self, proof: Option<Message>) -> AttemptState {
        let settled = match self.address {
            // Left on, it would turn any passing ICMP error into a broken connection.
            Some(SocketAddr::V6(_)) => setsockopt(&self.stream, sockopt::Ipv6RecvErr, &false),
            _ => Ok(()),
        };
        settled.map_or_else(|errno| self.failed(errno as i32), |()| AttemptState::Won(proof))
    }

    fn failed(&self, errno: i32) -> AttemptState {
        lost(errno, self.address.and_then(|_| take_icmp(self.stream.as_fd())))
    }

    fn hung_up(&self) -> Outcome {
        match self.handshake.received() {
            [] => Outcome::Closed,
            bytes => Outcome::Foreign(bytes.to_vec()),
        }
    }

    /// Whether the kernel has connected the socket to itself. If so, the socket is also set to close
    /// with a reset, so that the real listener can have the port.
    fn is_self_connected(&self) -> bool {
        let socket = self.stream.socket();
        let local = self.address.and_then(|_| canonical(&socket.local_addr().ok()?));
        let is_self = local.is_some() && local == self.address;
        if is_self {
            let _ = socket.set_linger(Some(Duration::ZERO));
        }
        is_self
    }

    /// Closes a socket that lost the race. If it has connected, the hello tells the listener that
    /// it was no stranger.
    pub(super) fn withdraw(self) {
        log::trace!("{}: the dial no longer needs this attempt", self.stream);
        if !self.has_sent_hello && self.handshake.wanted() > 0 {
            let _ = self.stream.send_whole(self.handshake.hello());
        }
    }

    /// What an attempt that has connected would report if it ended now.
    pub(super) fn outcome_so_far(&self) -> Option<Outcome> {
        self.has_sent_hello.then(|| match self.handshake.received() {
            _ if self.tls.is_some() => Outcome::Insecure("no answer came".into()),
            [] => {
                let acknowledged = tcp_info(self.stream.as_fd()).is_none_or(|tcp| tcp.unacked == 0);
                Outcome::Mute { acknowledged }
            }
            bytes => Outcome::Foreign(bytes.to_vec()),
        })
    }

    pub(super) fn unanswered_syns(&self) -> u32 {
        if self.has_sent_hello {
            0
        } else {
            tcp_info(self.stream.as_fd()).map_or(1, |tcp| tcp.segs_out)
        }
    }

    pub(super) fn poll_source(&self, slot: u16) -> PollSource<'_> {
        self.stream.poll_source(
            slot,
            if self.has_sent_hello { PollFlags::POLLIN } else { PollFlags::POLLOUT },
        )
    }
}

fn lost(errno: i32, icmp: Option<Icmp>) -> AttemptState {
    AttemptState::Lost(match errno {
        libc::EPIPE | libc::ECONNRESET => Outcome::Closed,
        errno => Outcome::Failed { errno, icmp },
    })
}

fn connect(target: &Target, options: &DialOptions) -> io::Result<Stream> {
    let address = match &target.address {
        Address::Tcp(address) => *address,
        Address::Unix(name) => {
            let stream = Stream::open(Domain::UNIX)?;
            return stream.socket().connect(&unix_address(name)?).map(|()| stream);
        }
        Address::Name(..) => return Err(io::ErrorKind::InvalidInput.into()),
    };
    let stream = Stream::open(Domain::for_address(address))?;
    let socket = stream.socket();
    options.tuning.apply(&socket)?;
    // The source port that we draw may be the very port that a root is about to listen on.
    socket.set_reuse_address(true)?;
    if let Some(bytes) = target.segments {
        socket.set_tcp_mss(bytes.into())?;
    }
    if address.is_ipv6() {
        setsockopt(&stream, sockopt::Ipv6RecvErr, &true)?;
    }
    if let Some(device) = &target.device {
        socket.bind_device(Some(device.as_bytes()))?;
    }
    if let Some(source) = target.source.filter(|source| source.is_ipv6() == address.is_ipv6()) {
        defer_port_choice(stream.as_fd());
        socket.bind(&host::own_address(source, 0).into())?;
    }
    match socket.connect(&address.into()) {
        Err(error) if errno(&error) != libc::EINPROGRESS => Err(error),
        _ => Ok(stream),
    }
}

/// EADDRNOTAVAIL means no port only if this host does have an address to send from.
fn has_source(target: &Target) -> bool {
    let route = |address| host::route(address, target.source, target.device.as_deref());
    target.address().is_some_and(|address| route(address).source.is_some())
}
