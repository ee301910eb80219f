//! The service's end of one socket: a client's logical connections and its unfinished calls.

mod host;

use bytes::Bytes;
use foldhash::HashMap;

pub use self::host::{Host, Outcome, Reason, Request};
use super::backlog::Backlog;
use super::wire::violation;
use super::{Decoder, Handle, Header, Kind, Op, Outbox, Refusal, weight};
use super::{MAX_CONNECTIONS, MAX_HELD, MAX_UNFINISHED, SHARE_FROM};
use crate::{Cause, Result};

/// With this much unsent, a client's further requests stay in its socket.
const BACKED_UP: usize = 256 << 10;
/// A post of at most this many bytes passes however short memory is: it may be what ends a call.
const SHORT_POST: usize = 32;

/// Checks one client's requests, hands them to a [`Host`], and answers each call exactly once.
///
/// Feed it with [`receive`](Self::receive) unless it [`is_backed_up`](Self::is_backed_up), send its
/// `outbox`, and call [`end`](Self::end) before dropping it. Every connection whose init reached the
/// host is then released exactly once.
#[derive(Debug)]
pub struct Session<S, F> {
    /// Takes the descriptors that arrive.
    pub decoder: Decoder<F>,
    /// What is to be sent.
    pub outbox: Outbox<F>,
    /// A call's ticket is this plus its id, and a connection's handle is its init's ticket.
    base: u64,
    passes_fds: bool,
    last_id: u64,
    /// What [`Handle::LATEST`] stands for.
    latest: Handle,
    connections: HashMap<Handle, Connection<S>>,
    unfinished: HashMap<u64, Unfinished<F>>,
    /// The weight of the unfinished calls.
    held: usize,
    backlog: Backlog,
    /// Connections that the host is releasing, each with the close that waits for that.
    releasing: HashMap<Handle, Option<Header>>,
    is_stopping: bool,
    has_ended: bool,
}

#[derive(Debug)]
struct Connection<S> {
    state: S,
    unfinished: u32,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Opening,
    Open,
    /// This close waits for the unfinished calls.
    Closing(Header),
}

#[derive(Debug)]
struct Unfinished<F> {
    header: Header,
    /// Kept if the call is to be tried again.
    request: Option<Request<'static, F>>,
}

impl<S: Default, F> Session<S, F> {
    /// A session whose handles and tickets count up from `base`. A random one keeps them apart from
    /// those of every other session.
    pub fn new(base: u64, passes_fds: bool) -> Self {
        Self {
            decoder: Decoder::default(),
            outbox: Outbox::default(),
            base,
            passes_fds,
            last_id: 0,
            latest: Handle::LATEST,
            connections: HashMap::default(),
            unfinished: HashMap::default(),
            held: 0,
            backlog: Backlog::default(),
            releasing: HashMap::default(),
            is_stopping: false,
            has_ended: false,
        }
    }

    /// Whether the client has to read before it is served any further.
    pub fn is_backed_up(&self) -> bool {
        self.outbox.weight() >= BACKED_UP
    }

    /// Whether the client is owed no answer but those in the outbox.
    pub fn is_idle(&self) -> bool {
        self.unfinished.is_empty() && self.releasing.is_empty()
    }

    /// Whether it has been ended, by the client's goodbye or by [`end`](Self::end).
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Refuses every new call but a close.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    /// Acts on the next frame, and says whether there was one. If not, `input` is used up. After an
    /// error, [`end`](Self::end) the session.
    pub fn receive(
        &mut self,
        input: &mut &[u8],
        host: &mut impl Host<State = S, Fd = F>,
    ) -> Result<bool> {
        if self.has_ended {
            *input = &[];
            return Ok(false);
        }
        let Some(frame) = self.decoder.decode(input)? else { return Ok(false) };
        let mut header = frame.header;
        let ticket = self.ticket(&header);
        match header.kind {
            Kind::Call | Kind::Post if header.id <= self.last_id => {
                return Err(violation("a call whose id is not above the last"));
            }
            Kind::Call | Kind::Post => {
                self.last_id = header.id;
                if header.op == Op::INIT {
                    self.latest = Handle(ticket);
                }
                if header.op == Op::INIT || header.handle == Handle::LATEST {
                    header.handle = self.latest;
                }
                match frame.body.and_then(|body| self.admit(&header).map(|()| body)) {
                    Err(refusal) => self.turn_away(header, &refusal, host),
                    Ok(_) if header.op == Op::CLOSE => self.close(header, host),
                    Ok((bytes, fds)) => {
                        let (Header { handle, op, .. }, is_answered) =
                            (header, header.kind == Kind::Call);
                        self.run(
                            header,
                            Request { ticket, handle, op, bytes, fds, is_answered, polls: 0 },
                            host,
                        );
                    }
                }
            }
            Kind::Withdraw => self.withdraw(ticket, host),
            Kind::Goodbye => self.end(&Reason::ClientLeft, host),
            kind => return Err(violation(format_args!("a {kind:?} from a client"))),
        }
        Ok(true)
    }

