//! Carries out a store's commands.

use std::borrow::Cow;
use std::collections::VecDeque;

use bytes::Bytes;
use foldhash::HashMap;

use super::MAX_KEY;
use super::table::Table;
use super::waits::{Condition, Wait, Waits};
use super::wire::{CallKey, Command, DONE, FAILED, GIVEN_UP, Packet};
use crate::proxy::Op;
use crate::{Cause, Error, Result};

/// How many missing keys the reply to a timed-out wait names, and how many bytes of each.
const KEYS_NAMED: usize = 8;
const KEY_SHOWN: usize = 256;

/// A store's server. After each `handle_*` call, call [`poll_reply`](Self::poll_reply) until it
/// gives nothing. Every request gets exactly one reply, at once or from there.
pub struct Server {
    table: Table,
    waits: Waits,
    replies: VecDeque<(u64, Bytes)>,
    /// How many clients are known to be on their way.
    expected: u32,
    /// The connected clients, the server's own included. With each is the failure of a write that
    /// it did not wait for, which its next answered request reports.
    clients: HashMap<u64, Option<Error>>,
}

/// One call of a client's.
pub struct Request<'a> {
    /// The client's connection.
    pub client: u64,
    /// Tells the call from all others of the server.
    pub id: u64,
    /// A [`Command`]'s.
    pub op: Op,
    /// A [`Packet`]. If it is owned, a long value is stored with no copy.
    pub bytes: Cow<'a, [u8]>,
    /// False if the client will not see the reply.
    pub is_answered: bool,
}

/// Writes one key's value or item.
type Write = fn(&mut Table, &[u8], &[u8]) -> Result<()>;

enum Outcome {
    Reply(Bytes),
    /// The call waits until each of these keys has met the condition.
    Wait(Condition, Vec<Box<[u8]>>),
}

impl Server {
    /// An empty store of `capacity` bytes, to which at least `expected` clients will connect.
    pub fn new(capacity: u64, expected: u32) -> Self {
        let (waits, replies, clients) = Default::default();
        Self { table: Table::new(capacity), waits, replies, expected, clients }
    }

    /// Adds a client.
    pub fn handle_connect(&mut self, client: u64) {
        self.expected = self.expected.saturating_sub(1);
        self.clients.insert(client, None);
    }

    /// Gives the reply, or `None` if the call waits. An error is for a request that cannot be read,
    /// or for an unanswered one that has failed.
    pub fn handle_request(&mut self, request: Request) -> Result<Option<Bytes>> {
        let Request { client, id, op, mut bytes, is_answered } = request;
        let (Some(command), Some(packet)) = (Command::of(op), Packet::decode(&bytes)) else {
            return Err(Error::invalid("that is no request to a store"));
        };
        if is_answered && let Some(error) = self.clients.get_mut(&client).and_then(Option::take) {
            let summary = format!("an earlier write was refused: {}", error.summary);
            return Ok(Some(failure(&Error::new(error.cause, summary))));
        }
        let call = CallKey { client, tag: packet.tag };
        let outcome = match long_entry(command, &packet) {
            Some((key, len)) => {
                let reply = Packet::reply_with_last(std::mem::take(&mut bytes).into(), len);
                let written = self.table.set_reply(&key, reply);
                self.wake(&key);
                written.map(|()| Outcome::Reply(number(0)))
            }
            None => self.execute(command, call, packet),
        };
        match outcome {
            Ok(Outcome::Reply(reply)) => Ok(Some(reply)),
            Ok(Outcome::Wait(condition, keys)) => {
                // A client that uses a tag twice loses the older wait.
                self.cancel(call);
                let request = bytes.into();
                self.waits.insert(Wait { call, id, command, request }, condition, keys);
                Ok(None)
            }
            Err(error) if is_answered => Ok(Some(failure(&error))),
            Err(error) => {
                self.remember_failure(client, error.clone());
                Err(error)
            }
        }
    }

    /// Notes that an unanswered request was refused before it got here, as for lack of memory.
    pub fn handle_refusal(&mut self, client: u64, op: Op, error: Error) {
        if matches!(Command::of(op), Some(Command::Set | Command::Append | Command::Push)) {
            self.remember_failure(client, error);
        }
    }

