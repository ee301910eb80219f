//! The calls, through the Rust API.

use std::hint::black_box;
use std::mem::take;
use std::sync::mpsc::channel;

use rankwire::proxy::{
    self, Client, Handle, Handler, HandlerError, Op, Service, ServiceThread, Step,
};
use rankwire::socket::Connection;
use rankwire::{Config, Group, Result, SocketType, UniqueId};

use crate::plan::Style::{Blocking, Request};
use crate::plan::{Call, Rival};

pub(crate) struct Rust {
    group: Group,
    socket: Connection,
    client: Client,
    connection: Handle,
    _service: ServiceThread,
}

struct Silent;

impl Handler for Silent {
    type State = ();

    fn call(&mut self, (): &mut (), _: &mut proxy::Call) -> Result<Step, HandlerError> {
        Ok(Step::done(Vec::new()))
    }
}

impl Rust {
    pub(crate) fn new(pair: &Group) -> Result<Self> {
        let group = init(pair)?;
        let service = Service::new(Silent)?.spawn()?;
        group.serve_proxy(service.control())?;
        let client = group.proxy(1)?;
        let connection = client.call(proxy::Request::init(&[]))?.handle;
        Ok(Self { socket: socket(&group)?, group, client, connection, _service: service })
    }

    fn call(&mut self, call: Call, from: u32, data: &mut Vec<u8>) -> Result<()> {
        let (group, halves) = (&self.group, [data.len() / 2; 2]);
        let (rank, sends) = (group.rank(), from == group.rank());
        match call {
            Call::Barrier(Blocking) => group.barrier()?,
            Call::Broadcast(Blocking) => group.broadcast(from, data)?,
            Call::Allgather(Blocking) => group.allgather(data)?,
            Call::Allgatherv(Blocking) => group.allgatherv(data, &halves)?,
            Call::Alltoall(Blocking) => group.alltoall(data)?,
            Call::Message(Blocking) if sends => group.send(1 - rank, 0, data)?,
            Call::Message(Blocking) => _ = group.recv(from, 0, data)?,
            Call::Barrier(Request) => group.ibarrier()?.wait()?,
            Call::Broadcast(Request) => *data = group.ibroadcast(from, take(data))?.wait()?,
            Call::Allgather(Request) => *data = group.iallgather(take(data))?.wait()?,
            Call::Allgatherv(Request) => *data = group.iallgatherv(take(data), &halves)?.wait()?,
            Call::Alltoall(Request) => *data = group.ialltoall(take(data))?.wait()?,
            Call::Message(Request) if sends => {
                *data = group.isend(1 - rank, 0, take(data))?.wait()?
            }
            Call::Message(Request) => *data = group.irecv(from, 0, take(data))?.wait()?.1,
            Call::Socket if sends => self.socket.send(data, &group.settings().deadline())?,
            Call::Socket => self.socket.recv(data, &group.settings().deadline())?,
            Call::Proxy if rank == 0 => {
                _ = self.client.call(proxy::Request::new(self.connection, Op::SETUP, data))?
            }
            Call::Proxy => {}
            Call::Split => drop(group.split(0, 0)?),
            Call::Among => group.among(&[1, 0])?.close()?,
            Call::Shrink => group.shrink(&[])?.close()?,
            Call::Grow => {
                let id = (rank == 0).then(|| UniqueId::new(&Config::new())).transpose()?;
                group.grow(id.as_ref(), 2)?.close()?;
            }
            Call::Init => init(group)?.close()?,
            Call::Select => _ = black_box(Config::new().load()?.select(None)?),
        }
        Ok(())
    }
}

impl Rival for Rust {
    fn run(&mut self, call: Call, from: u32, data: &mut Vec<u8>) {
        self.call(call, from, data).expect("the call works from Rust");
    }
}

/// A new socket between the two ranks.
pub(crate) fn socket(group: &Group) -> Result<Connection> {
    if group.rank() == 1 {
        let mut connection = group.connect(0, SocketType::NET_SOCKET)?;
        return connection.flush().map(|_| connection);
    }
    let (give, take) = channel();
    group.accept_with(SocketType::NET_SOCKET, move |connection, _| drop(give.send(connection)))?;
    Ok(take.recv().expect("rank 1 connects"))
}

fn init(pair: &Group) -> Result<Group> {
    let (config, mut id) = (Config::new(), [0; UniqueId::LEN]);
    if pair.rank() == 0 {
        id = *UniqueId::new(&config)?.as_bytes();
    }
    pair.broadcast(0, &mut id)?;
    Group::init(&config, &UniqueId::from_bytes(id), pair.rank(), 2)
}
