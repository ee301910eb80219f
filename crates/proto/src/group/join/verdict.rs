//! How a join that cannot finish ends, with one cause on every rank.

use std::time::{Duration, Instant};

use super::{Join, Matchmaker, Sequel};
use crate::error::{Party, Phase};
use crate::group::link::{Role, State};
use crate::group::stall::Due;
use crate::group::wire::Control;
use crate::group::{Action, Answer, GroupId, LinkId, Node};
use crate::{Cause, Error};

/// A parent that runs acknowledges a request for the verdict within this time.
const ACKNOWLEDGE: Duration = Duration::from_secs(1);
/// The verdict may wait for a rank further up to give up on its own parent.
const VERDICT: Duration = Duration::from_secs(3);
/// When the root is in a rank's process, that rank's neighbours can say more about its death.
const FIRST_HAND: Duration = Duration::from_millis(200);

/// A failure that waits a moment for a better explanation.
pub(super) struct Grace {
    until: Instant,
    error: Error,
}

impl Join {
    pub(in crate::group) fn deadline(&self) -> Option<Instant> {
        let roll_call = self.roll_call.as_ref().map(|roll| roll.until);
        self.grace.as_ref().map(|grace| grace.until).into_iter().chain(roll_call).min()
    }
}

impl Node {
    pub(in crate::group) fn check_join(&mut self, due: Due) {
        match due {
            Due::Nothing => {}
            Due::Warning => self.diagnose_join().into_iter().for_each(|it| self.verify(it, false)),
            Due::Deadline => self.handle_overdue(None),
        }
    }

    pub(in crate::group) fn expire_join(&mut self) {
        self.end_roll_call_if_due();
        let now = self.now;
        let grace =
            self.join.as_mut().and_then(|join| join.grace.take_if(|grace| grace.until <= now));
        if let Some(Grace { error, .. }) = grace {
            self.fail(GroupId::WORLD, error);
        }
    }

    /// This rank, or one below it, is at its deadline.
    pub(super) fn handle_overdue(&mut self, child: Option<LinkId>) {
        child.into_iter().for_each(|child| self.links.send(child, &Control::Heard));
        let Some((parent, asked)) = self.joining().map(|j| (j.parent, j.grace.is_some())) else {
            return;
        };
        if let Some(verdict) = self.diagnose_join() {
            return self.verify(verdict, true);
        }
        let Some(parent) = parent.filter(|_| !asked) else { return };
        self.forward_check_ins();
        self.links.send(parent, &Control::Overdue);
        let peer = self.party(self.links.get(parent).map_or(0, |link| link.peer.rank));
        self.fail_after(ACKNOWLEDGE, self.unanswered(peer));
    }

    fn verify(&mut self, verdict: Error, is_final: bool) {
        match verdict.cause {
            Cause::MissingRanks => self.call_roll(0, Sequel::Verdict { is_final }),
            _ => self.give_verdict(verdict, is_final),
        }
    }

    pub(super) fn give_verdict(&mut self, verdict: Error, is_final: bool) {
        let Some(join) = self.joining() else { return };
        let awaits_root = join.top.as_ref().is_some_and(|top| top.table.is_some());
        match (is_final, awaits_root) {
            (false, _) => self.warn_ranks(verdict),
            (true, false) => self.fail(GroupId::WORLD, verdict),
            // The last rank may have come just now, and left the root no time to close.
            (true, true) if join.grace.is_none() => self.fail_after(ACKNOWLEDGE, verdict),
            (true, true) => {}
        }
    }

    fn waited_to_join(&self) -> Duration {
        let started = self.join.as_ref().map(|join| self.requests[join.request].patience.started);
        self.now - started.unwrap_or(self.now)
    }

    pub(super) fn parent_heard(&mut self) {
        let now = self.now;
        let grace = self.joining().and_then(|join| join.grace.as_mut());
        if let Some(grace) = grace.filter(|grace| grace.error.cause == Cause::PeerStalled) {
            grace.until = now + VERDICT;
        }
    }

    /// What holds up the join, unless we have a parent, which knows more.
    pub(super) fn diagnose_join(&self) -> Option<Error> {
        let join = self.join.as_ref()?;
        let link = |id: Option<LinkId>| self.links.get(id?);
        if let Some(top) = join.top.as_ref().filter(|top| !top.roster.is_full()) {
            let missing = top.roster.missing_ranks(self.waited_to_join());
            let is_missing =
                |error: &&Error| error.local.rank.is_some_and(|rank| !top.roster.has(rank));
            let straggler = top.stragglers.iter().find(is_missing).cloned();
            return Some(
                straggler.map_or(missing.clone(), |error| error.with_note(&missing.summary)),
            );
        }
        if link(join.parent).is_some_and(|parent| parent.state == State::Open) {
            return None;
        }
        let next = link(join.parent).or(link(join.root));
        let trouble = next.and_then(|link| link.trouble.clone()).or_else(|| join.trouble.clone());
        Some(trouble.unwrap_or_else(|| {
            let peer = match next {
                Some(link) if link.role == Role::Tree => self.party(link.peer.rank),
                Some(_) => Party { host: Some("the root".into()), ..Party::default() },
                None => {
                    Party { host: Some("the first rank on this host".into()), ..Party::default() }
                }
            };
            self.unanswered(peer)
        }))
    }

