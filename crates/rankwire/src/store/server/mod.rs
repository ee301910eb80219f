//! The store as a proxy handler.

use bytes::Bytes;
use rankwire_proxy::{Call, Handler, HandlerError, Op, Release, Step};

use super::table::Table;
use super::waits::{Name, Need, Wait, Waits};
use super::wire::{Command, DONE, FAILED, GIVEN_UP, Packet};
use super::{MAX_KEY, MAX_TOTAL};
use crate::{Error, Result};

/// How many missing keys a wait that is given up names.
const KEYS_NAMED: usize = 8;
/// More of a key than a message shows.
const KEY_SHOWN: usize = 256;
/// No other wait has this need, so any key can stand for the clients that have left.
const ALL_LEFT: (Need, &[u8]) = (Need::Count(i64::MIN), b"");

pub(super) struct Server {
    table: Table,
    waits: Waits,
    /// How many clients are known to be on their way, and how many are here, the server's own included.
    expected: u32,
    present: u32,
}

#[derive(Default)]
pub(super) struct Caller {
    handle: u64,
    /// A write that was not waited for has failed. The next call that is answered says so.
    lost_write: Option<Error>,
}

enum Outcome {
    Reply(Bytes),
    Wait(Need, Vec<Box<[u8]>>),
}

impl Handler for Server {
    type State = Caller;

    fn call(&mut self, caller: &mut Caller, call: &mut Call) -> Result<Step, HandlerError> {
        if call.op() == Op::INIT {
            caller.handle = call.handle().0;
            (self.expected, self.present) = (self.expected.saturating_sub(1), self.present + 1);
            return Ok(Step::done(Vec::new()));
        }
        let request = Command::of(call.op()).zip(Packet::decode(call.bytes()));
        let (command, packet) = request.ok_or("that is no request to a store")?;
        let name = (caller.handle, packet.tag);

        if let Some(error) = caller.lost_write.take_if(|_| call.is_answered()) {
            let summary = format!("an earlier write was refused: {}", error.summary);
            return Ok(Step::done(failure(&Error::new(error.cause, summary))));
        }
        let outcome = match long_entry(command, &packet) {
            Some((key, len)) => self.set_in_place(&key, len, call.take_bytes()),
            None => self.run(command, name, packet),
        };
        Ok(match outcome {
            Ok(Outcome::Reply(reply)) => Step::done(reply),
            Ok(Outcome::Wait(need, keys)) => {
                let (call_id, request, responder) =
                    (call.id(), call.take_bytes(), call.responder());
                self.waits.insert(Wait { name, call_id, command, request, responder }, need, keys);
                Step::Later
            }
            Err(error) if call.is_answered() => Step::done(failure(&error)),
            Err(error) => return Err(caller.lost_write.get_or_insert(error).clone().into()),
        })
    }

    fn post_refused(&mut self, caller: &mut Caller, op: Op, error: Error) {
        if matches!(Command::of(op), Some(Command::Set | Command::Append | Command::Push)) {
            caller.lost_write.get_or_insert(error);
        }
    }

    fn withdraw(&mut self, caller: &mut Caller, id: u64) {
        let name = self.waits.of(caller.handle).find(|wait| wait.call_id == id).map(|it| it.name);
        name.and_then(|name| self.waits.remove(name));
    }

    fn release(&mut self, caller: Caller, _: Release) {
        let names: Vec<_> = self.waits.of(caller.handle).map(|wait| wait.name).collect();
        names.into_iter().for_each(|name| drop(self.waits.remove(name)));
        self.table.keep_all(caller.handle);
        self.present -= 1;
        let (need, key) = ALL_LEFT;
        while let Some(wait) = self.is_alone().then(|| self.waits.meet(key, need, need)).flatten() {
            wait.responder.reply(number(0));
        }
    }
}

impl Server {
    pub(super) fn new(expected: u32) -> Self {
        Self { table: Table::new(MAX_TOTAL), waits: Waits::default(), expected, present: 0 }
    }

    fn is_alone(&self) -> bool {
        self.expected == 0 && self.present <= 1
    }

