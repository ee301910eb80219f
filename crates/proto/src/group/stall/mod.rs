//! Long waits: watching their links, warning about them, and ending them at the deadline.

mod inquiry;
mod patience;
mod watch;

use std::time::{Duration, Instant};

pub(super) use self::inquiry::Inquiries;
use self::inquiry::Purpose;
pub(super) use self::patience::{Due, Patience};
pub(super) use self::watch::Checks;
use super::request::Work;
use super::wire::Blame;
use super::{Node, RequestId};
use crate::error::Phase;
use crate::{Cause, Error, RankSet};

/// However many calls are long, a rank warns this seldom.
const WARNING_GAP: Duration = Duration::from_secs(5);

impl Node {
    /// When [`Node::handle_timeout`] is next needed.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.next_timer().map(|time| self.clock.to_real(time))
    }

    /// Does what is due. Feed the node what its links hold first, or a process that was stopped
    /// would take its peers for silent.
    pub fn handle_timeout(&mut self) {
        if self.next_timer().is_none_or(|time| time > self.now) {
            return;
        }
        self.expire_doubts();
        while let Some(id) = self.requests.pop_due(self.now) {
            self.check_request(id);
        }
        self.expire_inquiries();
        self.expire_join();
        self.probe_deliveries();
        self.advance_leave();
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        let times = [
            self.requests.next_check(),
            self.inquiries.next_check(),
            self.deliveries.next_check(),
            self.join.as_ref().and_then(|join| join.deadline()),
            self.leaving.as_ref().and_then(|leaving| leaving.deadline()),
            self.doubts.first().map(|doubt| doubt.until),
        ];
        times.into_iter().flatten().min()
    }

    fn check_request(&mut self, id: RequestId) {
        if let Work::Send { offer } = self.requests[id].work {
            self.try_buffer_offer(offer);
        }
        if !self.requests.is_pending(id) {
            return;
        }
        let patience = &mut self.requests[id].patience;
        let Some(attended) = patience.attended_for(self.now) else { return };
        let due = patience.due(self.now);
        if let Work::Join = self.requests[id].work {
            self.check_join(due);
        } else {
            self.watch_peers(id, attended);
            match due {
                Due::Warning if self.next_warning <= self.now => {
                    self.next_warning = self.now + WARNING_GAP;
                    self.inquire(id, Purpose::Warning);
                }
                Due::Deadline => self.inquire(id, Purpose::Deadline),
                Due::Nothing | Due::Warning => {}
            }
        }
        if self.requests.is_pending(id) {
            self.schedule_check(id);
        }
    }

    /// Ends a request that has waited for its whole timeout.
    fn time_out(&mut self, id: RequestId, error: Error) {
        let group = self.requests[id].group;
        match self.requests[id].work {
            Work::Leave => self.give_up_flush(self.now, error),
            Work::Close => self.cut_off_closes(Some(group), self.now, error),
            Work::Agreement => self.decide(group, false),
            Work::Send { offer } if self.members(group).is_err() => {
                self.drop_offer(offer, Err(error));
            }
            _ => self.fail(group, error),
        }
    }

    /// Puts what an inquiry found into words.
    fn stall(&self, id: RequestId, mut blame: Blame) -> Error {
        let request = &self.requests[id];
        let waited = request.patience.waited(self.now);
        let local = self.local_party();
        let wait = format!(
            "{local} has waited {:.1} s in {}",
            waited.as_secs_f64(),
            self.describe(request)
        );
        if let Some(trouble) = blame.trouble.take() {
            return trouble.with_note(wait);
        }
        // A peer may remember a time when this rank was stopped or starved.
        blame.silent = blame.silent.iter().filter(|&rank| rank != self.me.id.rank).collect();
        let mut culprits = blame.idle.clone();
        culprits.merge(&blame.silent);
        // A receive from anyone cannot tell which rank was to send, or ask past one that has left.
        let deserted = culprits.is_empty() && !blame.left.is_empty();
        let deadlock = culprits.is_empty() && !blame.waiting.is_empty();
        if culprits.is_empty() && !deserted {
            let awaited = self.awaited(request).into_iter();
            culprits =
                blame.waiting.iter().chain(awaited).filter(|&r| r != self.me.id.rank).collect();
        }
        let first = culprits.iter().next().map(|rank| self.party(rank));
        let who = match &first {
            None if self.awaited(request).is_empty() => "any rank".into(),
            None => "a rank that waits for a message from anyone".into(),
            Some(party) if culprits.len() == 1 => party.to_string(),
            Some(_) => culprits.named(),
        };
        let mut error = Error::new(Cause::PeerStalled, format!("{wait} for {who}"))
            .with_phase(Phase::Call)
            .with_ranks(culprits)
            .with_local(local)
            .with_peer(first.unwrap_or_default());
        error.evidence.elapsed = Some(waited);
        let notes: [(&RankSet, &str); 4] = [
            (&blame.idle, "running, and not in this call or any other"),
            (&blame.silent, "does not answer, though its connections are still open"),
            (&blame.waiting, "waiting in another call"),
            (&blame.left, "no longer in the group"),
        ];
        for (ranks, state) in notes.into_iter().filter(|(ranks, _)| !ranks.is_empty()) {
            error = error.with_note(format!("{}: {state}", ranks.named()));
        }
        let likely = match (deadlock, blame.silent.is_empty()) {
            _ if deserted => {
                "a rank left without sending that message, or the sender is stuck or cut off"
            }
            (true, _) => "a deadlock: these ranks wait for each other, in different calls",
            (_, false) => {
                "a process is stopped (by SIGSTOP, a debugger or a frozen cgroup) or swapping"
            }
            (_, true) => "a rank is slow, is stuck outside rankwire, or skips this call",
        };
        error.with_likely(likely).with_advice(
            "look at its stack, or run `rankwire status` on its host; \
             if it is only slow, raise RANKWIRE_TIMEOUT",
        )
    }
}
