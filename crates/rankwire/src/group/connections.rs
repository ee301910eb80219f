//! The group's own links, and further connections between its ranks for the caller's use.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use rankwire_proto::group::{PeerId, RequestId};
use rankwire_proto::{Cause, Error, Result, SocketType};
use rankwire_proxy::{Alarm, Connector};
use rankwire_socket::{Connection, Deadline};

use super::Group;
use crate::Request;
use crate::engine::{Engine, Patience};

/// One of a rank's connections, as the kernel has it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// The world rank at the other end, or `None` for a root that no rank started.
    pub peer: Option<u32>,
    /// Our address and the peer's, or `None` for a Unix socket.
    pub addresses: Option<(SocketAddr, SocketAddr)>,
    /// The interface that our packets leave by.
    pub interface: Option<String>,
    /// Whether it uses TLS.
    pub encrypted: bool,
}

/// A dial in flight, which is dropped with this.
pub(crate) struct Dial {
    engine: Arc<Engine>,
    request: Option<RequestId>,
}

impl Group {
    /// This rank's links, for all groups of its join.
    pub fn links(&self) -> Vec<Link> {
        self.engine.lock().map(|locked| locked.links()).unwrap_or_default()
    }

    /// Opens a new connection to `rank`, which takes it in [`accept_with`](Self::accept_with). On
    /// one host it is a Unix socket. If that rank cannot be dialled, the group carries the bytes, and the
    /// connection [is relayed](Connection::is_relayed).
    pub fn connect(&self, rank: u32, socket_type: SocketType) -> Result<Connection> {
        self.iconnect(rank, socket_type)?.wait()
    }

    /// Starts [`connect`](Self::connect).
    pub fn iconnect(&self, rank: u32, socket_type: SocketType) -> Result<Request<Connection>> {
        let mut dial = self.dial(rank, socket_type)?;
        let dial = Request::new(move |patience| dial.advance(patience));
        Ok(dial.map(|mut connection| connection.flush().map(|_| connection)))
    }

    /// Gives `sink` every connection of `socket_type` that any rank of the join opens to this one,
    /// with that rank's world rank, starting with those that have come already.
    ///
    /// `sink` runs while the group's sockets wait. It must return quickly, and call no group.
    pub fn accept_with(
        &self,
        socket_type: SocketType,
        sink: impl FnMut(Connection, u32) + Send + 'static,
    ) -> Result<()> {
        let mut sink = Some(Box::new(sink) as _);
        self.open()?.lock()?.services.swap_sink(socket_type, &mut sink)
    }

    /// Drops the sink of `socket_type`. Later connections wait for the next one.
    pub fn stop_accepting(&self, socket_type: SocketType) -> Result<()> {
        let mut displaced = None;
        self.engine.lock()?.services.swap_sink(socket_type, &mut displaced)
    }

    pub(crate) fn dial(&self, rank: u32, socket_type: SocketType) -> Result<Dial> {
        let request = self.open()?.lock()?.node.connect(self.id, rank, socket_type)?;
        Ok(Dial { engine: self.engine.clone(), request: Some(request) })
    }

    pub(crate) fn alarm(&self) -> Result<Alarm> {
        let core = &mut *self.open()?.lock()?;
        Ok(core.services.alarm(self.id, core.node.failure(self.id)))
    }

    pub(crate) fn next_private_type(&self) -> Result<SocketType> {
        Ok(self.open()?.lock()?.services.next_private_type(self.id))
    }
}

impl Dial {
    fn advance(&mut self, patience: Patience) -> Result<Option<Connection>> {
        let request = self.request.ok_or_else(|| Error::invalid("this dial is over"))?;
        let mut locked = self.engine.lock()?;
        let Some(result) = locked.wait_for(request, patience)? else { return Ok(None) };
        self.request = None;
        let ticket = result?.ticket.expect("a dial that succeeds has a ticket");
        let connection = locked.services.take_dialled(ticket);
        locked.node.close_ticket(ticket);
        connection.unwrap_or_else(|| Err(Error::invalid("the group is closed"))).map(Some)
    }
}

impl Connector for Dial {
    fn progress(&mut self, deadline: &Deadline) -> Result<Option<Connection>> {
        self.advance(deadline.instant().map_or(Patience::Full, Patience::Until))
    }

    fn diagnosis(&self) -> Error {
        let diagnosis =
            self.request.and_then(|id| self.engine.lock().ok()?.node.connect_diagnosis(id));
        diagnosis.unwrap_or_else(|| Error::new(Cause::NoAnswer, "the dial did not end in time"))
    }
}

impl Drop for Dial {
    fn drop(&mut self) {
        if let Some(request) = self.request
            && let Ok(mut locked) = self.engine.lock()
        {
            locked.abandon(request, false);
        }
    }
}

impl Link {
    pub(crate) fn of(connection: &Connection) -> Self {
        Self {
            peer: Some(PeerId::from(connection.peer_id()).rank)
                .filter(|&rank| rank != PeerId::ROOT.rank),
            addresses: connection.local_addr().zip(connection.peer_addr()),
            interface: connection.peer_addr().and_then(|_| connection.interface()),
            encrypted: connection.is_encrypted(),
        }
    }
}

impl fmt::Display for Link {
    /// Reads like `rank 3 at 192.0.2.7:40001, from 192.0.2.2:51234 on eth0`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.peer {
            Some(rank) => write!(f, "rank {rank}")?,
            None => f.write_str("the root")?,
        }
        let Some((local, peer)) = self.addresses else { return f.write_str(" over a Unix socket") };
        write!(f, " at {peer}, from {local}")?;
        self.interface.iter().try_for_each(|name| write!(f, " on {}", crate::printable(name)))?;
        f.write_str(if self.encrypted { ", encrypted" } else { "" })
    }
}
