//! What the end of a link says about the rank at its other end.

use std::time::{Duration, Instant};

use crate::group::link::{Role, State};
use crate::group::{Answer, GroupId, LinkId, Node};
use crate::{Cause, Error};

/// How long the tree may take to explain an end that could be an echo.
const BENEFIT_OF_DOUBT: Duration = Duration::from_millis(200);
/// How long a tree that is held up may take, if the peer may never have seen the link.
const LONGEST_DOUBT: Duration = Duration::from_secs(5);
/// How many questions wait for one doubt. Any more are answered at once.
const MAX_HELD: usize = 1 << 16;

/// A rank whose link ended before it could say why. It may have left while we dialled it, or have
/// failed with the cause stuck behind a large message.
pub(in crate::group) struct Doubt {
    rank: u32,
    pub until: Instant,
    error: Error,
    sign: Sign,
    /// The origin and target of each question that the tree would have passed through that rank.
    held: Vec<(u32, u32)>,
}

/// What showed that the rank may have gone.
#[derive(Clone, Copy, PartialEq)]
enum Sign {
    /// A dial found it gone, which is no sign of a crash.
    FailedDial,
    EndedLink,
    /// A link ended on which nothing had come, so the peer may never have seen it. The doubt is
    /// renewed up to this time, or until the tree answers.
    UnseenLink {
        renew_until: Option<Instant>,
    },
}

impl Node {
    pub(in crate::group) fn link_ended(&mut self, id: LinkId, error: Option<Error>) {
        let Some(link) = self.links.get(id) else { return };
        let (rank, state, needed) = (link.peer.rank, link.state, link.needed);
        // A peer that has given up on a black hole cannot say so through it.
        let error = link.trouble.clone().filter(|it| it.cause == Cause::MtuBlackHole).or(error);
        // When both dial at once, the peer may drop a dial that has just got through.
        let dropped = link.second && !link.decoder.has_begun() && error.is_none();
        // A peer answers our goodbye by closing.
        let expected = matches!(state, State::Finishing | State::Draining);
        let says_nothing = dropped || expected || link.role == Role::Stray;
        let doubt = match link.role {
            Role::Direct => Some(BENEFIT_OF_DOUBT),
            // If the tree is broken here, that explains the others, so it goes first.
            _ => link.decoder.is_mid_frame().then_some(BENEFIT_OF_DOUBT / 2),
        };
        // It may have failed and gone before it read our proof, with no link to say why on.
        let unseen = link.role == Role::Direct && !link.decoder.has_begun();
        if self.table.is_none() && !says_nothing {
            return self.join_link_ended(id, error);
        }
        self.unlink(id);
        match (state, error) {
            _ if says_nothing || self.has_said_goodbye() => {}
            (State::Dialling, Some(error)) if error.cause == Cause::PeerExited => {
                match self.doubts.last() {
                    // What is in doubt may be why it has gone.
                    Some(&Doubt { until, .. }) => {
                        let sign = Sign::FailedDial;
                        self.doubts.push(Doubt { rank, until, error, sign, held: Vec::new() })
                    }
                    None => self.peer_left(rank, error),
                }
            }
            // It may yet dial us.
            (State::Dialling, _) if !needed => self.peers.entry(rank).or_default().unlinked = false,
            (_, error) => {
                let error = self.loss(rank, error);
                if let Some(doubt) = doubt.filter(|_| error.cause == Cause::PeerExited) {
                    let longest =
                        self.timeout.map_or(LONGEST_DOUBT, |it| LONGEST_DOUBT.min(it / 2));
                    let sign = match unseen {
                        true => Sign::UnseenLink { renew_until: Some(self.now + longest) },
                        false => Sign::EndedLink,
                    };
                    let until = self.now + doubt;
                    self.doubt(Doubt { rank, until, error, sign, held: Vec::new() });
                } else {
                    self.bury(rank, error);
                }
            }
        }
    }

    fn doubt(&mut self, doubt: Doubt) {
        let (rank, at) = (doubt.rank, self.doubts.partition_point(|it| it.until <= doubt.until));
        self.doubts.insert(at, doubt);
        self.ask(rank);
    }

    /// Takes an answer about a rank, if it was a doubt that asked.
    pub(in crate::group) fn settle_doubt(&mut self, rank: u32, answer: &Answer) -> bool {
        let mut doubted = false;
        for doubt in self.doubts.iter_mut().filter(|doubt| doubt.rank == rank) {
            doubted |= doubt.sign != Sign::FailedDial;
            if let Sign::UnseenLink { renew_until } = &mut doubt.sign {
                *renew_until = None;
            }
        }
        if doubted && matches!(answer, Answer::Left) && !self.is_gone(rank) {
            self.peer_said_goodbye(rank);
        }
        doubted
    }

