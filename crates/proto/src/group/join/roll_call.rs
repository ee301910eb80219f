//! Ranks join through the leaders above them. So before the top says that ranks are missing, it asks
//! whether every leader that has joined still answers.

use std::time::{Duration, Instant};

use crate::Error;
use crate::group::wire::Control;
use crate::group::{GroupId, LinkId, Node};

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
    pub until: Instant,
}

/// What follows a roll call. A silent leader takes the place of the error.
pub(super) enum Sequel {
    Answer,
    Warn(Error),
    Fail(Error),
}

impl Node {
    /// Calls the leaders under this one, which is `level` below the top.
    pub(super) fn call_roll(&mut self, level: u8, sequel: Sequel) {
        let level = level.min(MOST_LEVELS);
        let until = self.now + PATIENCE - LESS_EACH_LEVEL * level.into();
        let Some(join) = self.joining() else { return };
        match &mut join.roll_call {
            Some(RollCall { sequel: Sequel::Fail(_), .. }) => return,
            Some(RollCall { sequel: earlier @ Sequel::Warn(_), .. }) => return *earlier = sequel,
            _ => {}
        }
        let unanswered = join.leaders_below.clone();
        join.roll_call =
            Some(RollCall { sequel, unanswered: unanswered.clone(), silence: None, until });
        for link in unanswered {
            self.links.send(link, &Control::RollCall { level: level + 1 });
        }
        self.end_roll_call_if_due();
    }

    pub(super) fn handle_present(&mut self, link: LinkId, silence: Option<Error>) {
        let Some(roll) = self.joining().and_then(|join| join.roll_call.as_mut()) else { return };
        roll.unanswered.retain(|&child| child != link);
        roll.silence = roll.silence.take().or(silence);
        self.end_roll_call_if_due();
    }

    pub(super) fn end_roll_call_if_due(&mut self) {
        let now = self.now;
        let Some(join) = &mut self.join else { return };
        let is_due = |roll: &mut RollCall| roll.unanswered.is_empty() || roll.until <= now;
        let Some(roll) = join.roll_call.take_if(is_due) else { return };
        let Some((request, parent)) = self.joining().map(|join| (join.request, join.parent)) else {
            return;
        };
        let waited = now - self.requests[request].patience.started;
        let silent = roll.unanswered.iter().find_map(|&link| self.links.get(link));
        let silence =
            silent.map(|link| self.unanswered(self.party(link.peer.rank), waited)).or(roll.silence);
        let or_silence = |missing: Error| match silence.clone() {
            Some(silence) => silence
                .with_note("it has joined, and other ranks may be joining through it")
                .with_note(&missing.summary),
            None => missing,
        };
        match (roll.sequel, parent) {
            (Sequel::Answer, Some(parent)) => self.links.send(parent, &Control::Present(silence)),
            (Sequel::Answer, None) => {}
            (Sequel::Warn(missing), _) => self.warn_ranks(or_silence(missing)),
            (Sequel::Fail(missing), _) => self.fail(GroupId::WORLD, or_silence(missing)),
        }
    }
}
