//! Long waits: watching their peers, warning about them, and ending them at the deadline.
//!
//! A request's timer calls [`Stalls::check`]. At the deadline that starts an inquiry, whose answer
//! becomes the error with which the request times out.

mod inquiry;
mod ledger;
mod watch;

use std::time::Instant;

use self::inquiry::Inquiries;
use self::watch::{TreeWatches, handle_watch};
use super::calls::Calls;
use super::context::{Context, Event};
use super::ids::RequestId;
use super::request::{Due, Work};
use super::timer::timeouts::WARNING_GAP;
use super::wire::{StallMessage, Topic};
use crate::Error;

#[derive(Default)]
pub(super) struct Stalls {
    watches: TreeWatches,
    inquiries: Inquiries,
    /// No long wait is warned of before this.
    next_warning: Option<Instant>,
}

impl Stalls {
    /// Checks on a pending request whose timer has fired.
    pub(super) fn check(&mut self, cx: &mut Context, calls: &mut Calls, id: RequestId) {
        if let Work::Send { offer, .. } = cx.requests().work(id) {
            calls.outgoing().buffer_if_cheap(cx, offer);
        }
        let now = cx.now();
        if !cx.requests().is_pending(id) {
            return;
        }
        let Some(attended) = cx.requests().clock(id).attended_for(now) else { return };
        let due = cx.requests_mut().clock_mut(id).due(now);
        cx.schedule_check(id);
        if let Work::Connect { ticket, .. } = cx.requests().work(id) {
            if let (Due::Deadline, Some(error)) = (due, cx.net().connect_diagnosis(ticket)) {
                self.inquiries.note_block(&error, now);
                cx.raise(Event::TimedOut { request: id, serial: cx.requests().serial(id), error });
            }
            return;
        }
        self.watches.watch_peers(cx, calls, id, attended);
        match due {
            _ if !cx.requests().is_pending(id) => {}
            Due::Warning if self.next_warning.is_none_or(|next| next <= now) => {
                self.next_warning = Some(now + WARNING_GAP);
                self.inquiries.start(cx, calls, id, false);
            }
            Due::Deadline => self.inquiries.start(cx, calls, id, true),
            Due::Nothing | Due::Warning => {}
        }
    }

    /// This rank's caller has just stopped waiting because of `error`, which explains it to others.
    pub(super) fn note_block(&mut self, error: &Error, now: Instant) {
        self.inquiries.note_block(error, now);
    }

    /// Stops waiting for the answers that are overdue, or that ranks which have gone owe.
    pub(super) fn expire(&mut self, cx: &mut Context, calls: &Calls) {
        self.inquiries.expire(cx, calls);
    }

    pub(super) fn handle_message(
        &mut self,
        cx: &mut Context,
        calls: &mut Calls,
        from: u32,
        message: StallMessage,
    ) {
        match message {
            StallMessage::Watch { group, ancestors } => {
                handle_watch(cx, calls, from, group, &ancestors)
            }
            StallMessage::WatchAll { group, ancestors } => {
                self.watches.handle_watch_all(cx, calls, from, group, &ancestors)
            }
            StallMessage::Inquire(question) => {
                if let Topic::Call { group, .. } = question.topic {
                    handle_watch(cx, calls, from, group, &[]);
                }
                self.inquiries.handle_question(cx, calls, from, question);
            }
            StallMessage::Heard => self.inquiries.handle_heard(from, cx.now()),
            StallMessage::Reply(question, blame) => {
                self.inquiries.handle_reply(cx, calls, (from, question), *blame)
            }
        }
    }
}
