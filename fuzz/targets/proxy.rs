//! Both ends of a proxy's socket, with calls in any order and forged frames: each call gets its own
//! answer, each connection is released once, memory is bounded, and splitting changes nothing.
#![no_main]

use std::collections::BTreeSet;

use arbitrary::Arbitrary;
use rankwire_fuzz::{assert_readable, peak_memory, pick};
use rankwire_proto::Result;
use rankwire_proto::proxy::{
    Caller, Handle, Header, Host, Kind, Op, Outbox, Outcome, Reason, Refusal, Request, Session,
};

const KINDS: [Kind; 6] =
    [Kind::Call, Kind::Post, Kind::Withdraw, Kind::Reply, Kind::Refusal, Kind::Goodbye];
const OPS: [Op; 3] = [Op::INIT, Op::SETUP, Op::CLOSE];

/// Numbers stand in for descriptors.
type Message = (Vec<u8>, Vec<u8>);

#[derive(Arbitrary, Debug)]
enum Event {
    /// The first byte of the message says what the handler does with it.
    Call {
        handle: u8,
        op: u8,
        post: bool,
        message: Message,
    },
    Withdraw(u8),
    Forget(u8),
    Carry,
    /// The handler gets on with one call that it has put off, and with its releases.
    Work(u8),
    Stop,
    Forge {
        to_client: bool,
        header: Option<(u8, u8, u8, u8)>,
        len: Option<u32>,
        message: Message,
    },
}

struct Socket {
    caller: Caller<u8>,
    session: Session<(), u8>,
    handler: Handler,
    awaited: Vec<(u64, Op, Message)>,
    handles: Vec<Handle>,
    is_forged: bool,
    piece: usize,
    answers: Vec<(u64, bool)>,
}

/// Echoes each message: at once, as an error, when tried again, or later.
#[derive(Default)]
struct Handler {
    open: BTreeSet<u64>,
    put_off: Vec<(u64, Option<Message>)>,
    releasing: Vec<Handle>,
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Event>)| {
    let (piece, events) = input;
    let peak =
        peak_memory(|| assert_eq!(run(&events, usize::MAX), run(&events, 1 + piece as usize)));
    assert!(peak <= 1 << 20, "{peak} bytes");
});

fn run(events: &[Event], piece: usize) -> Vec<(u64, bool)> {
    let mut socket = Socket {
        caller: Caller::default(),
        session: Session::new(0, true),
        handler: Handler::default(),
        awaited: Vec::new(),
        handles: vec![Handle(0)],
        is_forged: false,
        piece,
        answers: Vec::new(),
    };
    let mut result = events.iter().try_for_each(|event| socket.apply(event));
    result = result.and_then(|()| socket.apply(&Event::Carry));
    while result.is_ok() && socket.handler.put_off.len() + socket.handler.releasing.len() > 0 {
        result = [Event::Work(0), Event::Carry].iter().try_for_each(|event| socket.apply(event));
    }
    result.iter().for_each(|()| assert!(socket.is_forged || socket.awaited.is_empty()));
    if let Err(violation) = result {
        assert!(socket.is_forged, "{violation}");
        assert_readable(&violation);
    }
    socket.session.end(&Reason::Stopped, &mut socket.handler);
    assert!(socket.handler.open.is_empty(), "a connection was never released");
    socket.answers
}

