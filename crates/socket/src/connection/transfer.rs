//! Whole sends and receives, alone or several at once, in the manner of NCCL's socket calls.

use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use rankwire_proto::judge::seconds;
use rankwire_proto::{Cause, Error, Result};

use super::{Connection, Received};
use crate::Deadline;

const LINK_CHECK_EVERY: Duration = Duration::from_secs(1);

/// A send, a receive or one of each on a connection, and how far they have come.
#[derive(Debug)]
pub struct Transfer<'a> {
    connection: &'a mut Connection,
    outgoing: &'a [u8],
    incoming: &'a mut [u8],
    /// Bytes sent so far.
    pub sent: usize,
    /// Bytes received so far.
    pub received: usize,
    flushed: bool,
}

impl<'a> Transfer<'a> {
    /// Sends all of `outgoing` and fills all of `incoming`. Either may be empty.
    pub fn new(connection: &'a mut Connection, outgoing: &'a [u8], incoming: &'a mut [u8]) -> Self {
        Self { connection, outgoing, incoming, sent: 0, received: 0, flushed: false }
    }

    /// Whether both directions are complete.
    pub fn is_done(&self) -> bool {
        self.awaits().is_empty()
    }

    fn awaits(&self) -> PollFlags {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::POLLOUT, self.sent < self.outgoing.len() || !self.flushed);
        flags.set(PollFlags::POLLIN, self.received < self.incoming.len());
        flags
    }

    fn advance(&mut self) -> Result<()> {
        self.flushed = self.connection.progress_send(self.outgoing, &mut self.sent)?;
        self.connection.progress_recv(self.incoming, &mut self.received).map(drop)
    }

    fn stalled(&mut self, since: Instant) -> Error {
        let now = Instant::now();
        let health = match self.connection.check_link(now, since) {
            Ok(health) => health,
            Err(error) => return error,
        };
        let (peer, waited) = (self.connection.peer_party(), seconds(now - since));
        let summary = format!("a transfer with {peer} did not finish in {waited}");
        let (sent, received) = (self.sent, self.received);
        let (to_send, to_receive) = (self.outgoing.len(), self.incoming.len());
        let progress =
            format!("sent {sent} of {to_send} bytes, and received {received} of {to_receive}");
        let silent_for = seconds(health.silent_for);
        let mut error = if health.unanswered {
            Error::new(Cause::LinkLost, summary)
                .with_note(progress)
                .with_note(format!(
                    "its kernel does not answer, and was last heard {silent_for} ago"
                ))
                .with_likely("that host is down, or the network loses our packets")
        } else {
            let not_reading = "; its kernel answers, but the process is not reading";
            Error::new(Cause::PeerStalled, summary)
                .with_note(progress + if health.peer_not_reading { not_reading } else { "" })
                .with_likely("that process is stopped, busy, or not making the matching call")
        };
        error.evidence.elapsed = Some(now - since);
        error.with_peer(peer).with_local(self.connection.local_party())
    }
}

/// Advances all `transfers` until they are done or `deadline` comes, and says whether they are
/// done. With [`Deadline::now`] it never blocks.
pub fn progress(transfers: &mut [Transfer], deadline: &Deadline) -> Result<bool> {
    let started = Instant::now();
    let mut next_check = started + LINK_CHECK_EVERY;
    let mut wait = deadline.start_wait();
    deadline.check_cancel()?;
    transfers.iter_mut().try_for_each(Transfer::advance)?;
    while !transfers.iter().all(Transfer::is_done) {
        let now = Instant::now();
        if wait.is_over(now) {
            return Ok(false);
        }
        let mut open: Vec<_> = transfers.iter_mut().filter(|t| !t.is_done()).collect();
        if now >= next_check {
            for transfer in &mut open {
                transfer.connection.check_link(now, started)?;
            }
            next_check = now + LINK_CHECK_EVERY;
        }
        // A slot has 16 bits, so it may stand for several transfers.
        let sockets = open.iter().enumerate();
        let sockets = sockets.map(|(i, t)| t.connection.stream.poll_source(i as u16, t.awaits()));
        for event in wait.sleep(sockets, Some(next_check))? {
            for transfer in open.iter_mut().skip(event.slot().into()).step_by(1 << u16::BITS) {
                transfer.advance()?;
            }
        }
    }
    Ok(true)
}

