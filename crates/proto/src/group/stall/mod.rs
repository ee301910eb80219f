//! Long waits: watching their links, warning about them, and ending them at the deadline.

mod inquiry;

use std::time::{Duration, Instant};

use self::inquiry::Asker;
pub(super) use self::inquiry::Inquiries;
use super::link::State;
use super::request::Work;
use super::wire::{Blame, Control};
use super::{Action, GroupId, Node, RequestId, Target};
use crate::error::Phase;
use crate::{Cause, Error, RankSet};

/// A wait this long makes sure that it will hear if its peers have left.
const FIRST_CHECK: Duration = Duration::from_millis(250);
const LINK_CHECK: Duration = Duration::from_secs(1);
const FIRST_WARNING: Duration = Duration::from_secs(10);
/// Each warning comes after this many times as long as the last.
const WARNING_BACKOFF: u32 = 3;

/// When a request next needs attention.
pub(super) struct Patience {
    pub started: Instant,
    /// These three are measured from `started`.
    deadline: Option<Duration>,
    check: Option<Duration>,
    warning: Duration,
    watching: bool,
}

/// What a check found to be due.
pub(super) enum Due {
    Nothing,
    Warning,
    Deadline,
}

impl Patience {
    pub(super) fn new(now: Instant, timeout: Option<Duration>) -> Self {
        let check = Some(FIRST_CHECK);
        Self { started: now, deadline: timeout, check, warning: FIRST_WARNING, watching: false }
    }

    pub(super) fn next_check(&self) -> Option<Instant> {
        let next = [self.deadline, self.check, Some(self.warning)].into_iter().flatten().min();
        self.started.checked_add(next?)
    }

    pub(super) fn check_first_after(&mut self, wait: Duration) {
        self.check = Some(wait);
    }

    fn due(&mut self, waited: Duration) -> Due {
        if self.deadline.take_if(|deadline| waited >= *deadline).is_some() {
            Due::Deadline
        } else if waited >= self.warning {
            self.warning = waited * WARNING_BACKOFF;
            Due::Warning
        } else {
            Due::Nothing
        }
    }
}

impl Node {
    /// When [`Node::handle_timeout`] is next needed.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let join = self.join.as_ref().and_then(|join| join.deadline());
        let leave = self.leaving.as_ref().and_then(|leaving| leaving.deadline());
        let doubt = self.doubts.first().map(|doubt| doubt.until);
        let times = [self.requests.next_check(), self.inquiries.next_check(), join, leave, doubt];
        times.into_iter().flatten().min()
    }

    /// Does what is due. Feed the node what its links hold first, or a process that was stopped
    /// would take its peers for silent.
    pub fn handle_timeout(&mut self) {
        if self.poll_timeout().is_none_or(|time| time > self.now) {
            return;
        }
        let now = self.now;
        self.expire_doubts();
        for id in self.requests.select(|r| r.patience.next_check().is_some_and(|time| time <= now))
        {
            if self.requests.is_pending(id) {
                self.check_request(id);
            }
        }
        let next = self.requests.pending().filter_map(|(_, r)| r.patience.next_check()).min();
        self.requests.clear_next_check();
        self.requests.check_by(next);
        self.expire_inquiries();
        self.expire_join();
        self.advance_leave();
    }

    fn check_request(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        let waited = self.now - request.patience.started;
        let due = request.patience.due(waited);
        request.patience.check = None;
        match &request.work {
            Work::Join => return self.check_join(due),
            // Its time starts when the calls before it have ended.
            Work::Collective(running) if running.is_queued() => return,
            &Work::Send { offer } => self.try_buffer_offer(offer),
            _ => {}
        }
        if !self.requests.is_pending(id) {
            return;
        }
        self.watch_peers(id, waited);
        match due {
            Due::Nothing => {}
            Due::Warning => self.inquire(Asker::Warning(id), id),
            Due::Deadline => self.inquire(Asker::Deadline(id), id),
        }
    }

    fn watch_peers(&mut self, id: RequestId, waited: Duration) {
        let request = &self.requests[id];
        let (group, awaited) = (request.group, self.awaited(request));
        let first = !std::mem::replace(&mut self.requests[id].patience.watching, true);
        // A send looks again for room to buffer its data.
        let mut look_again = matches!(self.requests[id].work, Work::Send { .. });
        for rank in awaited {
            // A peer that closes the world tells all its links, and those of the tree are as old as it.
            let in_tree = |link: &super::link::Link| link.role == super::link::Role::Tree;
            let will_tell = group == GroupId::WORLD
                && self.existing_link(rank).is_some_and(|(_, l)| in_tree(l));
            if first && !will_tell {
                self.tell(rank, &Control::Watch(group));
            }
            if !matches!(self.target(rank), Some(Target::Remote(_))) {
                continue;
            }
            look_again = true;
            if let Some((link, state)) = self.existing_link(rank).map(|(id, link)| (id, link.state))
                && state == State::Open
                && waited >= LINK_CHECK
            {
                if self.links.get(link).is_some_and(|link| !link.has_output()) {
                    self.links.send(link, &Control::Ping);
                }
                self.links.act(Action::CheckLink(link, waited));
            }
        }
        // A collective waits on other peers as it goes on.
        look_again |=
            matches!(self.requests[id].work, Work::Collective(_)) && self.has_remote_link();
        self.requests[id].patience.check = look_again.then_some(waited + LINK_CHECK);
    }

    fn has_remote_link(&self) -> bool {
        let Some(table) = &self.table else { return false };
        let host = table.leader(self.me.id.rank);
        self.links.iter().any(|(_, link)| table.leader(link.peer.rank) != host)
    }

    /// Puts what an inquiry found into words.
    fn stall(&self, id: RequestId, mut blame: Blame) -> Error {
        let request = &self.requests[id];
        let waited = self.now - request.patience.started;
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
