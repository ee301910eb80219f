//! How a join that cannot finish ends, with one cause on every rank.
//!
//! Only the top knows who is missing. So a rank at its deadline asks its parent for the verdict, and
//! blames that parent only if it does not answer.

use std::time::Duration;

use super::Tree;
use super::roll_call::{OnComplete, RollCall};
use crate::error::Party;
use crate::group::context::Context;
use crate::group::fault::JoinFault;
use crate::group::ids::{GroupId, PeerId, RequestId};
use crate::group::machine::Action;
use crate::group::timer::Timer;
use crate::group::timer::timeouts::{ACKNOWLEDGE, ANSWER};
use crate::group::wire::JoinMessage;
use crate::{Cause, Error, RankSet};

pub(super) struct Verdicts {
    request: RequestId,
    /// A failure that waits a moment for a better explanation.
    pending: Option<Error>,
    /// That failure is our parent's silence.
    awaits_parent: bool,
    roll_call: Option<RollCall>,
    /// Who was missing, or silent, when the top last said.
    missing: RankSet,
}

impl Verdicts {
    pub(super) fn new(request: RequestId) -> Self {
        Self {
            request,
            pending: None,
            awaits_parent: false,
            roll_call: None,
            missing: RankSet::default(),
        }
    }

    pub(super) fn missing(&self) -> &RankSet {
        &self.missing
    }

    pub(super) fn waited(&self, cx: &Context) -> Duration {
        cx.now() - cx.requests().clock(self.request).started()
    }

    /// The join has been long. Those that have a parent hear from the top why.
    pub(super) fn warn(&mut self, cx: &mut Context, tree: &Tree) {
        if tree.uplink.parent().is_none() {
            self.diagnose(cx, tree, OnComplete::Warn);
        }
    }

    /// This rank, or one below it, is at its deadline.
    pub(super) fn handle_overdue(&mut self, cx: &mut Context, tree: &Tree) {
        let established = cx.net().peers().filter(|(_, channel)| channel.is_established());
        let trouble =
            established.filter(|(_, it)| it.is_open()).find_map(|(peer, _)| cx.net().trouble(peer));
        if let Some(trouble) = trouble {
            return cx.fail(GroupId::WORLD, trouble);
        }
        let Some(parent) = tree.uplink.parent() else {
            return self.diagnose(cx, tree, OnComplete::Fail);
        };
        if self.pending.is_none() {
            cx.net_mut().send(parent, JoinMessage::Overdue);
            self.fail_after(cx, ACKNOWLEDGE, self.unanswered(cx, cx.directory().party_of(parent)));
            self.awaits_parent = true;
        }
    }

    pub(super) fn handle_parent_heard(&self, cx: &mut Context) {
        if self.awaits_parent {
            cx.timers().set_after(Timer::JoinVerdict, ANSWER);
        }
    }

    pub(super) fn pass_warning(&mut self, cx: &mut Context, tree: &Tree, warning: Error) {
        if matches!(warning.cause, Cause::MissingRanks | Cause::PeerStalled) {
            self.missing = warning.ranks.clone();
        }
        for &child in &tree.children {
            cx.net_mut().send(child, JoinMessage::Warning(warning.clone()));
        }
        cx.net_mut().act(Action::LongWait(warning));
    }

    pub(super) fn call_roll(
        &mut self,
        cx: &mut Context,
        tree: &Tree,
        level: u8,
        on_complete: OnComplete,
    ) {
        match &mut self.roll_call {
            Some(running) if running.on_complete != OnComplete::Answer => {
                running.on_complete = if on_complete > running.on_complete {
                    on_complete
                } else {
                    running.on_complete
                };
            }
            _ => {
                self.roll_call = Some(RollCall::start(cx, &tree.leaders_below, level, on_complete))
            }
        }
    }

    pub(super) fn handle_present(
        &mut self,
        cx: &mut Context,
        from: PeerId,
        silence: Option<Error>,
    ) {
        if let Some(roll_call) = &mut self.roll_call {
            roll_call.handle_answer(cx, from, silence);
        }
    }

    pub(super) fn end_roll_call(&mut self, cx: &mut Context, tree: &Tree) {
        let Some(RollCall { on_complete, unanswered, silence, .. }) = self.roll_call.take() else {
            return;
        };
        let own = unanswered.first().map(|&leader| {
            cx.net()
                .trouble(leader)
                .unwrap_or_else(|| self.unanswered(cx, cx.directory().party_of(leader)))
        });
        let silence = own.or(silence);
        if let Some(parent) = tree.uplink.parent() {
            return cx.net_mut().send(parent, JoinMessage::Present(silence));
        }
        // Ranks may have come in the meantime.
        let Some(top) = tree.top.as_ref().filter(|top| !top.is_full()) else {
            return self.diagnose(cx, tree, on_complete);
        };
        let (missing, _) = top.diagnose(cx, self.waited(cx));
        let verdict = match silence {
            Some(silence) => silence
                .with_note("it has joined, and other ranks may be joining through it")
                .with_note(&missing.summary),
            None => missing,
        };
        self.give(cx, tree, verdict, on_complete);
    }

    pub(super) fn fail_after(&mut self, cx: &mut Context, wait: Duration, error: Error) {
        self.pending = Some(error);
        self.awaits_parent = false;
        cx.timers().set_after(Timer::JoinVerdict, wait);
    }

    pub(super) fn give_pending(&mut self, cx: &mut Context) {
        if let Some(error) = self.pending.take() {
            cx.fail(GroupId::WORLD, error);
        }
    }

    /// Finds what holds up the join of a rank that has no parent to ask.
    fn diagnose(&mut self, cx: &mut Context, tree: &Tree, on_complete: OnComplete) {
        let verdict = match tree.top.as_ref().filter(|top| !top.is_full()) {
            Some(top) => match top.diagnose(cx, self.waited(cx)) {
                (missing, Some(straggler)) => straggler.clone().with_note(&missing.summary),
                (_, None) => return self.call_roll(cx, tree, 0, on_complete),
            },
            None => {
                let (peer, trouble) = tree.uplink.blocked_on(cx);
                trouble.unwrap_or_else(|| self.unanswered(cx, peer))
            }
        };
        self.give(cx, tree, verdict, on_complete);
    }

    fn give(&mut self, cx: &mut Context, tree: &Tree, verdict: Error, on_complete: OnComplete) {
        let awaits_root = tree.top.as_ref().is_some_and(|top| top.is_full());
        match (on_complete, awaits_root) {
            (OnComplete::Answer | OnComplete::Warn, _) => self.pass_warning(cx, tree, verdict),
            (OnComplete::Fail, false) => cx.fail(GroupId::WORLD, verdict),
            // The last rank may have come just now, and left the root no time to close.
            (OnComplete::Fail, true) if self.pending.is_none() => {
                self.fail_after(cx, ACKNOWLEDGE, verdict)
            }
            (OnComplete::Fail, true) => {}
        }
    }

    fn unanswered(&self, cx: &Context, peer: Party) -> Error {
        cx.error(JoinFault::Unanswered { peer, waited: self.waited(cx) })
    }
}
