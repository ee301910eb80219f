//! Serves a store to PyTorch's own `TCPStore` clients in this process, on loopback.
//!
//! PyTorch's C++ threads take the GIL to call a store that is written in Python. The NCCL backend's
//! watchdog is one of them, so a thread that is stuck with the GIL would turn a timeout into a hang.
//! Through the bridge they need no GIL, and the store lives as long as they keep a client.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{Shutdown, SockaddrStorage, getpeername, getsockname, shutdown};
use rankwire::socket::sync::{Condvar, Mutex};
use rankwire::socket::{Generation, os_error, sparing_stdio, thread};
use rankwire::store::Store;
use rankwire::{Result, error::Phase};

use super::client::Client;
use crate::error::report;

/// How often `settle` looks at the sockets while no client's thread reports progress.
const RECHECK: Duration = Duration::from_millis(1);
/// How long to wait after a failed accept, as when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How many descriptors are tried before all of the process's, of which a rank may have thousands.
const NEARBY_DESCRIPTORS: usize = 8;

/// What to close when the last client has gone.
pub(super) type OnRelease = Box<dyn FnOnce(&Store) + Send>;

pub(crate) struct Bridge {
    store: Store,
    listener: TcpListener,
    address: SocketAddr,
    state: Mutex<State>,
    progress: Condvar,
    generation: Generation,
}

struct State {
    clients: Vec<Entry>,
    /// `None` once the store is released.
    on_release: Option<OnRelease>,
}

struct Entry {
    stream: Arc<TcpStream>,
    /// Whether its thread has read bytes that may be a write, and has not passed that on.
    is_busy: bool,
}

/// A client's socket, counted in its bridge until it is dropped.
pub(super) struct Connection<'a> {
    bridge: &'a Bridge,
    stream: Arc<TcpStream>,
}

impl Bridge {
    pub(super) fn start(store: Store, on_release: OnRelease) -> Result<Arc<Self>> {
        let failed = |error| os_error("listen on loopback", error).with_phase(Phase::Listen);
        let addresses: [SocketAddr; 2] =
            [(Ipv6Addr::LOCALHOST, 0).into(), (Ipv4Addr::LOCALHOST, 0).into()];
        let listener = sparing_stdio(|| TcpListener::bind(&addresses[..])).map_err(failed)?;
        let bridge = Arc::new(Self {
            store,
            address: listener.local_addr().map_err(failed)?,
            listener,
            state: Mutex::new(State { clients: Vec::new(), on_release: Some(on_release) }),
            progress: Condvar::new(),
            generation: Generation::current(),
        });
        let accepting = bridge.clone();
        thread::spawn("rankwire-bridge", move || accepting.accept_clients())?;
        Ok(bridge)
    }

    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    /// What a client should dial. It looks up the name of that address, which can wait for DNS and
    /// prints a warning if that fails. `::` reaches `::1`, and is the one address that glibc never
    /// looks up.
    pub(super) fn address(&self) -> SocketAddr {
        match self.address {
            SocketAddr::V6(address) => (Ipv6Addr::UNSPECIFIED, address.port()).into(),
            address => address,
        }
    }

    /// Waits until the store has every write that a client has sent, so that a call which bypasses
    /// the bridge sees them. Returns `false` if `patience` ends first.
    pub(crate) fn settle(&self, patience: Duration) -> bool {
        // In a forked child the lock may be held by a thread that is not there.
        if self.generation.is_inherited() {
            return true;
        }
        let (mut state, start) = (self.state.lock(), Instant::now());
        while state.clients.iter().any(|client| client.is_busy)
            || has_input(state.clients.iter().map(|client| &*client.stream))
        {
            if start.elapsed() >= patience {
                return false;
            }
            self.progress.wait_for(&mut state, RECHECK);
        }
        true
    }

    /// Whether the last client has gone, and the store has been released.
    pub(super) fn is_released(&self) -> bool {
        self.generation.is_inherited() || self.state.lock().on_release.is_none()
    }

    /// Ends a bridge that no client has come to. Its store closes with the last reference.
    pub(super) fn stop_if_unused(&self) {
        if !self.generation.is_inherited() && self.state.lock().clients.is_empty() {
            self.stop_listening();
        }
    }

    /// Unlike a close, this wakes the accepting thread, and reaches the copies in forked children.
    fn stop_listening(&self) {
        let _ = shutdown(self.listener.as_raw_fd(), Shutdown::Read);
    }

