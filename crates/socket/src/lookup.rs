//! Resolves a host name on a thread of its own, because `getaddrinfo` blocks and takes no deadline.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, bounded};
use rankwire_iface::Target;
use rankwire_proto::{Result, log, printable};

use crate::{Generation, sparing_stdio, thread};

/// A lookup in flight. If this is dropped first, the thread finishes alone.
#[derive(Debug)]
pub struct Lookup {
    /// `None` only while this is dropped.
    answer: Option<Receiver<io::Result<Vec<SocketAddr>>>>,
    generation: Generation,
}

impl Lookup {
    /// Starts to resolve `target`. The thread calls `notify` once the answer can be taken.
    pub fn start(target: Target, notify: impl FnOnce() + Send + 'static) -> Result<Self> {
        let (sender, receiver) = bounded(1);
        log::debug!("resolving {}", printable(&target.to_string()));
        thread::spawn("rankwire-dns", move || {
            // This fails only if nobody wants the answer any more.
            let _ = sender.send(sparing_stdio(|| target.resolve()));
            notify();
        })?;
        Ok(Self { answer: Some(receiver), generation: Generation::current() })
    }

    /// Takes the answer, waiting for at most `timeout`. It gives `None` if that has not come.
    pub fn take_answer(&self, timeout: Duration) -> Option<io::Result<Vec<SocketAddr>>> {
        let answer = self.answer.as_ref()?;
        // A receive with a timeout spins and yields before it looks at the clock.
        if timeout.is_zero() && answer.is_empty() {
            return None;
        }
        match answer.recv_timeout(timeout) {
            Ok(answer) => Some(answer),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => {
                Some(Err(io::Error::other("the lookup is over")))
            }
        }
    }
}

impl Drop for Lookup {
    fn drop(&mut self) {
        if self.generation.is_inherited() {
            // Closing the channel takes its lock, which the parent's thread may have held at the fork.
            std::mem::forget(self.answer.take());
        }
    }
}

/// The addresses of `target`, or [`io::ErrorKind::TimedOut`]. A literal needs no thread.
pub fn resolve_within(target: &Target, timeout: Duration) -> io::Result<Vec<IpAddr>> {
    if let Some(ip) = target.ip() {
        return Ok(vec![ip]);
    }
    let lookup = Lookup::start(target.clone(), || ())
        .map_err(|error| io::Error::other(error.to_string()))?;
    let addresses = lookup.take_answer(timeout).ok_or(io::ErrorKind::TimedOut)??;
    Ok(addresses.iter().map(SocketAddr::ip).collect())
}
