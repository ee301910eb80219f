//! One measured transfer, over a socket as plain as NCCL's.
//!
//! ```text
//! sender                              receiver
//!   the receiver's token, the round →
//!   a slow train of small packets   →            what TCP sends again was lost
//!                                   ← one byte
//!   bytes, as fast as they go       →            the best rate over a short while
//!                                   ← a reset
//! ```
//!
//! The round trip, the loss and the MTU are the kernel's figures, which a busy CPU does not change.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use rankwire_proto::Result;
use rankwire_proto::survey::{Listener, Sample, Token};
use rankwire_socket::{Cancel, os_error, sparing_stdio};
use socket2::SockRef;

use super::sys;
use crate::Settings;
use crate::survey::probe::{listen, plain_socket, time_allowed};

/// A transfer that takes longer than this is given up.
const PATIENCE: Duration = Duration::from_secs(4);
const TRAIN_PACKETS: usize = 300;
const TRAIN_PACKET: [u8; 32] = [0; _];
const TRAIN_GAP: Duration = Duration::from_micros(150);
const BULK_TIME: Duration = Duration::from_millis(200);
/// The rate is the best over any stretch this long.
const WINDOW: Duration = Duration::from_millis(40);
const CHUNK: usize = 1 << 20;
/// How often a wait looks at the cancel flag, in milliseconds.
const TICK_MS: u8 = 20;

/// One host's end of the transfers on one rail.
pub(super) struct Meter<'a> {
    listener: TcpListener,
    port: u16,
    token: Token,
    settings: &'a Settings,
}

/// When a transfer is given up.
#[derive(Clone, Copy)]
struct Limit<'a> {
    until: Instant,
    cancel: Option<&'a Cancel>,
}

/// A socket whose reads and writes wait, up to a limit.
struct Stream<'a> {
    socket: TcpStream,
    limit: Limit<'a>,
}

impl<'a> Meter<'a> {
    /// `None` if the address of `on` has gone.
    pub(super) fn new(on: &Listener, token: Token, settings: &'a Settings) -> Result<Option<Self>> {
        let mut place = Listener { port: 0, ..on.clone() };
        let listener = listen(&mut place)?;
        Ok(listener.map(|listener| Self { listener, port: place.port, token, settings }))
    }

    pub(super) fn port(&self) -> u16 {
        self.port
    }

    /// Gives all but the bandwidth. A transfer that breaks off gives what it had got to.
    pub(super) fn send(&self, to: SocketAddr, token: &Token, round: u32) -> Result<Sample> {
        let socket =
            plain_socket(to).map_err(|error| os_error("open a socket to measure", error))?;
        // A failure shows in the first write.
        let _ = socket.connect(&to.into());
        let mut stream = Stream { socket: socket.into(), limit: self.limit() };
        let mut sample = Sample::default();
        if let Err(why) = stream.send(&greeting(token, round), &mut sample) {
            tracing::debug!("the transfer to {to} ended early: {why}");
        }
        self.settings.cancel().map_or(Ok(sample), |cancel| cancel.check().map(|()| sample))
    }

    /// Gives only the bandwidth.
    pub(super) fn receive(&self, round: u32) -> Result<Sample> {
        let bandwidth = self.accept(round).and_then(|mut stream| stream.receive());
        let bandwidth = bandwidth.inspect_err(|why| tracing::debug!("no transfer came: {why}"));
        let sample = Sample { bandwidth: bandwidth.ok(), ..Sample::default() };
        self.settings.cancel().map_or(Ok(sample), |cancel| cancel.check().map(|()| sample))
    }

    /// Passes over strangers, and senders that came too late for an earlier round.
    fn accept(&self, round: u32) -> io::Result<Stream<'a>> {
        let (limit, expected) = (self.limit(), greeting(&self.token, round));
        loop {
            let accept = || sparing_stdio(|| self.listener.accept());
            let (socket, _) = limit.retry(&self.listener, PollFlags::POLLIN, accept)?;
            socket.set_nonblocking(true)?;
            let (mut stream, mut received) = (Stream { socket, limit }, vec![0; expected.len()]);
            if stream.read_exact(&mut received).is_ok() && received == expected {
                return Ok(stream);
            }
        }
    }

    fn limit(&self) -> Limit<'a> {
        let until = Instant::now() + PATIENCE.min(time_allowed(self.settings));
        Limit { until, cancel: self.settings.cancel() }
    }
}

impl Stream<'_> {
    fn send(&mut self, greeting: &[u8], sample: &mut Sample) -> io::Result<()> {
        self.socket.set_nodelay(true)?;
        self.write_all(greeting)?;
        for _ in 0..TRAIN_PACKETS {
            std::thread::sleep(TRAIN_GAP);
            self.write_all(&TRAIN_PACKET)?;
        }
        let answer = self.read_exact(&mut [0]);
        if let Some(path) = sys::tcp_path(&self.socket) {
            sample.round_trip = Some(path.round_trip);
            sample.loss = Some(f64::from(path.resent) / f64::from(path.sent));
        }
        answer?;
        let chunk = vec![0; CHUNK];
        // The receiver ends it.
        while self.write_all(&chunk).is_ok() {}
        sample.mtu = sys::tcp_path(&self.socket).map(|path| path.mtu);
        Ok(())
    }

    /// Bits a second.
    fn receive(&mut self) -> io::Result<f64> {
        let mut buffer = vec![0; CHUNK];
        self.read_exact(&mut buffer[..TRAIN_PACKETS * TRAIN_PACKET.len()])?;
        self.write_all(&[0])?;

        let (mut window_start, mut bytes, mut rates) = (Instant::now(), 0, Vec::new());
        // The clock starts when the sender does, which on a busy host may be much later.
        bytes += self.read(&mut buffer)?;
        self.limit.until = Instant::now() + BULK_TIME;
        loop {
            let before_read = Instant::now();
            let read = self.read(&mut buffer).unwrap_or(0);
            bytes += read;
            let elapsed = window_start.elapsed();
            if elapsed >= WINDOW {
                rates.push(bytes as f64 * 8.0 / elapsed.as_secs_f64());
                // Bytes that pile up while this thread sleeps must not count as a burst of speed.
                window_start = before_read;
                bytes = 0;
            }
            if read == 0 {
                // The first stretch has TCP's slow start in it, and any burst that a shaper allows.
                let skipped = usize::from(rates.len() > 1);
                return Ok(rates.into_iter().skip(skipped).fold(0.0, f64::max));
            }
        }
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.limit.retry(&self.socket, PollFlags::POLLIN, || (&self.socket).read(buffer))
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.limit.retry(&self.socket, PollFlags::POLLOUT, || (&self.socket).write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Stream<'_> {
    /// Resets the connection, so that what is unsent does not go out during the next round.
    fn drop(&mut self) {
        let _ = SockRef::from(&self.socket).set_linger(Some(Duration::ZERO));
    }
}

impl Limit<'_> {
    /// Calls `attempt` whenever `socket` is ready, until it no longer would block.
    fn retry<T>(
        &self,
        socket: &impl AsFd,
        ready: PollFlags,
        mut attempt: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        while Instant::now() < self.until && !self.cancel.is_some_and(Cancel::is_set) {
            match attempt() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            // A signal only ends this tick early.
            let _ = poll(&mut [PollFd::new(socket.as_fd(), ready)], TICK_MS);
        }
        Err(ErrorKind::TimedOut.into())
    }
}

fn greeting(token: &Token, round: u32) -> Vec<u8> {
    [&token[..], &round.to_le_bytes()].concat()
}
