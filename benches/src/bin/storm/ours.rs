//! The storm on the socket core, driven as a library would drive it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::SocketAddr;
use std::time::Instant;

use rankwire::socket::{
    Bind, Connection, Credentials, Dial, DialOptions, Event, Events, JobKey, ListenOptions,
    Listener, Poller, Result, SocketType,
};

use crate::{announce, finish};

const LISTENER: u64 = 0;

fn credentials() -> Credentials {
    Credentials::keyed(JobKey::from_text("storm"))
}

fn wait(poller: &Poller, events: &mut Events, until: Option<Instant>) -> Result<Instant> {
    poller.wait(events, until.map(|until| until.saturating_duration_since(Instant::now())))?;
    Ok(Instant::now())
}

pub(crate) fn listen(address: SocketAddr, dials: usize) -> Result<()> {
    let (poller, mut events) = (Poller::new()?, Events::with_capacity(256));
    let options = ListenOptions::new(credentials(), SocketType::BOOTSTRAP);
    let mut listener = Listener::bind(&Bind::at(address), &options)?;
    listener.register(&poller, LISTENER)?;
    announce("listening");
    let (mut connections, mut seen) = (Vec::new(), vec![false; dials]);
    while connections.len() < dials {
        let now = wait(&poller, &mut events, listener.deadline())?;
        events.iter().for_each(|event| listener.advance(Some(&event), now));
        listener.advance(None, now);
        while let Some(mut connection) = listener.take_connection() {
            let caller = connection.peer_id();
            assert!(!std::mem::replace(&mut seen[caller as usize], true), "{caller} came twice");
            connection.register(&poller, 1 + caller)?;
            connections.push(connection);
        }
    }
    finish()
}

struct Diallers {
    dials: Vec<Option<Dial>>,
    timers: BinaryHeap<Reverse<(Instant, usize)>>,
    connections: Vec<Connection>,
}

impl Diallers {
    fn advance(&mut self, index: usize, event: Option<&Event>, now: Instant) -> Result<()> {
        let Some(dial) = &mut self.dials[index] else { return Ok(()) };
        let before = dial.deadline();
        if let Some(mut connection) = dial.advance(event, now)? {
            connection.flush()?;
            self.connections.push(connection);
            self.dials[index] = None;
        } else if let Some(at) = dial.deadline().filter(|at| Some(*at) != before) {
            self.timers.push(Reverse((at, index)));
        }
        Ok(())
    }

    fn next_timer(&self) -> Option<(Instant, usize)> {
        self.timers.peek().map(|timer| timer.0)
    }
}

pub(crate) fn dial(address: SocketAddr, dials: usize) -> Result<()> {
    let (poller, mut events) = (Poller::new()?, Events::with_capacity(256));
    let mut options = DialOptions::new(credentials(), SocketType::BOOTSTRAP);
    announce("started");
    let mut all =
        Diallers { dials: Vec::new(), timers: BinaryHeap::new(), connections: Vec::new() };
    for index in 0..dials {
        options.caller = index as u64;
        let mut dial = Dial::new([address.into()], &options);
        dial.register(&poller, index as u64)?;
        all.dials.push(Some(dial));
        all.advance(index, None, Instant::now())?;
    }
    while all.connections.len() < dials {
        let now = wait(&poller, &mut events, all.next_timer().map(|(at, _)| at))?;
        for event in events.iter() {
            all.advance(event.key() as usize, Some(&event), now)?;
        }
        // One timer a turn, so that a backlog of them does not keep replies waiting.
        if let Some((_, index)) = all.next_timer().filter(|(at, _)| *at <= now) {
            all.timers.pop();
            all.advance(index, None, now)?;
        }
    }
    finish()
}
