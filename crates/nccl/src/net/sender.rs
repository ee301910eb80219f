//! The sending end of a comm.

use std::io::IoSlice;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use nix::poll::PollFlags;
use rankwire_proto::Result;
use rankwire_socket::Connection;

use super::Options;
use super::flows::{Flow, Flows, Need};
use super::widening::{Permit, Widening};
use crate::log;
use crate::stream::{
    BATCH_CHUNKS, Chunk, Outbox, Sink, UNSENT_LIMIT, Width, Writer, batch_limit, chunk_limit,
};

/// A shorter write that goes at once says nothing of the link, and is not worth a look at the clock.
const SHORTEST_TIMED: usize = 32 << 10;

#[derive(Debug)]
pub(super) struct Sender {
    outbox: Outbox<'static>,
    flows: Flows<SendFlow>,
    width: Width,
    widening: Widening,
    is_width_fixed: bool,
    /// The next test does not write, in case another message is about to be posted.
    is_gathering: bool,
    /// When the last attempt to write ended, of those that were timed.
    last_write: Instant,
}

/// Between the outbox and the flows, which may be on other threads.
#[derive(Debug)]
pub(super) struct Queues {
    /// Whichever flow is writable takes the next of these.
    ready: ArrayQueue<Chunk<'static>>,
    /// The message of each chunk that has been written.
    written: ArrayQueue<u32>,
    batch_limit: AtomicUsize,
}

#[derive(Debug)]
pub(super) struct SendFlow {
    connection: Connection,
    writer: Writer<'static>,
    /// It takes no more chunks, and closes after its last.
    is_retiring: bool,
    held_by_peer: Duration,
    _permit: Option<Permit>,
}

impl Sender {
    pub(super) fn new(flow: Connection, widening: Widening, options: &Options) -> Self {
        let width = Width::new(options.fixed_flows);
        let room = most_chunks_out(width.most());
        let queues = Queues {
            ready: ArrayQueue::new(room),
            written: ArrayQueue::new(room),
            batch_limit: batch_limit(1).into(),
        };
        Self {
            outbox: Outbox::default(),
            flows: Flows::new(SendFlow::new(flow, None), queues, options.threads),
            width,
            widening,
            is_width_fixed: options.fixed_flows.is_some(),
            is_gathering: false,
            last_write: Instant::now(),
        }
    }

    pub(super) fn post(&mut self, message: &'static [u8]) -> Result<Option<usize>> {
        let is_first_in_line = !self.outbox.has_backlog();
        let Some(slot) = self.outbox.post(message) else { return Ok(None) };
        self.is_gathering = self.outbox.wants_more(batch_limit(self.flows.count()));
        if is_first_in_line && !self.is_gathering {
            self.write(slot)?;
        }
        Ok(Some(slot))
    }

    pub(super) fn test(&mut self, slot: usize) -> Result<Option<usize>> {
        let is_gathering = std::mem::take(&mut self.is_gathering);
        if !self.outbox.is_done(slot) {
            if is_gathering {
                return Ok(None);
            }
            self.write(slot)?;
        }
        let done = self.outbox.take(slot);
        match done {
            Some(_) => self.flows.stop_waiting(),
            None => self.flows.keep_waiting(self.last_write)?,
        }
        Ok(done)
    }

    pub(super) fn check_delivery(&mut self, now: Instant) -> Result<()> {
        self.flows.check_delivery(now)
    }

    pub(super) fn flow_count(&self) -> usize {
        self.flows.count()
    }

    /// Writes until the message in `slot` has gone, or no flow takes more.
    fn write(&mut self, slot: usize) -> Result<()> {
        let mut total = 0;
        loop {
            self.cut_chunks();
            let bytes = self.flows.advance()?;
            while let Some(message) = self.flows.work().written.pop() {
                self.outbox.written(message);
            }
            total += bytes;
            if bytes == 0 || self.outbox.is_done(slot) {
                break;
            }
        }
        if total >= SHORTEST_TIMED || self.outbox.has_backlog() {
            let now = Instant::now();
            let gap = now - std::mem::replace(&mut self.last_write, now);
            self.adjust_width(total, gap, now);
        }
        Ok(())
    }

