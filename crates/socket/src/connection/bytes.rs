//! Where bytes meet the socket. Nothing here blocks.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytes::BufMut;
use rankwire_proto::judge::{judge_broken_link, judge_tampering};
use rankwire_proto::{Cause, Error, Result, log};

use super::Connection;
use crate::failure::{errno, would_block};
use crate::os_error;
use crate::sys::fork::{descriptor_limit, raise_limit};
use crate::sys::io::{Arrival, MAX_FDS, receive, receive_buf, send, sendable};
use crate::tls::Session;

/// What a read gave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Received {
    /// This many bytes: 0 only if there was no room.
    Bytes(usize),
    /// Nothing for now. An event will say when there is more.
    Blocked,
    /// The peer has stopped sending, and everything that it sent has been read.
    Closed,
}

impl Connection {
    /// Reads what has arrived. Go on until it gives [`Received::Blocked`]: after a short read that
    /// costs no system call.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<Received> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    /// Like [`read`](Self::read), into several buffers.
    pub fn read_vectored(&mut self, buffers: &mut [IoSliceMut]) -> Result<Received> {
        if buffers.iter().all(|buffer| buffer.is_empty()) {
            return Ok(Received::Bytes(0));
        }
        let read = self.read_by(|fd, tls, readable| {
            let Some(tls) = tls else { return receive(fd, buffers, None) };
            let room = buffers.iter().map(|buffer| buffer.len()).sum();
            let mut buffers = buffers.iter_mut().map(|buffer| &mut **buffer);
            let mut current: &mut [u8] = &mut [];
            tls.receive(fd, readable, room, |mut bytes| {
                while !bytes.is_empty() {
                    if current.is_empty() {
                        current = buffers.next().unwrap_or_default();
                    }
                    let fits = bytes.len().min(current.len());
                    current.put_slice(&bytes[..fits]);
                    bytes = &bytes[fits..];
                }
            })
        });
        Ok(read?.0)
    }

    /// Like [`read`](Self::read), into the spare capacity of `buffer`, which need not be zeroed.
    pub fn read_buf(&mut self, buffer: &mut impl BufMut) -> Result<Received> {
        if !buffer.has_remaining_mut() {
            return Ok(Received::Bytes(0));
        }
        let read = self.read_by(|fd, tls, readable| match tls {
            Some(tls) => {
                tls.receive(fd, readable, buffer.chunk_mut().len(), |bytes| buffer.put_slice(bytes))
            }
            None => receive_buf(fd, buffer, None),
        });
        Ok(read?.0)
    }

    /// Like [`read_buf`](Self::read_buf), and appends to `fds` the descriptors that came with the
    /// bytes. They are taken only from a process of this user; other reads close them unseen.
    ///
    /// If there is no descriptor free for one, this fails with [`Cause::FdsExhausted`]. The bytes
    /// are then in `buffer` all the same, and the connection can go on.
    pub fn read_with_fds(
        &mut self,
        buffer: &mut impl BufMut,
        fds: &mut Vec<OwnedFd>,
    ) -> Result<Received> {
        if !buffer.has_remaining_mut() || !self.passes_fds() {
            return self.read_buf(buffer);
        }
        match self.read_by(|fd, _, _| receive_buf(fd, buffer, Some(fds)))? {
            (_, true) => {
                let limit = descriptor_limit();
                Err(Error::new(Cause::FdsExhausted, "descriptors that the peer sent were lost")
                    .with_note(format!("this process has used up its limit of {limit}"))
                    .with_advice("raise it with `ulimit -Hn` or `docker run --ulimit nofile=`"))
            }
            (received, false) => Ok(received),
        }
    }

    /// Writes what the socket takes now. After a short write, an event will say when to go on.
    pub fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    /// Like [`write`](Self::write), from several buffers. One call takes at most 1,000 of them.
    pub fn write_vectored(&mut self, buffers: &[IoSlice]) -> Result<usize> {
        self.write_with_fds(buffers, &[])
    }

    /// Like [`write_vectored`](Self::write_vectored), and if any byte is taken, `fds` go with it.
    pub fn write_with_fds(&mut self, buffers: &[IoSlice], fds: &[BorrowedFd]) -> Result<usize> {
        if !fds.is_empty() {
            self.check_fds(buffers, fds)?;
            // The listener reads the proof by itself, and would drop descriptors that came with it.
            self.flush()?;
        }
        self.owing_since = None;
        let Some(proof) = self.proof.take() else {
            return self.send_slices(sendable(buffers), fds);
        };
        let joined = [&[IoSlice::new(&proof)], sendable(buffers)].concat();
        // A new socket's buffer always has room for the proof.
        let sent = self.send_slices(&joined, &[])?.checked_sub(proof.len());
        sent.ok_or_else(|| self.broken(io::Error::from_raw_os_error(libc::ENOBUFS)))
    }