    /// Hands a call that gave [`Outcome::Again`] to the host once more, if it is still wanted.
    pub fn retry(&mut self, ticket: u64, host: &mut impl Host<State = S, Fd = F>) {
        let request = self.unfinished.get_mut(&ticket).and_then(|call| call.request.take());
        if let Some(request) = request
            && let Some(header) = self.take_unfinished(ticket)
        {
            self.run(header, Request { polls: request.polls.saturating_add(1), ..request }, host);
        }
    }

    /// Answers an unfinished call, if it is still wanted.
    pub fn finish(
        &mut self,
        ticket: u64,
        result: Result<(Bytes, Vec<F>), String>,
        host: &mut impl Host<State = S, Fd = F>,
    ) {
        if let Some(header) = self.take_unfinished(ticket) {
            self.conclude(header, result, host);
        }
    }

    /// Takes note that the host has finished releasing a connection.
    pub fn released(&mut self, handle: Handle) {
        if let Some(Some(close)) = self.releasing.remove(&handle) {
            self.reply(close, Bytes::new(), Vec::new());
        }
    }

    /// Drops the unfinished calls, releases every connection, and tells the client why.
    pub fn end(&mut self, reason: &Reason, host: &mut impl Host<State = S, Fd = F>) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        (self.unfinished, self.releasing, self.held) = Default::default();
        for (handle, connection) in self.connections.drain() {
            host.release(connection.state, handle, reason);
        }
        let cause = match reason {
            Reason::ClientLeft => return,
            Reason::ClientLost(error) => error.cause,
            Reason::Aborted(_) => Cause::Aborted,
            _ => Cause::PeerExited,
        };
        let farewell = Refusal::new(cause, reason.to_string());
        Header::new(Kind::Goodbye, 0).push(&mut self.outbox, &farewell.encode(), Vec::new());
    }

    fn ticket(&self, header: &Header) -> u64 {
        self.base.wrapping_add(header.id)
    }

    /// Checks a request, and makes the connection for an init.
    fn admit(&mut self, header: &Header) -> Result<(), Refusal> {
        let is_open = |connection: &Connection<S>| connection.stage == Stage::Open;
        let over = |limit, what| {
            Err(Refusal::new(Cause::LimitExceeded, format!("a client has at most {limit} {what}")))
        };
        if header.op != Op::INIT && !self.connections.get(&header.handle).is_some_and(is_open) {
            let handle = header.handle.0;
            let text = format!("the handle {handle:#x} is not open, or was never this client's");
            Err(Refusal::new(Cause::InvalidArgument, text))
        } else if header.op == Op::CLOSE {
            Ok(())
        } else if self.is_stopping {
            Err(Refusal::new(Cause::PeerExited, "the service is stopping"))
        } else if self.unfinished.len() >= MAX_UNFINISHED {
            over(MAX_UNFINISHED, "unfinished calls")
        } else if self.held + request_weight(header) > MAX_HELD {
            over(MAX_HELD, "bytes in unfinished calls")
        } else if header.op != Op::INIT {
            self.make_room(header)
        } else if self.connections.len() + self.releasing.len() >= MAX_CONNECTIONS {
            over(MAX_CONNECTIONS, "connections")
        } else {
            self.make_room(header)?;
            let new = Connection { state: S::default(), unfinished: 0, stage: Stage::Opening };
            self.connections.insert(header.handle, new);
            Ok(())
        }
    }

    /// Checks that there is memory for a call, in case it stays unfinished or opens a connection.
    fn make_room(&mut self, header: &Header) -> Result<(), Refusal> {
        let (len, mut kept) = (header.len as usize, self.unfinished.len());
        if header.op == Op::INIT {
            self.connections.try_reserve(1).map_err(|_| Refusal::of_memory(len))?;
            kept += self.connections.len();
        } else if header.kind == Kind::Post && len <= SHORT_POST {
            return Ok(());
        }
        if !self.unfinished.is_empty() {
            self.unfinished.try_reserve(1).map_err(|_| Refusal::of_memory(len))?;
        }
        self.backlog.admit(kept, self.held, len)
    }

    fn run(
        &mut self,
        header: Header,
        mut request: Request<F>,
        host: &mut impl Host<State = S, Fd = F>,
    ) {
        let Some(connection) = self.connections.get_mut(&header.handle) else { return };
        let request = match host.call(&mut connection.state, &mut request) {
            Outcome::Done(result) => return self.conclude(header, result, host),
            Outcome::Again => Some(Request { bytes: request.bytes.into_owned().into(), ..request }),
            Outcome::Later => None,
        };
        connection.unfinished += 1;
        self.held += request_weight(&header);
        self.unfinished.insert(self.ticket(&header), Unfinished { header, request });
    }

    fn take_unfinished(&mut self, ticket: u64) -> Option<Header> {
        let header = self.unfinished.remove(&ticket)?.header;
        if self.unfinished.is_empty() {
            self.unfinished.shrink_to(4);
        }
        self.held -= request_weight(&header);
        self.connections.get_mut(&header.handle)?.unfinished -= 1;
        Some(header)
    }

    fn withdraw(&mut self, ticket: u64, host: &mut impl Host<State = S, Fd = F>) {
        if let Some(call) = self.unfinished.get(&ticket)
            && let Some(connection) = self.connections.get_mut(&call.header.handle)
            && host.withdraw(&mut connection.state, ticket)
            && let Some(header) = self.take_unfinished(ticket)
        {
            self.refuse(header, &Refusal::new(Cause::Cancelled, "the call was withdrawn"), host);
            self.move_on(header.handle, false, host);
        }
    }

    fn conclude(
        &mut self,
        header: Header,
        result: Result<(Bytes, Vec<F>), String>,
        host: &mut impl Host<State = S, Fd = F>,
    ) {
        let result = result.map_err(|text| Refusal::new(Cause::RemoteError, text));
        let result = result.and_then(|reply| self.check_reply(&reply.0, &reply.1).map(|()| reply));
        let succeeded = result.is_ok();
        match result {
            Ok((bytes, fds)) => self.reply(header, bytes, fds),
            Err(refusal) => self.refuse(header, &refusal, host),
        }
        self.move_on(header.handle, succeeded, host);
    }

    fn check_reply(&mut self, bytes: &[u8], fds: &[F]) -> Result<(), Refusal> {
        Refusal::check_size(bytes.len(), fds.len())?;
        if !fds.is_empty() && !self.passes_fds {
            return Err(Refusal::of_fds(Cause::RemoteError));
        }
        // Calls that were begun before the client stopped reading can still finish.
        if self.outbox.weight() > MAX_HELD {
            let text = format!("the client has left over {MAX_HELD} bytes of replies unread");
            return Err(Refusal::new(Cause::LimitExceeded, text));
        }
        let copied = if bytes.len() < SHARE_FROM { bytes.len() } else { 0 };
        self.backlog.admit(0, self.outbox.weight(), copied)
    }

    fn close(&mut self, header: Header, host: &mut impl Host<State = S, Fd = F>) {
        if let Some(connection) = self.connections.get_mut(&header.handle) {
            connection.stage = Stage::Closing(header);
        }
        self.move_on(header.handle, true, host);
    }

    /// Takes a connection to its next stage, now that one of its calls is over.
    fn move_on(&mut self, handle: Handle, succeeded: bool, host: &mut impl Host<State = S>) {
        let Some(connection) = self.connections.get_mut(&handle) else { return };
        let (reason, close) = match connection.stage {
            Stage::Opening if succeeded => return connection.stage = Stage::Open,
            Stage::Opening => (Reason::InitFailed, None),
            Stage::Closing(close) if connection.unfinished == 0 => (Reason::Closed, Some(close)),
            _ => return,
        };
        if let Some(connection) = self.connections.remove(&handle) {
            self.releasing.insert(handle, close);
            host.release(connection.state, handle, &reason);
        }
    }

    fn reply(&mut self, header: Header, bytes: Bytes, fds: Vec<F>) {
        if header.kind == Kind::Call {
            Header { kind: Kind::Reply, ..header }.push_shared(&mut self.outbox, bytes, fds);
        }
    }

    /// Refuses a request that the host has not seen.
    fn turn_away(&mut self, header: Header, refusal: &Refusal, host: &mut impl Host<State = S>) {
        if header.kind == Kind::Post
            && let Some(connection) = self.connections.get_mut(&header.handle)
        {
            host.post_refused(&mut connection.state, header.op, refusal);
        }
        self.refuse(header, refusal, host);
    }

    fn refuse(&mut self, header: Header, refusal: &Refusal, host: &mut impl Host) {
        if header.kind == Kind::Post {
            return host.post_failed(header.op, refusal);
        }
        Header { kind: Kind::Refusal, ..header }.push(
            &mut self.outbox,
            &refusal.encode(),
            Vec::new(),
        );
    }
}

fn request_weight(header: &Header) -> usize {
    weight(header.len as usize, header.fds.into())
}
