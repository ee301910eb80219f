//! Finds who holds up a wait, by passing the question along the ranks that wait in turn.
//!
//! Each rank puts a question to each peer once, however many are asking it, so a round costs a few
//! messages an edge even when every rank asks.

use std::time::{Duration, Instant};

use crate::group::request::{Request, Work};
use crate::group::wire::{Blame, CallKind, Control, Question, Topic};
use crate::group::{Action, GroupId, Map, Node, RequestId};
use crate::{Cause, Error};

/// A peer that runs acknowledges a question within this time.
const ACKNOWLEDGE: Duration = Duration::from_secs(1);
/// The answer may need a chain of others, one of which ends in silence.
const ANSWER: Duration = Duration::from_secs(3);
/// An answer is reused for this long.
const FRESH: Duration = Duration::from_millis(200);
/// How many calls deep a chain of waits is followed. It ends the chase around a deadlock.
const DEPTH: u8 = 8;
/// Far more than the neighbours of a rank ask at once.
const MAX_OPEN: usize = 1 << 16;

#[derive(Default)]
pub(in crate::group) struct Inquiries {
    asked: Map<(u32, Question), Asked>,
    open: Vec<Inquiry>,
    /// What last held this rank up, and when: a stall that failed a group, or a dial of its caller's.
    holdup: Option<Box<(Instant, Error)>>,
    next_check: Option<Instant>,
}

struct Asked {
    /// When it was asked or, once it has been, answered.
    at: Instant,
    heard: bool,
    answer: Option<Blame>,
}

struct Inquiry {
    asker: Asker,
    needs: Vec<(u32, Question)>,
    blame: Blame,
}

#[derive(Clone, Copy)]
pub(super) enum Asker {
    Peer(u32, Question),
    Warning(RequestId),
    Deadline(RequestId),
}

impl Asked {
    fn expiry(&self) -> Instant {
        self.at
            + match (&self.answer, self.heard) {
                (Some(_), _) => FRESH,
                (None, true) => ANSWER,
                (None, false) => ACKNOWLEDGE,
            }
    }
}

impl Inquiries {
    pub(in crate::group) fn next_check(&self) -> Option<Instant> {
        self.next_check
    }

    pub(in crate::group) fn heard(&mut self, peer: u32) {
        let asked = self.asked.iter_mut().filter(|((asked, _), _)| *asked == peer);
        asked.for_each(|(_, asked)| asked.heard = true);
    }

    pub(in crate::group) fn note_failure(&mut self, error: &Error, now: Instant) {
        if error.cause == Cause::PeerStalled {
            self.holdup = Some(Box::new((now, error.clone())));
        }
    }

    /// Stops waiting for the answers of a peer that has gone.
    pub(in crate::group) fn peer_left(&mut self, peer: u32, now: Instant) {
        let open =
            self.asked.iter_mut().filter(|(key, asked)| key.0 == peer && asked.answer.is_none());
        for (_, asked) in open {
            let left = [peer].into_iter().collect();
            (asked.at, asked.answer) = (now, Some(Blame { left, ..Blame::default() }));
            self.next_check = Some(now);
        }
    }

    /// Drops the inquiries of a request that has ended.
    pub(in crate::group) fn forget(&mut self, request: RequestId) {
        self.open.retain(|inquiry| match inquiry.asker {
            Asker::Warning(id) | Asker::Deadline(id) => id != request,
            Asker::Peer(..) => true,
        });
    }

    fn check_by(&mut self, time: Instant) {
        self.next_check = Some(self.next_check.map_or(time, |next| next.min(time)));
    }

    /// Takes out an inquiry that has all its answers.
    fn take_finished(&mut self) -> Option<Inquiry> {
        let finished = self.open.iter_mut().position(|inquiry| {
            while let Some(need) = inquiry.needs.last() {
                match self.asked.get(need).map(|asked| &asked.answer) {
                    Some(None) => return false,
                    Some(Some(answer)) => inquiry.blame.merge(answer.clone()),
                    None => {}
                }
                inquiry.needs.pop();
            }
            true
        });
        finished.map(|index| self.open.swap_remove(index))
    }
}

