//! The survey's sockets. They are as plain as NCCL's and Gloo's: a port from the kernel, no binding
//! to a device or a source address, and no second try.
//!
//! A listener sends its host's token and any padding, and hangs up. A dialler only reads.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use rankwire_iface::{Neighbour, neighbour, route};
use rankwire_proto::Result;
use rankwire_proto::survey::{Listener, Offer, Outcome, Plan, Probe, Purpose, Token};
use rankwire_socket::{
    Cancel, Events, MAX_KEY, Poller, Waker, os_error, random_bytes, sparing_stdio, thread,
};
use socket2::{Domain, Socket, Type};

use crate::Settings;

/// Answers other hosts' probes until it is dropped.
pub(super) struct Responder {
    stop: Cancel,
    thread: Option<thread::JoinHandle>,
}

/// A probe in flight.
struct Attempt {
    stream: TcpStream,
    received: Vec<u8>,
}

impl Responder {
    /// Listens on each of `listeners` that can be bound.
    pub(super) fn start(host: String, listeners: Vec<Listener>) -> Result<(Self, Offer)> {
        let (poller, stop) = (Poller::new()?, Cancel::new());
        let waker = Waker::new(&poller, MAX_KEY)?;
        stop.subscribe(&waker);
        let mut offer = Offer { host, token: random_bytes(), listeners: Vec::new() };
        let mut sockets = Vec::new();
        for mut listener in listeners {
            let Some(socket) = listen(&mut listener)? else { continue };
            poller.watch(socket.as_fd(), sockets.len() as u64)?;
            sockets.push((socket, listener.padding));
            offer.listeners.push(listener);
        }
        let (token, stopped) = (offer.token, stop.clone());
        let thread = thread::spawn("rankwire-survey", move || {
            let (_waker, mut events) = (waker, Events::with_capacity(sockets.len() + 1));
            while !stopped.is_set() && poller.wait(&mut events, None).is_ok() {
                let ready = events.iter().filter_map(|event| sockets.get(event.key() as usize));
                ready.for_each(|(socket, padding)| answer(socket, &token, *padding));
            }
        })?;
        Ok((Self { stop, thread: Some(thread) }, offer))
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.stop.set();
        if let Some(thread) = self.thread.take() {
            // A panic there has been printed, and has cost only answers.
            thread.join();
        }
    }
}

/// A socket that does not block, whose port is filled in. `None` if the address is tentative or has
/// just gone, or if the listener asks for a port that it cannot have.
pub(super) fn listen(listener: &mut Listener) -> Result<Option<TcpListener>> {
    let has_port = listener.port != 0;
    let mut open = || {
        let socket = sparing_stdio(|| TcpListener::bind(listener.address()))?;
        socket.set_nonblocking(true)?;
        listener.port = socket.local_addr()?.port();
        io::Result::Ok(socket)
    };
    match open() {
        Ok(socket) => Ok(Some(socket)),
        Err(error) => match error.kind() {
            ErrorKind::AddrNotAvailable => Ok(None),
            ErrorKind::AddrInUse | ErrorKind::PermissionDenied if has_port => Ok(None),
            _ => Err(os_error("listen for the survey's probes", error)),
        },
    }
}

fn answer(socket: &TcpListener, token: &Token, padding: u16) {
    while let Ok((mut stream, _)) = sparing_stdio(|| socket.accept()) {
        // A new socket has room for the token, and a dialler that has gone needs none.
        let _ = stream.write(token);
        // The token has left in a packet of its own. Whatever fits of the padding will do.
        if padding > 0 && stream.set_nonblocking(true).is_ok() {
            let _ = stream.write(&vec![0; padding.into()]);
        }
    }
}

/// How long one rank may keep the others waiting in a collective, short of their timeout.
pub(super) fn time_allowed(settings: &Settings) -> Duration {
    settings.timeout().map_or(Duration::MAX, |timeout| timeout / 2)
}

