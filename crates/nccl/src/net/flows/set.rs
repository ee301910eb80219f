//! The flows that one thread drives.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Instant;

use arrayvec::ArrayVec;
use nix::errno::Errno;
use nix::libc::linger;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};
use rankwire_proto::error::Party;
use rankwire_proto::{Error, Result};
use rankwire_socket::{Connection, os_error};

use super::{Check, Flow, Need, Shared};
use crate::stream::MAX_FLOWS;

/// How long a helper sleeps while one of its flows waits for something that wakes nobody.
const RETRY_MS: u8 = 5;

#[derive(Debug)]
pub(super) struct FlowSet<F: Flow> {
    flows: Vec<F>,
    shared: Arc<Shared<F>>,
    /// Who goes first in the next round, so that chunks spread over all flows that are ready.
    first: usize,
}

impl<F: Flow> FlowSet<F> {
    pub(super) fn new(shared: Arc<Shared<F>>) -> Self {
        Self { flows: Vec::new(), shared, first: 0 }
    }

    pub(super) fn add(&mut self, mut flow: F) {
        // The first look at a link allocates, which the data path may not.
        let now = Instant::now();
        let _ = flow.connection_mut().check_link(now, now);
        self.flows.push(flow);
    }

    pub(super) fn flows(&mut self) -> &mut [F] {
        &mut self.flows
    }

    /// Gives each flow that is ready one turn, and says how many bytes they moved. With an `alarm`,
    /// it first sleeps until a socket or that is ready.
    pub(super) fn advance(&mut self, alarm: Option<BorrowedFd>) -> Result<usize> {
        // For the only flow of a comm, to try is cheaper than to ask.
        let is_alone = alarm.is_none() && self.shared.open.load(Relaxed) == 1;
        let ready = if is_alone { u64::MAX } else { self.poll(alarm)? };
        let (count, first, work) = (self.flows.len(), self.first, &self.shared.work);
        let mut moved = 0;
        for index in (first..count).chain(0..first.min(count)) {
            let flow = &mut self.flows[index];
            let can_move = match flow.need(work) {
                Need::Socket(_) => ready & 1 << index != 0,
                Need::Retry => true,
                Need::Work | Need::Closing => false,
            };
            if can_move {
                let bytes = flow.advance(work).map_err(|error| locate(error, flow.connection()))?;
                if bytes > 0 {
                    moved += bytes;
                    self.first = index + 1;
                }
            }
        }
        self.flows.retain(|flow| flow.need(work) != Need::Closing);
        if self.flows.len() < count {
            self.shared.open.fetch_sub(count - self.flows.len(), AcqRel);
        }
        Ok(moved)
    }

    pub(super) fn check_links(&mut self, check: Check, now: Instant) -> Result<()> {
        for connection in self.flows.iter_mut().map(F::connection_mut) {
            let waiting_since = match check {
                Check::Awaited { since } => since,
                Check::Undelivered { opened } if connection.unsent() > 0 => opened,
                Check::Undelivered { .. } => continue,
            };
            if let Err(error) = connection.check_link(now, waiting_since) {
                // An orderly close would wait behind the lost bytes. A reset may still get through.
                let _ =
                    setsockopt(connection, sockopt::Linger, &linger { l_onoff: 1, l_linger: 0 });
                return Err(locate(error, connection));
            }
        }
        Ok(())
    }

    /// A bit for each flow whose socket is ready. Unlike epoll's edges, this also says that a flow
    /// which has just taken a whole chunk has no room for another.
    fn poll(&self, alarm: Option<BorrowedFd>) -> Result<u64> {
        let mut sockets = ArrayVec::<PollFd, { MAX_FLOWS + 1 }>::new();
        let mut indexes = ArrayVec::<usize, MAX_FLOWS>::new();
        let mut timeout = if alarm.is_some() { PollTimeout::NONE } else { PollTimeout::ZERO };
        for (index, flow) in self.flows.iter().enumerate() {
            match flow.need(&self.shared.work) {
                Need::Socket(flags) => {
                    sockets.push(PollFd::new(flow.connection().as_fd(), flags));
                    indexes.push(index);
                }
                Need::Retry if alarm.is_some() => timeout = RETRY_MS.into(),
                _ => {}
            }
        }
        sockets.extend(alarm.map(|alarm| PollFd::new(alarm, PollFlags::POLLIN)));
        if sockets.is_empty() {
            return Ok(0);
        }
        match poll(&mut sockets, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(os_error("poll a connection's sockets", errno)),
        }
        let ready = sockets.iter().zip(indexes).filter(|(socket, _)| socket.any() != Some(false));
        Ok(ready.map(|(_, index)| 1 << index).sum())
    }
}

/// Adds this end to an error, since a process has many comms and perhaps several NICs.
#[cold]
fn locate(error: Error, connection: &Connection) -> Error {
    let local = connection.local_party();
    let Party { address: Some(address), interface: Some(interface), .. } = &local else {
        return error;
    };
    error.with_note(format!("this end is {address} on {interface}")).with_local(local)
}
