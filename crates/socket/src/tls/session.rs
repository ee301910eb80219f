//! One TLS connection on a non-blocking socket. A TLS failure is an error with no errno.

use std::io::{self, BufRead, IoSlice, Write};
use std::os::fd::BorrowedFd;

use crate::failure::would_block;
use crate::sys::io::{Arrival, receive_buf, send};

/// The buffer for ciphertext starts small, and grows only on a link that fills it.
const MIN_BUFFER: usize = 2 << 10;
const MAX_BUFFER: usize = 64 << 10;

#[derive(Debug)]
pub(crate) struct Session {
    tls: rustls::Connection,
    /// rustls reads 4 KiB at a time, which would cost a system call each.
    incoming: Vec<u8>,
    consumed: usize,
    plaintext: usize,
}

impl Session {
    pub(super) fn new(tls: rustls::Connection) -> Box<Self> {
        let incoming = Vec::with_capacity(MIN_BUFFER);
        Box::new(Self { tls, incoming, consumed: 0, plaintext: 0 })
    }

    /// Advances the handshake, and says whether it is done. `first` goes out ahead of its bytes.
    /// The dialler's last flight stays unsent, so that only the winner of a race is admitted.
    pub(crate) fn shake_hands(&mut self, fd: BorrowedFd, first: &[u8]) -> io::Result<bool> {
        let mut flight = first.to_vec();
        while self.tls.is_handshaking() {
            while self.tls.wants_write() {
                self.tls.write_tls(&mut flight)?;
            }
            // A flight is a few hundred bytes, which a new socket always has room for.
            if !flight.is_empty() && send(fd, &[IoSlice::new(&flight)], &[])? < flight.len() {
                return Err(io::Error::from_raw_os_error(libc::ENOBUFS));
            }
            flight.clear();
            if self.consumed == self.incoming.len() {
                match self.refill(fd) {
                    Err(error) if would_block(&error) => return Ok(false),
                    Ok(Arrival { len: 0, .. }) => return Err(io::ErrorKind::UnexpectedEof.into()),
                    result => result?,
                };
            }
            self.decrypt(fd)?;
        }
        Ok(true)
    }

    /// Whether bytes have left the socket and not yet reached the reader.
    pub(crate) fn has_unread(&self) -> bool {
        self.plaintext > 0 || self.consumed < self.incoming.len()
    }

    pub(crate) fn has_unsent(&self) -> bool {
        self.tls.wants_write()
    }

    /// Gives `put` up to `room` bytes. `readable` is what is known of the socket so far.
    pub(crate) fn receive(
        &mut self,
        fd: BorrowedFd,
        mut readable: bool,
        room: usize,
        mut put: impl FnMut(&[u8]),
    ) -> io::Result<Arrival> {
        let mut len = 0;
        while len < room {
            if self.plaintext > 0 {
                let mut reader = self.tls.reader();
                let chunk = reader.fill_buf()?;
                let taken = chunk.len().min(room - len);
                put(&chunk[..taken]);
                reader.consume(taken);
                len += taken;
                self.plaintext -= taken;
            } else if self.consumed < self.incoming.len() {
                self.decrypt(fd)?;
            } else if len > 0 {
                break;
            } else {
                let arrival = self.refill(fd)?;
                if arrival.len == 0 {
                    return Ok(arrival);
                }
                readable = arrival.maybe_more;
            }
        }
        Ok(Arrival { len, maybe_more: readable, lost_fds: false })
    }

    /// Takes as much of `slices` as it can. Up to 64 KiB of that may stay unsent for now.
    pub(crate) fn send(&mut self, fd: BorrowedFd, slices: &[IoSlice]) -> io::Result<usize> {
        let mut slices = slices.to_vec();
        let mut rest = &mut slices[..];
        let mut taken = 0;
        loop {
            let count = self.tls.writer().write_vectored(rest)?;
            IoSlice::advance_slices(&mut rest, count);
            taken += count;
            while self.tls.wants_write() {
                match self.tls.write_tls(&mut Wire(fd)) {
                    Err(error) if would_block(&error) => return Ok(taken),
                    result => result?,
                };
            }
            if rest.is_empty() {
                return Ok(taken);
            }
        }
    }

    fn refill(&mut self, fd: BorrowedFd) -> io::Result<Arrival> {
        if self.incoming.len() == self.incoming.capacity() && self.incoming.len() < MAX_BUFFER {
            self.incoming = Vec::with_capacity(self.incoming.len() * 2);
        }
        self.incoming.clear();
        self.consumed = 0;
        receive_buf(fd, &mut self.incoming, None)
    }

    fn decrypt(&mut self, fd: BorrowedFd) -> io::Result<()> {
        match self.tls.read_tls(&mut &self.incoming[self.consumed..])? {
            // Our ends never send close_notify, after which rustls takes no more.
            0 => return Err(io::Error::other("bytes came after the end of the TLS stream")),
            count => self.consumed += count,
        }
        let state = self.tls.process_new_packets().map_err(|error| {
            // The alert tells the other end the same.
            let _ = self.tls.write_tls(&mut Wire(fd));
            io::Error::other(error)
        })?;
        self.plaintext = state.plaintext_bytes_to_read();
        Ok(())
    }
}

struct Wire<'a>(BorrowedFd<'a>);

impl Write for Wire<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        send(self.0, slices, &[])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
