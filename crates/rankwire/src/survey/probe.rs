//! The survey's sockets. They are as plain as NCCL's and Gloo's: a port from the kernel, no binding
//! to a device or a source address, and no second try.
//!
//! A listener sends its host's token and hangs up. A dialler only reads.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use rankwire_iface::{Neighbour, neighbour, route};
use rankwire_proto::Result;
use rankwire_proto::survey::{Listener, Offer, Outcome, Plan, Probe, Token};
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
    /// Listens on each address of `listeners` that can be bound.
    pub(super) fn start(host: String, listeners: Vec<Listener>) -> Result<(Self, Offer)> {
        let (poller, stop) = (Poller::new()?, Cancel::new());
        let waker = Waker::new(&poller, MAX_KEY)?;
        stop.subscribe(&waker);
        let mut offer = Offer { host, token: random_bytes(), listeners: Vec::new() };
        let mut sockets = Vec::new();
        for mut listener in listeners {
            let socket = match listen(&mut listener) {
                Ok(socket) => socket,
                // The address is tentative, or has just gone.
                Err(error) if error.kind() == ErrorKind::AddrNotAvailable => continue,
                Err(error) => return Err(os_error("listen for the survey's probes", error)),
            };
            poller.watch(socket.as_fd(), sockets.len() as u64)?;
            sockets.push(socket);
            offer.listeners.push(listener);
        }
        let (token, stopped) = (offer.token, stop.clone());
        let thread = thread::spawn("rankwire-survey", move || {
            let (_waker, mut events) = (waker, Events::with_capacity(sockets.len() + 1));
            while !stopped.is_set() && poller.wait(&mut events, None).is_ok() {
                let ready = events.iter().filter_map(|event| sockets.get(event.key() as usize));
                ready.for_each(|socket| answer(socket, &token));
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

fn listen(listener: &mut Listener) -> io::Result<TcpListener> {
    let socket = sparing_stdio(|| TcpListener::bind(listener.address()))?;
    socket.set_nonblocking(true)?;
    listener.port = socket.local_addr()?.port();
    Ok(socket)
}

fn answer(socket: &TcpListener, token: &Token) {
    while let Ok((mut stream, _)) = sparing_stdio(|| socket.accept()) {
        // A new socket has room for the token, and a dialler that has gone needs none.
        let _ = stream.write(token);
    }
}

/// Makes `host`'s probes, all at once. With `hurry`, an address that is slower than another of the
/// same host is given up early.
pub(super) fn dial(
    plan: &Plan,
    host: usize,
    hurry: bool,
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
    for (index, &probe) in probes.iter().enumerate() {
        match Attempt::start(plan.listener(probe))? {
            Ok(attempt) => {
                poller.watch(attempt.stream.as_fd(), index as u64)?;
                attempts.push((index, attempt));
            }
            Err(outcome) => outcomes[index] = outcome,
        }
    }

    // The other ranks wait for us in a collective, and must not reach their timeout first.
    let limit = settings.timeout().map_or(Duration::MAX, |timeout| timeout / 2);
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
        let open = || Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None);
        let socket = match sparing_stdio(open) {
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
        let missing = (token.len() - self.received.len()) as u64;
        match (&self.stream).take(missing).read_to_end(&mut self.received) {
            Ok(_) if self.received == token => Some(Outcome::Reached),
            Ok(_) => Some(Outcome::Stranger),
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Err(error) => Some(classify(&error, listener.ip)),
        }
    }

    fn is_connected(&self) -> bool {
        self.stream.peer_addr().is_ok()
    }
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
