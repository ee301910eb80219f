//! Resolving a name off the progress thread, because `getaddrinfo` blocks.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use crate::poller::Signal;

type Answer = Result<Vec<SocketAddr>, String>;

/// One lookup. Its descriptor becomes readable when the answer is in. If the dial ends first, the
/// thread finishes alone.
#[derive(Debug)]
pub(super) struct Lookup(Arc<(Signal, OnceLock<Answer>)>);

impl Lookup {
    pub(super) fn start(host: &str, port: u16) -> Result<Self, String> {
        let shared =
            Arc::new((Signal::new().map_err(|error| error.summary.clone())?, OnceLock::new()));
        let (theirs, host) = (shared.clone(), host.to_owned());
        let resolve = move || {
            let answer = (host, port).to_socket_addrs().map(Vec::from_iter).map_err(|error| {
                error
                    .to_string()
                    .trim_start_matches("failed to lookup address information: ")
                    .into()
            });
            let _ = theirs.1.set(answer);
            theirs.0.raise();
        };
        let thread = std::thread::Builder::new().name("rankwire-dns".into()).spawn(resolve);
        thread.map(|_| Self(shared)).map_err(|error| format!("no thread could be started: {error}"))
    }

    pub(super) fn answer(&self) -> Option<Answer> {
        self.0.1.get().cloned()
    }
}

impl AsFd for Lookup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}
