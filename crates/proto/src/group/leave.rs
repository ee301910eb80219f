//! Leaving the job, in a way that harms no call that this rank took part in.

use std::time::{Duration, Instant};

use super::calls::Calls;
use super::context::Context;
use super::delivery::{Unclaimed, explain_refusal};
use super::fault::CallFault;
use super::ids::{GroupId, PeerId, RequestId};
use super::machine::Action;
use super::net::Peer;
use super::request::{Outcome, Work};
use super::timer::Timer;
use super::timer::timeouts::*;
use crate::error::Phase;
use crate::{Cause, Error};

pub(super) struct Leave {
    request: RequestId,
    step: Step,
    /// When to go on to the next step, done or not.
    until: Option<Instant>,
    /// A group has failed, so peers may be dead or stopped, and get little time.
    is_hurried: bool,
    /// A group was still healthy, so every peer must get our goodbye.
    was_healthy: bool,
    /// The timeout or the cancel that has cut the leave short.
    cut_short_by: Option<Error>,
    failure: Option<Error>,
    has_pending_callers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
enum Step {
    /// Delivers what the groups have sent.
    Flush,
    /// Stays while other ranks may have no way to each other but through this one.
    Relay,
    /// Says goodbye on the channels outside the tree.
    Peers,
    /// The tree hears later, so it never says that we left while our messages are on their way.
    Tree,
    /// The root hears last, as it may carry the tree.
    Root,
    /// Waits until peers' hosts have our last words. A socket that is closed resets at the next byte
    /// from its peer, and drops what it still holds.
    LastWords,
    /// Waits for callers that are mid-handshake, to tell them why.
    Callers,
    Done,
}

impl Leave {
    /// Closes every group, and starts to leave.
    pub(super) fn start(cx: &mut Context, calls: &mut Calls, has_pending_callers: bool) -> Self {
        let has_failed = cx.groups().has_any_failed();
        let held: Vec<GroupId> =
            cx.groups().iter().filter(|(_, it)| it.is_held()).map(|(id, _)| id).collect();
        let was_healthy = held.iter().any(|&id| cx.groups().usable(id).is_ok());
        for id in held {
            while cx.groups().get(id).is_some_and(|group| group.is_held()) {
                // The leave waits for them all, under one deadline.
                let close = calls.close(cx, id, Unclaimed::Await);
                calls.try_abandon(cx, close).expect("a close borrows no memory");
            }
        }
        cx.groups_mut().make_final();
        // A failed join has nothing for the peers that it was still dialling.
        if cx.directory().table().is_none() {
            for peer in peers(cx, |_, channel| !channel.is_established()) {
                cx.net_mut().forget(peer);
            }
        }
        Self {
            request: cx.start(GroupId::WORLD, Work::Leave, None),
            step: Step::Flush,
            until: None,
            is_hurried: has_failed
                && calls.outgoing().is_empty()
                && !calls.deliveries().any_healthy(),
            was_healthy,
            cut_short_by: None,
            failure: None,
            has_pending_callers,
        }
    }

    pub(super) fn request(&self) -> RequestId {
        self.request
    }

    /// Whether it has said goodbye to the tree, so that it passes nothing on.
    pub(super) fn has_left_tree(&self) -> bool {
        self.step >= Step::Tree
    }

    pub(super) fn set_pending_callers(&mut self, are_pending: bool) {
        self.has_pending_callers = are_pending;
    }

    /// A rank that dials us too late must not take the end of its link for a crash.
    pub(super) fn greet(&self, cx: &mut Context, peer: PeerId) {
        if self.step >= Step::Peers && peer != PeerId::ROOT {
            cx.net_mut().say_goodbye(peer);
        }
    }

    /// A channel that had our goodbye on it has lost its route.
    pub(super) fn handle_loss(&self, cx: &mut Context, rank: u32, error: &Error) {
        if error.cause != Cause::PeerExited {
            warn_of_lost_goodbye(cx, rank, error);
        }
    }

    /// Stops waiting at `time`. It fails with `why` if something is undelivered then.
    pub(super) fn cut_short(
        &mut self,
        cx: &mut Context,
        calls: &mut Calls,
        time: Instant,
        why: Error,
    ) {
        let why = explain_refusal(cx, why);
        calls.deliveries().cut_off(cx, None, time, why.clone());
        self.is_hurried = true;
        self.cut_short_by = Some(why);
        self.wait_until(cx, time);
    }

    pub(super) fn handle_timer(&self, cx: &mut Context, calls: &Calls) {
        if self.step != Step::LastWords {
            return;
        }
        let waited = cx.now() - cx.requests().clock(self.request).started();
        for peer in self.unheard(cx, calls) {
            cx.net_mut().check_delivery(peer);
            cx.net_mut().watch(peer, waited);
        }
        cx.timers().set_after(Timer::Leave, 2 * FIRST_DELIVERY_CHECK);
    }

