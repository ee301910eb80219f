use std::time::Duration;

use super::*;
use crate::error::Party;
use crate::proxy::Op;
use crate::{Cause, Result};

/// A server with clients 1 and 2. A call's tag is also its id.
struct Rig {
    server: Server,
    /// The command of each call so far.
    commands: Vec<Command>,
}

impl Rig {
    fn new(capacity: u64, expected: u32) -> Self {
        let mut server = Server::new(capacity, expected);
        server.handle_connect(1);
        server.handle_connect(2);
        Self { server, commands: Vec::new() }
    }

    /// Gives the call's id, and its reply unless it waits.
    fn send(
        &mut self,
        client: u64,
        command: Command,
        number: i64,
        fields: &[&str],
    ) -> (u64, Option<Result<Reply>>) {
        let id = self.commands.len() as u64;
        self.commands.push(command);
        let bytes = Packet::encode(id, number, fields.iter().map(|f| f.as_bytes())).unwrap().into();
        let request = Request { client, id, op: command.op(), bytes, is_answered: true };
        let reply = self.server.handle_request(request).unwrap();
        (id, reply.map(|reply| read(command, &reply)))
    }

    fn call(&mut self, command: Command, number: i64, fields: &[&str]) -> Result<Reply> {
        self.send(1, command, number, fields).1.expect("a reply at once")
    }

    fn wait(&mut self, client: u64, command: Command, number: i64, fields: &[&str]) -> u64 {
        let (id, reply) = self.send(client, command, number, fields);
        assert!(reply.is_none(), "{reply:?}");
        id
    }

    fn post(&mut self, client: u64, command: Command, tag: u64, fields: &[&str]) -> Result<()> {
        let bytes = Packet::encode(tag, 0, fields.iter().map(|f| f.as_bytes())).unwrap().into();
        let request = Request { client, id: u64::MAX, op: command.op(), bytes, is_answered: false };
        self.server.handle_request(request).map(drop)
    }

    /// The late replies, each as its id and then its values or its error.
    fn replies(&mut self) -> Vec<String> {
        let show = |(id, reply): (u64, bytes::Bytes)| match read(self.commands[id as usize], &reply)
        {
            Ok(reply) => {
                format!("{id}: {}", reply.into_values().unwrap().join(&b' ').escape_ascii())
            }
            Err(error) => format!("{id}: {}", error.summary),
        };
        std::iter::from_fn(|| self.server.poll_reply()).map(show).collect()
    }
}

fn read(command: Command, reply: &[u8]) -> Result<Reply> {
    Reply::decode(reply.into(), command, &Party::default(), Duration::from_secs(3))
}

#[test]
fn a_waiting_get_sees_all_of_a_multi_set() {
    let mut rig = Rig::new(MAX_TOTAL, 2);
    rig.call(Command::Set, 0, &["b", "old"]).unwrap();
    let get = rig.wait(2, Command::Get, 0, &["a", "b"]);
    rig.call(Command::Set, 0, &["a", "new", "b", "new"]).unwrap();
    assert_eq!(rig.replies(), [format!("{get}: new new")]);
}

#[test]
fn a_deleted_key_holds_a_get_back_but_not_a_wait() {
    let mut rig = Rig::new(MAX_TOTAL, 2);
    let [get, wait] = [Command::Get, Command::Wait].map(|it| rig.wait(2, it, 0, &["a", "b"]));
    rig.call(Command::Set, 0, &["a", "1"]).unwrap();
    rig.call(Command::Delete, 0, &["a"]).unwrap();
    rig.call(Command::Set, 0, &["b", "2"]).unwrap();
    assert_eq!(rig.replies(), [format!("{wait}: ")]);
    rig.call(Command::Append, 0, &["a", "3"]).unwrap();
    assert_eq!(rig.replies(), [format!("{get}: 3 2")]);
}

#[test]
fn a_barrier_ends_exactly_at_its_count() {
    for start in [0, -1, -9] {
        let mut rig = Rig::new(MAX_TOTAL, 2);
        rig.call(Command::Add, start - 2, &["n"]).unwrap();
        let barrier = rig.wait(2, Command::Barrier, start + 1, &["n"]);
        rig.call(Command::Add, 1, &["n"]).unwrap();
        assert_eq!(rig.replies(), [""; 0]);
        rig.call(Command::Barrier, start + 1, &["n"]).unwrap();
        assert_eq!(rig.replies(), [format!("{barrier}: ")]);
    }
}

#[test]
fn an_item_goes_to_the_oldest_pop_and_to_the_next_if_it_is_put_back() {
    let mut rig = Rig::new(MAX_TOTAL, 2);
    let [first, second] = [1, 2].map(|client| rig.wait(client, Command::Pop, 0, &["q"]));
    rig.call(Command::Push, 0, &["q", "item"]).unwrap();
    assert_eq!(rig.replies(), [format!("{first}: item")]);
    rig.post(1, Command::PutBack, first, &[]).unwrap();
    assert_eq!(rig.replies(), [format!("{second}: item")]);
    // The client may have used the item before it went.
    rig.server.handle_disconnect(2);
    assert_eq!(rig.call(Command::QueueLen, 0, &["q"]).unwrap().number, 0);
}