    fn cut_chunks(&mut self) {
        let (flows, ready) = (self.flows.count(), &self.flows.work().ready);
        let most = most_chunks_out(flows).min(ready.capacity());
        self.flows.work().batch_limit.store(batch_limit(flows), Relaxed);
        let before = self.outbox.chunks_out();
        while self.outbox.chunks_out() < most
            && let Some(chunk) = self.outbox.cut(|message_len| chunk_limit(message_len, flows))
        {
            ready.push(chunk).expect("the queue has room for every chunk that is out");
        }
        if self.outbox.chunks_out() > before {
            self.flows.wake_helpers();
        }
    }

    fn adjust_width(&mut self, bytes: usize, gap: Duration, now: Instant) {
        if self.widening.is_under_way() {
            for (flow, permit) in self.widening.advance(now) {
                self.flows.add(SendFlow::new(flow, permit));
            }
            return;
        }
        let flows = self.flows.count();
        if !self.width.record(flows, bytes, gap) {
            return;
        }
        let held_by_peer = self.flows.own().iter_mut().map(SendFlow::newly_held_by_peer).min();
        let wanted = self.width.judge(flows, held_by_peer.unwrap_or_default());
        if wanted != flows {
            log::info(format_args!(
                "going from {flows} to {wanted} flows to {}",
                self.flows.peer()
            ));
            self.widening.start(wanted.saturating_sub(flows), !self.is_width_fixed);
            for flow in self.flows.own().iter_mut().skip(wanted) {
                flow.is_retiring = true;
            }
        }
    }
}

/// A batch, and for each flow one chunk being written and another for when that has gone.
fn most_chunks_out(flows: usize) -> usize {
    BATCH_CHUNKS + 2 * flows
}

impl SendFlow {
    fn new(connection: Connection, permit: Option<Permit>) -> Self {
        connection.limit_unsent(UNSENT_LIMIT as u32);
        let (writer, held_by_peer) = (Writer::default(), Duration::ZERO);
        Self { connection, writer, is_retiring: false, held_by_peer, _permit: permit }
    }

    /// For how long the peer has held it up since the last call.
    fn newly_held_by_peer(&mut self) -> Duration {
        let before = std::mem::replace(&mut self.held_by_peer, self.connection.time_held_by_peer());
        self.held_by_peer.saturating_sub(before)
    }
}

impl Flow for SendFlow {
    type Work = Queues;

    fn connection(&self) -> &Connection {
        &self.connection
    }

    fn connection_mut(&mut self) -> &mut Connection {
        &mut self.connection
    }

    fn need(&self, queues: &Queues) -> Need {
        match self.writer.is_idle() {
            true if self.is_retiring => Need::Closing,
            true if queues.ready.is_empty() => Need::Work,
            _ => Need::Socket(PollFlags::POLLOUT),
        }
    }

    fn advance(&mut self, queues: &Queues) -> Result<usize> {
        if self.writer.is_idle() {
            // TLS cannot say which chunk it holds back, and one send must not wait for a later one.
            let limit =
                if self.connection.is_encrypted() { 0 } else { queues.batch_limit.load(Relaxed) };
            self.writer.start(std::iter::from_fn(|| queues.ready.pop()), limit);
        }
        self.writer.advance(&mut self.connection, |message| {
            queues.written.push(message).expect("the queue has room for every chunk that is out");
        })
    }
}

impl Sink for Connection {
    fn write(&mut self, slices: &[IoSlice]) -> Result<usize> {
        self.write_vectored(slices)
    }

    fn flush(&mut self) -> Result<bool> {
        Connection::flush(self)
    }
}