    /// Takes the steps that can be taken. Returns whether this rank has left.
    pub(super) fn advance(&mut self, cx: &mut Context, calls: &mut Calls) -> bool {
        while self.step != Step::Done {
            if self.is_busy(cx, calls) && self.until.is_none_or(|until| cx.now() < until) {
                if self.step == Step::Flush && self.until.is_none() && !calls.must_deliver() {
                    self.wait_until(cx, cx.now() + self.patience());
                }
                return false;
            }
            self.end_step(cx, calls);
            self.start_next_step(cx);
        }
        cx.timers().stop(Timer::Leave);
        cx.net_mut().act(Action::CloseListeners);
        cx.complete(self.request, self.failure.take().map_or(Ok(Outcome::default()), Err));
        true
    }

    fn is_busy(&self, cx: &Context, calls: &Calls) -> bool {
        let mut channels = cx.net().peers();
        match self.step {
            Step::Flush => calls.must_deliver() || cx.net().owed().next().is_some(),
            // A leaf of what is left of the tree carries nothing for anyone.
            Step::Relay => {
                !self.is_hurried
                    && cx.net().is_relay()
                    && channels.filter(|(_, it)| it.is_in_tree()).count() > 1
            }
            Step::Peers | Step::Tree | Step::Root => channels.any(|(peer, it)| {
                !it.is_open() && (peer != PeerId::ROOT || self.step == Step::Root)
            }),
            Step::LastWords => self.cut_short_by.is_none() && !self.unheard(cx, calls).is_empty(),
            Step::Callers => self.has_pending_callers || is_starved(cx),
            Step::Done => false,
        }
    }

    fn end_step(&mut self, cx: &mut Context, calls: &mut Calls) {
        match (self.step, self.cut_short_by.clone()) {
            (Step::Flush, why) => {
                let late =
                    why.filter(|_| calls.must_deliver()).map(|why| why.with_phase(Phase::Close));
                self.failure = calls.deliveries().take_unreported().or(late);
            }
            (Step::LastWords, Some(why)) if why.cause != Cause::Cancelled => {
                for peer in self.unheard(cx, calls) {
                    warn_of_lost_goodbye(
                        cx,
                        peer.rank,
                        &cx.net().trouble(peer).unwrap_or(why.clone()),
                    );
                }
            }
            _ => {}
        }
    }

    fn start_next_step(&mut self, cx: &mut Context) {
        let (step, wait) = match self.step {
            Step::Flush => (Step::Relay, None),
            Step::Relay => (Step::Peers, Some(self.patience())),
            Step::Peers => (Step::Tree, Some(self.patience())),
            Step::Tree => (Step::Root, Some(self.patience())),
            Step::Root => (Step::LastWords, None),
            // As the ranks that have been told go, those in the accept queue can be told too.
            Step::LastWords if is_starved(cx) => (Step::Callers, Some(LATECOMERS)),
            Step::LastWords => (Step::Callers, Some(PENDING_CALLERS)),
            Step::Callers | Step::Done => (Step::Done, None),
        };
        cx.net().trace(format_args!("is leaving: {step:?}"));
        self.step = step;
        self.until = wait.map(|wait| cx.now() + wait);
        cx.timers().set_after(Timer::Leave, wait.unwrap_or_default());
        let is_due = |cx: &Context, peer: PeerId, channel: Peer| match step {
            // A channel that carries others must carry their goodbyes first.
            Step::Peers => {
                peer != PeerId::ROOT
                    && !channel.is_in_tree()
                    && cx.net().next_hop(peer) != Some(peer)
            }
            Step::Tree => peer != PeerId::ROOT,
            _ => step == Step::Root,
        };
        if (Step::Peers..=Step::Root).contains(&step) {
            for peer in peers(cx, |peer, channel| is_due(cx, peer, channel)) {
                cx.net_mut().say_goodbye(peer);
            }
        }
    }

    /// The ranks whose hosts lack our goodbye or, if the last group has failed, the word that we have
    /// closed the healthy ones.
    fn unheard(&self, cx: &Context, calls: &Calls) -> Vec<PeerId> {
        peers(cx, |peer, channel| {
            // A relayed channel has ended with the tree.
            let is_direct =
                cx.directory().holds(peer) && !channel.is_local() && channel.relay().is_none();
            is_direct
                && if self.was_healthy {
                    !channel.has_delivered_all()
                } else {
                    calls.is_leave_on_its_way(cx, peer.rank)
                }
        })
    }

    fn wait_until(&mut self, cx: &mut Context, time: Instant) {
        self.until = Some(time);
        cx.timers().set(Timer::Leave, time);
    }

    fn patience(&self) -> Duration {
        if self.is_hurried { HURRY } else { DRAIN }
    }
}

fn peers(cx: &Context, wanted: impl Fn(PeerId, Peer) -> bool) -> Vec<PeerId> {
    cx.net()
        .peers()
        .filter(|&(peer, channel)| wanted(peer, channel))
        .map(|(peer, _)| peer)
        .collect()
}

/// The groups' own bytes have been seen to by now, so this fails no close.
fn warn_of_lost_goodbye(cx: &mut Context, rank: u32, why: &Error) {
    let error = cx.error(CallFault::NotDelivered { why, ranks: &[rank].into_iter().collect() });
    cx.net_mut().act(Action::Warn(error));
}

/// Whether the join has failed because this rank had no descriptor for its callers.
fn is_starved(cx: &Context) -> bool {
    cx.groups()
        .world_failure()
        .is_some_and(|it| it.cause == Cause::FdsExhausted && it.ranks.contains(cx.rank()))
}