#[test]
fn a_wait_that_is_given_up_names_what_is_missing() {
    let mut rig = Rig::new(MAX_TOTAL, 2);
    rig.call(Command::Set, 0, &["here", ""]).unwrap();
    for (command, keys, awaited) in [
        (Command::Get, &["here", "gone"][..], r#"the key "gone""#),
        (Command::Wait, &["k"; 11], r#""k", "k" and 3 more"#),
        (Command::Barrier, &["n"], r#"the barrier "n", which 1 reached"#),
        (Command::Pop, &["here"], r#"an item in the queue "here""#),
    ] {
        let id = rig.wait(2, command, 5, keys);
        rig.post(1, Command::GiveUp, id, &[]).unwrap();
        assert!(rig.server.poll_reply().is_none(), "a tag is its own client's");
        rig.post(2, Command::GiveUp, id, &[]).unwrap();
        let error = read(command, &rig.server.poll_reply().unwrap().1).unwrap_err();
        assert!(is_timeout(&error) && error.summary.ends_with(awaited), "{error}");
    }
}

#[test]
fn an_abandoned_pop_is_answered_once_and_takes_no_item() {
    let mut rig = Rig::new(MAX_TOTAL, 2);
    let [withdrawn, _] = [1, 2].map(|client| rig.wait(client, Command::Pop, 0, &["q"]));
    rig.server.handle_withdrawal(1, withdrawn);
    rig.server.handle_disconnect(2);
    assert_eq!(rig.replies().len(), 2);
    rig.call(Command::Push, 0, &["q", "item"]).unwrap();
    assert_eq!(rig.replies(), [""; 0]);
    assert_eq!(rig.call(Command::QueueLen, 0, &["q"]).unwrap().number, 1);
}

#[test]
fn the_server_lingers_for_clients_that_have_yet_to_come() {
    let mut rig = Rig::new(MAX_TOTAL, 3);
    let linger = rig.wait(1, Command::Linger, 0, &[]);
    rig.call(Command::Set, 0, &["", "0"]).unwrap();
    rig.server.handle_disconnect(2);
    rig.server.handle_connect(3);
    assert_eq!(rig.replies(), [""; 0]);
    rig.server.handle_disconnect(3);
    assert_eq!(rig.replies(), [format!("{linger}: ")]);
}

#[test]
fn a_refused_write_wakes_nobody_and_fails_its_clients_next_call() {
    let mut rig = Rig::new(0, 2);
    rig.wait(2, Command::Wait, 0, &["a"]);
    rig.post(1, Command::Set, 0, &["a", "1"]).unwrap_err();
    assert_eq!(rig.replies(), [""; 0]);
    rig.send(2, Command::Count, 0, &[]).1.unwrap().unwrap();
    let error = rig.call(Command::Count, 0, &[]).unwrap_err();
    assert!(error.cause == Cause::LimitExceeded && error.summary.contains("an earlier write"));
    rig.call(Command::Count, 0, &[]).unwrap();
}

#[test]
fn a_long_value_that_is_kept_in_its_request_can_be_read_and_extended() {
    let (mut rig, long) = (Rig::new(MAX_TOTAL, 2), "x".repeat(MAX_KEY + 1));
    let get = rig.wait(2, Command::Get, 0, &["k"]);
    rig.call(Command::Set, 0, &["k", &long]).unwrap();
    // The first reply is still unsent, and must not change.
    rig.call(Command::Append, 0, &["k", "y"]).unwrap();
    assert_eq!(rig.replies(), [format!("{get}: {long}")]);
    let value = rig.call(Command::Get, 0, &["k"]).unwrap().into_value();
    assert_eq!(value, Some((long + "y").into_bytes()));
}

/// Requests that no client of ours makes: any command with any fields, whole or damaged.
#[test]
fn every_request_gets_one_reply() {
    let long = vec![b'1'; MAX_KEY + 1];
    let fields: [&[u8]; 7] = [b"", b"a", b"b", b"-", b" 7", b"9223372036854775807", &long];
    for seed in 0..8 {
        let (mut rng, mut server) = (fastrand::Rng::with_seed(seed), Rig::new(MAX_TOTAL, 2).server);
        let (mut waiting, mut refused) = (Vec::new(), 0);
        for id in 0..500 {
            let number = rng.choice([0, 1, 3, -1, i64::MIN, i64::MAX]).unwrap();
            let fields: Vec<_> = (0..rng.usize(..5)).filter_map(|_| rng.choice(fields)).collect();
            let mut bytes = Packet::encode(rng.u64(..4), number, fields.into_iter()).unwrap();
            let at = rng.usize(..bytes.len().min(40));
            match rng.u8(..10) {
                0 => bytes.truncate(at),
                1 => bytes[at] = rng.u8(..),
                _ => {}
            }
            let op = Op(Op::FIRST_CUSTOM.0 + rng.u32(..20));
            let request = Request { client: 1, id, op, bytes: bytes.into(), is_answered: true };
            match server.handle_request(request) {
                Ok(Some(_)) => {}
                Ok(None) => waiting.push(id),
                Err(_) => refused += 1,
            }
        }
        server.handle_disconnect(1);
        let mut answered: Vec<_> = std::iter::from_fn(|| Some(server.poll_reply()?.0)).collect();
        answered.sort_unstable();
        assert_eq!(answered, waiting, "seed {seed}");
        assert!(!waiting.is_empty() && refused < 250, "seed {seed}");
    }
}
