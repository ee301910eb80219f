//! The leader at the top of the tree, where every check-in ends up.

use std::time::Duration;

use bytes::Bytes;

use super::roster::Roster;
use crate::group::context::Context;
use crate::group::ids::{GroupId, PeerId};
use crate::group::wire::{RootMessage, Violation};
use crate::{Error, RankSet};

pub(super) const MALFORMED: Violation = Violation("a malformed check-in");

pub(super) struct Top {
    roster: Roster,
    /// The root's address must be free for the next join before any rank is released.
    awaits_close: bool,
    has_rival: bool,
    /// The table, while the root has yet to close.
    table: Option<Bytes>,
    /// Why a leader that has registered cannot attach.
    stragglers: Vec<Error>,
}

impl Top {
    pub(super) fn new(nranks: u32, awaits_close: bool, has_rival: bool) -> Self {
        Self {
            roster: Roster::new(nranks),
            awaits_close,
            has_rival,
            table: None,
            stragglers: Vec::new(),
        }
    }

    pub(super) fn missing(&self) -> RankSet {
        self.roster.missing()
    }

    pub(super) fn is_full(&self) -> bool {
        self.roster.is_full()
    }

    /// Adds check-ins to the roster. Returns the table, if the ranks can now be released.
    pub(super) fn enrol(
        &mut self,
        cx: &mut Context,
        mut check_ins: &[u8],
    ) -> Result<Option<Bytes>, Violation> {
        // A second claimant that comes now is told by the table.
        if self.roster.is_full() {
            return Ok(None);
        }
        let mut enrolled = Ok(());
        while enrolled.is_ok() && !check_ins.is_empty() {
            let (arrival, rest) = postcard::take_from_bytes(check_ins).or(Err(MALFORMED))?;
            enrolled = self.roster.add(arrival);
            check_ins = rest;
        }
        if enrolled.is_ok() && !self.roster.is_full() {
            return Ok(None);
        }
        match enrolled.and_then(|()| self.roster.finish()) {
            Ok(table) => self.table = Some(table),
            Err(fault) => cx.fail(GroupId::WORLD, cx.error(*fault)),
        }
        if self.table.is_some() {
            cx.net_mut().send_if_open(PeerId::ROOT, &RootMessage::Done.into());
        }
        Ok(if self.awaits_close { None } else { self.table.take() })
    }

    /// The root no longer listens. Returns the table, if that was all that it waited for.
    pub(super) fn handle_root_closed(&mut self) -> Option<Bytes> {
        self.table.take()
    }

    pub(super) fn note_straggler(&mut self, trouble: Error) {
        self.stragglers.retain(|known| known.local.rank != trouble.local.rank);
        self.stragglers.push(trouble);
    }

    /// Says who is missing, after `waited`. If one of those has told the root why, that comes too.
    pub(super) fn diagnose(&self, cx: &Context, waited: Duration) -> (Error, Option<&Error>) {
        let is_missing =
            |error: &&Error| error.local.rank.is_some_and(|rank| !self.roster.has(rank));
        (
            cx.error(self.roster.missing_ranks(waited, self.has_rival)),
            self.stragglers.iter().find(is_missing),
        )
    }
}
