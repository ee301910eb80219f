//! Finds the ports that a rule of this host captures, among those that the kernel could hand out.
//!
//! The host listens on each port in turn, and dials itself there. A port that some program holds is
//! passed over, so nothing is dialled but our own listener.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use rankwire_proto::Result;
use rankwire_proto::survey::{KernelPorts, Listener};
use rankwire_socket::{Cancel, os_error, sparing_stdio};
use socket2::Socket;

use super::probe::{listen, plain_socket};

/// A connection within one host is made inside `connect`, unless the kernel is very busy.
const PATIENCE: Duration = Duration::from_millis(100);
/// How many connections that have not arrived are waited for together. Each holds two descriptors.
const MOST_PENDING: usize = 128;

/// What a search has found.
#[derive(Default)]
pub(super) struct Search {
    pub(super) captured: Vec<u16>,
    /// How many ports it had no time for.
    pub(super) left: usize,
}

/// A connection from this host to a listener of its own.
struct SelfDial {
    port: u16,
    listener: TcpListener,
    _dialler: Socket,
}

/// The ports that this host's kernel hands out.
pub(super) fn kernel_ports() -> Option<KernelPorts> {
    let read = |name| sysctl(&format!("ipv4/ip_local_{name}"));
    KernelPorts::parse(&read("port_range")?, &read("reserved_ports").unwrap_or_default())
}

/// Whether the kernel tracks any connection, as it does wherever there is a NAT rule.
pub(super) fn may_have_nat() -> bool {
    sysctl("netfilter/nf_conntrack_count").is_some_and(|count| count.trim() != "0")
}

/// Tries `ports` on the address of `on`, until `deadline`.
pub(super) fn search(
    on: &Listener,
    ports: impl Iterator<Item = u16>,
    deadline: Instant,
    cancel: Option<&Cancel>,
) -> Result<Search> {
    let (mut search, mut ports) = (Search::default(), ports.peekable());
    if ports.peek().is_none() || !reaches_itself(on)? {
        return Ok(search);
    }
    let mut pending = Vec::new();
    while let Some(port) = ports.next() {
        cancel.map_or(Ok(()), Cancel::check)?;
        if Instant::now() >= deadline {
            search.left = 1 + ports.count();
            break;
        }
        pending.extend(SelfDial::start(on, port)?.filter(|dial| !dial.has_arrived()));
        if pending.len() == MOST_PENDING {
            search.captured.extend(never_arriving(&mut pending));
        }
    }
    search.captured.extend(never_arriving(&mut pending));
    Ok(search)
}

/// A host that cannot connect to itself at all would seem to capture every port.
fn reaches_itself(on: &Listener) -> Result<bool> {
    for _ in 0..3 {
        let mut pending = Vec::from_iter(SelfDial::start(on, 0)?);
        if !pending.is_empty() && never_arriving(&mut pending).is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Empties `pending`, and gives the ports at which nothing arrives.
fn never_arriving(pending: &mut Vec<SelfDial>) -> Vec<u16> {
    let started = Instant::now();
    loop {
        let is_last_look = started.elapsed() >= PATIENCE;
        pending.retain(|dial| !dial.has_arrived());
        if is_last_look || pending.is_empty() {
            return pending.drain(..).map(|dial| dial.port).collect();
        }
        std::thread::sleep(PATIENCE / 10);
    }
}

impl SelfDial {
    /// `None` if the port is taken.
    fn start(on: &Listener, port: u16) -> Result<Option<Self>> {
        let mut place = Listener { port, ..on.clone() };
        let Some(listener) = listen(&mut place)? else { return Ok(None) };
        let address = place.address();
        let open = || {
            let socket = plain_socket(address)?;
            // If a rule sends the SYN to another machine, no router passes it on.
            match address {
                SocketAddr::V4(_) => socket.set_ttl_v4(1)?,
                SocketAddr::V6(_) => socket.set_unicast_hops_v6(1)?,
            }
            // A reset leaves no port in TIME_WAIT.
            socket.set_linger(Some(Duration::ZERO)).map(|()| socket)
        };
        let dialler = open().map_err(|error| os_error("open a socket to try a port", error))?;
        // However this ends, only the listener can tell that the connection has come to it.
        let _ = dialler.connect(&address.into());
        Ok(Some(Self { port: place.port, listener, _dialler: dialler }))
    }

    fn has_arrived(&self) -> bool {
        poll(&mut [PollFd::new(self.listener.as_fd(), PollFlags::POLLIN)], 0u8) == Ok(1)
    }
}

fn sysctl(name: &str) -> Option<String> {
    sparing_stdio(|| fs::read_to_string(format!("/proc/sys/net/{name}"))).ok()
}
