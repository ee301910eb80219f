//! Finds who holds up a wait, by passing the question along the ranks that wait in turn.
//!
//! Each rank puts a question to each peer once, however many are asking it, so a round costs a few
//! messages an edge even when every rank asks.

use std::time::{Duration, Instant};

use slab::Slab;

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
    /// When each peer last acknowledged a question.
    heard: Map<u32, Instant>,
    open: Slab<Open>,
    /// Those that have all their answers.
    finished: Vec<(Asker, Blame)>,
    /// What last held this rank up, and when: a stall that failed a group, or a dial of its caller's.
    holdup: Option<Box<(Instant, Error)>>,
    next_check: Option<Instant>,
}

struct Asked {
    /// When it was asked or, once it has been, answered.
    at: Instant,
    answer: Option<Blame>,
    /// The open inquiries that wait for the answer.
    needed_by: Vec<usize>,
}

/// An inquiry that is being put together.
struct Inquiry {
    asker: Asker,
    needs: Vec<(u32, Question)>,
    blame: Blame,
}

struct Open {
    asker: Asker,
    unanswered: usize,
    blame: Blame,
}

#[derive(Clone, Copy)]
enum Asker {
    Peer(u32, Question),
    Request { id: RequestId, serial: u64, purpose: Purpose },
}

/// Why a rank asks who holds up a request of its own.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Warning,
    Deadline,
}

impl Inquiries {
    pub(in crate::group) fn next_check(&self) -> Option<Instant> {
        self.next_check
    }

    pub(in crate::group) fn heard(&mut self, peer: u32, now: Instant) {
        self.heard.insert(peer, now);
    }

    pub(in crate::group) fn note_failure(&mut self, error: &Error, now: Instant) {
        if error.cause == Cause::PeerStalled {
            self.holdup = Some(Box::new((now, error.clone())));
        }
    }

    /// Stops waiting for the answers of a peer that has gone.
    pub(in crate::group) fn peer_left(&mut self, peer: u32, now: Instant) {
        for key in self.unanswered(|key, _| key.0 == peer) {
            self.answer(key, Blame { left: [peer].into_iter().collect(), ..Blame::default() }, now);
            self.next_check = Some(now);
        }
    }

    fn recent_holdup(&self, now: Instant) -> Option<Error> {
        let (at, holdup) = self.holdup.as_deref()?;
        (now < *at + ANSWER).then(|| holdup.clone())
    }

    /// Opens an inquiry. Returns the questions that have not been put lately.
    fn open(&mut self, inquiry: Inquiry, now: Instant) -> Vec<(u32, Question)> {
        let Inquiry { asker, needs, mut blame } = inquiry;
        let (slot, mut unanswered, mut fresh) = (self.open.vacant_key(), 0, Vec::new());
        for key in needs {
            let asked = self.asked.entry(key).or_insert_with(|| {
                fresh.push(key);
                Asked { at: now, answer: None, needed_by: Vec::new() }
            });
            match &asked.answer {
                Some(answer) => blame.merge(answer.clone()),
                None => {
                    asked.needed_by.push(slot);
                    unanswered += 1;
                }
            }
        }
        if unanswered == 0 {
            self.finished.push((asker, blame));
        } else {
            self.open.insert(Open { asker, unanswered, blame });
            self.check_by(now + ACKNOWLEDGE);
        }
        fresh
    }

    fn answer(&mut self, key: (u32, Question), answer: Blame, now: Instant) {
        let Some(asked) = self.asked.get_mut(&key) else { return };
        for slot in asked.needed_by.drain(..) {
            let open = &mut self.open[slot];
            open.blame.merge(answer.clone());
            open.unanswered -= 1;
            if open.unanswered == 0 {
                let Open { asker, blame, .. } = self.open.remove(slot);
                self.finished.push((asker, blame));
            }
        }
        (asked.at, asked.answer) = (now, Some(answer));
        self.check_by(now + FRESH);
    }

    fn unanswered(
        &self,
        wanted: impl Fn(&(u32, Question), &Asked) -> bool,
    ) -> Vec<(u32, Question)> {
        let asked =
            self.asked.iter().filter(|(key, asked)| asked.answer.is_none() && wanted(key, asked));
        asked.map(|(&key, _)| key).collect()
    }

