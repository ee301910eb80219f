//! One end of a connection, as NCCL uses it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::sync::Mutex;

use super::receiver::Receiver;
use super::sender::Sender;
use super::watchdog::{self, Watchdog};
use crate::log;
use crate::stream::{MAX_MESSAGE_LEN, SLOTS};

/// Sends or receives messages, in order. A request is the slot that `send` or `receive` gave.
///
/// A buffer is in use until [`test`](Self::test) gives its length, a call fails, or the comm is
/// dropped. After a failure the sockets are closed, and every call gives the same error.
#[derive(Debug)]
pub struct Comm {
    state: Arc<Mutex<CommState>>,
    watchdog: Arc<Watchdog>,
}

#[derive(Debug)]
pub(super) struct CommState {
    end: End,
    /// The addresses of each request's buffer.
    lent: [Option<Range<usize>>; SLOTS],
    /// When a request that is waiting next runs the watchdog.
    next_watch: Instant,
}

#[derive(Debug)]
enum End {
    Sending(Box<Sender>),
    Receiving(Box<Receiver>),
    Failed(Error),
}

impl Comm {
    pub(super) fn sending(sender: Sender, watchdog: &Arc<Watchdog>) -> Self {
        let comm = Self::new(End::Sending(Box::new(sender)), watchdog);
        watchdog.watch(&comm.state);
        comm
    }

    pub(super) fn receiving(receiver: Receiver, watchdog: &Arc<Watchdog>) -> Self {
        Self::new(End::Receiving(Box::new(receiver)), watchdog)
    }

    fn new(end: End, watchdog: &Arc<Watchdog>) -> Self {
        let state = CommState { end, lent: Default::default(), next_watch: Instant::now() };
        Self { state: Arc::new(Mutex::new(state)), watchdog: watchdog.clone() }
    }

    /// Starts to send `message`. With `None`, too many are under way: call again later.
    pub fn send(&self, message: &'static [u8]) -> Result<Option<usize>> {
        if message.len() > MAX_MESSAGE_LEN {
            let summary =
                format!("a message has at most {MAX_MESSAGE_LEN} bytes, not {}", message.len());
            return Err(Error::new(Cause::LimitExceeded, summary));
        }
        let mut state = self.state.lock();
        let posted = match &mut state.end {
            End::Sending(sender) => sender.post(message),
            End::Receiving(_) => return Err(Error::invalid("a receiving comm cannot send")),
            End::Failed(error) => return Err(error.clone()),
        };
        Ok(state.fail_on(posted)?.inspect(|&slot| state.lent[slot] = Some(span_of(message))))
    }

    /// Posts `buffer` for the next message, which may be shorter. `None` is as for [`send`](Self::send).
    pub fn receive(&self, buffer: &'static mut [u8]) -> Result<Option<usize>> {
        let (span, mut state) = (span_of(buffer), self.state.lock());
        let posted = match &mut state.end {
            End::Receiving(receiver) => receiver.post(buffer),
            End::Sending(_) => return Err(Error::invalid("a sending comm cannot receive")),
            End::Failed(error) => return Err(error.clone()),
        };
        Ok(posted.inspect(|&slot| state.lent[slot] = Some(span)))
    }

    /// Moves what bytes it can, and gives the message's length if the request is done.
    pub fn test(&self, slot: usize) -> Result<Option<usize>> {
        let mut state = self.state.lock();
        let is_posted = state.lent.get(slot).is_some_and(Option::is_some);
        let tested = match &mut state.end {
            End::Failed(error) => return Err(error.clone()),
            _ if !is_posted => return Err(Error::invalid("this request is not under way")),
            End::Sending(sender) => sender.test(slot),
            End::Receiving(receiver) => receiver.test(slot),
        };
        if let Some(len) = state.fail_on(tested)? {
            state.lent[slot] = None;
            return Ok(Some(len));
        }
        let now = Instant::now();
        if now >= state.next_watch {
            state.next_watch = now + watchdog::INTERVAL;
            self.watchdog.check(now);
        }
        Ok(None)
    }

    /// Stops using the memory at these addresses, by failing if it has to. When NCCL aborts, it
    /// frees its buffers before it closes their comm, and a helper thread may still be filling one.
    pub fn release(&self, memory: &Range<usize>) {
        let overlaps = |lent: &Range<usize>| lent.start < memory.end && memory.start < lent.end;
        let mut state = self.state.lock();
        if !matches!(state.end, End::Failed(_)) && state.lent.iter().flatten().any(overlaps) {
            let summary = "a buffer was deregistered while a request was using it";
            state.end = End::Failed(Error::new(Cause::Aborted, summary));
        }
    }

    /// How many TCP connections carry its messages now.
    pub fn flows(&self) -> usize {
        match &self.state.lock().end {
            End::Sending(sender) => sender.flow_count(),
            End::Receiving(receiver) => receiver.flow_count(),
            End::Failed(_) => 0,
        }
    }
}

impl Drop for Comm {
    /// The watchdog may hold the state for a moment more, and the helper threads must end now.
    fn drop(&mut self) {
        self.state.lock().end = End::Failed(Error::invalid("the comm is closed"));
    }
}

impl CommState {
    /// Fails the comm, which its receiver then learns, if bytes of sends that are done cannot be delivered.
    pub(super) fn check_delivery(&mut self, now: Instant) {
        if let End::Sending(sender) = &mut self.end
            && let Err(error) = sender.check_delivery(now)
        {
            log::failure(&error);
            self.end = End::Failed(error);
        }
    }

    fn fail_on<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.end = End::Failed(error.clone()))
    }
}

fn span_of(buffer: &[u8]) -> Range<usize> {
    let Range { start, end } = buffer.as_ptr_range();
    start.addr()..end.addr()
}
