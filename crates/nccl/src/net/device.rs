//! One NIC, as NCCL sees it.

use std::ffi::CString;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rankwire_iface::{Candidate, drops_replies, is_link_local};
use rankwire_proto::Result;
use rankwire_socket::Target;
use rankwire_socket::sync::Mutex;

use super::Options;
use super::acceptor::Acceptor;
use super::handle::Handle;
use crate::nics::Nics;

/// What NCCL assumes of a NIC that states no speed.
const DEFAULT_MBIT: i32 = 10_000;
/// How long a look at the route to a peer is trusted.
const ROUTES_LAST: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct Device {
    pub(crate) name: CString,
    /// By this NCCL finds the NIC that is nearest to a GPU. A virtual one has none.
    pub(crate) pci_path: Option<CString>,
    pub(crate) mbit_a_second: i32,
    nic: Candidate,
    /// Its sockets are bound to it, so that the routing table cannot send their bytes elsewhere.
    is_pinned: bool,
    last_resort: IpAddr,
    /// The ports are open for as long as a comm or a listen needs them.
    acceptor: Mutex<Weak<Acceptor>>,
    /// Peers whose answers are known to get through, and until when.
    cleared_peers: Mutex<Vec<(IpAddr, Instant)>>,
}

impl Device {
    pub(super) fn new(nic: &Candidate, nics: &Nics) -> Self {
        let folder = Path::new("/sys/class/net").join(&nic.name);
        let pci_path = folder.join("device").canonicalize().ok();
        let speed = fs::read_to_string(folder.join("speed")).ok();
        let speed = speed.and_then(|text| text.trim().parse().ok()).filter(|&speed| speed > 0);
        Self {
            name: CString::new(nic.name.as_str()).expect("an interface's name has no NUL"),
            pci_path: pci_path.and_then(|path| CString::new(path.into_os_string().into_vec()).ok()),
            mbit_a_second: speed.unwrap_or(DEFAULT_MBIT),
            nic: nic.clone(),
            is_pinned: nics.are_named && !nic.address.is_loopback(),
            last_resort: nics.last_resort,
            acceptor: Mutex::default(),
            cleared_peers: Mutex::default(),
        }
    }

    /// Its listeners, which are opened if need be.
    pub(super) fn acceptor(&self, options: &Options) -> Result<Arc<Acceptor>> {
        let mut current = self.acceptor.lock();
        if let Some(acceptor) = current.upgrade().filter(|it| !it.is_inherited()) {
            return Ok(acceptor);
        }
        let device = self.is_pinned.then_some(self.nic.name.as_str());
        let acceptor = Acceptor::open([self.nic.address, self.last_resort], device, options)?;
        let acceptor = Arc::new(acceptor);
        *current = Arc::downgrade(&acceptor);
        Ok(acceptor)
    }

    /// Lets its listeners, if they are open, answer their callers.
    pub(super) fn answer_callers(&self) {
        let acceptor = self.acceptor.lock().upgrade();
        if let Some(acceptor) = acceptor {
            acceptor.answer_callers();
        }
    }

    /// What a dial from here tries, best first. Binding to a NIC does not work on every network,
    /// so plain targets follow the bound one.
    pub(super) fn targets(&self, handle: &Handle) -> Vec<Target> {
        let addresses @ [theirs, _] = handle.addresses();
        let plain = addresses.map(|ip| Target::tcp(SocketAddr::new(ip, handle.port.get())));
        let bound = self.is_pinned.then(|| {
            let port = if handle.device_port == 0 { handle.port } else { handle.device_port };
            let target = Target::tcp(SocketAddr::new(theirs, port.get())).via(&self.nic.name);
            let has_source = is_link_local(theirs) == is_link_local(self.nic.address);
            let source = has_source.then_some(self.nic.address);
            let target = match source {
                Some(source) => target.with_source(source),
                None => target,
            };
            if self.takes_replies(theirs, source) { target.known_to_answer() } else { target }
        });
        bound.into_iter().chain(plain).collect()
    }

    /// Whether reverse-path filtering lets `peer` answer through this NIC. To ask costs a quarter
    /// of a dial, and NCCL dials a peer many times at once.
    fn takes_replies(&self, peer: IpAddr, source: Option<IpAddr>) -> bool {
        let (now, mut cleared) = (Instant::now(), self.cleared_peers.lock());
        cleared.retain(|&(_, until)| now < until);
        if !cleared.iter().any(|&(known, _)| known == peer) {
            if drops_replies(peer, source, &self.nic.name) {
                return false;
            }
            cleared.push((peer, now + ROUTES_LAST));
        }
        true
    }
}
