//! The client: calls that block and calls that are polled, from any number of threads.

mod alarm;
mod connector;
mod link;
mod request;
mod wait;

use std::fmt;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rankwire_proto::error::Party;
use rankwire_proto::memory;
use rankwire_proto::proxy::{Refusal, SHARE_FROM};
use rankwire_socket::{Cancel, Cause, Connection, Dial, Error, Result, os_error};

pub use self::alarm::Alarm;
pub use self::connector::Connector;
use self::connector::TimedDial;
use self::link::{Link, Locked, Socket, State};
pub use self::request::Request;
use self::wait::Wait;

/// Queued calls are sent once they come to this many bytes.
const BATCH: usize = 16 << 10;
/// The most bytes that may wait for a service that does not read.
const MAX_UNSENT: usize = 1 << 30;
/// The allocator reuses a shorter buffer by itself, and a longer one is too much to keep.
const RECYCLED: RangeInclusive<usize> = 128 << 10..=8 << 20;

/// What a call that succeeded gives: the `handle` of its connection, `bytes` and `fds`.
pub type Reply = rankwire_proto::proxy::Reply<OwnedFd>;

/// How a [`Client`] waits, and whom its errors name.
#[derive(Clone, Debug)]
pub struct ClientOptions {
    /// The time limit of the dial and of each call: 600 s by default, [`Duration::MAX`] for none.
    pub timeout: Duration,
    /// Ends waits with `cancelled` while it is set.
    pub cancel: Option<Cancel>,
    /// Fails every call once it is raised.
    #[doc(hidden)]
    pub alarm: Option<Alarm>,
    /// This end.
    pub local: Party,
    /// The service's end.
    pub peer: Party,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(600),
            cancel: None,
            alarm: None,
            local: Party::default(),
            peer: Party::default(),
        }
    }
}

/// One socket to a [`Service`](crate::Service). Clones share it, and any thread may use them.
///
/// It has no thread: the socket makes progress while some caller starts, polls or waits. Once it is
/// connected, its descriptor is readable whenever polling a call may get further. When the last
/// clone and the last [`Pending`] are dropped, the service releases what is still open.
#[derive(Clone)]
pub struct Client(Arc<Link>);

/// A call in flight. Dropping it withdraws the call, and closes whatever the call would have given.
#[derive(Debug)]
#[must_use = "dropping it withdraws the call"]
pub struct Pending {
    client: Client,
    /// `None` once the answer has been taken, or the call has failed.
    id: Option<u64>,
    wait: Wait,
}

/// A post on its way to the socket. If this is dropped, the rest goes with the client's next call.
#[derive(Debug)]
pub struct Sending {
    client: Client,
    wait: Wait,
}

impl Client {
    /// A client on a socket that is connected already.
    pub fn new(connection: Connection, mut options: ClientOptions) -> Result<Self> {
        options.peer.address = options.peer.address.or(connection.peer_addr());
        Ok(Self(Arc::new(Link::new(Socket::Open(connection), options)?)))
    }

    /// A client that dials on first use.
    pub fn dial(dial: Dial, options: ClientOptions) -> Result<Self> {
        Self::with_connector(TimedDial { dial, timeout: options.timeout, stopwatch: None }, options)
    }

    /// A client that gets its socket from `connector` on first use.
    #[doc(hidden)]
    pub fn with_connector(
        connector: impl Connector + 'static,
        options: ClientOptions,
    ) -> Result<Self> {
        Ok(Self(Arc::new(Link::new(Socket::Dialling(Some(Box::new(connector))), options)?)))
    }

    /// What it was made with.
    pub fn options(&self) -> &ClientOptions {
        &self.0.options
    }

    /// Makes a call, and waits for its answer.
    pub fn call(&self, request: Request) -> Result<Reply> {
        self.queue(request)?.wait()
    }

    /// Starts a call, and sends what the socket takes now.
    pub fn start(&self, request: Request) -> Result<Pending> {
        self.begin(request, 0)
    }