impl Node {
    /// Says what keeps this rank's caller in a wait that is not the node's, or that it is over.
    /// Ranks that wait for this one are told so for the next 3 s.
    pub fn set_holdup(&mut self, trouble: Option<Error>) {
        self.inquiries.holdup = trouble.map(|trouble| Box::new((self.now, trouble)));
    }

    /// Asks who holds up one of our own requests.
    pub(super) fn inquire(&mut self, asker: Asker, id: RequestId) {
        let needs = self.questions(&self.requests[id], DEPTH);
        self.open_inquiry(Inquiry { asker, needs, blame: Blame::default() });
    }

    pub(in crate::group) fn handle_inquiry(&mut self, from: u32, question: Question) {
        let mut inquiry = Inquiry {
            asker: Asker::Peer(from, question),
            needs: Vec::new(),
            blame: Blame::default(),
        };
        let depth = question.depth.min(DEPTH);
        let has_left = |group| self.is_leaving() || self.closed.get(group).is_some();
        if matches!(question.topic, Topic::Anyone(group) if has_left(group)) {
            inquiry.blame.left.insert(self.me.id.rank);
            return self.open_inquiry(inquiry);
        }
        let Topic::Call { group: id, number, call } = question.topic else {
            if let Topic::Anyone(group) = question.topic {
                self.canvass(&mut inquiry, group, from, question);
            }
            self.explain_self(&mut inquiry, depth);
            return self.open_inquiry(inquiry);
        };
        self.handle_watch(from, id);
        let group = self.groups.get(&id);
        let ours = group.and_then(|group| group.calls.call(number));
        if let Some(theirs) = call.filter(|&theirs| ours.is_some_and(|ours| ours != theirs)) {
            return self.mismatch(id, number, from, theirs);
        }
        let running = group.and_then(|group| group.calls.running()).map(|id| &self.requests[id]);
        match running.map(|request| (request, &request.work)) {
            Some((request, Work::Collective(running))) if running.number <= number => {
                if running.number == number && running.is_on_tree() {
                    inquiry.needs = self.questions(request, depth);
                    inquiry.needs.retain(|&(peer, _)| peer != from);
                } else if depth > 0 {
                    inquiry.needs = self.questions(request, depth - 1);
                }
            }
            _ if group.is_some_and(|group| group.calls.has_made(number)) => {}
            _ => {
                // Ranks beyond us may be missing too. Those that have sent their share are not.
                let needs_all = call.is_none_or(|call| call.kind != CallKind::Broadcast);
                if let Some(group) = group.filter(|_| needs_all) {
                    let unheard =
                        |peer: &u32| *peer != from && !group.early.contains_key(&(number, *peer));
                    let beyond = group.calls.neighbours.iter().copied().filter(unheard);
                    let topic = Topic::Call { group: id, number, call: None };
                    inquiry.needs = beyond.map(|peer| (peer, Question { topic, depth })).collect();
                }
                self.explain_self(&mut inquiry, depth);
            }
        }
        self.open_inquiry(inquiry);
    }

    pub(in crate::group) fn handle_reply(&mut self, from: u32, question: Question, blame: Blame) {
        if let Some(asked) = self.inquiries.asked.get_mut(&(from, question)) {
            (asked.at, asked.answer) = (self.now, Some(blame));
            self.inquiries.check_by(self.now + FRESH);
            self.conclude_inquiries();
        }
    }

    pub(super) fn expire_inquiries(&mut self) {
        let now = self.now;
        if self.inquiries.next_check.take_if(|time| *time <= now).is_none() {
            return;
        }
        let mut asked = std::mem::take(&mut self.inquiries.asked);
        for (&(peer, _), asked) in
            asked.iter_mut().filter(|(_, a)| a.answer.is_none() && a.expiry() <= now)
        {
            let trouble = self.existing_link(peer).and_then(|(_, link)| link.trouble.clone());
            let ranks = [peer].into_iter().collect();
            let blame = match asked.heard {
                _ if self.is_gone(peer) => Blame { left: ranks, ..Blame::default() },
                true => Blame { waiting: ranks, ..Blame::default() },
                false => Blame { silent: ranks, trouble, ..Blame::default() },
            };
            (asked.at, asked.answer) = (now, Some(blame));
        }
        let needed: crate::group::Set<_> =
            self.inquiries.open.iter().flat_map(|i| &i.needs).collect();
        asked.retain(|key, asked| asked.expiry() > now || needed.contains(key));
        let next = asked.values().map(|asked| asked.expiry().max(now + FRESH)).min();
        (self.inquiries.asked, self.inquiries.next_check) = (asked, next);
        self.conclude_inquiries();
    }

