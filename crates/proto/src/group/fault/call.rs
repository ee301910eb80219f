//! Why a call, or the group that it is on, has failed.

use std::time::Duration;

use super::Fault;
use crate::error::{Party, Phase};
use crate::group::directory::Directory;
use crate::group::ids::PeerId;
use crate::group::wire::{Blame, Call, Violation};
use crate::{Cause, Error, RankSet};

/// An abort's reason is cut to this many bytes.
const MAX_REASON: usize = 1024;

pub(crate) enum CallFault<'a> {
    Aborted(&'a str),
    /// An error that was meant for this rank's caller, and now fails the group. The other ranks must
    /// not take it for their own.
    Own(Error),
    Violation(PeerId, Violation),
    /// `ours` is unknown if the call was made long ago.
    Mismatch {
        number: u64,
        peer: u32,
        ours: Option<Call>,
        theirs: Call,
    },
    /// The call after a cancelled one was not the same.
    NotRepeated {
        cancelled: Call,
        next: Call,
    },
    SaidGoodbye(u32),
    /// A `call` needs a rank that has left.
    Left {
        rank: u32,
        call: &'a str,
    },
    /// A receive from anyone has nobody left to hear from.
    Deserted {
        call: &'a str,
    },
    /// `awaited` is who the call waits for directly, and `blame` what they and others have said.
    Stalled {
        call: &'a str,
        waited: Duration,
        awaited: &'a [u32],
        blame: Blame,
    },
    TooLong {
        from: u32,
        tag: i32,
        len: usize,
        capacity: usize,
    },
    /// A close has not delivered everything to these ranks, for this reason.
    NotDelivered {
        why: &'a Error,
        ranks: &'a RankSet,
    },
}

impl Fault for CallFault<'_> {
    fn into_error(self, directory: &Directory) -> Error {
        let (me, local) = (directory.rank(), directory.local_party());
        let only_me: RankSet = [me].into_iter().collect();
        let error = match self {
            Self::Aborted(reason) => {
                let reason = &reason[..reason.floor_char_boundary(MAX_REASON)];
                Error::new(Cause::Aborted, format!("{local} aborted the group: {reason}"))
                    .with_ranks(only_me)
            }
            Self::Own(mut error) => {
                if error.local.rank.is_none() {
                    let Party { address, interface, .. } = error.local.clone();
                    error.local = Party { address, interface, ..local };
                    error.summary = format!("{} failed: {}", error.local, error.summary);
                }
                return if error.ranks.is_empty() { error.with_ranks(only_me) } else { error };
            }
            Self::Violation(peer, Violation(what)) => {
                let peer = directory.party_of(peer);
                Error::new(Cause::NotAPeer, format!("{peer} broke the protocol"))
                    .with_note(format!(
                        "it passed the handshake with {local}, and then sent {what}"
                    ))
                    .with_likely("bytes were changed on the way, or its memory is corrupt")
                    .with_advice("RANKWIRE_ENCRYPT=1 detects changes on the way")
                    .with_peer(peer)
            }
            Self::Mismatch { number, peer, ours, theirs } => {
                let ours = ours.map_or("another collective".into(), |call| call.to_string());
                let summary = format!(
                    "ranks disagree on collective {} of the group: rank {me} called {ours}, \
                     and rank {peer} called {theirs}",
                    number.saturating_add(1),
                );
                let peer = directory.party(peer);
                Error::new(Cause::CallMismatch, summary)
                    .with_note(format!("seen by {local}, in a frame from {peer}"))
                    .with_ranks(only_me)
                    .with_peer(peer)
                    .with_advice(
                        "make the same collectives on every rank, in one order, with equal sizes",
                    )
            }
            Self::NotRepeated { cancelled, next } => {
                let how = if cancelled == next { "with other data" } else { "in its place" };
                let summary =
                    format!("{local} cancelled {cancelled}, and then called {next} {how}");
                Error::new(Cause::CallMismatch, summary)
                    .with_ranks(only_me)
                    .with_advice("repeat the cancelled call first, or shrink to a new group")
            }
            Self::SaidGoodbye(rank) => {
                let summary = format!("rank {rank} has closed its groups");
                Error::new(Cause::PeerExited, summary).with_peer(directory.party(rank))
            }
            Self::Left { rank, call } => {
                let peer = directory.party(rank);
                let summary = format!("{peer} has left the group, and {local} needs it for {call}");
                Error::new(Cause::PeerExited, summary)
                    .with_likely("it made fewer calls than the others, or closed the group on an error of its own")
                    .with_advice(format!("read rank {rank}'s own output"))
                    .with_peer(peer)
            }
            // It names no rank, because it cannot tell which was to send.
            Self::Deserted { call } => {
                let summary = format!(
                    "every other rank has left the group, and {local} needs one for {call}"
                );
                Error::new(Cause::PeerExited, summary)
                    .with_likely(
                        "the sender made fewer calls, or closed the group on an error of its own",
                    )
                    .with_advice("read the other ranks' own output")
            }
            Self::Stalled { call, waited, awaited, mut blame } => {
                let wait = format!("{local} has waited {:.1} s in {call}", waited.as_secs_f64());
                if let Some(trouble) = blame.trouble.take() {
                    return trouble.with_note(wait);
                }
                let mut error = stalled(directory, &wait, awaited, blame);
                error.evidence.elapsed = Some(waited);
                error
            }
            Self::TooLong { from, tag, len, capacity } => {
                let mut error = Error::invalid(format!(
                    "the message from rank {from} with tag {tag} is {len} bytes long, \
                     and the buffer holds {capacity}"
                ));
                error.evidence.length = Some(len as u64);
                return error
                    .with_peer(directory.party(from))
                    .with_advice("receive it again into a larger buffer");
            }
            Self::NotDelivered { why, ranks } => {
                let verb = if ranks.len() == 1 { "has" } else { "have" };
                let note = format!(
                    "as far as rank {me} knows, {} {verb} not taken the last bytes that it sent",
                    ranks.named()
                );
                return why.clone().with_note(note).with_phase(Phase::Close);
            }
        };
        error.with_phase(directory.phase()).with_local(local)
    }
}