impl Socket {
    fn apply(&mut self, event: &Event) -> Result<()> {
        let Self { caller, session, handler, awaited, .. } = self;
        let op_of = |op: u8| OPS[usize::from(op) % OPS.len()];
        match *event {
            Event::Call { handle, op, post, message: (ref bytes, ref fds) } => {
                let (handle, op) = (*pick(&self.handles, handle).expect("a handle"), op_of(op));
                let fds = fds[..fds.len().min(3)].to_vec();
                if post {
                    caller.post(handle, op, bytes, fds);
                } else {
                    let id = caller.call(handle, op, bytes, fds.clone());
                    awaited.push((id, op, (bytes.clone(), fds)));
                }
            }
            Event::Withdraw(call) => pick(awaited, call).iter().for_each(|c| caller.withdraw(c.0)),
            Event::Forget(call) => {
                if let Some(&(id, op, _)) = pick(awaited, call) {
                    caller.forget(id, op);
                    awaited.retain(|call| call.0 != id);
                }
            }
            Event::Carry => {
                while let Some(message) = next_write(&mut self.caller.outbox) {
                    self.deliver(false, message)?;
                }
                while let Some(message) = next_write(&mut self.session.outbox) {
                    self.deliver(true, message)?;
                }
                self.take_answers();
            }
            Event::Work(choice) => {
                if let Some(at) = usize::from(choice).checked_rem(handler.put_off.len()) {
                    match handler.put_off.remove(at) {
                        (ticket, None) => session.retry(ticket, handler),
                        (ticket, Some((bytes, fds))) => {
                            session.finish(ticket, Ok((bytes.into(), fds)), handler);
                        }
                    }
                }
                handler.releasing.drain(..).for_each(|handle| session.released(handle));
            }
            Event::Stop => session.stop(),
            Event::Forge { to_client, header, len, message: (ref payload, ref fds) } => {
                let header = header.map(|(kind, id, op, handle)| Header {
                    fds: fds.len() as u8,
                    len: len.unwrap_or(payload.len() as u32),
                    op: op_of(op),
                    handle: Handle(handle.into()),
                    ..Header::new(KINDS[usize::from(kind) % KINDS.len()], id.into())
                });
                let bytes = header.iter().flat_map(Header::encode).chain(payload.iter().copied());
                self.is_forged = true;
                self.deliver(to_client, (bytes.collect(), fds.clone()))?;
            }
        }
        Ok(())
    }

    fn deliver(&mut self, to_client: bool, (bytes, fds): Message) -> Result<()> {
        let decoder = if to_client { &mut self.caller.decoder } else { &mut self.session.decoder };
        if !fds.is_empty() {
            decoder.push_fds(Some(fds))?;
        }
        for mut piece in bytes.chunks(self.piece) {
            if to_client {
                self.caller.receive(piece)?;
            } else {
                while self.session.receive(&mut piece, &mut self.handler)? {}
            }
        }
        Ok(())
    }

    fn take_answers(&mut self) {
        self.awaited.retain(|(id, op, message)| {
            let Some(answer) = self.caller.take(*id) else { return true };
            self.answers.push((*id, answer.is_ok()));
            if let Ok(reply) = answer {
                self.handles.push(reply.handle);
                let is_echo = (reply.bytes, reply.fds) == *message;
                assert!(self.is_forged || *op == Op::CLOSE || is_echo, "another call's answer");
            }
            false
        });
    }
}

impl Host for Handler {
    type State = ();
    type Fd = u8;

    fn call(&mut self, (): &mut (), request: &mut Request<u8>) -> Outcome<u8> {
        let opens = request.op == Op::INIT && request.polls == 0;
        assert_eq!(self.open.insert(request.handle.0), opens, "a call on a released connection");
        let (bytes, fds) = (request.bytes.to_vec(), request.fds.clone());
        match bytes.first().map_or(0, |byte| byte % 4) {
            1 => Outcome::Done(Err(String::from_utf8_lossy(&bytes).into())),
            2 if request.polls < 2 => {
                self.put_off.push((request.ticket, None));
                Outcome::Again
            }
            3 => {
                self.put_off.push((request.ticket, Some((bytes, fds))));
                Outcome::Later
            }
            _ => Outcome::Done(Ok((bytes.into(), fds))),
        }
    }

    fn withdraw(&mut self, (): &mut (), ticket: u64) -> bool {
        ticket.is_multiple_of(2)
    }

    fn release(&mut self, (): (), handle: Handle, _: &Reason) {
        assert!(self.open.remove(&handle.0), "a connection was released twice");
        self.releasing.push(handle);
    }

    fn post_failed(&mut self, _: Op, _: &Refusal) {}
}

fn next_write(outbox: &mut Outbox<u8>) -> Option<Message> {
    let (fds, pieces) = outbox.front();
    let message: Message = (pieces.flatten().copied().collect(), fds.to_vec());
    outbox.consume(message.0.len());
    (!message.0.is_empty()).then_some(message)
}