    /// Ends the waiting call `id`, which its client has abandoned.
    pub fn handle_withdrawal(&mut self, client: u64, id: u64) {
        let call = self.waits.of(client).find(|wait| wait.id == id).map(|wait| wait.call);
        if let Some(call) = call {
            self.cancel(call);
        }
    }

    /// Removes a client, and ends its waits.
    pub fn handle_disconnect(&mut self, client: u64) {
        for call in self.waits.of(client).map(|wait| wait.call).collect::<Vec<_>>() {
            self.cancel(call);
        }
        self.table.keep_all(client);
        self.clients.remove(&client);
        while self.is_alone()
            && let Some(wait) = self.waits.satisfy(b"", Condition::Alone..=Condition::Alone)
        {
            self.replies.push_back((wait.id, number(0)));
        }
    }

    /// The next reply to a call that has waited, with that call's id.
    pub fn poll_reply(&mut self) -> Option<(u64, Bytes)> {
        self.replies.pop_front()
    }

    fn is_alone(&self) -> bool {
        self.expected == 0 && self.clients.len() <= 1
    }

    fn remember_failure(&mut self, client: u64, error: Error) {
        if let Some(first_failure) = self.clients.get_mut(&client) {
            first_failure.get_or_insert(error);
        }
    }

    fn execute(&mut self, command: Command, call: CallKey, packet: Packet) -> Result<Outcome> {
        let (keys, mut rest) = (packet.fields.clone(), packet.fields.clone());
        let key = rest.take_one();
        let has_all = |table: &Table| keys.clone().all(|key| table.has(key));
        let reply = match command {
            Command::Set => self.write(&packet, Table::set)?,
            Command::Append => self.write(&packet, Table::append)?,
            Command::Push => self.write(&packet, Table::push)?,
            Command::Get | Command::Wait if !has_all(&self.table) => {
                let missing = self.waits.make_room(keys.filter(|key| !self.table.has(key)))?;
                return Ok(Outcome::Wait(Condition::Present, missing));
            }
            Command::Get => match self.table.reply(key) {
                Some(reply) if keys.clone().count() == 1 => reply,
                _ => list(keys.map(|key| self.table.get(key).unwrap_or_default()))?,
            },
            Command::Wait => number(0),
            Command::Check => number(has_all(&self.table).into()),
            Command::Add => number(self.add(key, packet.number)?),
            Command::Barrier => {
                if self.add(key, 1)? < packet.number {
                    return self.wait_for(Condition::Count(packet.number), key);
                }
                number(0)
            }
            Command::CompareSet => {
                let (expected, desired) = (rest.take_one(), rest.take_one());
                if self.table.get(key).unwrap_or_default() == expected {
                    self.table.set(key, desired)?;
                    self.wake(key);
                }
                list([self.table.get(key).unwrap_or(expected)].into_iter())?
            }
            Command::Delete => number(self.table.delete(key).into()),
            Command::Count => number(self.table.keys().len() as i64),
            Command::Keys => list(self.table.keys())?,
            Command::Pop if self.table.queue_len(key) == 0 => {
                return self.wait_for(Condition::Item, key);
            }
            Command::Pop | Command::TryPop => list(self.table.pop(key, call).into_iter())?,
            Command::QueueLen => number(self.table.queue_len(key) as i64),
            Command::Linger if self.is_alone() => number(0),
            // This makes no room first, so that the clients get their time even if memory is short.
            Command::Linger => return Ok(Outcome::Wait(Condition::Alone, vec![Box::default()])),
            Command::GiveUp => {
                if let Some(wait) = self.waits.remove(call) {
                    self.replies.push_back((wait.id, self.describe_timeout(&wait)));
                }
                Bytes::new()
            }
            Command::Keep => {
                self.table.keep(call);
                Bytes::new()
            }
            Command::PutBack => {
                self.cancel(call);
                if let Some(key) = self.table.put_back(call) {
                    self.wake(&key);
                }
                Bytes::new()
            }
        };
        Ok(Outcome::Reply(reply))
    }