    fn accept_clients(self: Arc<Self>) {
        loop {
            // `sparing_stdio` is not to be held through a wait.
            let _ = poll(
                &mut [PollFd::new(self.listener.as_fd(), PollFlags::POLLIN)],
                PollTimeout::NONE,
            );
            match sparing_stdio(|| self.listener.accept()) {
                Ok((stream, _)) => {
                    if let Err(error) = self.admit(stream) {
                        report(&error);
                    }
                }
                Err(error) if error.kind() == ErrorKind::InvalidInput => return,
                Err(_) => std::thread::sleep(ACCEPT_PAUSE),
            }
        }
    }

    fn admit(self: &Arc<Self>, stream: TcpStream) -> Result<()> {
        if !is_from_this_process(&stream).map_err(|error| os_error("read /proc/self/fd", error))? {
            return Ok(());
        }
        stream.set_nodelay(true).map_err(|error| os_error("set TCP_NODELAY", error))?;
        let bridge = self.clone();
        let serve = move || Client::new(&bridge.store, &Connection::new(&bridge, stream)).serve();
        thread::spawn("rankwire-bridge", serve).map(drop)
    }
}

impl<'a> Connection<'a> {
    fn new(bridge: &'a Bridge, stream: TcpStream) -> Self {
        let stream = Arc::new(stream);
        bridge.state.lock().clients.push(Entry { stream: stream.clone(), is_busy: false });
        Self { bridge, stream }
    }

    pub(super) fn stream(&self) -> &TcpStream {
        &self.stream
    }

    pub(super) fn set_busy(&self, is_busy: bool) {
        let mut state = self.bridge.state.lock();
        if let Some(entry) = state.clients.iter_mut().find(|entry| self.is(entry)) {
            entry.is_busy = is_busy;
        }
        if !is_busy {
            self.bridge.progress.notify_all();
        }
    }

    fn is(&self, entry: &Entry) -> bool {
        Arc::ptr_eq(&entry.stream, &self.stream)
    }
}

impl Drop for Connection<'_> {
    /// The last one releases the store. It stays listed meanwhile, so `settle` waits for that.
    fn drop(&mut self) {
        let bridge = self.bridge;
        let mut state = bridge.state.lock();
        if state.clients.len() == 1
            && let Some(on_release) = state.on_release.take()
        {
            drop(state);
            bridge.stop_listening();
            on_release(&bridge.store);
            state = bridge.state.lock();
        }
        state.clients.retain(|entry| !self.is(entry));
        bridge.progress.notify_all();
    }
}

/// Whether any of `streams` has bytes to read, or has ended.
pub(super) fn has_input<'a>(streams: impl IntoIterator<Item = &'a TcpStream>) -> bool {
    let watch = |stream: &'a TcpStream| PollFd::new(stream.as_fd(), PollFlags::POLLIN);
    let mut watched: Vec<_> = streams.into_iter().map(watch).collect();
    poll(&mut watched, PollTimeout::ZERO).is_ok_and(|ready| ready > 0)
}

/// Whether one of our own descriptors is the other end of `stream`. The client's protocol has no
/// key, and every user of this host can dial loopback.
fn is_from_this_process(stream: &TcpStream) -> io::Result<bool> {
    let Some((here, caller)) = ends(stream.as_raw_fd()) else { return Ok(false) };
    let is_caller = |fd| ends(fd) == Some((caller, here));
    // The kernel gives out the lowest free number, so the client's is usually just below ours.
    if (0..stream.as_raw_fd()).rev().take(NEARBY_DESCRIPTORS).any(is_caller) {
        return Ok(true);
    }
    for entry in sparing_stdio(|| fs::read_dir("/proc/self/fd"))? {
        if entry?.file_name().to_str().and_then(|name| name.parse().ok()).is_some_and(is_caller) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The local and the remote address of a connected socket.
fn ends(fd: RawFd) -> Option<(SocketAddr, SocketAddr)> {
    let canonical = |address: SockaddrStorage| match address.as_sockaddr_in6() {
        Some(v6) => Some(SocketAddr::new(v6.ip().to_canonical(), v6.port())),
        None => address.as_sockaddr_in().map(|&v4| v4.into()),
    };
    Some((canonical(getsockname(fd).ok()?)?, canonical(getpeername(fd).ok()?)?))
}
