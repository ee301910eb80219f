//! One end of a connection, as NCCL uses it.

use std::ops::Range;

use rankwire_proto::{Cause, Error, Result};

use super::receiver::Receiver;
use super::sender::Sender;
use crate::stream::{MAX_MESSAGE_LEN, SLOTS};

/// Sends or receives messages, in order. A request is the slot that `send` or `receive` gave.
///
/// A buffer is in use until [`test`](Self::test) gives its length, a call fails, or the comm is
/// dropped. After a failure the sockets are closed, and every call gives the same error.
#[derive(Debug)]
pub struct Comm {
    end: End,
    /// The addresses of each request's buffer.
    lent: [Option<Range<usize>>; SLOTS],
}

#[derive(Debug)]
enum End {
    Sending(Box<Sender>),
    Receiving(Box<Receiver>),
    Failed(Error),
}

impl Comm {
    /// Starts to send `message`. With `None`, too many are under way: call again later.
    pub fn send(&mut self, message: &'static [u8]) -> Result<Option<usize>> {
        if message.len() > MAX_MESSAGE_LEN {
            let summary =
                format!("a message has at most {MAX_MESSAGE_LEN} bytes, not {}", message.len());
            return Err(Error::new(Cause::LimitExceeded, summary));
        }
        let span = span_of(message);
        let posted = match &mut self.end {
            End::Sending(sender) => sender.post(message),
            End::Receiving(_) => return Err(Error::invalid("a receiving comm cannot send")),
            End::Failed(error) => return Err(error.clone()),
        };
        Ok(self.unless_failed(posted)?.inspect(|&slot| self.lent[slot] = Some(span)))
    }

    /// Posts `buffer` for the next message, which may be shorter. `None` is as for [`send`](Self::send).
    pub fn receive(&mut self, buffer: &'static mut [u8]) -> Result<Option<usize>> {
        let span = span_of(buffer);
        match &mut self.end {
            End::Receiving(receiver) => {
                Ok(receiver.post(buffer).inspect(|&slot| self.lent[slot] = Some(span)))
            }
            End::Sending(_) => Err(Error::invalid("a sending comm cannot receive")),
            End::Failed(error) => Err(error.clone()),
        }
    }

    /// Moves what bytes it can, and gives the message's length if the request is done.
    pub fn test(&mut self, slot: usize) -> Result<Option<usize>> {
        let is_posted = self.lent.get(slot).is_some_and(Option::is_some);
        let tested = match &mut self.end {
            End::Failed(error) => return Err(error.clone()),
            _ if !is_posted => return Err(Error::invalid("this request is not under way")),
            End::Sending(sender) => sender.test(slot),
            End::Receiving(receiver) => receiver.test(slot),
        };
        Ok(self.unless_failed(tested)?.inspect(|_| self.lent[slot] = None))
    }

    /// Stops using the memory at these addresses, by failing if it has to. When NCCL aborts, it
    /// frees its buffers before it closes their comm, and a helper thread may still be filling one.
    pub fn release(&mut self, memory: &Range<usize>) {
        let overlaps = |lent: &Range<usize>| lent.start < memory.end && memory.start < lent.end;
        if !matches!(self.end, End::Failed(_)) && self.lent.iter().flatten().any(overlaps) {
            let summary = "a buffer was deregistered while a request was using it";
            self.end = End::Failed(Error::new(Cause::Aborted, summary));
        }
    }

    /// How many TCP connections carry its messages now.
    pub fn flows(&self) -> usize {
        match &self.end {
            End::Sending(sender) => sender.flow_count(),
            End::Receiving(receiver) => receiver.flow_count(),
            End::Failed(_) => 0,
        }
    }

    fn unless_failed<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.end = End::Failed(error.clone()))
    }
}

fn span_of(buffer: &[u8]) -> Range<usize> {
    let Range { start, end } = buffer.as_ptr_range();
    start.addr()..end.addr()
}

impl From<Sender> for Comm {
    fn from(sender: Sender) -> Self {
        Self { end: End::Sending(Box::new(sender)), lent: Default::default() }
    }
}

impl From<Receiver> for Comm {
    fn from(receiver: Receiver) -> Self {
        Self { end: End::Receiving(Box::new(receiver)), lent: Default::default() }
    }
}