    fn is_heard(&self, peer: u32, asked: &Asked) -> bool {
        self.heard.get(&peer).is_some_and(|&at| at >= asked.at)
    }

    fn expiry(&self, peer: u32, asked: &Asked) -> Instant {
        match asked.answer {
            Some(_) => asked.at + FRESH,
            None if self.is_heard(peer, asked) => asked.at + ANSWER,
            None => asked.at + ACKNOWLEDGE,
        }
    }

    /// Drops the answers that are too old to use again, and sets the next check.
    fn drop_stale(&mut self, now: Instant) {
        self.asked.retain(|_, asked| asked.answer.is_none() || now < asked.at + FRESH);
        let expiries = self.asked.iter().map(|(key, asked)| self.expiry(key.0, asked));
        self.next_check = expiries.min().map(|next| next.max(now + FRESH));
    }

    fn check_by(&mut self, time: Instant) {
        self.next_check = Some(self.next_check.map_or(time, |next| next.min(time)));
    }
}

impl Node {
    /// Says what keeps this rank's caller in a wait that is not the node's, or that it is over.
    /// Ranks that wait for this one are told so for the next 3 s.
    pub fn set_holdup(&mut self, trouble: Option<Error>) {
        self.inquiries.holdup = trouble.map(|trouble| Box::new((self.now, trouble)));
    }

    /// Asks who holds up one of our own requests.
    pub(super) fn inquire(&mut self, id: RequestId, purpose: Purpose) {
        if !self.requests.is_pending(id) {
            return;
        }
        let request = &self.requests[id];
        let asker = Asker::Request { id, serial: request.serial, purpose };
        let needs = self.questions(request, DEPTH);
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
        self.handle_watch(from, id, &[]);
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
        self.inquiries.answer((from, question), blame, self.now);
        self.conclude_inquiries();
    }

    pub(super) fn expire_inquiries(&mut self) {
        let (now, inquiries) = (self.now, &self.inquiries);
        if inquiries.next_check.is_none_or(|time| time > now) {
            return;
        }
        for key in inquiries.unanswered(|key, asked| inquiries.expiry(key.0, asked) <= now) {
            let (peer, ranks) = (key.0, [key.0].into_iter().collect());
            let blame = if self.is_gone(peer) {
                Blame { left: ranks, ..Blame::default() }
            } else if self.inquiries.is_heard(peer, &self.inquiries.asked[&key]) {
                Blame { waiting: ranks, ..Blame::default() }
            } else {
                let trouble = self.existing_link(peer).and_then(|(_, link)| link.trouble.clone());
                Blame { silent: ranks, trouble, ..Blame::default() }
            };
            self.inquiries.answer(key, blame, now);
        }
        self.inquiries.drop_stale(now);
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

    pub(in crate::group) fn neighbours(&self, group: GroupId) -> &[u32] {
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
        let Some(request) = self.requests.oldest_blocking() else {
            // Deadlines come together, so our own wait may have run out just now.
            match self.inquiries.recent_holdup(self.now) {
                Some(holdup) => inquiry.blame.trouble = Some(holdup),
                None => inquiry.blame.idle.insert(self.me.id.rank),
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
        for (peer, question) in self.inquiries.open(inquiry, self.now) {
            self.tell(peer, &Control::Inquire(question));
        }
        self.conclude_inquiries();
    }

    fn conclude_inquiries(&mut self) {
        while let Some((asker, mut blame)) = self.inquiries.finished.pop() {
            let (id, purpose) = match asker {
                Asker::Peer(peer, question) => {
                    // Our own call may have timed out while we asked, and its ranks then blame
                    // nobody. Without its error, the peer would take us for part of a deadlock.
                    if blame.waiting.contains(self.me.id.rank) && !blame.has_culprit() {
                        blame.trouble = self.inquiries.recent_holdup(self.now);
                    }
                    self.tell(peer, &Control::Reply(question, Box::new(blame)));
                    continue;
                }
                Asker::Request { id, serial, purpose }
                    if self.requests.is_pending(id) && self.requests[id].serial == serial =>
                {
                    (id, purpose)
                }
                Asker::Request { .. } => continue,
            };
            let stall = self.stall(id, blame);
            match purpose {
                Purpose::Warning => self.links.act(Action::Warn(stall)),
                Purpose::Deadline => self.time_out(id, stall),
            }
        }
    }
}
