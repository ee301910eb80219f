//! The same bytes over a blocking socket, with no header and no checks.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rankwire::Group;
use rankwire::socket::Connection;

use crate::plan::{Call, Rival};

/// Both ends can write this much before either reads.
const BUFFERED: usize = 32 << 10;

pub(crate) struct Bare {
    socket: File,
    rank: u32,
}

impl Bare {
    /// It is the kind of socket that the group uses, Unix or TCP.
    pub(crate) fn new(group: &Group) -> Self {
        let fd =
            crate::rust::socket(group).and_then(Connection::into_fd).expect("the ranks connect");
        let socket = UnixStream::from(fd);
        socket.set_nonblocking(false).expect("a socket can block");
        Self { socket: std::os::fd::OwnedFd::from(socket).into(), rank: group.rank() }
    }

    /// No bytes would be no message, so one stands for them.
    fn pass(&mut self, sending: bool, data: &mut [u8]) {
        let data = if data.is_empty() { &mut [0] } else { data };
        let result =
            if sending { self.socket.write_all(data) } else { self.socket.read_exact(data) };
        result.expect("the bare socket works");
    }

    fn swap_halves(&mut self, data: &mut [u8]) {
        let (own, other) = data.split_at_mut(data.len() / 2);
        let sends_first = self.rank == 0 || own.len() <= BUFFERED;
        let (first, second) = if sends_first { (own, other) } else { (other, own) };
        self.pass(sends_first, first);
        self.pass(!sends_first, second);
    }
}

impl Rival for Bare {
    fn run(&mut self, call: Call, from: u32, data: &mut Vec<u8>) {
        match call {
            _ if !call.has_bare_twin() => {}
            Call::Broadcast(_) | Call::Message(_) | Call::Socket => {
                self.pass(from == self.rank, data)
            }
            Call::Proxy => {
                self.pass(self.rank == 0, data);
                self.pass(self.rank == 1, &mut []);
            }
            _ => self.swap_halves(data),
        }
    }
}