fn stalled(directory: &Directory, wait: &str, awaited: &[u32], mut blame: Blame) -> Error {
    let is_other = |rank: &u32| *rank != directory.rank();
    // A peer may remember a time when this rank was stopped or starved.
    blame.silent = blame.silent.iter().filter(is_other).collect();
    let mut culprits = blame.idle.clone();
    culprits.merge(&blame.silent);
    // A receive from anyone cannot tell which rank was to send, or ask past one that has left.
    let is_deserted = culprits.is_empty() && !blame.left.is_empty();
    let is_deadlock = culprits.is_empty() && !blame.waiting.is_empty();
    if culprits.is_empty() && !is_deserted {
        culprits = blame.waiting.iter().chain(awaited.iter().copied()).filter(is_other).collect();
    }
    let first = culprits.iter().next().map(|rank| directory.party(rank));
    let who = match &first {
        None if awaited.is_empty() => "any rank".into(),
        None => "a rank that waits for a message from anyone".into(),
        Some(party) if culprits.len() == 1 => party.to_string(),
        Some(_) => culprits.named(),
    };
    let mut error = Error::new(Cause::PeerStalled, format!("{wait} for {who}"))
        .with_ranks(culprits)
        .with_peer(first.unwrap_or_default());
    let notes = [
        (&blame.idle, "running, and not in this call or any other"),
        (&blame.silent, "does not answer, though its connections are still open"),
        (&blame.waiting, "waiting in another call"),
        (&blame.left, "no longer in the group"),
    ];
    for (ranks, state) in notes.into_iter().filter(|(ranks, _)| !ranks.is_empty()) {
        error = error.with_note(format!("{}: {state}", ranks.named()));
    }
    let likely = if is_deserted {
        "a rank left without sending that message, or the sender is stuck or cut off"
    } else if is_deadlock {
        "a deadlock: these ranks wait for each other, in different calls"
    } else if blame.silent.is_empty() {
        "a rank is slow, is stuck outside rankwire, or skips this call"
    } else {
        "a process is stopped (by SIGSTOP, a debugger or a frozen cgroup) or swapping"
    };
    error.with_likely(likely).with_advice(
        "look at its stack, or run `rankwire status` on its host; \
         if it is only slow, raise RANKWIRE_TIMEOUT",
    )
}