    /// Like [`start`](Self::start), but the call may stay here until the next start, poll, wait or
    /// [`flush`](Self::flush). Many small calls then share one system call.
    pub fn queue(&self, request: Request) -> Result<Pending> {
        self.begin(request, BATCH)
    }

    /// Sends a request that gets no answer, and waits only until the socket has taken it. The
    /// handler sees it before any later request of this client. Its failure is only logged, there.
    /// The connection of an init that is posted goes by [`Handle::LATEST`](crate::Handle::LATEST).
    pub fn post(&self, request: Request) -> Result<()> {
        self.start_post(request)?.wait_for(Duration::MAX).map(drop)
    }

    /// Starts [`post`](Self::post), and sends what the socket takes now.
    pub fn start_post(&self, request: Request) -> Result<Sending> {
        let shared = self.shared_bytes(&request)?;
        let (mut state, fds) = self.admit(&request, true)?;
        let (handle, op) = (request.handle, request.label.op);
        match shared {
            Some(bytes) => state.caller.post_shared(handle, op, bytes, fds),
            None => state.caller.post(handle, op, request.bytes, fds),
        }
        self.0.send(&mut state);
        Ok(Sending { client: self.clone(), wait: self.wait_of(&request) })
    }

    /// Waits until the socket is connected and has taken every call so far.
    pub fn flush(&self) -> Result<()> {
        let wait = self.wait_of(&Request::init(&[]).named("a flush"));
        Sending { client: self.clone(), wait }.wait_for(Duration::MAX).map(drop)
    }

    /// Gives back the bytes of a long reply, so that the next can use their memory. Touching fresh
    /// pages costs more than the socket does. The client keeps one such buffer, of at most 8 MiB.
    pub fn recycle(&self, bytes: Vec<u8>) {
        if RECYCLED.contains(&bytes.capacity())
            && let Ok(mut state) = self.0.lock()
        {
            state.caller.decoder.recycle(bytes);
        }
    }

    /// Closes the socket, and fails every call on it with `error`, now and later.
    pub fn abort(&self, error: Error) {
        if let Ok(mut state) = self.0.lock() {
            state.caller.say_goodbye();
            state.send();
            state.fail(error);
        }
    }

    /// Whether no call is in flight. If one is and this process exits, its answer resets the socket,
    /// which destroys any posts that TCP has yet to deliver.
    pub fn is_idle(&self) -> bool {
        self.0.lock().is_ok_and(|state| state.caller.is_idle())
    }

    /// Why the socket is of no more use, if that has been noticed.
    pub fn failure(&self) -> Option<Error> {
        match self.0.lock().as_deref().map(|state| &state.socket) {
            Ok(Socket::Failed(error)) | Err(error) => Some(error.clone()),
            Ok(_) => None,
        }
    }

    fn begin(&self, request: Request, send_from: usize) -> Result<Pending> {
        let shared = self.shared_bytes(&request)?;
        let (mut state, fds) = self.admit(&request, false)?;
        let (handle, op) = (request.handle, request.label.op);
        let id = match shared {
            Some(bytes) => state.caller.call_shared(handle, op, bytes, fds),
            None => state.caller.call(handle, op, request.bytes, fds),
        };
        if state.caller.outbox.weight() >= send_from {
            self.0.send(&mut state);
        }
        Ok(Pending { client: self.clone(), id: Some(id), wait: self.wait_of(&request) })
    }

    fn wait_of(&self, request: &Request) -> Wait {
        Wait::new(request.label, request.timeout.unwrap_or(self.0.options.timeout), request.warns)
    }

    /// Checks a request's size, and gives its bytes in memory of their own unless they are few.
    fn shared_bytes(&self, request: &Request) -> Result<Option<Bytes>> {
        let (options, label) = (&self.0.options, request.label);
        let size = Refusal::check_size(request.bytes.len(), request.fds.len());
        size.map_err(|refusal| options.refused(label, &refusal))?;
        if request.shared.is_some() || request.bytes.len() < SHARE_FROM {
            return Ok(request.shared.cloned());
        }
        let copy = memory::copy_of(request.bytes).map_err(|error| options.blame(label, error))?;
        Ok(Some(copy.into()))
    }

