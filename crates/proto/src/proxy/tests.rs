use std::collections::{BTreeMap, BTreeSet};

use super::*;
use crate::Cause;

const NOW: Op = Op(64);
const AGAIN: Op = Op(65);
const LATER: Op = Op(66);
const FAIL: Op = Op(67);

/// Echoes, and keeps the books. A descriptor is a number.
#[derive(Default)]
struct Books {
    open: BTreeSet<u64>,
    again: Vec<u64>,
    later: Vec<(u64, Vec<u8>, Vec<u32>)>,
    releasing: Vec<Handle>,
}

impl Host for Books {
    type State = ();
    type Fd = u32;

    fn call(&mut self, (): &mut (), request: &mut Request<u32>) -> Outcome<u32> {
        let is_new = self.open.insert(request.handle.0);
        assert_eq!(is_new, request.op == Op::INIT && request.polls == 0);
        let manner = request.bytes.first().filter(|_| request.op == Op::INIT);
        match manner.map_or(request.op, |byte| Op(64 + u32::from(byte % 4))) {
            AGAIN if request.polls < 2 => {
                self.again.push(request.ticket);
                Outcome::Again
            }
            LATER => {
                self.later.push((request.ticket, request.bytes.to_vec(), request.fds.clone()));
                Outcome::Later
            }
            FAIL => Outcome::Done(Err("no".into())),
            _ => Outcome::Done(Ok((request.bytes.to_vec().into(), request.fds.clone()))),
        }
    }

    fn withdraw(&mut self, (): &mut (), _: u64) -> bool {
        true
    }

    fn release(&mut self, (): (), handle: Handle, _: &Reason) {
        assert!(self.open.remove(&handle.0), "released twice");
        self.releasing.push(handle);
    }

    fn post_failed(&mut self, _: Op, _: &Refusal) {}
}

#[derive(Default)]
struct Pair {
    caller: Caller<u32>,
    books: Books,
}

/// One write and one read of at most `most` bytes.
fn carry(from: &mut Outbox<u32>, to: &mut Decoder<u32>, most: usize) -> Vec<u8> {
    let (fds, pieces) = from.front();
    let bytes: Vec<u8> = pieces.flatten().copied().take(most).collect();
    if !fds.is_empty() {
        to.push_fds(Some(fds.to_vec())).unwrap();
    }
    from.consume(bytes.len());
    bytes
}

impl Pair {
    fn exchange(&mut self, session: &mut Session<(), u32>, most: usize) {
        let mut input = &carry(&mut self.caller.outbox, &mut session.decoder, most)[..];
        while session.receive(&mut input, &mut self.books).unwrap() {}
        let input = carry(&mut session.outbox, &mut self.caller.decoder, most);
        self.caller.receive(&input).unwrap();
    }

    fn work(&mut self, session: &mut Session<(), u32>) {
        if let Some(ticket) = self.books.again.pop() {
            session.retry(ticket, &mut self.books);
        }
        if let Some((ticket, bytes, fds)) = self.books.later.pop() {
            session.finish(ticket, Ok((bytes.into(), fds)), &mut self.books);
        }
        self.books.releasing.pop().into_iter().for_each(|handle| session.released(handle));
    }

    fn call(
        &mut self,
        session: &mut Session<(), u32>,
        handle: Handle,
        op: Op,
    ) -> Option<Answer<u32>> {
        let id = self.caller.call(handle, op, b"", Vec::new());
        self.exchange(session, usize::MAX);
        self.caller.take(id)
    }
}

