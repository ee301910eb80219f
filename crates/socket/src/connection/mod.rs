//! An established connection.

mod bytes;
mod link;
mod transfer;

use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rankwire_proto::error::Party;
use rankwire_proto::handshake::{Caller, Message};
use rankwire_proto::{Error, Result, SocketType};
use socket2::{Domain, SockRef, Socket, Type};

pub use self::bytes::Received;
use self::link::Watch;
pub use self::transfer::{Transfer, complete, progress};
use crate::poller::Registration;
use crate::stream::{Stream, canonical};
use crate::sys::fork::Fd;
use crate::sys::info::tcp_info;
pub use crate::sys::io::MAX_FDS;
use crate::tls::Session;
use crate::{Event, Poller, SocketSettings, Tuning, os_error};

/// A TCP or Unix stream whose other end has passed the handshake.
///
/// While it is registered with a poller it tracks readiness, and makes no system call that is
/// known to be useless: pass it each of its events with [`handle_event`](Self::handle_event).
/// While it is not, every read and write asks the kernel.
///
/// A dialled connection starts with its proof unsent, so that the proof and the first message share
/// a packet. Any read, write or [`flush`](Self::flush) sends it, and the listener admits the
/// connection only then.
#[derive(Debug)]
pub struct Connection {
    stream: Stream,
    peer: Caller,
    /// `None` on a Unix socket.
    peer_addr: Option<SocketAddr>,
    proof: Option<Box<Message>>,
    /// Since when the listener has been waiting for the end of the handshake.
    owing_since: Option<Instant>,
    tls: Option<Box<Session>>,
    /// A shutdown that waits for TLS to send what it holds.
    shutdown: Option<Shutdown>,
    readable: bool,
    writable: bool,
    /// The end of the stream has been announced, so no further event will come for it.
    closing: bool,
    same_user: Option<bool>,
    is_relayed: bool,
    link_timeout: Duration,
    watch: Option<Box<Watch>>,
}

/// The process at the other end of a Unix socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerProcess {
    /// Its id, or 0 if it is in a namespace that we cannot see.
    pub pid: u32,
    /// Its user.
    pub uid: u32,
}

impl Connection {
    pub(crate) fn new(
        stream: Stream,
        peer: Caller,
        peer_addr: Option<SocketAddr>,
        tuning: &Tuning,
    ) -> Self {
        Self {
            stream,
            peer,
            peer_addr,
            proof: None,
            owing_since: None,
            tls: None,
            shutdown: None,
            readable: true,
            writable: true,
            closing: false,
            same_user: None,
            is_relayed: false,
            link_timeout: tuning.link_timeout,
            watch: None,
        }
    }

    /// The listener says nothing until it has the proof, so there is nothing to read yet.
    /// Under TLS the proof has gone already, and it is the last flight that is owed.
    pub(crate) fn with_unsent_proof(self, proof: Option<Message>, now: Instant) -> Self {
        Self { proof: proof.map(Box::new), owing_since: Some(now), readable: false, ..self }
    }

    pub(crate) fn with_tls(self, tls: Option<Box<Session>>) -> Self {
        Self { tls, ..self }
    }

    /// Takes over a connected TCP or Unix stream, with no handshake. TCP is refused under
    /// `RANKWIRE_ENCRYPT`, since there is no key to encrypt it with.
    pub fn adopt(fd: OwnedFd, socket_type: SocketType, tuning: &Tuning) -> Result<Self> {
        SocketSettings { tuning: *tuning, ..SocketSettings::load()? }.adopt(fd, socket_type)
    }

    pub(crate) fn of_stream(fd: OwnedFd, socket_type: SocketType, tuning: &Tuning) -> Result<Self> {
        let socket = SockRef::from(&fd);
        let peer_addr = socket.peer_addr().ok();
        let Some(peer_addr) = peer_addr.filter(|_| socket.r#type().ok() == Some(Type::STREAM))
        else {
            return Err(Error::invalid("the descriptor to adopt is not a connected stream socket"));
        };
        let peer_addr = canonical(&peer_addr);
        let tuned =
            peer_addr.map_or(Ok(()), |_| tuning.apply(&socket).and(tuning.keep_alive(&socket)));
        let adopted = tuned.and(socket.set_cloexec(true)).and_then(|()| Fd::adopt(fd));
        let fd = adopted.map_err(|error| os_error("adopt a socket", error))?;
        Ok(Self::new(Stream::new(fd), Caller { id: 0, socket_type }, peer_addr, tuning))
    }

    /// Two ends of a Unix socket, which stand for a connection to `peer_id` on another host. The
    /// caller carries the bytes of the first there and back. No descriptor passes.
    #[doc(hidden)]
    pub fn relayed_pair(
        peer_id: u64,
        socket_type: SocketType,
        tuning: &Tuning,
    ) -> Result<[Self; 2]> {
        let end = |fd| {
            let peer = Caller { id: peer_id, socket_type };
            Self {
                same_user: Some(false),
                is_relayed: true,
                ..Self::new(Stream::new(fd), peer, None, tuning)
            }
        };
        let pair = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None)
            .and_then(|(ours, theirs)| Ok([Fd::adopt(ours.into())?, Fd::adopt(theirs.into())?]));
        Ok(pair.map_err(|error| os_error("open a relayed connection", error))?.map(end))
    }

