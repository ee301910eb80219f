//! The client's end of a socket: calls out, and answers in, in any order.

use std::borrow::Cow;

use bytes::Bytes;
use foldhash::HashMap;

use super::backlog::Backlog;
use super::wire::violation;
use super::{Decoder, Handle, Header, Kind, Op, Outbox, Refusal};
use crate::Result;

/// What a call that succeeded gives.
#[derive(Debug)]
pub struct Reply<F> {
    /// The logical connection: a new one, if the call was an init.
    pub handle: Handle,
    /// The handler's bytes.
    pub bytes: Vec<u8>,
    /// The handler's descriptors, which are now the caller's.
    pub fds: Vec<F>,
}

/// How a call ended.
pub type Answer<F> = Result<Reply<F>, Refusal>;

/// Numbers calls, and keeps each answer until it is taken.
#[derive(Debug)]
pub struct Caller<F> {
    /// Takes the descriptors that arrive.
    pub decoder: Decoder<F>,
    /// What is to be sent.
    pub outbox: Outbox<F>,
    last_id: u64,
    calls: HashMap<u64, Slot<F>>,
    backlog: Backlog,
    farewell: Option<Refusal>,
}

#[derive(Debug)]
enum Slot<F> {
    Awaited,
    /// Nobody will take the answer. If the call `opens` a connection, that has to be closed.
    Forgotten {
        opens: bool,
    },
    Answered(Answer<F>),
}

impl<F> Default for Caller<F> {
    fn default() -> Self {
        let (decoder, outbox, backlog) = Default::default();
        Self { decoder, outbox, last_id: 0, calls: HashMap::default(), backlog, farewell: None }
    }
}

impl<F> Caller<F> {
    /// Checks that there is memory for one more call or post, of `len` bytes.
    pub fn make_room(&mut self, len: usize, is_post: bool) -> Result<(), Refusal> {
        if is_post {
            return self.backlog.admit(0, self.outbox.weight(), len);
        }
        self.calls.try_reserve(1).map_err(|_| Refusal::of_memory(len))?;
        self.backlog.admit(self.calls.len(), self.outbox.weight(), len)
    }

    /// Queues a call that has passed [`Refusal::check_size`], and gives its id.
    pub fn call(&mut self, handle: Handle, op: Op, bytes: &[u8], fds: Vec<F>) -> u64 {
        let header = self.next_header(Kind::Call, handle, op);
        header.push(&mut self.outbox, bytes, fds);
        self.calls.insert(header.id, Slot::Awaited);
        header.id
    }

    /// Like [`call`](Self::call), with no copy of a long payload.
    pub fn call_shared(&mut self, handle: Handle, op: Op, bytes: Bytes, fds: Vec<F>) -> u64 {
        let header = self.next_header(Kind::Call, handle, op);
        header.push_shared(&mut self.outbox, bytes, fds);
        self.calls.insert(header.id, Slot::Awaited);
        header.id
    }

    /// Like [`call`](Self::call), for a request that gets no answer.
    pub fn post(&mut self, handle: Handle, op: Op, bytes: &[u8], fds: Vec<F>) {
        let header = self.next_header(Kind::Post, handle, op);
        header.push(&mut self.outbox, bytes, fds);
    }

    /// Like [`post`](Self::post), with no copy of a long payload.
    pub fn post_shared(&mut self, handle: Handle, op: Op, bytes: Bytes, fds: Vec<F>) {
        let header = self.next_header(Kind::Post, handle, op);
        header.push_shared(&mut self.outbox, bytes, fds);
    }

    /// Whether every call has been answered, and its answer taken.
    pub fn is_idle(&self) -> bool {
        self.calls.is_empty()
    }

    /// The answer to a call, once.
    pub fn take(&mut self, id: u64) -> Option<Answer<F>> {
        if !matches!(self.calls.get(&id)?, Slot::Answered(_)) {
            return None;
        }
        let Slot::Answered(answer) = self.calls.remove(&id)? else { return None };
        Some(answer)
    }

    /// Asks the service to give a call up. It is still answered, one way or the other.
    pub fn withdraw(&mut self, id: u64) {
        if let Some(Slot::Awaited) = self.calls.get(&id) {
            Header::new(Kind::Withdraw, id).push(&mut self.outbox, &[], Vec::new());
        }
    }

    /// Withdraws a call of `op`, and lets go of whatever it gives.
    pub fn forget(&mut self, id: u64, op: Op) {
        self.withdraw(id);
        let opens = op == Op::INIT;
        if let Some(answer) = self.take(id) {
            self.discard(answer, opens);
        } else if let Some(slot) = self.calls.get_mut(&id) {
            *slot = Slot::Forgotten { opens };
        }
    }

    /// Tells the service that this client is leaving on purpose.
    pub fn say_goodbye(&mut self) {
        Header::new(Kind::Goodbye, 0).push(&mut self.outbox, &[], Vec::new());
    }

    /// Why the service has left, if it has said so.
    pub fn farewell(&self) -> Option<&Refusal> {
        self.farewell.as_ref()
    }

    /// Takes bytes from the service. After an error the socket is of no more use.
    pub fn receive(&mut self, mut input: &[u8]) -> Result<()> {
        while let Some(frame) = self.decoder.decode(&mut input)? {
            let Header { kind, id, handle, .. } = frame.header;
            let answer = match (kind, frame.body) {
                (Kind::Reply, body) => body
                    .and_then(|(bytes, fds)| Ok(Reply { handle, bytes: self.keep(bytes)?, fds })),
                (Kind::Refusal, Ok((bytes, _))) => Err(Refusal::decode(&bytes)?),
                (Kind::Goodbye, Ok((bytes, _))) => {
                    self.farewell = Some(Refusal::decode(&bytes)?);
                    continue;
                }
                _ => return Err(violation(format_args!("this {kind:?} from a service"))),
            };
            match self.calls.get_mut(&id) {
                Some(slot @ Slot::Awaited) => *slot = Slot::Answered(answer),
                Some(&mut Slot::Forgotten { opens }) => {
                    self.calls.remove(&id);
                    self.discard(answer, opens);
                }
                _ => return Err(violation("an answer to no call")),
            }
        }
        Ok(())
    }

    fn keep(&mut self, bytes: Cow<[u8]>) -> Result<Vec<u8>, Refusal> {
        self.backlog.admit(self.calls.len(), 0, bytes.len())?;
        Ok(bytes.into_owned())
    }

    fn discard(&mut self, answer: Answer<F>, opens: bool) {
        if let (Ok(reply), true) = (answer, opens) {
            self.post(reply.handle, Op::CLOSE, &[], Vec::new());
        }
    }

    fn next_header(&mut self, kind: Kind, handle: Handle, op: Op) -> Header {
        self.last_id += 1;
        Header { op, handle, ..Header::new(kind, self.last_id) }
    }
}
