//! A listener, which admits only callers that pass the handshake.

mod admit;
mod bind;
mod blocking;
mod findings;
mod pending;
mod probe;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;
use std::{fmt, io};

use rankwire_proto::error::Phase;
use rankwire_proto::handshake::Admission;
use rankwire_proto::judge::ListenerReport;
use rankwire_proto::{Cause, Endpoint, Error, Result, SocketType, log};
use socket2::{Domain, SockRef, Type};

use self::bind::BACKLOG;
pub use self::bind::{Bind, Port};
use self::findings::Findings;
use self::pending::{PendingSet, Requirements};
use self::probe::Probe;
use crate::failure::{errno, unix_label};
use crate::poller::Registration;
use crate::stream::{Stream, canonical, unix_address};
use crate::sys::fork::Fd;
use crate::sys::info::{drops, tcp_info};
use crate::tls::Keys;
use crate::{Connection, Event, ListenOptions, Poller, Tuning, os_error};

/// The slot of the listening socket. Pending handshakes have the others.
const LISTENING: u16 = u16::MAX;

/// Listens on a TCP port or an abstract Unix name, and runs handshakes side by side.
///
/// In an event loop: [`register`](Self::register) it; call [`advance`](Self::advance) for each
/// event with its key and at its [`deadline`](Self::deadline); and after each such call empty
/// [`take_connection`](Self::take_connection) and [`take_finding`](Self::take_finding).
/// Nothing that a caller does can make it fail.
pub struct Listener {
    stream: Stream,
    address: Address,
    requirements: Requirements,
    tuning: Tuning,
    registration: Option<Registration>,
    pending: PendingSet,
    /// How many handshakes may be pending. It is worked out when it first matters.
    cap: Option<usize>,
    /// When to accept again without an event: the queue was left with connections in it.
    resume_at: Option<Instant>,
    /// It has stopped accepting because every handshake that it may run is a caller's.
    is_at_cap: bool,
    admitted: VecDeque<Connection>,
    /// It stops accepting while this many wait in `admitted`.
    max_unclaimed: usize,
    findings: Findings,
    /// The last refusal of a caller that had proven the key.
    refused_member: Option<Error>,
    probe: Option<Probe>,
    counts: ListenerReport,
}

/// The silent callers of a listener that has closed. Dropping this hangs up on them.
pub struct Strangers {
    _pending: PendingSet,
}

enum Address {
    Tcp(SocketAddr),
    Unix(Vec<u8>),
}

impl Listener {
    /// Listens on a TCP port.
    pub fn bind(bind: &Bind, options: &ListenOptions) -> Result<Self> {
        let settings = options.settings.as_ref().map_err(Error::clone)?;
        let bind = Bind { port: settings.narrow(bind.port.clone()), ..bind.clone() };
        let opened = bind.listen(&options.tuning).map_err(|error| error.with_phase(Phase::Listen));
        opened.and_then(|(stream, address)| Self::new(stream, Address::Tcp(address), options))
    }

    /// Listens on an abstract Unix name, given without its leading NUL.
    pub fn bind_unix(name: &[u8], options: &ListenOptions) -> Result<Self> {
        Self::try_bind_unix(name, options)?.ok_or_else(|| {
            Error::new(Cause::PortInUse, format!("the Unix name {} is taken", unix_label(name)))
                .with_phase(Phase::Listen)
                .with_advice("`ss -xlp` shows who holds it")
        })
    }

    /// Like [`bind_unix`](Self::bind_unix), but a name that is taken gives `None`, cheaply.
    ///
    /// The holder starts to listen just after it binds, so a dial in between is refused.
    #[doc(hidden)]
    pub fn try_bind_unix(name: &[u8], options: &ListenOptions) -> Result<Option<Self>> {
        let address = unix_address(name).map_err(|_| {
            Error::invalid(format!("a Unix name has at most 107 bytes, not {}", name.len()))
        })?;
        let opened = Stream::open(Domain::UNIX).and_then(|stream| {
            stream.socket().bind(&address)?;
            stream.socket().listen(BACKLOG)?;
            Ok(stream)
        });
        match opened {
            Ok(stream) => Self::new(stream, Address::Unix(name.into()), options).map(Some),
            Err(error) if errno(&error) == libc::EADDRINUSE => Ok(None),
            Err(error) => Err(os_error(format_args!("listen on {}", unix_label(name)), error)),
        }
    }