    /// Sends what the connection itself still holds, and says whether all of it has gone. If not,
    /// call it again at the next event.
    pub fn flush(&mut self) -> Result<bool> {
        if self.has_unsent() {
            self.write_vectored(&[])?;
        }
        Ok(!self.has_unsent())
    }

    /// Tells the peer that nothing more will be sent. Reading goes on.
    pub fn shutdown_write(&mut self) -> Result<()> {
        self.shutdown(Shutdown::Write)
    }

    /// Shuts down one direction, or both, as soon as [`flush`](Self::flush) has sent everything.
    pub fn shutdown(&mut self, how: Shutdown) -> Result<()> {
        self.flush()?;
        self.shutdown = Some(how);
        self.shut_down_if_sent()
    }

    fn shut_down_if_sent(&mut self) -> Result<()> {
        if self.has_unsent() {
            return Ok(());
        }
        let Some(how) = self.shutdown.take() else { return Ok(()) };
        log::debug!("{}: shutting down ({how:?})", self.stream);
        match self.stream.socket().shutdown(how) {
            Err(error) if errno(&error) != libc::ENOTCONN => Err(self.broken(error)),
            _ => Ok(()),
        }
    }

    /// Whether descriptors can pass: this is a Unix socket to a process of the same user.
    pub fn passes_fds(&mut self) -> bool {
        let is_unix = self.is_unix();
        *self.same_user.get_or_insert_with(|| is_unix && self.stream.other_user().is_none())
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.proof.is_some() || self.tls.as_ref().is_some_and(|tls| tls.has_unsent())
    }

    fn check_fds(&mut self, buffers: &[IoSlice], fds: &[BorrowedFd]) -> Result<()> {
        if !self.passes_fds() {
            Err(Error::invalid("descriptors pass only between processes of one user on one host"))
        } else if fds.len() > MAX_FDS {
            let summary =
                format!("a write carries at most {MAX_FDS} descriptors, not {}", fds.len());
            Err(Error::new(Cause::LimitExceeded, summary))
        } else if buffers.iter().all(|buffer| buffer.is_empty()) {
            Err(Error::invalid("descriptors need at least one byte to travel with"))
        } else {
            Ok(())
        }
    }

    /// Reads by calling `receive`, and keeps track of readiness. The flag says that descriptors were
    /// lost for lack of room.
    fn read_by(
        &mut self,
        receive: impl FnOnce(BorrowedFd, Option<&mut Session>, bool) -> io::Result<Arrival>,
    ) -> Result<(Received, bool)> {
        // If the peer is gone, what it sent before is still to be read.
        let _ = self.flush();
        if !self.is_readable() {
            return Ok((Received::Blocked, false));
        }
        match receive(self.stream.as_fd(), self.tls.as_deref_mut(), self.readable) {
            Ok(Arrival { len: 0, .. }) => {
                log::debug!("{}: the peer has closed its end", self.stream);
                Ok((Received::Closed, false))
            }
            Ok(arrival) => {
                self.readable = arrival.maybe_more || self.closing;
                if arrival.lost_fds {
                    raise_limit();
                }
                Ok((Received::Bytes(arrival.len), arrival.lost_fds))
            }
            Err(error) if would_block(&error) => {
                self.readable = false;
                self.closing = false;
                Ok((Received::Blocked, false))
            }
            Err(error) => Err(self.broken(error)),
        }
    }

    fn send_slices(&mut self, slices: &[IoSlice], fds: &[BorrowedFd]) -> Result<usize> {
        let total: usize = slices.iter().map(|slice| slice.len()).sum();
        if total == 0 && !self.has_unsent() || !self.is_writable() {
            return Ok(0);
        }
        let result = match &mut self.tls {
            Some(tls) => tls.send(self.stream.as_fd(), slices),
            None => send(self.stream.as_fd(), slices, fds),
        };
        let sent = match result {
            Ok(sent) => sent,
            Err(error) if would_block(&error) => 0,
            Err(error) => return Err(self.broken(error)),
        };
        self.writable = sent == total && !self.has_unsent();
        // A Unix socket is reported writable each time that the peer reads, and TCP only after a
        // write has blocked, so only the former is worth a call to stop watching.
        if !self.writable || self.is_unix() {
            self.stream.watch_writes(!self.writable).map_err(|error| self.broken(error))?;
        }
        self.shut_down_if_sent().map(|()| sent)
    }

    #[cold]
    pub(super) fn broken(&self, error: io::Error) -> Error {
        if !self.stream.is_inherited() {
            log::debug!("{}: the connection has failed: {error}", self.stream);
        }
        match error.raw_os_error() {
            Some(libc::EBADF) => os_error("use the connection", error),
            Some(errno) => judge_broken_link(errno, self.peer_party()),
            None => judge_tampering(&error.to_string(), self.peer_party()),
        }
    }
}
