//! The handshakes that a listener runs side by side.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rankwire_proto::handshake::{Admission, Answer, Answering, Caller, MAX_MESSAGE_LEN, Refusal};
use rankwire_proto::log;
use slab::Slab;

use crate::failure::would_block;
use crate::random_bytes;
use crate::stream::Stream;
use crate::tls::{Keys, Session};

/// How long a caller may take over its hello. A dial that is dropped here just tries again.
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// How long it may take over its proof. By then it counts itself connected, and may be stopped in
/// a debugger or starved of CPU, so dropping it early would look like our death.
const PROOF_TIMEOUT: Duration = Duration::from_secs(600);
/// At the cap, a caller that has owed its proof for this long may be dropped: it may be a replay.
const PROOF_GRACE: Duration = Duration::from_secs(10);

/// Up to this many silent callers may well be real ones, whose hellos are on their way.
const CROWD: usize = 32;

/// How many handshakes all listeners of this process have pending. They share its descriptors.
static IN_PROCESS: AtomicUsize = AtomicUsize::new(0);

/// One accepted socket that has not proven itself.
pub(super) struct Pending {
    pub(super) stream: Stream,
    pub(super) peer: Option<SocketAddr>,
    pub(super) handshake: Answering,
    pub(super) since: Instant,
    serial: u64,
    /// A caller that has proven the key, and its TLS handshake.
    pub(super) tls: Option<(Caller, Box<Session>)>,
}

/// What a caller must do to be admitted.
pub(super) struct Requirements {
    pub(super) admission: Admission,
    pub(super) same_user: bool,
    pub(super) keys: Option<Keys>,
}

/// How a pending handshake ended.
#[derive(Debug)]
pub(super) enum HandshakeEnd {
    Admitted(Caller),
    Refused(Refusal, Option<Caller>),
    Foreign,
    HungUp,
    Silent,
}

impl Pending {
    pub(super) fn new(stream: Stream, peer: Option<SocketAddr>, now: Instant, serial: u64) -> Self {
        Self { stream, peer, handshake: Answering::default(), since: now, serial, tls: None }
    }

    /// Reads what has come, and answers it. With `closed`, no further event will come.
    pub(super) fn advance(
        &mut self,
        requirements: &Requirements,
        closed: bool,
    ) -> Option<HandshakeEnd> {
        let admission = &requirements.admission;
        loop {
            if let Some((caller, tls)) = &mut self.tls {
                return match tls.shake_hands(self.stream.as_fd(), &[]) {
                    Ok(done) => done.then_some(HandshakeEnd::Admitted(*caller)),
                    // The dialler reports this, and tries again.
                    Err(_) => Some(HandshakeEnd::HungUp),
                };
            }
            let mut room = [0; MAX_MESSAGE_LEN];
            let bytes = match self.stream.receive(&mut room[..self.handshake.wanted(admission)]) {
                Err(error) if would_block(&error) => return None,
                Ok([]) | Err(_) => return Some(HandshakeEnd::HungUp),
                Ok(bytes) => bytes,
            };
            let is_hello = !self.handshake.is_greeted();
            let mut answer = self.handshake.receive(admission, bytes, random_bytes);
            if requirements.same_user
                && is_hello
                && answer.is_some()
                && let Some(uid) = self.stream.other_user()
            {
                answer = Some(Answer::turn_away(Refusal::User(uid)));
            }
            match answer {
                Some(Answer::Admit(caller)) => match requirements.keys.as_ref().map(Keys::accept) {
                    None => return Some(HandshakeEnd::Admitted(caller)),
                    Some(Ok(tls)) => self.tls = Some((caller, tls)),
                    Some(Err(_)) => return Some(HandshakeEnd::HungUp),
                },
                Some(Answer::Foreign) => return Some(HandshakeEnd::Foreign),
                Some(Answer::Refuse { refusal, caller, reply }) => {
                    if !reply.is_empty() {
                        let _ = self.stream.send_whole(&reply);
                    }
                    return Some(HandshakeEnd::Refused(refusal, caller));
                }
                Some(Answer::Reply(reply)) => {
                    if self.stream.send_whole(&reply).is_err() {
                        return Some(HandshakeEnd::HungUp);
                    }
                    log::trace!("{}: answered the hello, and awaiting the proof", self.stream);
                }
                None => {}
            }
            // After a hang-up, read on to the end of the stream, since no event will announce it.
            if !closed && self.tls.is_none() {
                return None;
            }
        }
    }
}

