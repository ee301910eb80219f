//! The least that a storm can cost: no options, timers, checks or MACs.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use nix::sys::socket::Backlog;

use crate::{announce, finish};

const HELLO: [u8; 68] = [0; 68];
const REPLY: [u8; 52] = [0; 52];
const PROOF: [u8; 16] = [0; 16];
const LISTENER: Token = Token(usize::MAX);

pub(crate) fn listen(address: SocketAddr, dials: usize) -> io::Result<()> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
    let mut listener = TcpListener::bind(address)?;
    nix::sys::socket::listen(&listener, Backlog::MAXALLOWABLE)?;
    poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
    announce("listening");
    let (mut streams, mut admitted) = (Vec::new(), 0);
    let mut answer = |stream: &mut TcpStream| {
        match or_blocked(stream.read(&mut [0; HELLO.len()]))? {
            Some(len) if len == HELLO.len() => stream.write_all(&REPLY)?,
            Some(len) if len == PROOF.len() => admitted += 1,
            _ => {}
        }
        if admitted == dials { finish() } else { io::Result::Ok(()) }
    };
    loop {
        poll.poll(&mut events, None)?;
        for event in &events {
            if event.token() != LISTENER {
                answer(&mut streams[event.token().0])?;
                continue;
            }
            while let Some((mut stream, _)) = or_blocked(listener.accept())? {
                answer(&mut stream)?;
                poll.registry().register(&mut stream, Token(streams.len()), Interest::READABLE)?;
                streams.push(stream);
            }
        }
    }
}

pub(crate) fn dial(address: SocketAddr, dials: usize) -> io::Result<()> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
    announce("started");
    let mut streams = Vec::new();
    for index in 0..dials {
        let mut stream = TcpStream::connect(address)?;
        let greeted = or_blocked(stream.write(&HELLO))?.is_some();
        let interest =
            if greeted { Interest::READABLE } else { Interest::READABLE | Interest::WRITABLE };
        poll.registry().register(&mut stream, Token(index), interest)?;
        streams.push((stream, greeted));
    }
    loop {
        poll.poll(&mut events, None)?;
        for event in &events {
            let (stream, greeted) = &mut streams[event.token().0];
            if !std::mem::replace(greeted, true) {
                stream.write_all(&HELLO)?;
            } else if or_blocked(stream.read(&mut [0; REPLY.len()]))?.is_some() {
                stream.write_all(&PROOF)?;
            }
        }
    }
}

fn or_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
