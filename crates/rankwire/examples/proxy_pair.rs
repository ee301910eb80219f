//! Sets up a send and receive pair between two ranks through their proxies, as a collective library
//! would: `cargo run -p rankwire --example proxy_pair`.
//!
//! The ranks are threads here, and a TCP stream stands in for an RDMA queue pair.

use std::error::Error;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use rankwire::proxy::{Call, Handler, HandlerError, Message, Op, Release, Request, Service, Step};
use rankwire::{Config, Group, UniqueId};

const SENDER: u32 = 0;
const RECEIVER: u32 = 1;
const ADDRESS_TAG: i32 = 0;

struct Transport;

impl Handler for Transport {
    /// The receiving side's listener, between its setup and its connect.
    type State = Option<TcpListener>;

    fn call(&mut self, state: &mut Self::State, call: &mut Call) -> Result<Step, HandlerError> {
        match (call.op(), &state) {
            (Op::INIT, _) => Ok(Step::done(Message::default())),
            (Op::SETUP, None) => {
                let listener = state.insert(TcpListener::bind("127.0.0.1:0")?);
                listener.set_nonblocking(true)?;
                Ok(Step::done(listener.local_addr()?.to_string()))
            }
            // The receiving side is polled until the sender has come.
            (Op::CONNECT, Some(listener)) => match listener.accept() {
                Ok((stream, _)) => Ok(Step::done(Message::default().with_fd(stream))),
                Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Step::Again),
                Err(error) => Err(error.into()),
            },
            // The sending side would block, so it finishes on another thread.
            (Op::CONNECT, None) => {
                let address: SocketAddr = str::from_utf8(call.bytes())?.parse()?;
                let responder = call.responder();
                thread::spawn(move || match TcpStream::connect(address) {
                    Ok(stream) => responder.reply(Message::default().with_fd(stream)),
                    Err(error) => responder.fail(error),
                });
                Ok(Step::Later)
            }
            (op, _) => Err(format!("{op} makes no sense here").into()),
        }
    }

    fn release(&mut self, _: Self::State, release: Release) {
        println!("a connection of rank {} ends: {}", release.peer().id, release.reason());
    }
}

fn run(group: Group) -> Result<(), Box<dyn Error + Send + Sync>> {
    let service = Service::new(Transport)?.spawn()?;
    group.serve_proxy(service.control())?;

    let proxy = group.proxy(group.rank())?;
    let handle = proxy.call(Request::init(b""))?.handle;
    let mut address = Vec::new();
    if group.rank() == RECEIVER {
        let setup = proxy.call(Request::new(handle, Op::SETUP, b""))?;
        group.send(SENDER, ADDRESS_TAG, &setup.bytes)?;
    } else {
        address = group.recv_vec(RECEIVER, ADDRESS_TAG)?.1;
    }
    // A library would start all of its connects here, and then poll them.
    let connect = proxy.start(Request::new(handle, Op::CONNECT, &address))?;
    let mut stream = TcpStream::from(connect.wait()?.fds.pop().ok_or("no descriptor came")?);

    if group.rank() == SENDER {
        stream.write_all(b"gradients")?;
    } else {
        let mut word = [0; 9];
        stream.read_exact(&mut word)?;
        println!("rank {RECEIVER} received {}", word.escape_ascii());
    }
    proxy.call(Request::close(handle))?;
    group.barrier()?;
    service.stop(Duration::from_secs(10))?;
    Ok(group.close()?)
}

#[cfg_attr(test, test)]
fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let config = &Config::new();
    let id = &UniqueId::new(config)?;
    thread::scope(|scope| {
        let receiver = scope.spawn(|| run(Group::init(config, id, RECEIVER, 2)?));
        run(Group::init(config, id, SENDER, 2)?)?;
        receiver.join().map_err(|_| "the receiver panicked")?
    })
}