    /// The question that a request has for each rank that it waits for.
    fn questions(&self, request: &Request, depth: u8) -> Vec<(u32, Question)> {
        let topic = match &request.work {
            Work::Collective(running) => Topic::Call {
                group: request.group,
                number: running.number,
                call: Some(running.call),
            },
            Work::Receive(receive) if receive.awaited().is_none() => Topic::Anyone(request.group),
            _ => Topic::Message,
        };
        let peers = match topic {
            Topic::Anyone(group) => self.neighbours(group).to_vec(),
            _ => self.awaited(request),
        };
        peers.into_iter().map(|peer| (peer, Question { topic, depth })).collect()
    }

    fn neighbours(&self, group: GroupId) -> &[u32] {
        self.groups.get(&group).map_or(&[], |group| &group.calls.neighbours)
    }

    /// Passes a question on to the rest of a group, and owns up to what we cannot deliver.
    fn canvass(&self, inquiry: &mut Inquiry, group: GroupId, from: u32, question: Question) {
        let beyond = self.neighbours(group).iter().filter(|&&peer| peer != from);
        inquiry.needs.extend(beyond.map(|&peer| (peer, question)));
        let mut needed = self.links.iter().filter(|(_, link)| link.needed && link.has_output());
        inquiry.blame.trouble = needed.find_map(|(_, link)| link.trouble.clone());
    }

    /// Says what keeps this rank from doing what the asker waits for.
    fn explain_self(&self, inquiry: &mut Inquiry, depth: u8) {
        let blocking = self.requests.pending().map(|(_, request)| request).filter(|r| r.blocking);
        let Some(request) = blocking.min_by_key(|request| request.patience.started) else {
            // Deadlines come together, so our own wait may have run out just now.
            match self.inquiries.holdup.as_deref() {
                Some((at, holdup)) if self.now < *at + ANSWER => {
                    inquiry.blame.trouble = Some(holdup.clone())
                }
                _ => inquiry.blame.idle.insert(self.me.id.rank),
            }
            return;
        };
        inquiry.blame.waiting.insert(self.me.id.rank);
        if depth > 0 {
            inquiry.needs.extend(self.questions(request, depth - 1));
        }
    }

    fn open_inquiry(&mut self, inquiry: Inquiry) {
        if let Asker::Peer(peer, _) = inquiry.asker {
            if self.inquiries.open.len().max(self.inquiries.asked.len()) >= MAX_OPEN {
                return;
            }
            self.tell(peer, &Control::Heard);
        }
        for &(peer, question) in &inquiry.needs {
            if !self.inquiries.asked.contains_key(&(peer, question)) {
                let asked = Asked { at: self.now, heard: false, answer: None };
                self.inquiries.check_by(asked.expiry());
                self.inquiries.asked.insert((peer, question), asked);
                self.tell(peer, &Control::Inquire(question));
            }
        }
        self.inquiries.open.push(inquiry);
        self.conclude_inquiries();
    }

    fn conclude_inquiries(&mut self) {
        while let Some(Inquiry { asker, blame, .. }) = self.inquiries.take_finished() {
            match asker {
                Asker::Peer(peer, question) => {
                    self.tell(peer, &Control::Reply(question, Box::new(blame)))
                }
                Asker::Warning(id) => self.links.act(Action::Warn(self.stall(id, blame))),
                Asker::Deadline(id) if matches!(self.requests[id].work, Work::Leave) => {
                    self.give_up_flush(self.stall(id, blame));
                }
                Asker::Deadline(id) => self.fail(self.requests[id].group, self.stall(id, blame)),
            }
        }
    }
}