    /// Writes all entries before it wakes anyone, so that no waiting get sees half of them.
    fn write(&mut self, packet: &Packet, write: Write) -> Result<Bytes> {
        let written =
            packet.entries().try_for_each(|(key, value)| write(&mut self.table, key, value));
        for (key, _) in packet.entries() {
            self.wake(key);
        }
        written.map(|()| number(0))
    }

    fn add(&mut self, key: &[u8], amount: i64) -> Result<i64> {
        self.table.add(key, amount).inspect(|_| self.wake(key))
    }

    fn wait_for(&mut self, condition: Condition, key: &[u8]) -> Result<Outcome> {
        Ok(Outcome::Wait(condition, self.waits.make_room([key].into_iter())?))
    }

    /// Ends the waits that a write to `key` has completed.
    fn wake(&mut self, key: &[u8]) {
        use Condition::{Count, Item, Present};
        if !self.waits.any_for(key) || !self.table.has(key) {
            return;
        }
        while let Some(wait) = self.waits.satisfy(key, Present..=Present) {
            self.resume(wait);
        }
        if self.table.get(key).is_some()
            && let Some(count) = self.table.counter(key)
        {
            while let Some(wait) = self.waits.satisfy(key, Count(i64::MIN)..=Count(count)) {
                self.resume(wait);
            }
        }
        while self.table.queue_len(key) > 0
            && let Some(wait) = self.waits.satisfy(key, Item..=Item)
        {
            self.resume(wait);
        }
    }

    /// A get or a pop runs again, since a key that it waited for may have been deleted meanwhile.
    fn resume(&mut self, wait: Wait) {
        let outcome = match (wait.command, Packet::decode(&wait.request)) {
            (Command::Get | Command::Pop, Some(packet)) => {
                self.execute(wait.command, wait.call, packet)
            }
            _ => Ok(Outcome::Reply(number(0))),
        };
        match outcome {
            Ok(Outcome::Wait(condition, keys)) => self.waits.insert(wait, condition, keys),
            Ok(Outcome::Reply(reply)) => self.replies.push_back((wait.id, reply)),
            Err(error) => self.replies.push_back((wait.id, failure(&error))),
        }
    }

    fn cancel(&mut self, call: CallKey) {
        if let Some(wait) = self.waits.remove(call) {
            let error = Error::new(Cause::Cancelled, "the wait was abandoned");
            self.replies.push_back((wait.id, failure(&error)));
        }
    }

    fn describe_timeout(&self, wait: &Wait) -> Bytes {
        let keys = Packet::decode(&wait.request).map(|packet| packet.fields).unwrap_or_default();
        let is_for_presence = matches!(wait.command, Command::Get | Command::Wait);
        let missing = keys.clone().filter(|key| !is_for_presence || !self.table.has(key));
        let count = match wait.command {
            Command::Barrier => self.table.counter(keys.clone().take_one()).unwrap_or(0),
            _ => missing.clone().count() as i64,
        };
        let named = missing.take(KEYS_NAMED).map(|key| &key[..key.len().min(KEY_SHOWN)]);
        Packet::encode(GIVEN_UP, count, named).map_or_else(|error| failure(&error), Bytes::from)
    }
}

/// The key and the value's length, if the request sets one value that is worth keeping in place.
/// The key stays in that buffer too, so the value must be the longer.
fn long_entry(command: Command, packet: &Packet) -> Option<(Vec<u8>, usize)> {
    let mut fields = packet.fields.clone();
    let (key, len) = (fields.next()?, fields.next()?.len());
    let is_long = key.len() <= MAX_KEY && len > MAX_KEY;
    (command == Command::Set && is_long && fields.next().is_none()).then(|| (key.into(), len))
}

fn number(number: i64) -> Bytes {
    Packet::numbers(DONE, number).into()
}

fn list<'a>(fields: impl Iterator<Item = &'a [u8]> + Clone) -> Result<Bytes> {
    Packet::encode(DONE, 0, fields).map(Bytes::from)
}

fn failure(error: &Error) -> Bytes {
    let code = error.cause.code().into();
    let reply = Packet::encode(FAILED, code, [error.summary.as_bytes()].into_iter());
    reply.unwrap_or_else(|_| Packet::numbers(FAILED, code)).into()
}
