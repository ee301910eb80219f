//! Runs the handler: contains its panics, and times its polls.

use std::any::Any;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use rankwire_proto::proxy::{Host, Outcome, Refusal, Request};
use rankwire_proto::{Error, log, printable};

use super::Control;
use crate::handler::ClientRef;
use crate::{Call, Handle, Handler, Op, Peer, Reason, Release, Step};

/// The longest pause between two polls of a call.
pub(super) const SLOWEST_POLL: Duration = Duration::from_millis(20);

/// The handler, and what it has left for later.
pub(super) struct Dispatcher<H> {
    pub(super) handler: H,
    pub(super) control: Control,
    /// When to poll which client's call.
    polls: BinaryHeap<Reverse<(Instant, u64, u64)>>,
    /// How many releases are not over yet.
    pub(super) releasing: usize,
    failed_posts: u64,
}

/// A dispatcher at work for one client.
pub(super) struct Dispatch<'a, H> {
    dispatcher: &'a mut Dispatcher<H>,
    key: u64,
    peer: Peer,
}

impl<H> Dispatcher<H> {
    pub(super) fn new(handler: H, control: Control) -> Self {
        Self { handler, control, polls: BinaryHeap::new(), releasing: 0, failed_posts: 0 }
    }

    pub(super) fn for_client(&mut self, key: u64, peer: Peer) -> Dispatch<'_, H> {
        Dispatch { dispatcher: self, key, peer }
    }

    pub(super) fn poll_after(&mut self, pause: Duration, key: u64, ticket: u64) {
        self.polls.push(Reverse((Instant::now() + pause, key, ticket)));
    }

    pub(super) fn next_poll(&self) -> Option<Instant> {
        self.polls.peek().map(|Reverse((at, ..))| *at)
    }

    /// The client and the ticket of a call that is due.
    pub(super) fn take_due(&mut self, now: Instant) -> Option<(u64, u64)> {
        self.next_poll().filter(|at| *at <= now)?;
        self.polls.pop().map(|Reverse((_, key, ticket))| (key, ticket))
    }
}

impl<H: Handler> Host for Dispatch<'_, H> {
    type State = H::State;
    type Fd = OwnedFd;

    fn call(&mut self, state: &mut H::State, request: &mut Request<OwnedFd>) -> Outcome<OwnedFd> {
        let Dispatcher { handler, control, .. } = self.dispatcher;
        let client = &ClientRef { control, key: self.key, peer: self.peer };
        let mut call = Call { request, client, has_responder: false };
        let step = contain(|| handler.call(state, &mut call).map_err(|error| error.to_string()));
        match step.flatten() {
            Ok(Step::Done(reply)) => Outcome::Done(Ok((reply.bytes, reply.fds))),
            Ok(Step::Again) => {
                // The pause stays near an eighth of the time that the call has taken so far.
                let millis = if request.polls < 2 { 0 } else { 1 << (request.polls / 8).min(5) };
                let pause = Duration::from_millis(millis).min(SLOWEST_POLL);
                self.dispatcher.poll_after(pause, self.key, request.ticket);
                Outcome::Again
            }
            Ok(Step::Later) if call.has_responder || call.polls() > 0 => Outcome::Later,
            Ok(Step::Later) => {
                Outcome::Done(Err("the handler put the call off and took no responder".into()))
            }
            Err(text) => Outcome::Done(Err(text)),
        }
    }

    fn withdraw(&mut self, state: &mut H::State, ticket: u64) -> bool {
        let is_in_time = !self.dispatcher.control.holds_answer(ticket);
        if is_in_time {
            contain_and_log(|| self.dispatcher.handler.withdraw(state, ticket));
        }
        is_in_time
    }

    fn release(&mut self, state: H::State, handle: Handle, reason: &Reason) {
        self.dispatcher.releasing += 1;
        let (control, reason) = (self.dispatcher.control.clone(), reason.clone());
        let release = Release { control, key: self.key, peer: self.peer, handle, reason };
        contain_and_log(|| self.dispatcher.handler.release(state, release));
    }

    fn post_refused(&mut self, state: &mut H::State, op: Op, refusal: &Refusal) {
        let error = Error::new(refusal.cause, &refusal.text);
        contain_and_log(|| self.dispatcher.handler.post_refused(state, op, error));
    }

    fn post_failed(&mut self, op: Op, refusal: &Refusal) {
        self.dispatcher.failed_posts += 1;
        let (count, peer) = (self.dispatcher.failed_posts, self.peer.id);
        if count.is_power_of_two() {
            let text = printable(&refusal.text);
            log::warn!("{op}, posted by proxy client {peer}, failed ({count} so far): {text}");
        }
    }
}

fn contain<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic: Box<dyn Any + Send>| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        format!("the handler panicked: {}", text.unwrap_or("no message"))
    })
}

fn contain_and_log(work: impl FnOnce()) {
    if let Err(text) = contain(work) {
        tracing::error!("{}", printable(&text));
    }
}
