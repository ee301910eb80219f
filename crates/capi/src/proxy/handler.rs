//! A handler that is written in C.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use rankwire::proxy::{
    Call, Handler, HandlerError, MAX_MESSAGE, Message, Reason, Release, Responder, Step,
};
use rankwire::socket::memory;
use rankwire::{Cause, Error, Result};

use super::rankwire_payload;
use crate::argument::{self, Context, required};
use crate::diagnosis::{Exported, c_text, rankwire_diagnosis};
use crate::error::boundary;
use crate::handle::{self, Slot};
use crate::socket::copy;

/// From a handler's `call`: not done yet, so call again shortly, in the end every 20 ms.
/// It is neither -1 nor an errno, which a handler may well return for a failure.
pub const RANKWIRE_AGAIN: c_int = 1000;
/// From a handler's `release`: it goes on until `rankwire_release_finish`.
pub const RANKWIRE_LATER: c_int = 1001;

/// A release's reason: the client closed the connection.
pub const RANKWIRE_RELEASE_CLOSED: c_int = 0;
/// A release's reason: its init failed or was withdrawn, so the client never had it.
pub const RANKWIRE_RELEASE_INIT_FAILED: c_int = 1;
/// A release's reason: the client left without closing it.
pub const RANKWIRE_RELEASE_CLIENT_LEFT: c_int = 2;
/// A release's reason: the client died, or its link broke.
pub const RANKWIRE_RELEASE_CLIENT_LOST: c_int = 3;
/// A release's reason: the proxy was stopped.
pub const RANKWIRE_RELEASE_STOPPED: c_int = 4;
/// A release's reason: the proxy was aborted.
pub const RANKWIRE_RELEASE_ABORTED: c_int = 5;

/// A call that a handler is working on. It lasts until the handler returns.
#[repr(C)]
pub struct rankwire_call {
    /// What is asked for.
    pub op: u32,
    /// How often the handler has returned RANKWIRE_AGAIN for it.
    pub polls: u32,
    /// Tells this call from all others of the proxy.
    pub id: u64,
    /// The logical connection.
    pub connection: u64,
    /// Who is calling. In a group, it is the rank that the caller joined as.
    pub peer: u64,
    /// 1 if descriptors can pass to and from it.
    pub passes_fds: c_int,
    /// What the caller sent.
    pub payload: rankwire_payload,
}

/// Finishes a call later, from any thread.
pub struct rankwire_responder(Slot<Responder>);

/// A release that a handler has put off.
pub struct rankwire_release(#[expect(dead_code, reason = "dropping it ends the release")] Release);

/// The end of a logical connection. It lasts until the handler returns.
#[repr(C)]
pub struct rankwire_release_info {
    /// One of RANKWIRE_RELEASE_.
    pub reason: c_int,
    /// The reason in words.
    pub text: *const c_char,
    /// For RANKWIRE_RELEASE_CLIENT_LOST, how. Otherwise NULL.
    pub failure: *const rankwire_diagnosis,
    /// The logical connection.
    pub connection: u64,
    /// Whose it was.
    pub peer: u64,
    /// The handle to keep, if the handler returns RANKWIRE_LATER.
    pub release: *mut rankwire_release,
}

/// Does a proxy's work. Its functions run one at a time, on the thread that drives the proxy. They
/// must not block, nor drive, stop, abort or free that proxy.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rankwire_handler {
    /// The first argument of each function.
    pub context: *mut c_void,
    /// Handles a call. `*state` is the handler's own for that logical connection, and is NULL before
    /// its init. Answer with one of the `rankwire_call_` functions, and return its status; 0 with no
    /// answer is an empty reply. Or return RANKWIRE_AGAIN. Any other value fails the call.
    pub call: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            state: *mut *mut c_void,
            call: *const rankwire_call,
        ) -> c_int,
    >,
    /// May be NULL. Learns that the caller has given up the unfinished call with this `id`.
    pub withdraw: Option<unsafe extern "C" fn(context: *mut c_void, state: *mut c_void, id: u64)>,
    /// May be NULL. Ends a connection, exactly once for each init that `call` has seen, even one
    /// that failed. Return 0, or RANKWIRE_LATER: the client's close and the proxy's stop then wait.
    pub release: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            state: *mut c_void,
            info: *const rankwire_release_info,
        ) -> c_int,
    >,
}

/// Inside a handler: answers `call` with a copy of `payload`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_call_reply(
    call: *const rankwire_call,
    payload: Option<&rankwire_payload>,
) -> c_int {
    // SAFETY: the caller lends the payload.
    answer(call, |_| Ok(Ok(Step::Done(unsafe { message(payload) }?))))
}

/// Inside a handler: fails `call`. Its caller gets RANKWIRE_REMOTE_ERROR, with `reason`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_call_fail(
    call: *const rankwire_call,
    reason: *const c_char,
) -> c_int {
    // SAFETY: the caller passes a C string.
    answer(call, |_| Ok(Err(unsafe { argument::reason(reason) }.into())))
}

/// Inside a handler: leaves `call` to a responder, which must be used once, even if the call is
/// withdrawn or the proxy has gone.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_call_defer(
    call: *const rankwire_call,
    responder: Option<&mut *mut rankwire_responder>,
) -> c_int {
    answer(call, |call| {
        let responder = required(responder, "responder")?;
        *responder = handle::new(rankwire_responder(Slot::new(call.responder())));
        Ok(Ok(Step::Later))
    })
}

/// Answers the call with a copy of `payload`, and on success frees the responder.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_responder_reply(
    responder: *mut rankwire_responder,
    payload: Option<&rankwire_payload>,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller lends the payload.
        let reply = unsafe { message(payload) }?;
        handle::consume(responder)?.0.take().map(|responder| responder.reply(reply))
    })
}