    /// Closes it and drops what it has not sent, so that the peer learns of the end at once.
    #[doc(hidden)]
    pub fn reset(self) {
        // If this fails, it is an ordinary close.
        let _ = self.stream.socket().set_linger(Some(Duration::ZERO));
    }

    /// Gives up the descriptor, unless the connection is encrypted.
    pub fn into_fd(mut self) -> Result<OwnedFd> {
        if self.is_encrypted() {
            return Err(Error::invalid(
                "an encrypted connection cannot go on as a bare descriptor",
            ));
        }
        self.flush()?;
        self.stream.into_fd().map_err(|error| os_error("give up a socket", error))
    }

    /// For how long in all the peer's receive window has held this end's bytes back, because the peer
    /// did not read them. It costs a system call, and is zero where the kernel does not say.
    #[doc(hidden)]
    pub fn time_held_by_peer(&self) -> Duration {
        Duration::from_micros(tcp_info(self.as_fd()).map_or(0, |info| info.rwnd_limited_us))
    }

    /// Makes the socket count as writable only while fewer than half of `bytes` wait to be sent, and
    /// take little more than `bytes` (`TCP_NOTSENT_LOWAT`). A kernel that refuses is left as it is.
    #[doc(hidden)]
    pub fn limit_unsent(&self, bytes: u32) {
        let _ = self.stream.socket().set_tcp_notsent_lowat(bytes);
    }

    /// Has `poller` report this connection under `key`, in place of any earlier poller or key.
    pub fn register(&mut self, poller: &Poller, key: u64) -> Result<()> {
        self.move_to(Some(&Registration::new(poller, key)?))
    }

    /// Takes the connection out of its poller.
    pub fn deregister(&mut self) -> Result<()> {
        self.move_to(None)
    }

    fn move_to(&mut self, to: Option<&Registration>) -> Result<()> {
        self.stream.register(to, 0).map_err(|error| os_error("register a connection", error))
    }

    /// Takes note of an event with this connection's key. It does no I/O.
    pub fn handle_event(&mut self, event: &Event) {
        self.readable |= event.is_readable();
        self.writable |= event.is_writable();
        self.closing |= event.is_closed();
    }

    /// Whether a read may give anything but [`Received::Blocked`].
    pub fn is_readable(&self) -> bool {
        self.has_more() || !self.stream.gets_events()
    }

    /// Whether a write may take any bytes.
    pub fn is_writable(&self) -> bool {
        self.writable || !self.stream.gets_events()
    }

    fn has_more(&self) -> bool {
        self.readable || self.tls.as_ref().is_some_and(|tls| tls.has_unread())
    }

    /// Makes the next read and the next write ask the kernel, without waiting for an event.
    pub fn assume_ready(&mut self) {
        self.readable = true;
        self.writable = true;
    }

    /// A moment in the past while the proof is unsent: [`flush`](Self::flush) before sleeping.
    pub fn deadline(&self) -> Option<Instant> {
        self.owing_since
    }

    /// What the connection is for.
    pub fn socket_type(&self) -> SocketType {
        self.peer.socket_type
    }

    /// The id of the other end: the caller's if this end accepted, and else the listener's.
    pub fn peer_id(&self) -> u64 {
        self.peer.id
    }

    /// Whether the bytes travel under TLS.
    pub fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    /// Whether this is a Unix socket.
    pub fn is_unix(&self) -> bool {
        self.peer_addr.is_none()
    }

    /// Whether a group carries it to a rank that cannot be dialled. It is then a Unix socket whose
    /// peer is on another host, and it ends when either rank leaves the job.
    pub fn is_relayed(&self) -> bool {
        self.is_relayed
    }

    /// The other end's TCP address.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.peer_addr
    }

    /// This end's TCP address. It costs a system call.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.peer_addr.and_then(|_| canonical(&self.stream.socket().local_addr().ok()?))
    }

    /// The interface that this end's TCP packets leave by. It costs a route lookup.
    pub fn interface(&self) -> Option<String> {
        let device = self.stream.socket().device().ok()?;
        let device = device.map(|name| String::from_utf8_lossy(&name).into_owned());
        device.or_else(|| {
            crate::host::route(self.peer_addr?, Some(self.local_addr()?.ip()), None).interface
        })
    }

    /// The process at the other end of a Unix socket. It costs a system call.
    pub fn peer_process(&self) -> Option<PeerProcess> {
        (self.is_unix() && !self.is_relayed).then(|| self.stream.peer_process())?
    }

    /// This end, for an error.
    pub fn local_party(&self) -> Party {
        Party { address: self.local_addr(), interface: self.interface(), ..Party::default() }
    }

    /// The other end, for an error.
    pub fn peer_party(&self) -> Party {
        let pid = self.peer_process().map(|peer| peer.pid).filter(|pid| *pid != 0);
        Party { address: self.peer_addr, pid, ..Party::default() }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