    /// Takes over a TCP or Unix stream socket that is bound, and may be listening already.
    pub fn adopt(fd: OwnedFd, options: &ListenOptions) -> Result<Self> {
        let socket = SockRef::from(&fd);
        let address =
            socket.local_addr().ok().filter(|_| socket.r#type().ok() == Some(Type::STREAM));
        let address = address
            .ok_or_else(|| Error::invalid("the descriptor to adopt is not a stream socket"))?;
        let adopt = || {
            socket.set_nonblocking(true)?;
            socket.set_cloexec(true)?;
            if address.is_unix() {
                socket.listen(BACKLOG)?;
            } else {
                start_listening(&socket, &options.tuning)?;
            }
            let name = address.as_abstract_namespace().unwrap_or_default();
            Ok(canonical(&socket.local_addr()?).map_or(Address::Unix(name.into()), Address::Tcp))
        };
        let address = adopt().map_err(|error: io::Error| os_error("adopt a listener", error))?;
        let fd = Fd::adopt(fd).map_err(|error| os_error("adopt a listener", error))?;
        Self::new(Stream::new(fd), address, options)
    }

    fn new(stream: Stream, address: Address, options: &ListenOptions) -> Result<Self> {
        let is_tcp = matches!(address, Address::Tcp(_));
        let keys = if is_tcp {
            let settings = options.settings.as_ref().map_err(Error::clone)?;
            Keys::new(&settings.for_tcp(&options.credentials)?)?
        } else {
            None
        };
        let admission = Admission {
            credentials: options.credentials.clone(),
            id: options.id,
            types: options.types.clone(),
            encrypt: keys.is_some(),
        };
        log::debug!("{stream}: listening on {address}, id {:#x}", options.id);
        Ok(Self {
            stream,
            address,
            requirements: Requirements { admission, same_user: options.same_user && !is_tcp, keys },
            tuning: options.tuning,
            registration: None,
            pending: PendingSet::default(),
            cap: None,
            resume_at: None,
            is_at_cap: false,
            admitted: VecDeque::new(),
            max_unclaimed: usize::MAX,
            findings: Findings::default(),
            refused_member: None,
            probe: None,
            counts: ListenerReport::default(),
        })
    }

    /// Has `poller` report this listener and its pending handshakes under `key`.
    pub fn register(&mut self, poller: &Poller, key: u64) -> Result<()> {
        let to = Some(&*self.registration.insert(Registration::new(poller, key)?));
        let streams = self.pending.iter_mut().map(|(slot, pending)| (slot, &mut pending.stream));
        for (slot, stream) in streams.chain([(LISTENING, &mut self.stream)]) {
            stream.register(to, slot).map_err(|error| os_error("register a listener", error))?;
        }
        Ok(())
    }

    /// Acts on `event`, if there is one, and on whatever is due by `now`. It never blocks.
    pub fn advance(&mut self, event: Option<&Event>, now: Instant) {
        if self.stream.is_inherited() {
            return;
        }
        match event {
            Some(event) if event.slot() == LISTENING => self.accept_queued(now),
            Some(event) => self.advance_pending(event.slot(), event.is_closed(), now),
            None => {}
        }
        let has_room = self.is_at_cap && self.cap.is_some_and(|cap| self.pending.len() <= cap / 2);
        if has_room || self.resume_at.is_some_and(|at| at <= now) {
            self.accept_queued(now);
        }
        self.expire(now);
        self.conclude_probe(now);
    }

    /// When to call [`advance`](Self::advance) even if no event comes.
    pub fn deadline(&self) -> Option<Instant> {
        let expiry = self.pending.next_expiry().map(|(at, _)| at);
        let probe = self.probe.as_ref().map(Probe::deadline);
        [self.resume_at, expiry, probe].into_iter().flatten().min()
    }

    /// The next connection that has passed the handshake.
    ///
    /// Its events carry this listener's key until it is [registered](Connection::register) under
    /// its own. Its first bytes have often arrived already, so read at once.
    pub fn take_connection(&mut self) -> Option<Connection> {
        self.admitted.pop_front()
    }

    /// The next thing worth a warning: a stranger, a refused caller, an overflow, a lack of
    /// descriptors or a captured port. Each cause is reported ever more rarely.
    pub fn take_finding(&mut self) -> Option<Error> {
        self.findings.take()
    }

    /// Whether a caller that knows the key is part-way through its handshake, or waits to be taken.
    /// Such a caller may already count itself connected. Strangers do not count.
    #[doc(hidden)]
    pub fn has_pending(&self) -> bool {
        self.pending.any_awaiting_proof() || !self.admitted.is_empty()
    }

    /// Whether this caller has been answered and only owes its proof, so that dialling it now would
    /// make a second connection. It is a hint: the hello may be a recording.
    #[doc(hidden)]
    pub fn expects(&self, caller: u64, socket_type: SocketType) -> bool {
        self.pending
            .expected_callers()
            .any(|known| (known.id, known.socket_type) == (caller, socket_type))
    }

    /// Takes in the callers that are queued, without waiting for their event.
    #[doc(hidden)]
    pub fn accept_now(&mut self, now: Instant) {
        self.accept_queued(now);
    }

    pub(crate) fn limit_unclaimed(&mut self, most: usize) {
        self.max_unclaimed = most;
    }

    /// Frees the port or the name, as dropping the listener does. Hanging up on a crowd of strangers
    /// takes milliseconds, so if there is one, it is given back for a moment when nobody waits.
    pub fn close(self) -> Option<Strangers> {
        self.pending.into_crowd().map(|_pending| Strangers { _pending })
    }

    /// The TCP address that it is bound to.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        match self.address {
            Address::Tcp(address) => Some(address),
            Address::Unix(_) => None,
        }
    }

    /// Its TCP port, or 0 on a Unix name.
    pub fn port(&self) -> u16 {
        self.local_addr().map_or(0, |address| address.port())
    }

    /// What a dialler needs, given the addresses at which this host is reached, best first.
    pub fn endpoint(&self, ips: impl IntoIterator<Item = std::net::IpAddr>) -> Result<Endpoint> {
        let (Address::Tcp(_), Some(key)) =
            (&self.address, self.requirements.admission.credentials.key())
        else {
            return Err(Error::invalid("only a keyed TCP listener has an endpoint"));
        };
        let addresses = ips.into_iter().map(|ip| (ip, self.port()).into()).collect();
        Ok(Endpoint { key: key.clone(), id: self.requirements.admission.id, addresses })
    }

    /// What the listener sees of itself, for a dialler that cannot reach it.
    pub fn report(&self) -> ListenerReport {
        let queue = tcp_info(self.as_fd()).map(|info| (info.unacked, info.sacked));
        let (queued, queue_limit) = queue.unwrap_or_default();
        let overflows = drops(self.as_fd());
        ListenerReport { port: self.port(), queued, queue_limit, overflows, ..self.counts }
    }
}

/// Tunes a TCP socket and listens on it. Accepted sockets inherit the options, which saves five
/// system calls on each.
fn start_listening(socket: &SockRef, tuning: &Tuning) -> io::Result<()> {
    tuning.apply(socket)?;
    tuning.keep_alive(socket)?;
    socket.listen(BACKLOG)
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl fmt::Display for Listener {
    /// Shows the address or the name.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({self})")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(name) => f.write_str(&unix_label(name)),
        }
    }
}