/// Fails the call with RANKWIRE_REMOTE_ERROR and `reason`, and frees the responder.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_responder_fail(
    responder: *mut rankwire_responder,
    reason: *const c_char,
) -> c_int {
    boundary(|| {
        // SAFETY: the caller passes a C string.
        let reason = unsafe { argument::reason(reason) };
        handle::consume(responder)?.0.take().map(|responder| responder.fail(reason))
    })
}

/// Ends a release that was put off, from any thread, and frees its handle.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_release_finish(release: *mut rankwire_release) -> c_int {
    handle::free(release)
}

pub(super) struct Foreign(rankwire_handler);

// SAFETY: the header says that a handler runs on the thread that drives the proxy.
unsafe impl Send for Foreign {}

type Answer = std::result::Result<Step, HandlerError>;

/// The call that a handler on this thread is in.
struct Current {
    view: *const rankwire_call,
    /// A `Call`.
    call: *mut (),
    answer: Option<Answer>,
}

thread_local! {
    static CURRENT: Cell<*mut Current> = const { Cell::new(null_mut()) };
}

impl Foreign {
    /// # Safety
    /// The handler's functions may be called with its context while this lives.
    pub(super) unsafe fn new(handler: rankwire_handler) -> Result<Self> {
        required(handler.call, "handler->call").map(|_| Self(handler))
    }
}

impl Handler for Foreign {
    type State = Context;

    fn call(&mut self, state: &mut Context, call: &mut Call) -> Answer {
        let function = required(self.0.call, "handler->call")?;
        let fds: Vec<c_int> = call.fds().iter().map(AsRawFd::as_raw_fd).collect();
        let (data, bytes) = (call.bytes().as_ptr().cast(), call.bytes().len());
        let view = rankwire_call {
            op: call.op().0,
            polls: call.polls(),
            id: call.id(),
            connection: call.handle().0,
            peer: call.peer().id,
            passes_fds: call.peer().passes_fds.into(),
            payload: rankwire_payload { data, bytes, fds: fds.as_ptr(), nfds: fds.len() },
        };
        let mut current =
            Current { view: &view, call: std::ptr::from_mut(call).cast(), answer: None };
        // A handler may drive another proxy, whose handler then runs inside it.
        let (outer, mut own) = (CURRENT.replace(&raw mut current), state.get());
        // SAFETY: the contract of `new`.
        let status = unsafe { function(self.0.context, &mut own, &view) };
        CURRENT.set(outer);
        *state = Context::new(own);
        match (status, current.answer) {
            (0, None) => Ok(Step::Done(Message::default())),
            (RANKWIRE_AGAIN, None) => Ok(Step::Again),
            (0, Some(answer)) | (_, Some(answer @ Err(_))) => answer,
            _ => Err(format!("the handler returned {status}").into()),
        }
    }

    fn withdraw(&mut self, state: &mut Context, id: u64) {
        if let Some(function) = self.0.withdraw {
            // SAFETY: the contract of `new`.
            unsafe { function(self.0.context, state.get(), id) }
        }
    }

    fn release(&mut self, state: Context, release: Release) {
        let Some(function) = self.0.release else { return };
        let (reason, failure) = match release.reason() {
            Reason::Closed => (RANKWIRE_RELEASE_CLOSED, None),
            Reason::InitFailed => (RANKWIRE_RELEASE_INIT_FAILED, None),
            Reason::ClientLeft => (RANKWIRE_RELEASE_CLIENT_LEFT, None),
            Reason::ClientLost(error) => (RANKWIRE_RELEASE_CLIENT_LOST, Some(Exported::new(error))),
            Reason::Stopped => (RANKWIRE_RELEASE_STOPPED, None),
            _ => (RANKWIRE_RELEASE_ABORTED, None),
        };
        let text = c_text(&release.reason().to_string());
        let info = rankwire_release_info {
            reason,
            text: text.as_ptr(),
            failure: failure.as_ref().map_or(std::ptr::null(), |failure| &failure.view),
            connection: release.handle().0,
            peer: release.peer().id,
            release: handle::new(rankwire_release(release)),
        };
        // SAFETY: the contract of `new`.
        if unsafe { function(self.0.context, state.get(), &info) } != RANKWIRE_LATER {
            drop(handle::take(info.release));
        }
    }
}

fn answer(view: *const rankwire_call, answer: impl FnOnce(&mut Call) -> Result<Answer>) -> c_int {
    boundary(|| {
        // SAFETY: it is set only while `Foreign::call`, which owns it and does not touch it, is
        // further up this thread's stack.
        let current = unsafe { CURRENT.get().as_mut() }.filter(|current| current.view == view);
        let current =
            current.ok_or_else(|| Error::invalid("no handler on this thread is in that call"))?;
        if current.answer.is_some() {
            return Err(Error::invalid("the call has been answered already"));
        }
        // SAFETY: as above.
        current.answer = Some(answer(unsafe { &mut *current.call.cast() })?);
        Ok(())
    })
}

/// # Safety
/// The payload's pointers are as the header says.
unsafe fn message(payload: Option<&rankwire_payload>) -> Result<Message> {
    // SAFETY: this function's contract.
    let (bytes, fds) = unsafe { required(payload, "payload")?.read() }?;
    if bytes.len() > MAX_MESSAGE {
        let summary =
            format!("the reply has {} bytes, and the limit is {MAX_MESSAGE}", bytes.len());
        return Err(Error::new(Cause::LimitExceeded, summary));
    }
    fds.into_iter().try_fold(Message::from(memory::copy_of(bytes)?), |message, fd| {
        Ok(message.with_fd(copy(fd)?))
    })
}