    /// Checks that a request can be sent, and copies its descriptors.
    fn admit(&self, request: &Request, is_post: bool) -> Result<(Locked<'_>, Vec<OwnedFd>)> {
        let (options, label) = (&self.0.options, request.label);
        let refused = |refusal| options.refused(label, &refusal);
        let mut state = self.0.lock()?;
        if !request.fds.is_empty() {
            // Only the socket can tell whether descriptors pass.
            let passes = |state: &mut State| match &mut state.socket {
                Socket::Open(connection) => Some(connection.passes_fds()),
                _ => None,
            };
            if self.wait_of(request).run(&self.0, &mut state, Duration::MAX, passes)? != Some(true)
            {
                return Err(refused(Refusal::of_fds(Cause::InvalidArgument)));
            }
        }
        options.check(label, &state)?;
        if state.caller.outbox.weight() > MAX_UNSENT {
            let text = format!("the service has not read over {MAX_UNSENT} bytes of earlier calls");
            return Err(refused(Refusal::new(Cause::LimitExceeded, text)));
        }
        state.caller.make_room(request.bytes.len(), is_post).map_err(refused)?;
        let fds = request.fds.iter().map(BorrowedFd::try_clone_to_owned).collect::<Result<_, _>>();
        Ok((
            state,
            fds.map_err(|error| options.blame(label, os_error("copy a descriptor", error)))?,
        ))
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({})", self.0.options.peer)
    }
}

impl Sending {
    /// Waits for at most `patience`, and says whether the socket has taken every call so far.
    pub fn wait_for(&mut self, patience: Duration) -> Result<bool> {
        let is_sent = |state: &mut State| {
            let Socket::Open(connection) = &mut state.socket else { return None };
            (state.caller.outbox.is_empty() && connection.flush() == Ok(true)).then_some(())
        };
        let link = &*self.client.0;
        Ok(self.wait.run(link, &mut link.lock()?, patience, is_sent)?.is_some())
    }
}

impl Pending {
    /// Waits for the answer.
    pub fn wait(mut self) -> Result<Reply> {
        loop {
            if let Some(reply) = self.wait_for(Duration::MAX)? {
                return Ok(reply);
            }
        }
    }

    /// The answer, if it has come. It never blocks.
    pub fn poll(&mut self) -> Result<Option<Reply>> {
        self.wait_for(Duration::ZERO)
    }

    /// Like [`wait`](Self::wait), but gives `None` after `patience`, and can be called again.
    ///
    /// Any error ends the call, except that of the cancel flag, which only ends this wait.
    pub fn wait_for(&mut self, patience: Duration) -> Result<Option<Reply>> {
        let id = self.id.ok_or_else(|| Error::invalid("this proxy call is over"))?;
        let (link, label) = (&*self.client.0, self.wait.label);
        let mut state = link.lock()?;
        match self.wait.run(link, &mut state, patience, |state| state.caller.take(id)) {
            Ok(None) => Ok(None),
            Ok(Some(answer)) => {
                self.id = None;
                answer.map(Some).map_err(|refusal| link.options.refused(label, &refusal))
            }
            Err(error) => {
                drop(state);
                if error.cause != Cause::Cancelled {
                    self.forget();
                }
                Err(error)
            }
        }
    }

    /// How much of the call's timeout has been spent.
    pub fn waited(&mut self) -> Duration {
        self.wait.waited()
    }

    /// Asks the service to give the call up. It is still answered: with `cancelled` if the handler
    /// had not finished it, and otherwise as usual, so no result is lost.
    pub fn withdraw(&mut self) {
        if let Some(id) = self.id
            && let Ok(mut state) = self.client.0.lock()
        {
            state.caller.withdraw(id);
            self.client.0.send(&mut state);
        }
    }

    fn forget(&mut self) {
        if let Some(id) = self.id.take()
            && let Ok(mut state) = self.client.0.lock()
        {
            state.caller.forget(id, self.wait.label.op);
            self.client.0.send(&mut state);
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.forget();
    }
}