#[test]
fn every_call_is_answered_and_every_connection_released_however_the_bytes_are_split() {
    for seed in 0..200 {
        let (mut rng, mut pair) = (fastrand::Rng::with_seed(seed), Pair::default());
        let session = &mut Session::new(rng.u64(..), true);
        let (mut handles, mut sent) = (vec![Handle(1)], BTreeMap::new());
        for step in 0..1500 {
            match rng.u8(..if step < 300 { 8 } else { 1 }) {
                0 => pair.work(session),
                1 => pair.caller.withdraw(rng.u64(..100)),
                2 => {
                    let id = rng.u64(..100);
                    sent.remove(&id).into_iter().for_each(|(op, _)| pair.caller.forget(id, op));
                }
                _ => {
                    let op = [Op::INIT, Op::CLOSE, NOW, AGAIN, LATER, FAIL][rng.usize(..6)];
                    let len = if rng.u8(..) < 3 { 9000 } else { rng.usize(..20) };
                    let body = (vec![rng.u8(..); len], vec![step; rng.usize(..3)]);
                    let handle = handles[rng.usize(..handles.len())];
                    sent.insert(pair.caller.call(handle, op, &body.0, body.1.clone()), (op, body));
                }
            }
            pair.exchange(session, if step < 300 { rng.usize(1..100) } else { usize::MAX });
            sent.retain(|id, (op, body)| match pair.caller.take(*id) {
                Some(Ok(reply)) if *op != Op::CLOSE => {
                    handles.push(reply.handle);
                    assert_eq!((reply.bytes, reply.fds), *body, "seed {seed}");
                    false
                }
                answer => answer.is_none(),
            });
        }
        assert!(sent.is_empty() && session.is_idle(), "seed {seed}");
        assert!(pair.books.open.iter().all(|open| handles.contains(&Handle(*open))), "seed {seed}");
        session.end(&Reason::Stopped, &mut pair.books);
        assert!(pair.books.open.is_empty(), "seed {seed}");
    }
}

#[test]
fn a_call_has_these_bytes() {
    let mut caller = Caller::default();
    caller.call(Handle(0x0807_0605_0403_0201), Op::SETUP, b"hi", vec![7]);
    let golden =
        b"\x01\x01\x02\0\0\0\x03\0\0\0\x01\0\0\0\0\0\0\0\x01\x02\x03\x04\x05\x06\x07\x08hi";
    assert_eq!(carry(&mut caller.outbox, &mut Decoder::default(), usize::MAX), golden);
}

#[test]
fn a_client_has_only_so_many_connections_and_unfinished_calls() {
    let (mut pair, session) = (Pair::default(), &mut Session::new(0, false));
    let refused = |answer: Option<Answer<u32>>| answer.unwrap().unwrap_err().cause;
    let handle = pair.call(session, Handle(0), Op::INIT).unwrap().unwrap().handle;
    (1..MAX_CONNECTIONS)
        .for_each(|_| assert!(pair.call(session, handle, Op::INIT).unwrap().is_ok()));
    assert_eq!(refused(pair.call(session, handle, Op::INIT)), Cause::LimitExceeded);
    (0..MAX_UNFINISHED).for_each(|_| assert!(pair.call(session, handle, LATER).is_none()));
    assert_eq!(refused(pair.call(session, handle, NOW)), Cause::LimitExceeded);
    pair.work(session);
    assert!(pair.call(session, handle, NOW).unwrap().is_ok());
}

#[test]
fn what_no_client_sends_ends_the_session() {
    let call = Header::new(Kind::Call, 1);
    let streams = [
        b"GET / HTTP/1.1\r\nHost: node0\r\n\r\n".to_vec(),
        [call.encode(), call.encode()].concat(),
        Header { fds: 1, ..call }.encode().to_vec(),
        Header::new(Kind::Reply, 1).encode().to_vec(),
    ];
    for stream in streams {
        let (mut session, mut input) = (Session::new(0, true), &stream[..]);
        let mut results = (0..3).map(|_| session.receive(&mut input, &mut Books::default()));
        assert_eq!(results.find_map(Result::err).unwrap().cause, Cause::NotAPeer);
    }
    let mut decoder = Decoder::default();
    assert_eq!([0; 3].map(|fd| decoder.push_fds(Some(vec![fd])).is_ok()), [true, true, false]);
}