/// Like [`progress`], but the deadline is an error that says what is still missing.
pub fn complete(transfers: &mut [Transfer], deadline: &Deadline) -> Result<()> {
    let started = Instant::now();
    progress(transfers, deadline)?;
    match transfers.iter_mut().find(|transfer| !transfer.is_done()) {
        Some(late) => Err(late.stalled(started)),
        None => Ok(()),
    }
}

impl Connection {
    /// Sends all of `bytes`.
    pub fn send(&mut self, bytes: &[u8], deadline: &Deadline) -> Result<()> {
        self.send_recv(bytes, &mut [], deadline)
    }

    /// Fills all of `buffer`.
    pub fn recv(&mut self, buffer: &mut [u8], deadline: &Deadline) -> Result<()> {
        self.send_recv(&[], buffer, deadline)
    }

    /// Sends and receives at once, so that two ends that both do so cannot deadlock.
    pub fn send_recv(
        &mut self,
        bytes: &[u8],
        buffer: &mut [u8],
        deadline: &Deadline,
    ) -> Result<()> {
        complete(&mut [Transfer::new(self, bytes, buffer)], deadline)
    }

    /// Gives [`Received::Blocked`] or [`Received::Closed`] at once if no byte is there, and
    /// otherwise fills all of `buffer`.
    pub fn try_recv(&mut self, buffer: &mut [u8], deadline: &Deadline) -> Result<Received> {
        self.assume_ready();
        match self.read(buffer)? {
            Received::Bytes(first) => {
                self.recv(&mut buffer[first..], deadline).map(|()| Received::Bytes(buffer.len()))
            }
            nothing => Ok(nothing),
        }
    }

    /// Sends what it can of `bytes` from `offset` on, without blocking, and moves `offset`. Says
    /// whether all has gone.
    pub fn progress_send(&mut self, bytes: &[u8], offset: &mut usize) -> Result<bool> {
        let rest = bytes.get(*offset..).ok_or_else(|| bad_offset(*offset, bytes.len()))?;
        self.writable = true;
        *offset += self.write(rest)?;
        Ok(self.flush()? && *offset == bytes.len())
    }

    /// Receives what it can into `buffer` from `offset` on, without blocking, and moves `offset`.
    /// Says whether `buffer` is full. The end of the stream is [`Cause::PeerExited`].
    pub fn progress_recv(&mut self, buffer: &mut [u8], offset: &mut usize) -> Result<bool> {
        let len = buffer.len();
        self.readable |= *offset < len;
        while *offset != len {
            match self.read(buffer.get_mut(*offset..).ok_or_else(|| bad_offset(*offset, len))?)? {
                Received::Bytes(count) => *offset += count,
                Received::Blocked => break,
                Received::Closed => return Err(self.closed_early(*offset, len)),
            }
            if !self.has_more() {
                break;
            }
        }
        Ok(*offset == len)
    }

    fn closed_early(&self, received: usize, wanted: usize) -> Error {
        let peer = self.peer_party();
        Error::new(Cause::PeerExited, format!("{peer} closed the connection"))
            .with_peer(peer)
            .with_note(format!("{received} of {wanted} bytes had arrived"))
            .with_likely("that process exited, was killed, or had no more to send")
            .with_advice("look at that process's log")
    }
}

fn bad_offset(offset: usize, len: usize) -> Error {
    Error::invalid(format!("the offset {offset} is past the end of a buffer of {len} bytes"))
}