/// The pending handshakes, by slot and by age.
#[derive(Default)]
pub(super) struct PendingSet {
    slots: Slab<Pending>,
    /// From serial number to slot, for those that have sent no valid hello.
    awaiting_hello: BTreeMap<u64, u16>,
    /// The same, for those that owe their proof.
    awaiting_proof: BTreeMap<u64, u16>,
}

impl PendingSet {
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn len_in_process() -> usize {
        IN_PROCESS.load(Relaxed)
    }

    pub(super) fn any_awaiting_proof(&self) -> bool {
        !self.awaiting_proof.is_empty()
    }

    pub(super) fn expected_callers(&self) -> impl Iterator<Item = Caller> {
        self.awaiting_proof
            .values()
            .filter_map(|&slot| self.slots[slot.into()].handshake.expected_caller())
    }

    /// The silent callers alone, if they are many.
    pub(super) fn into_crowd(mut self) -> Option<Self> {
        while let Some((_, &slot)) = self.awaiting_proof.first_key_value() {
            self.remove(slot);
        }
        (self.len() > CROWD).then_some(self)
    }

    pub(super) fn next_slot(&self) -> u16 {
        self.slots.vacant_key() as u16
    }

    pub(super) fn insert(&mut self, pending: Pending) {
        let slot = self.next_slot();
        let queue = if pending.handshake.is_greeted() {
            &mut self.awaiting_proof
        } else {
            &mut self.awaiting_hello
        };
        queue.insert(pending.serial, slot);
        self.slots.insert(pending);
        IN_PROCESS.fetch_add(1, Relaxed);
    }

    pub(super) fn get_mut(&mut self, slot: u16) -> Option<&mut Pending> {
        self.slots.get_mut(slot.into())
    }

    /// Moves a handshake to the right queue after it has advanced.
    pub(super) fn requeue(&mut self, slot: u16) {
        let pending = &self.slots[slot.into()];
        if pending.handshake.is_greeted() && self.awaiting_hello.remove(&pending.serial).is_some() {
            self.awaiting_proof.insert(pending.serial, slot);
        }
    }

    pub(super) fn remove(&mut self, slot: u16) -> Pending {
        let pending = self.slots.remove(slot.into());
        IN_PROCESS.fetch_sub(1, Relaxed);
        self.awaiting_proof
            .remove(&pending.serial)
            .or_else(|| self.awaiting_hello.remove(&pending.serial));
        pending
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u16, &Pending)> {
        self.slots.iter().map(|(slot, pending)| (slot as u16, pending))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (u16, &mut Pending)> {
        self.slots.iter_mut().map(|(slot, pending)| (slot as u16, pending))
    }

    /// The handshake whose time runs out first, and when.
    pub(super) fn next_expiry(&self) -> Option<(Instant, u16)> {
        let silent = self.oldest(&self.awaiting_hello, HELLO_TIMEOUT);
        silent.into_iter().chain(self.oldest(&self.awaiting_proof, PROOF_TIMEOUT)).min()
    }

    /// The handshake to drop when room is needed.
    pub(super) fn next_to_evict(&self, now: Instant) -> Option<u16> {
        let overdue =
            || self.oldest(&self.awaiting_proof, PROOF_GRACE).filter(|(at, _)| *at <= now);
        self.oldest(&self.awaiting_hello, Duration::ZERO).or_else(overdue).map(|(_, slot)| slot)
    }

    fn oldest(&self, queue: &BTreeMap<u64, u16>, after: Duration) -> Option<(Instant, u16)> {
        queue.first_key_value().map(|(_, &slot)| (self.slots[slot.into()].since + after, slot))
    }
}

impl Drop for PendingSet {
    fn drop(&mut self) {
        IN_PROCESS.fetch_sub(self.len(), Relaxed);
    }
}
