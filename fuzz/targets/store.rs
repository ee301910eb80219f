//! The store's server against a simple model, and any bytes at the server and at a client.
#![no_main]

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use arbitrary::Arbitrary;
use rankwire_fuzz::{assert_readable, peak_memory};
use rankwire_proto::error::Party;
use rankwire_proto::proxy::Op;
use rankwire_proto::store::{Command, MAX_TOTAL, Packet, Reply, Request, Server};
use rankwire_proto::{Cause, Result};

const CLIENTS: u64 = 2;
/// Few keys, so that calls meet. They serve as values too, and some are numbers.
const WORDS: [&str; 4] = ["", "k", "2", "-3"];
/// The server checks that this much is free, by allocating it.
const HEADROOM: usize = 9 << 20;

#[derive(Arbitrary, Debug)]
enum Input<'a> {
    Calls(Vec<(u8, Step)>),
    /// Each with its command, and whether it is answered.
    Requests(Vec<(u8, bool, &'a [u8])>),
    Reply(u8, &'a [u8]),
}

/// What a client does. A number picks one of [`WORDS`], or an earlier call.
#[derive(Arbitrary, Debug)]
enum Step {
    Call { command: u8, number: i8, words: [u8; 4], has_two_keys: bool },
    GiveUp(u8),
    Keep(u8),
    PutBack(u8),
    Withdraw(u8),
    Reconnect,
}

/// A reply's number and values, or the cause of its failure.
type Expected = Result<(i64, Vec<String>), Cause>;

#[derive(Clone)]
struct Call {
    client: u64,
    id: u64,
    command: Command,
    number: i64,
    fields: Vec<String>,
    /// For a wait, the keys that have not been there since it began.
    unseen: BTreeSet<String>,
}

/// A store that tries every waiting call again after each step.
#[derive(Default)]
struct Model {
    values: BTreeMap<String, String>,
    queues: BTreeMap<String, VecDeque<String>>,
    /// Popped items with their keys, by client and call.
    lent: BTreeMap<(u64, u64), (String, String)>,
    waiting: Vec<Call>,
    replies: BTreeMap<u64, Expected>,
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let peak = peak_memory(|| match &input {
        Input::Calls(steps) => compare_with_model(steps),
        Input::Requests(requests) => serve_noise(requests),
        Input::Reply(number, bytes) => {
            if let Some(command) = Command::of(op(*number)) {
                _ = read(command, bytes);
            }
        }
    });
    assert!(peak <= HEADROOM + (2 << 20), "{peak} bytes");
});

fn compare_with_model(steps: &[(u8, Step)]) {
    let (mut server, mut model) = (connected_server(MAX_TOTAL), Model::default());
    let mut commands = BTreeMap::new();
    for (id, (client, step)) in (0..).zip(steps) {
        let client = u64::from(*client) % CLIENTS;
        let mut send = |command: Command, tag, number, fields: &[String]| {
            let bytes = Packet::encode(tag, number, fields.iter().map(String::as_bytes));
            let bytes = bytes.expect("a short packet").into();
            let request = Request { client, id, op: command.op(), bytes, is_answered: true };
            server.handle_request(request).expect("a valid request")
        };
        let mut replies = Vec::new();
        match *step {
            Step::Call { command, number, words, has_two_keys } => {
                let Some((command, count)) = shape(command, has_two_keys) else { continue };
                let fields = words[..count].iter().map(|&n| WORDS[usize::from(n) % 4].to_owned());
                let (number, fields) = (number.into(), fields.collect::<Vec<_>>());
                commands.insert(id, command);
                replies.extend(send(command, id, number, &fields).map(|reply| (id, reply)));
                let unseen = fields.iter().cloned().collect();
                model.start(Call { client, id, command, number, fields, unseen });
            }
            Step::GiveUp(tag) => {
                send(Command::GiveUp, tag.into(), 0, &[]);
                model.end_waits(client, Some(tag.into()), Cause::PeerStalled);
            }
            Step::Keep(tag) => {
                send(Command::Keep, tag.into(), 0, &[]);
                model.lent.remove(&(client, tag.into()));
            }
            Step::PutBack(tag) => {
                send(Command::PutBack, tag.into(), 0, &[]);
                model.end_waits(client, Some(tag.into()), Cause::Cancelled);
                if let Some((key, item)) = model.lent.remove(&(client, tag.into())) {
                    model.queues.entry(key).or_default().push_front(item);
                }
            }
            Step::Withdraw(call) => {
                server.handle_withdrawal(client, call.into());
                model.end_waits(client, Some(call.into()), Cause::Cancelled);
            }
            Step::Reconnect => {
                server.handle_disconnect(client);
                server.handle_connect(client);
                model.end_waits(client, None, Cause::Cancelled);
                model.lent.retain(|&(borrower, _), _| borrower != client);
            }
        }
        model.retry_waits();
        replies.extend(std::iter::from_fn(|| server.poll_reply()));
        replies.sort();
        let got = replies.iter().map(|(id, reply)| (*id, read(commands[id], reply)));
        assert_eq!(Vec::from_iter(got), Vec::from_iter(std::mem::take(&mut model.replies)));
    }
}

fn serve_noise(requests: &[(u8, bool, &[u8])]) {
    // It is small, so that some writes are refused.
    let mut server = connected_server(400);
    let mut waiting = Vec::new();
    for (id, &(number, is_answered, bytes)) in (0..).zip(requests) {
        let request = Request { client: 0, id, op: op(number), bytes: bytes.into(), is_answered };
        match server.handle_request(request) {
            Ok(Some(reply)) => assert!(reply.is_empty() || Packet::decode(&reply).is_some()),
            Ok(None) => waiting.push(id),
            Err(error) => assert_readable(&error),
        }
    }
    server.handle_disconnect(0);
    let mut answered = Vec::from_iter(std::iter::from_fn(|| Some(server.poll_reply()?.0)));
    answered.sort_unstable();
    assert_eq!(answered, waiting);
}

fn connected_server(capacity: u64) -> Server {
    let mut server = Server::new(capacity, CLIENTS as u32);
    (0..CLIENTS).for_each(|client| server.handle_connect(client));
    server
}

fn op(number: u8) -> Op {
    Op(Op::FIRST_CUSTOM.0 + u32::from(number) % 20)
}

/// One of a user's commands, and how many strings a client sends with it.
fn shape(number: u8, has_two_keys: bool) -> Option<(Command, usize)> {
    let (command, keys) = (Command::of(op(number))?, 1 + usize::from(has_two_keys));
    let count = match command {
        Command::Linger | Command::GiveUp | Command::Keep | Command::PutBack => return None,
        Command::Count | Command::Keys => 0,
        Command::Get | Command::Wait | Command::Check => keys,
        Command::Set => 2 * keys,
        Command::Append | Command::Push => 2,
        Command::CompareSet => 3,
        _ => 1,
    };
    Some((command, count))
}

fn read(command: Command, bytes: &[u8]) -> Expected {
    let reply = Reply::decode(bytes.into(), command, &Party::default(), Duration::from_secs(1));
    let reply = reply.inspect_err(assert_readable).map_err(|error| error.cause)?;
    let (number, mut values) = (reply.number, reply.into_values().expect("memory"));
    if command == Command::Keys {
        values.sort();
    }
    Ok((number, values.iter().map(|value| String::from_utf8_lossy(value).into()).collect()))
}

impl Model {
    fn start(&mut self, mut call: Call) {
        match self.execute(&mut call) {
            Some(reply) => _ = self.replies.insert(call.id, reply),
            None => self.waiting.push(call),
        }
    }

    fn execute(&mut self, call: &mut Call) -> Option<Expected> {
        let fields = call.fields.clone();
        let key = fields.first().cloned().unwrap_or_default();
        let (mut number, mut values) = (0, Vec::new());
        match call.command {
            Command::Set => {
                self.values.extend(fields.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())));
            }
            Command::Append => self.values.entry(key).or_default().push_str(&fields[1]),
            Command::Push => self.queues.entry(key).or_default().push_back(fields[1].clone()),
            Command::Add | Command::Barrier => {
                let Some(count) = self.counter(&key) else {
                    return Some(Err(Cause::InvalidArgument));
                };
                let is_barrier = call.command == Command::Barrier;
                number = count.wrapping_add(if is_barrier { 1 } else { call.number });
                self.values.insert(key, number.to_string());
                if is_barrier {
                    return self.try_to_finish(call);
                }
            }
            Command::CompareSet => {
                if self.values.get(&key).map_or("", String::as_str) == fields[1] {
                    self.values.insert(key.clone(), fields[2].clone());
                }
                values.push(self.values.get(&key).unwrap_or(&fields[1]).clone());
            }
            Command::Check => number = fields.iter().all(|key| self.has(key)).into(),
            Command::Delete => number = self.values.remove(&key).is_some().into(),
            Command::Count => number = self.values.len() as i64,
            Command::Keys => values.extend(self.values.keys().cloned()),
            Command::QueueLen => number = self.queues.get(&key).map_or(0, VecDeque::len) as i64,
            Command::TryPop => values.extend(self.pop(call)),
            _ => return self.try_to_finish(call),
        }
        Some(Ok((number, values)))
    }

    fn try_to_finish(&mut self, call: &mut Call) -> Option<Expected> {
        call.unseen.retain(|key| !self.has(key));
        let values = match call.command {
            Command::Get if call.fields.iter().all(|key| self.has(key)) => {
                let value = |key| self.values.get(key).cloned().unwrap_or_default();
                call.fields.iter().map(value).collect()
            }
            Command::Wait if call.unseen.is_empty() => Vec::new(),
            Command::Barrier if self.values.contains_key(&call.fields[0]) => {
                (self.counter(&call.fields[0])? >= call.number).then(Vec::new)?
            }
            Command::Pop => vec![self.pop(call)?],
            _ => return None,
        };
        Some(Ok((0, values)))
    }

    /// Pops come last, so that the other calls see an item before it is taken.
    fn retry_waits(&mut self) {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.sort_by_key(|call| call.command == Command::Pop);
        for mut call in waiting {
            match self.try_to_finish(&mut call) {
                Some(reply) => _ = self.replies.insert(call.id, reply),
                None => self.waiting.push(call),
            }
        }
    }

    /// Ends the wait `id` of `client`, or all of its waits.
    fn end_waits(&mut self, client: u64, id: Option<u64>, cause: Cause) {
        let is_meant = |call: &mut Call| call.client == client && id.is_none_or(|id| id == call.id);
        self.replies
            .extend(self.waiting.extract_if(.., is_meant).map(|call| (call.id, Err(cause))));
    }

    fn pop(&mut self, call: &Call) -> Option<String> {
        let item = self.queues.get_mut(&call.fields[0])?.pop_front()?;
        self.lent.insert((call.client, call.id), (call.fields[0].clone(), item.clone()));
        Some(item)
    }

    fn has(&self, key: &str) -> bool {
        self.values.contains_key(key) || self.queues.get(key).is_some_and(|queue| !queue.is_empty())
    }

    /// The number at the front of a value.
    fn counter(&self, key: &str) -> Option<i64> {
        let text = self.values.get(key).map_or("0", String::as_str);
        let is_past = |&(at, c): &(usize, char)| !(c.is_ascii_digit() || (at, c) == (0, '-'));
        text[..text.char_indices().find(is_past).map_or(text.len(), |(at, _)| at)].parse().ok()
    }
}
