//! Ranks join through the leaders above them. So before the top says that ranks are missing, it asks
//! whether every leader that has joined still answers.

use std::time::{Duration, Instant};

use crate::group::wire::Control;
use crate::group::{LinkId, Node};
use crate::{Cause, Error};

/// How long the top waits for answers. A rank at its deadline waits longer than this for the verdict.
const PATIENCE: Duration = Duration::from_millis(1800);
/// Each level waits this much less, so that its answer is in time for the level above.
const LESS_EACH_LEVEL: Duration = Duration::from_millis(150);
const MOST_LEVELS: u8 = 6;

pub(super) struct RollCall {
    sequel: Sequel,
    unanswered: Vec<LinkId>,
    /// Names a leader further down that has not answered.
    silence: Option<Error>,
    started: Instant,
    pub until: Instant,
}

/// What follows a roll call.
pub(super) enum Sequel {
    Answer,
    /// A silent leader takes the place of the missing ranks.
    Verdict {
        is_final: bool,
    },
}

impl Node {
    /// Calls the leaders under this one, which is `level` below the top.
    pub(super) fn call_roll(&mut self, level: u8, sequel: Sequel) {
        let (level, started) = (level.min(MOST_LEVELS), self.now);
        let until = started + PATIENCE - LESS_EACH_LEVEL * level.into();
        let Some(join) = self.joining() else { return };
        match join.roll_call.as_mut().map(|roll| &mut roll.sequel) {
            Some(Sequel::Verdict { is_final: true }) => return,
            Some(warning @ Sequel::Verdict { .. }) => return *warning = sequel,
            _ => {}
        }
        let called = join.leaders_below.clone();
        let (unanswered, until) = (called.clone(), if called.is_empty() { started } else { until });
        join.roll_call = Some(RollCall { sequel, unanswered, silence: None, started, until });
        for link in called {
            self.links.send(link, &Control::RollCall { level: level + 1 });
        }
        self.end_roll_call_if_due();
    }

    pub(super) fn handle_present(&mut self, link: LinkId, silence: Option<Error>) {
        let now = self.now;
        let Some(roll) = self.joining().and_then(|join| join.roll_call.as_mut()) else { return };
        roll.unanswered.retain(|&child| child != link);
        roll.silence = roll.silence.take().or(silence);
        if roll.unanswered.is_empty() {
            // A leader that answers late has just resumed, so the ranks behind it get as long again.
            roll.until = roll.until.min(now + (now - roll.started));
        }
    }

    pub(super) fn end_roll_call_if_due(&mut self) {
        let now = self.now;
        let Some(join) = &mut self.join else { return };
        let Some(roll) = join.roll_call.take_if(|roll| roll.until <= now) else { return };
        let Some(parent) = self.joining().map(|join| join.parent) else { return };
        let silent = roll.unanswered.iter().find_map(|&link| self.links.get(link));
        let silence = silent.map(|it| self.unanswered(self.party(it.peer.rank))).or(roll.silence);
        let Sequel::Verdict { is_final } = roll.sequel else {
            let answer = Control::Present(silence);
            return parent.into_iter().for_each(|parent| self.links.send(parent, &answer));
        };
        // Ranks may have come in the meantime.
        let Some(found) = self.diagnose_join() else { return };
        let verdict = match silence.filter(|_| found.cause == Cause::MissingRanks) {
            Some(silence) => silence
                .with_note("it has joined, and other ranks may be joining through it")
                .with_note(&found.summary),
            None => found,
        };
        self.give_verdict(verdict, is_final);
    }
}
