//! The questions about stalls that are open, and the answers that are still fresh.
//!
//! Each rank puts a question to each peer once, however many are asking it, so a round costs a few
//! messages an edge even when every rank asks.

use std::time::Instant;

use slab::Slab;

use crate::group::ids::{Map, RequestId};
use crate::group::timer::timeouts::{ACKNOWLEDGE, ANSWER, FRESH_ANSWER};
use crate::group::wire::{Blame, Question};

/// Far more than the neighbours of a rank ask at once.
const MAX_OPEN: usize = 1 << 16;

/// A question, with the rank that it is put to.
pub(super) type Query = (u32, Question);

#[derive(Default)]
pub(super) struct Ledger {
    asked: Map<Query, Asked>,
    /// When each peer last acknowledged a question.
    heard: Map<u32, Instant>,
    open: Slab<Open>,
    /// Those that have all their answers.
    finished: Vec<(Asker, Blame)>,
}

/// Who wants to know.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Asker {
    Peer(u32, Question),
    /// A request of our own, for a warning or, with `is_final`, for the error that ends it.
    Request {
        id: RequestId,
        serial: u64,
        is_final: bool,
    },
}

struct Asked {
    /// When it was asked or, once it has been, answered.
    at: Instant,
    answer: Option<Blame>,
    /// The open inquiries that wait for the answer.
    needed_by: Vec<usize>,
}

struct Open {
    asker: Asker,
    unanswered: usize,
    blame: Blame,
}

impl Ledger {
    pub(super) fn is_full(&self) -> bool {
        self.open.len().max(self.asked.len()) >= MAX_OPEN
    }

    /// Opens an inquiry, which knows `blame` already. Returns the queries that have not been put lately.
    pub(super) fn open(
        &mut self,
        asker: Asker,
        needs: Vec<Query>,
        mut blame: Blame,
        now: Instant,
    ) -> Vec<Query> {
        let (slot, mut unanswered, mut fresh) = (self.open.vacant_key(), 0, Vec::new());
        for query in needs {
            let asked = self.asked.entry(query).or_insert_with(|| {
                fresh.push(query);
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
        }
        fresh
    }

    pub(super) fn note_heard(&mut self, peer: u32, now: Instant) {
        self.heard.insert(peer, now);
    }

    pub(super) fn answer(&mut self, query: Query, answer: Blame, now: Instant) {
        let Some(asked) = self.asked.get_mut(&query) else { return };
        for slot in asked.needed_by.drain(..) {
            let open = &mut self.open[slot];
            open.blame.merge(answer.clone());
            open.unanswered -= 1;
            if open.unanswered == 0 {
                let Open { asker, blame, .. } = self.open.remove(slot);
                self.finished.push((asker, blame));
            }
        }
        asked.at = now;
        asked.answer = Some(answer);
    }

    pub(super) fn pop_finished(&mut self) -> Option<(Asker, Blame)> {
        self.finished.pop()
    }

    /// The queries that have no answer, each with whether its peer has acknowledged it and whether
    /// its time is up.
    pub(super) fn unanswered(&self, now: Instant) -> Vec<(Query, bool, bool)> {
        let unanswered = self.asked.iter().filter(|(_, asked)| asked.answer.is_none());
        unanswered
            .map(|(&query, asked)| {
                (query, self.is_heard(query.0, asked), self.expiry(query.0, asked) <= now)
            })
            .collect()
    }

    /// Drops the answers that are too old to use again. Returns when to look again.
    pub(super) fn drop_stale(&mut self, now: Instant) -> Option<Instant> {
        self.asked.retain(|_, asked| asked.answer.is_none() || now < asked.at + FRESH_ANSWER);
        let next = self.asked.iter().map(|(query, asked)| self.expiry(query.0, asked)).min()?;
        Some(next.max(now + FRESH_ANSWER))
    }

    fn is_heard(&self, peer: u32, asked: &Asked) -> bool {
        self.heard.get(&peer).is_some_and(|&at| at >= asked.at)
    }

    fn expiry(&self, peer: u32, asked: &Asked) -> Instant {
        match asked.answer {
            Some(_) => asked.at + FRESH_ANSWER,
            None if self.is_heard(peer, asked) => asked.at + ANSWER,
            None => asked.at + ACKNOWLEDGE,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::wire::Topic;

    #[test]
    fn many_askers_share_one_question_and_its_answer() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        let question = Question { topic: Topic::Message, depth: 1 };
        let ask = |ledger: &mut Ledger, asker| {
            ledger
                .open(Asker::Peer(asker, question), vec![(9, question)], Blame::default(), now)
                .len()
        };
        assert_eq!([ask(&mut ledger, 1), ask(&mut ledger, 2)], [1, 0]);
        assert_eq!(ledger.unanswered(now + ACKNOWLEDGE), [((9, question), false, true)]);
        ledger.note_heard(9, now);
        assert_eq!(ledger.unanswered(now + ACKNOWLEDGE), [((9, question), true, false)]);
        ledger.answer(
            (9, question),
            Blame { idle: [9].into_iter().collect(), ..Blame::default() },
            now,
        );
        assert_eq!(ask(&mut ledger, 3), 0);
        assert_eq!(
            std::iter::from_fn(|| ledger.pop_finished()).filter(|it| it.1.idle.contains(9)).count(),
            3
        );
        assert_eq!((ledger.drop_stale(now + FRESH_ANSWER), ask(&mut ledger, 4)), (None, 1));
    }
}
