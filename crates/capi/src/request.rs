//! Calls that have been started, and are waited for later.

use std::ffi::c_int;
use std::sync::Mutex;
use std::time::Duration;

use rankwire::{Cause, Error, Request, Result};

use crate::argument::{required, write_if_wanted};
use crate::error::boundary;
use crate::handle::{self, lock};
use crate::wait::patience;

/// A call in flight, which goes on whether or not anyone waits for it.
///
/// A function whose name starts with `rankwire_i` starts the call of the same name without the
/// `i`. Its buffers are used in place, and its outputs are written by the `rankwire_wait` that sees
/// it end. Both must stay valid until then, or until the request is freed. Lists of ranks and sizes
/// are copied.
pub struct rankwire_request(Mutex<State>);

/// Advances a call for this long, or to its end, and says whether it has ended.
type Step = Box<dyn FnMut(Option<Duration>) -> Result<bool> + Send>;

enum State {
    InFlight(Step),
    Ended(Result<()>),
}

/// Waits for a request for up to `timeout_ms`, and sets `*done` (if not NULL) to whether it has
/// ended. The status is the call's own, as often as it is asked for. After RANKWIRE_CANCELLED the
/// call is still in flight.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_wait(
    request: *mut rankwire_request,
    timeout_ms: c_int,
    done: Option<&mut c_int>,
) -> c_int {
    boundary(|| {
        let has_ended = lock(&handle::get(request)?.0).advance(patience(timeout_ms)?)?;
        write_if_wanted(done, has_ended.into());
        Ok(())
    })
}

/// Frees a request, whose buffers are then the caller's again. If it is still in flight, a receive
/// is withdrawn and leaves its message for the next one, a join or a proxy call is given up, and a
/// send or a collective counts as made and finishes unseen, on a copy of its buffer. If there is no
/// room for that, this waits for the call to end.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_request_free(request: *mut rankwire_request) -> c_int {
    boundary(|| {
        // Another thread may hold the request, which must not outlast this call with the buffers.
        if let Some(request) = handle::take(request)? {
            *lock(&request.0) = State::Ended(Err(Error::invalid("the request has been freed")));
        }
        Ok(())
    })
}

impl State {
    fn advance(&mut self, patience: Option<Duration>) -> Result<bool> {
        let result = match self {
            Self::InFlight(step) => step(patience),
            Self::Ended(result) => return result.clone().map(|()| true),
        };
        match &result {
            Ok(false) => {}
            Err(error) if error.cause == Cause::Cancelled => {}
            ended => *self = Self::Ended(ended.clone().map(drop)),
        }
        result
    }
}

/// The body of a function that starts a call. Nothing is started unless `output` can take it.
pub(crate) fn start<S>(
    output: Option<&mut *mut rankwire_request>,
    start: impl FnOnce() -> Result<S>,
) -> c_int
where
    S: FnMut(Option<Duration>) -> Result<bool> + Send + 'static,
{
    boundary(|| {
        let output = required(output, "request")?;
        *output = handle::new(rankwire_request(Mutex::new(State::InFlight(Box::new(start()?)))));
        Ok(())
    })
}

/// Drives a request of a group, and gives its value to `finish`.
pub(crate) fn step<T>(
    mut request: Request<T>,
    mut finish: impl FnMut(T),
) -> impl FnMut(Option<Duration>) -> Result<bool> {
    move |patience| {
        let value = match patience {
            None => Some(request.wait()?),
            Some(Duration::ZERO) => request.test()?,
            Some(patience) => request.wait_timeout(patience)?,
        };
        Ok(value.map(&mut finish).is_some())
    }
}