    fn run(&mut self, command: Command, name: Name, packet: Packet) -> Result<Outcome> {
        let (all, mut rest, is_alone) = (packet.fields.clone(), packet.fields, self.is_alone());
        let (key, table) = (rest.take_one(), &mut self.table);
        let reply = match command {
            Command::Set | Command::Append | Command::Push => {
                let mut fields = all;
                while let (Some(key), Some(value)) = (fields.next(), fields.next()) {
                    match command {
                        Command::Append => self.table.append(key, value),
                        Command::Push => self.table.push(key, value),
                        _ => self.table.set(key, value),
                    }?;
                    self.wake(key);
                }
                number(0)
            }
            Command::Get | Command::Wait if !all.clone().all(|key| table.has(key)) => {
                let missing = self.waits.make_room(all.filter(|key| !table.has(key)))?;
                return Ok(Outcome::Wait(Need::Presence, missing));
            }
            Command::Get => match table.reply(key).filter(|_| all.clone().count() == 1) {
                Some(reply) => return Ok(Outcome::Reply(reply)),
                None => list(all.map(|key| table.get(key).unwrap_or_default()))?,
            },
            Command::Wait => number(0),
            Command::GiveUp => {
                self.waits.remove(name).into_iter().for_each(|wait| self.give_up(wait));
                Vec::new()
            }
            Command::Keep => {
                table.keep(name);
                Vec::new()
            }
            Command::PutBack => {
                self.waits.remove(name);
                table.put_back(name).into_iter().for_each(|key| self.wake(&key));
                Vec::new()
            }
            Command::Check => number(all.into_iter().all(|key| table.has(key)).into()),
            Command::Add => {
                let sum = table.add(key, packet.number)?;
                self.wake(key);
                number(sum)
            }
            Command::Barrier => {
                let arrived = table.add(key, 1)?;
                self.wake(key);
                if arrived < packet.number {
                    return self.wait_for(Need::Count(packet.number), key);
                }
                number(0)
            }
            Command::CompareSet => {
                let (expected, desired) = (rest.take_one(), rest.take_one());
                if table.get(key).unwrap_or_default() == expected {
                    table.set(key, desired)?;
                    self.wake(key);
                }
                list([self.table.get(key).unwrap_or(expected)].into_iter())?
            }
            Command::Delete => number(table.delete(key).into()),
            Command::Count => number(table.keys().len() as i64),
            Command::Keys => list(table.keys())?,
            Command::Pop if table.queue_len(key) == 0 => return self.wait_for(Need::Item, key),
            Command::Pop | Command::TryPop => list(table.pop(key, name).into_iter())?,
            Command::QueueLen => number(table.queue_len(key) as i64),
            Command::Linger if !is_alone => {
                // The clients get their time even if memory is short.
                return Ok(Outcome::Wait(ALL_LEFT.0, vec![ALL_LEFT.1.into()]));
            }
            Command::Linger => number(0),
        };
        Ok(Outcome::Reply(reply.into()))
    }

    fn wait_for(&mut self, need: Need, key: &[u8]) -> Result<Outcome> {
        Ok(Outcome::Wait(need, self.waits.make_room([key].into_iter())?))
    }

    fn set_in_place(&mut self, key: &[u8], len: usize, request: Vec<u8>) -> Result<Outcome> {
        self.table.set_reply(key, Packet::reply_with_last(request, len))?;
        self.wake(key);
        Ok(Outcome::Reply(number(0).into()))
    }

    /// Ends the waits that a write to `key` completes.
    fn wake(&mut self, key: &[u8]) {
        if !self.waits.any_for(key) {
            return;
        }
        while let Some(wait) = self.waits.meet(key, Need::Presence, Need::Presence) {
            self.resume(wait);
        }
        let reached = Need::Count(self.table.counter(key).unwrap_or(0).max(0));
        while let Some(wait) = self.waits.meet(key, Need::Count(0), reached) {
            wait.responder.reply(number(0));
        }
        while self.table.queue_len(key) > 0
            && let Some(wait) = self.waits.meet(key, Need::Item, Need::Item)
        {
            self.resume(wait);
        }
    }

    fn resume(&mut self, wait: Wait) {
        // A wait is over once each key has been there, but a get needs them all there now.
        let packet = Packet::decode(&wait.request).filter(|_| wait.command != Command::Wait);
        match packet.map(|packet| self.run(wait.command, wait.name, packet)) {
            None => wait.responder.reply(number(0)),
            Some(Ok(Outcome::Reply(reply))) => wait.responder.reply(reply),
            Some(Ok(Outcome::Wait(need, keys))) => self.waits.insert(wait, need, keys),
            Some(Err(error)) => wait.responder.reply(failure(&error)),
        }
    }

    fn give_up(&self, wait: Wait) {
        let Some(Packet { fields, .. }) = Packet::decode(&wait.request) else { return };
        let is_keyed = matches!(wait.command, Command::Get | Command::Wait);
        let missing = fields.clone().filter(|key| !is_keyed || !self.table.has(key));
        let count = match wait.command {
            Command::Barrier => self.table.counter(fields.clone().take_one()).unwrap_or(0),
            _ => missing.clone().count() as i64,
        };
        let named = missing.take(KEYS_NAMED).map(|key| &key[..key.len().min(KEY_SHOWN)]);
        let reply = Packet::encode(GIVEN_UP, count, named);
        wait.responder.reply(reply.unwrap_or_else(|error| failure(&error)));
    }
}

/// The key and the value's length, if this sets one value that is worth keeping in its request.
/// The key stays there too, so the value must be the longer.
fn long_entry(command: Command, packet: &Packet) -> Option<(Vec<u8>, usize)> {
    let mut fields = packet.fields.clone();
    let (key, len) = (fields.next()?, fields.next()?.len());
    let is_long = key.len() <= MAX_KEY && len > MAX_KEY;
    (command == Command::Set && is_long && fields.next().is_none()).then(|| (key.into(), len))
}

fn number(number: i64) -> Vec<u8> {
    Packet::numbers(DONE, number)
}

fn list<'a>(fields: impl Iterator<Item = &'a [u8]> + Clone) -> Result<Vec<u8>> {
    Packet::encode(DONE, 0, fields)
}

fn failure(error: &Error) -> Vec<u8> {
    let code = error.cause.code().into();
    let reply = Packet::encode(FAILED, code, [error.summary.as_bytes()].into_iter());
    reply.unwrap_or_else(|_| Packet::numbers(FAILED, code))
}

#[cfg(test)]
mod tests;
