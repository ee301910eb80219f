//! Finds who holds up a wait, by passing the question along the ranks that wait in turn.

use std::time::Instant;

use super::ledger::{Asker, Ledger, Query};
use crate::group::calls::Calls;
use crate::group::context::{Context, Event};
use crate::group::fault::CallFault;
use crate::group::ids::{GroupId, PeerId, RequestId};
use crate::group::machine::Action;
use crate::group::request::Work;
use crate::group::timer::Timer;
use crate::group::timer::timeouts::{ACKNOWLEDGE, ANSWER, FRESH_ANSWER, LINK_CHECK};
use crate::group::wire::{Blame, Call, CallKind, Question, StallMessage, Topic};
use crate::{Error, RankSet};

/// How many calls deep a chain of waits is followed. It ends the chase around a deadlock.
const DEPTH: u8 = 8;

#[derive(Default)]
pub(super) struct Inquiries {
    ledger: Ledger,
    /// What this rank was last blocked on until it gave up, and when.
    last_block: Option<Box<(Instant, Error)>>,
}

/// An answer that is being put together: what we know, and whom we must ask for the rest.
#[derive(Default)]
struct Draft {
    needs: Vec<Query>,
    blame: Blame,
}

impl Inquiries {
    /// Deadlines come together, so for a moment ranks that wait for this one are told why it failed.
    pub(super) fn note_block(&mut self, error: &Error, now: Instant) {
        self.last_block = Some(Box::new((now, error.clone())));
    }

    /// Asks who holds up one of our own requests.
    pub(super) fn start(&mut self, cx: &mut Context, calls: &Calls, id: RequestId, is_final: bool) {
        let asker = Asker::Request { id, serial: cx.requests().serial(id), is_final };
        let needs = queries(cx, calls, id, DEPTH);
        self.open(cx, calls, asker, Draft { needs, ..Draft::default() });
    }

    pub(super) fn handle_question(
        &mut self,
        cx: &mut Context,
        calls: &Calls,
        from: u32,
        question: Question,
    ) {
        let (mut draft, depth) = (Draft::default(), question.depth.min(DEPTH));
        match question.topic {
            Topic::Call { group, number, call } => {
                let queue = calls.collectives().queue(group);
                if let (Some(queue), Some(theirs)) = (queue, call)
                    && queue.call(number).is_some_and(|ours| ours != theirs)
                {
                    return queue.fail_on_mismatch(cx, number, from, theirs);
                }
                draft = self.explain_call(cx, calls, from, (group, number, call), depth);
            }
            Topic::Message => self.explain_self(cx, calls, &mut draft, depth),
            Topic::Anyone(group)
                if cx.groups().is_final() || cx.groups().closed(group).is_some() =>
            {
                draft.blame.left.insert(cx.rank());
            }
            // It goes on to the rest of the group, and we own up to what we cannot deliver.
            Topic::Anyone(group) => {
                let beyond = cx.groups().neighbours(group);
                draft.needs = beyond
                    .iter()
                    .filter(|&&peer| peer != from)
                    .map(|&peer| (peer, question))
                    .collect();
                draft.blame.trouble = cx.net().owed().find_map(|peer| cx.net().trouble(peer));
                self.explain_self(cx, calls, &mut draft, depth);
            }
            Topic::Route(target) => {
                if let Some(hop) =
                    cx.directory().peer_id(target).and_then(|peer| cx.net().next_hop(peer))
                {
                    cx.net_mut().watch(hop, LINK_CHECK);
                    draft.needs.push((hop.rank, question));
                }
            }
        }
        if !self.ledger.is_full() {
            cx.tell(from, StallMessage::Heard);
            self.open(cx, calls, Asker::Peer(from, question), draft);
        }
    }

    pub(super) fn handle_heard(&mut self, from: u32, now: Instant) {
        self.ledger.note_heard(from, now);
    }

    pub(super) fn handle_reply(
        &mut self,
        cx: &mut Context,
        calls: &Calls,
        query: Query,
        blame: Blame,
    ) {
        let now = cx.now();
        self.ledger.answer(query, blame, now);
        cx.timers().set_by(Timer::Inquiries, now + FRESH_ANSWER);
        self.conclude(cx, calls);
    }

    /// Answers for the peers that have gone, or have not answered in time.
    pub(super) fn expire(&mut self, cx: &mut Context, calls: &Calls) {
        let now = cx.now();
        for (query @ (peer, question), is_heard, is_due) in self.ledger.unanswered(now) {
            let (ranks, mut blame): (RankSet, _) = ([peer].into_iter().collect(), Blame::default());
            if cx.departures().is_gone(peer) {
                blame.left = ranks;
            } else if !is_due {
                continue;
            } else if is_heard {
                blame.waiting = ranks;
            // Behind a relay, the question about the route finds who is silent.
            } else if relay_of(cx, peer).is_none() || matches!(question.topic, Topic::Route(_)) {
                blame.silent = ranks;
                blame.trouble =
                    cx.directory().peer_id(peer).and_then(|peer| cx.net().trouble(peer));
            }
            self.ledger.answer(query, blame, now);
        }
        if let Some(next) = self.ledger.drop_stale(now) {
            cx.timers().set(Timer::Inquiries, next);
        }
        self.conclude(cx, calls);
    }

