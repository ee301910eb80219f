//! The service and its client on loopback and Unix sockets, through their public API.
#![allow(clippy::unwrap_used, reason = "in a test, a panic is the report")]

mod calls;
mod descriptors;
mod endings;
mod misbehaving;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use rankwire_proxy::{MAX_FDS, *};
use rankwire_socket::*;

const SOON: Duration = Duration::from_secs(20);
const MOMENT: Duration = Duration::from_millis(50);

const ECHO: Op = Op(64);
const FAIL: Op = Op(65);
const PANIC: Op = Op(66);
/// Is polled for ever.
const POLL: Op = Op(67);
/// Is polled 5 times, and then echoes.
const SLOW: Op = Op(68);
/// Gives its responder to the test.
const DEFER: Op = Op(69);
/// Replies with a mebibyte.
const BIG: Op = Op(70);
/// Blocks the service for a second.
const BLOCK: Op = Op(71);

struct Scripted {
    calls: Arc<AtomicUsize>,
    responders: Sender<Responder>,
    releases: Sender<Release>,
    withdrawals: Sender<u64>,
}

impl Handler for Scripted {
    type State = ();

    /// An init with one byte does what that operation does.
    fn call(&mut self, (): &mut (), call: &mut Call) -> Result<Step, HandlerError> {
        self.calls.fetch_add(1, SeqCst);
        let op = if let (Op::INIT, [op]) = (call.op(), call.bytes()) {
            Op((*op).into())
        } else {
            call.op()
        };
        match op {
            FAIL => return Err("out of \x1b[2Jqueue pairs\non mlx5_0".into()),
            PANIC => panic!("a bug"),
            POLL => return Ok(Step::Again),
            SLOW if call.polls() < 5 => return Ok(Step::Again),
            DEFER => return Ok(self.responders.send(call.responder()).map(|()| Step::Later)?),
            BIG => return Ok(Step::done(vec![0; 1 << 20])),
            BLOCK => std::thread::sleep(Duration::from_secs(1)),
            _ => {}
        }
        let reply = Message::from(call.take_bytes());
        Ok(Step::Done(call.fds().drain(..).fold(reply, Message::with_fd)))
    }

    fn withdraw(&mut self, (): &mut (), id: u64) {
        let _ = self.withdrawals.send(id);
    }

    fn release(&mut self, (): (), release: Release) {
        let _ = self.releases.send(release);
    }
}

#[derive(Clone, Copy)]
enum Socket {
    Unix,
    Tcp,
    Tls,
}

const SOCKETS: [Socket; 3] = [Socket::Unix, Socket::Tcp, Socket::Tls];

/// The way to a service, and what its handler has seen.
struct Rig {
    target: Target,
    options: DialOptions,
    calls: Arc<AtomicUsize>,
    responders: Receiver<Responder>,
    releases: Receiver<Release>,
    withdrawals: Receiver<u64>,
}

impl Rig {
    fn unspawned(socket: Socket) -> (Service<Scripted>, Rig) {
        let mut credentials = Credentials::keyed(random_key());
        if let Socket::Tls = socket {
            credentials = credentials.encrypted().unwrap();
        }
        let (options, name) =
            (ListenOptions::new(credentials.clone(), SocketType::PROXY), random_bytes::<16>());
        let listener = match socket {
            Socket::Unix => Listener::bind_unix(&name, &options),
            _ => Listener::bind(&Bind::at(([127, 0, 0, 1], 0).into()), &options),
        }
        .unwrap();
        let target = listener.local_addr().map_or_else(|| Target::unix(&name), Target::tcp);
        let options = DialOptions { caller: 7, ..DialOptions::new(credentials, SocketType::PROXY) };
        let (calls, a, b, c) = (Arc::default(), channel(), channel(), channel());
        let handler = Scripted {
            calls: Arc::clone(&calls),
            responders: a.0,
            releases: b.0,
            withdrawals: c.0,
        };
        let service = Service::new(handler).unwrap();
        service.control().listen(listener);
        (service, Rig { target, options, calls, responders: a.1, releases: b.1, withdrawals: c.1 })
    }

    fn start(socket: Socket) -> (ServiceThread, Rig) {
        let (service, rig) = Self::unspawned(socket);
        (service.spawn().unwrap(), rig)
    }

    fn dial(&self) -> Dial {
        Dial::new([self.target.clone()], &self.options)
    }

    fn open_with(&self, options: ClientOptions) -> (Client, Handle) {
        let client = Client::dial(self.dial(), ClientOptions { timeout: SOON, ..options }).unwrap();
        let handle = client.call(Request::init(b"")).unwrap().handle;
        (client, handle)
    }

    fn open(&self) -> (Client, Handle) {
        self.open_with(ClientOptions::default())
    }

    fn responder(&self) -> Responder {
        self.responders.recv_timeout(SOON).unwrap()
    }

    fn release(&self) -> Release {
        self.releases.recv_timeout(SOON).unwrap()
    }
}

fn bare(handle: Handle, op: Op) -> Request<'static> {
    Request::new(handle, op, b"")
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, cause: Cause, text: &str) {
    let error = result.unwrap_err();
    assert!(error.cause == cause && error.to_string().contains(text), "{error}");
}

#[track_caller]
fn assert_echoes(client: &Client, handle: Handle) {
    assert_eq!(client.call(Request::new(handle, ECHO, b"still")).unwrap().bytes, b"still");
}
