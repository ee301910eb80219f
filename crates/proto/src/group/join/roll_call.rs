//! Ranks join through the leaders above them. So before the top says that ranks are missing, it asks
//! whether every leader that has joined still answers.

use std::time::Instant;

use crate::Error;
use crate::group::context::Context;
use crate::group::ids::PeerId;
use crate::group::timer::Timer;
use crate::group::timer::timeouts::{ROLL_CALL, ROLL_CALL_STEP};
use crate::group::wire::JoinMessage;

const MOST_LEVELS: u8 = 6;

pub(super) struct RollCall {
    pub on_complete: OnComplete,
    /// The leaders under us that have not answered.
    pub unanswered: Vec<PeerId>,
    /// Names a leader further down that has not answered.
    pub silence: Option<Error>,
    started: Instant,
}

/// What follows a roll call.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum OnComplete {
    /// Answer the parent.
    Answer,
    /// A silent leader takes the place of the missing ranks, in a warning or in the verdict.
    Warn,
    Fail,
}

impl RollCall {
    /// Calls the `leaders` under this one, which is `level` below the top.
    pub(super) fn start(
        cx: &mut Context,
        leaders: &[PeerId],
        level: u8,
        on_complete: OnComplete,
    ) -> Self {
        let (level, started) = (level.min(MOST_LEVELS), cx.now());
        for &leader in leaders {
            cx.net_mut().send(leader, JoinMessage::RollCall { level: level + 1 });
        }
        let until = if leaders.is_empty() {
            started
        } else {
            started + ROLL_CALL - ROLL_CALL_STEP * level.into()
        };
        cx.timers().set(Timer::RollCall, until);
        Self { on_complete, unanswered: leaders.to_vec(), silence: None, started }
    }

    pub(super) fn handle_answer(&mut self, cx: &mut Context, from: PeerId, silence: Option<Error>) {
        self.unanswered.retain(|&leader| leader != from);
        self.silence = self.silence.take().or(silence);
        if self.unanswered.is_empty() {
            // A leader that answers late has just resumed, so the ranks behind it get as long again.
            let until = cx.now() + (cx.now() - self.started);
            cx.timers().set_by(Timer::RollCall, until);
        }
    }
}