    pub(in crate::group) fn expire_doubts(&mut self) {
        let now = self.now;
        let due: Vec<Doubt> = self.doubts.extract_if(.., |doubt| doubt.until <= now).collect();
        for doubt in due {
            let explained = self.is_gone(doubt.rank) || self.knows_world_failed();
            let may_wait =
                matches!(doubt.sign, Sign::UnseenLink { renew_until: Some(end) } if now < end);
            if may_wait && !explained {
                self.doubt(Doubt { until: now + BENEFIT_OF_DOUBT, ..doubt });
                continue;
            }
            let Doubt { rank, error, sign, held, .. } = doubt;
            match sign {
                Sign::FailedDial if self.is_gone(rank) => {}
                Sign::FailedDial => self.peer_left(rank, error),
                Sign::EndedLink => self.bury(rank, error),
                Sign::UnseenLink { .. } => self.bury(rank, self.first_cause(GroupId::WORLD, error)),
            }
            held.into_iter().for_each(|(origin, target)| self.route_ask(origin, target));
        }
    }

    /// Keeps a question while the next rank on its way is in doubt. An answer that came before
    /// the cause would have the asker blame a rank that only went because of it.
    pub(in crate::group) fn hold_ask(&mut self, origin: u32, target: u32) -> bool {
        let me = self.me.id.rank;
        let next = self.table.as_ref().and_then(|table| table.toward(me, target));
        let Some(next) = next.filter(|&next| origin != me && !self.is_gone(next)) else {
            return false;
        };
        let doubt = self.doubts.iter_mut().find(|doubt| doubt.rank == next);
        let Some(doubt) = doubt.filter(|doubt| doubt.held.len() < MAX_HELD) else { return false };
        doubt.held.push((origin, target));
        true
    }

    /// The error for a link to `rank` that ended with no goodbye.
    pub(in crate::group) fn loss(&self, rank: u32, error: Option<Error>) -> Error {
        let (local, peer) = (self.local_party(), self.party(rank));
        let errno = match error {
            Some(error) if error.cause != Cause::PeerExited => return error,
            error => error.and_then(|error| error.evidence.errno),
        };
        let when =
            if self.table.is_some() { "without closing the group" } else { "during the join" };
        let how = if errno.is_some() { "was reset" } else { "was closed" };
        let mut likely =
            "it crashed, was killed (by the OOM killer, say), or returned early".to_owned();
        if errno.is_some() && peer.host != local.host {
            likely += "; if it did not, a firewall or NAT on the way reset the connection";
        }
        let mut error = Error::new(Cause::PeerExited, format!("{peer} exited {when}"))
            .with_phase(self.phase())
            .with_note(format!("its connection to {local} {how}, with no goodbye"))
            .with_likely(likely)
            .with_advice(format!(
                "read rank {rank}'s own output and exit status, and dmesg on its host"
            ))
            .with_local(local)
            .with_peer(peer);
        error.evidence.errno = errno;
        self.add_last_words(rank, error)
    }

    /// Puts a death that we saw before the `error` that `rank` has gone without a word. A member
    /// that dies as it closes fails the group only on the ranks that its `Leave` did not reach.
    ///
    /// The failure of a group that this one was made from goes first too. A member that it has
    /// reached leaves the groups that it can no longer make.
    pub(in crate::group) fn first_cause(&self, id: GroupId, error: Error) -> Error {
        let Some(group) = self.groups.get(&id) else { return error };
        let went_silently = error.peer.rank.is_none_or(|rank| !group.left.contains(rank));
        let death = self.dead.iter().find(|dead| went_silently && group.left.contains(dead.0));
        let inherited = || group.ancestors.iter().find_map(|&ancestor| self.failure(ancestor));
        match death.map(|death| &death.1).or_else(inherited) {
            Some(cause) => cause.clone().with_note(&error.summary),
            None => error,
        }
    }

    /// Adds the failure that a rank last told us of, which may be why it has gone.
    pub(in crate::group) fn add_last_words(&self, rank: u32, error: Error) -> Error {
        let Some((when, words)) = self.peers.get(&rank).and_then(|p| p.last_words.as_deref())
        else {
            return error;
        };
        let ago = (self.now - *when).as_secs_f64();
        error.with_note(format!("{ago:.1} s earlier, a group of rank {rank} had failed: {words}"))
    }

    pub(in crate::group) fn note_last_words(&mut self, rank: u32, words: String) {
        self.peers.entry(rank).or_default().last_words = Some(Box::new((self.now, words)));
    }

    /// Fails every group that holds a rank which is dead or out of reach.
    pub(super) fn bury(&mut self, rank: u32, error: Error) {
        if self.is_gone(rank) {
            return;
        }
        self.dead.push((rank, error.clone()));
        if self.closed.world.as_ref().is_some_and(|world| !world.left.contains(rank)) {
            self.relay(&error, Some(rank));
        }
        let holding = self.groups.iter().filter_map(|(&id, group)| {
            let holds =
                group.members.as_ref()?.rank_of(rank).is_some() && !group.left.contains(rank);
            holds.then_some(id)
        });
        let mut holding: Vec<GroupId> = holding.collect();
        // Every link hears of the world's failure, and then needs no aside about the others.
        holding.sort_unstable_by_key(|&id| id != GroupId::WORLD);
        holding.into_iter().for_each(|id| self.spread(id, error.clone(), Some(rank)));
        self.lose_offers(self.offers_to(rank), &error);
        self.peer_left(rank, error);
    }
}