    pub(super) fn unanswered(&self, peer: Party) -> Error {
        let (local, waited) = (self.local_party(), self.waited_to_join());
        let summary = format!(
            "{local} has waited {:.1} s to join, and {peer} does not answer",
            waited.as_secs_f64()
        );
        let mut error = Error::new(Cause::PeerStalled, summary)
            .with_phase(Phase::Join)
            .with_local(local)
            .with_peer(peer)
            .with_likely("that process is stopped, or its host has dropped off the network")
            .with_advice("check that host, and that process's state in `ps`");
        error.evidence.elapsed = Some(waited);
        error
    }

    pub(super) fn warn_ranks(&mut self, warning: Error) {
        let Some(join) = self.joining() else { return };
        if matches!(warning.cause, Cause::MissingRanks | Cause::PeerStalled) {
            join.missing = warning.ranks.clone();
        }
        let parent = join.parent;
        let control = Control::Warning(warning.clone());
        for link in self.links.select(|link| link.role == Role::Tree) {
            if Some(link) != parent {
                self.links.send(link, &control);
            }
        }
        self.links.act(Action::Warn(warning));
    }

    pub(in crate::group) fn report_unreachable_parent(&mut self) {
        let Some((root, parent)) = self.joining().and_then(|join| join.root.zip(join.parent))
        else {
            return;
        };
        if let Some(trouble) = self.links.get(parent).and_then(|link| link.trouble.clone()) {
            self.links.send(root, &Control::Unreachable(trouble));
        }
    }

    pub(in crate::group) fn answer_root(&mut self, answer: Answer) {
        let me = self.me.id.rank;
        if let Some(root) = self.joining().and_then(|join| join.root) {
            self.links.send(root, &Control::Answer { origin: me, target: me, answer });
        }
    }

    pub(in crate::group) fn join_link_ended(&mut self, id: LinkId, error: Option<Error>) {
        let Some((peer, role, state)) = self.links.get(id).map(|l| (l.peer, l.role, l.state))
        else {
            return;
        };
        let unanswered = self.links.get(id).is_some_and(|link| !link.decoder.has_begun());
        let Some(join) = self.joining() else { return self.links.close(id) };
        // That rank has the table, so whether it said goodbye is among what it sent.
        if role == Role::Direct && join.deferred.iter().any(|(link, _)| *link == id) {
            return join.deferred.push((id, None));
        }
        let table =
            join.top.as_mut().filter(|_| role == Role::Root).and_then(|top| top.table.take());
        let was_parent = join.parent == Some(id);
        join.root = join.root.filter(|&root| root != id);
        join.parent = join.parent.filter(|&parent| parent != id);
        self.links.close(id);
        match (role, table, error) {
            (_, Some(table), _) => {
                self.release_ranks(table).unwrap_or_else(|v| self.peer_violated(peer.rank, v))
            }
            (_, _, Some(error)) if state == State::Dialling => self.fail(GroupId::WORLD, error),
            (Role::Root, _, error) => {
                let mut error = self.root_loss(peer.rank, error);
                if unanswered && error.cause == Cause::PeerExited {
                    error = error.with_note("the root never answered, so its join may also have ended without this process");
                }
                self.fail_after(FIRST_HAND, error);
            }
            (_, _, error) => {
                let mut error = self.loss(peer.rank, error);
                if was_parent && unanswered && error.cause == Cause::PeerExited {
                    let me = self.me.id.rank;
                    error = error.with_note(format!("it had sent nothing, so it is also possible that the job ran with another process as rank {me}"));
                }
                self.fail(GroupId::WORLD, error);
            }
        }
    }

    fn root_loss(&self, rank: u32, error: Option<Error>) -> Error {
        if rank != Matchmaker::NO_RANK
            || error.as_ref().is_some_and(|e| e.cause != Cause::PeerExited)
        {
            return self.loss(rank, error);
        }
        let local = self.local_party();
        Error::new(Cause::PeerExited, "the process that made the unique id exited during the join")
            .with_phase(Phase::Join)
            .with_note(format!("its connection to {local} ended"))
            .with_local(local)
            .with_advice("keep that process alive until every rank's init has returned")
    }

    fn fail_after(&mut self, wait: Duration, error: Error) {
        let until = self.now + wait;
        if let Some(join) = self.joining() {
            join.grace = Some(Grace { until, error });
        }
    }
}
