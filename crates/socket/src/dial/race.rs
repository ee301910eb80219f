//! Starting, racing and retrying a dial's attempts.

use std::io;
use std::time::{Duration, Instant};

use rankwire_proto::handshake::{Caller, Message};
use rankwire_proto::judge::Outcome;
use rankwire_proto::{Result, log, printable};

use super::attempt::{Attempt, AttemptState};
use super::path::REPLY_PATIENCE;
use super::{Dial, Target};
use crate::failure::errno;
use crate::tls::Keys;
use crate::{Connection, Event};

/// The older of two sockets is kept this long, because ARP gives its verdict only after 3 s.
const VERDICT_PATIENCE: Duration = Duration::from_secs(5);
/// How long the next target waits for one that has connected and not yet been answered.
const REPLY_HEAD_START: Duration = Duration::from_millis(500);

type Progress = Result<Option<Connection>>;

impl Dial {
    pub(super) fn race(&mut self, event: Option<&Event>, now: Instant) -> Progress {
        if let Some(event) = event
            && let Some(connection) = self.advance_attempt(event.slot().into(), Some(event), now)?
        {
            return Ok(Some(connection));
        }
        self.collect_lookups(now);
        for index in 0..self.paths.len() {
            let path = &self.paths[index];
            let is_due = match path.started {
                Some(_) => path.due.is_some_and(|due| due <= now),
                None => {
                    // The caller may have read its clock before it made the dial.
                    self.next_start <= now.max(self.started)
                        || path.target.starts_with_previous
                            && self.paths[..index].iter().all(|p| p.started.is_some())
                }
            };
            if is_due && let Some(connection) = self.try_path(index, now)? {
                return Ok(Some(connection));
            }
        }
        let is_spent = self.attempts.is_empty() && self.paths.iter().all(|path| path.given_up);
        if is_spent { Err(self.diagnosis(now)) } else { Ok(None) }
    }

    fn try_path(&mut self, index: usize, now: Instant) -> Progress {
        let path = &mut self.paths[index];
        if path.started.is_none() {
            path.started = Some(now);
            self.next_start = now + path.head_start();
        }
        path.due = None;
        if path.target.host().is_some() {
            self.look_up(index, now);
            return Ok(None);
        }
        if let Some(connection) = self.make_room(index, now)? {
            return Ok(Some(connection));
        }
        let path = &mut self.paths[index];
        if path.due.is_some() || path.given_up {
            return Ok(None);
        }
        if self.keys.is_none() && path.target.address().is_some() {
            let settings = self.options.settings.as_ref().map_err(Clone::clone)?;
            self.options.credentials = settings.for_tcp(&self.options.credentials)?;
            self.keys = Keys::new(&self.options.credentials)?;
        }
        path.evidence.attempts += 1;
        match Attempt::start(&path.target, index, &self.options, now) {
            Ok(attempt) => {
                log::debug!(
                    "{}: dialling {} for a {} connection, attempt {}",
                    attempt.stream,
                    describe_target(&path.target),
                    self.options.socket_type,
                    path.evidence.attempts
                );
                let slot = self.attempts.insert(attempt);
                self.advance_attempt(slot, None, now)
            }
            Err(outcome) => {
                self.fail(index, outcome, now);
                Ok(None)
            }
        }
    }

    /// Leaves a path with at most one socket. A timer can come due while this process is off the
    /// CPU, so each is first asked whether it has got further, which reschedules the path.
    fn make_room(&mut self, index: usize, now: Instant) -> Progress {
        let slots = |dial: &Self| -> Vec<usize> {
            dial.attempts.iter().filter(|(_, a)| a.path == index).map(|(slot, _)| slot).collect()
        };
        for slot in slots(self) {
            if let Some(connection) = self.advance_attempt(slot, Some(&Event::any()), now)? {
                return Ok(Some(connection));
            }
        }
        if let [a, b] = slots(self)[..]
            && self.paths[index].due.is_none()
        {
            let (older, younger) =
                if self.attempts[a].started <= self.attempts[b].started { (a, b) } else { (b, a) };
            let oldest = &self.attempts[older];
            let keep_older = oldest.has_sent_hello || now - oldest.started < VERDICT_PATIENCE;
            let dropped = self.attempts.remove(if keep_older { younger } else { older });
            log::trace!("{}: no answer, so a fresh socket takes its place", dropped.stream);
            let evidence = &mut self.paths[index].evidence;
            evidence.unanswered_syns += dropped.unanswered_syns();
            evidence.silent_since += u32::from(!dropped.has_sent_hello);
        }
        Ok(None)
    }