/// Makes `host`'s probes, all at once. With `hurry`, an address that is slower than another of the
/// same host is given up early. None is waited for longer than `limit`.
pub(super) fn dial(
    plan: &Plan,
    host: usize,
    hurry: bool,
    limit: Duration,
    settings: &Settings,
) -> Result<Vec<Outcome>> {
    let poller = Poller::new()?;
    let waker = Waker::new(&poller, MAX_KEY)?;
    if let Some(cancel) = settings.cancel() {
        cancel.subscribe(&waker);
    }
    let probes: Vec<Probe> = plan.probes(host).collect();
    let mut outcomes = vec![Outcome::Silent; probes.len()];
    let mut attempts = Vec::new();
    // With two NICs on one subnet, the answer from a named address leaves by the other NIC. If it
    // had to ask ARP there, it would move that address in our cache, and reset the group's own link.
    // A probe of the other NIC's address lets the peer learn ours beforehand.
    let mut in_order: Vec<_> = probes.iter().copied().enumerate().collect();
    in_order.sort_by_key(|&(_, probe)| plan.listener(probe).purpose != Purpose::Spare);
    for (index, probe) in in_order {
        match Attempt::start(plan.listener(probe))? {
            Ok(attempt) => {
                poller.watch(attempt.stream.as_fd(), index as u64)?;
                attempts.push((index, attempt));
            }
            Err(outcome) => outcomes[index] = outcome,
        }
    }

    let (started, mut events) = (Instant::now(), Events::with_capacity(probes.len()));
    loop {
        settings.cancel().map_or(Ok(()), Cancel::check)?;
        let (waited, mut next) = (started.elapsed(), None::<Duration>);
        attempts.retain_mut(|(index, attempt)| {
            let probe = probes[*index];
            let outcome = attempt.advance(plan.listener(probe), &plan.offers()[probe.host].token);
            outcome.inspect(|&outcome| outcomes[*index] = outcome).is_none()
        });
        let answered = probes.iter().zip(&outcomes).filter(|(_, o)| **o == Outcome::Reached);
        let answered: Vec<_> = answered.map(|(probe, _)| probe.host).collect();
        attempts.retain(|(index, attempt)| {
            let probe = probes[*index];
            // Once it is connected, the path works, and only the peer's thread is slow.
            let outrun = hurry && answered.contains(&probe.host) && !attempt.is_connected();
            let left = plan.patience(probe, outrun).min(limit).saturating_sub(waited);
            if !left.is_zero() {
                next = Some(next.map_or(left, |next| next.min(left)));
            } else if outrun {
                outcomes[*index] = Outcome::Outrun;
            } else if attempt.received.starts_with(&plan.offers()[probe.host].token) {
                outcomes[*index] = Outcome::Stalled;
            }
            !left.is_zero()
        });
        if next.is_none() {
            return Ok(outcomes);
        }
        poller.wait(&mut events, next)?;
    }
}

impl Attempt {
    /// The inner error is a probe that has failed at once. The outer one is this process's own lack.
    fn start(listener: &Listener) -> Result<Result<Self, Outcome>> {
        let address = listener.address();
        let socket = match plain_socket(address) {
            Ok(socket) => socket,
            Err(error) if errno(&error) == Errno::EAFNOSUPPORT => {
                return Ok(Err(Outcome::NoRoute));
            }
            Err(error) => return Err(os_error("open a socket for the survey", error)),
        };
        Ok(match socket.connect(&address.into()) {
            Err(error) if errno(&error) != Errno::EINPROGRESS => Err(classify(&error, listener.ip)),
            _ => Ok(Self { stream: socket.into(), received: Vec::new() }),
        })
    }

    fn advance(&mut self, listener: &Listener, token: &Token) -> Option<Outcome> {
        let missing = (token.len() + usize::from(listener.padding) - self.received.len()) as u64;
        match (&self.stream).take(missing).read_to_end(&mut self.received) {
            Ok(_) if self.received.starts_with(token) => Some(Outcome::Reached),
            Ok(_) => Some(Outcome::Stranger),
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Err(error) => Some(classify(&error, listener.ip)),
        }
    }

    fn is_connected(&self) -> bool {
        self.stream.peer_addr().is_ok()
    }
}

/// A socket that can dial `address`, and does not block.
pub(super) fn plain_socket(address: SocketAddr) -> io::Result<Socket> {
    sparing_stdio(|| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None))
}

fn errno(error: &io::Error) -> Errno {
    Errno::from_raw(error.raw_os_error().unwrap_or_default())
}

fn classify(error: &io::Error, ip: IpAddr) -> Outcome {
    match errno(error) {
        Errno::ECONNREFUSED | Errno::ECONNRESET => Outcome::Refused,
        Errno::ETIMEDOUT => Outcome::Silent,
        // The kernel says the same when ARP fails as when a firewall sends "host prohibited".
        Errno::EHOSTUNREACH => match route(ip).map(|route| neighbour(ip, route.interface)) {
            Ok(Ok(Some(Neighbour::Failed))) => Outcome::Absent,
            Ok(_) => Outcome::Rejected,
            Err(_) => Outcome::NoRoute,
        },
        Errno::EACCES | Errno::EPERM => Outcome::Rejected,
        _ => Outcome::NoRoute,
    }
}
