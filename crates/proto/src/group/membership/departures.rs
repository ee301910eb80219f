//! The ranks from which nothing more will come.

use std::time::Instant;

use crate::Error;
use crate::group::ids::{Map, Set};

#[derive(Default)]
pub(crate) struct Departures {
    /// Those that have closed their groups, died or are out of reach, each with why.
    gone: Map<u32, Error>,
    /// Those of them that said goodbye, and so want nothing that is still on its way.
    said_goodbye: Set<u32>,
    /// Those whose loss fails their groups, in the order that we learnt of it.
    dead: Vec<(u32, Error)>,
    /// When each rank last told us of a failure, and what that was.
    last_words: Map<u32, (Instant, String)>,
}

impl Departures {
    pub(crate) fn is_empty(&self) -> bool {
        self.gone.is_empty()
    }

    pub(crate) fn why_gone(&self, rank: u32) -> Option<&Error> {
        self.gone.get(&rank)
    }

    pub(crate) fn is_gone(&self, rank: u32) -> bool {
        self.gone.contains_key(&rank)
    }

    pub(crate) fn has_said_goodbye(&self, rank: u32) -> bool {
        self.said_goodbye.contains(&rank)
    }

    pub(crate) fn gone(&self) -> impl Iterator<Item = (u32, &Error)> {
        self.gone.iter().map(|(&rank, why)| (rank, why))
    }

    /// The first death of a rank that is `wanted`.
    pub(crate) fn first_death(&self, wanted: impl Fn(u32) -> bool) -> Option<&(u32, Error)> {
        self.dead.iter().find(|(rank, _)| wanted(*rank))
    }

    pub(crate) fn note_gone(&mut self, rank: u32, why: Error) {
        self.gone.insert(rank, why);
    }

    pub(crate) fn note_goodbye(&mut self, rank: u32) {
        self.said_goodbye.insert(rank);
    }

    pub(crate) fn note_death(&mut self, rank: u32, error: Error) {
        self.dead.push((rank, error));
    }

    pub(crate) fn note_last_words(&mut self, rank: u32, words: String, now: Instant) {
        self.last_words.insert(rank, (now, words));
    }

    /// Adds the failure that a rank last told us of, which may be why it has gone.
    pub(crate) fn add_last_words(&self, rank: u32, error: Error, now: Instant) -> Error {
        let Some((when, words)) = self.last_words.get(&rank) else { return error };
        let ago = (now - *when).as_secs_f64();
        error.with_note(format!("{ago:.1} s earlier, a group of rank {rank} had failed: {words}"))
    }
}
