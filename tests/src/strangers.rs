//! Port scanners and health checks, which reach only the listeners of a lab's own host.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{SockAddr, Socket, Type};

use crate::{Host, wait_until};

/// A listener may close, or let its queue fill, while we connect.
const PATIENCE: Duration = Duration::from_secs(5);
const HTTP: &[u8] = b"GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n";
const TLS: &[u8] = b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03 the start of a client's hello";
const HELLO: &[u8] = b"rankwire\x01\0\0\0RKW?\x02\0";

/// Where something on a host listens.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Listening {
    /// A TCP port.
    Port(u16),
    /// An abstract Unix name.
    Name(String),
}

/// Callers with no key, at every listener that a host has just now.
pub struct Strangers {
    /// The listeners.
    pub listeners: Vec<Listening>,
    host: Host,
    ip: IpAddr,
}

impl Strangers {
    /// Waits until `host` has at least `count` listeners. Its TCP ports are reached at `ip`.
    #[track_caller]
    pub fn at(host: &Host, ip: impl Into<IpAddr>, count: usize) -> Strangers {
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).expect("a limit on descriptors");
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).expect("the soft limit can be raised");
        let mut listeners = Vec::new();
        wait_until("the host listens", || {
            listeners = listeners_of(host);
            listeners.len() >= count
        });
        Strangers { listeners, host: host.clone(), ip: ip.into() }
    }

    /// Opens `count` connections to each listener, which say nothing.
    pub fn stay_silent(&self, count: usize) -> Vec<Socket> {
        self.call_each(&vec![&[][..]; count])
    }

    /// Opens `count` connections to each listener, which each send one kind of garbage and stay.
    pub fn send_garbage(&self, count: usize) -> Vec<Socket> {
        let kinds = [HTTP, TLS, &[0xff; 64], HELLO, &HELLO[..11]];
        self.call_each(&Vec::from_iter(kinds.into_iter().cycle().take(count)))
    }

    /// Sends each listener HTTP, TLS, a huge length, and 0 to 11 bytes, and then a FIN or an RST.
    /// Gives how many connections that made.
    pub fn come_and_go(&self) -> usize {
        let greetings = [HTTP, TLS, &[0xff; 64]].into_iter().chain((0..12).map(|n| &HELLO[..n]));
        let sockets = self.call_each(&Vec::from_iter(greetings.flat_map(|bytes| [bytes; 2])));
        for socket in sockets.iter().step_by(2) {
            socket.set_linger(Some(Duration::ZERO)).expect("a socket can be reset");
        }
        sockets.len()
    }

    /// Connects to `listener` and sends `bytes`, unless it has gone.
    pub fn call(&self, listener: &Listening, bytes: &[u8]) -> Option<Socket> {
        self.host.run(|| self.connect(listener, bytes))
    }

    fn call_each(&self, greetings: &[&[u8]]) -> Vec<Socket> {
        let call =
            |listener| greetings.iter().map_while(move |bytes| self.connect(listener, bytes));
        self.host.run(|| self.listeners.iter().flat_map(call).collect())
    }

    fn connect(&self, listener: &Listening, bytes: &[u8]) -> Option<Socket> {
        let address = match listener {
            Listening::Port(port) => SocketAddr::new(self.ip, *port).into(),
            Listening::Name(name) => SockAddr::unix(format!("\0{name}")).expect("a Unix name"),
        };
        let socket = Socket::new(address.domain(), Type::STREAM, None).expect("a descriptor");
        socket.set_write_timeout(Some(PATIENCE)).expect("a socket takes a timeout");
        while let Err(error) = socket.connect(&address) {
            (error.kind() == std::io::ErrorKind::Interrupted).then_some(())?;
        }
        // The listener may have hung up already.
        let _ = socket.send_with_flags(bytes, libc::MSG_NOSIGNAL);
        Some(socket)
    }
}

fn listeners_of(host: &Host) -> Vec<Listening> {
    let tables = ["tcp", "tcp6", "unix"].map(|t| host.read(&format!("/proc/thread-self/net/{t}")));
    let listener = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, "0A", ..] => {
            u16::from_str_radix(local.split_once(':')?.1, 16).ok().map(Listening::Port)
        }
        [_, _, _, "00010000", _, _, _, name] => {
            Some(Listening::Name(name.strip_prefix('@')?.into()))
        }
        _ => None,
    };
    let mut listeners: Vec<_> =
        tables.iter().flat_map(|t| t.lines()).filter_map(listener).collect();
    listeners.sort();
    listeners.dedup();
    listeners
}