    /// Says why this rank has not done its part in a collective.
    fn explain_call(
        &self,
        cx: &Context,
        calls: &Calls,
        from: u32,
        (group, number, call): (GroupId, u64, Option<Call>),
        depth: u8,
    ) -> Draft {
        let (mut draft, queue) = (Draft::default(), calls.collectives().queue(group));
        match queue.and_then(|queue| queue.running()) {
            Some((request, running, true)) if running == number => {
                draft.needs = queries(cx, calls, request, depth);
                draft.needs.retain(|&(peer, _)| peer != from);
            }
            Some((request, running, _)) if running <= number && depth > 0 => {
                draft.needs = queries(cx, calls, request, depth - 1);
            }
            Some((_, running, _)) if running <= number => {}
            _ if queue.is_some_and(|queue| queue.has_made(number)) => {}
            // We have done our part, or it no longer matters: the failure is on its way to the asker.
            _ if cx.groups().failure(group).is_some() && self.recent_block(cx.now()).is_none() => {}
            _ => {
                // Ranks beyond us may be missing too. Those that have sent their share are not.
                if call.is_none_or(|call| call.kind != CallKind::Broadcast) {
                    let is_unheard = |&&peer: &&u32| {
                        peer != from && !queue.is_some_and(|it| it.has_early_frame(number, peer))
                    };
                    let question =
                        Question { topic: Topic::Call { group, number, call: None }, depth };
                    draft.needs = cx
                        .groups()
                        .neighbours(group)
                        .iter()
                        .filter(is_unheard)
                        .map(|&peer| (peer, question))
                        .collect();
                }
                self.explain_self(cx, calls, &mut draft, depth);
            }
        }
        draft
    }

    /// Says what keeps this rank from doing what the asker waits for.
    fn explain_self(&self, cx: &Context, calls: &Calls, draft: &mut Draft, depth: u8) {
        let Some(request) = cx.requests().oldest_blocking() else {
            match self.recent_block(cx.now()) {
                Some(block) => draft.blame.trouble = Some(block),
                None => draft.blame.idle.insert(cx.rank()),
            }
            return;
        };
        draft.blame.waiting.insert(cx.rank());
        if let Work::Connect { ticket, .. } = cx.requests().work(request) {
            draft.blame.trouble = cx.net().connect_trouble(ticket);
        } else if depth > 0 {
            draft.needs.extend(queries(cx, calls, request, depth - 1));
        }
    }

    fn recent_block(&self, now: Instant) -> Option<Error> {
        let (at, error) = self.last_block.as_deref()?;
        (now < *at + ANSWER).then(|| error.clone())
    }

    fn open(
        &mut self,
        cx: &mut Context,
        calls: &Calls,
        asker: Asker,
        Draft { mut needs, blame }: Draft,
    ) {
        let routes =
            needs.iter().filter(|(_, question)| !matches!(question.topic, Topic::Route(_)));
        let routes = routes.filter_map(|&(peer, _)| {
            Some((relay_of(cx, peer)?, Question { topic: Topic::Route(peer), depth: 0 }))
        });
        needs.extend(routes.collect::<Vec<_>>());
        let now = cx.now();
        for (peer, question) in self.ledger.open(asker, needs, blame, now) {
            cx.tell(peer, StallMessage::Inquire(question));
            let wait = if cx.departures().is_gone(peer) { now } else { now + ACKNOWLEDGE };
            cx.timers().set_by(Timer::Inquiries, wait);
        }
        self.conclude(cx, calls);
    }

    fn conclude(&mut self, cx: &mut Context, calls: &Calls) {
        while let Some((asker, mut blame)) = self.ledger.pop_finished() {
            match asker {
                Asker::Peer(peer, question) => {
                    // Our own call may have timed out while we asked, and its ranks then blame
                    // nobody. Without its error, the peer would take us for part of a deadlock.
                    if blame.waiting.contains(cx.rank()) && !blame.has_culprit() {
                        blame.trouble = self.recent_block(cx.now());
                    }
                    cx.tell(peer, StallMessage::Reply(question, Box::new(blame)));
                }
                Asker::Request { id, serial, is_final } => {
                    if !cx.requests().is_pending(id) || cx.requests().serial(id) != serial {
                        continue;
                    }
                    let (call, waited) =
                        (&cx.describe(id), cx.requests().clock(id).waited(cx.now()));
                    let mut stall = cx.error(CallFault::Stalled {
                        call,
                        waited,
                        awaited: &calls.awaited(cx, id),
                        blame,
                    });
                    // The ranks that we asked may have gone over an earlier failure, as we asked.
                    if stall.ranks.is_empty() {
                        stall = cx.first_cause(cx.requests().group(id), stall);
                    }
                    if is_final {
                        self.note_block(&stall, cx.now());
                        cx.raise(Event::TimedOut { request: id, serial, error: stall });
                    } else {
                        cx.net_mut().act(Action::LongWait(stall));
                    }
                }
            }
        }
    }
}

/// The question that a request has for each rank that it waits for.
fn queries(cx: &Context, calls: &Calls, id: RequestId, depth: u8) -> Vec<Query> {
    let group = cx.requests().group(id);
    let (topic, peers) = match cx.requests().work(id) {
        Work::Collective { number, call } => {
            (Topic::Call { group, number, call: Some(call) }, calls.awaited(cx, id))
        }
        Work::Receive { from: None, .. } => {
            (Topic::Anyone(group), cx.groups().neighbours(group).to_vec())
        }
        _ => (Topic::Message, calls.awaited(cx, id)),
    };
    peers.into_iter().map(|peer| (peer, Question { topic, depth })).collect()
}

/// The rank that relays our channel to `rank`, if one does.
fn relay_of(cx: &Context, rank: u32) -> Option<u32> {
    cx.peer(rank)?.relay().filter(|&hop| hop != PeerId::ROOT).map(|hop| hop.rank)
}
