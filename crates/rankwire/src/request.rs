//! Calls that have been started, and are waited for later.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwire_proto::group::{Buffer, Lent, Outcome, RequestId};
use rankwire_proto::{Cause, Error, Result};
use rankwire_socket::sync::Mutex;

use crate::engine::{Engine, Patience};

/// Advances a request. It gives `None` when its patience ends first.
type Step<T> = Box<dyn FnMut(Patience) -> Result<Option<T>> + Send>;

/// A call in flight, which goes on whether or not anyone waits for it.
///
/// Dropping it withdraws a receive, whose message stays for the next one, and gives up a join. A
/// send or a collective counts as made, and finishes unseen on a copy of its buffer. If there is no
/// room for that, dropping it waits for the call to end.
#[must_use = "a request's result, and its error, come from `wait` or `test`"]
pub struct Request<T> {
    /// `None` once it has given its result.
    step: Option<Step<T>>,
}

/// A request of an engine's node, which is abandoned if it is dropped in flight.
pub(crate) struct Ticket {
    engine: Arc<Engine>,
    id: Option<RequestId>,
    may_wait_in_drop: bool,
}

/// A caller's buffer, which comes back through `home` when the node lets go of it.
struct Loan<B> {
    buffer: Option<B>,
    home: Arc<Mutex<Option<B>>>,
    view_mut: fn(&mut B) -> &mut [u8],
}

impl<T> Request<T> {
    /// The result, if the call has ended. It never sleeps.
    pub fn test(&mut self) -> Result<Option<T>> {
        self.advance(Patience::None)
    }

    /// Waits for the result. After [`Cause::Cancelled`] the call is still in flight, and can be
    /// waited for again.
    pub fn wait(&mut self) -> Result<T> {
        loop {
            if let Some(value) = self.advance(Patience::Full)? {
                return Ok(value);
            }
        }
    }

    /// Like [`wait`](Self::wait), but gives `None` after `timeout`, with the call still in flight.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Option<T>> {
        self.advance(Instant::now().checked_add(timeout).map_or(Patience::Full, Patience::Until))
    }

    /// Drops the request with no wait. Where dropping would have waited, this aborts the group.
    pub fn abandon(mut self) {
        let _ = self.advance(Patience::Last);
    }

    /// The same request, with `change` applied to its result.
    pub fn map<U>(mut self, change: impl FnOnce(T) -> Result<U> + Send + 'static) -> Request<U>
    where
        T: 'static,
    {
        let mut change = Some(change);
        Request::new(move |patience| {
            let value = self.advance(patience)?;
            value.and_then(|value| Some(change.take()?(value))).transpose()
        })
    }

    /// This request, and then the one that `next` starts with its result.
    pub(crate) fn then<U: 'static>(
        self,
        next: impl FnOnce(T) -> Result<Request<U>> + Send + 'static,
    ) -> Request<U>
    where
        T: 'static,
    {
        let (mut first, mut second) = (self.map(next), None);
        Request::new(move |patience| {
            if second.is_none() {
                second = first.advance(patience)?;
            }
            second.as_mut().map_or(Ok(None), |second| second.advance(patience))
        })
    }

    pub(crate) fn new(step: impl FnMut(Patience) -> Result<Option<T>> + Send + 'static) -> Self {
        Self { step: Some(Box::new(step)) }
    }

    pub(crate) fn advance(&mut self, patience: Patience) -> Result<Option<T>> {
        let step =
            self.step.as_mut().ok_or_else(|| Error::invalid("this request has already ended"))?;
        let result = step(patience);
        match &result {
            Ok(None) => {}
            Err(error) if error.cause == Cause::Cancelled => {}
            _ => self.step = None,
        }
        result
    }
}

impl Request<Outcome> {
    /// The request of a node, or with no id one that has ended.
    pub(crate) fn of_node(engine: &Arc<Engine>, id: Option<RequestId>) -> Self {
        let mut ticket = Ticket { engine: engine.clone(), id, may_wait_in_drop: true };
        Self::new(move |patience| ticket.advance(patience))
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("ended", &self.step.is_none()).finish()
    }
}

impl Ticket {
    fn advance(&mut self, patience: Patience) -> Result<Option<Outcome>> {
        let Some(id) = self.id else { return Ok(Some(Outcome::default())) };
        if let Patience::Last = patience {
            self.may_wait_in_drop = false;
            return Ok(None);
        }
        let result = self.engine.lock()?.wait_for(id, patience)?;
        self.id = self.id.filter(|_| result.is_none());
        result.transpose()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some((id, Ok(mut locked))) = self.id.map(|id| (id, self.engine.lock())) {
            locked.abandon(id, self.may_wait_in_drop);
        }
    }
}

/// Lends `buffer` to a node. The closure gives it back once the request has ended with its outcome.
pub(crate) fn lend<B: AsRef<[u8]> + Send + 'static>(
    buffer: B,
    view_mut: fn(&mut B) -> &mut [u8],
) -> (Buffer, impl FnOnce(Outcome) -> Result<B> + Send + 'static) {
    let home = Arc::new(Mutex::new(None));
    let loan = Loan { buffer: Some(buffer), home: home.clone(), view_mut };
    let take_back = move |outcome| {
        drop(outcome);
        home.lock().take().ok_or_else(|| Error::new(Cause::System, "a buffer is still in use"))
    };
    (Buffer::Lent(Box::new(loan)), take_back)
}

impl<B: AsRef<[u8]> + Send> Lent for Loan<B> {
    fn bytes(&self) -> &[u8] {
        self.buffer.as_ref().map_or(&[], B::as_ref)
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        self.buffer.as_mut().map_or(&mut [], self.view_mut)
    }
}

impl<B> Drop for Loan<B> {
    fn drop(&mut self) {
        *self.home.lock() = self.buffer.take();
    }
}