    fn advance_attempt(&mut self, slot: usize, event: Option<&Event>, now: Instant) -> Progress {
        let Some(attempt) = self.attempts.get_mut(slot) else { return Ok(None) };
        let index = attempt.path;
        let had_sent_hello = attempt.has_sent_hello;
        let mut step = attempt.advance(event, self.keys.as_ref());
        if event.is_none() && matches!(step, AttemptState::Waiting | AttemptState::Won(_)) {
            let stream = &mut attempt.stream;
            let watched = stream
                .watch_writes(!attempt.has_sent_hello)
                .and_then(|()| stream.register(self.registration.as_ref(), slot as u16));
            if let Err(error) = watched {
                step = AttemptState::Lost(Outcome::Local(errno(&error)));
            }
        }
        match step {
            AttemptState::Waiting if attempt.has_sent_hello && !had_sent_hello => {
                log::trace!("{}: connected, and the hello is sent", attempt.stream);
                self.paths[index].due = Some(now + REPLY_PATIENCE);
                if self.is_newest(index) {
                    self.next_start = now + REPLY_HEAD_START;
                }
            }
            AttemptState::Waiting if event.is_none() => self.paths[index].schedule_race(now),
            AttemptState::Waiting => {}
            AttemptState::Won(_) if self.yield_to_device(index, now) => {}
            AttemptState::Won(proof) => return Ok(Some(self.win(slot, proof, event, now))),
            AttemptState::Lost(outcome) => {
                self.attempts.remove(slot);
                self.paths[index].evidence.poll_events = event.and_then(Event::poll_events);
                self.fail(index, outcome, now);
            }
            AttemptState::Denied(refusal) => {
                let attempt = self.attempts.remove(slot);
                log::debug!("{}: the listener refuses for good: {refusal:?}", attempt.stream);
                self.paths[index].evidence.record(Outcome::Refused(refusal));
                return Err(self.diagnosis(now));
            }
        }
        Ok(None)
    }

    pub(super) fn fail(&mut self, index: usize, outcome: Outcome, now: Instant) {
        let has_connected = self.attempts.iter().any(|(_, a)| a.path == index && a.has_sent_hello);
        let path = &mut self.paths[index];
        if has_connected {
            path.due = Some(now + REPLY_PATIENCE);
        } else {
            path.schedule_retry(Some(&outcome), self.options.retry, now);
        }
        log::debug!(
            "dialling {} failed: {}; {}",
            describe_target(&path.target),
            describe_outcome(&outcome),
            match path.due {
                Some(due) => format!("next attempt in {:.1?}", due - now),
                None => "giving it up".into(),
            }
        );
        path.evidence.record(outcome);
        if path.given_up {
            self.attempts.retain(|_, attempt| attempt.path != index);
        }
        if self.is_newest(index) {
            self.next_start = self.next_start.min(now);
        }
    }

    /// When a listener starts late, chance decides which path's retry finds it first. If a plain
    /// path wins that way, it is dropped once, so that the interface that the user named gets
    /// another try. Says whether it was.
    fn yield_to_device(&mut self, winner: usize, now: Instant) -> bool {
        let (before, [plain, ..]) = self.paths.split_at_mut(winner) else { return false };
        let Some(bound) = before.iter_mut().find(|path| {
            let was_refused = matches!(
                path.evidence.outcome,
                Some(Outcome::Failed { errno: libc::ECONNREFUSED, .. })
            );
            path.target.device.is_some() && was_refused && !path.given_up
        }) else {
            return false;
        };
        if plain.target.device.is_some() || std::mem::replace(&mut plain.has_yielded, true) {
            return false;
        }
        log::debug!("trying {} once more before the plain route", describe_target(&bound.target));
        bound.due = Some(now);
        plain.due = Some(now + bound.head_start());
        self.attempts.retain(|_, attempt| attempt.path != winner);
        true
    }

    /// Whether this is the path that started last, which the next one is waiting for.
    fn is_newest(&self, index: usize) -> bool {
        self.paths.get(index + 1).is_none_or(|next| next.started.is_none())
    }

    fn win(
        &mut self,
        slot: usize,
        proof: Option<Message>,
        event: Option<&Event>,
        now: Instant,
    ) -> Connection {
        let Attempt { stream, path, tls, handshake, .. } = self.attempts.remove(slot);
        let options = &self.options;
        let address = self.paths[path].target.address();
        if address.is_some() {
            // Keepalives cost system calls, so only the winner gets them. The link works without.
            let _ = options.tuning.keep_alive(&stream.socket());
        }
        log::debug!(
            "{stream}: connected to {}, listener id {:#x}{}",
            describe_target(&self.paths[path].target),
            handshake.listener_id(),
            if tls.is_some() { ", with TLS" } else { "" }
        );
        let peer = Caller { id: handshake.listener_id(), socket_type: options.socket_type };
        let mut connection = Connection::new(stream, peer, address, &options.tuning).with_tls(tls);
        if options.credentials.key().is_some() {
            connection = connection.with_unsent_proof(proof, now);
        }
        if let Some(event) = event.filter(|event| event.is_closed()) {
            connection.handle_event(event);
        }
        self.finding = self.route_mismatch(path, &connection, now);
        connection
    }
}

fn describe_target(target: &Target) -> String {
    let device = target.device.as_ref().map(|device| format!(" via {device}")).unwrap_or_default();
    printable(&format!("{target}{device}")).into_owned()
}

fn describe_outcome(outcome: &Outcome) -> String {
    match outcome {
        Outcome::Local(errno) | Outcome::Failed { errno, icmp: None } => {
            io::Error::from_raw_os_error(*errno).to_string()
        }
        // `Debug` escapes any text that came from a peer.
        other => format!("{other:?}"),
    }
}
